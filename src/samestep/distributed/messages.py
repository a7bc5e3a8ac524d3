"""Turns what the ranks exchange into bytes. A device's tensors stay there, and travel beside."""

import copyreg
import io
import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.devices.transfers import packed, packed_size, unpacked


class Message(NamedTuple):
    body: bytes
    forms: list[tuple[tuple[int, ...], torch.dtype]]
    """The shape and type of each tensor that travels beside it."""


def encode(payload: Any, device: torch.device) -> tuple[Message, list[Tensor]]:
    """The message, and the tensors that it leaves on `device`."""
    beside: list[Tensor] = []
    pickler = pickle.Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {Tensor: partial(_reduce, device, beside)}
    pickler.dump(payload)
    return Message(stream.getvalue(), [(tuple(t.shape), t.dtype) for t in beside]), beside


def decode(message: Message, beside: Sequence[Tensor]) -> Any:
    if not beside:
        return pickle.loads(message.body)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return beside.__getitem__ if found is _beside else found

    return Unpickler(io.BytesIO(message.body)).load()


def gather_tensors(
    messages: Sequence[Message], own: Sequence[Tensor], device: torch.device
) -> list[list[Tensor]]:
    """Each rank's tensors, by one collective. Every rank must call."""
    forms = [
        [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in message.forms]
        for message in messages
    ]
    width = max(map(packed_size, forms))
    received = torch.empty(len(messages), width, dtype=torch.uint8, device=device)
    if width:
        sent = packed(own, device)
        dist.all_gather(list(received), torch.cat([sent, sent.new_zeros(width - len(sent))]))
    return [unpacked(row, like) for row, like in zip(received, forms, strict=True)]


def _reduce(device: torch.device, beside: list[Tensor], tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or tensor.is_meta:
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if not tensor.is_cpu and tensor.device.type == device.type:
        beside.append(tensor)
        return _beside, (len(beside) - 1,)
    # torch's own way saves each tensor as a file, with all that it is a view of.
    data = packed([tensor], tensor.device).cpu()
    return _from_bytes, (pickle.PickleBuffer(data.numpy().data), tuple(tensor.shape), tensor.dtype)


def _from_bytes(data: bytearray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def _beside(index: int) -> Tensor:
    """Stands for a tensor in a message's body. `decode` replaces it."""
    raise pickle.UnpicklingError(f"Tensor {index} of a message has not arrived.")
