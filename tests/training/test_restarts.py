"""Real launchers, real signals and real kills. Every run must end on the unbroken run's bits."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

import samestep as ss
from tests import kill_at_random, noisy_job

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture(autouse=True)
def warm_ranks(python, monkeypatch):
    monkeypatch.setenv("PYTHON_EXEC", python)  # What torchrun starts its ranks with.


def torchrun(processes, *flags):
    return [*TORCHRUN, "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", *flags]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def started(launcher, directory, *arguments, kind="cnn", **environment):
    command = [*launcher, noisy_job.__file__, kind, str(directory), *arguments]
    environment = (
        os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""} | environment
    )
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.wait()


def trace(directory):
    """(step, processes) for every step that was run, in order."""
    with suppress(FileNotFoundError):
        return [
            tuple(map(int, line.split())) for line in (directory / "trace").read_text().splitlines()
        ]
    return []


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_unbroken(directory, kind="cnn", steps=12):
    expected = noisy_job.train(kind, directory / "unbroken", steps=steps)
    assert (directory / "digest-0").read_text() == expected
    assert noisy_job.logged(directory) == noisy_job.logged(directory / "unbroken")


@pytest.mark.parametrize("kind", ["transformer", pytest.param("cnn", marks=pytest.mark.soak)])
def test_two_then_three_then_one_with_kills_between(tmp_path, kind):
    for launcher, kill in [
        (torchrun(2, "--standalone"), "6:1"),
        (torchrun(3, "--standalone"), "10:0"),
    ]:
        with started(launcher, tmp_path, "--kill", kill, kind=kind) as process:
            assert process.wait() != 0
    with started([sys.executable], tmp_path, kind=kind, OMP_NUM_THREADS="2") as process:
        assert process.wait() == 0
    assert [processes for _, processes in trace(tmp_path)][-4:] == [1] * 4
    assert_unbroken(tmp_path, kind)


def test_torchruns_max_restarts_works_with_its_default_rendezvous(tmp_path):
    launcher = torchrun(2, "--max-restarts=2", f"--master-port={free_port()}")
    with started(launcher, tmp_path, "--kill", "5:1,9:0") as process:
        assert process.wait() == 0
    assert len(list(tmp_path.glob("killed-*"))) == 2
    assert_unbroken(tmp_path)


def test_two_hosts_of_unequal_size_go_on_when_one_is_lost(tmp_path):
    flags = ["--nnodes=1:2", "--max-restarts=5", "--rdzv-backend=c10d", "--rdzv-id=job"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    flags += ["--rdzv-conf=last_call_timeout=2,keep_alive_interval=1"]
    arguments = (tmp_path, "--steps=150", "--pause=1")
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "SAMESTEP_SHARED_MEMORY": "0"}
    with started(torchrun(1, *flags), *arguments, **environment) as first:
        wait_until(lambda: trace(tmp_path), first)
        # Leaving this block kills the agent and its ranks, with no time to save.
        with started(torchrun(2, *flags), *arguments, **environment):
            wait_until(lambda: [size for _, size in trace(tmp_path)[-2:]] == [3, 3], first)
        wait_until(lambda: trace(tmp_path)[-1][1] == 1, first)
        (tmp_path / "hurry").touch()
        assert first.wait() == 0
    assert_unbroken(tmp_path, steps=150)


def test_a_signal_to_the_whole_process_group_spares_the_loader_workers(tmp_path):
    with started([sys.executable], tmp_path, "--steps=40", "--pause=0.5", "--workers=2") as process:
        wait_until(lambda: trace(tmp_path), process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait() == 128 + signal.SIGTERM
    assert not (tmp_path / "digest-0").exists()
    assert (tmp_path / "checkpoints" / f"step-{trace(tmp_path)[-1][0]:08d}").is_dir()


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGTERM, SystemExit),
        (signal.SIGUSR1, SystemExit),
        (signal.SIGUSR2, SystemExit),
        (signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_signal_to_one_rank_makes_all_save_together_and_exit(ranks, tmp_path, number, ending):
    def signal_once(step):
        if step.number == 2 and not ss.is_main():
            signal.raise_signal(number)

    errors = ranks.errors(2, noisy_job.train, "cnn", tmp_path, each_step=signal_once)
    assert [type(error) for error in errors] == [ending] * 2
    assert ending is KeyboardInterrupt or errors[0].code == 128 + number
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]
    assert noisy_job.train("cnn", tmp_path) == noisy_job.train("cnn", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGHUP, []),
        pytest.param(signal.SIGQUIT, [], marks=pytest.mark.soak),
        (signal.SIGALRM, ["--signals-to-handle=SIGTERM,SIGALRM"]),
    ],
)
def test_a_signal_that_torchrun_passes_on_loses_no_step(tmp_path, number, flags):
    if flags and torch.__version__ < "2.10":
        pytest.skip("torchrun has no --signals-to-handle")
    launcher = torchrun(1, "--standalone", *flags)
    # A test run in the background inherits ignored signals, and a handled one is reset by `exec`.
    previous = signal.signal(number, lambda *_: None)
    try:
        with started(launcher, tmp_path, "--steps=400", "--pause=0.2") as process:
            wait_until(lambda: trace(tmp_path), process)
            process.send_signal(number)
            assert process.wait() != 0
    finally:
        signal.signal(number, previous)
    assert (tmp_path / "checkpoints" / f"step-{trace(tmp_path)[-1][0]:08d}").is_dir()
    assert len(noisy_job.logged(tmp_path)) == len(trace(tmp_path)) < 400


def test_a_signal_while_the_run_closes_is_not_swallowed(tmp_path):
    class SlowToClose:
        def log(self, step, values): ...

        def close(self):
            signal.raise_signal(signal.SIGTERM)

    heard, plan = [], ss.Plan(1, batch_size=1, steps=1)
    previous = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with ss.Run(plan, [0], directory=tmp_path, loggers=SlowToClose()) as run:
            list(run)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [signal.SIGTERM]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def press_twice(_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        noisy_job.train("cnn", tmp_path, each_step=press_twice)
    assert not (tmp_path / "checkpoints").exists()
    assert signal.getsignal(signal.SIGINT) is handler


FAILS_INSIDE_FSDP = """
import samestep as ss
from tests import reference, tagging
ss.device()
if tagging.rank() == 1:
    tagging.token_loss = lambda *_: lambda batch: 1 / 0
tagging.train(reference.sentences(9), ss.Plan(9, batch_size=4, epochs=1), wrapper="fsdp")
"""


def test_an_exception_ends_a_rank_that_waits_inside_fsdp_with_no_launcher_to_help():
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", FAILS_INSIDE_FSDP]
    processes = [
        subprocess.Popen(command, env=os.environ | job | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        for process in processes:
            assert b"ZeroDivisionError" in process.communicate(timeout=120)[1]
            assert process.returncode != 0
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.soak)])
def test_kills_at_random_moments(tmp_path, kills):
    command = [sys.executable, "-m", kill_at_random.__name__, str(tmp_path), f"--kills={kills}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{kills} kills")
