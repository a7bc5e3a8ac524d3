"""Shuffles: of the data before it is split, and of each epoch."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..events import Permutation, Shuffle
from .forwards import Forwards
from .generators import fingerprint
from .journal import Journal
from .loaders import Loaders
from .patching import Call, when_imported, wrap
from .updates import Optimizers

_MOST = 32


class Shuffles:
    def __init__(
        self, journal: Journal, loaders: Loaders, forwards: Forwards, optimizers: Optimizers
    ) -> None:
        self._journal, self._loaders = journal, loaders
        self._forwards, self._optimizers = forwards, optimizers
        self._noted_in = -1
        self._permutations = 0
        for module in (torch, torch.utils.data.dataset):  # The second is `random_split`'s.
            self._watch(module, "randperm", torch.default_generator)
        for owner in (random, random.Random):
            self._watch(owner, "shuffle", random)
            self._watch(owner, "sample", random)
        for numpy in (np.random, np.random.Generator, np.random.RandomState):
            self._watch(numpy, "shuffle", np.random)
            self._watch(numpy, "permutation", np.random)
        # It shuffles through an instance that numpy made before the observer could.
        when_imported("sklearn.model_selection", lambda m: wrap(m, "train_test_split", self._split))

    def _watch(self, owner: Any, name: str, default: Any) -> None:
        def around(original: Call, *args: Any, **kwargs: Any) -> Any:
            own = isinstance(owner, type)
            generator = args[0] if own else kwargs.get("generator") or default
            early = self._is_early() and not isinstance(generator, random.SystemRandom)
            state = fingerprint(generator) if early else ""
            result = original(*args, **kwargs)
            given = next(iter([*args[own:], *kwargs.values()]), ())
            size = len(given) if name in ("shuffle", "sample") else 0
            if name != "sample" or size == len(result):
                self._note(len(result) if result is not None else size, state)
            return result

        wrap(owner, name, around)

    def _split(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        before = fingerprint(np.random)
        parts = original(*args, **kwargs)
        if self._is_early() and fingerprint(np.random) != before:
            self._note(
                sum(part.shape[0] if hasattr(part, "shape") else len(part) for part in parts[:2]),
                before,
            )
        return parts

    def _is_early(self) -> bool:
        return (
            not (self._forwards.backwards or self._loaders.loading) and self._permutations < _MOST
        )

    def _note(self, size: int, state: str) -> None:
        if state and not self._forwards.depth:
            self._permutations += 1
            self._journal.emit(Permutation(self._journal.line(), size, state))
        self._loaders.shuffled |= get_worker_info() is not None
        new = self._noted_in != self._forwards.backwards
        if self._optimizers.exist and new and not self._forwards.depth:
            self._noted_in = self._forwards.backwards
            self._journal.emit(Shuffle(self._journal.line()))
