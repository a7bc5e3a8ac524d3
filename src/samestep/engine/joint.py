"""The gradient of a loss that couples samples, in two passes, as in GradCache (Gao et al., 2021).

The first pass encodes without a graph. `combine` then gives the gradient of every row, and the
second pass encodes again, with the same random draws, and sends those gradients back.
"""

from typing import Any

import torch
from torch import Tensor

from samestep.data.step_input import MicroBatch
from samestep.engine.means import Expectations
from samestep.engine.passes import Gradient, Passes
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.rows import Encoded, assemble, combine, encode
from samestep.losses.terms import Joint, Mean
from samestep.losses.totals import TermRecorder, on_host
from samestep.rng.generators import seed_all

_COMBINE_ORDINAL = -1
# Wide enough for kernels that differ with autograd on, in bfloat16; fresh noise is far wider.
_REPEAT_TOLERANCE = 0.05


def joint_gradient(passes: Passes, joint: Joint, expected: Expectations) -> Gradient:
    job, recorder = passes.job, TermRecorder()
    tensors, own_places, key = _encode_all(passes, joint)
    passes.reset()  # BatchNorm's statistics move in the second pass alone.
    leaves = [t.to(job.modules.device).requires_grad_(t.is_floating_point()) for t in tensors]
    _combine(passes, joint, leaves, key, recorder)
    places = iter(own_places)

    def send_back(call: MicroBatch, batch: Any) -> None:
        with job.autocast():
            outputs = encode(joint, batch, call.positions)
        rows = None if call.is_filler else next(places).to(leaves[0].device, non_blocking=True)
        roots, gradients = [], []
        for output, leaf in zip(outputs, leaves, strict=True):
            if rows is not None and not expected.encode_repeats:
                _require_repeat(output, leaf[rows])
            if output.requires_grad and leaf.grad is not None:
                roots.append(output)
                gradients.append(torch.zeros_like(output) if rows is None else leaf.grad[rows])
        if roots:
            torch.autograd.backward(roots, gradients)

    passes.visit_backward(send_back)
    gradient = passes.reduce(recorder)
    expected.encode_repeats = True
    return gradient._replace(factor=1 / (job.loss_scale or 1))


def _encode_all(passes: Passes, joint: Joint) -> tuple[list[Tensor], list[Tensor], int]:
    """The whole step's rows, the places of this rank's, and rank 0's key for `combine`."""
    job = passes.job
    own: list[Encoded] = []

    def work(call: MicroBatch, batch: Any) -> None:
        with job.autocast(), torch.no_grad():
            tensors = encode(joint, batch, call.positions)
        if not call.is_filler:
            own.append(Encoded(call.positions, [tensor.detach().clone() for tensor in tensors]))

    passes.reset()
    passes.visit(work)
    if job.comm.size > 1:
        own = [Encoded(positions, list(map(on_host, tensors))) for positions, tensors in own]
    answers = passes.exchange(" (its rows)", (own, job.share.combine_key))
    pieces = [piece for rank_pieces, _ in answers for piece in rank_pieces]
    if not pieces:
        raise raised_on_all_ranks(
            InputError("No rank passed a micro-batch. Pass at least one in all.")
        )
    tensors, places = assemble(pieces)
    first = sum(len(rank_pieces) for rank_pieces, _ in answers[: job.comm.rank])
    return tensors, places[first : first + len(own)], answers[0][1]


def _combine(
    passes: Passes, joint: Joint, leaves: list[Tensor], key: int, recorder: TermRecorder
) -> None:
    """Every rank needs the rows' gradients, but only rank 0 counts `combine`'s own results."""
    job = passes.job
    seed_all(key)
    with passes.sum.collecting():
        with job.autocast():
            value = combine(joint, leaves)
        if value.requires_grad:
            (value * (job.loss_scale or 1)).backward()
    if job.comm.rank == 0:
        recorder.add({"loss": Mean.from_mean(value.detach().double(), len(leaves[0]))}, None)
    passes.sum.take_once(_COMBINE_ORDINAL)


def _require_repeat(second: Tensor, first: Tensor) -> None:
    second, first = second.detach().double(), first.detach().double()
    if (second - first).norm() > _REPEAT_TOLERANCE * first.norm():
        raise InputError(
            "`encode` returned other rows when it was called again on the same batch, so the "
            "gradient would be wrong. Draw its noise from torch's global generator, which is "
            "replayed, and let it change no state of its own."
        )
