"""Workers give what no workers would, and leave nothing behind."""

import colorsys
import copy
import gc
import multiprocessing
import os
import random
import signal
import threading
import time
import types
import weakref

import numpy as np
import psutil
import pytest
import torch
from tokenizers import Tokenizer, models
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

import samestep as ss

SIZE = 10
LEVEL = 0.0


def rows_seen(dataset, change=lambda step: None, collate=None, workers=1, tail="flush"):
    model, rows = nn.Linear(1, 1), []
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))
    plan = ss.Plan(len(dataset), batch_size=4, steps=7, tail=tail)
    options = {"collate": collate, "workers": workers, "audit": False, "progress": False}

    def loss(batch):
        rows.append(torch.as_tensor(batch[0] if isinstance(batch, list) else batch).tolist())
        return ss.Mean(model.bias)

    with ss.Run(plan, dataset, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, loss)
            change(step)
    return rows


class Reads:
    level = 0.0

    def __init__(self, read, size=SIZE, **attributes):
        self.read, self.size = read, size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return float(self.read(self, index))


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.by = 0

    def forward(self, x):
        return x + self.by


def an_attribute_that_hides_the_classes(_):
    data = Reads(lambda self, _: self.level)
    return data, None, lambda n: setattr(data, "level", n)


def a_class_attribute(_):
    class Own(Reads):
        level = 0

    return Own(lambda self, _: self.level), None, lambda n: setattr(Own, "level", n)


def a_global(_):
    globals().update(LEVEL=0)
    return Reads(lambda *_: LEVEL), None, lambda n: globals().update(LEVEL=n)


def a_variable_of_the_collate_function(_):
    level = 0

    def change(n):
        nonlocal level
        level = n

    return range(SIZE), lambda samples: torch.tensor(samples) + level, change


def a_nested_setting(_):
    config = types.SimpleNamespace(data={"sizes": [0]})
    data = Subset(Reads(lambda self, _: self.config.data["sizes"][-1], config=config), range(SIZE))
    return data, None, config.data["sizes"].append


def a_transform(_):
    data = Reads(lambda self, index: self.transform(index), transform=nn.Sequential(Shift()))
    return data, None, lambda n: setattr(data.transform[0], "by", n)


def a_tensor(_):
    data = TensorDataset(torch.zeros(SIZE))
    return data, None, data.tensors[0].fill_


def a_shared_value(_):
    level = multiprocessing.Value("d", 0)
    return Reads(lambda *_: level.value), None, lambda n: setattr(level, "value", n)


def one_label_of_a_large_array(_):
    labels = np.zeros(10**5)
    return Reads(lambda *_: labels[-1]), None, lambda n: labels.put(-1, n)


def the_array_under_a_tensor(_):
    array = np.zeros(SIZE)
    return TensorDataset(torch.from_numpy(array)), None, array.fill


def one_record_of_many(_):
    records = [{"label": 0} for _ in range(2000)]
    return Reads(lambda *_: records[-1]["label"]), None, lambda n: records[-1].update(label=n)


def one_cell_of_a_table(_):
    table = np.array([[0, "text"]] * 50, object)
    return Reads(lambda *_: table[-1, 0]), None, lambda n: table.put(-2, n)


def more_than_can_be_compared(_):
    records = [0] * 10**6
    return Reads(lambda *_: records[-1]), None, lambda n: records.__setitem__(-1, n)


def a_file(folder):
    path = folder / "level"
    path.write_text("0")

    def change(n):
        path.write_text(str(n))
        os.utime(path, (n, n))

    return Reads(lambda *_: path.read_text()), None, change


def a_file_in_a_folder(folder):
    (folder / "level-0").write_text("0")

    def read(_, index):
        return (folder / f"level-{index // SIZE}").read_text()

    return Reads(read), None, lambda n: (folder / "level-0").write_text(str(n))


def a_variable_of_the_environment(_):
    os.environ["LEVEL"] = "0"
    return Reads(lambda *_: os.getenv("LEVEL")), None, lambda n: os.environ.update(LEVEL=str(n))


def a_global_of_a_library(_):
    colorsys.ONE_THIRD = 1 / 3
    data = Reads(lambda *_: colorsys.hls_to_rgb(0.4, 0.5, 1)[0])
    return data, None, lambda n: setattr(colorsys, "ONE_THIRD", 1 / (3 + n))


def the_state_of_compiled_code(_):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    return Reads(lambda *_: len(tokenizer.encode("a" * 9))), None, tokenizer.enable_truncation


def a_generator_seeded_again(_):
    generator = random.Random(0)
    return Reads(lambda *_: copy.copy(generator).random()), None, generator.seed


SETTINGS = [
    an_attribute_that_hides_the_classes,
    a_class_attribute,
    a_global,
    a_variable_of_the_collate_function,
    a_nested_setting,
    a_transform,
    a_tensor,
    a_shared_value,
]
DATA = [
    one_label_of_a_large_array,
    the_array_under_a_tensor,
    one_record_of_many,
    one_cell_of_a_table,
    more_than_can_be_compared,
    a_file,
    a_file_in_a_folder,
    a_variable_of_the_environment,
    a_global_of_a_library,
    the_state_of_compiled_code,
    a_generator_seeded_again,
]


@pytest.mark.parametrize(
    ("make", "when"),
    [
        *((make, "mid-epoch") for make in SETTINGS),
        *((make, "flush") for make in DATA),
        (an_attribute_that_hides_the_classes, "carry"),
        (one_record_of_many, "carry"),
    ],
)
def test_workers_see_what_the_loop_changed(tmp_path, monkeypatch, make, when):
    monkeypatch.setenv("LEVEL", "0")
    monkeypatch.setattr(colorsys, "ONE_THIRD", 1 / 3)

    def rows(workers, changes=True):
        dataset, collate, change = make(tmp_path)

        def after(step):
            if changes and (step.number in (1, 4) if when == "mid-epoch" else step.ends_epoch):
                change(step.number)

        return rows_seen(dataset, after, collate, workers, "carry" if when == "carry" else "flush")

    assert rows(workers=1) == rows(workers=0) != rows(workers=0, changes=False)


def test_workers_are_kept_when_nothing_that_loading_reads_has_changed():
    class Experiment(nn.Linear):
        steps_done = 0

        def collate(self, samples):
            return default_collate(samples) * self.scale

    experiment = Experiment(1, 1)
    experiment.scale, experiment.steps_done = 1.0, 0

    def change(step):
        experiment.scale = step.number / step.number  # Another object, but the same value.
        experiment.steps_done += 1
        experiment.bias.detach().add_(1)

    rows = rows_seen(Reads(lambda *_: os.getpid(), size=28), change, experiment.collate)
    assert len({pid for row in rows for pid in row}) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_changes_its_length_stops_the_run(workers):
    data = list(range(SIZE))
    with pytest.raises(ss.SamestepError, match="Step 4: the dataset has 11 samples, but it had 10"):
        rows_seen(data, lambda step: step.ends_epoch and data.append(0), workers=workers)


def test_a_change_in_every_step_is_followed_and_its_cost_is_named(monkeypatch):
    monkeypatch.setattr("samestep.data.feed._RESTARTS_BEFORE_WARNING", 2)
    data = Reads(lambda self, _: self.level)
    with pytest.warns(ss.SamestepWarning, match="changes in every step"):
        rows = rows_seen(data, lambda step: setattr(data, "level", step.number))
    assert [row[0] for row in rows] == list(range(7))


def test_starting_workers_leaves_the_collector_as_it_was():
    class Cycle:
        pass

    gc.freeze()  # Python 3.12 starts with frozen objects.
    try:
        cycle = Cycle()
        cycle.itself, alive = cycle, weakref.ref(cycle)
        rows = rows_seen(Reads(lambda *_: gc.isenabled()))
        del cycle
        gc.collect()
        assert (alive(), gc.isenabled(), rows[0]) == (None, True, [1] * 4)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()


def train_until_killed(directory, pipe):
    def read(_, index):
        if index >= 8:
            threading.Event().wait()  # As on a file system that has gone away.
        return index

    model = nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()))
    plan = ss.Plan(12, batch_size=2, epochs=1, shuffle=False)
    options = {"workers": 2, "directory": directory, "audit": False, "progress": False}
    with ss.Run(plan, Reads(read, size=12), state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda _: ss.Mean(model.bias))
            if step.number == 3:
                pipe.send([worker.pid for worker in multiprocessing.active_children()])
                os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_runs_workers_end_and_hold_no_lock(tmp_path):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.Process(target=train_until_killed, args=(tmp_path, theirs))
    process.start()
    theirs.close()
    workers = ours.recv()
    have_ended = ours.poll(60)  # The pipe closes when the last process that holds it ends.
    for pid in () if have_ended else workers:
        psutil.Process(pid).kill()
    process.join()
    assert (len(workers), have_ended) == (2, True)
    with ss.Run(ss.Plan(12, batch_size=2, epochs=1), range(12), directory=tmp_path):
        pass


def test_a_worker_that_hangs_is_given_up_and_one_loads_as_far_ahead_as_asked(tmp_path):
    class Slow:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            (tmp_path / f"{index}").touch()
            time.sleep(60 * (index == 20))
            return torch.zeros(1)

    model = torch.nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
    options = {"workers": 1, "prefetch_factor": 9, "worker_timeout": 2, "audit": False}

    def train():
        plan = ss.Plan(40, batch_size=1, epochs=1, shuffle=False)
        with ss.Run(plan, Slow(), state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, lambda x: ss.Mean(model(x)))
                while step.number == 1 and not (tmp_path / "8").exists():
                    time.sleep(0.01)

    with pytest.raises(ss.SamestepError, match="no batch within 2 s"):
        train()
