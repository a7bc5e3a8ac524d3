"""Checks the user's side of the promise: that a sample's loss ignores its micro-batch.

One micro-batch is computed whole and in two parts, with dropout off. Every rank does the same
work on the same samples, so a loss that communicates cannot hang.
"""

import copy
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from samestep.arguments import Integers
from samestep.data.batches import map_leaves, stack, tensors_in
from samestep.data.feed import CutStep, Feed, portable
from samestep.data.prefetch import Prefetcher
from samestep.data.source import Request, Source
from samestep.engine.audit.probe import DrewNoise, Probe, distance, is_combination
from samestep.engine.passes import Job
from samestep.errors import InputError
from samestep.losses.rows import encode
from samestep.losses.terms import Joint, Loss, Sum
from samestep.modules.buffers import Buffers
from samestep.modules.wrappers import Modules, is_compiled, plain_name
from samestep.rng.generators import DrawDetector

_MOST_ROWS = 6

_FIXES = {
    "padding": (
        "the model is sensitive to padding: a sample's gradient changes with the padding that its "
        "neighbours bring. Mask padded positions in attention, pooling and the loss, and pack "
        "the input of a recurrent layer."
    ),
    "wrong count": (
        "a count is probably wrong: the parts are right but are weighed wrongly. Give `from_mean` "
        "exactly what the mean divided by (`(labels[:, 1:] != -100).sum()` if the model shifts its "
        "labels, the summed weights if classes are weighted), and give `Sum` no mean."
    ),
    "coupled loss": (
        "the loss or the model probably couples samples, as a contrastive loss, a pooled Dice "
        "score or a statistic over the batch does. Compute that part with `Joint(encode, combine)`."
    ),
}


class Verdict(NamedTuple):
    outcome: str
    """`"passed"`, a cause, or `"not audited: "` and the reason."""
    warning: str | None = None


_OWN_GENERATOR = Verdict(
    "own generator",
    "The same samples gave two different batches, so the dataset or `collate` draws from a "
    "generator of its own, which follows the layout and is not resumed. Seed it for each sample "
    "from a global one, as in `np.random.default_rng(np.random.randint(2**31))`.",
)


def audit(job: Job, feed: Feed, number: int, loss: Loss) -> Verdict:
    """Leaves gradients, buffers and modes as they were, but not the global generators."""
    modules = job.modules
    if layers := _batch_norm_names(modules):
        fix = (
            "keep the micro-batch limits as they are: the number of processes does not matter"
            if job.bitwise
            else "fix `micro_batch` and pass `bitwise=True`, so that all process counts agree"
        )
        return Verdict(
            "BatchNorm",
            f"The BatchNorm layer `{layers[0]}` ({len(layers)} in all) takes its statistics from "
            "each micro-batch, so the run depends on the layout. Use GroupNorm or LayerNorm, or "
            f"put it in eval mode; or {fix}.",
        )
    if modules.sharded or any(map(is_compiled, modules.all)):
        return Verdict(f"not audited: {'FSDP2' if modules.sharded else 'a compiled module'}")
    step = feed.step(number)
    positions = _choose_samples(step)
    if len(positions) < 2:
        return Verdict("not audited: micro-batches have one row")
    buffers = Buffers(modules)
    try:
        with modules.unsynced(), modules.modes_preserved(), torch.enable_grad():
            request = portable(step.request(positions, feed.plan.seed))
            # In a worker if the run has any, since a dataset may open files that must not fork.
            loader = Prefetcher(_Cuts(feed.source), [(0, request)], min(feed.workers, 1), False)
            with closing(loader):
                batches = next(loader)[1]
            if isinstance(batches, Verdict):
                return batches
            return _without_dropout(job, _per_sample(loss), batches, buffers.restore)
    except InputError:
        return Verdict("not audited: the loss is not valid")  # The update is about to say why.
    except Exception as error:
        return Verdict(f"not audited: {type(error).__name__}: {str(error).strip()[:200]}")
    finally:
        buffers.restore()


def _batch_norm_names(modules: Modules) -> list[str]:
    return [
        plain_name(root, name) or type(module).__name__
        for root in modules.roots
        for name, module in root.named_modules()
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)
    ]


def _choose_samples(step: CutStep) -> Integers:
    """As many samples as fit a micro-batch of this step, with lengths as unlike as can be."""
    pieces = [piece.positions for share in step.shares for piece in share]
    piece = next((p for p in pieces if len(p) > 2), max(pieces, key=len))
    rows, lengths = min(len(piece), _MOST_ROWS), step.samples.lengths
    if lengths is None:
        return piece[:rows]
    fitting = np.argsort(lengths, kind="stable")[: (lengths <= lengths[piece].max()).sum()]
    return np.asarray(fitting[np.linspace(0, len(fitting) - 1, rows).astype(int)], np.int64)


class _Batches(NamedTuple):
    whole: Any
    parts: list[Any]
    rows: int


def _halves(rows: int) -> list[slice]:
    # Unequal, or a count of micro-batches would pass for a count of samples.
    return [slice(0, max(1, rows // 3)), slice(max(1, rows // 3), rows)]


class _Cuts(Source):
    """Reads the samples once, and collates them whole and in parts."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.dataset, source.collate)

    def load(self, request: Request) -> _Batches | Verdict:
        samples, collate = self.samples(request), self.collate or stack
        read_again = self.samples(request)
        detector = DrawDetector()
        cuts = [slice(None), *_halves(len(request.indices))]
        whole, *parts = (collate(copy.deepcopy(samples[rows])) for rows in cuts)
        again = collate(read_again)
        if detector.saw_draws():
            return Verdict("not audited: `collate` draws random numbers")
        if not _same_tensors(whole, again):
            return _OWN_GENERATOR
        return _Batches(whole, parts, len(samples))


def _per_sample(loss: Loss) -> Callable[[Any], Any]:
    """A `Joint` may couple samples in `combine`, but its `encode` must not."""
    if not isinstance(loss, Joint):
        return loss

    def projected(batch: Any) -> Any:
        rows = [t.reshape(len(t), -1) for t in encode(loss, batch, None) if t.is_floating_point()]
        # Uneven weights, since the plain sum of a normalised row has no gradient.
        return sum(Sum(r * torch.arange(r.shape[1], device=r.device).cos()) for r in rows)

    return projected


def _without_dropout(
    job: Job, loss: Callable[[Any], Any], batches: _Batches, restore: Callable[[], None]
) -> Verdict:
    """Switch off as little as will stop the noise: eval mode changes what some models return."""
    recurrent = {layer: layer.dropout for layer in job.modules.of_type(nn.RNNBase)}
    try:
        for layer in recurrent:
            layer.dropout = 0.0  # cuDNN has no backward pass in eval mode.
        for kinds in ((_DropoutNd, nn.MultiheadAttention), nn.Module):
            for module in job.modules.of_type(kinds):
                module.training = module.training and module in recurrent
            try:
                return _in_full_precision(job, loss, batches, restore)
            except DrewNoise:
                continue
        return Verdict("not audited: the loss draws noise of its own")
    finally:
        for layer, dropout in recurrent.items():
            layer.dropout = dropout


def _in_full_precision(
    job: Job, loss: Callable[[Any], Any], batches: _Batches, restore: Callable[[], None]
) -> Verdict:
    try:
        return _compare(Probe(job, loss, nullcontext, restore), batches)
    except RuntimeError:  # Some kernels, and some inputs, need autocast.
        return _compare(Probe(job, loss, job.autocast, restore), batches)


def _compare(probe: Probe, batches: _Batches) -> Verdict:
    whole = probe.gradient([batches.whole])
    if not 0 < whole.scale < np.inf:
        return Verdict("not audited: the chosen samples have no usable gradient")
    parts = probe.gradient(batches.parts)
    difference = distance(whole, parts)
    if difference <= probe.tolerance:
        return Verdict("passed")
    if not distance(whole, probe.gradient([batches.whole])) <= probe.tolerance:
        raise DrewNoise  # From a generator of the user's own.
    padded = [_rows_of(batches.whole, rows, batches.rows) for rows in _halves(batches.rows)]
    if _shapes(padded) != _shapes(batches.parts) and _changes(probe, parts, padded):
        cause = "padding"
    elif probe.saw_declared_count and is_combination(
        whole, probe.pieces(batches.parts), probe.tolerance
    ):
        cause = "wrong count"
    else:
        cause = "coupled loss"
    return Verdict(
        cause,
        f"The gradient of {batches.rows} samples changed by {difference:.1%} when they were "
        f"computed in two parts, so the run depends on the layout: {_FIXES[cause]}",
    )


def _changes(probe: Probe, parts: Any, padded: list[Any]) -> bool:
    try:
        return distance(parts, probe.gradient(padded)) > probe.tolerance
    except Exception:
        return False  # Not every batch can be sliced by rows.


def _rows_of(batch: Any, rows: slice, total: int) -> Any:
    def pick(leaf: Any) -> Any:
        return leaf[rows] if isinstance(leaf, Tensor) and leaf.shape[:1] == (total,) else leaf

    return map_leaves(batch, pick)


def _shapes(batches: list[Any]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batches)]


def _same_tensors(first: Any, second: Any) -> bool:
    pairs = zip(tensors_in(first), tensors_in(second), strict=True)
    return _shapes(first) == _shapes(second) and all(((a == b) | (a != a)).all() for a, b in pairs)
