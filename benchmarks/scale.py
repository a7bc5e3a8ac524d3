"""How the plan, the cut and a long run behave as they grow."""

import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from torch.utils.data import Subset, TensorDataset

import samestep as ss
from benchmarks import models
from benchmarks.cases import RAGGED, Settings, corpus
from benchmarks.processes import Job
from benchmarks.report import table, verdict
from samestep.arguments import Integers
from samestep.data.cut import cost, cut
from samestep.data.layout import Layout


class Finding(NamedTuple):
    what: str
    measured: str
    target: str = ""
    met: bool | None = None


def measure(settings: Settings) -> list[Finding]:
    findings = [*_huge_plan()]
    names = ["medquad", "ewt"] if settings.data else ["demo"]
    lengths = {name: np.array(list(map(len, corpus(name, settings.data)))) for name in names}
    findings += _token_plans(lengths[names[0]], settings.quick)
    for name in names:
        findings += _cut_time(name, lengths[name], settings)
        findings += _balance(name, lengths[name], settings.quick)
    with closing(Job("the long run", 1, partial(_long_run, settings.quick))) as job:
        return findings + job.receive()


def markdown(title: str, findings: list[Finding]) -> str:
    rows = ([*finding[:3], verdict(finding.met)] for finding in findings)
    return f"### {title}\n\n" + table(["What", "Measured", "Target", "Met"], rows)


def _cpu_seconds(function: Callable[[], object], repeats: int) -> float:
    """The least of some runs."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def _traced(function: Callable[[], object]) -> tuple[int, int]:
    """The bytes, NumPy's included, that the result holds, and the most held on the way."""
    tracemalloc.start()
    try:
        _result = function()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def _huge_plan() -> Iterator[Finding]:
    def find(size: int, number: int) -> list[int]:
        # A new plan each time, so that no cache answers.
        return ss.Plan(size, batch_size=256, steps=10**6).samples(number)

    first, last = (_cpu_seconds(partial(find, 10**9, number), 50) for number in (1, 10**6))
    small, huge = (_traced(partial(find, size, 10**6))[1] for size in (10**6, 10**9))
    yield Finding(
        "`batch_size`: memory to find a step among 10^6 and 10^9 samples",
        f"{small / 1024:,.0f} and {huge / 1024:,.0f} KiB",
        "constant (within 1.5x)",
        huge <= 1.5 * small,
    )
    yield Finding(
        "`batch_size`, 10^9 samples: time to find step 1 and step 1,000,000",
        f"{first * 1000:.2f} and {last * 1000:.2f} ms",
        "equal (within 1.5x)",
        last <= 1.5 * first,
    )


def _token_plans(real: Integers, quick: bool) -> Iterator[Finding]:
    small = 10**4 if quick else 10**6
    lengths = np.random.default_rng(0).choice(real, 10 * small)

    def plan(size: int, epochs: int) -> ss.Plan:
        return ss.Plan(
            size, batch_tokens=65536, lengths=lengths[:size], epochs=epochs, tail="carry"
        )

    rates = []
    for size, epochs in ((small, 1), (small, 4), (10 * small, 1), (10 * small, 2)):
        seconds = _cpu_seconds(partial(plan, size, epochs), 1)
        rates.append(seconds / (size * epochs))
        yield Finding(
            f"`batch_tokens`: time to plan {size:,} samples x {epochs} epoch{'s' * (epochs > 1)}",
            f"{seconds:.2f} s, {rates[-1] * 1e9:.0f} ns a sample",
            "linear (within 2x a sample)" if len(rates) > 1 else "",
            rates[-1] <= 2 * rates[0] if len(rates) > 1 else None,
        )
    few, many = (_traced(partial(plan, small // 10, epochs))[0] for epochs in (10, 110))
    yield Finding(
        f"`batch_tokens`, {small // 10:,} samples: memory kept for each further epoch",
        f"{(many - few) / 100:,.0f} bytes",
        "an offset (under 200 bytes)",
        (many - few) / 100 < 200,
    )


def _cut_time(name: str, real: Integers, settings: Settings) -> Iterator[Finding]:
    generator, (title, batch_size, micro_batch) = np.random.default_rng(0), RAGGED[name]
    step, model = generator.choice(real, batch_size), models.small_gpt2(settings.quick)

    def forward_and_backward() -> None:
        for piece in cut(batch_size, step, Layout(1, micro_batch))[0]:
            samples = [
                {"input_ids": torch.ones(n, dtype=torch.long)} for n in step[piece.positions]
            ]
            model(**models.pad(samples)).loss.backward()

    work = _cpu_seconds(forward_and_backward, 2)
    for processes in (1, 2):
        seconds = _cpu_seconds(partial(cut, batch_size, step, Layout(processes, micro_batch)), 20)
        share = seconds / (work / processes)
        yield Finding(
            f"{title}, {processes} rank{'s' * (processes > 1)}: the cut of {batch_size} samples, "
            "beside a rank's forward and backward passes",
            f"{seconds * 1000:.2f} ms, {share:.3%}",
            "under 1%",
            share < 0.01,
        )
    sizes = (256, 1024) if settings.quick else (256, 4096, 65536)
    rates = [
        _cpu_seconds(partial(cut, size, generator.choice(real, size), Layout(8, micro_batch)), 3)
        / size
        for size in sizes
    ]
    yield Finding(
        f"{title}, 8 ranks: cut time a sample at {' / '.join(f'{n:,}' for n in sizes)} a step",
        " / ".join(f"{rate * 1e6:.1f}" for rate in rates) + " µs",
        "linear (within 2x a sample)",
        max(rates) <= 2 * rates[0],
    )


def _balance(name: str, real: Integers, quick: bool) -> Iterator[Finding]:
    generator, (title, _, micro_batch) = np.random.default_rng(0), RAGGED[name]
    for ranks, steps in ((8, 4), (64, 2)) if quick else ((8, 50), (64, 20), (1024, 3)):
        for rows in (16, 64):
            layout, ratios = Layout(ranks, micro_batch), []
            for _ in range(steps):
                lengths = generator.choice(real, ranks * rows)
                costs = [
                    sum(cost(piece.positions, lengths, layout) for piece in share)
                    for share in cut(len(lengths), lengths, layout)
                ]
                ratios.append(max(costs) * ranks / sum(costs))
            yield Finding(
                f"{title}, simulated: slowest over mean cost, {ranks:,} ranks x {rows} samples",
                f"{np.mean(ratios):.3f}x on average, {max(ratios):.3f}x at worst in {steps} steps",
                "1.05x or less in every step",
                max(ratios) <= 1.05,
            )


def _long_run(quick: bool, rank: int, pipe: Connection) -> Finding:
    """Logs to a directory, and reads its samples one by one, as a real run would."""
    steps, model = 200 if quick else 10_000, models.DigitsMLP()
    data = Subset(TensorDataset(torch.rand(1797, 64), torch.randint(10, (1797,))), range(1797))
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters(), fused=True))

    def loss(batch: Any) -> ss.Mean:
        return ss.Mean.from_mean(model(*batch)["loss"], len(batch[1]))

    plan, resident = ss.Plan(len(data), batch_size=16, steps=steps), []
    state = {"net": learner}
    with ss.Run(plan, data, state=state, micro_batch=8, directory="run", progress=False) as run:
        for step in run:
            step.log(train=step.update(learner, loss))
            if step.every(steps // 10):
                resident.append(psutil.Process().memory_info().rss)
    growth = (max(resident) - resident[0]) / 2**20
    return Finding(
        f"Growth of resident memory from step {steps // 10:,} to step {steps:,}",
        f"{growth:.2f} MiB",
        "flat (under 1 MiB)",
        growth < 1,
    )
