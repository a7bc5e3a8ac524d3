"""Scripts get a verdict without being edited, however they start and end."""

import sys
import textwrap

import pytest

from samestep.check.constants import rewrite
from samestep.check.errors import CheckError
from samestep.check.experiment import check
from samestep.check.layouts import parse_layouts

LOOP = """
import sys, torch
ROWS = 4
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for update, batch in enumerate(torch.randn(3, 4, 3), 1):
    for x in batch.split(ROWS):
        net(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def run(python, tmp_path):
    def run(source, layouts="1x4x1", interpreter=python, **options):
        (tmp_path / "train.py").write_text(source)
        words = [interpreter, "train.py"]
        return check(words, parse_layouts(layouts), cwd=tmp_path, growth=False, **options)

    return run


def test_set_changes_a_constant_and_not_the_file(run, tmp_path):
    result = run(LOOP, "1x4x1,1x2x2", constants=["ROWS={micro_batch}"])
    assert [(f.cause, f.where) for f in result.failures] == [("loss-scale", "train.py:9")]
    assert (tmp_path / "train.py").read_text() == LOOP


@pytest.mark.parametrize(
    ("source", "name", "value", "result"),
    [
        ("A = [\n1]\nB = A", "A", "2", "A = (2\n)\nB = A"),
        ("A: int = 1\nA = A * 2", "A", "3", "A: int = (3)\nA = A * 2"),
        ("é, A = 1, 2", "A", "3", "é, A = 1, (3)"),
        ("class C:\n    A = 1\nA = 1", "C.A", "2", "class C:\n    A = (2)\nA = 1"),
        ("A = 'x'", "A", "print(1)", "A = ('print(1)')"),
    ],
)
def test_set_replaces_only_the_value_and_keeps_the_lines(tmp_path, source, name, value, result):
    (script := tmp_path / "train.py").write_text(source, encoding="utf-8")
    assert rewrite(script, {name: value}) == {script: result.encode()}


@pytest.mark.parametrize(
    "ending",
    ["raise OSError('no display')", "try: 1 / 0\nexcept Exception: sys.exit('no display')"],
)
def test_a_crash_after_the_loop_costs_no_verdict(run, ending):
    result = run(LOOP + ending)
    assert result.steps == 3
    assert "crashed on 1x4x1" in result.unchecked[0]


def test_a_crash_inside_the_loop_is_the_scripts_own_error(run):
    source = LOOP + "    assert update < 2, 'bad row'"
    with pytest.raises(CheckError, match=r"(?s)crashed after update 2\. --steps 2.*: bad row$"):
        run(source)
    assert run(source, steps=2).steps == 2
    handled = f"try:{textwrap.indent(source, '    ')}\nexcept AssertionError:\n    sys.exit(3)"
    with pytest.raises(CheckError, match="bad row"):
        run(handled)


def test_exports_and_compilation_during_training(run):
    result = run(
        LOOP.replace("optimizer = ", "compiled = torch.compile(net)\noptimizer = ")
        + """    trace = getattr(torch.jit, "trace", lambda net, _: net)  # Gone in torch 2.16.
    assert trace(net.eval(), x)(x).equal(compiled(x))
    assert torch.export.export(net, (x,)).module()(x).equal(net(x))
    net.train()
"""
    )
    assert (result.steps, result.failures) == (3, [])
    assert "torch.compile was off." in result.controls


def test_a_library_may_be_the_one_to_import_torch(run):
    source = f"import accelerate{LOOP}    accelerate.Accelerator().log({{'odd': 1.0}})"
    result = run(source, interpreter=sys.executable)
    assert any("'odd'" in text for text in result.unchecked)


@pytest.mark.parametrize(
    "demand", ["torch.cuda.device_count() > 1", "not torch.cuda.is_available()"]
)
def test_a_script_gets_the_gpus_that_it_insists_on(run, demand):
    assert run(f"import torch; assert {demand}{LOOP}").steps == 3
