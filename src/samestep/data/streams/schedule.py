"""What is known of a stream's steps: those that a run has read. Steps count from 0 here."""

import base64
import zlib
from array import array
from typing import Any, NamedTuple

import numpy as np

from samestep.arguments import Integers
from samestep.data.ramp import Ramp
from samestep.data.schedule import Span
from samestep.errors import InputError


class Formed(NamedTuple):
    """A step. Its indices number the records in the order that the run takes them."""

    span: Span
    lengths: Integers | None
    sources: list[dict[str, float]]
    """What each has given through this step."""
    position: dict[str, Any]
    """All that it takes to form this step again. JSON-ready."""


class StreamSchedule:
    def __init__(self, ramp: Ramp, steps: int, *, counts_samples: bool, has_lengths: bool) -> None:
        self._steps = steps
        self.has_lengths = has_lengths
        self._ramp = ramp if counts_samples else None
        self.formed: dict[int, Formed] = {}
        self._samples, self._tokens = array("q", [0]), array("q", [0])

    def steps_before(self, epoch: int) -> int:
        """For a framework, which must know an epoch's length: all steps are in the first."""
        return epoch * self._steps

    def spans(self, step: int) -> list[Span]:
        if step not in self.formed:
            raise InputError(f"The records of step {step + 1:,} are not held, as in any stream.")
        return [self.formed[step].span]

    def lengths_of(self, indices: Any) -> Integers:
        indices = np.asarray(indices, np.int64)
        found: Integers = np.zeros_like(indices)
        for span, lengths, *_ in self.formed.values():
            assert lengths is not None
            inside = (span.start <= indices) & (indices < span.start + len(lengths))
            found[inside] = lengths[indices[inside] - span.start]
        return found

    def add(self, step: int, formed: Formed) -> None:
        self.formed[step] = formed
        del self._samples[step + 1 :], self._tokens[step + 1 :]
        self._samples.append(self._samples[step] + len(formed.span.indices))
        tokens = 0 if formed.lengths is None else int(formed.lengths.sum())
        self._tokens.append(self._tokens[step] + tokens)

    def samples_before(self, step: int) -> int:
        return self._ramp.total(step) if self._ramp else self._known(self._samples, step)

    def tokens_before(self, step: int) -> int:
        return self._known(self._tokens, step)

    def dump_totals(self, step: int) -> str:
        """A few bytes for each earlier step, since a schedule may ask for any."""
        both = np.diff([self._samples[: step + 1], self._tokens[: step + 1]])
        return base64.b64encode(zlib.compress(both.astype("<u4").tobytes(), 1)).decode()

    def load_totals(self, text: str) -> None:
        both = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u4").reshape(2, -1)
        self._samples, self._tokens = (array("q", [0, *row.cumsum().tolist()]) for row in both)

    def _known(self, totals: "array[int]", step: int) -> int:
        if step >= len(totals):
            raise InputError(
                f"The total through step {step:,} follows the stream's records, and a run has "
                f"read only {len(totals) - 1:,} steps. Ask for steps that have begun. For a "
                "schedule's end, add up the steps' budgets, or count in steps."
            )
        return totals[step]
