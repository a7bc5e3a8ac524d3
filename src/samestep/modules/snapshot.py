"""All that a pass may change and a repeated pass must undo."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from samestep.modules.attributes import Attributes, restore_tensor
from samestep.modules.buffers import Buffers
from samestep.modules.compat import MetricUpdates
from samestep.modules.wrappers import Modules


class Snapshot:
    """The modules' buffers and attributes, those of other `owners`, and the values of `tensors`.

    While it is entered, it also saves any torchmetrics object just before that takes an update,
    wherever the object is kept. Unless it is `thorough`, it passes over torch's own modules,
    and if it `trusts_libraries`, over most of other libraries' too.
    """

    def __init__(
        self,
        modules: Modules,
        owners: Iterable[Any] = (),
        tensors: Iterable[Tensor] = (),
        *,
        thorough: bool = False,
        trusts_libraries: bool = False,
    ) -> None:
        self.buffers = Buffers(modules)
        own = modules.likely_stateful if trusts_libraries else modules.custom
        own = modules.unwrapped if thorough else own
        self.attributes = Attributes([*own, *owners], thorough=thorough)
        self._modules = modules
        # The alias keeps the memory that `tensor.data = ...` would replace.
        self._tensors = [(each, each.detach(), each.detach().clone()) for each in tensors]
        self._metrics: dict[int, Attributes] = {}
        self._first_hook = RemovableHandle.next_id

    def __enter__(self) -> Self:
        MetricUpdates.install()
        MetricUpdates.listeners.append(self._note_metric)
        return self

    def __exit__(self, *_: object) -> None:
        MetricUpdates.listeners.remove(self._note_metric)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        with self:
            yield
        self.restore()

    def restore(self) -> None:
        self._modules.reshard()
        if RemovableHandle.next_id != self._first_hook and any(self.attributes.replaced()):
            # transformers adds hooks on first need, and notes that in an attribute.
            for module in self._modules.all:
                for hooks in (module._forward_hooks, module._forward_pre_hooks):
                    for number in [n for n in hooks if n >= self._first_hook]:
                        del hooks[number]
        self.attributes.restore()
        for metric in self._metrics.values():
            metric.restore()
        self.buffers.restore()
        for tensor, alias, saved in self._tensors:
            if tensor.data_ptr() != alias.data_ptr():
                tensor.data = alias
            restore_tensor(alias, saved)

    def _note_metric(self, metric: Any) -> None:
        if id(metric) not in self._metrics:
            self._metrics[id(metric)] = Attributes([metric], thorough=True)
