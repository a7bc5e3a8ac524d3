"""The two passes of a loss that couples samples, as in GradCache (Gao et al., 2021).

The first encodes without a graph. `combine` then gives the gradient of every row, and the second
encodes again, with the same random draws, and sends those gradients back.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.data.step_input import MicroBatch
from samestep.devices.transfers import upload
from samestep.distributed.communicator import Communicator
from samestep.engine.passes import Pass, Roots
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.rows import Encoded, assemble, checked_rows, combine
from samestep.losses.terms import Joint, Mean, functions_of
from samestep.losses.totals import TermRecorder
from samestep.rng.generators import seed_all

# Wide enough for kernels that differ with autograd on, in bfloat16; fresh noise is far wider.
_REPEAT_TOLERANCE = 0.05


class Rows(NamedTuple):
    tensors: list[Tensor]
    """The whole step's."""
    own_places: list[Tensor]
    """Where the rows of each of this rank's micro-batches went."""
    key: int
    """Rank 0's, for what `combine` draws."""


class Encoding(Pass):
    def __init__(self, joint: Joint, comm: Communicator, key: int, device: torch.device) -> None:
        super().__init__(functions_of(joint)[0])
        self._comm = comm
        self._key = key
        self._device = device
        self._own: list[Encoded] = []

    def take(self, micro_batch: MicroBatch, returned: Any) -> None:
        tensors = checked_rows(returned, micro_batch.positions)
        if not micro_batch.is_filler:
            kept = [upload(tensor.detach(), self._device, copy=True) for tensor in tensors]
            self._own.append(Encoded(micro_batch.positions, kept))

    def report(self) -> tuple[list[Encoded], int]:
        return self._own, self._key

    def conclude(self, reports: list[Any]) -> Rows:
        pieces = [piece for rank_pieces, _ in reports for piece in rank_pieces]
        if not pieces:
            raise raised_on_all_ranks(
                InputError("No rank passed a micro-batch. Pass at least one in all.")
            )
        tensors, places = assemble(pieces)
        first = sum(len(rank_pieces) for rank_pieces, _ in reports[: self._comm.rank])
        return Rows(tensors, places[first : first + len(self._own)], reports[0][1])


def combined(joint: Joint, rows: Rows, comm: Communicator, recorder: TermRecorder) -> Tensor:
    """Every rank computes the loss, and rank 0 counts it."""
    seed_all(rows.key)
    value = combine(joint, rows.tensors)
    if comm.rank == 0:

        def record(read: Tensor) -> None:
            recorder.add({"loss": Mean.from_mean(read.double(), len(rows.tensors[0]))}, None)

        recorder.reader.add([value.detach().clone()], record)
    return value


class SendingBack(Pass):
    """Its `rows` are leaves, which take their gradient from `combine` before the pass."""

    def __init__(self, joint: Joint, rows: Rows, *, checks: bool) -> None:
        super().__init__(functions_of(joint)[0])
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in rows.tensors]
        self.rows = rows._replace(tensors=leaves)
        self._places = iter(rows.own_places)
        self._checks = checks

    def take(self, micro_batch: MicroBatch, returned: Any) -> Roots:
        leaves, roots = self.rows.tensors, Roots([], [])
        places = None
        if not micro_batch.is_filler:
            places = upload(next(self._places), leaves[0].device)
        for output, leaf in zip(checked_rows(returned, micro_batch.positions), leaves, strict=True):
            if places is not None and self._checks:
                self.recorder.reader.add(_gap(output, leaf[places]), _require_repeat)
            if output.requires_grad and leaf.grad is not None:
                roots.tensors.append(output)
                roots.gradients.append(
                    torch.zeros_like(output) if places is None else leaf.grad[places]
                )
        return roots


def _gap(second: Tensor, first: Tensor) -> list[Tensor]:
    wide = torch.promote_types(first.dtype, torch.float32)
    second, first = second.detach().to(first.device, wide), first.detach().to(wide)
    return [(second - first).norm(), first.norm()]


def _require_repeat(gap: Tensor, size: Tensor) -> None:
    if gap > _REPEAT_TOLERANCE * size:
        raise InputError(
            "`encode` returned other rows when it was called again on the same batch, so the "
            "gradient would be wrong. Draw its noise from torch's global generator, which is "
            "replayed, and let it change no state of its own."
        )
