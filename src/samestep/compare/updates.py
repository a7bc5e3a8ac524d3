"""Compares two records, update by update."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samestep.compare.jumps import Finding, Gaps, signed_gaps
from samestep.compare.log import Floats
from samestep.record import files

# A rate may be kept in float32, and a resumed schedule may compute it another way.
_SETTINGS_TOLERANCE = 2e-6
_LEAST_LOSS_BY_NORM = 1e-2
_LEAST_EDIT = 1e-6
"""Weights that a loop moves for an evaluation, and back, keep some rounding."""


class PairedUpdates:
    """The updates that both runs have recorded, matched by their step and their turn in it."""

    def __init__(self, a: files.Rows, b: files.Rows, name_of: Callable[[int], str]) -> None:
        self._name_of = name_of
        self._uneven: tuple[int, int, int] | None = None
        if not np.array_equal(a["step"], b["step"]):
            self._uneven = _first_uneven(a, b)
            _, ours, theirs = np.intersect1d(_turns(a), _turns(b), return_indices=True)
            a, b = a[ours], b[theirs]
        self.a, self.b = a, b
        self.steps: NDArray[np.int64] = a["step"].astype(np.int64)
        self._learners = np.setdiff1d(a["learner"], [files.NO_UPDATE])
        self._finite = [np.isfinite(rows["loss"] + rows["norm"]) for rows in (a, b)]

    def gaps(self) -> list[Gaps]:
        """For each learner."""
        both = self._finite[0] & self._finite[1]
        places = (np.flatnonzero(both & (self.a["learner"] == each)) for each in self._learners)
        return [self._gaps(f"loss{self._whose(own[0])}", own) for own in places if len(own)]

    def first_unequal(self) -> int | None:
        """The first step whose loss or norm differs in any bit."""
        flags = (self.a["loss"] != self.b["loss"]) | (self.a["norm"] != self.b["norm"])
        return self._first(flags & self._finite[0] & self._finite[1])

    def is_cut_alike(self, step: int) -> bool:
        """Whether that step and the one before had the same limits in both runs."""
        own = (self.steps == step) | (self.steps == step - 1)
        return np.array_equal(self.a["limits"][own], self.b["limits"][own])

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

    def last_known_contents(self) -> int:
        """The last step whose samples both runs have a checksum of; or 0."""
        return int(self.steps[(self.a["contents"] != 0) & (self.b["contents"] != 0)].max(initial=0))

    def findings(self, *, has_same_order: bool) -> Iterator[Finding]:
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
        yield from self._settings(both & self._finite[0] & self._finite[1], has_same_order)
        for learner in self._learners:
            own = np.flatnonzero(both & (self.a["learner"] == learner))
            yield from self._resets(own)
            yield from self._edits(own)

    def _settings(self, counts: NDArray[np.bool_], has_same_order: bool) -> Iterator[Finding]:
        for nth, name in enumerate(files.SETTINGS):
            ours, theirs = (rows["settings"][:, nth].astype(float) for rows in (self.a, self.b))
            least, most, marked = (
                counts & differ(np.nan_to_num(ours[:, n]), np.nan_to_num(theirs[:, n]))
                for n in (files.LEAST, files.MOST, files.MARKED)
            )
            if step := self._first(flags := least | most | marked):
                at = int(flags.argmax())
                text = f"At step {step:,}, `{name}`{self._whose(at)} is {_span(ours[at])} in"
                if least[at] or most[at]:
                    yield Finding(step, True, f"{text} A and {_span(theirs[at])} in B.")
                    continue
                is_sure = has_same_order and self.a["trainable"][at] == self.b["trainable"][at]
                yield of_other_parameters(step, f"{text} both runs", is_sure=is_sure)
                if not is_sure and (step := self._first(least | most)):
                    yield Finding(step, True, f"At step {step:,}, `{name}` has other values in B.")
        ours, theirs = self.a["clip_norm"], self.b["clip_norm"]
        binds = np.minimum(ours, theirs) < np.minimum(self.a["norm"], self.b["norm"])
        yield from self._other("`clip_norm`{} is", ours, theirs, counts & binds & (ours != theirs))
        if counts.any():
            # Runs may differ in tensors that the loss never uses, but not in when that changes.
            ours, theirs = (rows["trainable"].astype(int) for rows in (self.a, self.b))
            flags = np.zeros_like(counts)
            for learner in np.unique(self.a["learner"][counts]):
                own = counts & (self.a["learner"] == learner)
                flags |= own & (ours - theirs != (ours - theirs)[own][0])
            yield from self._other("the trainable tensors{} number", ours, theirs, flags)

    def _resets(self, own: NDArray[Any]) -> Iterator[Finding]:
        own = own[(self.a["trainable"][own] > 0) & (self.b["trainable"][own] > 0)]
        ours, theirs = (np.diff(rows["stateful"][own].astype(int)) < 0 for rows in (self.a, self.b))
        if (flags := ours != theirs).any():
            at, which = own[1 + flags.argmax()], "A" if ours[flags.argmax()] else "B"
            text = f"At step {self.steps[at]:,}, the optimizer{self._whose(at)} has lost its state"
            yield Finding(int(self.steps[at]), True, f"{text} in {which} alone.")

    def _edits(self, own: NDArray[Any]) -> Iterator[Finding]:
        """A decay is steady. A clamp is not, and may bind in only one of two twins."""
        own = own[np.isfinite(self.a["edited"][own] + self.b["edited"][own])]
        both = np.stack([self.a["edited"][own], self.b["edited"][own]])
        flags = both.max(0) > np.maximum(1.5 * both.min(0), _LEAST_EDIT)
        is_steady = np.isclose(both[:, :-1], both[:, 1:], 0.1, _LEAST_EDIT / 10).all(0)
        for is_proof, found in ((True, flags[:-1] & is_steady), (False, flags & ~both.all(0))):
            if found.any():
                at, (ours, theirs) = own[found.argmax()], both[:, found.argmax()]
                yield Finding(
                    int(self.steps[at]),
                    is_proof,
                    f"Before step {self.steps[at]:,}'s update, the weights{self._whose(at)} are "
                    f"changed outside the optimizer by {ours:.2g} in A and {theirs:.2g} in B.",
                )

    def _other(self, what: str, ours: Any, theirs: Any, flags: Any) -> Iterator[Finding]:
        """`what` has a place for the learner."""
        if step := self._first(flags):
            at = flags.argmax()
            what = what.format(self._whose(at))
            text = f"At step {step:,}, {what} {ours[at]:.6g} in A and {theirs[at]:.6g} in B."
            yield Finding(step, True, text)

    def _whose(self, at: int) -> str:
        return f" of `{self._name_of(self.a['learner'][at])}`" * (len(self._learners) > 1)

    def _first(self, flags: NDArray[np.bool_]) -> int | None:
        return int(self.steps[flags.argmax()]) if flags.any() else None


def of_other_parameters(step: int | None, text: str, *, is_sure: bool) -> Finding:
    """The record knows a parameter by its place in the model."""
    if is_sure:
        return Finding(step, True, f"{text}, but some parameters have another value in B.")
    why = "The models do not list the same parameters in turn, so those cannot be matched."
    return Finding(step, False, f"{text}, but perhaps not for the same parameters. {why}")


def _span(setting: Floats) -> str:
    least, most = (f"{setting[each]:.6g}" for each in (files.LEAST, files.MOST))
    return "none" if least == "nan" else least if least == most else f"{least} to {most}"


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
