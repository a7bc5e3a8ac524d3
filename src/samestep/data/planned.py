"""One update of a plan's step, as the engine takes it."""

from typing import Any

from samestep.data.batches import to_device
from samestep.data.feed import Feed
from samestep.data.step_input import MicroBatch
from samestep.rng.generators import seed_all
from samestep.rng.keys import Purpose, key


class StepShare:
    """This rank's share of one update of a step."""

    def __init__(self, feed: Feed, number: int, update: int, learner: str) -> None:
        self._feed = feed
        self._number = number
        self._update = update
        self.label = f'step {number} (update of "{learner}")'
        samples = feed.step(number).samples
        self.size = len(samples.indices) if samples.lengths is None else int(samples.lengths.sum())

    @property
    def calls(self) -> list[MicroBatch]:
        return self._feed.step(self._number).calls

    @property
    def combine_key(self) -> int:
        return key(self._feed.plan.seed, Purpose.COMBINE, self._number, self._update)

    def start_pass(self) -> None:
        """Nothing to do: every call is keyed."""

    def batch(self, index: int) -> Any:
        feed, positions = self._feed, self.calls[index].positions
        assert positions is not None
        batch = to_device(feed.batch(self._number, index), feed.device)
        seed_all(key(feed.plan.seed, Purpose.MODEL, self._number, int(positions[0]), self._update))
        return batch

    def shrink(self, ordinal: int) -> None:
        self._feed.shrink(self._number, ordinal)
