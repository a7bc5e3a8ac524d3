"""A stream's `state_dict` as JSON, since loading a checkpoint runs no code."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from samestep.data.streams.compat import STATE_KEY


def is_stateful(value: Any) -> bool:
    has_both = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_both and not isinstance(value, type)


def dumps(state: Any) -> str | None:
    """None if it holds anything but plain data."""
    try:
        return json.dumps(_encoded(state))
    except TypeError:
        return None


def loads(text: str) -> Any:
    return _decoded(json.loads(text))


def _encoded(value: Any) -> Any:
    if _hides_one_of_datasets(value):
        raise TypeError(type(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return ["dict", [[_encoded(name), _encoded(item)] for name, item in value.items()]]
    if type(value) in (list, tuple, set):
        return [type(value).__name__, list(map(_encoded, value))]
    if type(value) is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, torch.Tensor):
        return ["tensor", _encoded(value.numpy())]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, [value.tolist(), value.dtype.str]]
    raise TypeError(type(value))


def _hides_one_of_datasets(value: Any) -> bool:
    """Inside a pickle or a text, `for_one_pass` could not reach it."""
    if type(value) is str:
        return value != STATE_KEY and STATE_KEY in value
    return type(value) is bytes and STATE_KEY.encode() in value


def _decoded(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    kind, body = node
    if kind == "dict":
        return {_decoded(name): _decoded(item) for name, item in body}
    if kind == "bytes":
        return bytes.fromhex(body)
    if kind == "tensor":
        return torch.from_numpy(_decoded(body))
    if kind in ("array", "scalar"):
        return np.array(*body) if kind == "array" else np.array(*body)[()]
    return {"list": list, "tuple": tuple, "set": set}[kind](map(_decoded, body))
