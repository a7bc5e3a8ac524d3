"""A resume refuses what the script changed, and keeps what the loop changed."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import samestep as ss
from tests.reference import assert_close

PLAN = ss.Plan(8, batch_size=4, steps=6)
DATA = torch.linspace(-1, 1, 16).view(8, 2)


def build(lr=0.1, schedule=None, apart=None, frozen=False, clip_norm=None):
    """`schedule` makes the learner's scheduler, and `apart` one that the loop steps."""
    torch.manual_seed(0)
    model, seen = nn.Linear(2, 1), {"tokens": 0}
    model.bias.requires_grad_(not frozen)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    scheduler = schedule and schedule(optimizer, seen)
    learner = ss.Learner(model, optimizer, scheduler=scheduler, clip_norm=clip_norm)
    return model, {"net": learner, "seen": seen} | ({"apart": apart(optimizer)} if apart else {})


def train(directory, model, state, stop_after=None, plan=PLAN):
    with ss.Run(plan, DATA, state=state, directory=directory, progress=False) as run:
        for step in run:
            result = step.update(state["net"], lambda x: ss.Mean((model(x) - 1) ** 2))
            state["seen"]["tokens"] += result.counts["loss"]
            if isinstance(state.get("apart"), lr_scheduler.ReduceLROnPlateau):
                state["apart"].step(1.0)
            elif "apart" in state:
                state["apart"].step()
            if step.number == stop_after:
                step.save()
                break
    return model.state_dict()


def in_tokens(total):
    return lambda o, seen: lr_scheduler.LambdaLR(o, lambda _: 1 - seen["tokens"] / total)


def warm_up(updates):
    return lambda o, _=None: lr_scheduler.LambdaLR(o, lambda n: min(1, n / updates))


def plateau(factor):
    return lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=factor, patience=0)


def cyclic(decay):
    return lambda o, _: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, scale_fn=lambda n: decay**n)


CHANGES = [
    ({}, {"lr": 0.001}, "lr was 0.1, now 0.001"),
    ({}, {"frozen": True}, "`bias.requires_grad` was True, now False"),
    ({"schedule": in_tokens(100)}, {"schedule": in_tokens(200)}, "function 1 at update"),
    ({"schedule": cyclic(0.9)}, {"schedule": cyclic(0.5)}, "function 1 at update"),
    ({"apart": warm_up(4)}, {"apart": warm_up(5)}, "function 1 at update"),
    ({"apart": plateau(0.5)}, {"apart": plateau(0.1)}, "factor was 0.5, now 0.1"),
]


@pytest.mark.parametrize("stop_after", [3, None], ids=["unfinished", "finished"])
@pytest.mark.parametrize(("before", "after", "message"), CHANGES)
def test_a_changed_setting_is_refused_and_the_old_one_resumes(
    tmp_path, before, after, message, stop_after
):
    train(tmp_path, *build(**before), stop_after)
    model, state = build(**after)
    with pytest.raises(ss.SamestepError, match=message):
        train(tmp_path, model, state)
    assert_close((model.state_dict(), state["seen"]), (build()[0].state_dict(), {"tokens": 0}))
    assert_close(train(tmp_path, *build(**before)), train(None, *build(**before)), tolerance=0)


def test_a_new_clip_norm_is_refused_only_if_no_step_is_left_to_use_it(tmp_path):
    train(tmp_path, *build(), stop_after=3)
    train(tmp_path, *build(clip_norm=0.5))
    with pytest.raises(ss.SamestepError, match="clip_norm was"):
        train(tmp_path, *build(clip_norm=2.0))


def test_a_short_warm_up_is_noticed_late_in_a_run(tmp_path):
    plan = ss.Plan(8, batch_size=4, steps=130)
    train(tmp_path, *build(schedule=warm_up(2)), plan=plan)
    with pytest.raises(ss.SamestepError, match="summed over the updates"):
        train(tmp_path, *build(schedule=warm_up(3)), plan=plan)


@pytest.mark.parametrize("options", [{"schedule": warm_up(9)}, {"apart": plateau(0.5)}])
def test_the_same_objects_go_on_in_a_notebook_unless_they_were_edited(tmp_path, options):
    job = build(**options)
    train(tmp_path, *job, stop_after=2)
    train(tmp_path, *job, stop_after=4)
    assert_close(train(tmp_path, *build(**options)), train(None, *build(**options)), tolerance=0)
    job[0].bias.requires_grad_(False)
    with pytest.raises(ss.SamestepError, match="requires_grad"):
        train(tmp_path, *job)
