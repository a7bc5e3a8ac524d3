"""The progress bar, on a real terminal."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

LOOP = """
import sys, samestep as ss
with ss.Run(ss.Plan(8, batch_size=4, steps=2), [0] * 8) as run:
    for step in run:
        print("[eval] :smile:", end=" ", flush=True)
        print("[INST] hi [/INST]", end="", flush=True)
        print()
        print("[/bold] " + "long " * 40, file=sys.stderr)
        print("another bar", end="\\r", flush=True)
"""


def test_what_the_loop_prints_stays_as_it_is():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    command, seen = [sys.executable, "-c", LOOP], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        with suppress(OSError):
            while part := os.read(ours, 4096):
                seen += part
    os.close(ours)
    assert child.returncode == 0
    # What is left of each line after its last erasure, without colours.
    lines = [line.rpartition("\r\x1b[K")[2] for line in seen.decode().split("\r\n")]
    *printed, bar, _ = (re.sub(r"\x1b\[[\d;]*m", "", line) for line in lines)
    assert printed[-4:] == ["[eval] :smile: [INST] hi [/INST]", "[/bold] " + "long " * 40] * 2
    assert "step 2/2" in bar
