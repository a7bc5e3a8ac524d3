"""Keeps the depth of the call stack from slowing a model down.

CPython holds frames in chunks of 16 KiB, and maps and unmaps one on every call that crosses a
chunk's end. A framework's frames and ours fill most of the first, so its end would fall among the
model's calls: that took a tenth of a small GPT-2's forward pass.
"""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def on_fresh_stack(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    return function(*args, **kwargs)


# A frame of just over 64 KiB gets a chunk of 128 KiB. Only the pages that are used cost anything.
on_fresh_stack.__code__ = on_fresh_stack.__code__.replace(co_stacksize=8200)
