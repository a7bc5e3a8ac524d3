"""Carries a `Joint`'s rows from the micro-batches to `combine`, and their gradients back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.arguments import Integers
from samestep.devices.transfers import upload
from samestep.errors import InputError
from samestep.losses.terms import Joint, functions_of, whole


class Encoded(NamedTuple):
    """What `encode` made of one micro-batch."""

    positions: Integers | None
    tensors: list[Tensor]


def checked_rows(returned: Any, positions: Integers | None) -> list[Tensor]:
    """What `encode` returned for the samples at these positions."""
    tensors: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not tensors or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors):
        raise InputError(
            f"`encode` returned {returned!r:.80}. Return a tensor, or a tuple of tensors, with "
            "one row per sample, and reduce them in `combine`."
        )
    samples = len(tensors[0]) if positions is None else len(positions)
    for tensor in tensors:
        if len(tensor) != samples:
            raise InputError(
                f"`encode` returned {len(tensor)} rows for {samples} samples, so they cannot be "
                "matched to them. Keep samples on the first dimension; return two views of a "
                "sample as two tensors."
            )
    return list(map(whole, tensors))


def combine(joint: Joint, tensors: Sequence[Tensor]) -> Tensor:
    value = functions_of(joint)[1](*tensors)
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"{value!r:.60}"
        raise InputError(
            f"`combine` returned {found}, not a scalar tensor. It sees the whole step, so reduce "
            "there with a plain `.mean()` or `.sum()`."
        )
    return value.reshape(())


def assemble(pieces: Sequence[Encoded]) -> tuple[list[Tensor], list[Tensor]]:
    """All rows in the order of their positions, and where each piece's rows went."""
    shapes = {tuple(tensor.shape[1:] for tensor in piece.tensors) for piece in pieces}
    if len(shapes) != 1:
        found = " and ".join(str([tuple(row) for row in each]) for each in sorted(shapes)[:2])
        raise InputError(
            f"`encode` returned rows of different shapes in different micro-batches: {found}. "
            "Pool each sample to a fixed size, or pad to a fixed length."
        )
    sizes = [len(piece.tensors[0]) for piece in pieces]
    known = [piece.positions for piece in pieces if piece.positions is not None]
    places = torch.from_numpy(np.concatenate(known)) if known else torch.arange(sum(sizes))
    order = upload(places.argsort(), pieces[0].tensors[0].device)
    columns = zip(*(piece.tensors for piece in pieces), strict=True)
    return [torch.cat(column)[order] for column in columns], list(places.split(sizes))
