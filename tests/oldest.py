"""Runs the tests on the oldest versions that pyproject.toml allows: `make test-oldest`.

No one environment holds all floors, since TRL needs a later NumPy than samestep does, and so on.
So each stage adds extras to a new environment, and a test runs in the first that has what it
imports. Loaded with `-p`, this file is also the pytest plugin that sees to that.
"""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent
# The extras at their floors, and the other packages that the tests of those need.
STAGES = {
    "core": (["lightning", "tensorboard", "wandb"], []),
    "transformers": (["lightning", "tensorboard", "wandb", "transformers"], ["datasets", "peft"]),
    "sentence-transformers": (["sentence-transformers"], ["peft"]),
    "trl": (["trl"], ["peft"]),
}
_ADDED_LATER = ("accelerate", "datasets", "peft", "sentence_transformers", "transformers", "trl")
_RECORD = "SAMESTEP_OLDEST_RECORD"
_WAITS = "waits for a later stage"


def floors(project):
    """Each package that a user's install may bring, with its floor."""
    extras = project["optional-dependencies"]
    lines = [line for name in extras.keys() - {"dev", "test"} for line in extras[name]]
    found = set()
    for each in map(Requirement, [*project["dependencies"], *lines]):
        if each.name != project["name"]:
            bounds = [Version(s.version) for s in each.specifier if s.operator == ">="]
            if not bounds:
                sys.exit(f"pyproject.toml gives {each.name} no floor.")
            found.add((each.name, *bounds))
    return found


def install(folder, python, extras, tools, direct):
    """Returns the version of each direct dependency."""

    def uv(*arguments):
        command = [sys.executable, "-m", "uv", *arguments, "--quiet"]
        subprocess.run(command, cwd=ROOT, check=True)

    pins = folder / "floors.txt"
    uv("venv", "--clear", "--python", python, folder)
    lowest = ["--resolution=lowest-direct", "--no-annotate", "--no-header", "--output-file", pins]
    chosen = [f"--extra={name}" for name in extras]
    uv("pip", "compile", "pyproject.toml", "--python", folder, *chosen, *lowest)
    # The test tools may choose among the indirect ones.
    lines = [line for line in pins.read_text().split() if line.partition("==")[0] in direct]
    pins.write_text("\n".join(lines))
    wanted = ["--editable", f".[test,{','.join(extras)}]", *tools]
    uv("pip", "install", "--python", folder, "--constraint", pins, *wanted)
    return dict(line.split("==") for line in lines)


def main(arguments):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = project["requires-python"].removeprefix(">=")
    home, declared = ROOT / ".venv-oldest", floors(project)
    record = home / "tests.json"
    record.unlink(missing_ok=True)
    untested, failed = set(declared), []
    for stage, (extras, tools) in STAGES.items():
        versions = install(home / stage, python, extras, tools, {name for name, _ in declared})
        untested -= {(name, Version(version)) for name, version in versions.items()}
        print(f"\n{stage}:", ", ".join(map(" ".join, versions.items())), flush=True)
        command = [home / stage / "bin/python", "-m", "pytest", "-p", "tests.oldest", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | {_RECORD: str(record)})
        if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            failed.append(f"Tests failed in the stage {stage}.")
    failed += [f"No stage could install {name} {floor}." for name, floor in sorted(untested)]
    outcomes = json.loads(record.read_text()) if record.exists() else {}
    failed += [f"No stage could run {test}." for test, has_run in outcomes.items() if not has_run]
    sys.exit("\n".join(failed) or None)


class Stage:
    """Leaves out the tests that have run, and puts off those that need an absent package."""

    def __init__(self, record):
        self._record = record
        self._has_run = json.loads(record.read_text()) if record.exists() else {}
        absent = "|".join(name for name in _ADDED_LATER if find_spec(name) is None) or "(?!)"
        self._lack = re.compile(rf"(No module named .?'|`samestep\.\w+` needs )({absent})\b")

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[i for i in items if self._has_run.get(i.nodeid)])
        items[:] = [item for item in items if not self._has_run.get(item.nodeid)]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        report = yield
        if self._put_off(report):
            self._has_run.setdefault(report.nodeid, False)
        else:
            self._has_run[report.nodeid] = True
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        report = yield
        if report.when != "teardown":
            self._has_run[report.nodeid] = not self._put_off(report)
        return report

    def pytest_sessionfinish(self):
        self._record.write_text(json.dumps(self._has_run))

    def _put_off(self, report):
        if not (report.failed and self._lack.search(report.longreprtext + report.capstderr)):
            return False
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, _WAITS)
        return True


def pytest_configure(config):
    config.pluginmanager.register(Stage(Path(os.environ[_RECORD])))


if __name__ == "__main__":
    main(sys.argv[1:])
