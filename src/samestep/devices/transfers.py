"""Copies between the host and a device. A read makes the host wait, so reads go together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samestep.devices.accelerator import has_streams, module_of

# Rows that wait for a read take the device's memory.
_MOST_WAITING_BYTES = 64 << 20
_ALIGNMENT = 16


def upload(tensor: Tensor, device: torch.device, *, copy: bool = False) -> Tensor:
    """With no wait, where that is safe: MPS reads the source later, when it may have changed."""
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"), copy=copy)


@contextmanager
def uploading_ahead(device: torch.device) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives a function that copies a tensor to `device`, for use after this block.

    The host runs ahead of the device, so on a stream of their own these copies pass the work that
    is still queued.
    """
    if not has_streams(device):
        yield lambda tensor: upload(tensor, device, copy=True)
        return
    module = module_of(device)
    main, side = module.current_stream(device), _copy_stream(device)

    def send(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.requires_grad or not tensor.is_pinned():
            return upload(tensor, device, copy=True)
        with module.stream(side):
            sent = tensor.to(device, non_blocking=True)
        sent.record_stream(main)  # Or the next copy could take its memory while that is read.
        return sent

    yield send
    main.wait_stream(side)


@cache
def _copy_stream(device: torch.device) -> Any:
    return module_of(device).Stream(device)


def packed(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The bytes of dense tensors, one dtype after another, for `unpacked`."""
    pieces = []
    for places in _by_dtype(tensors):
        flats = [upload(tensors[place].detach(), device).reshape(-1) for place in places]
        if len(flat := torch.cat(flats)):
            pieces.append(flat.resolve_conj().view(torch.uint8))
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces) if pieces else torch.empty(0, dtype=torch.uint8, device=device)


def unpacked(data: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of `data`, with the shapes and types of `like`."""
    found, start = list(like), 0
    for places in _by_dtype(like):
        sizes, dtype = [like[place].numel() for place in places], like[places[0]].dtype
        stop = start + sum(sizes) * dtype.itemsize
        flat = data[start:stop].view(dtype) if stop > start else data.new_empty(0, dtype=dtype)
        for place, piece in zip(places, flat.split(sizes), strict=True):
            found[place] = piece.view(like[place].shape)
        start = stop
    return found


def packed_size(tensors: Sequence[Tensor]) -> int:
    """Rounded up, so that what follows is aligned for any type."""
    return -(-sum(tensor.nbytes for tensor in tensors) // _ALIGNMENT) * _ALIGNMENT


def _by_dtype(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The widest come first, which aligns them all."""
    places: dict[torch.dtype, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(tensor.dtype, []).append(place)
    return [places[dtype] for dtype in sorted(places, key=lambda dtype: -dtype.itemsize)]


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the host, in their own types, by one read."""
    away = [tensor for tensor in tensors if not tensor.is_cpu]
    if not away:
        return list(tensors)
    arrived = iter(unpacked(packed(away, away[0].device).cpu(), away))
    return [tensor if tensor.is_cpu else next(arrived) for tensor in tensors]


def kept(value: Any) -> Any:
    """A tensor's copy, for a later read, since the user may reuse it. Anything else as it is."""
    return value.detach().clone() if isinstance(value, Tensor) else value


def numbers_of(values: Sequence[Any]) -> list[float]:
    """Numbers, and tensors that hold one each, by one read."""
    fetched = iter(fetch([value.detach() for value in values if isinstance(value, Tensor)]))
    return [float(next(fetched) if isinstance(value, Tensor) else value) for value in values]


class Reader:
    """Holds what is wanted from the device, until one read brings it all."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[Tensor], Callable[..., Any]]] = []
        self._bytes = 0

    def add(self, tensors: Sequence[Tensor], then: Callable[..., Any]) -> None:
        """Call `then` with host tensors, now if they are. Nothing may change them meanwhile."""
        if all(tensor.is_cpu for tensor in tensors):
            then(*tensors)
            return
        self._waiting.append((tensors, then))
        self._bytes += sum(tensor.nbytes for tensor in tensors)
        if self._bytes > _MOST_WAITING_BYTES:
            self.read()

    def read(self) -> None:
        if not self._waiting:
            return
        arrived = iter(fetch([tensor for tensors, _ in self._waiting for tensor in tensors]))
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        for tensors, then in waiting:
            then(*[next(arrived) for _ in tensors])
