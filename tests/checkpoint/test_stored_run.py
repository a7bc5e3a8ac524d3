"""A stored run with a config, best checkpoints, shared frozen weights and a record still opens.

`stored_run` is what `train(folder, stop=4)` wrote. It is never to be written again.
"""

import shutil
from pathlib import Path

import torch

import samestep as ss
from samestep.compare.stored import read_run
from samestep.compare.verdict import SAME, compare

STORED = Path(__file__).parent / "stored_run"


def train(directory, stop=None):
    # No generator makes the weights, since its stream may change.
    table = torch.nn.Embedding.from_pretrained((torch.arange(70_000.0) % 7 / 7).view(-1, 10))
    model = torch.nn.Sequential(table, torch.nn.Linear(10, 1, bias=False))
    torch.nn.init.constant_(model[1].weight, 0.5)
    learner = ss.Learner(model, torch.optim.SGD(model[1].parameters(), lr=0.05, momentum=0.5))
    plan, data = ss.Plan(23, batch_size=5, steps=8), torch.arange(23)
    options = {"directory": directory, "config": {"table": {"width": 10}}, "progress": False}
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        for step in run:
            step.log(train=step.update(learner, lambda x: ss.Mean((model(x) - 1) ** 2)))
            if step.every(4):
                run.evaluate(data, lambda x: ss.Mean(model(x)))
                step.save("best", by=step.number)
            if step.number == stop:
                break
    return model


def test_it_resumes_into_the_unbroken_run(tmp_path, capsys):
    old, new = shutil.copytree(STORED, tmp_path / "old"), tmp_path / "new"
    assert any(old.glob("checkpoints/best-00000004/frozen-*"))
    torch.testing.assert_close(train(old).state_dict(), train(new).state_dict())
    assert "after step 4 of 8" in capsys.readouterr().err
    assert [(each.step, each.value) for each in ss.checkpoints(old)] == [(4, 4), (8, None)]
    result = compare(read_run(old), read_run(new))
    assert result.status == SAME
    [gaps] = result.gaps
    assert (gaps.steps.tolist(), gaps.has_directions) == ([*range(1, 9)], True)
    assert gaps.gradient.max() < 1e-5
    first, second = (dict(run.noted("evaluated"))[4] for run in (result.a, result.b))
    assert (len(first), first) == (23, second)
    assert not {"weights", "data", "config", "options"} & {
        each.section for each in result.differences
    }
