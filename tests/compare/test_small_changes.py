"""Changes that move the numbers by little more than rounding does."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import samestep as ss
from samestep.compare.stored import read_run
from samestep.compare.verdict import OTHER, SAME, UNKNOWN, compare

X = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).long()
STEPS, LATE = 24, 12


def adamw(*groups):
    """Each group is the places of its layers, and its settings."""

    def make(model):
        own = [
            {"params": [p for at in places for p in model[at].parameters()], **settings}
            for places, settings in groups
        ]
        return [torch.optim.AdamW(own, 3e-3)]

    return make


def with_muon(model, decay=0.01):
    rest = [each for each in model.parameters() if each is not model[2].weight]
    return [
        torch.optim.AdamW(rest, 3e-3, weight_decay=decay),
        torch.optim.Muon([model[2].weight], 3e-3, weight_decay=0.1),
    ]


def train(directory, optimizers=None, *, ema=0.9, labels=Y, scale=1.0, body=None, **options):
    """Layers 2 and 4 have one shape. `scale` multiplies the loss from step `LATE` on."""
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16))
    middle = nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh()
    model = nn.Sequential(first, nn.Tanh(), *middle, nn.Linear(16, 2))
    own = (optimizers or adamw(((0, 2, 4, 6), {})))(model)
    learner = ss.Learner(model, own)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(ema))
    data = torch.utils.data.TensorDataset(X, labels)

    def loss(net, factor=1.0):
        return lambda b: ss.Mean(factor * F.cross_entropy(net(b[0]), b[1], reduction="none"))

    plan = ss.Plan(len(X), batch_size=16, steps=STEPS, norm_group=8)
    state = {"net": learner, "ema": average}
    with ss.Run(plan, data, state=state, directory=directory, progress=False, **options) as run:
        for step in run:
            if body:
                body(step, model, own[0])
            step.log(train=step.update(learner, loss(model, scale if step.number >= LATE else 1)))
            average.update_parameters(model)
            if step.every(12):
                step.log(val=run.evaluate(data, loss(average)))
    return read_run(directory)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"))


def told(result, status, text=""):
    assert result.status == status, result.findings
    assert text in " ".join(each.text for each in result.findings)
    return result


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [("weight_decay", 0.0, 1e-4), ("lr", 3e-3, 3.003e-3), ("amsgrad", False, True)],
)
def test_settings_are_compared_for_each_parameter(tmp_path, name, usual, other):
    usual, other = {name: usual}, {name: other}
    a = train(tmp_path / "a", adamw(((0, 2, 6), usual), ((4,), other)))
    regrouped = adamw(((4,), other), ((6, 0), usual), ((2,), usual))
    told(compare(a, train(tmp_path / "b", regrouped, micro_batch=8)), SAME)
    moved = train(tmp_path / "c", adamw(((0, 4, 6), usual), ((2,), other)), micro_batch=8)
    told(compare(a, moved), OTHER, "some parameters have another value")
    weights = moved.attempts[0]["weights"]
    moved.attempts[0]["weights"] = dict(reversed(weights.items()))
    if name != "amsgrad":  # That also shows in the numbers.
        told(compare(a, moved), UNKNOWN, "cannot be matched")


def test_settings_that_change_places_midway_or_have_no_record(tmp_path):
    def swap(step, model, optimizer):
        if step.number == LATE:
            for group in optimizer.param_groups:
                group["weight_decay"] = 1e-4 - group["weight_decay"]

    groups = adamw(((0, 2), {"weight_decay": 1e-4}), ((4, 6), {"weight_decay": 0.0}))
    a, b = train(tmp_path / "a", groups), train(tmp_path / "b", groups, body=swap, micro_batch=8)
    assert told(compare(a, b), OTHER, "`weight_decay` is 0 to 0.0001 in both").step == LATE
    b = train(
        tmp_path / "c", adamw(((0, 2), {"weight_decay": 0.0}), ((4, 6), {"weight_decay": 1e-4}))
    )
    for run in (a, b):
        shutil.rmtree(run.path / "_record")
    told(compare(read_run(a.path), read_run(b.path)), UNKNOWN, "which parameters those groups")


def test_a_rates_last_digits_do_not_count(tmp_path):
    a, b = (
        train(tmp_path / str(size), adamw(((0, 2), {"lr": rate}), ((4, 6), {})), micro_batch=size)
        for rate, size in ((1e-3, 16), (1e-3 * (1 + 2e-7), 8))
    )
    told(compare(a, b), SAME)


def test_under_muon_values_are_true_and_one_label_shows(tmp_path):
    a = train(tmp_path / "a", with_muon)
    told(compare(a, train(tmp_path / "b", with_muon, micro_batch=8)), SAME)
    b = train(tmp_path / "c", lambda model: with_muon(model, 0.02))
    told(compare(a, b), OTHER, "`weight_decay` is 0.01 to 0.1 in A and 0.02 to 0.1 in B")
    labels, plan = Y.clone(), ss.Plan(len(X), batch_size=16, steps=STEPS, norm_group=8)
    labels[plan.samples(6)[0]] ^= 1
    result = compare(a, train(tmp_path / "d", with_muon, labels=labels, micro_batch=8))
    assert result.status != SAME
    assert result.step == 6


def test_an_evaluation_that_differs_more_than_the_training(plain, tmp_path):
    told(compare(plain, train(tmp_path / "a", micro_batch=8)), SAME)
    told(compare(plain, train(tmp_path / "b", ema=0.85, micro_batch=8)), UNKNOWN, '"val/loss"')
    told(compare(plain, train(tmp_path / "c", ema=0.85)), OTHER, '"val/loss"')
    a = train(tmp_path / "d", config={"ema": 0.9})
    b = train(tmp_path / "e", ema=0.897, config={"ema": 0.897}, micro_batch=8)
    told(compare(a, b), UNKNOWN, "config: ema")


def test_runs_that_agreed_in_every_bit_do_not_part_by_rounding(plain, tmp_path):
    slight = train(tmp_path / "a", scale=1 + 1e-6)
    told(compare(plain, slight), UNKNOWN, "agree in every bit for 11 steps")
    clear = train(tmp_path / "b", scale=1 + 2e-5)
    assert told(compare(plain, clear), OTHER, "agree in every bit").step == LATE

    # The same numbers, had they come from a GPU.
    a = read_run(plain.path)
    for run in (a, slight, clear):
        run.attempts[0]["hardware"]["device"] = "cuda"
    told(compare(a, slight), SAME)
    told(compare(a, clear), UNKNOWN, "a kernel that does not repeat")


class StopError(Exception):
    pass


def test_a_restart_or_a_smaller_limit_is_a_cause_of_rounding(plain, tmp_path):
    def stop(step, *_):
        if step.number == LATE:
            step.save()
        elif step.number > LATE:
            raise StopError

    with pytest.raises(StopError):
        train(tmp_path / "a", body=stop)
    resumed = train(tmp_path / "a", micro_batch=8)
    assert told(compare(plain, resumed), SAME).first_difference >= LATE

    def run_out_once(step, model, optimizer):
        def fail(*_):
            hook.remove()
            raise torch.OutOfMemoryError("out of memory")

        if step.number == LATE:
            hook = model.register_forward_pre_hook(fail)

    with pytest.warns(ss.SamestepWarning, match="ran out of memory"):
        shrunk = train(tmp_path / "b", body=run_out_once)
    assert told(compare(plain, shrunk), SAME).first_difference >= LATE


def test_a_clamp_in_both_twins_is_no_change(tmp_path):
    def clamp(step, model, optimizer):
        model[2].weight.data.clamp_(-0.1, 0.1)

    a, b = (train(tmp_path / str(size), body=clamp, micro_batch=size) for size in (8, 16))
    assert (a.updates["edited"] > 0).any()
    told(compare(a, b), SAME)
