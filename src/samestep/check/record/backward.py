"""Backward passes. Each is one micro-batch: its samples, its terms, and the gradient it added."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ..events import Backward, Sketch, Term
from . import probes
from .forwards import Forward, Forwards
from .journal import Journal, framework
from .loaders import Loaders
from .noise import Noise
from .patching import Call, argument, wrap
from .sketch import tensors_in
from .state import State
from .statistics import Statistics
from .terms import Reduction, find_reductions, tag_reductions
from .updates import Optimizers, RecordedGroup

_NUDGE = 0.7310585786
_PROBED = 3
_MOST_TERMS = 6


@dataclass
class _Answers:
    """What the probes found before the real backward pass freed the graph."""

    nudged: dict[str, Sketch] = field(default_factory=dict)
    shares: dict[int, dict[str, Sketch]] = field(default_factory=dict)
    mixes: bool | None = None
    couples: bool | None = None
    attends: bool = False


class Backwards:
    def __init__(
        self,
        journal: Journal,
        loaders: Loaders,
        forwards: Forwards,
        optimizers: Optimizers,
        noise: Noise,
        statistics: Statistics,
        state: State,
    ) -> None:
        self._journal, self._loaders, self._forwards = journal, loaders, forwards
        self._optimizers, self._noise = optimizers, noise
        self._statistics, self._state = statistics, state
        self._serial = 0
        self._collectives = 0
        forwards.on_first_forward.append(self._count_collectives)
        tag_reductions(journal)
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.autograd, "grad", self._grad)

    def _count_collectives(self) -> None:
        self._collectives = self._journal.collectives

    def _backward(self, original: Call, *args: Any, **kwargs: Any) -> None:
        if self._forwards.in_backward or not self._optimizers.groups:
            original(*args, **kwargs)
        else:
            self._optimizers.by_hand = False
            self._observe(argument(args, kwargs, 0, "tensors"), lambda: original(*args, **kwargs))

    def _grad(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """A loop that never calls backward takes its gradients here, and fills `.grad` itself."""
        get = functools.partial(argument, args, kwargs)
        only_looks = get(3, "retain_graph") or get(4, "create_graph") or self._forwards.in_backward
        if only_looks or self._optimizers.by_hand is False or framework() == "samestep":
            return original(*args, **kwargs)
        self._optimizers.by_hand = True
        results: list[Any] = []
        self._observe(get(0, "outputs"), lambda: results.append(original(*args, **kwargs)))
        return results[0]

    def _observe(self, tensors: Any, run: Call) -> None:
        self._optimizers.before_backward()
        self._state.before_backward()
        roots = list(tensors_in(tensors))
        loss = roots[0] if len(roots) == 1 and roots[0].numel() == 1 else None
        reductions, scalings = find_reductions(loss) if loss is not None else ([], [])
        nodes = probes.walk(root.grad_fn for root in roots)
        self._statistics.note(nodes, (reduction.edge.node for reduction in reductions))
        communicates = self._journal.collectives != self._collectives
        noisy = self._noise.was_noisy()
        answers = self._probe(loss, reductions) if loss is not None else _Answers()
        with self._listening(reductions) as gradients:
            run()
        if self._forwards.activations is not None:
            self._forwards.activations = [] if self._serial + 1 < _PROBED else None
        if not gradients:
            return
        self._serial += 1
        self._optimizers.after_backward(self._serial, gradients)
        self._journal.fact("framework", framework())
        passes = self._forwards.take()
        batches = self._loaders.consume([b for forward in passes for b in forward.batches])
        entries = _entries(passes)
        called_at = entries[0].where if entries else None
        event = Backward(
            serial=self._serial,
            where=self._journal.line(),
            deliveries=[batch.serial for batch in batches],
            rows=[row for forward in entries for row in forward.rows],
            shape=entries[0].shape if entries else (),
            outputs=passes[-1].outputs if passes else [],
            weightless=passes[-1].weightless if passes else 0,
            loss=None if loss is None else float(loss.detach()),
            scale=self._optimizers.scale,
            terms=_terms(reductions, answers.shares, self._journal.line()),
            gradients=gradients,
            noisy=noisy,
            rounding=probes.rounding(answers.nudged, gradients, _NUDGE),
            epsilon=self._forwards.epsilon,
            mixes=answers.mixes,
            couples=answers.couples,
            communicates=communicates,
            abandoned=self._forwards.abandoned,
            called_at=called_at,
            scaled_at=scalings,
            attends_at=(self._forwards.attention_at or called_at) if answers.attends else None,
        )
        self._journal.emit(event)
        self._noise.next_micro_batch()
        self._state.after_backward()

    @contextlib.contextmanager
    def _listening(self, reductions: list[Reduction]) -> Iterator[dict[str, Sketch]]:
        """Hooks that only read, and that exist only while the script's backward pass runs."""
        gradients: dict[str, Sketch] = {}

        def on_parameter(group: RecordedGroup, index: int, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                sketch = gradients.setdefault(group.key, group.sketcher.zeros())
                group.sketcher.add(sketch, index, gradient)

        def on_reduction(reduction: Reduction, incoming: tuple[Any, ...]) -> None:
            if (gradient := incoming[reduction.edge.output_nr]) is not None:
                reduction.coefficient = float(gradient.detach().sum())

        handles: list[Any] = [
            r.edge.node.register_prehook(functools.partial(on_reduction, r)) for r in reductions
        ]
        for group in self._optimizers.groups:
            if group.sharded:
                gradients[group.key] = group.sketcher.zeros()
                continue
            for index, parameter in enumerate(group.parameters):
                if parameter.requires_grad:
                    hook = functools.partial(on_parameter, group, index)
                    handles.append(parameter.register_hook(hook))
        self._forwards.in_backward = True
        try:
            yield gradients
        finally:
            self._forwards.in_backward = False
            for handle in handles:
                handle.remove()

    def _probe(self, loss: torch.Tensor, reductions: list[Reduction]) -> _Answers:
        answers, groups = _Answers(), self._optimizers.groups
        activations = self._forwards.activations
        several = 1 < len(reductions) <= _MOST_TERMS
        if not self._journal.settings.controls or (activations is None and not several):
            return answers
        if loss.grad_fn is None or not self._optimizers.can_probe or not probes.is_repeatable(loss):
            return answers
        reached = [forward.reached for forward in self._forwards.recent]
        self._forwards.in_backward = True
        try:
            # Not every operation has a second derivative, or allows a second pass.
            with contextlib.suppress(RuntimeError, NotImplementedError):
                for index, reduction in enumerate(reductions if several else []):
                    # At the scale of the real pass, or float16 would underflow.
                    seed = self._optimizers.scale / 16
                    share = probes.gradient_of([reduction.edge], [seed], groups)
                    answers.shares[index] = {key: value / seed for key, value in share.items()}
                if activations is not None:
                    edge = get_gradient_edge(loss)
                    answers.nudged = probes.gradient_of([edge], [_NUDGE], groups)
                    answers.attends = probes.crosses_samples(
                        loss, activations, self._noise.samples()
                    )
                    answers.mixes, answers.couples = probes.dependence(
                        loss, activations, self._noise.rows()
                    )
        finally:
            self._forwards.in_backward = False
            for forward, was in zip(self._forwards.recent, reached, strict=True):
                forward.reached = was
        return answers


def _entries(passes: list[Forward]) -> list[Forward]:
    """The calls through which samples entered: those of the first module that took data."""
    entries = [forward for forward in passes if forward.entry]
    return [forward for forward in entries if forward.module == entries[0].module]


def _terms(
    reductions: list[Reduction], shares: dict[int, dict[str, Sketch]], line: str | None
) -> list[Term]:
    per_line: dict[tuple[str | None, str], int] = defaultdict(int)
    terms = []
    for index, found in enumerate(reductions):
        per_line[found.where, found.kind] += 1
        share = shares.get(index, {}) if len(shares) == len(reductions) else {}
        terms.append(
            Term(
                key=f"{found.where} {found.kind} {per_line[found.where, found.kind]}",
                kind=found.kind,
                where=found.where or line,
                value=math.nan if found.value is None else float(found.value),
                count=None if found.count is None else float(found.count),
                coefficient=found.coefficient,
                gradients={key: value * found.coefficient for key, value in share.items()},
            )
        )
    return terms
