"""One update of a plan's step, as the engine takes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samestep.data.batches import to_device
from samestep.data.feed import Feed
from samestep.data.step_input import MicroBatch
from samestep.noise.draws import Draws, Rows
from samestep.noise.rules import Rules
from samestep.rng import seeds
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose


class PlannedStep:
    """A `StepInput`. `update` says which of the step's updates it is; a framework's is 0."""

    def __init__(self, feed: Feed, number: int, update: int, label: str) -> None:
        self.feed = feed
        self.number = number
        self.label = label
        cut = feed.step(number)
        samples, self.is_cut = cut.samples, cut.is_cut
        self.size = len(samples.indices) if samples.lengths is None else int(samples.lengths.sum())
        self.is_audited = False
        """Whether the audit is running now."""
        self.update = update
        self.draws: Draws | None = None
        """Those of the latest micro-batch, if noise is keyed by sample."""
        self._lengths = samples.lengths

    @property
    def combine_key(self) -> int:
        return seeds.combine(self.feed.plan.seed, self.number, self.update)

    def samples(self) -> list[int]:
        return self.feed.plan.samples(self.number)

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        tuner = self.feed.tuner
        return tuner.timed(self._micro_batches()) if tuner else self._micro_batches()

    def _micro_batches(self) -> Iterator[tuple[MicroBatch, Any]]:
        for index, micro_batch in enumerate(self.feed.step(self.number).calls):
            batch = self.feed.on_device(self.number, index)
            self.seed_model(micro_batch)
            yield micro_batch, batch

    def on_device(self, batch: Any, rows: int) -> Any:
        """A collated batch of `rows` samples, as the loss takes it."""
        return to_device(batch, self.feed.device)

    def seed_model(self, micro_batch: MicroBatch) -> None:
        assert micro_batch.positions is not None
        first = int(micro_batch.positions[0])
        feed, positions = self.feed, micro_batch.positions
        seed_all(seeds.model(feed.plan.seed, self.number, first, self.update))
        if feed.keys_by_sample:
            rows = Rows(
                feed.plan.seed, Purpose.MODEL, self.number, self.update, positions, self._lengths
            )
            self.draws = Draws(feed.source.rules, rows)
            if feed.layout.packing:
                self.draws.placement = feed.placement(self.number, micro_batch.ordinal)

    def take_rules(self, rules: Rules) -> None:
        self.feed.take_rules(rules)

    @contextmanager
    def auditing(self) -> Iterator[None]:
        """Wraps the audit, whose batches come from `on_device` and belong to no cut."""
        self.is_audited = True
        try:
            yield
        finally:
            self.is_audited = False

    def end(self) -> None:
        seed_all(seeds.body(self.feed.plan.seed, self.number, max(self.update, 1)))

    def keep_groups_apart(self) -> None:
        self.feed.keep_groups_apart()
        self.is_cut = self.feed.step(self.number).is_cut

    def shrink(self, ordinal: int) -> None:
        self.feed.shrink(self.number, ordinal)
        self.is_cut = self.feed.step(self.number).is_cut
