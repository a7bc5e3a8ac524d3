"""State that changes outside the optimizer: the weights, averages of them, and buffers.

A few tensors of each kind are compared from one backward pass to the next. Once one has moved, its
uses are followed, to find the line that moves it.
"""

import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from ..events import Buffers, Moved
from .forwards import Forwards
from .journal import Journal
from .marks import mark, unmark_all
from .patching import unobserved
from .sketch import tensors_in
from .updates import Optimizers

_UPDATES, _SEARCHED_UPDATES, _MOST = 12, 4, 8
_Key = tuple[str, str]


def _is_plain(tensor: Any) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


def _excerpt(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // 4096 + 1].to("cpu", torch.complex128).real.nan_to_num()


def _digest(tensor: torch.Tensor) -> int:
    return hash(_excerpt(tensor).numpy().tobytes())


class _Uses:
    """Finds the use after which a tensor was different, or else its last use."""

    def __init__(self, journal: Journal, tensor: torch.Tensor) -> None:
        self._journal, self._tensor = journal, weakref.ref(tensor)
        self.digest, self._address = _digest(tensor), tensor.data_ptr()
        self._changed = False
        self.where: str | None = None
        mark(tensor, self)

    def __call__(self, name: str, args: tuple[Any, ...], result: Any) -> None:
        tensor = self._tensor()
        if self._changed or tensor is None:
            return
        self._changed = _digest(tensor) != self.digest
        results = [each for each in tensors_in(result) if each.layout == torch.strided]
        if self._changed or (results and not results[0].grad_fn):
            self.where = self._journal.line()
        for alias in results:
            if not alias.requires_grad and alias.data_ptr() == self._address:
                mark(alias, self)


class State:
    def __init__(self, journal: Journal, forwards: Forwards, optimizers: Optimizers) -> None:
        self._journal, self._optimizers = journal, optimizers
        self._averages: list[weakref.ref[torch.Tensor]] = []
        self._digests: dict[_Key, set[int]] = {}
        self._uses: dict[_Key, list[_Uses]] = {}
        self._lines: dict[_Key, str | None] = {}
        self._updates = self._searched = 0
        self._fresh = False
        if journal.settings.controls:
            optimizers.before_update.append(self._stop_following)
            optimizers.after_update.append(functools.partial(unobserved, self._after_update))
            forwards.on_first_forward.append(functools.partial(unobserved, self._note_buffers))

    @property
    def _active(self) -> bool:
        return 0 < self._updates < _UPDATES

    def before_backward(self) -> None:
        self._stop_following()
        if self._active:
            unobserved(self._compare)

    def after_backward(self) -> None:
        if self._active and (unknown := [k for k, line in self._lines.items() if line is None]):
            tensors = unobserved(self._tensors)
            for key in unknown:
                self._uses[key] = [
                    unobserved(_Uses, self._journal, t) for t in tensors.get(key, [])
                ]

    def _stop_following(self) -> None:
        if self._uses:
            unmark_all(lambda listener: isinstance(listener, _Uses))

    def _after_update(self, number: int) -> None:
        self._updates, self._fresh, self._uses = number, True, {}
        if self._active:
            self._digests["weights", ""] = set(map(_digest, self._weights()))

    def _compare(self) -> None:
        gone = any(average() is None for average in self._averages)
        due = self._searched != self._updates and self._updates in (1, 3)
        if (gone or due) and self._updates <= _SEARCHED_UPDATES:
            self._searched, self._averages = self._updates, list(map(weakref.ref, self._search()))
        elif gone:
            self._averages = []
        for key, tensors in self._tensors().items():
            digests, earlier = set(map(_digest, tensors)), self._digests.get(key)
            self._digests[key] = digests
            if earlier and digests - earlier and earlier - digests:
                lines = (
                    uses.where for uses in self._uses.get(key, []) if uses.digest not in digests
                )
                self._lines[key] = self._lines.get(key) or next(filter(None, lines), None)
                self._journal.emit(Moved(*key, self._lines[key]))
        self._uses = {}

    def _tensors(self) -> dict[_Key, list[torch.Tensor]]:
        averages = [tensor for alive in self._averages if (tensor := alive()) is not None]
        found = {("weights", ""): self._weights(), ("average", ""): averages}
        return found | {("buffer", name): [buffer] for name, buffer in self._buffers()}

    def _weights(self) -> list[torch.Tensor]:
        every = [p for g in self._optimizers.groups for p in g.parameters if _is_plain(p)]
        every = sorted((p for p in every if p.requires_grad), key=lambda p: p.dim() < 2)
        return every[:: len(every) // _MOST + 1]

    def _buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """One of each name and kind of layer. Those that are not saved are caches."""
        seen = set()
        for model in self._optimizers.models:
            for path, layer in model.named_modules():
                for name, buffer in () if isinstance(layer, _NormBase) else layer._buffers.items():
                    saved = name not in getattr(layer, "_non_persistent_buffers_set", ())
                    if saved and _is_plain(buffer) and (type(layer), name) not in seen:
                        seen.add((type(layer), name))
                        yield f"{path}.{name}".lstrip("."), buffer

    def _note_buffers(self) -> None:
        if self._fresh and self._active:
            self._fresh = False
            if sizes := {name: float(_excerpt(b).norm()) for name, b in self._buffers()}:
                self._journal.emit(Buffers(sizes))

    def _search(self) -> list[torch.Tensor]:
        """Tensors that resemble one of the weights, wherever the script keeps them."""
        weight = next((p for p in self._weights() if p.numel() > 1 and p.any()), None)
        if weight is None:
            return []
        owned = [p for group in self._optimizers.groups for p in group.parameters]
        taken = {t.data_ptr() for p in owned for t in (p, p.grad) if _is_plain(t) and t is not None}
        kinds, wanted, found = (torch.Tensor, torch.nn.Parameter), _excerpt(weight), []
        for tensor in [each for each in gc.get_objects() if type(each) in kinds]:
            alike = _is_plain(tensor) and tensor.shape == weight.shape and tensor.grad_fn is None
            if alike and tensor.is_floating_point() and tensor.data_ptr() not in taken:
                found.append(tensor)
        return [t for t in found if torch.cosine_similarity(_excerpt(t), wanted, 0) > 0.8][:_MOST]
