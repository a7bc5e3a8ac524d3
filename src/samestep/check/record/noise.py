"""Random draws: who shares them, and the controls that take them out of the comparison.

Dropout is turned off. Other noise is still drawn, so the script's generators move as they would,
but the values are replaced by ones that depend on the sample and not on the layout.
"""

import functools
import math
import random
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import get_worker_info

from ..events import Draw
from .forwards import Forwards
from .generators import default_generator, fingerprint, global_generators
from .journal import Journal
from .keyed import distribute, keyed_uniform
from .loaders import Loaders
from .patching import Call, argument, substitute, wrap
from .replay import Replay
from .sketch import row_hashes, tensors_in
from .updates import Optimizers

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
_DRAWS = "rand randn randint rand_like randn_like randint_like bernoulli normal multinomial"
_NUMPY = "rand randn randint integers choice random uniform normal standard_normal binomial beta"
_PYTHON = "random uniform gauss randint randrange choice"
_METHODS = "uniform_ normal_ bernoulli_ exponential_ random_ bernoulli multinomial"
_LIBRARIES = (torch, np.random, random, torch)


class Noise:
    def __init__(
        self, journal: Journal, loaders: Loaders, forwards: Forwards, optimizers: Optimizers
    ) -> None:
        self._journal, self._loaders = journal, loaders
        self._forwards, self._optimizers = forwards, optimizers
        self._replay = Replay(journal)
        self._noted: set[str] = set()
        self._scalars: Counter[str] = Counter()
        self._states: list[str] = []
        self._seed = 0
        self._noisy = self._in_numpy = False
        loaders.after_loading.append(self._rebase)
        forwards.on_first_forward.append(self._at_first_forward)
        for name in _DROPOUTS.split():
            wrap(functional, name, functools.partial(self._dropout, 1, "p", (2, "training")))
        wrap(torch, "dropout", functools.partial(self._dropout, 1, "p", (2, "train")))
        attention = functools.partial(self._dropout, 4, "dropout_p", None)
        wrap(functional, "scaled_dot_product_attention", attention)
        for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            wrap(layer, "forward", self._recurrent)
        for owner, names in ((torch, _DRAWS), (torch.Tensor, _METHODS)):
            for name in names.split():
                wrap(owner, name, functools.partial(self._draw, name))
        self._watch_numpy()
        for name in _PYTHON.split():
            wrap(random, name, self._python)
        self._seeded_at: dict[int, str | None] = {}
        for owner, name, generator in (
            (torch, "manual_seed", torch),
            (torch.random, "manual_seed", torch),
            (np.random, "seed", np.random),
            (random, "seed", random),
        ):
            wrap(owner, name, functools.partial(self._seeding, generator))

    def _seeding(self, generator: Any, original: Call, *args: Any, **kwargs: Any) -> Any:
        if get_worker_info() is None and (line := self._journal.line()):
            self._seeded_at[id(generator)] = line
            if generator is torch and not self._optimizers.exist:
                self._journal.fact("seeded", line)
        return original(*args, **kwargs)

    def _in_dataset(self, values: int, library: Any) -> None:
        if self._loaders.loading:
            # A worker seeds all the global generators from a number that torch's drew.
            source = torch if library and get_worker_info() else library
            self._loaders.seeded_at = self._loaders.seeded_at or self._seeded_at.get(id(source))
            self._loaders.generated |= values > 1 and self._loaders.collating is None
            self._loaders.drew_at = self._loaders.drew_at or self._journal.line()

    def _rebase(self) -> None:
        self._states = [fingerprint(generator) for generator in global_generators()]
        self._seed = torch.initial_seed()

    def _moved(self) -> bool:
        return self._states != [fingerprint(generator) for generator in global_generators()]

    def _at_first_forward(self) -> None:
        # With no DataLoader, what was drawn so far chose the samples, and they are compared.
        if self._keys() and self._seed == torch.initial_seed():
            self._noisy |= self._moved()
        elif self._states and "samples" not in self._noted:
            for name, generator, old in zip(
                _LIBRARIES, global_generators(), self._states, strict=False
            ):
                if fingerprint(generator) != old:
                    self._note("samples", old, name)
        self._rebase()

    def was_noisy(self) -> bool:
        """Whether this micro-batch used noise other than dropout, replaced or not."""
        return self._noisy or (bool(self._states) and self._moved())

    def next_micro_batch(self) -> None:
        self._noisy = False
        self._noted.clear()
        self._scalars.clear()
        self._rebase()

    def _keys(self) -> list[str]:
        """The samples of the micro-batch in progress."""
        training = [forward for forward in self._forwards.recent[-8:] if forward.module]
        traced = [batch for forward in training for batch in forward.batches]
        batches = traced[-1:] or self._loaders.upcoming() or self._loaders.last
        return batches[0].keys if batches else []

    def samples(self) -> int:
        return len(self._keys())

    def rows(self) -> int:
        entered = [len(forward.rows) for forward in self._forwards.recent if forward.entry]
        keys = len(self._keys())
        return min(keys, entered[-1]) if keys and entered else keys or (entered or [0])[-1]

    def _note(self, kind: str, state: str, library: Any) -> None:
        """`library` is the module whose global generator drew, if it was one of those."""
        if not self._forwards.in_backward and torch.is_grad_enabled():
            self._noted.add(kind)
            self._journal.emit(
                Draw(kind, state, self._journal.line(), self._seeded_at.get(id(library)))
            )

    def _note_dropout(self, inputs: Any) -> None:
        if "dropout" not in self._noted and self._optimizers.exist:
            device = next(tensors_in(inputs)).device
            self._note("dropout", fingerprint(default_generator(device)), torch)

    def _dropout(
        self,
        position: int,
        name: str,
        switch: tuple[int, str] | None,
        original: Call,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        rate = argument(args, kwargs, position, name, 0.5 if switch else 0.0)
        if not rate or (switch and not argument(args, kwargs, *switch, True)):
            return original(*args, **kwargs)
        self._note_dropout((args, kwargs))
        if not self._journal.settings.controls:
            return original(*args, **kwargs)
        if position < len(args):
            return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return original(*args, **{**kwargs, name: 0.0})

    def _recurrent(self, original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
        rate = layer.dropout
        if rate and layer.training and layer.num_layers > 1:
            self._note_dropout((args, kwargs))
            layer.dropout = 0.0 if self._journal.settings.controls else rate
        try:
            return original(layer, *args, **kwargs)
        finally:
            layer.dropout = rate

    def _watch_numpy(self) -> None:
        watched, legacy = (substitute(np.random, name) for name in ("Generator", "RandomState"))

        def default_rng(original: Call, seed: Any = None) -> Any:
            generator = original(seed)
            return generator if generator is seed else watched(generator.bit_generator)

        wrap(np.random, "default_rng", default_rng)
        for owner in (np.random, watched, legacy):
            for name in _NUMPY.split():
                wrap(owner, name, self._numpy)

    def _numpy(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        own = bool(args) and isinstance(args[0], np.random.Generator | np.random.RandomState)
        library = None if own else np.random
        if self._in_numpy or not self._in_training():
            drawn = original(*args, **kwargs)
            self._in_dataset(drawn.size if isinstance(drawn, np.ndarray) else 1, library)
            return drawn
        state = fingerprint(args[0] if own else np.random)
        self._in_numpy = True  # One method may call another, as choice does.
        try:
            result = original(*args, **kwargs)
        finally:
            self._in_numpy = False
        if self._keys() or self._forwards.depth:
            self._drew(np.shape(result), state, library)
            return result
        return self._chose(result, np.asarray(result).dtype.kind == "f", state, library)

    def _python(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._in_training() and self._keys():
            self._drew((), fingerprint(random), random)
        self._in_dataset(1, random)
        return original(*args, **kwargs)

    def _drew(self, shape: tuple[int, ...], state: str, library: Any) -> None:
        self._noisy = True
        rows = len(self._keys()) or self.rows() or self._journal.settings.micro_batch
        per_row, looped = shape[:1] == (rows,), False
        if math.prod(shape) == 1:  # One draw for a batch may be shared on purpose; not one per row.
            site = self._journal.site()
            self._scalars[site] += 1
            looped = self._scalars[site] == rows > 1 and not self._forwards.depth
        if (per_row or looped) and "noise" not in self._noted:
            self._note("noise", state, library)

    def _chose(self, drawn: Any, fractional: bool, state: str, library: Any) -> Any:
        """With no DataLoader, a draw outside the model may choose the samples, so it stays."""
        per_row = getattr(drawn, "shape", ())[:1] == (self._journal.settings.micro_batch,)
        if per_row and fractional and "noise" not in self._noted:
            self._note("noise", state, library)
        if "samples" not in self._noted:
            self._note("samples", state, library)
        return self._replay.exchange(drawn)

    def _in_training(self) -> bool:
        optimizers = self._optimizers
        return optimizers.exist and not (self._loaders.loading or optimizers.stepping)

    def _draw(self, name: str, original: Call, *args: Any, **kwargs: Any) -> Any:
        collating, library = self._loaders.collating, None if kwargs.get("generator") else torch
        if collating is not None:
            self._in_dataset(0, library)
        if collating is None and not self._in_training():
            drawn = original(*args, **kwargs)
            self._in_dataset(drawn.numel() if self._loaders.loading else 0, library)
            return drawn
        source, named = next(tensors_in((args, kwargs)), None), kwargs.get("device")
        device = torch.device(getattr(source, "device", "cpu") if named is None else named)
        state = fingerprint(kwargs.get("generator") or default_generator(device))
        result = original(*args, **kwargs)
        if type(result) is not torch.Tensor or not result.numel() or result.is_meta:
            return result
        keys = self._keys() if collating is None else collating
        per_row = result.dim() > 0 and len(result) == (len(keys) or self.rows())
        if collating is None:
            inside = bool(self._forwards.depth or self._forwards.in_backward)
            if not keys and not inside:
                size = self._journal.settings.micro_batch
                if source is None or not name.endswith("_like") or not _is_batch(source, size):
                    return self._chose(result, result.is_floating_point(), state, library)
                if source.grad_fn is None:
                    keys, per_row = row_hashes([source]), True
            if keys and not inside and self._loaders.between_epochs:
                return result  # Probably data being made, for a validation or the next epoch.
            if not torch.is_grad_enabled() and self._forwards.evaluating:
                self._forwards.noisy_inference = True
                return result
            self._drew(tuple(result.shape), state, library)
            if not (per_row or inside or name.endswith("_like") or result.numel() == 1):
                return result
        if not self._journal.settings.controls or (name == "random_" and not result.dim()):
            return result
        uniform = keyed_uniform(result.shape, keys if per_row else [], self._journal.site())
        values = distribute(name, uniform.to(result.device), result, args, kwargs)
        if values is not None:
            result.data.copy_(values)
        return result


def _is_batch(tensor: torch.Tensor, micro_batch: int) -> bool:
    """As opposed to a whole dataset, which a script may make after its optimizer."""
    return tensor.dim() > 0 and (len(tensor) <= micro_batch or tensor.grad_fn is not None)
