"""The first promise: any layout gives the whole-batch float64 loop."""

import json

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import samestep as ss
from tests import reference, tagging
from tests.reference import assert_close

DATA, VALIDATION = reference.sentences(23), reference.sentences(8, seed=1)
LENGTHS = reference.lengths_of(DATA)

CASES = {
    "flush": ({"batch_size": 7}, {"micro_batch": 3}, {}),
    "one-sample tail": ({"batch_size": 11}, {"micro_batch": 1}, {"clip_norm": 0.3}),
    "carry": ({"batch_size": 7, "tail": "carry", "lengths": LENGTHS}, {"micro_batch": 2}, {}),
    "drop, no limit": ({"batch_size": 5, "tail": "drop"}, {}, {"clip_norm": 0.3}),
    "class weights": ({"batch_size": 7}, {"micro_batch": 2}, {"weights": reference.CLASS_WEIGHTS}),
    "drawn": ({"batch_size": 7, "sampling_weights": LENGTHS}, {"micro_batch": 4}, {}),
    "bitwise": ({"batch_size": 11}, {"micro_batch": 2, "bitwise": True}, {"clip_norm": 0.3}),
} | {
    f"tokens, {tail}": (
        {"batch_tokens": 40, "lengths": LENGTHS, "tail": tail},
        {"micro_tokens": 17},
        {"weights": reference.CLASS_WEIGHTS},
    )
    for tail in ("flush", "carry", "drop")
}


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("case", CASES)
def test_weights_logs_and_evaluation_match(ranks, tmp_path, case, processes):
    plan_options, layout, problem = CASES[case]
    plan = ss.Plan(len(DATA), epochs=2, **plan_options)
    expected = reference.train(DATA, tagging.steps_of(plan), validation=VALIDATION, **problem)
    options = {"validation": VALIDATION, "directory": tmp_path} | layout | problem
    for actual in ranks(processes, tagging.train, DATA, plan, **options):
        assert_close(actual, expected)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, plan.steps + 1))
    logged = [float("nan") if row["train/loss"] is None else row["train/loss"] for row in rows]
    assert_close(logged, [row["loss"] for row in expected[1]])


@pytest.mark.parametrize(
    ("wrapper", "processes"),
    [("ddp", 1), ("ddp", 3), ("dp", 2), ("compiled", 1), ("fsdp", 1), ("fsdp", 2), ("fsdp", 3)],
)
def test_wrappers_match(ranks, wrapper, processes):
    plan = ss.Plan(len(DATA), batch_size=7, epochs=2, lengths=LENGTHS)
    problem = {"clip_norm": 0.3, "validation": VALIDATION}
    expected = reference.train(DATA, tagging.steps_of(plan), **problem)
    options = {"wrapper": wrapper, "micro_batch": 2} | problem
    for actual in ranks(processes, tagging.train, DATA, plan, **options):
        assert_close(actual, expected)


@pytest.mark.parametrize("bitwise", [False, True])
@pytest.mark.parametrize("processes", [2, 3])
def test_a_model_large_enough_for_buckets_matches(ranks, transport, processes, bitwise):
    def train():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("samestep.engine.plain_sum.SMALL_BYTES", 0)
            patch.setattr("samestep.distributed.tensors._CPU_BUCKET_BYTES", 400)
            patch.setattr("samestep.distributed.local.host.SLOT_BYTES", 256)
            return tagging.train(DATA, plan, micro_batch=2, clip_norm=0.3, bitwise=bitwise)

    plan = ss.Plan(len(DATA), batch_size=7, epochs=2)
    expected = reference.train(DATA, tagging.steps_of(plan), clip_norm=0.3)
    assert_close(ranks(processes, train), [expected] * processes)


def test_the_same_comparison_fails_for_a_mean_of_means():
    steps = tagging.steps_of(ss.Plan(len(DATA), batch_size=7, epochs=2))
    model = reference.tagger()
    optimizer = reference.sgd(model)
    scheduler = reference.schedule(optimizer, len(steps))
    for indices in steps:
        optimizer.zero_grad()
        pieces = [
            [DATA[i] for i in indices[start : start + 4]] for start in range(0, len(indices), 4)
        ]
        torch.stack([reference.whole_loss(model, piece) for piece in pieces]).nanmean().backward()
        optimizer.step()
        scheduler.step()
    assert all(value.isfinite().all() for value in model.state_dict().values())
    with pytest.raises(AssertionError, match="not close"):
        assert_close(model.state_dict(), reference.train(DATA, steps)[0], tolerance=1e-3)


def test_q2_intervals_are_exact_multiples_with_a_token_budget(ranks, tmp_path):
    plan = ss.Plan(len(DATA), batch_tokens=40, lengths=LENGTHS, epochs=5)

    def train():
        model = reference.tagger()
        learner = ss.Learner(model, reference.sgd(model))
        options = {"collate": reference.pad, "directory": tmp_path, "progress": False}
        with ss.Run(plan, DATA, state={"net": learner}, micro_tokens=20, **options) as run:
            for step in run:
                step.update(learner, tagging.token_loss(model))
                if step.every(3):
                    step.save()

    ranks(2, train)
    saved = sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir())
    assert plan.steps > 15
    assert saved == sorted({*range(3, plan.steps + 1, 3), plan.steps})


def test_q3_nine_samples_on_two_processes(ranks):
    def train():
        model = nn.Linear(1, 1)
        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0))
        data = torch.arange(9.0)[:, None]

        def loss(x):
            return ss.Mean(x**2 + 0 * model(x))

        plan = ss.Plan(9, batch_size=12, epochs=1)
        with ss.Run(plan, data, state={"net": learner}, micro_batch=6, progress=False) as run:
            [trained] = [step.update(learner, loss) for step in run]
            results = [
                trained,
                run.evaluate(data, loss),
                ss.evaluate(model, data, loss, micro_batch=6),
            ]
        return [(round(result["loss"], 3), result.counts["loss"]) for result in results]

    assert ranks(2, train) == [[(22.667, 9)] * 3] * 2


@pytest.mark.parametrize(("processes", "micro_batch"), [(1, None), (1, 2), (2, 3), (3, 1)])
def test_q4_one_cycle_is_one_curve_and_ends_on_its_last_value(ranks, processes, micro_batch):
    plan = ss.Plan(len(DATA), batch_size=6, epochs=3)
    _, rows = ranks(processes, tagging.train, DATA, plan, micro_batch=micro_batch)[0]
    rates = [row["lr"] for row in rows]
    assert rates == [row["lr"] for row in reference.train(DATA, tagging.steps_of(plan))[1]]
    assert rates[-1] == pytest.approx(0.3 / 25 / 1e4)


@pytest.mark.parametrize("norm_group", [None, 3], ids=["GroupNorm", "BatchNorm"])
def test_q5_a_cnn_agrees_to_rounding(ranks, norm_group):
    digits = load_digits()
    images = torch.tensor(digits.images[:200, None] / 16, dtype=torch.float32)
    data = torch.utils.data.TensorDataset(images, torch.tensor(digits.target[:200]))

    def train(micro_batch):
        torch.manual_seed(0)
        layers = [
            nn.Conv2d(1, 8, 3),
            nn.BatchNorm2d(8) if norm_group else nn.GroupNorm(2, 8),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(288, 10),
        ]
        model = nn.Sequential(*layers)
        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.02))

        def loss(batch):
            return ss.Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="none"))

        plan = ss.Plan(len(data), batch_size=6, epochs=2, norm_group=norm_group)
        with ss.Run(
            plan, data, state={"net": learner}, micro_batch=micro_batch, progress=False
        ) as run:
            return [step.update(learner, loss)["loss"] for step in run], model.state_dict()

    [whole] = ranks(1, train, 6)
    assert sum(whole[0][-10:]) < 0.5 * sum(whole[0][:10])
    assert_close(ranks(1, train, 3)[0], whole, tolerance=1e-5)
    assert_close(ranks(2, train, 3)[1], whole, tolerance=1e-5)


@pytest.mark.parametrize("bitwise", [False, True])
def test_a_loss_may_unfreeze_a_parameter(ranks, bitwise):
    def train(frozen_at_first):
        model = reference.tagger().requires_grad_(not frozen_at_first)
        next(model.parameters()).requires_grad_()
        learner = ss.Learner(model, reference.sgd(model), clip_norm=0.3)

        def loss(batch):
            return tagging.token_loss(model.requires_grad_())(batch)

        plan = ss.Plan(len(DATA), batch_size=7, steps=3)
        options = {"micro_batch": 2, "bitwise": bitwise, "progress": False}
        with ss.Run(plan, DATA, collate=reference.pad, state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, loss)
        return model.state_dict()

    assert_close(ranks(2, train, True), [train(False)] * 2)
