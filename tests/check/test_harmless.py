"""A check leaves the user's files and machine as it found them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from samestep.check import experiment
from samestep.check.errors import CheckError
from samestep.check.experiment import check
from samestep.check.layouts import parse_layouts
from samestep.check.sandbox.choose import Sandbox, works

CARELESS = """
import bz2, os, pathlib, shutil, sqlite3, subprocess, sys
import numpy, safetensors.numpy, safetensors.torch, tokenizers, torch

net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for x in torch.eye(2).split(int(sys.argv[1])):
    net(x).sum().backward()
optimizer.step()

def read(name):
    return pathlib.Path(name).read_text()

# Each run sees the user's files, none of another run's, and then its own changes.
assert not os.path.exists("fresh") and read("notes.txt") == "old" and read("kept/a/b") == "old"
torch.save(net.state_dict(), "model.pt")
assert "bias" in torch.load("model.pt")
safetensors.torch.save_file(net.state_dict(), "model.safetensors")
assert "bias" in safetensors.torch.load_file("model.safetensors")
safetensors.numpy.save_file({"ones": numpy.ones(3)}, "array.safetensors")
if hasattr(torch.jit, "script"):  # Gone in torch 2.16.
    torch.jit.script(net).save("scripted.pt")
    assert torch.jit.load("scripted.pt").bias == net.bias
tokenizers.Tokenizer(tokenizers.models.BPE()).save("tokenizer.json")
numpy.save("array.npy", numpy.ones(3))
with bz2.open("text.bz2", "wb") as file:
    file.write(b"new")
with open("notes.txt", "a") as file:
    file.write(" new")
assert read("notes.txt") == "old new" and os.path.getsize("notes.txt") == 7
pathlib.Path("link").write_text("through the link")
assert read("target") == "through the link"
pathlib.Path(os.environ["ELSEWHERE"]).write_text("new")
os.makedirs("fresh/deep")
pathlib.Path("fresh/deep/file").write_text("swapped")
os.replace("fresh/deep/file", "swap")
assert read("swap") == "swapped"
os.rename("moved", "fresh/moved")
assert not os.path.exists("moved") and read("fresh/moved") == "old"
shutil.rmtree("kept")
assert "kept" not in os.listdir() and not list(pathlib.Path().glob("kept"))
os.mkdir("kept")
assert os.listdir("kept") == []
pathlib.Path("kept/new").touch()
sqlite3.connect("runs.db").execute("create table runs (name)")
subprocess.run("echo new > link; echo new > absolute", shell=True, check=True)
subprocess.run("echo new > by-shell; rm removed; echo new > kept/other", shell=True, check=True)
assert read("by-shell") == "new\\n" and not os.path.exists("removed")
"""


def snapshot(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.is_file() and path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


@pytest.fixture(params=["overlay", "overlay in memory", "locked mirror", "mirror"])
def files(request, tmp_path, monkeypatch):
    """Each kind of protection in turn, and not only this system's strongest."""
    use(Sandbox(files=request.param), tmp_path, monkeypatch)
    return request.param


def use(sandbox, folder, monkeypatch):
    with tempfile.TemporaryDirectory() as scratch:
        if not works(sandbox, Path(scratch), folder):
            pytest.skip(f"this system does not allow {sandbox}")
    monkeypatch.setattr(experiment, "choose_sandbox", lambda *_: sandbox)


def test_files_are_as_they_were_and_no_run_sees_another(files, python, tmp_path, monkeypatch):
    work = tmp_path / "work"
    (work / "kept/a").mkdir(parents=True)
    old = (
        "model.pt model.safetensors array.npy text.bz2 notes.txt target swap moved kept/a/b ../far "
        "array.safetensors scripted.pt tokenizer.json by-shell removed"
    )
    for name in old.split():
        (work / name).write_text("old")
    (work / "runs.db").touch()
    (work / "link").symlink_to("target")
    (work / "absolute").symlink_to(work / "target")
    (work / "train.py").write_text(CARELESS)
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "far"))
    before = snapshot(tmp_path)

    words = [python, "train.py", "{micro_batch}"]
    result = check(words, parse_layouts("1x2x1,1x1x2"), cwd=work, growth=False)

    assert result.compared == {"1x1x2": 1}
    assert snapshot(tmp_path) == before


TRAINS = """
import torch
net = torch.nn.Linear(2, 1)
net(torch.ones(1, 2)).backward()
torch.optim.SGD(net.parameters(), lr=0.1).step()
"""


def test_a_file_that_another_process_makes_meanwhile_stays(files, python, tmp_path):
    (tmp_path / "train.py").write_text(f"import os; os.makedirs('out', exist_ok=True){TRAINS}")

    def meanwhile(name, updates):
        if updates:
            assert not (tmp_path / "out").exists() or (tmp_path / "out/theirs").exists()
            (tmp_path / "out").mkdir(exist_ok=True)
            (tmp_path / "out/theirs").touch()

    check([python, "train.py"], parse_layouts("1x1x1"), cwd=tmp_path, progress=meanwhile)
    assert (tmp_path / "out/theirs").exists()


UPLOADS = """
import socket, subprocess, sys
port = sys.argv[1]
if sys.argv[2] == "closed":
    subprocess.run(["bash", "-c", f"echo weights > /dev/tcp/127.0.0.1/{port}"])
socket.create_connection(("127.0.0.1", int(port))).sendall(b"weights")
"""


@pytest.mark.parametrize("network", ["closed", "filtered"])
def test_nothing_reaches_a_server_without_the_option(network, python, tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text(TRAINS + UPLOADS)
    (tmp_path / "early.py").write_text(UPLOADS + TRAINS)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        port = str(server.getsockname()[1])

        def run(script, **options):
            words = [python, script, port, network]
            return check(words, parse_layouts("1x1x1"), cwd=tmp_path, **options)

        with monkeypatch.context() as patch:
            use(Sandbox(network=network), tmp_path, patch)
            assert f"127.0.0.1:{port} was refused" in " ".join(run("late.py").unchecked)
            with pytest.raises(CheckError, match=f"reach 127.0.0.1:{port}.* only with --network"):
                run("early.py")
        with pytest.raises(BlockingIOError):
            server.accept()

        run("late.py", network=True)
        with server.accept()[0] as connection:
            assert connection.recv(7) == b"weights"


def test_wandb_stays_offline_whatever_its_settings_say(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import wandb\n"
        "settings = wandb.Settings(mode='online', base_url='http://127.0.0.1:9')\n"
        f"assert wandb.init(settings=settings).offline{TRAINS}"
    )
    assert check([python, "train.py"], parse_layouts("1x1x1"), cwd=tmp_path).steps == 1


LINGERING = """
import os, subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
child = subprocess.Popen(sleep, start_new_session=True)
open("started", "w").close()
time.sleep(600)
"""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_check(tmp_path, number):
    (tmp_path / "train.py").write_text(LINGERING)
    (tmp_path / "scratch").mkdir()
    checker = subprocess.Popen(
        [sys.executable, "-m", "samestep", "check", "--layouts=1x1x1", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch")},
        # A shell that runs the tests in the background has them ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(family := psutil.Process(checker.pid).children(recursive=True)) < 2:
        assert checker.poll() is None
        time.sleep(0.05)

    checker.send_signal(number)
    status = checker.wait()

    if number == signal.SIGKILL:
        while any(map(is_alive, family)):  # They notice by themselves, or the test times out.
            time.sleep(0.05)
    else:
        assert status == 2
        assert not list((tmp_path / "scratch").iterdir())
    assert not any(map(is_alive, family))
    assert not (tmp_path / "started").exists()
