"""An "auto" limit under a ramp."""

import torch

import samestep as ss
from tests.reference import assert_close

DATA = torch.randn(500, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def train(micro_batch, stop=None, **options):
    torch.manual_seed(0)
    model, limits = torch.nn.Linear(3, 1).double(), {}
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.01))
    plan = ss.Plan(len(DATA), batch_size={1: 2, 6: 256}, steps=40)
    options |= {"micro_batch": micro_batch, "progress": False, "audit": False}
    with ss.Run(plan, DATA, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda batch: ss.Mean(model(batch) ** 2))
            limits[step.number] = run.limits["micro_batch"]
            if step.number == stop:
                step.save()
                break
    return dict(model.state_dict()), limits


def test_it_searches_again_once_the_step_has_grown_and_a_resume_keeps_that(ranks, tmp_path):
    limits = {}
    for stop in (4, 33, None):
        [(weights, own), (_, other)] = ranks(2, train, "auto", stop, directory=tmp_path)
        assert own == other
        limits |= own
    assert limits[5] == 2 < max(limits.values())
    assert len({limits[number] for number in range(33, 41)}) == 1
    assert_close(weights, train(256)[0])
