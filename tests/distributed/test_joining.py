"""How ranks find each other: under srun, with a timeout, and when they cannot."""

import os
import subprocess
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import samestep as ss
from samestep.distributed import messages, slurm
from samestep.distributed.communicator import current_communicator
from tests import noisy_job
from tests.ranks import wait_until
from tests.reference import assert_close
from tests.training.test_restarts import assert_unbroken, free_port, trace


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu7", "gpu7"),
        ("a1,b2", "a1"),
        ("gpu[07,09-12],spare", "gpu07"),
        ("rack[3-4]-node[1-8]", "rack3-node1"),
        ("login,gpu[1,2]", "login"),
    ],
)
def test_the_first_of_slurms_hosts(hosts, first):
    assert slurm.first_host(hosts) == first


def test_tasks_of_srun_train_as_one_job(tmp_path, python):
    job = {"JOB_ID": os.getpid(), "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "localhost"}
    tasks = []
    for rank in range(2):
        own = {f"SLURM_{name}": str(value) for name, value in job.items()}
        own |= {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "CUDA_VISIBLE_DEVICES": ""}
        command = [python, noisy_job.__file__, "cnn", tmp_path]
        tasks.append(subprocess.Popen(command, env=os.environ | own | {"GLOO_SOCKET_IFNAME": "lo"}))
    assert [task.wait() for task in tasks] == [0, 0]
    assert {processes for _, processes in trace(tmp_path)} == {2}
    assert_unbroken(tmp_path)


def test_a_task_knows_its_rank_before_it_joins(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": "4", "PROCID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert not ss.is_main()


def test_the_users_timeout_holds_for_our_exchanges(ranks, transport, tmp_path):
    def run():
        rank = dist.get_rank()
        dist.destroy_process_group()
        options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=30)}
        dist.init_process_group("gloo", f"file://{tmp_path}/store", **options)
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
        comm = current_communicator("the start")
        wait_until(lambda: rank == 0 or (tmp_path / "gave up").exists())
        try:
            comm.exchange("a step", None)
        finally:
            (tmp_path / "gave up").touch()

    assert "more than 5 s" in str(ranks.errors(2, run)[0])


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, "set MASTER_ADDR and MASTER_PORT"),
        (
            {"RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "absent0"},
            "Set GLOO_SOCKET_IFNAME",
        ),
    ],
)
def test_a_failure_to_connect_says_so(ranks, variables, advice):
    def run(port):
        dist.destroy_process_group()
        os.environ.update(variables, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        ss.device(timeout=1)

    [error] = ranks.errors(1, run, str(free_port()))
    ranks.close()  # torch has counted the group that it failed to make.
    assert advice in str(error)


def test_a_failure_of_our_own_group_alone_is_no_lost_rank(ranks):
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        current_communicator("the start")

    for error in ranks.errors(2, run):
        assert "could not connect" in str(error)


def test_tensors_of_any_kind_survive_a_message():
    values = torch.randn(4, 6)
    sent = [values.T[1:], values.bfloat16(), values > 0, values[0, 0], values[:0]]
    sent += [values.to(torch.complex64).conj(), values.to_sparse(), values[:1].expand(3, 6)]
    message, beside = messages.encode({"rows": sent}, torch.device("cpu"))
    assert_close(messages.decode(message, beside)["rows"], sent, 0)


@pytest.mark.parametrize("timeout", [0, "soon"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout"):
        ss.device(timeout=timeout)
