"""The two training loops. Both get the same samples in each step, and the same first weights."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from samestep.data.plan import Plan
from samestep.demo.model import IGNORED, LanguageModel, collate, encode
from samestep.demo.text import paragraphs
from samestep.distributed.joining import device
from samestep.losses.terms import Mean
from samestep.training.learner import Learner
from samestep.training.run import Run


class DemoLayout(NamedTuple):
    processes: int
    micro_batch: int
    accumulation: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Outcome(NamedTuple):
    losses: list[float]
    weights: Tensor
    tokens_per_second: float


def train_both(layout: DemoLayout, steps: int, dropout: float) -> dict[str, Outcome]:
    """Runs on each of the layout's processes. The loops take turns, so load slows both alike."""
    if layout.processes > 1:
        device()
    data = [encode(text) for text in paragraphs()]
    lengths = [len(sample) - 1 for sample in data]
    batch_size = layout.processes * layout.micro_batch * layout.accumulation
    plan = Plan(len(data), batch_size=batch_size, steps=steps, lengths=lengths, tail="drop")
    models, loops = {}, {}
    for name, make_loop in (("usual loop", _usual_loop), ("samestep", _samestep_loop)):
        torch.manual_seed(0)
        models[name] = LanguageModel(dropout)
        optimizer = torch.optim.AdamW(models[name].parameters(), lr=5e-3)
        loops[name] = make_loop(models[name], optimizer, data, plan, layout)
    # The first step pays for setting up, in both loops, and is not timed.
    losses = {name: [next(loop)] for name, loop in loops.items()}
    seconds = dict.fromkeys(loops, 0.0)
    for _ in range(steps - 1):
        for name, loop in loops.items():
            start = time.perf_counter()
            losses[name].append(next(loop))
            seconds[name] += time.perf_counter() - start
    for loop in loops.values():
        next(loop, None)
    tokens = sum(lengths[i] for number in range(2, steps + 1) for i in plan.samples(number))
    return {
        name: Outcome(
            losses[name],
            nn.utils.parameters_to_vector(model.parameters()).detach(),
            tokens / seconds[name],
        )
        for name, model in models.items()
    }


def _usual_loop(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: list[Tensor],
    plan: Plan,
    layout: DemoLayout,
) -> Iterator[float]:
    """Each micro-batch's mean loss over the accumulation count, with DDP averaging the ranks."""
    ddp = DistributedDataParallel(model) if layout.processes > 1 else None
    rank = dist.get_rank() if ddp else 0
    for number in range(1, plan.steps + 1):
        own = plan.samples(number)[rank :: layout.processes]
        torch.manual_seed(number * layout.processes + rank)  # The other loop seeds all ranks alike.
        optimizer.zero_grad()
        logged = torch.zeros(())
        for start in range(0, len(own), layout.micro_batch):
            stop = start + layout.micro_batch
            inputs, targets = collate([data[index] for index in own[start:stop]])
            with ddp.no_sync() if ddp and stop < len(own) else nullcontext():
                loss = (
                    cross_entropy((ddp or model)(inputs), targets.flatten()) / layout.accumulation
                )
                loss.backward()
            logged += loss.detach() / layout.processes
        optimizer.step()
        if ddp:
            dist.all_reduce(logged)
        yield logged.item()


def _samestep_loop(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    data: list[Tensor],
    plan: Plan,
    layout: DemoLayout,
) -> Iterator[float]:
    learner = Learner(model, optimizer)

    def loss(batch: tuple[Tensor, Tensor]) -> Mean:
        inputs, targets = batch[0], batch[1].flatten()
        return Mean(
            cross_entropy(model(inputs), targets, reduction="none"), where=targets != IGNORED
        )

    state, limit = {"net": learner}, layout.micro_batch
    with Run(plan, data, state=state, micro_batch=limit, collate=collate, progress=False) as run:
        for step in run:
            yield step.update(learner, loss)["loss"]
