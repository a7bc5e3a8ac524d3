"""What is known to follow the cut, and whether that stops the run."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from samestep.errors import InputError, raised_on_all_ranks, warn

COUPLED, WRONG_COUNT, PADDING = "coupled loss", "wrong count", "padding"
SIDE_EFFECT, OWN_GENERATOR, BATCH_NORM = "side effect", "own generator", "BatchNorm"
UNTIED = "untied noise"
PASSED, UNDECIDED = "passed", "not audited: "
# Mistakes of the loop, which are wrong on any cut and so are no outcomes of the audit.
UNSAVED_STATE, STEPPED_TWICE, NO_OPTIMIZER = "unsaved state", "stepped twice", "no optimizer"
_ACCEPTABLE = (
    *(COUPLED, WRONG_COUNT, PADDING, SIDE_EFFECT, OWN_GENERATOR, BATCH_NORM),
    *(UNSAVED_STATE, STEPPED_TWICE, NO_OPTIMIZER),
)

MIXING = (
    'For Mixup or CutMix, draw each sample\'s partner in the dataset: see "Mixing samples" in '
    "docs/noise.md."
)


class Finding(NamedTuple):
    outcome: str
    """As `run.audits` spells it."""
    message: str = ""
    step_is: str = "cut into micro-batches"

    @property
    def is_fault(self) -> bool:
        return self.outcome not in (PASSED, BATCH_NORM) and not self.outcome.startswith(UNDECIDED)


def undecided(reason: str) -> Finding:
    return Finding(
        UNDECIDED + reason,
        f"the audit could not tell whether its loss follows the cut: {reason.rstrip('.')}. Compare "
        "a few steps at two micro-batch sizes yourself; `audit=False` silences this.",
    )


def side_effect(things: str, line: str) -> Finding:
    return Finding(
        SIDE_EFFECT,
        f"the forward pass has a side effect ({line}): it changes {things} once for each "
        "micro-batch, so the run would depend on the layout. Make that change between steps, "
        "after the update.",
    )


def how_to_accept(name: str) -> str:
    return f'To put up with it, pass `accept=["{name}"]`.'


def accepted_outcomes(accept: Any) -> frozenset[str]:
    names = [accept] if isinstance(accept, str) or not isinstance(accept, Iterable) else accept
    names = list(names)
    if unknown := [name for name in names if name not in _ACCEPTABLE]:
        raise InputError(f"`accept` holds {unknown[0]!r:.60}. Pass a list of: {list(_ACCEPTABLE)}.")
    return frozenset(names)


class Findings:
    """Those of one engine so far. Every rank holds the same."""

    def __init__(self, accept: Collection[str], *, is_main: bool) -> None:
        self.accept = accept
        self.outcome: str | None = None
        """The gravest."""
        self._is_main = is_main
        self._open: list[Finding] = []
        self._settled: dict[str, Finding] = {}

    def add(self, finding: Finding) -> None:
        if finding.outcome not in self._settled and finding not in self._open:
            is_quiet = finding.outcome == PASSED or finding.outcome in self.accept
            if is_quiet:
                self._settled[finding.outcome] = finding
            else:
                self._open.append(finding)
        self._choose_outcome()

    def note(self, finding: Finding) -> None:
        """Count it among the outcomes, with no warning."""
        self._settled.setdefault(finding.outcome, finding)
        self._choose_outcome()

    def has(self, outcome: str) -> bool:
        return outcome in self._settled or any(each.outcome == outcome for each in self._open)

    def _choose_outcome(self) -> None:
        known = [*self._open, *self._settled.values()]
        known.sort(key=lambda f: (not f.is_fault, f.outcome != BATCH_NORM, f.outcome == PASSED))
        self.outcome = known[0].outcome

    def suppose(self, finding: Finding) -> None:
        """Let it stand in until an audit has come to something."""
        self.outcome = self.outcome or finding.outcome

    def stop_on_fault(self, title: str) -> None:
        """Call it for a step that is cut: one that is not is right as it is."""
        for finding in self._open:
            if finding.is_fault:
                message = f"{title} is {finding.step_is}, but {finding.message}"
                if finding.outcome in _ACCEPTABLE:
                    message += f" {how_to_accept(finding.outcome)}"
                raise raised_on_all_ranks(InputError(f"{message} No weight was changed."))

    def warn_once(self, title: str) -> None:
        """Call it after a pass has run, so that a loss that is broken gives its error alone."""
        self.stop_on_fault(title)
        while self._open:
            finding = self._open.pop(0)
            self._settled[finding.outcome] = finding
            if self._is_main:
                warn(f"{title} is {finding.step_is}, and {finding.message}")
