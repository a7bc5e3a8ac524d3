"""Mixtures and ramps through `Run`."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import ConcatDataset

import samestep as ss
from samestep.loggers import progress
from tests import reference, tagging
from tests.reference import assert_close

SENTENCES = reference.sentences(23)
DATA, LENGTHS = ConcatDataset([SENTENCES[:18], SENTENCES[18:]]), reference.lengths_of(SENTENCES)
MIXED = {"size": [18, 5], "mix": {1: [0.7, 0.3], 6: [0.2, 0.8]}, "steps": 9}
PLANS = {
    "samples": MIXED | {"batch_size": {1: 2, 4: 7}},
    "tokens": MIXED | {"batch_tokens": {1: 14, 4: 45}, "lengths": LENGTHS},
    "ramp": {"size": 23, "batch_size": {1: 2, 4: 7}, "epochs": 2, "tail": "carry"},
    "draws": {
        "size": 23,
        "batch_size": 4,
        "epochs": 3,
        "sampling_weights": LENGTHS,
        "epoch_size": 9,
    },
}


def rows_in(directory):
    return list(map(json.loads, (directory / "metrics.jsonl").read_text().splitlines()))


def squares(model):
    return lambda batch: ss.Mean(model(batch[0])[:, 0] ** 2)


def walk(options, directory, stop=None, **more):
    plan = ss.Plan(**options)
    data = range(sum(options["size"])) if options.get("mix") else DATA
    with ss.Run(plan, data, directory=directory, **{"progress": False} | more) as run:
        for step in run:
            if step.number == stop:
                step.save()
                break


@pytest.mark.parametrize("kind", PLANS)
def test_a_resume_on_other_layouts_matches_the_whole_batch_loop(ranks, tmp_path, kind):
    plan, rows = ss.Plan(**PLANS[kind]), []
    for processes, micro_batch, stop in [(1, 3, 3), (3, 1, 6), (2, None, None)]:
        options = {"micro_batch": micro_batch, "stop_after": stop, "directory": tmp_path}
        weights, more = ranks(processes, tagging.train, DATA, plan, **options)[-1]
        rows += more
    steps = tagging.steps_of(plan)
    assert_close((weights, rows), reference.train(SENTENCES, steps))
    for row in rows_in(tmp_path):
        small = [index for step in steps[: row["step"]] for index in step if index >= 18]
        expected = {"mix/1/samples": len(small), "mix/1/passes": len(small) / 5}
        if kind == "tokens":
            expected["mix/1/tokens"] = sum(LENGTHS[index] for index in small)
        logged = {name: value for name, value in row.items() if name.startswith("mix/1")}
        assert logged == (expected if "mix" in PLANS[kind] else {})


def test_bitwise_mode_keeps_its_bits_through_a_resume(ranks, tmp_path):
    plan, options = ss.Plan(**PLANS["tokens"]), {"bitwise": True, "micro_tokens": 24}
    [(expected, _)] = ranks(1, tagging.train, DATA, plan, **options)
    ranks(3, tagging.train, DATA, plan, directory=tmp_path, stop_after=5, **options)
    weights, _ = ranks(2, tagging.train, DATA, plan, directory=tmp_path, **options)[0]
    assert_close(weights, expected, tolerance=0)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("samples", {"batch_size": {1: 2, 5: 7}}, "batch_size was {1: 2, 4: 7}.*differs at step 4"),
        ("samples", {"mix": [0.6, 0.4]}, r"plan's mix was .*now \[0.6.*differs at step 1"),
        ("samples", {"size": [17, 6]}, r"plan's size was \[18, 5\], now \[17, 6\]"),
        ("samples", {"size": 23, "mix": None}, "plan's mix was .*now None"),
        ("tokens", {"batch_tokens": 14}, "plan's batch_tokens was .*differs at step 4"),
        ("ramp", MIXED | {"epochs": None}, "plan's mix was None"),
        ("draws", {"epoch_size": None}, "plan's epoch_size was 9, now None"),
    ],
)
def test_a_change_to_steps_already_taken_is_refused(tmp_path, kind, change, message):
    walk(PLANS[kind], tmp_path, stop=4)
    with pytest.raises(ss.SamestepError, match=message):
        walk(PLANS[kind] | change, tmp_path)


def test_a_later_size_that_changes_the_dropped_samples_is_refused(tmp_path):
    options = {"size": 23, "batch_size": 4, "epochs": 2, "tail": "drop", "shuffle": False}
    walk(options, tmp_path, stop=2)
    with pytest.raises(ss.SamestepError, match=r'batch_size was 4.*`tail="drop"` leaves out'):
        walk(options | {"batch_size": {1: 4, 4: 5}}, tmp_path)


def test_stages_that_are_still_to_come_may_change(tmp_path):
    tagging.train(DATA, ss.Plan(**PLANS["samples"]), directory=tmp_path, stop_after=4)
    later = {"mix": {1: [7, 3], 5: [0, 1]}, "batch_size": {1: 2, 4: 7, 5: 3}}
    plan = ss.Plan(**PLANS["samples"] | later)
    weights, _ = tagging.train(DATA, plan, directory=tmp_path)
    assert_close(weights, reference.train(SENTENCES, tagging.steps_of(plan))[0])


def test_a_schedule_in_tokens_resumes(tmp_path):
    plan, rates = ss.Plan(**PLANS["tokens"]), []
    for stop in (5, None):
        model = reference.tagger()
        optimizer = reference.sgd(model)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: plan.tokens_seen(n) / 1e3
        )
        learner = ss.Learner(model, optimizer, scheduler=scheduler)
        options = {"collate": reference.pad, "directory": tmp_path, "progress": False}
        with ss.Run(plan, DATA, state={"net": learner}, **options) as run:
            for step in run:
                rates.append(step.update(learner, squares(model))["lr"])
                if step.number == stop:
                    step.save()
                    break
    steps = tagging.steps_of(plan)
    tokens = [sum(LENGTHS[index] for step in steps[:n] for index in step) for n in range(9)]
    assert rates == pytest.approx([0.3 * each / 1e3 for each in tokens])


@pytest.mark.parametrize(("sources", "steps"), [(2, [250]), (40, [100, 200, 250])])
def test_a_loop_that_logs_nothing_still_shows_the_sources(tmp_path, sources, steps):
    sent = {}
    options = {"size": [5] * sources, "mix": [1] * sources, "batch_size": sources, "steps": 250}
    walk(options, tmp_path, loggers=SimpleNamespace(log=sent.__setitem__))
    assert [{"step": step} | row for step, row in sent.items()] == rows_in(tmp_path)
    assert [row["mix/1/samples"] for row in sent.values()] == steps


def test_the_time_left_follows_the_ramp(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(progress, "time", clock)
    now, plan = 0, ss.Plan(23, batch_size={1: 2, 4: 7}, steps=5, tail="carry")
    with ss.Run(plan, DATA) as run:
        for step in run:
            now += 10 * len(plan.samples(step.number))
    left = [line.split()[-2] for line in capsys.readouterr().err.splitlines()]
    assert left == ["0:03:00", "0:02:40", "0:02:20", "0:01:10", "0:00:00"]
