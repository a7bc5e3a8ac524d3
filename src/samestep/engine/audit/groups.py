"""Whether a micro-batch may hold several of BatchNorm's groups, and ranks may share a step's.

One group in each micro-batch is right for any model, so whatever is not proven falls back on that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.data.planned import PlannedStep
from samestep.distributed.communicator import Communicator
from samestep.engine.audit.probe import Probe, Trial
from samestep.engine.audit.samples import Rows, Samples
from samestep.engine.audit.state import IteratorUsed, State
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.findings import SIDE_EFFECT, Finding, Findings
from samestep.engine.job import Job
from samestep.engine.norm.chain import Chain
from samestep.engine.norm.layers import layers_of, replaced, tracking_layers, uses_batch
from samestep.engine.norm.split import Call, Split
from samestep.engine.side_effects import SideEffects
from samestep.errors import code_of, is_out_of_memory
from samestep.modules.buffers import Buffers
from samestep.modules.wrappers import Modules, is_compiled
from samestep.rng.generators import preserved

_MOST_AUDITS, _GROUP_ROWS = 16, 3
_TO_PYTHON = {"tolist", "numpy", "__array__"}
_REORDERING = ("sort", "topk", "randperm", "pack_padded")
_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_OWN_RULE = Finding(
    SIDE_EFFECT,
    "the forward pass has a side effect: it reads the running statistics of a BatchNorm layer "
    "that it also trains, or moves them by a rule of its own, so each group depends on those "
    "before it on its rank. Use torch's own rule, or one process without `bitwise=True`.",
)


class _Verdict(NamedTuple):
    calls: set[Call] | None
    """Those that are proven to split into groups; None if the groups must be kept apart."""
    has_own_rule: bool = False


class GroupAuditor:
    """Audits each loss function once for each choice of the layers' modes."""

    def __init__(
        self,
        comm: Communicator,
        findings: Findings,
        side_effects: SideEffects,
        external: ExternalParameters,
    ) -> None:
        self._comm = comm
        self._findings = findings
        self._side_effects = side_effects
        self._external = external
        self._verdicts: dict[Any, _Verdict] = {}
        self._audits = 0

    def proven_calls(self, job: Job, step: PlannedStep) -> set[Call] | None:
        layout = step.feed.layout
        chains = layout.processes > 1 or layout.bitwise
        if layout.groups_apart and not chains:
            return None
        key = code_of(job.function), tuple(map(uses_batch, layers_of(job.modules)))
        # A loss may set the modes itself, and a rank with no samples has not run it.
        if any(self._comm.exchange(f"the groups of {step.label}", key not in self._verdicts)):
            if self._audits == _MOST_AUDITS:
                return None
            self._audits += 1
            with preserved(), step.auditing():
                own = self._audit(job, step)
            self._verdicts[key] = self._comm.exchange(f"the audit of {step.label}", own)[0]
            if self._verdicts[key].has_own_rule and chains:
                self._findings.add(_OWN_RULE)
        return self._verdicts[key].calls

    def _audit(self, job: Job, step: PlannedStep) -> _Verdict:
        feed = step.feed
        state = State(job, job.function, feed.source, self._side_effects.writes(job.modules))
        try:
            with state.prepared(freezes=False):
                probe = Probe(self._comm, job, step, Samples(step, 0), state, self._external)
                rows = probe.samples.choices()[0]
                probe.uses_autocast = _needs_autocast(probe, rows)
                if tracking_layers(job.modules) and _has_own_rule(probe, job.modules, rows):
                    return _Verdict(None, has_own_rule=True)
                if feed.layout.groups_apart or _hides_calls(job):
                    return _Verdict(None)
                calls = _split_calls(probe, job.modules, rows)
        except (Exception, IteratorUsed) as error:
            if is_out_of_memory(error) and job.modules.has_shards and self._comm.job.size > 1:
                error.add_note("The audit ran out of memory under FSDP. Pass `audit=False`.")
                raise
            return _Verdict(None)
        # Padding enters the statistics, and is as wide as the micro-batch's longest sample.
        may_pad = feed.source.collate is not None or feed.plan.lengths is not None
        is_wide = any(len(shape) > 1 for _, shape in calls or ())
        return _Verdict(None if may_pad and is_wide else calls)


@contextmanager
def fixed_statistics(modules: Modules, *, is_grouped: bool) -> Iterator[None]:
    """Keeps BatchNorm out of the other audit where eval mode cannot.

    The loss may set the mode itself, and a layer may have no running statistics. Any other call
    is left to show as a coupling or a side effect, unless groups make it right.
    """
    original, layers = torch.batch_norm, layers_of(modules)
    known = {id(layer.running_mean) for layer in layers} | ({id(None)} if is_grouped else set())
    if not known:
        yield
        return

    def batch_norm(input: Tensor, weight: Any, bias: Any, mean: Any, *rest: Any) -> Tensor:
        variance, training, *settings = rest
        if id(mean) in known and mean is None:
            mean = (input if weight is None else weight).new_zeros(input.shape[1])
            variance, training = mean + 1, False
        training = training and id(mean) not in known
        return original(input, weight, bias, mean, variance, training, *settings)

    with replaced(torch, "batch_norm", batch_norm):
        yield


def _hides_calls(job: Job) -> bool:
    """Whether a layer may take statistics where neither `Split` nor its buffers would show it."""
    return (
        hasattr(job.function, "_torchdynamo_orig_callable")
        or any(map(is_compiled, job.modules.all))
        or any("BatchNorm" in each.original_name for each in job.modules.of_type(ScriptModule))
        or any(
            not layer.track_running_stats and not layer.forward.__module__.startswith("torch.")
            for layer in layers_of(job.modules)
        )
    )


def _needs_autocast(probe: Probe, rows: Rows) -> bool:
    try:
        probe.measure(rows, Trial())
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return True
    return False


def _has_own_rule(probe: Probe, modules: Modules, rows: Rows) -> bool:
    """Other running statistics must give the same gradient, and end as `Chain` takes them to."""

    def run(shift: float, layers: list[Any]) -> Any:
        probe.state.restore()
        for layer in layers:
            layer.running_mean.add_(shift)
            layer.running_var.add_(shift)
        chain = Chain(modules)
        measured = probe.run(rows, Trial())
        start, end = chain.read_now()
        pairs = zip(tracking_layers(modules), start.calls, end.calls, strict=True)
        moved = [layer for layer, before, after in pairs if before != after]
        return measured, end.values, chain.kept(end) * start.values, moved

    first, end, kept, moved = run(0, [])
    if not moved:
        return False

    def agrees(shift: float) -> bool:
        second, other_end, other_kept, _ = run(shift, moved)
        gap = np.abs((other_end - other_kept) - (end - kept))
        limit = probe.rounding.tolerance * (1 + np.abs(end) + np.abs(kept))
        return probe.agree(first, second) and not (gap > limit).any()

    # A pass that does not even repeat itself proves nothing.
    return not agrees(1) and agrees(0)


class _Watched(Split):
    """Notes each group's statistics, and whether the samples' values steered the way here."""

    def __init__(self, modules: Modules, sizes: list[int]) -> None:
        super().__init__(modules, sizes)
        self.is_steered = False
        self.statistics: list[list[Tensor]] = [[] for _ in sizes]

    def look(self, call: Call, groups: tuple[Tensor, ...]) -> None:
        # Activation checkpointing calls a layer again once the loss has been read.
        self.fits &= call in self.calls or not self.is_steered
        super().look(call, groups)
        for seen, group in zip(self.statistics, groups, strict=True):
            values = group.detach().float().transpose(0, 1).flatten(1)
            seen.append(torch.stack([values.mean(1), values.square().mean(1).sqrt()]))


class _Reads(TorchFunctionMode):
    def __init__(self, split: _Watched) -> None:
        super().__init__()
        self._split = split

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._split.is_steered |= getattr(func, "__name__", "") in _TO_PYTHON
        return func(*args, **kwargs or {})


class _Choices(TorchDispatchMode):
    """A model that trims or sorts its batch may leave these few samples as they are."""

    supports_higher_order_operators = True

    def __init__(self, split: _Watched, modules: Modules) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._split = split
        self._counters = {id(layer.num_batches_tracked) for layer in layers_of(modules)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reorders = any(word in str(func) for word in _REORDERING)
        if reorders or not _BY_VALUE.isdisjoint(getattr(func, "tags", ())):
            self._split.is_steered |= id(args[0]) not in self._counters
        return func(*args, **kwargs or {})


def _split_calls(probe: Probe, modules: Modules, rows: Rows) -> set[Call] | None:
    """The calls that a pass makes, if two groups together get the statistics of each alone."""
    size = max(2, min(_GROUP_ROWS, len(rows) // 2))
    rows = (rows * 2 * size)[: 2 * size]
    # Interleaved, since they come sorted by size, and `collate` may sort them too.
    first, second = rows[::2], rows[1::2]

    def run(*groups: Rows) -> _Watched:
        split = _Watched(modules, [size] * len(groups))
        with probe.state.passing(), probe.packer_for(rows := sum(groups, ())):
            batch = probe.samples.collated(rows)
        with split.applied():
            probe.run(sum(groups, ()), Trial(), batch, [_Reads(split), _Choices(split, modules)])
        return split

    def buffers() -> list[Tensor]:
        # Those of all modules, since others keep running statistics too.
        return [slot.saved for slot in Buffers(modules).slots]

    probe.state.restore()
    both = run(first, second)
    together = [*both.statistics[0], *both.statistics[1], *buffers()]
    probe.state.restore()
    alone = [run(first), run(second)]
    apart = [*alone[0].statistics[0], *alone[1].statistics[0], *buffers()]
    if not all(each.fits and each.calls == both.calls for each in (both, *alone)):
        return None
    is_same = len(together) == len(apart) and all(
        _is_close(a, b, probe.rounding.tolerance) for a, b in zip(together, apart, strict=True)
    )
    return both.calls if is_same else None


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    if torch.equal(first, second):
        return True
    is_comparable = first.shape == second.shape and first.is_floating_point()
    return is_comparable and bool((first - second).norm() <= tolerance * second.norm())
