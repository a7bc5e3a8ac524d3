"""The ranks' messages and sums, on one host's sockets and shared memory and through gloo."""

import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import warnings
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep.distributed import communicator as groups
from samestep.distributed import failures
from samestep.distributed.communicator import current_communicator
from samestep.errors import InputError, PeerError
from tests.ranks import wait_until
from tests.reference import assert_close

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")
on_one_host = pytest.mark.parametrize("transport", ["shared memory"], indirect=True)


def joined():
    return current_communicator("a test")


def test_the_switch_chooses_the_transport(ranks, transport):
    assert ranks(3, lambda: joined().memory is None) == [transport == "gloo"] * 3


def test_a_bad_switch_is_refused(ranks):
    def join():
        os.environ["SAMESTEP_SHARED_MEMORY"] = "off"
        joined()

    assert all("Set it to 0" in str(error) for error in ranks.errors(2, join))


def test_messages_of_any_size_arrive_whole_and_in_order(ranks, transport):
    """The longest is far more than a socket buffers, and all ranks send theirs at once."""
    sizes = [0, 1, 5000, 7_000_000, 3, 300_000]

    def message(turn, rank):
        return bytes([turn, rank]) * sizes[(turn + rank) % len(sizes)]

    def talk():
        group = joined()
        for turn in range(30):
            assert group.exchange("a test", message(turn, group.rank)) == [
                message(turn, rank) for rank in range(3)
            ]
        return group.exchange("a test", b"x" * 5_000_000) == [b"x" * 5_000_000] * 3

    assert ranks(3, talk) == [True] * 3


def mixed_parameters():
    """Several lanes' worth, with every kind of tensor that a gradient can be."""
    return nn.ParameterList(
        [
            torch.zeros(700_001),
            torch.zeros(()),
            torch.zeros(0),
            torch.zeros(3, 100_003, dtype=torch.float64),
            torch.zeros(600, 1000).T,
            torch.zeros(600_001, dtype=torch.bfloat16),
            torch.zeros(7, dtype=torch.float16),
            torch.zeros(5),
        ]
    )


def whole_numbers(like, seed):
    """Their sums are exact in every type."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-8, 9, like.shape, generator=generator).to(like.dtype)


@pytest.mark.parametrize("processes", [2, 3, 5])
def test_sums_are_exact_for_every_kind_of_tensor(ranks, transport, processes):
    def add():
        model = mixed_parameters()
        for step in range(3):

            def loss(seed):
                return ss.Sum(
                    torch.stack([(p * whole_numbers(p, seed)).double().sum() for p in model])
                )

            # The last rank has nothing to add, and the first is late.
            time.sleep(0.05 * (dist.get_rank() == 0))
            seeds = range(10 * step, 10 * step + processes - 1)
            ss.backward(model, seeds[dist.get_rank() : dist.get_rank() + 1], loss)
            for parameter in model:
                expected = sum(whole_numbers(parameter, seed) for seed in seeds)
                assert torch.equal(parameter.grad, expected)
                assert parameter.grad.stride() == parameter.stride()

    ranks(processes, add)


@pytest.mark.parametrize("processes", [2, 3])
def test_bitwise_sums_larger_than_a_lane_have_the_bits_of_one_process(ranks, transport, processes):
    def train():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Linear(700, 900), nn.Linear(700, 3), nn.Linear(1, 1)])
        data = [(torch.randn(700) * 10.0 ** (index % 5), index) for index in range(11)]
        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1), clip_norm=1)

        def loss(batch):
            return ss.Mean(model[int(batch[1] == 4)](batch[0]).sin())

        plan = ss.Plan(len(data), batch_size=9, epochs=2)
        options = {"micro_batch": 1, "bitwise": True, "audit": False, "progress": False}
        with ss.Run(plan, data, state={"net": learner}, **options) as run:
            for step in run:
                step.update(learner, loss)
        return model.state_dict()

    assert_close(ranks(processes, train), ranks(1, train) * processes, tolerance=0)


def sum_of_ranks():
    model = nn.Linear(1, 100_000, bias=False)
    nn.init.zeros_(model.weight)
    ss.backward(model, [torch.full((1, 1), dist.get_rank() + 1.0)], lambda x: ss.Sum(model(x)))
    return joined().memory is not None, model.weight.grad.unique().tolist()


def test_all_use_gloo_if_one_rank_asks_for_it(ranks):
    def add():
        os.environ["SAMESTEP_SHARED_MEMORY"] = str(int(dist.get_rank() != 1))
        return sum_of_ranks()

    assert ranks(3, add) == [(False, [6])] * 3


def test_all_use_gloo_if_the_memory_is_refused(ranks):
    def add():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, limits[1]))
        try:
            return sum_of_ranks()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert ranks(3, add) == [(False, [6])] * 3


def test_all_use_gloo_if_a_rank_cannot_be_reached(ranks):
    """As on another host, nothing listens at rank 1's address."""

    def add():
        with pytest.MonkeyPatch.context() as patch:
            if dist.get_rank() == 1:
                patch.setattr(socket.socket, "listen", lambda *_: None)
            return sum_of_ranks()

    assert ranks(3, add) == [(False, [6])] * 3


@on_one_host
def test_a_python_without_memfd_shares_memory_too(ranks, transport):
    def add():
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(os, "memfd_create", raising=False)
            return sum_of_ranks()

    assert ranks(3, add) == [(True, [6])] * 3


@on_one_host
def test_a_group_that_was_made_in_inference_mode_trains(ranks, transport):
    def add():
        with torch.inference_mode():
            joined()
        return sum_of_ranks()

    assert ranks(2, add) == [(True, [3])] * 2


@on_one_host
def test_a_finished_group_keeps_no_socket_or_memory(ranks, transport):
    def held():
        sum_of_ranks()
        gc.unfreeze()  # The ranks freeze what is alive between tests, the last group too.
        gc.collect()
        gc.freeze()
        process = psutil.Process()
        paths = [each.path for each in process.memory_maps(grouped=False)]
        maps = [path for path in paths if path.startswith(("/memfd:samestep", "/dev/shm/#"))]
        return len(process.net_connections("unix")), len(maps)

    ranks.close()  # A framework's caches may hold the groups of earlier tests.
    first = ranks(2, held)
    assert [maps for _, maps in first] == [1, 1]
    assert ranks(2, held) == first


def test_a_long_wait_warns_once_and_goes_on(ranks, transport, tmp_path):
    def meet():
        group = joined()
        if group.rank:
            wait_until((tmp_path / "warned").exists)
            time.sleep(1.5)  # Long enough for a second warning.
            return group.exchange("the test", 1)
        caught = []

        def show(message, *_):
            caught.append(message)
            (tmp_path / "warned").touch()

        warnings.simplefilter("always")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(failures, "WARN_AFTER", timedelta(seconds=1))
            patch.setattr(warnings, "showwarning", show)
            answers = group.exchange("the test", 0)
        assert [type(each) for each in caught] == [ss.SamestepWarning]
        assert "waited 1 s at the test" in str(caught[0])
        return answers

    assert ranks(2, meet) == [[0, 1]] * 2


def test_a_rank_that_is_elsewhere_is_named(ranks, transport):
    errors = ranks.errors(3, lambda: joined().exchange(f"place {dist.get_rank() // 2}", None))
    assert all(isinstance(error, InputError) for error in errors)
    assert all("rank 2 is at place 1" in str(error) for error in errors)


@pytest.mark.parametrize("delay", [0, 2])
def test_a_failure_reaches_ranks_that_come_soon_or_late(ranks, transport, delay):
    def fail():
        group = joined()
        with pytest.MonkeyPatch.context() as patch, group.together():
            patch.setattr(groups, "_FAILURE_PATIENCE", timedelta(seconds=1))
            if group.rank == 1:
                raise KeyError("the cause")
            time.sleep(delay)
            group.exchange("a test", None)

    errors = ranks.errors(3, fail)
    assert [type(error) for error in errors] == [PeerError, KeyError, PeerError]
    assert all("the cause" in str(error) for error in errors)


@on_one_host
def test_an_exchange_that_a_signal_broke_off_is_never_read_on(ranks, transport):
    """Otherwise rank 0 would take the late answer to its first exchange for the second's."""

    def interrupt(*_):
        raise KeyError

    def meet():
        group = joined()
        if group.rank == 0:
            before = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(KeyError):
                group.exchange("a test", "first")
            signal.signal(signal.SIGALRM, before)
        dist.barrier()
        if group.rank == 1:
            group.exchange("a test", "first")
        group.exchange("a test", "second")

    assert [type(error) for error in ranks.errors(2, meet)] == [PeerError] * 2


def test_a_killed_rank_is_noticed_though_its_forked_worker_lives(tmp_path):
    script = f"""
import os, signal, sys, torch.distributed as dist
from samestep.distributed.communicator import current_communicator
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
group = current_communicator("the start")
if rank and os.fork():
    os.kill(os.getpid(), signal.SIGKILL)
if rank:
    sys.stdin.read()
    os._exit(0)
group.exchange("the test", None)
"""
    command, options = [sys.executable, "-c", script], {"text": True, "stdin": subprocess.PIPE}
    environment = os.environ | {"SAMESTEP_SHARED_MEMORY": "1"}
    with subprocess.Popen([*command, "1"], env=environment, **options):
        first = subprocess.run(
            [*command, "0"], env=environment, capture_output=True, text=True, timeout=90
        )
    assert (
        "Another rank ended, or stopped answering, while rank 0 waited at the test" in first.stderr
    )
