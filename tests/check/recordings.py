"""Stored recordings of the pairs, so that the diagnosis can be tested with no process started.

After a change to a script or to the observer: python -m tests.check.recordings [SCRIPT ...]
"""

import base64
import dataclasses
import functools
import hashlib
import json
import lzma
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from samestep.check import events
from samestep.check.compare.study import Trial
from samestep.check.experiment import open_experiment
from samestep.check.layouts import TrialLayout, parse_layouts
from samestep.check.recording import Recording
from tests.warm import warm_python

from .pairs import PAIRS, SCRIPTS, command

FOLDER = Path(__file__).parent / "recorded"
KINDS = {kind.__name__: kind for kind in (Trial, Recording, TrialLayout)}
KINDS |= {kind.__name__: kind for kind in events.Event.__subclasses__()}
WIDTH = 37  # A sketch is linear, so folding it further gives a smaller sketch.


def fingerprint(script):
    return hashlib.sha256((SCRIPTS / f"{script}.py").read_bytes()).hexdigest()[:16]


def pack(value):
    if isinstance(value, np.ndarray):
        folded = np.bincount(np.arange(len(value)) % WIDTH, value).astype("<f4")
        return {"sketch": base64.b64encode(folded.tobytes()).decode()}
    if isinstance(value, events.Update):
        value = dataclasses.replace(value, layers=[])
    elif isinstance(value, Recording):
        value = dataclasses.replace(
            value, output=" ".join(re.findall("op.preamble.*", value.output))
        )
    if dataclasses.is_dataclass(value):
        fields = {name: pack(each) for name, each in vars(value).items()}
        return {"event": type(value).__name__, "fields": fields}
    if isinstance(value, dict):
        return {"items": [[key, pack(each)] for key, each in value.items()]}
    if isinstance(value, list | tuple):
        packed = list(map(pack, value))
        return packed if isinstance(value, list) else {"tuple": packed}
    return re.sub(r"(?<!\w)(/[\w.+-]+){2,}", "PATH", value) if isinstance(value, str) else value


def unpack(value):
    if value.keys() == {"sketch"}:
        return np.frombuffer(base64.b64decode(value["sketch"]), "<f4").astype(float)
    if value.keys() == {"event", "fields"}:
        return KINDS[value["event"]](**value["fields"])
    if value.keys() == {"items"}:
        return dict(value["items"])
    return tuple(value["tuple"]) if value.keys() == {"tuple"} else value


@functools.cache
def _read(script):
    stored = json.loads(lzma.decompress((FOLDER / f"{script}.json.xz").read_bytes()))
    assert stored["script"] == fingerprint(script), f"{script}.py has changed: record it again"
    return stored["pairs"]


def stored_pairs():
    """A pair that has not been recorded yet is left to `-m soak`."""
    return [pair for pair in PAIRS if " ".join(pair[:2]) in _read(pair[0].split()[0])]


def load(words, layouts):
    return json.loads(_read(words.split()[0])[f"{words} {layouts}"], object_hook=unpack)


def save(script, trials):
    pairs = {key: json.dumps(pack(each)) for key, each in trials.items()}
    text = json.dumps({"script": fingerprint(script), "pairs": pairs})
    (FOLDER / f"{script}.json.xz").write_bytes(lzma.compress(text.encode(), preset=9))


def record(python, words, layouts):
    chosen = parse_layouts(layouts)
    with (
        tempfile.TemporaryDirectory() as folder,
        open_experiment(command(python, words), chosen, cwd=Path(folder)) as experiment,
    ):
        return experiment.trials(chosen)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, warm_python(Path(home)) as warm:
        for name in sys.argv[1:] or dict.fromkeys(words.split()[0] for words, _, _ in PAIRS):
            own = [pair[:2] for pair in PAIRS if pair[0].split()[0] == name]
            save(name, {" ".join(pair): record(warm, *pair) for pair in own})
