"""One run, or a comparison, as an HTML file that needs no network and runs no script."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from samestep.compare import report
from samestep.compare.log import Curve, read_log
from samestep.compare.stored import TIMING, StoredRun
from samestep.compare.verdict import OTHER, Comparison
from samestep.errors import InputError

# B is drawn thinner and on top, because curves that agree hide each other.
_STYLES = ({"color": "#56b4e9", "linewidth": 2.2}, {"color": "#b3261e", "linewidth": 0.8})
_MOST_BINS, _MOST_PLOTS, _FEW_POINTS = 300, 24, 30
_LEAST_DISTANCE, _LARGEST = 1e-9, 1e300


class Plot(NamedTuple):
    image: str
    caption: str


def to_html(result: Comparison) -> str:
    step = result.step if result.status == OTHER else None
    return _rendered(
        {"A": result.a, "B": result.b},
        step,
        title=report.headline(result),
        status=result.status,
        evidence=report.evidence(result),
        distances=list(_distances(result, step)),
        table=("What differs", ("", "", "A", "B"), report.difference_rows(result.differences)),
        notes=result.notes,
    )


def one_to_html(run: StoredRun) -> str:
    table = "What it is", (), report.fact_rows(run)
    empty: dict[str, Any] = {"status": None, "evidence": [], "distances": [], "notes": []}
    return _rendered({"": run}, None, title=report.summary(run), table=table, **empty)


def _rendered(runs: dict[str, StoredRun], step: int | None, **parts: Any) -> str:
    has_logs = all(run.log.curves for run in runs.values())
    curves = {label: _curves(run, has_logs=has_logs) for label, run in runs.items()}
    names = list(dict.fromkeys(name for own in curves.values() for name in own))
    names.sort(key=lambda name: not name.endswith("loss"))
    plots = [
        _plot(name, {label: own.get(name) for label, own in curves.items()}, step)
        for name in names[:_MOST_PLOTS]
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    paths = {label: run.path for label, run in runs.items() if label}
    left_out = names[_MOST_PLOTS:]
    return environment.from_string(source).render(
        paths=paths, plots=plots, left_out=left_out, **parts
    )


def _curves(run: StoredRun, *, has_logs: bool) -> dict[str, Curve]:
    found = run.log.curves if has_logs else run.recorded_curves() | run.log.curves
    with suppress(InputError):  # Nothing rests on it.
        timing = read_log(run.path / TIMING).curves.items()
        found = found | {f"time/{n}": curve for n, curve in timing if n.endswith("per_second")}
    return found


def _distances(result: Comparison, step: int | None) -> Iterator[Plot]:
    for gaps in result.gaps[:_MOST_PLOTS]:
        what = "gradient" if gaps.has_directions else "gradient's norm"
        curves = {
            label: None if own is None else Curve(gaps.steps, np.maximum(own, _LEAST_DISTANCE))
            for label, own in (("loss", gaps.loss), (what, gaps.gradient))
        }
        caption = (
            f"The relative distance of the runs' {gaps.name}. Rounding starts low and grows from "
            f"what is there; a change jumps. Equal values are drawn at {_LEAST_DISTANCE:.0e}."
        )
        yield _plot(caption, curves, step, is_distance=True)


def _plot(
    caption: str, curves: dict[str, Curve | None], step: int | None, *, is_distance: bool = False
) -> Plot:
    figure = Figure(figsize=(9 if is_distance else 4.5, 2.6))
    axes: Axes = figure.add_axes(
        (0.08, 0.17, 0.9, 0.76) if is_distance else (0.16, 0.17, 0.8, 0.76)
    )
    axes.set(xlabel="step", yscale="log" if is_distance else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    for (label, curve), style in zip(curves.items(), _STYLES, strict=False):
        if curve is not None:
            steps, values = _thinned(curve)
            own: Any = style | {"linewidth": 1} if is_distance or not label else style
            marker = "o" if len(steps) <= _FEW_POINTS else None
            size = 2 + 1.5 * own["linewidth"]
            axes.plot(steps, values, label=label, marker=marker, markersize=size, **own)
    if step:
        axes.axvline(step, color="#666666", linestyle="--", linewidth=1)
    if any(curves):
        axes.legend(frameon=False)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # Of a curve with no finite value, say.
        figure.savefig(file, format="svg", metadata={"Date": None})
    return Plot("data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode(), caption)


def _thinned(curve: Curve) -> Curve:
    """Each stretch's least and largest value, so that no spike is lost."""
    steps, values = curve.steps, curve.values.clip(-_LARGEST, _LARGEST)
    if len(steps) <= 2 * _MOST_BINS:
        return Curve(steps, values)
    starts = np.linspace(0, len(steps), _MOST_BINS, endpoint=False).astype(int)
    extremes = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    return Curve(steps[starts].repeat(2), np.stack(extremes, axis=1).ravel())
