"""`resume_from=`, against one plain loop that changes its rate at the branch's step."""

import json
import math
import shutil

import pytest
import torch
from torch.optim import lr_scheduler as lr

import samestep as ss
from samestep.errors import CheckpointError, InputError

DATA = torch.randn(23, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
AT, STEPS = 6, 10


def make_model():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 3)).double()


def train(
    directory, *, rate=0.1, decay=0.0, schedule=None, by_loop=None, batch_size=5, steps=STEPS,
    frozen=False, stop=None, data=DATA, state=None, **options,
):  # fmt: skip
    model = make_model()
    model[0].requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=decay)
    learner = ss.Learner(model, optimizer, scheduler=schedule and schedule(optimizer))
    state = {"net": learner} | (state or {})
    if by_loop:
        state["schedule"] = by_loop(optimizer)
    size = len(DATA) if data is DATA else None
    plan = ss.Plan(size, batch_size=batch_size, steps=steps)
    options |= {"state": state, "directory": directory, "micro_batch": 2, "progress": False}
    with ss.Run(plan, data, **options) as run:
        for step in run:
            step.log(train=step.update(learner, lambda x: ss.Mean((model(x) - x) ** 2)))
            if by_loop and step.every(2):
                is_plateau = isinstance(state["schedule"], lr.ReduceLROnPlateau)
                state["schedule"].step(*[1.0] * is_plateau)
            if step.every(3):
                step.save()
            if step.number == stop:
                step.finish()
    return weights(model)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def reference(rates, *, decays=(0.0,) * STEPS, batch_size=5, frozen_from=STEPS + 1):
    model, plan = make_model(), ss.Plan(len(DATA), batch_size=batch_size, steps=STEPS)
    optimizer = torch.optim.AdamW(model.parameters())
    for number, (rate, decay) in enumerate(zip(rates, decays, strict=True), 1):
        optimizer.param_groups[0].update(lr=rate, weight_decay=decay)
        model[0].requires_grad_(number < frozen_from)
        optimizer.zero_grad()
        x = DATA[plan.samples(number)]
        ((model(x) - x) ** 2).mean().backward()
        optimizer.step()
    return weights(model)


def rows(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def point(directory, step=AT):
    return directory / "checkpoints" / f"step-{step:08d}"


def cool_down(optimizer):
    return lr.LambdaLR(optimizer, lambda n: min(1, (STEPS - n) / (STEPS - AT)))


def halving(optimizer):
    return lr.ExponentialLR(optimizer, 0.5)


def stepped_thrice(optimizer):
    scheduler = halving(optimizer)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    return scheduler


def plateau(optimizer):
    return lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)


def in_stages(optimizer):
    parts = [lr.ConstantLR(optimizer, 1.0), lr.LinearLR(optimizer, 1.0, 0.0, STEPS - AT)]
    return lr.SequentialLR(optimizer, parts, [AT])


FLAT, HALVED = [0.1] * AT, [0.1 / 2**n for n in range(STEPS)]
PLATEAU = [0.1, 0.1, 0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.0125, 0.0125]
BY_LOOP = [0.1 / 2 ** (n // 2) for n in range(STEPS)]
CASES = {
    "unchanged": ({"schedule": halving}, {"schedule": halving}, HALVED),
    "another rate": ({}, {"rate": 0.01}, FLAT + [0.01] * 4),
    "a cool-down": ({}, {"schedule": cool_down}, [*FLAT, 0.1, 0.075, 0.05, 0.025]),
    "in stages": ({}, {"schedule": in_stages}, [*FLAT, 0.1, 0.075, 0.05, 0.025]),
    "no more schedule": ({"schedule": halving}, {}, HALVED[:AT] + [0.1] * 4),
    "a schedule that builds on itself": ({}, {"schedule": halving}, FLAT + HALVED[AT:]),
    "the same schedule at another rate": (
        {"schedule": halving},
        {"schedule": halving, "rate": 0.2},
        HALVED[:AT] + [2 * rate for rate in HALVED[AT:]],
    ),
    "another function": (
        {"schedule": lambda o: lr.LambdaLR(o, lambda n: 1.0)},
        {"schedule": lambda o: lr.LambdaLR(o, lambda n: 0.5)},
        FLAT + [0.05] * 4,
    ),
    "a schedule in epochs over a longer run": (
        {"by_loop": lambda o: lr.ConstantLR(o, 1.0)},
        {"by_loop": lambda o: lr.CosineAnnealingLR(o, 5)},
        FLAT + [0.05 * (1 + math.cos(math.pi * n / 5)) for n in (3, 3, 4, 4)],
    ),
    "a new scheduler that the script has stepped": (
        {},
        {"by_loop": stepped_thrice},
        FLAT + BY_LOOP[AT:],
    ),
    "a plateau goes on": ({"by_loop": plateau}, {"by_loop": plateau}, PLATEAU),
    "a plateau is left out": ({"by_loop": plateau}, {}, PLATEAU[:AT] + [0.1] * 4),
    "the loop's schedule at another rate": (
        {"by_loop": halving},
        {"by_loop": halving, "rate": 0.2},
        BY_LOOP[:AT] + [2 * rate for rate in BY_LOOP[AT:]],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_branch_keeps_the_moments_and_takes_the_scripts_rates(tmp_path, case):
    parent, branch, rates = CASES[case]
    train(tmp_path / "a", **parent)
    before = snapshot(tmp_path / "a")
    options = branch | {"resume_from": point(tmp_path / "a")}
    torch.testing.assert_close(train(tmp_path / "b", **options), reference(rates))
    assert [row["train/lr"] for row in rows(tmp_path / "b")] == pytest.approx(rates)
    assert snapshot(tmp_path / "a") == before
    # It resumes as any run does, from its first checkpoint too, and needs its parent no more.
    shutil.rmtree(tmp_path / "a")
    for step in (10, 9):
        shutil.rmtree(point(tmp_path / "b", step))
    torch.testing.assert_close(train(tmp_path / "b", **options), reference(rates))
    assert [row["step"] for row in rows(tmp_path / "b")] == [*range(1, STEPS + 1)]


def test_other_settings_change_and_leave_the_schedule_alone(tmp_path):
    train(tmp_path / "a", by_loop=plateau, stop=AT, config={"decay": 0})
    changes = {"decay": 0.3, "frozen": True, "batch_size": {1: 5, AT + 1: 8}, "by_loop": plateau}
    found = train(tmp_path / "b", resume_from=tmp_path / "a", config={"decay": 0.3}, **changes)
    decays = [0.0] * AT + [0.3] * 4
    expected = reference(PLATEAU, decays=decays, batch_size={1: 5, 7: 8}, frozen_from=AT + 1)
    torch.testing.assert_close(found, expected)


ADDED = {
    "unchanged": (halving, halving, 0.1, [0.1 / 64, 0.1 / 128], [0.01 / 16, 0.01 / 32]),
    "another rate": (halving, halving, 0.2, [0.2 / 64, 0.2 / 128], [0.02 / 16, 0.02 / 32]),
    "no schedule, another rate": (None, None, 0.001, [0.001] * 2, [0.0001] * 2),
    "a new warm-up": (None, lambda o: lr.LambdaLR(o, lambda n: n > AT), 0.1, [0, 0.1], [0, 0.01]),
    "a cool-down": (None, cool_down, 0.1, [0.1, 0.075], [0.01, 0.0075]),
    "in stages": (None, in_stages, 0.1, [0.1, 0.075], [0.01, 0.0075]),
}


@pytest.mark.parametrize("case", ADDED)
def test_a_group_that_the_loop_added_keeps_its_settings_and_its_proportion(tmp_path, case):
    def gradually(directory, schedule, rate, **options):
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model[1].parameters(), lr=rate)
        learner = ss.Learner(model, optimizer, scheduler=schedule and schedule(optimizer))
        plan, state = ss.Plan(len(DATA), batch_size=5, steps=STEPS), {"net": learner}
        with ss.Run(plan, DATA, state=state, directory=directory, **options) as run:
            for step in run:
                if step.number == 3:
                    added = {"lr": 0.01, "weight_decay": 0.0}
                    optimizer.add_param_group(
                        {"params": model[0].requires_grad_().parameters()} | added
                    )
                step.log(train=step.update(learner, lambda x: ss.Mean((model(x) - x) ** 2)))
                step.save()
        return [group["weight_decay"] for group in optimizer.param_groups]

    old, new, rate, *expected = ADDED[case]
    gradually(tmp_path / "a", old, 0.1)
    for lost in ((), (8, 9, 10)):
        for step in lost:
            shutil.rmtree(point(tmp_path / "b", step))
        assert gradually(tmp_path / "b", new, rate, resume_from=point(tmp_path / "a")) == [0.01, 0]
        for group, rates in enumerate(expected):
            found = [row[f"train/lr/{group}"] for row in rows(tmp_path / "b")[AT : AT + 2]]
            assert found == pytest.approx(rates)


def test_a_branch_on_another_layout(tmp_path, ranks):
    train(tmp_path / "a", stop=AT)
    for found in ranks(3, train, tmp_path / "b", resume_from=tmp_path / "a", rate=0.01):
        torch.testing.assert_close(found, reference(FLAT + [0.01] * 4))


def test_a_stream_goes_on_where_it_stood(tmp_path):
    def stream():
        yield from DATA

    whole = train(tmp_path / "a", data=stream, schedule=cool_down)
    options = {"data": stream, "schedule": cool_down, "resume_from": point(tmp_path / "a", 3)}
    assert train(tmp_path / "b", **options).equal(whole)
    for step in (10, 9, 6):
        shutil.rmtree(point(tmp_path / "b", step))
    assert train(tmp_path / "b", **options).equal(whole)


def test_the_loops_variables_go_on_unless_they_are_left_out(tmp_path):
    shared = torch.ones(2)
    train(tmp_path / "a", stop=AT, state={"old": {"x": shared}, "rest": {"n": 3, "x": shared}})
    rest, new = {}, {"n": 0}
    train(tmp_path / "b", resume_from=tmp_path / "a", state={"rest": rest, "new": new})
    assert (rest["n"], rest["x"].tolist(), new) == (3, [1, 1], {"n": 0})


REFUSED = {
    "batch_size was 5, now 8": {"batch_size": 8},
    "which differs at step 6": {"batch_size": {1: 5, 6: 8}},
    "nothing tells how often": {"by_loop": halving},
    "would have stepped": {"by_loop": lambda o: lr.ChainedScheduler([halving(o)])},
    'state."average".. is not in the checkpoint': {"state": {"average": make_model()}},
    "LinearLR ends after 4 of": {"schedule": lambda o: lr.LinearLR(o, 1.0, 0.1, 4)},
    "AnnealingLR ends after 4 of": {"schedule": lambda o: lr.CosineAnnealingLR(o, 4)},
    "LambdaLR ends after 4": {"schedule": lambda o: lr.LambdaLR(o, lambda n: max(0, 1 - n / 4))},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_branch_is_named(tmp_path, message):
    train(tmp_path / "a", stop=AT)
    with pytest.raises(CheckpointError, match=message):
        train(tmp_path / "b", resume_from=tmp_path / "a", **REFUSED[message])
    train(tmp_path / "b", resume_from=tmp_path / "a")


def test_a_branch_needs_a_directory(tmp_path):
    with pytest.raises(InputError, match="needs a `directory`"):
        train(None, resume_from=point(tmp_path))
