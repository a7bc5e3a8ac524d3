"""Frozen weights are written once, and never go stale."""

import errno
import os
import shutil
import tarfile
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import samestep as ss
from samestep.checkpoint import digests, linking, staging
from tests import tagging
from tests.checkpoint.test_store import flip_a_bit, truncate
from tests.reference import assert_close

DATA = torch.randint(1001, (12,), generator=torch.Generator().manual_seed(0))
FROZEN_BYTES = 4 * (1001 * 100 + 100 * 101)


def net(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(1001, 100), nn.Linear(100, 100), nn.Linear(100, 2))
    model.register_buffer("count", torch.zeros(()))
    model[:2].requires_grad_(False)
    return model


def spread(model, how):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, parallel

    if how is True:
        fully_shard(model)
        return
    shape = (torch.distributed.get_world_size() // 2, 2)
    mesh = torch.distributed.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    styles = {"0": parallel.ColwiseParallel(output_layouts=Replicate())}
    styles |= {"1": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh["tp"], styles)
    if how == "tensor, sharded":
        fully_shard(model, mesh=mesh["dp"])


def train(directory, each_step=None, *, until=6, sharded=False, seed=0, **options):
    """Saves every step, and returns the weights after each."""
    model, history = net(seed), {}
    if sharded:
        spread(model, sharded)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
    plan, state = ss.Plan(12, batch_size=4, steps=6), {"net": learner}
    with ss.Run(plan, DATA, state=state, directory=directory, progress=False, **options) as run:
        for step in run:
            step.update(learner, lambda x: ss.Mean(model(x) ** 2))
            if each_step:
                run.wait_for_save()
                each_step(step, model)
            history[step.number] = tagging.full_state(model)
            step.save()
            if step.number == until:
                break
    return history


def weights(directory, checkpoint=None):
    ss.load_weights(model := net(seed=9), directory, checkpoint=checkpoint)
    return model.state_dict()


def assert_saved(directory, history):
    assert_close({number: weights(directory, number) for number in history}, history, 0)


def copies(*directories):
    """How many times the disk holds the frozen weights."""
    found = [path.stat() for each in directories for path in each.rglob("*.safetensors")]
    return round(sum({each.st_ino: each.st_size for each in found}.values()) / FROZEN_BYTES)


def shared_file(directory, step):
    return min((directory / f"checkpoints/step-{step:08d}").glob("frozen-*"))


def silently(damage):
    def keep_the_time(path):
        before = path.stat()
        damage(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return keep_the_time


@pytest.mark.parametrize(("processes", "sharded"), [(1, False), (2, False), (3, True)])
def test_all_checkpoints_share_one_copy(ranks, tmp_path, processes, sharded):
    def name_some(step, _):
        step.save("last")
        step.save("best", by=step.number % 3, keep=2)

    history = ranks(processes, train, tmp_path, name_some, sharded=sharded, keep=2)[0]
    assert copies(tmp_path) == 1
    assert_saved(tmp_path, {number: history[number] for number in (3, 5, 6)})
    assert_close(weights(tmp_path, "last"), history[6], 0)


def test_they_are_copied_in_memory_once(tmp_path, monkeypatch):
    copied, sizes = staging.Staging.copied, []

    def measure(self, pieces):
        sizes.append(staging.bytes_for(pieces) // FROZEN_BYTES)
        return copied(self, pieces)

    monkeypatch.setattr(staging.Staging, "copied", measure)
    train(tmp_path)
    assert sizes == [1, 0, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_one_checkpoint_is_whole_elsewhere_and_for_torchs_reader(tmp_path):
    expected = train(tmp_path / "run")[4]
    folder = tmp_path / "run/checkpoints/step-00000004"
    shutil.copytree(folder, tmp_path / "copy", symlinks=True)
    with tarfile.open(tmp_path / "one.tar", "w") as archive:
        archive.add(folder, "unpacked")
    shutil.rmtree(tmp_path / "run")
    with tarfile.open(tmp_path / "one.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    assert_close([weights(tmp_path / "copy"), weights(tmp_path / "unpacked")], [expected] * 2, 0)
    read = {f"net/model/{name}": torch.empty_like(value) for name, value in expected.items()}
    dcp.load(read, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path / "copy")))
    assert_close(list(read.values()), list(expected.values()), 0)


def own(model):
    values = model[0].weight.data
    return values.to_local() if hasattr(values, "to_local") else values


CHANGES = {
    "one bit": lambda m: own(m).view(torch.int32)[-1, -1].bitwise_xor_(1),
    "a swap": lambda m: own(m)[:2].copy_(own(m)[:2].flip(0)),
    "two signs": lambda m: own(m)[0, 1:4:2].neg_(),
    "a buffer": lambda m: m.count.data.add_(1),
    "new memory": lambda m: setattr(m[1].weight, "data", m[1].weight.data.T),
    "unfreezing": lambda m: m[1].requires_grad_(True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_missed(tmp_path, change):
    history = train(tmp_path, lambda step, model: step.number == 3 and CHANGES[change](model))
    assert any(not history[2][name].equal(history[4][name]) for name in list(history[2])[:4])
    assert_saved(tmp_path, history)
    assert copies(tmp_path) <= 3


def test_a_change_in_one_ranks_shard_is_not_missed(ranks, tmp_path):
    def change(step, model):
        if step.number == 3 and tagging.rank() == 1:
            CHANGES["one bit"](model)

    assert_saved(tmp_path, ranks(2, train, tmp_path, change, sharded=True)[0])


@pytest.mark.parametrize(("first", "expected"), [(1, 1), (3, 2)])
def test_one_that_keeps_changing_is_written_apart(tmp_path, first, expected):
    history = train(tmp_path, lambda step, m: step.number >= first and m[1].bias.data.mul_(0.9))
    assert_saved(tmp_path, history)
    assert copies(tmp_path) == expected


def test_an_accelerators_digest_sees_every_kind_of_change():
    values = torch.randn(3 * 4096 + 5)

    def condensed(change=lambda _: None):
        change(changed := torch.cat([torch.zeros(1), values])[1:])
        return bytes(digests.condensed(changed.view(torch.uint8)).numpy())

    found = [
        condensed(),
        condensed(lambda v: v[:2].copy_(v[:2].flip(0))),
        condensed(lambda v: v[:8192].copy_(v[:8192].roll(4096))),
        condensed(lambda v: v[1:4:2].neg_()),
        condensed(lambda v: v.neg_()),
        *(
            condensed(lambda v, at=at: v.view(torch.int32)[at].bitwise_xor_(1))
            for at in (0, -6, -1)
        ),
    ]
    assert len(set(found)) == len(found)
    assert found[0] == condensed()
    assert len(found[0]) == 3 * 16 + 5 * 4


def test_with_no_links_they_are_written_again(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert_saved(tmp_path, train(tmp_path))
    assert copies(tmp_path) == 6


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, silently(flip_a_bit), os.unlink])
@pytest.mark.parametrize("processes", [1, 2])
def test_the_next_save_restores_a_damaged_file(ranks, tmp_path, processes, damage):
    def each_step(step, _):
        if step.number == 4 and tagging.rank() == 0:
            damage(shared_file(tmp_path, 3))

    def run():
        if tagging.rank():
            return train(tmp_path, each_step, sharded=True)
        with pytest.warns(ss.SamestepWarning, match="step-00000003.*is restored"):
            return train(tmp_path, each_step, sharded=processes > 1)

    assert_saved(tmp_path, ranks(processes, run)[0])


def test_a_save_fails_if_neither_the_file_nor_the_model_has_its_values(tmp_path, monkeypatch):
    changed, check = threading.Event(), linking.Linker._check
    monkeypatch.setattr(linking.Linker, "_check", lambda *args: changed.wait(60) and check(*args))
    model, plan = net(), ss.Plan(4, batch_size=1, steps=4)

    def run_on():
        with ss.Run(plan, [0] * 4, state={"net": model}, directory=tmp_path) as run:
            for step in run:
                if step.number == 2:
                    run.wait_for_save()
                    silently(flip_a_bit)(shared_file(tmp_path, 1))
                if step.number == 3:
                    own(model).neg_()
                    changed.set()
                step.save()

    with pytest.raises(ss.SamestepError, match="is damaged, and training has changed it"):
        run_on()
    assert [each.step for each in ss.checkpoints(tmp_path)] == [1]


def test_the_last_checkpoint_may_be_taken_away(tmp_path):
    def upload(step, _):
        for each in ss.checkpoints(tmp_path / "run"):
            each.path.rename(tmp_path / str(each.step))

    history = train(tmp_path / "run", upload)
    assert_close([weights(tmp_path / "5"), weights(tmp_path / "run")], [history[5], history[6]], 0)
