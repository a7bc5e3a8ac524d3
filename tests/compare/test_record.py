"""What a run records, and that recording changes nothing."""

import json
import random
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep.record import files, sketch
from tests.modules import test_mesh

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(50, 6, generator=GENERATOR), torch.randint(3, (50,), generator=GENERATOR)
DATA = list(zip(X, Y, strict=True))


def train(directory, data=DATA, *, steps=9, stop=None, wrap=None, sgd=None, body=None, **options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
    model = wrap(plain) if wrap else plain
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, **sgd or {})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    learner, results = ss.Learner(model, optimizer, scheduler=scheduler, clip_norm=0.5), []

    def loss(batch):
        return ss.Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="none"))

    plan = ss.Plan(len(data), batch_size=20, steps=steps)
    options = {"micro_batch": 7, "progress": False} | options
    with ss.Run(plan, data, state={"net": learner}, directory=directory, **options) as run:
        for step in run:
            results.append(dict(step.update(learner, loss)))
            if body:
                body(step)
            if step.number == stop:
                break
    return results, plain.state_dict()


def rows_of(directory):
    rows, is_whole = files.read_updates(directory)
    assert is_whole
    return rows


def assert_same_rows(first, second):
    assert len(first) == len(second) > 0
    for name in ("step", "learner", "size", "indices", "contents", "clip_norm", "settings"):
        np.testing.assert_array_equal(first[name], second[name], name)
    for name in ("loss", "norm", "sketch"):
        np.testing.assert_allclose(first[name], second[name], 0, 1e-5, equal_nan=False)


def assert_same_weights(first, second):
    first, second = (files.read_attempts(each)[0]["weights"] for each in (first, second))
    assert list(first) == list(second)
    np.testing.assert_allclose(list(first.values()), list(second.values()), 0, 1e-5)


def test_rows_hold_what_each_update_used(tmp_path):
    results, _ = train(tmp_path, steps=70)
    rows = rows_of(tmp_path)
    assert rows["step"].tolist() == list(range(1, 71))
    assert rows["loss"].tolist() == [each["loss"] for each in results]
    assert rows["norm"].tolist() == [each["grad_norm"] for each in results]
    np.testing.assert_allclose(rows["settings"][:, 0].T, [0.1 * 0.9 ** np.arange(70)] * 3, 1e-6)
    assert rows["size"][:4].tolist() == [20, 20, 10, 20]
    assert np.flatnonzero(rows["contents"]).tolist() == [*range(8), *range(15, 70, 8)]
    [attempt] = files.read_attempts(tmp_path)
    assert attempt["end"] == {"step": 70, "error": None}
    assert attempt["optimizer"]["momentum"] == 0.9
    assert attempt["scheduler"]["gamma"] == 0.9


def ring_by_hand(tensors):
    ring = np.zeros(251)
    for tensor in tensors:
        dense = tensor.to_dense()
        values = (torch.view_as_real(dense) if dense.is_complex() else dense).double().flatten()
        np.add.at(ring, np.arange(len(values)) % 251, values.numpy())
    return ring


def test_a_ring_takes_any_tensor_in_any_order(monkeypatch):
    monkeypatch.setattr(sketch, "_MOST_JOINED", 600)
    torch.manual_seed(0)
    table = nn.Embedding(40, 300, sparse=True)
    table(torch.tensor([3, 39, 3])).square().sum().backward()
    tensors = [
        *map(torch.randn, [(), (0, 3), (251,), (30, 17), (300, 200)]),
        torch.randn(4, 5, 6, 7).contiguous(memory_format=torch.channels_last),
        torch.randn(300, 200).T.bfloat16(),
        torch.randn(9).half(),
        torch.randn(260, dtype=torch.float64),
        torch.randn(7, 30, dtype=torch.complex64),
        table.weight.grad,
    ]
    for order in (tensors, tensors[::-1]):
        ring = sketch.Rings(0).of(order).view(-1, 251).sum(0)
        np.testing.assert_allclose(ring, ring_by_hand(tensors), 0, 1e-4)


def test_sketches_are_as_far_apart_as_the_tensors():
    torch.manual_seed(0)
    base, rings, ratios = torch.randn(400, 300), sketch.Rings(0), []
    for distance in np.geomspace(1e-5, 1, 30):
        other = base + distance * torch.randn_like(base)
        first, second = sketch.sketches([rings.of([base]), rings.of([other])])
        ratios.append(np.linalg.norm(first - second) / np.linalg.norm(first) / distance)
    assert 0.4 < min(ratios) < max(ratios) < 2.5


def test_the_gradient_is_taken_before_a_kernel_uses_it_up(tmp_path):
    for foreach in (False, True):
        train(tmp_path / str(foreach), sgd={"nesterov": True, "foreach": foreach})
    assert_same_rows(rows_of(tmp_path / "False"), rows_of(tmp_path / "True"))


def test_processes_wrappers_and_workers_change_no_record(ranks, tmp_path):
    train(tmp_path / "a", torch.utils.data.TensorDataset(X, Y))
    ranks(3, train, tmp_path / "b", wrap=nn.parallel.DistributedDataParallel, micro_batch=2)
    train(tmp_path / "c", workers=2, wrap=lambda model: torch.compile(model, backend="eager"))
    for name in "bc":
        assert_same_rows(rows_of(tmp_path / "a"), rows_of(tmp_path / name))
        assert_same_weights(tmp_path / "a", tmp_path / name)


@pytest.mark.parametrize("kind", ["hybrid", "sharded sequence"])
def test_shards_change_no_record(ranks, tmp_path, kind):
    test_mesh.train("whole", directory=tmp_path / "a")
    ranks(4, test_mesh.train, kind, directory=tmp_path / "b")
    assert_same_rows(rows_of(tmp_path / "a"), rows_of(tmp_path / "b"))
    assert_same_weights(tmp_path / "a", tmp_path / "b")


class Stateful:
    def __init__(self):
        self.reads, self.own = 0, random.Random(0)

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.reads += 1
        return X[index] + self.own.random() + torch.randn(6), Y[index]


def test_recording_reads_no_sample_and_changes_no_bit(tmp_path):
    datasets = Stateful(), Stateful()
    accepting = partial(train, accept=["own generator"])
    (plain, before), (recorded, after) = map(accepting, (None, tmp_path), datasets)
    assert plain == recorded
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert datasets[0].reads == datasets[1].reads
    assert rows_of(tmp_path)["contents"][0]


def test_one_other_value_changes_its_steps_checksum(tmp_path):
    changed = ss.Plan(len(DATA), batch_size=20, steps=9).samples(2)[13]
    train(tmp_path / "a")
    train(tmp_path / "b", [(x, (y + (n == changed)) % 3) for n, (x, y) in enumerate(DATA)])
    first, second = (rows_of(tmp_path / name)["contents"][:3] for name in "ab")
    assert (first == second).tolist() == [True, False, True]


def save_step_2(step):
    if step.number == 2:
        step.save()


@pytest.mark.parametrize("litter", [b"", b"half a row", bytes(300)])
def test_a_resume_rewinds_the_record(tmp_path, litter):
    train(tmp_path / "a")
    train(tmp_path / "b", stop=6, body=save_step_2)
    for name in (files.UPDATES, files.ATTEMPTS):
        with (tmp_path / "b" / name).open("ab") as file:
            file.write(litter)
    train(tmp_path / "b", stop=4, micro_batch=5)
    train(tmp_path / "b", micro_batch=3)
    assert_same_rows(rows_of(tmp_path / "a"), rows_of(tmp_path / "b"))
    attempts = files.read_attempts(tmp_path / "b")
    assert [(a["after_step"], a["layout"]["micro_batch"]) for a in attempts] == [(0, 7), (2, 3)]


def test_a_branch_takes_over_its_parents_record(tmp_path):
    train(tmp_path / "a", stop=6, body=save_step_2)
    train(tmp_path / "a")
    files.Writer(tmp_path / "b", 2, tmp_path / "a").close()
    assert rows_of(tmp_path / "b").tobytes() == rows_of(tmp_path / "a")[:2].tobytes()
    assert [each["after_step"] for each in files.read_attempts(tmp_path / "b")] == [0]


@pytest.mark.filterwarnings("error")
def test_a_record_that_cannot_be_written_loses_no_step(tmp_path, capsys):
    (tmp_path / "_record").write_text("A file is in the way.")
    assert train(tmp_path)[0] == train(None)[0]
    assert capsys.readouterr().err.count("is incomplete") == 1
    assert (tmp_path / "checkpoints/step-00000009").is_dir()


def fail_in_step_3(step):
    if step.number == 3 and torch.distributed.get_rank() == 1:
        raise KeyError("the loop's own")


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model)


def test_an_error_on_one_rank_of_a_sharded_run_ends_the_record(ranks, tmp_path):
    errors = ranks.errors(2, train, tmp_path, steps=3, wrap=sharded, body=fail_in_step_3)
    assert all("the loop's own" in str(error) for error in errors)
    assert rows_of(tmp_path)["step"].tolist() == [1, 2]
    assert files.read_attempts(tmp_path)[0]["end"] == {"step": 2, "error": "PeerError"}


def test_the_record_holds_no_argument_variable_or_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--key=hunter2"])
    monkeypatch.setenv("API_KEY", "hunter2")
    train(tmp_path)
    [attempt] = files.read_attempts(tmp_path)
    assert "script" in attempt["code"]
    assert "hunter2" not in json.dumps(attempt)
    assert "/" not in json.dumps(attempt["code"])
