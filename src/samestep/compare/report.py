"""A comparison in words, for the terminal and the page, and as JSON."""

import json
from itertools import groupby, pairwise
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from samestep.check.report.terminal import literal
from samestep.compare.differences import Difference, Stages, facts_of
from samestep.compare.stored import SECTIONS, StoredRun
from samestep.compare.verdict import OTHER, SAME, UNKNOWN, Comparison

Row = tuple[str, ...]

_VERDICTS = {SAME: "same", OTHER: "different", UNKNOWN: "unknown"}
_STYLES = {SAME: "bold green", OTHER: "bold red", UNKNOWN: "bold yellow"}
_ROWS_OF_A_SECTION = 8
_LONGEST_VALUE = 160


def headline(result: Comparison) -> str:
    if result.status == UNKNOWN:
        return "Cannot tell whether these are the same experiment."
    if result.status == OTHER:
        return f"Another experiment{f', from step {result.step:,}' if result.step else ''}."
    how = "differ by rounding alone" if result.first_difference is not None else "are equal"
    scope = "" if result.a.has_record and result.b.has_record else ", as far as logs can show"
    return f"The same experiment{scope}: the numbers of {result.a.last_step:,} steps {how}."


def evidence(result: Comparison) -> list[str]:
    lines = [finding.text for finding in result.findings]
    first = result.first_difference
    # A baseline at step 0 shows other weights before any update can.
    if first is not None and (result.status != OTHER or max(first, 1) < (result.step or 0)):
        how = ", by no more than rounding could" * (result.status == OTHER)
        lines.append(f"The numbers first differ at step {first:,}{how}.")
    for gaps in result.gaps if result.status == SAME and first is not None else ():
        is_gradient = gaps.has_directions and gaps.gradient is not None
        own: Any = gaps.gradient if is_gradient else gaps.loss
        name = gaps.name.replace("loss", "gradient", 1) if is_gradient else gaps.name
        lines.append(
            f"The {name} differs by {own[0]:.0e} at step {gaps.steps[0]:,} and by {own.max():.0e} "
            "at most, with no jump that rounding does not explain."
        )
    if result.status == SAME and result.drifted_at:
        lines.append(
            f"From step {result.drifted_at:,} on they have drifted too far for a small change to "
            "show. But their code, modules, `config` or else arguments, optimizer settings, the "
            "values that the loss reads and the samples that were checked are the same to the end."
        )
    return lines


def shown(value: Any) -> str:
    if isinstance(value, Stages):
        return "; ".join(f"{shown(each)} from step {step:,}" for step, each in value.items())
    text = ", ".join(map(shown, value)) if isinstance(value, list) else str(value)
    text = "none" if value is None or not text else text
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def difference_rows(differences: list[Difference], most: int | None = None) -> list[Row]:
    rows: list[Row] = []
    for section, group in groupby(differences, lambda each: each.section):
        own = [(section, name, shown(a), shown(b)) for _, name, a, b in group]
        rows += own[:most]
        if most and len(own) > most:
            rows.append((section, f"and {len(own) - most} more", "", ""))
    return rows


def fact_rows(run: StoredRun) -> list[Row]:
    return [
        (section, name, shown(value))
        for section in SECTIONS
        for name, value in facts_of(run, section, {0} if section == "scheduler" else None).items()
        if section == "config" or value not in (None, False, [])
    ]


def summary(run: StoredRun) -> str:
    planned = "".join(f" of {shown(steps)}" for steps in run.values("plan", "steps")[-1:])
    state = {True: "ended at", False: "is going or was stopped, at", None: "is at"}[run.has_ended]
    return f"{run.path} {state} step {run.last_step:,}{planned}."


def show(result: Comparison, console: Console) -> None:
    parts: list[RenderableType] = [Text(headline(result), _STYLES[result.status])]
    parts += map(literal, evidence(result))
    rows = difference_rows(result.differences, _ROWS_OF_A_SECTION)
    header = ("What differs", "", f"A: {result.a.path}", f"B: {result.b.path}")
    parts += [Text(), _table(header, rows)] if rows else []
    if result.notes:
        parts += [Text(), *(literal(note, "dim") for note in result.notes)]
    _print(parts, console)


def show_one(run: StoredRun, console: Console) -> None:
    curves = run.log.curves or run.recorded_curves()
    rows: list[Row] = [
        (name, _bars(values), f"{values[0]:.4g}", f"{values[-1]:.4g}")
        for name, (_, values) in curves.items()
    ]
    parts: list[RenderableType] = [literal(summary(run), "bold")]
    parts += [Text(), _table(("", "", "first", "last"), rows)] if rows else []
    _print(parts, console)


def _bars(values: Any, width: int = 32) -> str:
    """A curve in one line."""
    edges = [len(values) * n // min(width, len(values)) for n in range(min(width, len(values)) + 1)]
    pieces = [own[own == own] for a, b in pairwise(edges) if len(own := values[a:b])]
    means = [float((own / len(own)).sum()) if len(own) else None for own in pieces]
    known = [each / 2 for each in means if each is not None] or [0.0]
    low, span = min(known), max(known) - min(known) or 1.0
    return "".join(" " if m is None else "▁▂▃▄▅▆▇█"[round((m / 2 - low) / span * 7)] for m in means)


def _table(header: Row, rows: list[Row]) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(literal(title), overflow="fold")
    for row in rows:
        table.add_row(*map(literal, row))
    return table


def _print(parts: list[RenderableType], console: Console) -> None:
    with console.capture() as captured:
        console.print(Group(*parts))
    # Neither a name from a log nor the bars may fail on a terminal that lacks their characters.
    text = "".join(line.rstrip() + "\n" for line in captured.get().splitlines())
    console.file.write(text.encode(console.encoding, "replace").decode(console.encoding))


def to_json(result: Comparison) -> str:
    """These fields are promised; others may join them."""
    return _dumped(
        {
            "verdict": _VERDICTS[result.status],
            "status": result.status,
            "step": result.step,
            "first_difference": result.first_difference,
            "drifted_at": result.drifted_at,
            "evidence": evidence(result),
            "differences": [each._asdict() for each in result.differences],
            "notes": result.notes,
            "runs": [_described(result.a), _described(result.b)],
        }
    )


def one_to_json(run: StoredRun) -> str:
    return _dumped({"runs": [_described(run)]})


def _described(run: StoredRun) -> dict[str, Any]:
    own = {"path": str(run.path), "last_step": run.last_step, "has_ended": run.has_ended}
    return own | {section: facts_of(run, section) for section in SECTIONS}


def _dumped(document: dict[str, Any]) -> str:
    return json.dumps({"format": 1} | document, indent=2) + "\n"
