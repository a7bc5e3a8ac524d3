"""How long training waits for a checkpoint."""

import statistics
import time
from contextlib import closing
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

from torch import nn

import samestep as ss
from benchmarks.cases import Settings
from benchmarks.processes import Job
from benchmarks.scale import Finding


def measure(settings: Settings, device: str) -> list[Finding]:
    with closing(Job("saving", 1, partial(_waits, settings, device))) as job:
        size, background, foreground = job.receive()[0]
    return [
        Finding(
            f"The wait for a checkpoint of {size / 1e9:.2f} GB, in the background and written at "
            f"once (medians of {settings.repeats})",
            f"{background:.2f} and {foreground:.2f} s, {background / foreground:.2f}x",
            "0.2x or less",
            background <= foreground / 5,
        )
    ]


def _waits(settings: Settings, device: str, *_: int | Connection) -> tuple[int, float, float]:
    """Each run's first save, after a few seconds' steps, and its last, which is written at once."""
    width, pause = (64, 0) if settings.quick else (2048, 3)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(60))).to(device)
    background, foreground = [], []
    for repeat in range(settings.repeats):
        plan, marks = ss.Plan(2, batch_size=1, steps=2), []
        options: Any = {"state": {"net": model}, "directory": f"{repeat}", "progress": False}
        with ss.Run(plan, [0, 1], **options) as run:
            for step in run:
                marks.append(time.perf_counter())
                time.sleep(pause)
                run.wait_for_save()
                step.save()
                marks.append(time.perf_counter())
            marks.append(time.perf_counter())
        spans = [later - earlier for earlier, later in pairwise(marks)]
        background.append(spans[1])
        foreground.append(spans[3])
    size = sum(each.nbytes for each in model.parameters())
    return size, statistics.median(background), statistics.median(foreground)
