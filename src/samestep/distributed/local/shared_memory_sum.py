"""Adds CPU tensors over the ranks of one host, through their shared memory.

A chunk at a time, every rank writes its addends into its own slot. Each then adds up one slice of
all slots into the last slot, which all read. An exchange after either write keeps them apart.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from samestep.distributed.communicator import Communicator

Span = tuple[int, int, int]
"""A tensor's index, and a start and stop among its elements."""

_TAG = "the sum of the gradients"


def fits_shared_memory(comm: Communicator, tensor: Tensor) -> bool:
    return comm.memory is not None and tensor.is_cpu


@torch.no_grad()
def add_up(
    comm: Communicator,
    addends: Sequence[Sequence[Tensor]],
    held: Sequence[int],
    add: Callable[[list[Tensor]], Tensor],
    totals: Sequence[Tensor],
) -> None:
    """Write the sum of all ranks' addends, of one dtype, into `totals`, which may be one of them.

    `held` is each rank's number of addends. `add` gets a slice of each, by rank, to use up.
    """
    memory = torch.frombuffer(comm.memory, dtype=totals[0].dtype).view(comm.size + 1, -1)
    width = memory.shape[1] // max(held)
    rows = [memory[rank, : number * width].view(number, width) for rank, number in enumerate(held)]
    own_rows, all_rows = rows[comm.rank].unbind(), [row for slot in rows for row in slot.unbind()]
    result = memory[-1]
    targets = [total.reshape(-1) for total in totals]
    sources = [targets if own is totals else [each.reshape(-1) for each in own] for own in addends]
    for spans in _chunks(tuple(total.numel() for total in totals), width):
        sizes = [stop - start for _, start, stop in spans]
        filled = sum(sizes)
        pieces = _pieces(targets, spans)
        for source, row in zip(sources, own_rows, strict=True):
            torch.cat(pieces if source is targets else _pieces(source, spans), out=row[:filled])
        comm.exchange(_TAG, None)
        share = slice(filled * comm.rank // comm.size, filled * (comm.rank + 1) // comm.size)
        result[share] = add([row[share] for row in all_rows])
        comm.exchange(_TAG, None)
        torch.split_with_sizes_copy(result[:filled], sizes, out=pieces)
    for total, target in zip(totals, targets, strict=True):
        if target.data_ptr() != total.data_ptr():
            total.copy_(target.view(total.shape))


def _pieces(flats: list[Tensor], spans: list[Span]) -> list[Tensor]:
    return [
        flats[index] if stop - start == flats[index].numel() else flats[index][start:stop]
        for index, start, stop in spans
    ]


@lru_cache(maxsize=1024)
def _chunks(sizes: tuple[int, ...], width: int) -> list[list[Span]]:
    chunks: list[list[Span]] = []
    room = 0
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            if not room:
                chunks.append([])
                room = width
            taken = min(room, size - start)
            chunks[-1].append((index, start, start + taken))
            start, room = start + taken, room - taken
    return chunks
