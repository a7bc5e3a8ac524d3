"""Keeps the shorter side of a pair from being padded to the longer one.

TRL puts all chosen and rejected rows through the model at once. Here they go in groups of similar
length, and what the model gives for each token is padded again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.cut import cut
from samestep.data.layout import CPU_CALL_COST, GPU_CALL_COST, Layout


def by_length(forward: Callable[..., Any], multiple: int, *args: Any, **inputs: Any) -> Any:
    """Rows must be padded on the right. A group's width is a `multiple`."""
    if args or not inputs.get("fused_lm_head"):
        return forward(*args, **inputs)
    mask = inputs["attention_mask"]
    lengths = -(-mask.sum(1).cpu().numpy().clip(2) // multiple) * multiple
    layout = Layout(call_cost=CPU_CALL_COST if mask.is_cpu else GPU_CALL_COST)
    [pieces] = cut(len(mask), lengths, layout)
    if len(pieces) == 1:
        return forward(**inputs)
    outputs = []
    for piece in pieces:
        rows, width = piece.positions.tolist(), int(lengths[piece.positions].max())
        own = {
            name: value[rows, :width] if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        output = forward(**own)
        missing = mask.shape[1] - own["attention_mask"].shape[1]
        outputs.append({n: F.pad(each, (0, missing)) for n, each in output.items() if each.ndim})
    order = np.concatenate([piece.positions for piece in pieces]).argsort().tolist()
    joined = {name: torch.cat([each[name] for each in outputs])[order] for name in outputs[0]}
    return type(output)(**joined)
