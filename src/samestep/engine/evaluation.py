"""Evaluation in which every sample counts once, on any layout."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from samestep.arguments import Integers
from samestep.data.batches import to_device
from samestep.data.cut import Layout, cut
from samestep.data.feed import calls_of
from samestep.data.plan import digest
from samestep.data.prefetch import Prefetcher
from samestep.data.source import Request, Source
from samestep.data.step_input import MicroBatch, is_out_of_memory
from samestep.distributed.communicator import Communicator
from samestep.engine.engine import require_loss
from samestep.errors import InputError, raised_on_all_ranks
from samestep.losses.rows import Encoded, assemble, combine, encode
from samestep.losses.terms import Joint, Loss, Mean
from samestep.losses.totals import Result, TermRecorder, Totals, named_terms, on_host
from samestep.modules.wrappers import Modules
from samestep.rng.generators import preserved, seed_all
from samestep.rng.keys import Purpose, key, keys


@dataclass
class Evaluation:
    comm: Communicator
    modules: Modules
    source: Source
    lengths: Integers | None
    layout: Layout
    seed: int = 0
    workers: int = 0
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    label: str = "`evaluate`"

    def run(self, fn: Loss, group_edges: list[int] | None = None) -> Result:
        """`group_edges` divide the dataset into the groups that a `Joint` combines."""
        require_loss(fn)
        size = len(self.source.dataset)
        self.layout = replace(self.layout, least_rows=1)
        if len(set(self.comm.exchange(self.label, (size, digest(self.lengths), self.layout)))) > 1:
            raise raised_on_all_ranks(
                InputError(
                    "The ranks passed `evaluate` different datasets, lengths or limits. "
                    "Pass the whole dataset on every rank; samestep shares it out."
                )
            )
        modules, recorder = self.modules, TermRecorder()
        with preserved(), modules.modes_preserved(), modules.unsynced(), torch.no_grad():
            for root in modules.roots:
                root.eval()
            if isinstance(fn, Joint):
                for start, stop in pairwise(group_edges or [0, size]):
                    self._add_group(fn, start, stop, recorder)
            else:
                self._visit(0, size, partial(self._add_terms, fn, recorder))
        return Totals(self.comm.exchange(f"the end of {self.label}", recorder.read()[0])).result()

    def _add_terms(
        self, fn: Callable[[Any], Any], recorder: TermRecorder, call: MicroBatch, batch: Any
    ) -> None:
        returned = fn(batch)
        if not call.is_filler:
            recorder.add(named_terms({} if returned is None else returned), call.positions)
        elif returned is None or (isinstance(returned, Mapping) and not returned):
            raise InputError(
                "Under FSDP some batches are repeated, so a function that keeps its own results "
                "would count them twice. Return them in a `Collect`, which counts each once."
            )

    def _add_group(self, joint: Joint, start: int, stop: int, recorder: TermRecorder) -> None:
        own = []

        def work(call: MicroBatch, batch: Any) -> None:
            tensors = encode(joint, batch, call.positions)
            if not call.is_filler:
                own.append(Encoded(call.positions, list(map(on_host, tensors))))

        self._visit(start, stop, work)
        pieces = [piece for rank in self.comm.exchange(self.label, own) for piece in rank]
        tensors = [tensor.to(self.modules.device) for tensor in assemble(pieces)[0]]
        seed_all(key(self.seed, Purpose.EVALUATION, Purpose.COMBINE, start))
        with self.autocast():
            value = combine(joint, tensors)
        if self.comm.rank == 0:
            recorder.add({"loss": Mean.from_mean(value.double(), stop - start)}, None)

    def _visit(self, start: int, stop: int, work: Callable[[MicroBatch, Any], None]) -> None:
        """Call `work` on this rank's micro-batches of samples `start:stop`."""
        lengths = None if self.lengths is None else self.lengths[start:stop]
        shares = cut(stop - start, lengths, self.layout)
        calls = calls_of(shares, self.comm.rank, self.modules.in_lockstep)

        def requests() -> Iterator[tuple[MicroBatch, Request]]:
            for call in calls:
                assert call.positions is not None
                indices = start + call.positions
                yield call._replace(positions=indices), self._request(indices)

        # Starting workers for each of a `Joint`'s groups would cost more than it saves.
        workers = self.workers if stop - start == len(self.source.dataset) else 0
        pin = self.modules.device.type == "cuda"
        with closing(Prefetcher(self.source, requests(), workers, pin)) as stream:
            for _ in calls:
                self._work_within_memory(work, *next(stream))

    def _work_within_memory(
        self, work: Callable[[MicroBatch, Any], None], call: MicroBatch, batch: Any
    ) -> None:
        assert call.positions is not None
        try:
            seed_all(key(self.seed, Purpose.EVALUATION, Purpose.MODEL, int(call.positions[0])))
            with self.autocast():
                work(call, to_device(batch, self.modules.device))
            return
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if len(call.positions) == 1 or self.layout.bitwise or self.modules.in_lockstep:
                error.add_note("Evaluate with a smaller `micro_batch` or `micro_tokens`.")
                raise
        for half in np.array_split(call.positions, 2):
            batch = self.source.load(self._request(half))
            self._work_within_memory(work, call._replace(positions=half), batch)

    def _request(self, indices: Integers) -> Request:
        sample_keys = partial(keys, key(self.seed, Purpose.EVALUATION, Purpose.SAMPLE), indices)
        collate_key = key(self.seed, Purpose.EVALUATION, Purpose.COLLATE, int(indices[0]))
        return Request(indices, sample_keys, collate_key)
