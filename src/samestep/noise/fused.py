"""Operators whose dropout may lie inside a fused kernel: attention, and recurrent layers."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from samestep.devices.transfers import upload
from samestep.errors import InputError, users_line
from samestep.noise import compat
from samestep.noise.draws import Draws, Keyed
from samestep.noise.rules import Tie
from samestep.rng.generators import seeded

FUSED_ATTENTION = {"cuda", "xpu", "mps"}
"""The devices that have it. On a CPU, attention with dropout is made of plain operators."""

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_library = torch.library.Library("aten", "IMPL")


def install(device: torch.device) -> None:
    """They cost every call a little, so they wait until a run has drawn something."""
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        packet = getattr(torch.ops.aten, name)
        _register(packet.input, _recurrent, device.type)
        _register(packet.data, _recurrent, device.type)
    if device.type in FUSED_ATTENTION:
        _register(_ATTENTION, _attention, device.type)


@cache
def _register(operation: Any, replacement: Callable[..., Any], device: str) -> None:
    defaults = compat.arguments_of(operation)

    @compat.never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with compat.without_function_modes():
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            draws = Draws.current()
            if draws is None or not (given.get("dropout_p") or given.get("dropout")):
                return compat.as_composite(operation, *args, **kwargs)
            return replacement(operation, draws, given)

    _library.impl(operation, kernel, f"Autograd{compat.dispatch_key(device)}")


def _attention(operation: Any, draws: Draws, given: dict[str, Any]) -> Any:
    query, key = given["query"], given["key"]
    if query.device.type not in FUSED_ATTENTION or query.is_nested:
        return compat.as_composite(operation, **given)
    if not compat.is_compiling():
        leading = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3])
        shape = (*leading, *query.shape[-3:-1], key.shape[-2])
        keyed = draws.keyed(shape, query.device, "attention")
        if keyed is None:
            return compat.as_composite(operation, **given)
        if keyed.window is not None:
            raise InputError(
                f"Attention with dropout ({users_line()}) has its heads split by tensor "
                "parallelism, and a fused kernel cannot draw one rank's part of its noise. Turn "
                'that dropout off, or pass `noise="micro_batch"`, which follows the mesh.'
            )
        if keyed.rule.is_fused and not keyed.is_off and query.shape[-2] == key.shape[-2]:
            is_placed = keyed.rule.tie is Tie.PLACED
            return (_for_each_packed if is_placed else _for_each_sample)(draws, keyed, given)
        draws.held = keyed
    with sdpa_kernel(SDPBackend.MATH):
        return compat.as_composite(operation, **given)


def _for_each_sample(draws: Draws, keyed: Keyed, given: dict[str, Any]) -> Tensor:
    """Self-attention, each sample at its own length and under its own seed."""
    rows, *_, width, _ = keyed.shape
    mask, outputs = given["attn_mask"], []
    spans = [(0, width)] * rows
    if mask is not None:
        mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape).expand(rows, -1, -1, width)
        spans = _spans(mask)
    # One `unbind` has one backward pass, where each index would fill a whole gradient.
    operands = [given[name].expand(rows, -1, -1, -1).unbind() for name in ("query", "key", "value")]
    for row, (seed, (start, stop)) in enumerate(zip(draws.sample_keys(keyed), spans, strict=True)):
        own = [each[row][None, :, start:stop] for each in operands]
        output = _alone(given, own, mask, row, slice(start, stop), seed)
        outputs.append(functional.pad(output, (0, 0, start, width - stop)))
    return torch.cat(outputs)


def _for_each_packed(draws: Draws, keyed: Keyed, given: dict[str, Any]) -> Tensor:
    """The calls that `_for_each_sample` makes for the same samples, padded."""
    rows, *_, width, _ = keyed.shape
    mask, placement, outputs = given["attn_mask"], draws.placement, []
    assert placement is not None
    if mask is not None:
        mask = mask.view(*[1] * (4 - mask.ndim), *mask.shape).expand(rows, -1, -1, width)
    starts, rooms = placement.starts.tolist(), np.diff(placement.starts, append=rows * width)
    # The rows end to end, since one `split` has one backward pass.
    flat = (given[name].transpose(0, 1).flatten(1, 2)[None] for name in ("query", "key", "value"))
    pieces = zip(*(each.split(rooms.tolist(), 2) for each in flat), strict=True)
    samples = zip(draws.sample_keys(keyed), starts, placement.lengths.tolist(), pieces, strict=True)
    for seed, start, length, operands in samples:
        row, start = divmod(start, width)
        own = [each[:, :, :length] for each in operands]
        output = _alone(given, own, mask, row, slice(start, start + length), seed)
        outputs.append(functional.pad(output, (0, 0, 0, operands[0].shape[2] - length)))
    whole: Tensor = torch.cat(outputs, 2)[0].unflatten(1, (rows, width))
    return whole.transpose(0, 1)


def _alone(
    given: dict[str, Any], operands: list[Tensor], mask: Any, row: int, span: slice, seed: int
) -> Tensor:
    own = given | dict(zip(("query", "key", "value"), operands, strict=True))
    if mask is not None:
        # A copy, since the kernels want a mask's memory aligned.
        own["attn_mask"] = mask[
            row, None, :, span if mask.shape[2] > 1 else slice(None), span
        ].clone()
    with seeded(operands[0].device, seed):
        output: Tensor = compat.as_composite(_ATTENTION, **own)
    return output


def _spans(mask: Tensor) -> list[tuple[int, int]]:
    """For each row, the first and past the last key that some query attends to."""
    most = mask.detach().amax((1, 2))
    # transformers masks with the lowest number, and older code with -10,000.
    used = (most if mask.dtype == torch.bool else most > -5000).int()
    edges = torch.stack([used.argmax(1), used.shape[1] - used.flip(1).argmax(1)], 1)
    return [(start, stop) for start, stop in edges.tolist()]


def _recurrent(operation: Any, _: Draws, given: dict[str, Any]) -> Any:
    """Layer by layer, with the dropout between them."""
    layers, name = given["num_layers"], "data" if "data" in given else "input"
    if layers == 1 or not given["train"]:
        return compat.as_composite(operation, **given)
    values, weights, is_lstm = given[name], given["params"], isinstance(given["hx"], list)
    starts = [each.chunk(layers) for each in (given["hx"] if is_lstm else [given["hx"]])]
    count, ends = len(weights) // layers, []
    for layer in range(layers):
        if layer and name == "data":
            values = values * _packed_mask(values, given["batch_sizes"], given["dropout"])
        elif layer:
            values = functional.dropout(values, given["dropout"])
        start = [each[layer] for each in starts]
        own = {
            name: values,
            "hx": start if is_lstm else start[0],
            "params": weights[layer * count : (layer + 1) * count],
            "num_layers": 1,
            "dropout": 0.0,
        }
        with warnings.catch_warnings():  # cuDNN copies one layer's weights, and says so.
            warnings.filterwarnings("ignore", "RNN module weights")
            values, *end = compat.as_composite(operation, **given | own)
        ends.append(end)
    return values, *(torch.cat(each) for each in zip(*ends, strict=True))


def _packed_mask(data: Tensor, batch_sizes: Tensor, rate: float) -> Tensor:
    """Drawn for the padded batch, in the order that its rows had before packing."""
    times, rows = len(batch_sizes), int(batch_sizes[0])
    mask = functional.dropout(data.new_ones(times, rows, data.shape[1]), rate)
    if (order := compat.order_of_packed_rows()) is not None:
        mask = mask[:, order]
    kept = (torch.arange(rows, device="cpu") < batch_sizes[:, None]).flatten().nonzero()[:, 0]
    return mask.flatten(0, 1)[upload(kept, data.device)]
