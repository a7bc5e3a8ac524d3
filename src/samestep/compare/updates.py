"""Compares two records, update by update."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.compare.jumps import Finding, Gaps, signed_gaps
from samestep.compare.log import Floats
from samestep.record import files

# A rate may be kept in float32, and a resumed schedule may compute it another way.
_SETTINGS_TOLERANCE = 2e-6
_LEAST_LOSS_BY_NORM = 1e-2


class PairedUpdates:
    """The updates that both runs have recorded, matched by their step and their turn in it."""

    def __init__(self, a: files.Rows, b: files.Rows) -> None:
        self._uneven: tuple[int, int, int] | None = None
        if not np.array_equal(a["step"], b["step"]):
            self._uneven = _first_uneven(a, b)
            _, ours, theirs = np.intersect1d(_turns(a), _turns(b), return_indices=True)
            a, b = a[ours], b[theirs]
        self.a, self.b = a, b
        self.steps: NDArray[np.int64] = a["step"].astype(np.int64)
        self._finite = [np.isfinite(rows["loss"] + rows["norm"]) for rows in (a, b)]

    def gaps(self) -> list[Gaps]:
        """For each learner."""
        both = self._finite[0] & self._finite[1]
        learners = np.unique(self.a["learner"][both])
        return [
            self._gaps(
                f"loss of learner {learner + 1}" if len(learners) > 1 else "loss",
                np.flatnonzero(both & (self.a["learner"] == learner)),
            )
            for learner in learners
        ]

    def _gaps(self, name: str, own: NDArray[Any]) -> Gaps:
        norms = self.a["norm"][own], self.b["norm"][own]
        of_norms = signed_gaps(*norms)
        turned = np.linalg.norm(self.a["sketch"][own] - self.b["sketch"][own], axis=1)
        # The direction of a gradient that is zero but for rounding counts for as little as it.
        weight = np.abs(signed_gaps(np.minimum(*norms), np.zeros(len(own))))
        # A loss such as a policy gradient's is zero but for rounding.
        least = _LEAST_LOSS_BY_NORM * float(np.median(norms[0][:8]))
        return Gaps(
            name,
            self.steps[own],
            signed_gaps(self.a["loss"][own], self.b["loss"][own], least),
            np.hypot(of_norms, np.nan_to_num(turned) * weight),
            has_directions=bool(np.isfinite(turned).any()),
            stretch=np.abs(of_norms),
            sizes=self.a["size"][own].astype(np.float64),
        )

    def first_other_samples(self) -> tuple[str, int, str, str] | None:
        """The column and the first step whose checksums are known and differ, and those two."""
        found = []
        for column in ("indices", "contents"):
            ours, theirs = self.a[column], self.b[column]
            if step := self._first(flags := (ours != theirs) & (ours != 0) & (theirs != 0)):
                found.append((column, step, f"{ours[flags][0]:08x}", f"{theirs[flags][0]:08x}"))
        return min(found, key=lambda each: each[1], default=None)

    def findings(self) -> Iterator[Finding]:
        """What no rounding changes, and so shows however far the runs have drifted."""
        if self._uneven:
            at, ours, theirs = self._uneven
            yield Finding(at, True, f"In step {at:,}, A makes {ours} updates and B {theirs}.")
        is_idle = [rows["learner"] == files.NO_UPDATE for rows in (self.a, self.b)]
        if step := self._first(is_idle[0] != is_idle[1]):
            yield Finding(step, True, f"Only one of the runs makes an update in step {step:,}.")
        both = ~is_idle[0] & ~is_idle[1]
        if step := self._first(both & (self._finite[0] != self._finite[1])):
            yield Finding(step, False, f"At step {step:,} only one run's update is finite.")
        elif both.any() and not self._finite[0][both][-1]:
            yield Finding(None, False, "Both runs end on a loss or gradient that is not finite.")
        yield from self._settings(both & self._finite[0] & self._finite[1])

    def _settings(self, counts: NDArray[np.bool_]) -> Iterator[Finding]:
        for nth, name in enumerate(files.SETTINGS):
            ours, theirs = (rows["settings"][:, nth].astype(float) for rows in (self.a, self.b))
            yield from self._other(f"`{name}` is", ours, theirs, counts & differ(ours, theirs))
        ours, theirs = self.a["clip_norm"], self.b["clip_norm"]
        binds = np.minimum(ours, theirs) < np.minimum(self.a["norm"], self.b["norm"])
        yield from self._other("`clip_norm` is", ours, theirs, counts & binds & (ours != theirs))
        if counts.any():
            # Runs may differ in tensors that the loss never uses, but not in when that changes.
            ours, theirs = (rows["trainable"].astype(int) for rows in (self.a, self.b))
            flags = np.zeros_like(counts)
            for learner in np.unique(self.a["learner"][counts]):
                own = counts & (self.a["learner"] == learner)
                flags |= own & (ours - theirs != (ours - theirs)[own][0])
            yield from self._other("the trainable tensors number", ours, theirs, flags)

    def _other(self, what: str, ours: Any, theirs: Any, flags: Any) -> Iterator[Finding]:
        if step := self._first(flags):
            at = flags.argmax()
            text = f"At step {step:,}, {what} {ours[at]:.6g} in A and {theirs[at]:.6g} in B."
            yield Finding(step, True, text)

    def _first(self, flags: NDArray[np.bool_]) -> int | None:
        return int(self.steps[flags.argmax()]) if flags.any() else None


def differ(ours: Floats, theirs: Floats) -> NDArray[np.bool_]:
    """For a setting at each step. One that has decayed to nothing has no digits left."""
    size = np.nan_to_num(np.maximum(np.abs(ours), np.abs(theirs)))
    allowed = _SETTINGS_TOLERANCE * np.maximum(size, 0.1 * size.max(initial=0))
    found: NDArray[np.bool_] = np.abs(ours - theirs) > allowed
    return found


def _turns(rows: files.Rows) -> NDArray[np.int64]:
    steps = rows["step"].astype(np.int64)
    return (steps << 24) + np.arange(len(steps)) - np.searchsorted(steps, steps)


def _first_uneven(a: files.Rows, b: files.Rows) -> tuple[int, int, int] | None:
    """The first step in which they made different numbers of updates, and those numbers."""
    (steps, ours), (others, theirs) = (np.unique(r["step"], return_counts=True) for r in (a, b))
    common, own, other = np.intersect1d(steps, others, True, True)
    if not (flags := ours[own] != theirs[other]).any():
        return None
    at = flags.argmax()
    return int(common[at]), int(ours[own[at]]), int(theirs[other[at]])
