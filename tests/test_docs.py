"""Runs the ```python blocks of each page as one script. Fragments, fenced as ```py, follow."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.doc_fragments import AROUND, ON_TWO_RANKS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, fence="python"):
    return re.findall(rf"^```{fence}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def script_of(page):
    parts = blocks(page)
    if fragments := blocks(page, "py"):
        before, after = AROUND[page.name]
        parts += [before, *fragments, after]
    return "\n".join(parts)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "py(?:thon)?")], ids=lambda page: page.name
)
def test_the_code_runs(page, python, ranks, tmp_path):
    if page.name in ON_TWO_RANKS:
        ranks(2, exec, script_of(page), {})
        return
    script = tmp_path / "page.py"
    script.write_text(script_of(page))
    environment = os.environ | {"WANDB_MODE": "offline", "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    command = [sys.executable if page.name == "README.md" else python, script]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_the_readmes_check_is_what_check_prints(python):
    [(command, shown)] = re.findall(r"```console\n\$ (.*?)\n(.*?)```", PAGES[0].read_text(), re.S)
    arguments = [sys.executable, "-m", *shlex.split(command.replace(" -- ", f" -- {python} "))]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    for passage in shown.split("..."):
        assert " ".join(passage.split()) in " ".join(done.stdout.split())
