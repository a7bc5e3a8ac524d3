"""Moves running statistics as if one process had run all groups, rank after rank.

The ranks hold consecutive groups and start from the same statistics. What a rank ends with is a
known share of that start plus its own groups' part, so no layer has to be hooked.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from samestep.devices.transfers import Reader, upload
from samestep.engine.norm.layers import name_of, share_kept, tracking_layers
from samestep.errors import InputError, raised_on_all_ranks
from samestep.modules.wrappers import Modules


class Reading(NamedTuple):
    values: NDArray[Any]
    """Each layer's means and then its variances."""
    calls: list[int]
    momenta: list[float | None]


class Chain:
    """Make it before the rank's micro-batches."""

    def __init__(self, modules: Modules) -> None:
        self._modules = modules
        self._layers = tracking_layers(modules)
        self._widths = [2 * len(layer.running_mean) for layer in self._layers]
        self._before = self._copy()

    def read(self, reader: Reader, then: Callable[[Reading], None]) -> None:
        def arrive(*read: torch.Tensor) -> None:
            self._start = self._reading(*read[:2])
            then(self._reading(*read[2:]))

        reader.add([*self._before, *self._copy()], arrive)

    def read_now(self) -> tuple[Reading, Reading]:
        """The statistics when it was made, and now."""
        ends: list[Reading] = []
        self.read(reader := Reader(), ends.append)
        reader.read()
        return self._start, ends[0]

    def kept(self, end: Reading) -> NDArray[np.float64]:
        """For each value, the share of the start that is left in it."""
        before = self._start.calls
        calls = np.subtract(end.calls, before).tolist()
        return np.repeat(list(map(share_kept, end.momenta, before, calls)), self._widths)

    @torch.no_grad()
    def join(self, ends: Sequence[Reading]) -> None:
        """Give the layers the statistics of all ranks' groups, from each rank's reading."""
        start = self._start
        first = start.values.astype(np.float64)
        values, counts = first, np.array(start.calls)
        for end in ends:
            calls = np.subtract(end.calls, start.calls)
            self._require_counted(start, end, calls)
            kept = list(map(share_kept, end.momenta, counts.tolist(), calls.tolist()))
            # A plain average gives a rank's groups less weight once others have come before.
            scales = [
                (own / (count + call) if momentum is None and call else 1.0)
                for momentum, own, count, call in zip(
                    end.momenta, end.calls, counts, calls, strict=True
                )
            ]
            added = (end.values - self.kept(end) * first) * np.repeat(scales, self._widths)
            values, counts = np.repeat(kept, self._widths) * values + added, counts + calls
        statistics, device = self._statistics(), self._before[0].device
        joined = upload(torch.from_numpy(values).to(self._before[0].dtype), device)
        torch._foreach_copy_(statistics, joined.split([len(each) for each in statistics]))
        counters = [layer.num_batches_tracked for layer in self._layers]
        torch._foreach_copy_(counters, upload(torch.from_numpy(counts), device).unbind())

    def _require_counted(self, start: Reading, end: Reading, calls: NDArray[Any]) -> None:
        moved = np.repeat(calls == 0, self._widths) & (np.abs(end.values - start.values) > 0)
        if moved.any():
            layer = np.repeat(np.arange(len(calls)), self._widths)[moved.argmax()]
            raise raised_on_all_ranks(
                InputError(
                    f"The BatchNorm layer `{name_of(self._layers[layer], self._modules)}` moves "
                    "its running statistics but not `num_batches_tracked`, so those of several "
                    "processes cannot be put in order. Add 1 to it in each call, as torch's do."
                )
            )

    def _statistics(self) -> list[torch.Tensor]:
        return [each for layer in self._layers for each in (layer.running_mean, layer.running_var)]

    def _copy(self) -> tuple[torch.Tensor, torch.Tensor]:
        values = torch.cat(self._statistics()).detach()
        counters = torch.stack([layer.num_batches_tracked for layer in self._layers])
        return values.to(torch.promote_types(values.dtype, torch.float32)), counters

    def _reading(self, values: torch.Tensor, counters: torch.Tensor) -> Reading:
        momenta = [layer.momentum for layer in self._layers]
        return Reading(values.numpy(force=True), counters.tolist(), momenta)
