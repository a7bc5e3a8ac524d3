"""Runs contenders in turns, a round each, so that a slow spell of the machine slows them all.

Every contender stays alive in its own processes, and waits inside its optimizer's step hook. A
round is the time from hook to hook, so it holds all that the framework does in whole steps.

A process can be a few percent faster or slower for life, by how its heap happens to lie. Where
that matters the race has several heats.
"""

import os
import time
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.memory import PeakMemory
from benchmarks.processes import Job, JobError
from benchmarks.workload import Contender, Entry, Workload


class Round(NamedTuple):
    seconds: float
    cpu_seconds: float
    real: int
    """Tokens, or samples, that were trained on."""
    padded: int


class Outcome(NamedTuple):
    rounds: list[Round]
    """Of the slowest rank's time, and all ranks' tokens."""
    peak_bytes: int | None
    """Of the largest rank."""
    weights_moved: float
    """The distance from the initial weights, which is equal for equal training."""


class _Finish(NamedTuple):
    peak_bytes: int | None
    weights_moved: float


class _Stopwatch:
    """Counts what reaches the model, and pauses the contender at the end of each round."""

    def __init__(
        self, work: Workload, device: torch.device, pipe: Connection, core: int | None
    ) -> None:
        self._work, self._device, self._pipe, self._core = work, device, pipe, core
        self._steps_left = work.warm_up_steps
        # Even recording allocations would show in the tiny MLP's steps.
        self._memory = PeakMemory(device) if work.is_text else None
        self._peak_bytes: int | None = None
        self._start()

    def peak_bytes(self) -> int | None:
        """Ends the recording."""
        if self._memory:
            self._peak_bytes, self._memory = self._memory.stop(), None
        return self._peak_bytes

    def _start(self) -> None:
        self._masks: list[Tensor] = []
        self._rows = 0
        self._started = time.perf_counter(), time.process_time()

    def count(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled() or _is_audit():
            return  # An extra pass costs time, but trains on nothing more.
        if self._work.is_text:
            # Packed rows have no mask, and no text has token 0.
            self._masks.append(kwargs.get("attention_mask", kwargs["input_ids"] != 0))
        else:
            self._rows += (args[0] if args else kwargs["images"]).shape[0]

    def count_if_trained(self, _: nn.Module, __: Any, kwargs: dict[str, Any], output: Any) -> None:
        if output.log_probs.requires_grad and not _is_audit():
            output.log_probs.register_hook(lambda _: self._masks.append(kwargs["input_ids"] != 0))

    def end_step(self, *_: Any) -> None:
        self._steps_left -= 1
        if self._steps_left:
            return
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        seconds = time.perf_counter() - self._started[0], time.process_time() - self._started[1]
        real = self._rows + sum(int(mask.sum()) for mask in self._masks)
        padded = self._rows + sum(mask.numel() for mask in self._masks)
        if self._work.heats > 1:
            self.peak_bytes()  # Warm-up has reached the peak, and the records would shift the heap.
        if self._core is not None:
            os.sched_setaffinity(0, [self._core])
        self._pipe.send(Round(*seconds, real, padded))
        self._pipe.recv()
        self._steps_left = self._work.round_steps
        self._start()


def _is_audit() -> bool:
    """Its passes run under a dispatch mode."""
    return bool(torch._C._len_torch_dispatch_stack())


def _train(contender: Contender, processes: int, kind: str, rank: int, pipe: Connection) -> _Finish:
    work, device = contender.work, torch.device(f"cuda:{rank}" if kind == "cuda" else kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    # The cores of a virtual machine differ in speed, so single processes all get the same one.
    is_pinned = processes == 1 and kind == "cpu" and hasattr(os, "sched_setaffinity")
    stopwatch = _Stopwatch(work, device, pipe, max(os.sched_getaffinity(0)) if is_pinned else None)
    torch.manual_seed(0)
    model = work.make_model().to(device).train()
    initial = _sample_of_weights(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    if work.is_trl:
        model.register_forward_hook(stopwatch.count_if_trained, with_kwargs=True)
    else:
        model.register_forward_pre_hook(stopwatch.count, with_kwargs=True)
    optimizer.register_step_post_hook(stopwatch.end_step)
    contender.train(Entry(work, model, optimizer, device, rank, processes))
    return _Finish(stopwatch.peak_bytes(), float((_sample_of_weights(model) - initial).norm()))


def _sample_of_weights(model: nn.Module) -> Tensor:
    return torch.cat([p.detach().flatten()[:256].cpu() for p in model.parameters()]).double()


def race(contenders: list[Contender], processes: int, device: str) -> dict[str, Outcome]:
    heats = [_heat(contenders, processes, device) for _ in range(contenders[0].work.heats)]
    return {
        name: outcome._replace(rounds=[each for heat in heats for each in heat[name].rounds])
        for name, outcome in heats[0].items()
    }


def _heat(contenders: list[Contender], processes: int, device: str) -> dict[str, Outcome]:
    with ExitStack() as stack:
        jobs: dict[str, Job] = {}
        # Warm-up is not timed, so contenders may share the machine for it.
        at_once = 1 if device == "cuda" else max(1, min(4, (os.cpu_count() or 1) // processes))
        for start in range(0, len(contenders), at_once):
            for contender in (starting := contenders[start : start + at_once]):
                train = partial(_train, contender, processes, device)
                job = Job(contender.name, processes, train)
                jobs[contender.name] = stack.enter_context(closing(job))
            for contender in starting:
                _receive(contender.name, jobs[contender.name], Round)
        rounds: dict[str, list[Round]] = {name: [] for name in jobs}
        for number in range(contenders[0].work.rounds):
            # There and back, so that a steady drift favours nobody.
            for name in list(jobs)[:: -1 if number % 2 else 1]:
                jobs[name].resume()
                ranks = _receive(name, jobs[name], Round)
                seconds, cpu_seconds, real, padded = zip(*ranks, strict=True)
                rounds[name].append(Round(max(seconds), max(cpu_seconds), sum(real), sum(padded)))
        for job in jobs.values():
            job.resume()
        return {name: _finish(name, job, rounds[name]) for name, job in jobs.items()}


def _receive(name: str, job: Job, kind: type) -> list[Any]:
    messages = job.receive()
    if not all(isinstance(message, kind) for message in messages):
        raise JobError(f"{name} did not take the workload's number of steps.")
    return messages


def _finish(name: str, job: Job, rounds: list[Round]) -> Outcome:
    peaks, moved = zip(*_receive(name, job, _Finish), strict=True)
    if len(set(moved)) > 1 or not moved[0] > 0:
        raise JobError(f"{name} did not train one model: its ranks' weights moved by {moved}.")
    return Outcome(rounds, None if peaks[0] is None else max(peaks), moved[0])
