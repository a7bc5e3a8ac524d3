"""Saves in the background, and on file systems that several hosts share badly."""

import errno
import fcntl
import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep.checkpoint import files, host_memory, lock, saver, shards
from samestep.errors import CheckpointError
from tests.modules.test_mesh import whole
from tests.reference import assert_close

DATA = torch.randn(12, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def train(directory, each_step=lambda *_: None, *, sharded=False, **options):
    """Returns the weights after each step."""
    torch.manual_seed(0)
    model, history = nn.Linear(4, 4).double(), {}
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters(), 0.1))
    plan, state = ss.Plan(12, batch_size=3, steps=4), {"net": learner}
    with ss.Run(plan, DATA, state=state, directory=directory, progress=False, **options) as run:
        for step in run:
            step.update(learner, lambda x: ss.Mean(model(x) ** 2))
            history[step.number] = {name: each.clone() for name, each in whole(model).items()}
            step.save()
            each_step(run, step.number)
    return history


def saved(directory):
    return sorted(name for name in os.listdir(directory / "checkpoints") if name[0] != ".")


def weights(directory, checkpoint=None):
    ss.load_weights(model := nn.Linear(4, 4).double(), directory, checkpoint=checkpoint)
    return model.state_dict()


def before_writing(monkeypatch, call):
    write = shards.save_file
    monkeypatch.setattr(shards, "save_file", lambda *args: (call(args[1]), write(*args)))


def test_training_goes_on_while_its_old_state_is_written(tmp_path, monkeypatch):
    disk = threading.Event()
    before_writing(monkeypatch, lambda _: disk.wait(60))

    def each_step(run, number):
        if number == 2:
            assert not (tmp_path / "checkpoints" / "step-00000001").exists()
            disk.set()
            run.wait_for_save()
            assert saved(tmp_path) == ["step-00000001"]
        if number == 3:
            seen.append(weights(tmp_path))

    seen = []
    history = train(tmp_path, each_step)
    assert_close([weights(tmp_path, 1), *seen], [history[1], history[3]], 0)


def test_with_little_memory_it_is_written_at_once(tmp_path, monkeypatch):
    threads = set()
    before_writing(monkeypatch, lambda _: threads.add(threading.current_thread()))
    monkeypatch.setattr(saver, "spare_bytes", lambda: 100)
    train(tmp_path)
    assert threads == {threading.main_thread()}


@pytest.mark.parametrize(
    "limits",
    [
        {"memory.max": "1000", "memory.stat": "anon 300\nfile 600\nshmem 100"},
        {"memory.stat": "hierarchical_memory_limit 1000\ntotal_rss 400\ntotal_cache 500"},
    ],
)
def test_a_jobs_memory_limit_is_read(tmp_path, limits):
    for name, text in limits.items():
        (tmp_path / name).write_text(text)
    assert host_memory._left_in(tmp_path) == 600
    assert host_memory.spare_bytes() > 1 << 20


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("failing", [2, 3])
def test_a_failed_save_is_raised_and_prunes_nothing(ranks, tmp_path, processes, failing):
    def run():
        def fill_the_disk(path):
            if f"step-{failing:08d}" in str(path) and dist.get_rank() == processes - 1:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_writing(patch, fill_the_disk)
            train(tmp_path, keep=1, sharded=processes > 1)

    for error in ranks.errors(processes, run):
        assert f"step-{failing:08d} could not be written" in str(error)
        assert "No space left" in str(error)
    assert os.listdir(tmp_path / "checkpoints") == [f"step-{failing - 1:08d}"]


def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


def test_a_kill_during_a_save_leaves_the_one_before(tmp_path, monkeypatch):
    def killed():
        def kill(path):
            if "step-00000003" in str(path):
                Path(path).write_bytes(b"half")
                os.kill(os.getpid(), signal.SIGKILL)

        before_writing(monkeypatch, kill)
        train(tmp_path / "run", keep=1)

    assert in_a_fork(killed) == -signal.SIGKILL
    assert saved(tmp_path / "run") == ["step-00000002"]
    assert_close(train(tmp_path / "run")[4], train(tmp_path / "unbroken")[4], 0)
    assert len(os.listdir(tmp_path / "run" / "checkpoints")) == 3


def test_listings_that_lag_lose_nothing(ranks, tmp_path):
    def run(stop):
        def each_step(_, number):
            if number == stop:
                raise KeyError

        def stale(stock):
            return lambda path=".": stock(tmp_path / "empty" if "run" in Path(path).parts else path)

        with pytest.MonkeyPatch.context() as patch:
            for name in ("listdir", "scandir"):
                stock = getattr(os, name)
                patch.setattr(
                    os, name, lambda p=".", f=stock: f(p) if type(p) is int else stale(f)(p)
                )
            return train(tmp_path / "run", each_step, sharded=True, keep=1)

    (tmp_path / "empty").mkdir()
    assert all(type(error) is KeyError for error in ranks.errors(2, run, 3))
    resumed, expected = ranks(2, run, None)[0], train(tmp_path / "unbroken")
    assert list(resumed) == [3, 4]
    assert_close(weights(tmp_path / "run"), expected[4])


def test_a_shard_that_lands_on_another_disk_fails_the_save(ranks, tmp_path):
    def run():
        def unmount(run, number):
            if number == 2 and dist.get_rank() == 1:
                run.wait_for_save()
                (tmp_path / "run").unlink()
                (tmp_path / "run").mkdir()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "SECONDS_FOR_SHARING", 0.2)
            train(
                tmp_path / ("run" if dist.get_rank() else "shared"), unmount, sharded=True, keep=1
            )

    (tmp_path / "shared").mkdir()
    (tmp_path / "run").symlink_to(tmp_path / "shared")
    for error in ranks.errors(2, run):
        assert "rank 0 does not find shard-00002" in str(error)
    assert saved(tmp_path / "shared") == ["step-00000001"]


def test_ranks_that_share_no_disk_stop_before_training(ranks, tmp_path, transport):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(files, "SECONDS_FOR_SHARING", 0.2)
            train(tmp_path / f"{dist.get_rank()}", lambda *_: pytest.fail("It trained."))

    for error in ranks.errors(2, run):
        assert "on a shared file system" in str(error)


def test_without_flock_a_killed_run_locks_nobody_out_but_a_live_one_does(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def on_another_host():
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
        train(tmp_path, lambda _, number: number == 3 and os.kill(os.getpid(), signal.SIGKILL))

    def second_run(_, number):
        if number == 4:
            with pytest.raises(CheckpointError, match="Another run is using"):
                train(tmp_path)

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    assert in_a_fork(on_another_host) == -signal.SIGKILL
    assert (tmp_path / ".lease").exists()
    assert 4 in train(tmp_path, second_run)
    assert not (tmp_path / ".lease").exists()
