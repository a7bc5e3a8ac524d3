import dataclasses
import gc
import os
import random
import time
from collections import namedtuple

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import samestep as ss
from samestep import Collect, Mean
from samestep.data.batches import to_device
from samestep.rng.generators import DrawDetector, preserved

SIZE = 11
Pair = namedtuple("Pair", "left right")


class Augmented:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        # Only some samples draw, so a process may meet its first draw late.
        return torch.tensor([index, self.draw() if index % 3 == 0 else -1], dtype=torch.float64)


class Batched(Augmented):
    def __getitems__(self, indices):
        return [Augmented.__getitem__(self, index) for index in indices]

    def __getitem__(self, index):
        raise AssertionError("__getitems__ should be used")


def rows_seen(dataset, tail="carry", **options):
    model = nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))

    def loss(batch):
        return {"loss": Mean(model.bias.expand(len(batch))), "rows": Collect(batch)}

    plan = ss.Plan(SIZE, batch_size=5, epochs=3, tail=tail)
    with ss.Run(plan, dataset, state={"net": learner}, progress=False, **options) as run:
        trained = torch.cat([step.update(learner, loss)["rows"] for step in run])
        return trained, run.evaluate(dataset, loss)["rows"]


@pytest.mark.parametrize(
    "dataset",
    [
        Augmented(lambda: torch.rand(1).item()),
        Augmented(lambda: np.random.normal()),
        Augmented(lambda: random.gauss(0, 1)),
        Batched(lambda: torch.rand(1).item() + np.random.random() + random.random()),
    ],
    ids=["torch", "numpy", "random", "__getitems__"],
)
def test_augmentation_is_the_same_with_any_workers_and_ranks(ranks, dataset):
    trained, evaluated = rows_seen(dataset)
    noise = torch.cat([trained, evaluated])[:, 1]
    assert len(noise[noise != -1].unique()) == 16
    for processes, options in [(1, {"workers": 2, "micro_batch": 1}), (3, {"micro_batch": 2})]:
        for actual in ranks(processes, rows_seen, dataset, **options):
            torch.testing.assert_close(actual, (trained, evaluated), rtol=0, atol=0)


def test_the_three_generators_do_not_draw_alike():
    def differences():
        return int(torch.randint(1 << 16, ())) - int(np.random.randint(1 << 16))

    assert rows_seen(Augmented(differences))[0][:, 1].abs().min() > 0


def test_a_dataset_that_draws_nothing_is_read_once_a_sample():
    reads = []
    rows_seen(Augmented(lambda: reads.append(1) or 0), audit=False)
    assert len(reads) == 4 * (3 + 1)


def test_workers_last_the_whole_run_and_load_ahead_across_epochs(tmp_path):
    class Logged:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            with open(tmp_path / "reads", "a") as file:
                file.write(f"{torch.utils.data.get_worker_info().seed}\n")
            return torch.zeros(1)

    model = nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))
    plan = ss.Plan(2, batch_size=2, epochs=9)
    with ss.Run(
        plan, Logged(), state={"n": learner}, workers=1, audit=False, progress=False
    ) as run:
        for step in run:
            step.update(learner, lambda x: Mean(model(x)))
            if step.number == 2:
                deadline = time.monotonic() + 60
                while len((tmp_path / "reads").read_text().split()) < 8:
                    assert time.monotonic() < deadline, "steps 3 and 4 were not loaded ahead"
                    time.sleep(0.01)
    reads = (tmp_path / "reads").read_text().split()
    assert (len(reads), len(set(reads))) == (18, 1)


def test_steps_without_an_update_are_passed_over():
    model = nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))
    plan, data = ss.Plan(SIZE, batch_size=4, epochs=2), torch.arange(SIZE)
    with ss.Run(plan, data, state={"n": learner}, micro_batch=3, progress=False) as run:
        for step in run:
            if step.every(3):
                found = step.update(learner, lambda x: {"loss": Mean(model.bias), "x": Collect(x)})
                assert found["x"].tolist() == plan.samples(step.number)
    assert learner.updates == 2


@dataclasses.dataclass(frozen=True)
class Example:
    ids: torch.Tensor
    name: str


def test_every_tensor_of_a_nested_batch_is_moved_and_its_types_are_kept():
    from transformers import BatchEncoding

    ones = torch.ones(2)
    batch = {
        "pair": Pair(ones, [ones, (ones, "text", 3)]),
        "example": Example(ones, "a"),
        "encoding": BatchEncoding({"input_ids": ones}),
        "packed": pack_sequence([ones]),
    }
    moved = to_device(batch, torch.device("meta"))
    assert isinstance(moved["encoding"], BatchEncoding)
    pair = moved["pair"]
    tensors = [
        pair.left,
        pair.right[0],
        pair.right[1][0],
        moved["example"].ids,
        moved["packed"].data,
    ]
    assert all(tensor.is_meta for tensor in [*tensors, moved["encoding"].input_ids])
    assert (pair.right[1][1:], moved["example"].name) == (("text", 3), "a")
    assert moved["packed"].batch_sizes.is_cpu
    assert batch["encoding"].input_ids.is_cpu


def test_dataclass_samples_are_collated():
    data = [Example(torch.tensor([index]), f"n{index}") for index in range(5)]
    result = ss.evaluate(nn.Identity(), data, lambda b: {"i": Mean(b.ids), "n": Collect(b.name)})
    assert result == {"i": 2, "n": ["n0", "n1", "n2", "n3", "n4"]}


def test_a_loss_may_change_its_batch():
    model = nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))

    def loss(batch):
        return Mean(batch.pop("x").mul_(2) + 0 * model.bias)

    data = [{"x": torch.tensor([3.0])}] * 4
    with ss.Run(ss.Plan(4, batch_size=4, steps=1), data, state={"n": learner}) as run:
        for step in run:
            assert [step.update(learner, loss)["loss"] for _ in range(2)] == [6, 6]


def test_ragged_samples_without_collate_point_to_it():
    with pytest.raises(RuntimeError, match="pass a `collate`"):
        ss.evaluate(nn.Identity(), [torch.ones(1), torch.ones(2)], Mean)


def test_a_step_of_many_micro_batches_holds_few_file_descriptors():
    model, process = nn.Linear(1, 1), psutil.Process()
    learner, counts = ss.Learner(model, torch.optim.SGD(model.parameters())), []

    def loss(x):
        counts.append(process.num_fds())
        return Mean(model(x))

    options = {"micro_batch": 1, "workers": 1, "progress": False}
    with ss.Run(
        ss.Plan(99, batch_size=99, steps=1), torch.ones(99, 1), state={"n": learner}, **options
    ) as run:
        for step in run:
            step.update(learner, loss)
    assert max(counts) < min(counts) + 30


def test_a_worker_does_not_collect_the_garbage_that_it_inherits():
    class Garbage:
        def __del__(self):
            if torch.utils.data.get_worker_info():
                os._exit(1)

    garbage = Garbage()
    garbage.cycle = garbage
    gc.disable()
    try:
        del garbage
        rows, _ = rows_seen(Augmented(lambda: gc.collect() * 0), workers=1, audit=False)
    finally:
        gc.enable()
    assert len(rows) == 3 * SIZE


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        lambda: torch.randn(()),
        lambda: torch.rand(624),  # The generator's words are used up once, exactly.
        lambda: torch.manual_seed(0),
        lambda: random.getrandbits(1),
        lambda: np.random.randint(2),
    ],
)
def test_the_least_use_of_a_generator_is_seen(draw):
    with preserved():
        detector = DrawDetector()
        draw()
        assert detector.saw_draws()
        assert not DrawDetector().saw_draws()
