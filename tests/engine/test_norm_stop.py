"""With no `norm_group`, BatchNorm stops a step that is cut; and what a resume makes of groups."""

import shutil

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.errors import CheckpointError
from tests import front_ends
from tests.checkpoint.records import edit_records
from tests.engine import norm_models as models
from tests.engine.norm_models import MODELS, Net, plain_loop
from tests.engine.test_norm_groups import ROWS, plan_of, train
from tests.reference import assert_close

PLAN = plan_of(norm_group=None)
FRONT_ENDS = [front_ends.run, front_ends.lightning, front_ends.trainer]


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize("front_end", [*FRONT_ENDS, front_ends.backward])
def test_it_stops_with_nothing_changed_unless_accepted(front_end, audit):
    model, options = MODELS["1d"](), {"micro_batch": 4, "count": len, "audit": audit}
    fix = "a `Run` whose plan" if front_end is front_ends.backward else "Add `norm_group=4`"
    with pytest.raises(ss.SamestepError, match=f"layer `(net.)?norm`.*{fix}"):
        front_end(model, ROWS[:24], **options)
    assert_close(model.state_dict(), MODELS["1d"]().state_dict(), tolerance=0)
    front_end(model, ROWS[:24], accept=["BatchNorm"], **options)
    assert_close(model.state_dict(), plain_loop(MODELS["1d"](), ROWS[:24], size=4))


@pytest.mark.parametrize(
    ("name", "micro_batch", "words"),
    [
        ("1d", 5, "`norm_group=4`.* it gives .*not cut are `norm_group=12`"),
        ("1d", 1, "`norm_group=1`"),
        ("untracked", 6, "`norm_group=6`"),
        ("sync", 6, "`norm_group=6`"),
    ],
)
def test_the_line_to_add(name, micro_batch, words):
    with pytest.raises(ss.SamestepError, match=words):
        train(MODELS[name](), PLAN, micro_batch=micro_batch)


def test_all_ranks_stop_though_one_has_no_samples(ranks):
    plan = plan_of(norm_group=None, batch_size=4)
    errors = ranks.errors(3, lambda: train(MODELS["1d"](), plan))
    assert all("Add `norm_group=2`" in str(error) for error in errors)


def test_a_step_that_is_not_cut_needs_no_groups():
    assert_close(train(MODELS["1d"](), PLAN), plain_loop(MODELS["1d"](), ROWS, size=12))


def test_a_layer_that_starts_to_train_later_stops_then():
    model = MODELS["1d"]()
    with pytest.raises(ss.SamestepError, match=r"Step 3 .*norm_group"):
        train(model, PLAN, micro_batch=4, before=lambda number: model.norm.train(number == 3))


def test_the_mode_that_the_loss_sets_is_the_one_that_counts():
    def using(training):
        def use(norm, hidden):
            result = models.flat(norm.train(training), hidden)
            norm.eval()
            return result

        return Net(nn.BatchNorm1d(4).train(not training), use)

    assert_close(train(using(False), PLAN, micro_batch=4), plain_loop(using(False), ROWS))
    with pytest.raises(ss.SamestepError, match="norm_group"):
        train(using(True), PLAN, micro_batch=4, audit=False)


def test_sync_batchnorm_goes_on_only_while_it_sees_the_whole_step(ranks):
    class OnCpu(nn.SyncBatchNorm):
        """torch's refuses to run on a CPU once there is a process group."""

        forward = nn.BatchNorm1d.forward

    def compute(**options):
        train(Net(OnCpu(4), models.flat), PLAN, **options)

    ranks(2, compute)
    assert all("norm_group" in str(error) for error in ranks.errors(2, compute, micro_batch=3))


def test_a_layer_that_is_not_in_the_state_stops_it_too():
    model, teacher = MODELS["1d"]().eval(), MODELS["1d"]()

    def loss(batch):
        return ss.Mean((model.encode(batch) - teacher.encode(batch).detach()).square())

    with pytest.raises(ss.SamestepError, match="Add `norm_group=4`"):
        train(model, PLAN, loss=loss, micro_batch=4)


def test_a_direct_call_with_no_groups_is_a_coupled_loss():
    with pytest.raises(ss.SamestepError, match="coupled"):
        train(MODELS["direct"](), PLAN, micro_batch=4)


class Stop(Exception):
    pass


def first_step(front_end, folder, model=None, **options):
    """Save step 1 of 2."""

    def on_call(_):
        if not torch.equal(model.last.bias, bias):
            raise Stop

    model = model or MODELS["1d"]()
    bias, model.on_call = model.last.bias.detach().clone(), on_call
    with pytest.raises(Stop):
        resumed(front_end, folder, model, **{"audit": False} | options)


def resumed(front_end, folder, model=None, **options):
    model = model or MODELS["1d"]()
    front_end(model, ROWS[:24], folder=folder, count=len, **{"micro_batch": 4} | options)
    return model.state_dict()


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_other_groups_are_another_experiment_unless_the_checkpoint_is_older(front_end, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    first_step(front_end, old, accept=["BatchNorm"])
    with pytest.raises(CheckpointError, match="norm_group was None, now 4"):
        resumed(front_end, old, norm_group=4)
    edit_records(old, lambda record: record["plan"].pop("norm_group"))
    shutil.copytree(old, new)
    expected = plain_loop(MODELS["1d"](), ROWS[:24], size=4)
    assert_close(resumed(front_end, old, accept=["BatchNorm"]), expected)
    assert_close(resumed(front_end, new, norm_group=4, micro_batch=8), expected)

    first_step(front_end, tmp_path / "grouped", norm_group=4)
    for other in (2, None):
        with pytest.raises(CheckpointError, match=f"norm_group was 4, now {other}"):
            resumed(front_end, tmp_path / "grouped", norm_group=other)


def test_a_run_may_take_groups_that_change_nothing_of_its_past(tmp_path):
    whole, frozen = tmp_path / "whole", tmp_path / "frozen"
    first_step(front_ends.run, whole, micro_batch=12)
    found = resumed(front_ends.run, whole, micro_batch=12, norm_group=12)
    assert_close(found, plain_loop(MODELS["1d"](), ROWS[:24], size=12))
    first_step(front_ends.run, frozen, MODELS["1d"]().eval())
    found = resumed(front_ends.run, frozen, MODELS["1d"]().eval(), norm_group=4)
    assert_close(found, plain_loop(MODELS["1d"]().eval(), ROWS[:24]))


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_layer_that_only_combine_calls_sees_the_whole_step(ranks, bitwise):
    def fit(micro_batch, encodes_too=False):
        torch.manual_seed(0)
        linear, norm = model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double()
        data, optimizer = torch.randn(len(ROWS), 3).double(), front_ends.sgd(model)
        learner = ss.Learner(model, optimizer)

        def combine(rows):
            return norm(rows).sin().mean(0).square().sum()

        if micro_batch is None:
            for number in range(1, PLAN.steps + 1):
                optimizer.zero_grad()
                combine(linear(data[PLAN.samples(number)])).backward()
                optimizer.step()
            return model.state_dict()
        options = {"micro_batch": micro_batch, "bitwise": bitwise, "progress": False}
        with ss.Run(PLAN, data, state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, ss.Joint(model if encodes_too else linear, combine))
        return model.state_dict()

    assert_close([fit(5), *ranks(2, fit, 6), *ranks(3, fit, 2)], [fit(None)] * 6)
    if not bitwise:
        with pytest.raises(ss.SamestepError, match="norm_group"):
            fit(4, encodes_too=True)
