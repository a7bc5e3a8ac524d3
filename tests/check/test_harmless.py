"""A check leaves the user's files and machine as it found them."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from samestep.check.experiment import check
from samestep.check.layouts import parse_layouts

CARELESS = """
import bz2, os, pathlib, shutil, sqlite3, sys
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
"""


def snapshot(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.is_file() and path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def test_files_are_as_they_were_and_no_run_sees_another(python, tmp_path, monkeypatch):
    work = tmp_path / "work"
    (work / "kept/a").mkdir(parents=True)
    old = (
        "model.pt model.safetensors array.npy text.bz2 notes.txt target swap moved kept/a/b ../far "
        "array.safetensors scripted.pt tokenizer.json"
    )
    for name in old.split():
        (work / name).write_text("old")
    (work / "runs.db").touch()
    (work / "link").symlink_to("target")
    (work / "train.py").write_text(CARELESS)
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "far"))
    before = snapshot(tmp_path)

    words = [python, "train.py", "{micro_batch}"]
    result = check(words, parse_layouts("1x2x1,1x1x2"), cwd=work, growth=False)

    assert result.compared == {"1x1x2": 1}
    assert snapshot(tmp_path) == before


LINGERING = """
import os, subprocess, sys, time
sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
child = subprocess.Popen(sleep, start_new_session=True)
with open("pids.part", "w") as file:
    print(os.getpid(), child.pid, file=file)
os.rename("pids.part", "pids")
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
    while not (tmp_path / "pids").exists():
        assert checker.poll() is None
        time.sleep(0.05)
    family = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]

    checker.send_signal(number)
    status = checker.wait()

    if number == signal.SIGKILL:
        while any(map(is_alive, family)):  # They notice by themselves, or the test times out.
            time.sleep(0.05)
    else:
        assert status == 2
        assert not (tmp_path / "pids").exists()
        assert not list((tmp_path / "scratch").iterdir())
    assert not any(map(is_alive, family))
