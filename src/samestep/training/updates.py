"""Connects a run's data and state to the engine: its updates, audits and evaluations."""

from functools import partial
from typing import Any

import numpy as np

from samestep import arguments
from samestep.data.feed import Feed
from samestep.data.packing import fill
from samestep.data.plan import StepSamples
from samestep.data.planned import StepShare
from samestep.data.source import Collate, Source, dataset_size
from samestep.distributed.communicator import Communicator
from samestep.engine.audit.audit import audit
from samestep.engine.engine import require_loss, trained_and_frozen
from samestep.engine.evaluation import Evaluation
from samestep.engine.layout import make_layout
from samestep.engine.means import Counts
from samestep.engine.passes import Job
from samestep.errors import InputError, warn
from samestep.losses.terms import Joint, Loss
from samestep.losses.totals import Result
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key
from samestep.training.apply import autocast, update
from samestep.training.learner import Learner
from samestep.training.state import State


class Updates:
    def __init__(
        self, feed: Feed, comm: Communicator, state: State, *, audits: bool, accept: Any
    ) -> None:
        self._feed = feed
        self._comm = comm
        self._state = state
        self._should_audit = audits
        self._warnings: set[str] = set()
        self.audits: dict[str, str] = {}

    def seed_body(self, number: int, updates: int) -> None:
        """Key what the user's loop draws, alike on all ranks whatever each one computed."""
        seed_all(key(self._feed.plan.seed, Purpose.BODY, number, updates))

    def update(
        self, number: int, nth: int, learner: Learner, loss: Loss, counts: Counts | None
    ) -> Result:
        feed = self._feed
        with self._comm.together():
            name = self._state.name_of(learner)
            record = self._state.learners[name]
            require_loss(loss)
            if feed.layout.bitwise and hasattr(loss, "_torchdynamo_orig_callable"):
                raise InputError(
                    "`bitwise=True` cannot keep its promise with a compiled loss. "
                    "Remove `torch.compile`, or use `bitwise=False`."
                )
            job = Job(
                self._comm,
                self._state.modules(),
                *trained_and_frozen(record.parameters()),
                StepShare(feed, number, nth, name),
                partial(autocast, record.precision, feed.device),
                bitwise=feed.layout.bitwise,
            )
            if self._should_audit and name not in self.audits:
                self._audit(name, job, number, loss)
            result = update(record, job, loss, counts, partial(feed.plan.samples, number))
        self.seed_body(number, nth)
        return result

    def _audit(self, name: str, job: Job, number: int, loss: Loss) -> None:
        self.audits[name], warning = audit(job, self._feed, number, loss)
        model = self._state.learners[name].model
        is_pretrained = any(hasattr(module, "save_pretrained") for module in model.modules())
        if is_pretrained and not any(m.training for m in model.modules()) and not job.comm.rank:
            warn(
                f'The model of "{name}" is in eval mode, as `from_pretrained` leaves it, so it '
                "trains with no dropout. Call `model.train()` first, unless that is meant."
            )
        if warning and warning not in self._warnings and job.comm.rank == 0:
            self._warnings.add(warning)
            warn(f'Audit of "{name}": {warning} `audit=False` turns this check off.')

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
        feed, modules, size = self._feed, self._state.modules(), dataset_size(dataset)
        if lengths is not None:
            lengths = arguments.sample_lengths(lengths, size)
        elif dataset is feed.source.dataset:
            lengths = feed.plan.lengths
        if micro_batch is None and micro_tokens is None:
            micro_batch, micro_tokens = self._default_limits(lengths)
        bitwise = feed.layout.bitwise
        layout = make_layout(
            self._comm, modules, micro_batch, micro_tokens, lengths, bitwise=bitwise
        )
        precisions = {learner.precision for learner in self._state.learners.values()}
        evaluation = Evaluation(
            self._comm,
            modules,
            Source(dataset, collate or feed.source.collate),
            lengths,
            layout,
            seed=feed.plan.seed,
            workers=feed.workers,
            autocast=partial(
                autocast, precisions.pop() if len(precisions) == 1 else None, feed.device
            ),
            label=label,
        )
        return evaluation.run(
            fn, self._group_edges(size, lengths) if isinstance(fn, Joint) else None
        )

    def _default_limits(self, lengths: Any) -> tuple[int | None, int | None]:
        """The run's limits, in a form that suits the evaluation's data."""
        plan, layout = self._feed.plan, self._feed.layout
        if layout.micro_tokens is not None:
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
