"""Turns outcomes into figures, and figures into Markdown."""

import os
import platform
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib.metadata import version
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from benchmarks.cases import LIMIT, Case, Comparison
from benchmarks.processes import JobError
from benchmarks.race import Outcome
from samestep.training.bitwise import processor_name

METHOD = """\
Contenders take turns, a round each, after their warm-up. Each has its own processes of one
thread, and the same model, samples, global batch and fused AdamW. A speed is the real tokens (or
samples) of all rounds over their {clock} time, with loading, collate and the update. In brackets
is the range of the ratios of single rounds, or with ten rounds or more their middle half. Peak
memory is the most that one process's tensors held at once, from building the model to the last
step, as torch's allocator reports it, with its part of the memory that samestep's ranks share.

The ragged steps are drawn at even quantiles of length, and are the same for all, with two
exceptions. The no-padding limit is the hand-written loop on each step's tokens, recut into equal
rows. `group_by_length` gives up random steps, and needs a whole dataset to sort; Trainer is fed
an even selection of the micro-batches that its sampler forms there. On ragged data samestep's
`micro_tokens` is the largest micro-batch of `batch_rebalance`, and the adapters get `lengths`.
Packed, it is the largest micro-batch of the no-padding limit, or of the flat row beside it."""

_COMPARED = ["Contender", "Against", "Speed", "Peak memory", "Target", "Met"]


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def hardware(device: str) -> str:
    parts = [
        processor_name(torch.device("cpu")),
        f"{os.cpu_count()} cores",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    names = ("samestep", "torch", "lightning", "accelerate", "transformers")
    software = [f"Python {platform.python_version()}", *(f"{n} {version(n)}" for n in names)]
    return f"{', '.join(parts if device == 'cpu' else [device, *parts])}; {', '.join(software)}"


def figures(case: Case, outcomes: dict[str, Outcome], clock: str) -> dict[str, Any]:
    """A case's results, ready for JSON. `clock` names a field of `Round`."""
    work = case.contenders[0].work
    all_rounds = work.heats * work.rounds
    contenders: dict[str, Any] = {}
    for name, outcome in outcomes.items():
        rounds = {
            key: [getattr(r, key) for r in outcome.rounds] for key in outcome.rounds[0]._fields
        }
        seconds = sum(rounds[clock])
        contenders[name] = {
            "speed": sum(rounds["real"]) / seconds,
            "step_seconds": seconds / (all_rounds * work.round_steps),
            "peak_bytes": outcome.peak_bytes,
            "weights_moved": outcome.weights_moved,
            "rounds": rounds,
        }
    unpaired = {contender.name for contender in case.contenders if contender.has_own_steps}
    _require_equal_work(
        {
            name: row["rounds"]["real"]
            for name, row in contenders.items()
            if name not in {LIMIT, *unpaired}
        }
    )
    return {
        "title": case.title,
        "unit": "tokens" if work.is_text else "samples",
        "batch_size": work.batch_size,
        "micro_batch": work.micro_batch,
        "timed_steps": all_rounds * work.round_steps,
        "rounds": all_rounds,
        "contenders": contenders,
        "comparisons": [
            _compare(pair, contenders, clock, pair.against not in unpaired)
            for pair in (_among(pair, contenders) for pair in case.comparisons)
            if pair.contender in contenders and pair.against in contenders
        ],
    }


def _among(pair: Comparison, contenders: dict[str, Any]) -> Comparison:
    def fastest(pattern: str) -> str:
        names = [name for name in contenders if fnmatchcase(name, pattern)]
        return max(names, key=lambda name: contenders[name]["speed"], default=pattern)

    return pair._replace(contender=fastest(pair.contender), against=fastest(pair.against))


def _require_equal_work(real: dict[str, list[int]]) -> None:
    if len(set(map(tuple, real.values()))) > 1:
        raise JobError(f"The contenders did not train on the same tokens in each round: {real}")


def _compare(
    pair: Comparison, contenders: dict[str, Any], clock: str, is_paired: bool
) -> dict[str, Any]:
    first, second = contenders[pair.contender], contenders[pair.against]
    speeds = [np.divide(row["rounds"]["real"], row["rounds"][clock]) for row in (first, second)]
    speed = first["speed"] / second["speed"]
    memory = first["peak_bytes"] and first["peak_bytes"] / second["peak_bytes"]
    met = [speed >= pair.least_speed] if pair.least_speed else []
    met += [memory <= pair.most_memory] if pair.most_memory else []
    return pair._asdict() | {
        "speed": speed,
        "spread": _spread(speeds[0] / speeds[1]) if is_paired else None,
        "memory": memory,
        "met": all(met) if met else None,
    }


def _spread(ratios: NDArray[np.float64]) -> list[float] | None:
    if len(ratios) == 1:
        return None
    return list(map(float, np.quantile(ratios, [0, 1] if len(ratios) < 10 else [0.25, 0.75])))


def markdown(result: dict[str, Any]) -> str:
    processes = result["processes"]
    micro_batch = min(result["micro_batch"], result["batch_size"] // processes)
    speeds = [
        [
            name,
            f"{row['speed']:,.0f}",
            f"{row['step_seconds'] * 1000:,.{2 if row['step_seconds'] < 0.1 else 0}f}",
            f"{1 - sum(row['rounds']['real']) / sum(row['rounds']['padded']):.0%}",
            f"{row['peak_bytes'] / 2**20:,.1f}" if row["peak_bytes"] else "",
        ]
        for name, row in result["contenders"].items()
    ]
    return "\n\n".join(
        [
            f"### {result['title']}, {processes} process{'es' * (processes > 1)}",
            f"Batch {result['batch_size']:,}, micro-batch {micro_batch}, "
            f"{result['timed_steps']:,} timed steps in {result['rounds']} rounds.",
            table(
                ["Contender", f"Real {result['unit']}/s", "ms a step", "Padding", "Peak MiB"],
                speeds,
            ),
            table(
                _COMPARED,
                map(_comparison_row, result["comparisons"]),
            ),
        ]
    )


def targets(results: list[dict[str, Any]]) -> str:
    """Every comparison that has a target, in one table."""
    rows = [
        [result["case"], result["processes"], *_comparison_row(row)]
        for result in results
        for row in result["comparisons"]
        if row["met"] is not None
    ]
    return f"### Targets\n\n{table(['Case', 'Processes', *_COMPARED], rows)}"


def _comparison_row(row: dict[str, Any]) -> list[str]:
    spread = " ({:.2f}-{:.2f})".format(*row["spread"]) if row["spread"] else ""
    targets = [f"{row['least_speed']:.3g}x or more"] if row["least_speed"] else []
    targets += [f"memory {row['most_memory']:.3g}x or less"] if row["most_memory"] else []
    return [
        row["contender"],
        row["against"],
        f"{row['speed']:.2f}x{spread}",
        f"{row['memory']:.2f}x" if row["memory"] else "",
        ", ".join(targets),
        verdict(row["met"]),
    ]


def verdict(met: bool | None) -> str:
    return "" if met is None else "yes" if met else "**no**"
