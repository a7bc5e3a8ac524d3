"""`launch` with real processes. Most ranks here never import torch, which keeps them quick."""

import io
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from samestep import launch
from samestep.distributed.launch import supervisor
from samestep.errors import InputError, PeerError, SamestepError, SamestepWarning
from tests.ranks import wait_until

# Functions are defined inside the tests, so that they are copied by value as a notebook's are.


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def script(tmp_path):
    """Starts a script that has no `__main__` guard, in a process group of its own."""
    started = []

    def start(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_ranks_form_a_group_on_loopback_and_the_cause_beats_gloos_echo(capsys):
    def work(base):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(base + dist.get_rank())
        dist.all_reduce(total)
        processes = psutil.Process(), psutil.Process().parent()
        sockets = [entry for process in processes for entry in process.net_connections()]
        port = int(os.environ["MASTER_PORT"])
        hosts = {entry.laddr.ip for entry in sockets if entry.laddr.port == port}
        hosts |= {entry.laddr.ip for entry in processes[0].net_connections()}
        print(total.item(), {host.removeprefix("::ffff:") for host in hosts})
        if dist.get_rank() == 0:
            dist.recv(total, 1)
        dist.destroy_process_group()
        time.sleep(0.5)
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause"):
        launch(work, 10, processes=2)
    lines = capsys.readouterr().out.splitlines()  # torch 2.9 prints a line of its own.
    assert [line for line in lines if not line.startswith("[Gloo]")] == ["21 {'127.0.0.1'}"] * 2


def test_each_rank_gets_torchruns_variables_and_rank_0_answers(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "7")

    def work():
        names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"]
        print(*(os.environ[name] for name in names))
        if os.environ["RANK"] != "0":
            return threading.Lock()
        return int(os.environ["MASTER_PORT"])

    port = launch(work, processes=3)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"{rank} {rank} 3 3 127.0.0.1" for rank in range(3)]
    assert port not in [entry.laddr.port for entry in psutil.Process().net_connections()]


def test_two_launches_at_once_from_threads_have_their_own_ports():
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(launch, os.getenv, "MASTER_PORT", processes=1) for _ in range(2)]
    assert len({int(call.result()) for call in calls}) == 2


def test_large_arguments_results_and_output_do_not_block(capsys):
    def work(data):
        sys.stdout.write("é" * 300_000 + "\n")
        os.write(2, b"no newline \xff")
        return data[::-1]

    data = os.urandom(5_000_000)
    assert launch(work, data, processes=1) == data[::-1]
    assert capsys.readouterr() == ("é" * 300_000 + "\n", "no newline \ufffd")


def test_progress_shows_while_the_function_runs(tmp_path, monkeypatch):
    def work():
        print("\r40%", end="")
        while "40%" not in (tmp_path / "cell").read_text():
            time.sleep(0.02)
        return "seen"

    with open(tmp_path / "cell", "w") as cell:
        monkeypatch.setattr(sys, "stdout", cell)
        assert launch(work, processes=1) == "seen"


def test_a_terminal_is_handed_on_so_that_bars_can_draw(monkeypatch):
    reader, writer = os.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "w") as terminal:
        monkeypatch.setattr(sys, "stdout", io.StringIO())
        monkeypatch.setattr(sys, "stderr", terminal)
        launch(lambda: print(os.isatty(1), os.isatty(2), file=sys.stderr), processes=1)
        assert screen.readline().strip() == b"False True"


def test_a_module_on_the_parents_path_is_found(tmp_path, monkeypatch):
    (tmp_path / "my_training_code.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    from my_training_code import double

    assert launch(double, 21, processes=1) == 42
    sys.path.remove(str(tmp_path))
    with pytest.raises(InputError, match=r"my_training_code.*sys\.path"):
        launch(double, 21, processes=1)


def test_the_real_error_is_raised_although_an_echo_came_first(tmp_path):
    class Diverged(Exception):
        pass

    def work():
        if os.environ["RANK"] == "0":
            (tmp_path / "echoed").touch()
            raise PeerError("Rank 1 left.")
        while not (tmp_path / "echoed").exists():
            time.sleep(0.02)
        time.sleep(0.3)
        raise Diverged("at step 3")

    with pytest.raises(Diverged, match="at step 3") as caught:
        launch(work, processes=2)
    assert "Rank 1 failed" in str(caught.value.__cause__)
    assert 'raise Diverged("at step 3")' in str(caught.value.__cause__)


def test_an_error_that_pickles_badly_keeps_its_message():
    class Missing(Exception):
        def __init__(self, name):
            super().__init__(f"no file {name}")

    def work():
        raise Missing("a.txt")

    with pytest.raises(SamestepError, match=r"Missing: no file a\.txt$"):
        launch(work, processes=1)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by signal 9.*memory"),
        (lambda: os._exit(0), "Rank 1 exited with code 0 before the function returned"),
        (lambda: sys.exit(3), r"Rank 1 was stopped by SystemExit\(3\)"),
    ],
)
def test_a_rank_that_vanishes_ends_a_stuck_peer_and_its_children(
    end, message, tmp_path, monkeypatch
):
    for name in ("_AFTER_FAILURE", "_PATIENCE", "_GRACE"):
        monkeypatch.setattr(supervisor, name, 0.1)

    def work():
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            helper = subprocess.Popen(["sleep", "600"])
            (tmp_path / "new").write_text(f"{os.getpid()} {helper.pid}")
            (tmp_path / "new").rename(tmp_path / "pids")
            time.sleep(600)
        while not (tmp_path / "pids").exists():
            time.sleep(0.02)
        end()

    with pytest.raises(SamestepError, match=message):
        launch(work, processes=2)
    wait_until(lambda: all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()))


def test_a_thread_left_running_does_not_hang_the_launch(monkeypatch):
    monkeypatch.setattr(supervisor, "_PATIENCE", 0.1)

    def work():
        threading.Thread(target=time.sleep, args=(600,)).start()
        return "done"

    with pytest.warns(SamestepWarning, match="did not exit"):
        assert launch(work, processes=1) == "done"


def test_no_rank_waits_on_for_one_that_has_returned_and_lingers(monkeypatch):
    monkeypatch.setattr(supervisor, "_PATIENCE", 3)

    def work():
        from samestep.distributed.communicator import current_communicator

        group = current_communicator("the start")
        if group.rank:
            threading.Thread(target=time.sleep, args=(600,)).start()
        else:
            group.exchange("the test", None)

    with (
        pytest.warns(SamestepWarning, match="Rank 1 returned"),
        pytest.raises(SamestepError, match="rank 0 waited at the test"),
    ):
        launch(work, processes=2)


def test_bad_input_names_the_cause():
    lock = threading.Lock()
    with pytest.raises(InputError, match="`processes` is 0"):
        launch(print, processes=0)
    with pytest.raises(InputError, match=r"needs a function, but got None"):
        launch(None, processes=2)
    with pytest.raises(InputError, match=r"`lock` \(a lock\).*inside the function"):
        launch(lambda: lock.locked(), processes=2)
    with socket.socket() as unsendable, pytest.raises(InputError, match=r"argument 2 \(a socket"):
        launch(print, 1, unsendable, processes=2)
    with pytest.raises(InputError, match="result cannot be sent back"):
        launch(lambda: threading.Lock(), processes=1)
    with pytest.raises(InputError, match="torchrun or `launch` started"):
        launch(lambda: launch(print, processes=2), processes=1)


COUNTS_SIGNALS = """
    import os, signal, time
    import samestep as ss

    def work(stubborn):
        heard = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: heard.append(number))
        print(os.getpid())
        while not heard:
            time.sleep(0.02)
        time.sleep(0.3)
        print("heard", *heard)
        time.sleep(600 * stubborn)

    try:
        ss.launch(work, True, processes=2)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    ss.launch(work, False, processes=2)
    print("not reached")
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGUSR1])
def test_signals_are_passed_on_once_and_a_second_interrupt_kills(script, stop):
    parent = script(COUNTS_SIGNALS)

    def two_lines():
        return [parent.stdout.readline().strip() for _ in range(2)]

    pids = two_lines()
    os.killpg(parent.pid, signal.SIGINT)
    assert two_lines() == ["heard 2"] * 2
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.stdout.readline() == "interrupted\n"
    assert all(is_gone(int(pid)) for pid in pids)

    two_lines()
    os.killpg(parent.pid, stop)
    assert parent.stdout.read() == f"heard {stop.value}\n" * 2
    assert parent.wait() == -stop


def test_no_child_outlives_a_killed_parent(script):
    parent = script("""
        import os, subprocess, time
        import samestep as ss

        def work():
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
            time.sleep(600)

        ss.launch(work, processes=2)
    """)
    pids = [int(pid) for _ in range(2) for pid in parent.stdout.readline().split()]
    assert [is_gone(pid) for pid in pids] == [False] * 4
    parent.kill()
    wait_until(lambda: all(is_gone(pid) for pid in pids))


@pytest.mark.parametrize(("absent", "through"), [(1, "samestep"), (0, "torch")])
def test_a_rank_that_returns_before_joining_ends_the_others_wait(absent, through):
    def work():
        if int(os.environ["RANK"]) != absent:
            import torch.distributed as dist

            import samestep as ss

            ss.device() if through == "samestep" else dist.init_process_group("gloo")

    with pytest.raises(InputError, match=f"Rank {absent} returned without joining"):
        launch(work, processes=2)


def test_a_rank_may_leave_the_group_and_return_before_the_others():
    def work():
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(1 - int(os.environ["RANK"]))
        return "done"

    assert launch(work, processes=2) == "done"
