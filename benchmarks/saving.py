"""How long training waits for a checkpoint, and what those of frozen weights cost."""

import statistics
import time
from contextlib import closing
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import nn

import samestep as ss
from benchmarks.cases import Settings
from benchmarks.processes import Job
from benchmarks.scale import Finding


def measure(settings: Settings, device: str) -> list[Finding]:
    with closing(Job("saving", 1, partial(_waits, settings, device))) as job:
        size, background, foreground = job.receive()[0]
    with closing(Job("saving adapters", 1, partial(_adapters, settings, device))) as job:
        (one_size, one_time, first_wait), (ten_size, ten_time, later_wait) = job.receive()[0]
    return [
        Finding(
            f"The wait for a checkpoint of {size / 1e9:.2f} GB, in the background and written at "
            f"once (medians of {settings.repeats})",
            f"{background:.2f} and {foreground:.2f} s, {background / foreground:.2f}x",
            "0.2x or less",
            background <= foreground / 5,
        ),
        Finding(
            "The disk space of one and of ten checkpoints of adapters on frozen weights",
            f"{one_size / 1e6:.0f} and {ten_size / 1e6:.0f} MB, {ten_size / one_size:.2f}x",
            "1.2x or less",
            ten_size <= 1.2 * one_size,
        ),
        Finding(
            f"The time until they are written (medians of {settings.repeats})",
            f"{one_time:.2f} and {ten_time:.2f} s, {ten_time / one_time:.2f}x",
            "3x or less",
            ten_time <= 3 * one_time,
        ),
        Finding(
            "Of that, training's wait for the first and for each later one",
            f"{first_wait:.3f} and {later_wait:.3f} s",
            "less for the later ones",
            later_wait < first_wait,
        ),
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
                for parameter in model.parameters():  # What stays the same is not written again.
                    parameter.detach().view(-1)[0] += 1
                step.save()
                marks.append(time.perf_counter())
            marks.append(time.perf_counter())
        spans = [later - earlier for earlier, later in pairwise(marks)]
        background.append(spans[1])
        foreground.append(spans[3])
    size = sum(each.nbytes for each in model.parameters())
    return size, statistics.median(background), statistics.median(foreground)


def _adapters(settings: Settings, device: str, *_: int | Connection) -> list[list[float]]:
    """The bytes, the seconds and training's wait, after one save and after ten."""
    model = _like_distilgpt2_with_lora(settings.quick).to(device)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    learner, ones, tens = ss.Learner(model, optimizer), [], []
    for repeat in range(settings.repeats):
        plan, directory = ss.Plan(1, batch_size=1, steps=12), Path(f"adapters-{repeat}")
        options: Any = {"state": {"net": learner}, "directory": directory, "progress": False}
        waits, totals, sizes, began = [], [], [], 0.0
        with ss.Run(plan, torch.ones(1, 1), **options) as run:
            for step in run:
                if step.number > 1:
                    waits.append(time.perf_counter() - began)
                    run.wait_for_save()
                    totals.append(time.perf_counter() - began)
                    sizes.append(_bytes_in(directory / "checkpoints"))
                if step.number == 11:
                    break
                step.update(learner, lambda x: ss.Mean(x * sum(p.sum() for p in model["lora"])))
                time.sleep(3 * (step.number == 1 and not settings.quick))
                step.save()
                began = time.perf_counter()
        ones.append((sizes[0], totals[0], waits[0]))
        tens.append((sizes[-1], sum(totals), statistics.median(waits[1:])))
    return [list(map(statistics.median, zip(*each, strict=True))) for each in (ones, tens)]


def _like_distilgpt2_with_lora(quick: bool) -> nn.ModuleDict:
    """82M frozen parameters, and adapters of rank 4 for the attention's inputs."""
    width, words = (96, 5000) if quick else (768, 50257 + 1024)
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] * 6
    base = nn.ModuleList([nn.Embedding(words, width), *(nn.Linear(*each) for each in shapes)])
    lora = nn.ParameterList(torch.randn(4, size) for size in [width, 3 * width] * 6)
    return nn.ModuleDict({"base": base.requires_grad_(False), "lora": lora})


def _bytes_in(folder: Path) -> int:
    """Hard links count once."""
    found = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({each.st_ino: each.st_size for each in found}.values())
