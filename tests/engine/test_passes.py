"""What only `Run`, `backward` and `evaluate` can meet. The rest is in the contract."""

import traceback
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from torch import nn

import samestep as ss
from samestep import Mean
from tests import front_ends, tagging
from tests.reference import assert_close
from tests.test_contract import DATA, Centered, Net, trained


def update(model, loss, state=None, **options):
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
    options = {
        "state": {"net": learner, **(state or {})},
        "micro_batch": 6,
        "progress": False,
    } | options
    with ss.Run(ss.Plan(12, batch_size=12, steps=1, shuffle=False), DATA[:12], **options) as run:
        [result] = (step.update(learner, loss) for step in run)
    return result


def two_denominators(model, x):
    """So that the step is run twice."""
    errors = model(x)[:, 0] ** 2
    return Mean(errors) + Mean(errors, where=x[:, 0] > 0)


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 1).double()


class Box:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Box(self.x.to(device))


@dataclass
class Record:
    arrays: list


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x.numpy(), torch.from_numpy),
        (Box, lambda batch: batch.x),
        (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
        (
            lambda x: {"a": Record([x.numpy()])},
            lambda batch: torch.from_numpy(batch["a"].arrays[0]),
        ),
    ],
)
def test_a_loss_may_write_to_any_leaf_of_its_batch(wrap, unwrap):
    model = linear()
    expected = update(other := linear(), lambda x: two_denominators(other, x / 2))
    found = update(
        model,
        lambda batch: two_denominators(model, unwrap(batch).mul_(0.5)),
        collate=lambda rows: wrap(torch.stack(rows)),
    )
    assert_close(dict(found), dict(expected))


def test_state_a_loss_object_and_a_free_metric_see_each_sample_once():
    class Loss:
        rows = 0

        def __call__(self, x):
            self.rows += len(x)
            progress["rows"] += len(x)
            metric.update(len(x))
            return two_denominators(model, x)

    model, loss, progress, metric = linear(), Loss(), {"rows": 0}, torchmetrics.SumMetric()
    update(model, loss, {"progress": progress})
    assert (loss.rows, progress["rows"], metric.compute()) == (12, 12, 12)


def test_a_parameter_outside_the_model_gets_no_gradient_from_a_late_micro_batch():
    model, gain = linear(), nn.Parameter(torch.ones((), dtype=torch.float64))
    ss.backward(
        model, DATA.split(9), lambda x: Mean(model(x) * (gain if x[0, 1] == DATA[27, 1] else 1))
    )
    assert gain.grad is None


def test_a_run_names_a_parameter_that_no_optimizer_holds():
    model, gain = linear(), nn.Parameter(torch.ones(()))
    with pytest.warns(ss.SamestepWarning, match="outside the model.*optimizer"):
        update(model, lambda x: Mean(model(x) * gain))
    assert gain.grad is None


def test_an_evaluation_stops_on_a_side_effect():
    def evaluate(**options):
        model = Centered()
        return ss.evaluate(model, DATA, lambda x: Mean.from_mean(model(x), 1), **options)["loss"]

    with pytest.raises(ss.SamestepError, match=r"side effect.*`center`"):
        evaluate(micro_batch=12)
    assert evaluate(micro_batch=36) == Centered()(DATA).item()
    assert evaluate(micro_batch=12, accept=["side effect"]) > 0


def test_a_mean_over_nothing_that_is_written_by_hand_is_exact_under_fsdp(ranks):
    def train():
        from torch.distributed.fsdp import fully_shard

        model = Net()
        fully_shard(model.layer)
        front_ends.run(fully_shard(model), DATA, micro_batch=4)
        return tagging.full_state(model)

    assert_close(ranks(2, train), [trained(front_ends.whole_batch).state_dict()] * 2)


def test_ranks_that_run_different_shards_stop_and_do_not_hang(ranks, transport):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(self.rare(x) if x[0, 1] == DATA[6, 1] else x)

    def train():
        from torch.distributed.fsdp import fully_shard

        model = Branching(4, 1).double()
        model.rare = fully_shard(nn.Linear(4, 4).double())
        update(fully_shard(model), lambda x: Mean(model(x)))

    assert all("another at `rare`" in str(error) for error in ranks.errors(2, train))


def test_few_frames_lie_between_the_update_and_the_loss():
    def loss(x):
        stacks.append(traceback.extract_stack())
        return Mean(model(x))

    model, stacks, package = linear(), [], Path(ss.__file__).parent
    update(model, loss)
    assert 0 < sum(package in Path(frame.filename).parents for frame in stacks[-1]) <= 7
