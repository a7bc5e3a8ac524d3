"""What the trainer takes from sentence-transformers and torch beyond their documented names.

tests/sentence_transformers_adapter/test_compat.py pins it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import sentence_transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.transformers.compat import replaced

VERSION = f"sentence-transformers {sentence_transformers.__version__}"
_RELEASE = tuple(map(int, sentence_transformers.__version__.split(".")[:2]))

if _RELEASE < (5, 7):
    raise ImportError(
        f"`samestep.sentence_transformers` cannot run the cached losses of {VERSION}. Install 5.7 "
        "or later."
    )

losses: Any = import_module("sentence_transformers.sentence_transformer.losses")

SHARES_EVALUATOR = _RELEASE >= (6, 2)
"""Whether rank 0 runs the evaluator with the others' help. Before, each ran all of it."""


def columns_apart() -> AbstractContextManager[Any]:
    """Keep a loss from joining its columns in one forward pass."""
    if _RELEASE < (6, 0):
        return nullcontext()
    merging = import_module("sentence_transformers.base.losses.merged_forward")
    context: AbstractContextManager[Any] = merging.column_merging_disabled()
    return context


@contextmanager
def called_as(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Make `function` a module's forward pass, with no hooks and no compiler around it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)  # MatryoshkaLoss wraps it in turn.

    with replaced(module, "forward", function), replaced(module, "_compiled_call_impl", call):
        yield


class Writes(TorchDispatchMode):
    """Calls `note` with each argument that an operator is about to write to."""

    def __init__(self, note: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._note = note

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for nth, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                self._note(args[nth] if nth < len(args) else kwargs.get(argument.name))
        return op(*args, **kwargs)
