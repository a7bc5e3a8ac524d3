"""Computes the gradient of any micro-batch of the audit's samples."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from samestep.data.pack import Form, Packer
from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.engine.audit.noise import Noise
from samestep.engine.audit.operations import Operations
from samestep.engine.audit.rounding import Rounding
from samestep.engine.audit.samples import Rows, Samples
from samestep.engine.audit.sketches import Sketch, Vector, distance, mean_of, sketch_of
from samestep.engine.audit.state import State
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.job import Job
from samestep.engine.passes import weighted
from samestep.errors import InputError
from samestep.losses.matching import Key, Shape, shape_of
from samestep.losses.rows import checked_rows
from samestep.losses.terms import Joint, Part, Sum, Term, functions_of, parts_of
from samestep.losses.totals import named_terms, trained_term
from samestep.modules.collectives import NoCollectives
from samestep.modules.shard_order import same_shards
from samestep.rng import seeds
from samestep.rng.generators import host_state, seed_all


class Trial(NamedTuple):
    """How a pass is made."""

    quantile: float | None = 0.3
    seed: int = 0
    key: Key | None = None
    """The part of the loss to follow, or None for all. Every `Sum` is part -1."""
    jitter: int = 0
    form: Form = Form()
    """The rows that `pack` is to make."""


class Measured(NamedTuple):
    """What one micro-batch came to."""

    sketch: Sketch
    """Of the gradient of the total."""
    count: float | None  # type: ignore[assignment]
    shape: Shape
    parts: dict[Key, Part]
    """Those that have a gradient, without their totals."""
    draws: Any
    """Equal for passes that drew alike, and empty if there was only dropout."""
    is_free: bool
    """Whether some noise could not be held still."""


class Probe:
    def __init__(
        self,
        comm: Communicator,
        job: Job,
        step: PlannedStep,
        samples: Samples,
        state: State,
        external: ExternalParameters,
    ) -> None:
        self.samples = samples
        self.state = state
        self.rounding = Rounding()
        self.uses_autocast = False
        self.forward_bytes = 0
        """The most that a forward pass has allocated."""
        self.saw_noise = self.saw_zero_weight = False
        self.keys: set[Key] = set()
        """Every part of the loss that it has met."""
        self.packer = Packer(step.feed.source.packing, 0)
        """That of the latest pass."""
        self._comm = comm
        self._job = job
        self._step = step
        self._external = external
        self._row_shapes: set[tuple[torch.Size, ...]] = set()
        self._known: dict[tuple[Rows, Trial], Measured] = {}

    def gradient(self, cut: Sequence[Rows], trial: Trial) -> Vector:
        """That of a step made of these micro-batches."""
        found = [self.measure(rows, trial) for rows in cut]
        return mean_of([each.sketch for each in found], sum(each.count or 0 for each in found))

    def packer_for(self, rows: Rows, form: Form | None = None) -> Packer:
        return Packer(self.packer.packing, len(rows), form or Form())

    def repeats(self, rows: Rows, trial: Trial) -> bool:
        first = self.measure(rows, trial)
        self.state.restore()
        return self.agree(first, self.run(rows, trial))

    def agree(self, first: Measured, second: Measured) -> bool:
        vectors = (mean_of([each.sketch], each.count or 1) for each in (first, second))
        return distance(*vectors) <= self.rounding.tolerance

    def measure(self, rows: Rows, trial: Trial) -> Measured:
        """A pass from the state in which the step began."""
        known = self._known.get((rows, trial._replace(key=None)))
        if known and known.shape.keys == (trial.key,):
            return known
        if (rows, trial) not in self._known:
            self.state.restore()
            self._known[rows, trial] = self.run(rows, trial)
        return self._known[rows, trial]

    def run(
        self, rows: Rows, trial: Trial, collated: Any = None, modes: Sequence[Any] = ()
    ) -> Measured:
        """A pass from the present state. `modes` are entered around the loss."""
        job, noise = self._job, self._noise(trial)
        self.rounding.jitter = trial.jitter
        seed_all(seeds.audit(trial.seed))
        before = host_state()
        operations = Operations(noise, self.rounding, self.state.journal)
        try:
            with self.state.passing(), NoCollectives(self._comm.size), operations:
                with self._in_step_with_other_ranks():
                    packer = self.packer_for(rows, trial.form)
                    with self._collating(rows), packer:
                        batch = self.samples.collated(rows) if collated is None else collated
                    self.packer = packer
                    with self._transferring(rows):
                        batch = self._step.on_device(batch, len(rows))
                    with self._computing(), ExitStack() as on:
                        for mode in [job.autocast(), *modes] if self.uses_autocast else modes:
                            on.enter_context(mode)
                        term = self._term(batch, len(rows))
                self.forward_bytes = max(self.forward_bytes, operations.new_bytes)
                shape, parts = shape_of(term), parts_of(term)
                keys = [k if isinstance(k, str) else max(k, -1) for k in shape.keys]
                sums = [_with_fixed_means(part) if part.is_product else part for part in parts]
                chosen = [p for k, p in zip(keys, sums, strict=True) if trial.key in (k, None)]
                live = [part for part in chosen if not part.divides_by_zero]
                roots = weighted(live, [1.0] * len(live), 1.0, guards=False)
                self._external.look(roots.tensors)
                if roots.tensors:
                    with self._computing():
                        torch.autograd.backward(roots.tensors, roots.gradients)
            sketch = sketch_of(job.parameters)
            for key, part, linear in zip(keys, parts, sums, strict=True):
                # The value of each factor goes into the other's gradient.
                if part.is_product and trial.key in (key, None):
                    sketch[0] += linear.total.item()
        finally:
            self.state.modules.abandon_backward()
            for leaf in (*job.parameters, *job.frozen, *job.untrained(), *self._external.found()):
                leaf.grad = None
        counts = [float(part.divisor) for part in chosen if part.divisor is not None]
        count = sum(counts) if counts else None
        if job.modules.has_shards:
            answers = self._comm.job.exchange("the audit (a gradient)", (sketch, count))
            sketch, count = np.sum([each for each, _ in answers], 0), answers[0][1]
        self.keys.update(shape.keys)
        # A mean over nothing is multiplied by its count.
        self.saw_zero_weight |= operations.has_zero_weight and all(counts)
        after = host_state()
        is_free = noise.is_free or after != before or self.state.has_drawn()
        self.saw_noise |= noise.has_drawn or after != before
        # A sampler that rejects, such as Poisson's, draws as often as its input makes it.
        end = hash(torch.get_rng_state().numpy().tobytes()) if noise.is_free else None
        draws = (*noise.draws, after, end) if is_free else tuple(noise.draws)
        trained = {
            key: part._replace(total=part.total.detach())
            for key, part in zip(keys, parts, strict=True)
            if part.total.requires_grad
        }
        return Measured(sketch, count, shape, trained, draws, is_free)

    # What wraps each part of a pass. Here noise is held still, where a subclass keys it.

    def _noise(self, trial: Trial) -> Noise:
        return Noise(trial.quantile)

    def _collating(self, rows: Rows) -> AbstractContextManager[Any]:
        return nullcontext()

    def _transferring(self, rows: Rows) -> AbstractContextManager[Any]:
        return nullcontext()

    def _computing(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _in_step_with_other_ranks(self) -> AbstractContextManager[None]:
        modules = self.state.modules
        return same_shards(self._comm, modules, may_fail=True) if modules.sharded else nullcontext()

    def _term(self, batch: Any, rows: int) -> Term:
        """A `Joint` may couple samples in `combine`, but its `encode` must not."""
        loss = self._job.loss
        if not isinstance(loss, Joint):
            return trained_term(named_terms(loss(batch)))
        tensors = checked_rows(functions_of(loss)[0](batch), np.arange(rows))
        self._row_shapes.add(tuple(tensor.shape[1:] for tensor in tensors))
        if len(self._row_shapes) > 1:
            raise InputError("`encode` returns rows of different shapes for different batches")
        flat = [tensor.reshape(rows, -1) for tensor in tensors if tensor.is_floating_point()]
        # Uneven weights, since the plain sum of a normalised row has no gradient; and a square,
        # since that of rows that were centred on their batch has none either.
        weighted = (t * torch.arange(t.shape[1], device=t.device).cos() for t in flat)
        first, *rest = (Sum(t + t.square() / 8) for t in weighted)
        return sum(rest, cast(Term, first))


def _with_fixed_means(part: Part) -> Part:
    """A product may couple samples, but its two sums must not. Probabilities need uneven means."""
    total = part.total
    return part.linearised(torch.arange(total.numel(), device=total.device).cos().view_as(total))
