"""Connects a run's data and state to the engine: its updates and evaluations."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS

from samestep import arguments
from samestep.data.budget import fill
from samestep.data.feed import Feed
from samestep.data.plan import StepSamples
from samestep.data.planned import PlannedStep
from samestep.data.source import Collate, Source, dataset_size
from samestep.data.streams.evaluated import EvaluatedStream
from samestep.data.streams.feed import StreamFeed
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import held_by
from samestep.engine.evaluation import Evaluation, others_reached
from samestep.engine.external_parameters import warn_of_untrained
from samestep.engine.findings import accepted_outcomes
from samestep.engine.layout import Limits, make_layout
from samestep.engine.passes import Counts
from samestep.engine.step_engine import Settings, StepEngine
from samestep.engine.step_gradient import StepGradient
from samestep.engine.stream_evaluation import evaluated
from samestep.engine.unfrozen import Unfrozen
from samestep.errors import InputError, warn
from samestep.losses.terms import Joint, Loss
from samestep.losses.totals import Result
from samestep.rng import seeds
from samestep.rng.generators import seed_all
from samestep.training.learner import Learner, LearnerRecord
from samestep.training.mistakes import Mistakes
from samestep.training.state import State

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def _autocast(precision: str | None, device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, _DTYPES[precision]) if precision else nullcontext()


class Updates:
    def __init__(
        self, feed: Feed, comm: Communicator, state: State, *, audits: bool, accept: Any
    ) -> None:
        self._feed = feed
        self._comm = comm
        self._state = state
        self._should_audit = audits
        self._accept = accepted_outcomes(accept)
        self._engines: dict[str, StepEngine] = {}
        self._named: set[Tensor] = set()
        self.audits: dict[str, str] = {}
        self._unfrozen = {name: Unfrozen(state.parameters()) for name in state.learners}
        self._optimizers = state.optimizers()
        self._mistakes: Mistakes | None = None

    def seed_body(self, number: int, updates: int) -> None:
        """Key what the user's loop draws, alike on all ranks whatever each one computed."""
        seed_all(seeds.body(self._feed.plan.seed, number, updates))

    def begin_loop(self, *, is_saved: bool) -> None:
        """Watch for mistakes, now that the resume and the code before the loop have run."""
        if self._mistakes is None:
            self._mistakes = Mistakes(self._state, self._accept, is_saved=is_saved)
            for each in self._unfrozen.values():
                each.note_frozen()

    def begin_step(self, number: int) -> None:
        if self._mistakes and self._mistakes.weights:
            self._mistakes.weights.begin_step(number)

    def before_save(self, number: int) -> None:
        """Refuse a checkpoint that would leave out something that the next step needs."""
        if self._mistakes and number != self._feed.plan.steps:
            self._mistakes.before_save(number)

    def update(
        self, number: int, nth: int, learner: Learner, loss: Loss, counts: Counts | None
    ) -> Result:
        state = self._state
        with self._comm.together():
            name = state.name_of(learner)
            record, modules = state.learners[name], state.modules()
            engine = self._engines.get(name) or self._new_engine(name)
            if self._feed.layout.bitwise and hasattr(loss, "_torchdynamo_orig_callable"):
                raise InputError(
                    "`bitwise=True` cannot keep its promise with a compiled loss. "
                    "Remove `torch.compile`, or use `bitwise=False`."
                )
            assert self._mistakes is not None
            self._mistakes.before_update(number, name, record)
            if self._mistakes.weights:
                self._mistakes.weights.note_update(number, name, loss)
            held = chain.from_iterable(map(held_by, self._optimizers))
            trained = record.parameters()
            self._unfrozen[name].begin(modules.parameters(), held, trained)
            rates = _rates(record)
            compute = partial(
                engine.gradient,
                PlannedStep(self._feed, number, nth, f'step {number} of "{name}"'),
                loss,
                modules,
                trained,
                counts=counts,
                loss_scale=record.loss_scale if record.precision == "fp16" else None,
                clip_norm=lambda _: record.clip_norm,
                owners=state.owners,
                unfrozen=self._unfrozen[name],
            )
            try:
                gradient = compute()
            finally:
                if outcome := engine.findings.outcome:
                    self.audits[name] = outcome
            if gradient.applies:
                _apply(record, gradient, partial(compute, is_trial=True))
            self._mistakes.after_update(number, name, record, applied=gradient.applies)
            self._name_untrained(engine.external.found())
        if modules.has_shards:
            self.seed_body(number, nth)  # An optimizer draws as much noise as its shards hold.
        return gradient.totals.result(grad_norm=gradient.norm, **rates)

    def _name_untrained(self, leaves: list[Tensor]) -> None:
        # A plain tensor may be an input, as in a gradient penalty.
        new = {p for p in leaves if isinstance(p, nn.Parameter)} - self._named
        if new and self._comm.is_main:
            self._named |= new
            others = new - set(self._state.parameters())
            warn_of_untrained(others, "give them to the learner's optimizer")

    def _new_engine(self, name: str) -> StepEngine:
        record = self._state.learners[name]
        modules = list(record.model.modules())
        is_pretrained = any(hasattr(module, "save_pretrained") for module in modules)
        is_off = is_pretrained and not any(module.training for module in modules)
        if is_off and self._should_audit and self._comm.is_main:
            warn(
                f'The model of "{name}" is in eval mode, as `from_pretrained` leaves it, so it '
                "trains with no dropout. Call `model.train()` first, unless that is meant."
            )
        settings = Settings(
            name=name,
            autocast=partial(_autocast, record.precision, self._feed.device),
            on_nonfinite=record.on_nonfinite,
            bitwise=self._feed.layout.bitwise,
            audits=self._should_audit,
            audits_uncut=True,
            accept=self._accept,
        )
        self._engines[name] = StepEngine(self._comm, settings, record.expected)
        return self._engines[name]

    def evaluate(
        self,
        dataset: Any,
        fn: Loss,
        micro_batch: int | None,
        micro_tokens: int | None,
        lengths: Any,
        collate: Collate | None,
        label: str,
    ) -> Result:
        feed = self._feed
        if isinstance(feed, StreamFeed) and is_stream(dataset) and feed.reader.moves(dataset):
            raise InputError(
                "The run trains on this stream, and reading it would move the run's position. "
                "Make another such object for `evaluate`."
            )
        with evaluated(dataset, lengths, fn, self._state.modules(), self._comm) as found:
            return self._evaluate(*found, fn, micro_batch, micro_tokens, collate, label)

    def _evaluate(
        self,
        dataset: Any,
        lengths: Any,
        stream: EvaluatedStream | None,
        fn: Loss,
        micro_batch: int | None,
        micro_tokens: int | None,
        collate: Collate | None,
        label: str,
    ) -> Result:
        feed, modules, size = self._feed, self._state.modules(), dataset_size(dataset)
        if lengths is not None:
            lengths = arguments.sample_lengths(lengths, size)
        elif dataset is feed.source.dataset:
            lengths = feed.plan.lengths
        if micro_batch is None and micro_tokens is None:
            micro_batch, micro_tokens = self._default_limits(lengths)
        is_packed = bool(feed.layout.packing)
        limits = Limits(micro_batch, micro_tokens, is_packed, feed.layout.bitwise)
        layout = make_layout(self._comm, modules, limits, lengths)
        others = others_reached(fn, modules)
        if self._mistakes and self._mistakes.weights:
            self._mistakes.weights.note_evaluated(others, warns=self._comm.is_main)
        precisions = {learner.precision for learner in self._state.learners.values()}
        evaluation = Evaluation(
            self._comm,
            modules,
            Source(dataset, collate or feed.source.collate),
            lengths,
            layout,
            seed=feed.plan.seed,
            keys_by_sample=feed.keys_by_sample,
            workers=feed.workers,
            autocast=partial(
                _autocast, precisions.pop() if len(precisions) == 1 else None, feed.device
            ),
            label=label,
            norm_group=feed.plan.norm_group,
            accept=self._accept,
            is_packed=is_packed,
            stream=stream,
            others=others,
            checks_rotary=True,
        )
        return evaluation.run(
            fn, self._group_edges(size, lengths) if isinstance(fn, Joint) else None
        )

    def _default_limits(self, lengths: Any) -> tuple[int | None, int | None]:
        """The run's limits, in a form that suits the evaluation's data."""
        plan, layout = self._feed.plan, self._feed.layout
        if layout.micro_tokens is not None:
            if lengths is not None and layout.packing:
                return layout.micro_batch, layout.micro_tokens
            if lengths is not None:
                return layout.micro_batch, max(layout.micro_tokens, int(lengths.max()))
            assert plan.lengths is not None
            return layout.most_rows(int(plan.lengths.max())), None
        return layout.micro_batch or -(-len(StepSamples(plan, 1).indices) // layout.processes), None

    def _group_edges(self, size: int, lengths: Any) -> list[int]:
        """Consecutive groups of the plan's size, since a coupled loss depends on it."""
        plan = self._feed.plan
        if plan.batch_tokens is None:
            return [*np.arange(0, size, plan.batch_size).tolist(), size]
        if lengths is None:
            raise InputError(
                "A `Joint` is evaluated in groups of the plan's `batch_tokens`, which needs each "
                "sample's length. Pass `lengths` to `evaluate`."
            )
        arguments.require_fit(lengths, "batch_tokens", plan.batch_tokens)
        return fill(lengths, plan.batch_tokens)


def _rates(record: LearnerRecord) -> dict[str, float]:
    """The first group's, and with several groups each one's too."""
    groups = [group for optimizer in record.optimizers for group in optimizer.param_groups]
    # transformers' Adafactor has None, where it sets its own.
    rates = [math.nan if group["lr"] is None else float(group["lr"]) for group in groups]
    found = {"lr": rates[0]}
    if len(groups) > 1:
        names = [str(group.get("name", n)) for n, group in enumerate(groups)]
        is_shared = len(set(names)) < len(names)
        for n, (name, rate) in enumerate(zip(names, rates, strict=True)):
            found[f"lr/{name}-{n}" if is_shared and names.count(name) > 1 else f"lr/{name}"] = rate
    return found


def _apply(record: LearnerRecord, first: StepGradient, again: Callable[[], StepGradient]) -> None:
    unused = [first]

    def closure() -> Tensor:
        return torch.tensor((unused.pop() if unused else again()).loss, dtype=torch.float64)

    for optimizer in record.optimizers:
        if isinstance(optimizer, LBFGS):
            optimizer.step(closure)
        else:
            optimizer.step()
    for scheduler in record.schedulers:
        scheduler.step()
    record.updates += 1
