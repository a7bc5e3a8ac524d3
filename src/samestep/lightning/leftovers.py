"""Keeps one update of a step from using a value that an earlier one's loss has left behind.

A GAN often stores its generated batch for the second loss. Here it would be the last
micro-batch's, and nothing else shows that: the second loss is the same for every cut of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from samestep.data.batches import leaves_in
from samestep.engine.audit.variables import Variables
from samestep.errors import InputError
from samestep.lightning.losses import users_function
from samestep.lightning.steps import LightningStepInput
from samestep.losses.terms import Loss
from samestep.modules.attributes import Attributes


class _Withheld:
    """Takes the place of such a tensor or number, and raises when it is used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"`{self._name}` was set by a loss that ran once for each micro-batch, so it holds the "
            "last one's values only. Compute it again in the loss that needs it, or return it as a "
            "term or a `Collect`. Noise that two losses share is drawn in the dataset or in "
            "`on_after_batch_transfer`. A cache is made before the step."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "to":  # Libraries look for these in any object.
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __iter__ = __len__ = __float__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __le__ = __ge__ = __abs__ = __round__ = _refuse
    __bool__ = __format__ = _refuse

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        given += [item for each in given if type(each) in (list, tuple) for item in each]
        next(each for each in given if isinstance(each, cls))._refuse()


class Leftovers:
    """Those of the open step."""

    def __init__(self) -> None:
        self._held: list[tuple[Variables, dict[Any, Any], Any, Any]] = []

    @contextmanager
    def watching(self, module: Any, loss: Loss, step: LightningStepInput) -> Iterator[None]:
        """Wraps a loss's passes. It covers the module's attributes and the loss's variables."""
        variables = Variables([users_function(loss)])
        before = Attributes([module, variables.mirror])
        yield
        if not step.is_cut:
            return
        variables.read()
        for name, store, key, _ in list(before.replaced()):
            value = store[key]
            if any(isinstance(leaf, Tensor | np.ndarray | float) for leaf in leaves_in(value)):
                store[key] = _Withheld(name.removeprefix("SimpleNamespace."))
                self._held.append((variables, store, key, value))
        variables.write()

    def give_back(self) -> None:
        """Hooks may look at them, as they may under automatic optimization."""
        while self._held:
            variables, store, key, value = self._held.pop()
            variables.read()
            if isinstance(store.get(key), _Withheld):
                store[key] = value
                variables.write()
