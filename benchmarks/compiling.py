"""How often a model with static shapes is compiled over a run on ragged data."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import samestep as ss
from benchmarks import models
from benchmarks.cases import RAGGED, Settings, corpus
from benchmarks.processes import Job
from benchmarks.scale import Finding

# Far above dynamo's own 8, after which it gives up, so that the count goes on.
_MOST_GRAPHS = 32


def measure(settings: Settings) -> list[Finding]:
    name = "ewt" if settings.data else "demo"
    findings = []
    for is_packed in (True, False):
        with closing(Job("compiling", 1, partial(_count, name, settings, is_packed))) as job:
            findings += job.receive()
    return findings


def _count(name: str, settings: Settings, is_packed: bool, _: int, __: Connection) -> Finding:
    title, batch_size, micro_batch = RAGGED[name]
    steps, compiled_in, number = 3 if settings.quick else 200, [], 0

    def backend(graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        compiled_in.append(number)
        return graph.forward

    data = [{"input_ids": torch.tensor(t) % models.VOCABULARY} for t in corpus(name, settings.data)]
    lengths = [len(sample["input_ids"]) for sample in data]
    # Shapes are all that matter, so one small layer is compiled.
    model: Any = models.small_gpt2(quick=True)
    model.transformer.h[0].mlp.compile(backend=backend, dynamic=False)
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters()))
    with ss.Run(
        ss.Plan(len(data), batch_size=batch_size, lengths=lengths, steps=steps),
        data,
        state={"net": learner},
        micro_tokens=max(24 * micro_batch, *lengths),
        collate=ss.pack if is_packed else models.pad,
        packed=is_packed,
        progress=False,
    ) as run:
        for step in run:
            number = step.number
            step.update(learner, lambda b: ss.Mean.from_mean(model(**b).loss, models.targets(b)))
            if len(compiled_in) >= _MOST_GRAPHS:
                break
    return Finding(
        f"Compilations on {title}, {'packed' if is_packed else 'padded'}, with `dynamic=False`",
        f"{len(compiled_in)} in {number} steps, the last in step {compiled_in[-1]}",
        "8 or fewer" * is_packed,
        len(compiled_in) <= 8 if is_packed else None,
    )
