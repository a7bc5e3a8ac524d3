"""Runs a loss's own `forward` on embeddings that were computed before, a micro-batch at a time.

The loss gets stand-ins for its columns, and its encoders answer each call with the embeddings of
that column. Whatever else it asks of either stops the run, so any loss is exact or refused.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from samestep.data.batches import tensors_in
from samestep.errors import InputError
from samestep.modules.attributes import Attributes
from samestep.modules.wrappers import distinct
from samestep.sentence_transformers import compat, kinds
from samestep.transformers.compat import replaced

EMBEDDING = "sentence_embedding"

Features = dict[str, Any]
Embed = Callable[[nn.Module, int], Tensor]
"""An encoder's embeddings of a column."""


def refuse(loss: nn.Module, deed: str) -> NoReturn:
    raise InputError(
        f"{type(loss).__name__} {deed}, so it cannot be computed for the whole step from "
        f"micro-batches ({compat.VERSION}). A loss may use its labels, its own modules and "
        f'`model(features)["{EMBEDDING}"]` of unchanged columns. Write any other for a `Run`.'
    )


class _Withheld:
    """Stands for a tensor that only micro-batches have."""

    def __init__(self, loss: nn.Module, name: str) -> None:
        self.refuse = partial(refuse, loss, f'uses "{name}"')

    def _use(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse()

    __getattr__ = __getitem__ = __setitem__ = __len__ = __iter__ = __bool__ = __invert__ = _use
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __neg__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __matmul__ = _use

    @classmethod
    def __torch_function__(cls, _: Any, __: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        items = (
            item for each in given for item in (each if type(each) in (list, tuple) else [each])
        )
        next(item for item in items if type(item) is cls)._use()


class _Column(Features):
    """Of a model's outputs it gets only the sentence embeddings."""

    def __init__(self, loss: nn.Module, features: Features) -> None:
        super().__init__(features)
        self._loss = loss

    def __missing__(self, name: str) -> NoReturn:
        refuse(self._loss, f'uses "{name}"')


class _Guard:
    """A loss that changes an encoder would do so after the embeddings were computed."""

    def __init__(self, loss: nn.Module, encoders: Sequence[nn.Module]) -> None:
        self._loss = loss
        # Not the encoders themselves, whose `forward` MatryoshkaLoss replaces.
        self._modules = [m for each in encoders for m in each.modules() if m is not each]
        self._parameters = [p for each in encoders for p in each.parameters()]
        self._memory = {p.untyped_storage().data_ptr() for p in self._parameters}
        self._is_encoding = False
        self._note()

    def note_write(self, target: Any) -> None:
        for tensor in () if self._is_encoding else tensors_in(target):
            if (
                tensor.layout == torch.strided
                and tensor.untyped_storage().data_ptr() in self._memory
            ):
                refuse(self._loss, "writes to an encoder's weights")

    @contextmanager
    def encoding(self) -> Iterator[None]:
        self.check()
        with replaced(self, "_is_encoding", True):
            yield
        self._note()

    def check(self) -> None:
        for name, *_ in self._attributes.replaced():
            refuse(self._loss, f"changes `{name}` in an encoder")
        if self._marks != self._read_marks():
            refuse(self._loss, "replaces or freezes an encoder's weights")

    def _note(self) -> None:
        self._attributes, self._marks = Attributes(self._modules), self._read_marks()

    def _read_marks(self) -> list[tuple[int, bool]]:
        return [(p.data_ptr(), p.requires_grad) for p in self._parameters]


class Replay:
    def __init__(self, loss: nn.Module, model: nn.Module, columns: Sequence[Features]) -> None:
        """`columns` are those of any batch, for their keys."""
        self.parts = distinct(kinds.parts_of(loss))
        self.encoders = distinct([model, *filter(kinds.is_encoder, self.parts)])
        self.is_theirs = all(kinds.is_encoder(p) or kinds.is_theirs(type(p)) for p in self.parts)
        self._loss = loss
        self._columns = [
            {k: v if isinstance(v, str) else _Withheld(loss, k) for k, v in column.items()}
            for column in columns
        ]

    def __call__(self, embed: Embed, labels: Tensor | None) -> Any:
        """What the loss returns."""
        guard = None if self.is_theirs else _Guard(self._loss, self.encoders)
        with ExitStack() as undo:
            undo.enter_context(self.alone())
            for encoder in self.encoders:
                answer = partial(self._answer, embed, guard, encoder)
                undo.enter_context(compat.called_as(encoder, answer))
            for part in self.parts:
                if kinds.is_cached(part):
                    undo.enter_context(replaced(part, "forward", partial(_cached_forward, part)))
                if isinstance(part, kinds.GUIDED):
                    undo.enter_context(replaced(part, "must_retokenize", False))
            if guard:
                undo.enter_context(compat.Writes(guard.note_write))
            returned = self._loss([_Column(self._loss, each) for each in self._columns], labels)
        if guard:
            guard.check()
        return returned

    @contextmanager
    def alone(self) -> Iterator[None]:
        """The loss as on one process, with a call for each column."""
        with ExitStack() as undo:
            undo.enter_context(compat.columns_apart())
            for part in self.parts:
                if vars(part).get("gather_across_devices"):
                    undo.enter_context(replaced(part, "gather_across_devices", False))
            yield

    def _answer(
        self, embed: Embed, guard: _Guard | None, encoder: nn.Module, *args: Any, **options: Any
    ) -> Features:
        if options or len(args) != 1:
            refuse(self._loss, "passes an encoder more than its features")
        [features] = args
        column = self._column_of(features)
        with guard.encoding() if guard else nullcontext():
            rows = embed(encoder, column)
        # As a model does, it adds to the dict that it was given. A copy has no graph in `no_grad`.
        features[EMBEDDING] = rows.clone()
        answered: Features = features
        return answered

    def _column_of(self, features: Any) -> int:
        given = features if isinstance(features, Mapping) else {}
        for number, column in enumerate(self._columns):
            is_whole = all(given.get(name) is value for name, value in column.items())
            if is_whole and given.keys() <= {*column, EMBEDDING}:
                return number
        refuse(self._loss, "embeds something other than a column of its batch")


def _cached_forward(loss: Any, columns: Sequence[Features], labels: Tensor | None = None) -> Tensor:
    """A cached loss's `calculate_loss`, which holds only a few rows of its scores at once."""
    embeddings = [loss.model(dict(column))[EMBEDDING] for column in columns]
    leaves = [each.detach().requires_grad_() for each in embeddings]
    second: Any = labels
    if isinstance(loss, kinds.GUIDED):
        with torch.no_grad():
            second = [[loss.guide(dict(column))[EMBEDDING]] for column in columns]
    trains = torch.is_grad_enabled()
    value: Tensor = loss.calculate_loss([[leaf] for leaf in leaves], second, with_backward=trains)
    value = value.detach()
    for rows, leaf in zip(embeddings, leaves, strict=True):
        if leaf.grad is not None:
            value = value + ((rows - rows.detach()) * leaf.grad).sum()  # Zero, with that gradient.
    return value
