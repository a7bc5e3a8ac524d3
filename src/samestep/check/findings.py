"""What a check concludes."""

from dataclasses import dataclass, field

IN_GRADIENTS = (
    "replica-drift",
    "lost-gradients",
    "clip-order",
    "batch-statistics",
    "coupled-loss",
    "loss-scale",
    "mean-of-means",
    "tail-window",
)
FAULTS = (
    "rank-desync",
    "batch-size",
    "data-coverage",
    "stale-shuffle",
    "empty-denominator",
    *IN_GRADIENTS,
    "scheduler-clock",
    "state-clock",
    "shared-rng",
    "eval-padding",
    "logged-value",
    "step-axis",
    "unexplained",
)
NOTES = (
    "data-order",
    "random-noise",
    "printed-value",
    "unseeded",
    "data-parallel",
    "device-precision",
    "rounding",
)
CAUSES = (*FAULTS, *NOTES)
TIMEOUT = 180.0
"""The seconds without progress after which a run counts as hung."""


@dataclass
class Finding:
    cause: str
    step: int | None
    where: str | None
    evidence: str
    layout: str = ""
    also_on: list[str] = field(default_factory=list)
    fix: str = ""
    accepted: bool = False
    value: str | None = None
    """The name of the logged or printed value that shows it."""
    source: list[tuple[int, str]] = field(default_factory=list)
    """The line of `where` and its neighbours, with their numbers."""

    def is_blamed(self, line: int) -> bool:
        return (self.where or "").endswith(f":{line}")

    @property
    def severity(self) -> str:
        return "fault" if self.cause in FAULTS else "note"


@dataclass
class Curves:
    """One layout's numbers by step, for the charts."""

    layout: str
    rates: list[float]
    differences: dict[int, float]
    layers: list[tuple[str, float]]
    """The parameters whose gradients differ most from the reference's, at the worst step."""
    values: dict[str, dict[int, float]]


@dataclass
class CheckResult:
    command: str
    layouts: list[str]
    steps: int
    findings: list[Finding]
    controls: list[str]
    unchecked: list[str]
    compared: dict[str, int]
    """How many updates of each layout were compared with the reference's."""
    curves: list[Curves]
    floor: float
    tolerance: float

    @property
    def failures(self) -> list[Finding]:
        return [f for f in self.findings if f.severity == "fault" and not f.accepted]

    @property
    def verdict(self) -> str:
        count = len(self.failures)
        accepted = sum(f.accepted and f.severity == "fault" for f in self.findings)
        text = f"{count} fault{'s' * (count > 1)} found" if count else "No fault found"
        text += f", apart from {accepted} accepted," if accepted else ""
        text += f" in {self.steps} update{'s' * (self.steps != 1)} on {', '.join(self.layouts)}."
        if blind := [layout for layout, compared in self.compared.items() if not compared]:
            text += f" Gradients could not be compared on {', '.join(blind)}."
        return text
