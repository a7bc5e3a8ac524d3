"""Consecutive samples of an evaluation, as the engine takes them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samestep.data.batches import to_device
from samestep.data.prefetch import Prefetcher, Workers
from samestep.data.source import Request, Source, evaluation_request, seed_evaluation
from samestep.data.step_input import MicroBatch
from samestep.devices.accelerator import has_streams
from samestep.errors import SamestepError
from samestep.noise.draws import Draws
from samestep.rng import seeds


class EvaluatedGroup:
    """A `StepInput` that is run once. After `shrink` it goes on where it stopped.

    The positions of its micro-batches are dataset indices.
    """

    size = 1

    def __init__(
        self,
        source: Source,
        start: int,
        calls: list[MicroBatch],
        *,
        label: str,
        is_cut: bool,
        can_shrink: bool,
        seed: int,
        keys_by_sample: bool,
        workers: Workers,
        device: torch.device,
    ) -> None:
        self.label = label
        self.is_cut = is_cut
        self.combine_key = seeds.evaluation_combine(seed, start)
        self.draws: Draws | None = None
        self._source = source
        self._can_shrink = can_shrink
        self._seed = seed
        self._is_keyed = keys_by_sample
        self._device = device
        shifted = (call._replace(positions=start + np.asarray(call.positions)) for call in calls)
        requests = ((call, self._request(call)) for call in shifted)
        self._stream = Prefetcher(source, requests, workers, has_streams(device))
        self._left = len(calls)
        self._halves: list[MicroBatch] = []
        self._latest = MicroBatch(0, None)

    def samples(self) -> list[int]:
        return list(map(int, np.asarray(self._latest.positions)))

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        while self._halves or self._left:
            if self._halves:
                self._latest = self._halves.pop()
                batch = self._source.load(self._request(self._latest))
            else:
                self._left -= 1
                self._latest, batch = next(self._stream)
            indices = np.asarray(self._latest.positions)
            self.draws = seed_evaluation(self._seed, indices, keys_by_sample=self._is_keyed)
            yield self._latest, to_device(batch, self._device)

    def shrink(self, ordinal: int) -> None:
        samples = self.samples()
        if len(samples) == 1 or not self._can_shrink:
            fix = "Evaluate with a smaller `micro_batch` or `micro_tokens`."
            raise SamestepError(
                f"A micro-batch of {len(samples)} sample(s) ran out of memory in {self.label}. "
                + (f"Shorten sample {samples[0]}." if len(samples) == 1 else fix)
            )
        halves = np.array_split(np.array(samples), 2)
        self._halves += [self._latest._replace(positions=half) for half in reversed(halves)]

    def end(self) -> None:
        """An evaluation leaves the generators as it found them."""

    def close(self) -> None:
        self._stream.close()

    def _request(self, call: MicroBatch) -> Request:
        assert call.positions is not None
        return evaluation_request(self._seed, call.positions, keys_by_sample=self._is_keyed)
