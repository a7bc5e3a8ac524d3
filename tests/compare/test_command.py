"""`samestep compare` as a user runs it: its output, its page, and bad input."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from samestep.cli import main
from samestep.record import files
from tests.compare.experiments import train

OLD = Path(__file__).parent / "format_1"
HOSTILE = "<script>[bold]\x1b[2J$\\oops$"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    train(folder / "a", steps=20, config={"width": 48}, log=lambda step: {HOSTILE: step.number})
    train(folder / "b", steps=20, config={"width": 48}, micro_batch=12)
    train(folder / "c", steps=20, config={"width": HOSTILE}, change="order")
    return folder


@pytest.fixture
def copy(runs, tmp_path):
    return shutil.copytree(runs / "b", tmp_path / "copy")


def compare(*arguments, status):
    done = CliRunner().invoke(main, ["compare", *map(str, arguments)])
    assert done.exit_code == status, done.output
    assert "Traceback" not in done.output
    return " ".join(done.output.split())


def edit_log(run, change):
    log = run / "metrics.jsonl"
    log.write_bytes(b"".join(change(log.read_bytes().splitlines(keepends=True))))


def test_the_verdict_the_json_and_the_page(runs, tmp_path):
    data, page = tmp_path / "out.json", tmp_path / "out.html"
    assert compare(runs / "a", runs / "b", status=0).startswith("The same experiment")
    shown = compare(runs / "a", runs / "c", "--json", data, "--report", page, status=1)
    assert shown.startswith("Another experiment, from step 1.")
    assert "\x1b" not in shown
    assert "[bold]" in shown
    found = json.loads(data.read_text())
    assert (found["verdict"], found["status"], found["step"]) == ("different", 1, 1)
    assert {"section": "plan", "name": "seed", "a": 0, "b": 100} in found["differences"]
    html = page.read_text()
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert html.count('src="data:image/svg+xml') == html.count("src=") >= 6


def test_one_run_is_plotted_with_no_torch(runs, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from samestep.cli import main; main()"
    options = "--report", tmp_path / "a.html", "--json", tmp_path / "a.json"
    command = [sys.executable, "-c", script, "compare", OLD / "whole", *options]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert "train/loss" in done.stdout
    assert "train/grad_norm" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["runs"][0]["plan"]["batch_size"] == 24


def test_runs_of_format_1_compare_with_each_other_and_with_a_new_run(runs):
    assert "A has no record" in compare(OLD / "whole", OLD / "cut", status=0)
    compare(OLD / "cut", runs / "b", status=0)
    assert "plan seed 0 100" in compare(OLD / "cut", runs / "c", status=1)
    assert "from step 13" in compare(OLD / "late loss", runs / "b", status=1)


def test_the_loops_own_autocast_is_not_taken_for_a_change(runs, tmp_path):
    train(tmp_path, steps=20, around_forward=lambda: torch.autocast("cpu", torch.bfloat16))
    assert "16-bit rounding can do that" in compare(runs / "b", tmp_path, status=2)


def test_what_is_not_a_run_is_named(runs, tmp_path):
    for path, message in {
        tmp_path / "none": "There is no",
        tmp_path: "is not a run",
        runs: f"Pass one of its runs, such as {runs / 'a'}",
        runs / "b/metrics.jsonl": f"is a file of a run. Pass the run: {runs / 'b'}",
        runs / "b/checkpoints": "is a folder of a run",
        runs / "b/checkpoints/step-00000020": "is a checkpoint of a run",
    }.items():
        assert message in compare(runs / "a", path, status=2)
        assert message in compare(path, status=2)


def test_an_output_that_cannot_be_written_or_is_the_runs_own(copy, tmp_path):
    assert "Cannot write" in compare(copy, "--report", tmp_path / "no/page.html", status=2)
    assert "belongs to the run" in compare(copy, "--json", copy / "metrics.jsonl", status=2)


def with_loss(line, value):
    return json.dumps(json.loads(line) | {"train/loss": value}).encode() + b"\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:9], lines[9][:30]], "ends in half a line, after step 9"),
        (lambda lines: lines[:9], "log ends at step 9"),
        (lambda lines: [*lines[:4], b"oops\n", *lines[4:]], "Line 5 of"),
        (lambda lines: [*lines[:4], b"[1]\n", *lines[4:]], "is not a row"),
        (lambda lines: [b'{"loss": 1}\n', *lines], "is not a row"),
        (lambda lines: [*lines[:4], b"\xff\x00\n"], "is not a row"),
        (lambda lines: lines + lines, "has step 1 after step 20"),
        (lambda lines: [*lines[:6], with_loss(lines[6], 1.5), *lines[7:]], "except at step 7"),
        (lambda lines: [*lines[:6], with_loss(lines[6], None), *lines[7:]], "except at step 7"),
        (lambda lines: [b"".join(lines).decode().encode("utf-16")], "UTF-16"),
    ],
)
def test_a_damaged_log_gives_no_verdict(runs, copy, change, message):
    edit_log(copy, change)
    assert message in compare(runs / "a", copy, status=2)


def test_a_log_that_has_been_through_windows_is_read(runs, copy):
    edit_log(copy, lambda lines: [b"\xef\xbb\xbf", *(e[:-1] + b"\r\n" for e in lines), b"\r\n"])
    compare(runs / "a", copy, status=0)


def test_a_loss_that_is_not_finite_in_one_log_gives_no_verdict(runs, copy, tmp_path):
    shutil.rmtree(copy / "_record")
    edit_log(copy, lambda lines: lines[:6] + [with_loss(e, float("nan")) for e in lines[6:]])
    shown = compare(runs / "a", copy, "--report", tmp_path / "page.html", status=2)
    assert 'At step 7, "train/loss" is not finite in B alone' in shown
    assert "not finite" in compare(copy, copy, status=2)


def test_a_damaged_record_gives_no_verdict(runs, copy):
    whole = (copy / files.UPDATES).read_bytes()
    for data in (whole[:-5], whole[:300] + b"?" + whole[301:]):
        (copy / files.UPDATES).write_bytes(data)
        assert "is damaged after" in compare(runs / "a", copy, status=2)
    (copy / files.ATTEMPTS).write_text('{"after_step": 0, "format": 2}\n')
    assert "has format 2" in compare(runs / "a", copy, status=2)


def test_a_run_that_is_going_or_has_failed_gives_no_verdict(runs, tmp_path):
    def look(step):
        if step.number == 15:
            assert "B has not finished" in compare(runs / "a", tmp_path, status=2)
            compare(runs / "c", tmp_path, status=1)
            raise KeyError
        return {}

    with pytest.raises(KeyError):
        train(tmp_path, steps=20, log=look)
    assert "it is at step 14 of 20" in compare(runs / "a", tmp_path, status=2)


def test_a_long_log_gives_a_small_page_and_the_step_of_a_change(tmp_path):
    generator, steps = np.random.default_rng(0), np.arange(1, 50_001)
    losses = 1 + 0.1 * generator.random(len(steps))
    other = losses * (1 + 1e-7 * generator.standard_normal(len(steps)) + 0.05 * (steps >= 41_234))
    for name, values in (("a", losses), ("b", other)):
        (tmp_path / name).mkdir()
        rows = (f'{{"step": {n}, "loss": {v}}}\n' for n, v in enumerate(values.tolist(), 1))
        (tmp_path / name / "metrics.jsonl").write_text("".join(rows))
    page = tmp_path / "page.html"
    assert "from step 41,234" in compare(tmp_path / "a", tmp_path / "b", "--report", page, status=1)
    assert page.stat().st_size < 200_000
