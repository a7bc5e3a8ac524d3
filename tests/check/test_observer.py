"""Watching a script does not change it."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile

import pytest

from samestep.check import events
from samestep.check.diagnose.conclude import conclude
from samestep.check.experiment import open_experiment
from samestep.check.layouts import parse_layouts

from .pairs import command

soak = pytest.mark.soak


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    scratch = tmp_path / ("longer-than-a-socket-allows" * 4)  # As TMPDIR is on macOS.
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with contextlib.ExitStack() as stack:
        yield lambda words, layout: stack.enter_context(
            open_experiment(words, [layout], cwd=tmp_path, steps=999)
        )


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("classifier drop noise numpy-noise augment workers penalty batch-norm evaluate", "1x3x4"),
        pytest.param("tokens fp16 overflow fused checkpoint random", "1x3x4", marks=soak),
        pytest.param("tokens reentrant numpy", "2x3x2", marks=soak),
        pytest.param("classifier drop autograd python-noise", "2x3x2", marks=soak),
    ],
)
def test_with_no_controls_a_script_ends_on_the_same_bits(
    experiment, tmp_path, monkeypatch, words, text
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    [layout] = parse_layouts(text)
    trial = experiment(command(sys.executable, words), layout)
    plain = trial.launcher.command.argv(layout)
    if layout.processes > 1:
        plain[1:1] = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]

    unobserved = subprocess.run(plain, cwd=tmp_path, capture_output=True, text=True).stdout
    observed = trial.run(layout, controls=False)

    hashes = [set(re.findall(r"[0-9a-f]{64}", out)) for out in (unobserved, observed.output)]
    assert len(hashes[0]) == 1
    assert hashes[0] == hashes[1]
    assert sum(isinstance(event, events.Update) for event in observed.ranks[0]) == 8


SCRIPTED = """
import os, pickle, torch, torch.nn.functional as F, numpy as np

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop = torch.nn.Linear(3, 2), torch.nn.Dropout()

    def forward(self, x, y):
        return F.cross_entropy(self.drop(self.layer(x + torch.randn_like(x))), y) + torch.sum(x)

net = torch.jit.script(Net()) if hasattr(torch.jit, "script") else Net()  # Gone in torch 2.16.
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
net(torch.ones(2, 3), torch.tensor([0, 1])).backward()
optimizer.step()
pickle.loads(pickle.dumps([F.cross_entropy, torch.rand, np.random.default_rng(0)]))
print(os.environ["THEIRS"], os.environ["WANDB_MODE"])
"""


def test_torchscript_pickle_and_another_sitecustomize_still_work(
    experiment, python, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['THEIRS'] = 'ran'")
    (tmp_path / "train.py").write_text(SCRIPTED)
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "online")
    [layout] = parse_layouts("1x2x1")
    recording = experiment([python, "train.py"], layout).run(layout)
    assert "ran offline" in recording.output


LARGE = """
import sys, torch
torch.manual_seed(0)
rows, accumulation = map(int, sys.argv[1:])
net = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 1))
net.unused = torch.nn.Parameter(torch.zeros(100 * 2**20))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for index, x in enumerate(torch.randn(20, 4).split(rows), 1):
    (net(x).square().mean() / accumulation).backward()
    if index % accumulation == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


@soak
def test_weights_stay_under_the_disk_cap_and_later_updates_are_still_compared(
    experiment, python, tmp_path
):
    (tmp_path / "train.py").write_text(LARGE)
    layouts = parse_layouts("1x4x1,1x2x2")
    words = [python, "train.py", "{micro_batch}", "{accumulation}"]
    result = conclude(experiment(words, layouts[0]).trials(layouts), "", ())
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*.weights"))
    assert events.WEIGHTS_CAP / 2 < stored <= events.WEIGHTS_CAP
    assert (result.failures, result.compared) == ([], {"1x2x2": 5})
    assert any("MiB of disk" in text for text in result.controls)
