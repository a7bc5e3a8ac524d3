"""Counts `compare`'s verdicts on many real pairs.

`python -m tests.compare.calibrate FOLDER SEED...` first trains those seeds' runs, if FOLDER lacks
them. That takes about ten minutes for each seed.
"""

import shutil
import sys
import warnings
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from samestep.compare.stored import read_run
from samestep.compare.verdict import compare
from tests.compare.experiments import CHANGES, MODELS, train
from tests.ranks import Ranks


def make_runs(folder, ranks, seed):
    for name, (*_, steps) in MODELS.items():
        for precision in (None, "bf16", *["fp16"] * (name == "ReLU, AdamW")):
            home = folder / f"{name}, {precision or 'fp32'}, seed {seed}"
            if (home / "done").exists():
                continue
            print(f"training {home.name}", flush=True)
            given = {"name": name, "precision": precision, "seed": seed}
            train(home / "twins/whole", **given)
            train(home / "twins/cut", **given, micro_batch=12)
            ranks(2, train, home / "twins/2 processes", **given, micro_batch=8)
            ranks(3, train, home / "twins/resumed", **given, stop=steps // 4)
            train(home / "twins/resumed", **given, micro_batch=16)
            for change in CHANGES:
                train(home / "others" / change, change=change, **given)
            (home / "done").touch()


def pairs_in(home):
    """Each pair's change, or None for twins, and its two runs."""
    twins = [read_run(path) for path in sorted(home.glob("twins/*"))]
    yield from ((None, *pair) for pair in combinations(twins, 2))
    cut = read_run(home / "twins/cut")
    yield from ((path.name, cut, read_run(path)) for path in sorted(home.glob("others/*")))


def with_config(run, change):
    return replace(run, attempts=[each | {"config": {"change": change}} for each in run.attempts])


def judged(change, a, b, scratch):
    """The statuses with the change in `config`, with it hidden, and with no record at all."""
    bare = []
    for name, run in (("a", a), ("b", b)):
        shutil.rmtree(scratch / name, ignore_errors=True)
        left_out = shutil.ignore_patterns("_record", "*.safetensors")
        bare.append(read_run(shutil.copytree(run.path, scratch / name, ignore=left_out)))
    return [
        compare(*pair) for pair in ((with_config(a, None), with_config(b, change)), (a, b), bare)
    ]


def main(folder, seeds):
    with closing(Ranks()) as ranks, warnings.catch_warnings(action="ignore"):
        for seed in seeds:
            make_runs(folder, ranks, seed)
    counts = defaultdict(Counter)
    for done in sorted(folder.glob("*/done")):
        kind = "float32" if "fp32" in done.parent.name else "16-bit"
        for change, a, b in pairs_in(done.parent):
            for column, result in enumerate(judged(change, a, b, folder / "scratch")):
                counts[f"{'Another experiment' if change else 'Twins'}, {kind}"][
                    column, result.status
                ] += 1
                if result.status == (change is None):
                    print(f"wrong in column {column + 1}: {b.path} against {a.path.name}")
    for row, own in sorted(counts.items()):
        cells = (" / ".join(str(own[column, status]) for status in range(3)) for column in range(3))
        print(f"| {row} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]])
