"""The command line, and its pytest twin."""

import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner

from samestep.check import experiment
from samestep.check.diagnose.conclude import conclude
from samestep.check.events import Update
from samestep.check.layouts import parse_layouts, telling_layouts
from samestep.check.report.page import to_html
from samestep.cli.check import check
from samestep.testing import CheckError, assert_layout_invariant

from .pairs import ALL, ONE, command
from .recordings import load

TRAIN = """
import os, sys, torch
rows = int(sys.argv[1].removeprefix("--rows="))
torch.manual_seed(0)
net = torch.nn.ModuleDict({"<script>alert(1)</script>": torch.nn.Linear(4, 4)})
[layer] = net.values()
net.forward = layer.forward
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for batch in torch.randn(3, 4, 4):
    for x in batch.split(rows):
        net(x).square().mean().backward()  # [red]<i>
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def samestep_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "train.py").write_text(TRAIN)
    runner = CliRunner()
    runner.mix_stderr = False  # As click 8.2 and later always have it.
    return lambda *words: runner.invoke(check, words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--layouts 1x4x1 missing.py", "missing.py does not exist"),
        ("--layouts 1x4x1 -- -m no_such_package", "No module named no_such_package"),
        ("--layouts 1x4x1", "No script was given"),
        ("train.py", "Give either --layouts"),
        ("--layouts 1x4x1 --batch-size 4 train.py", "Give either --layouts"),
        ("--layouts 1x4 train.py", "'1x4' is not a layout"),
        ("--layouts 1x0x1 train.py", "'1x0x1' is not a layout"),
        ("--layouts 1x4x1, train.py", "'' is not a layout"),
        ("--layouts 1x4x1,1X4X1 train.py", "listed twice"),
        ("--batch-size 1 train.py", "cannot be split"),
        ("--layouts 1x4x1 train.py {microbatch}", "Did you mean {micro_batch}?"),
        ("--layouts 1x4x1,1x2x2 train.py {batch_size}", "no placeholder"),
        ("--layouts 1x4x1, 1x2x2 -- python train.py", "1x4x1 and 1x2x2 would run the very same"),
        ("--layouts 1x4x1 -- torchrun train.py", "starts the processes itself"),
        ("--layouts 1x4x1 -- python -I train.py", "cannot observe Python started with -I"),
        ("--layouts 1x4x1 --set rows train.py", "is not NAME=VALUE"),
        ("--layouts 1x4x1 --set ROWS=2 train.py", "train.py assigns no ROWS"),
        ("--layouts 1x4x1 --set rows={rows} train.py", "unknown placeholder"),
        ("--layouts 1x4x1 --accept typo train.py", "'typo' is not one of"),
        ("--layouts 1x4x1 --json no/such/file.json train.py", "its folder is missing"),
    ],
)
def test_bad_input_is_status_2_with_the_cause(samestep_check, words, message):
    result = samestep_check(*words.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("raise ValueError('no such column')", [], "ValueError: no such column"),
        (
            "import atexit; atexit.register(print, 'nanobind: leaked 20 types!' + '\\n - a' * 20)\n"
            "raise ValueError('not buried')",
            [],
            "ValueError: not buried",
        ),
        ("print('nothing to do')", [], "ended with no update"),
        ("import time; time.sleep(600)", ["--timeout=1"], "no progress for 1 s, before its first"),
        ("import os; os.kill(os.getpid(), 9)", [], "killed by SIGKILL"),
    ],
)
def test_a_script_that_does_not_train_is_status_2(
    samestep_check, tmp_path, source, options, message
):
    (tmp_path / "broken.py").write_text(source)
    result = samestep_check("--layouts=1x4x1", "--json=result.json", *options, "broken.py")
    assert (result.exit_code, message in result.stderr) == (2, True), result.output
    assert not (tmp_path / "result.json").exists()


def test_one_ranks_own_error_is_a_crash_and_not_a_desync(samestep_check, python):
    result = samestep_check("--layouts=2x3x2", *command(python, "tagger crash"))
    assert result.exit_code == 2
    assert result.stderr.rstrip().endswith("KeyError: 'only on rank 1'")


@pytest.mark.soak
def test_a_framework_that_ignores_the_other_processes_is_status_2(samestep_check, python):
    result = samestep_check("--layouts=2x3x2", *command(python, "with_fabric no-devices"))
    assert result.exit_code == 2
    assert "Give Fabric devices={processes}." in result.stderr


def test_a_hang_among_ranks_is_status_1(samestep_check, python, monkeypatch):
    monkeypatch.setenv("PET_NNODES", "2")  # As Kubeflow sets it. The check must not wait for more.
    result = samestep_check("--layouts=2x3x2", *command(python, "tagger lone-barrier"))
    assert result.exit_code == 1
    assert "fault: rank-desync" in result.stdout
    assert "rank 0 entered barrier" in result.stdout


def test_an_abort_after_the_last_update_is_no_fault(samestep_check, python):
    result = samestep_check("--layouts=2x3x2", *command(python, "tagger abort-at-exit"))
    assert (result.exit_code, result.stdout[:14]) == (0, "No fault found")


def test_arguments_reach_a_package_unchanged_through_torchrun(samestep_check, python, tmp_path):
    # --n abbreviates several of torchrun's options, and it rewrites $$ and ${local_rank}.
    words = ['{"a": {"b": 1}}', 'it\'s "so"', "a b; $HOME $$ ${local_rank}", "--n", "--", "{}", ""]
    expected = [*words, "2-4-1-8"]
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(
        f"{TRAIN}\nos.environ['RANK']\nassert sys.argv[2:] == {expected!r}, sys.argv"
    )
    words.append("{processes}-{micro_batch}-{accumulation}-{batch_size}")
    result = samestep_check("--layouts", "2\u00d74X1", "--", python, "-m", "package", "4", *words)
    assert result.exit_code == 1, result.output
    assert "data-coverage at package/__main__.py:" in result.stdout


def test_a_script_that_only_runs_under_torchrun_gets_it(samestep_check, python, tmp_path):
    (tmp_path / "train.py").write_text(f"{TRAIN}\ntorch.distributed.init_process_group('gloo')")
    assert samestep_check("--layouts=1x4x1", python, "train.py", "4").exit_code == 0


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_fault_in_the_terminal_as_json_and_as_a_page(samestep_check, python, tmp_path):
    name = "my [bold] <b>train.py"
    (tmp_path / name).write_text(TRAIN)
    files = "--json", "a result.json", "--report", "a report.html"
    result = samestep_check(
        "--layouts", "1x4x1, 1x2x2", *files, "--", python, name, "--rows={micro_batch}"
    )

    assert result.exit_code == 1
    assert result.stdout.startswith("1 fault found in 3 updates on 1x4x1, 1x2x2.")
    assert f"fault: loss-scale at {name}:11 on 1x2x2" in result.stdout
    assert "Running 1x2x2" in result.stderr
    document = json.loads((tmp_path / "a result.json").read_text())
    [finding] = document["findings"]
    assert document["format"] == 1
    assert "2 times 1x4x1's" in finding.pop("evidence")
    assert finding.pop("fix").startswith("Divide this term by the accumulation count")
    assert "> 11 |         net(x).square().mean().backward()  # [red]<i>" in result.stdout
    assert finding == {
        "cause": "loss-scale",
        "severity": "fault",
        "layout": "1x2x2",
        "also_on": [],
        "step": 1,
        "where": f"{name}:11",
        "accepted": False,
    }
    page = Page((tmp_path / "a report.html").read_text())
    assert "<script>alert(1)</script>.weight" in page.text
    assert name in page.text
    assert not {"script", "b", "i"} & set(page.tags)
    assert "backward()  # [red]<i>" in page.text
    assert page.tags.index("article") < page.tags.index("img") < page.tags.index("table")
    assert [source[:11] for source in page.sources] == ["data:image/"]


@pytest.mark.parametrize(
    ("words", "layouts", "captions"),
    [
        ("tagger", ALL, ["Each gradient"]),
        ("carried rate-by-batch few-batches print-last", ONE, ["learning rate", "'s loss by"]),
        ("tagger lone-barrier", ALL, []),
    ],
)
def test_a_page_has_the_plots_of_its_findings_and_no_table_of_rounding(words, layouts, captions):
    page = Page(to_html(conclude(load(words, layouts), words, ())))
    assert len(page.sources) == len(captions)
    assert all(caption in page.text for caption in captions)
    assert "table" not in page.tags


def test_ranks_that_part_before_any_update_still_get_a_page():
    [trial] = trials = load("tagger unseen-clash", "2x3x2")
    trial.own.ranks = [
        events[: next(i for i, e in enumerate(events) if isinstance(e, Update))]
        for events in trial.own.ranks
    ]
    assert "1 fault found in 0 updates" in Page(to_html(conclude(trials, "", ()))).text


def test_an_accepted_cause_is_reported_but_passes(samestep_check, python):
    words = "--layouts=1x4x1,1x2x2", "--accept=loss-scale", python, "train.py", "{micro_batch}"
    result = samestep_check(*words)
    assert result.exit_code == 0
    assert "accepted: loss-scale" in result.stdout


def test_assert_layout_invariant(python, tmp_path):
    options = {"steps": 2, "cwd": tmp_path}
    assert_layout_invariant(command(python, "classifier"), ONE.split(","), **options)
    with pytest.raises(AssertionError, match=r"loss-scale at classifier\.py:\d+"):
        assert_layout_invariant(command(python, "classifier undivided"), ONE, **options)
    with pytest.raises(CheckError, match="does not exist"):
        assert_layout_invariant([tmp_path / "missing.py"], ONE)
    with pytest.raises(CheckError, match="list of words"):
        assert_layout_invariant("train.py --rows 3", ONE)


@pytest.mark.parametrize("size", [2, 6, 7, 9, 12, 32, 49, 100, 4096])
def test_chosen_layouts_keep_the_batch_and_split_it(size):
    layouts = telling_layouts(size)
    assert {layout.batch_size for layout in layouts} == {size}
    assert layouts[0].pieces == 1 < layouts[1].accumulation
    assert (layouts[-1].processes > 1) == (size % 7 != 0)


@pytest.mark.parametrize(("layouts", "used"), [("1x4x1,2x2x1", ["3", "5"]), ("1x6x1,3x2x1", [])])
def test_with_too_few_gpus_every_layout_runs_on_the_cpu(monkeypatch, layouts, used):
    monkeypatch.setattr(experiment, "visible_gpus", lambda command: ["3", "5"])
    with experiment.open_experiment([__file__], parse_layouts(layouts)) as opened:
        assert opened.launcher.gpus == used


def test_the_checker_loads_neither_torch_nor_the_engine():
    listing = "import sys, samestep.testing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    ours = {name.split(".")[1] for name in modules if name.startswith("samestep.")}
    assert (ours, "torch" in modules) == ({"check", "testing"}, False)
