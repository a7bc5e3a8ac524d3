"""The result as one HTML file that needs no network and runs no script."""

import base64
import io
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..findings import IN_GRADIENTS, CheckResult, Finding

_STYLES = (("#444444", "o"), ("#0072b2", "s"), ("#d55e00", "^"), ("#009e73", "D"), ("#cc79a7", "v"))


class Plot(NamedTuple):
    image: str
    caption: str


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(8, 2.6), layout="constrained").subplots()
    axes.set(xlabel="update", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plot(axes: Axes, index: int, name: str, points: dict[int, float]) -> None:
    colour, marker = _STYLES[index % len(_STYLES)]
    # Hollow markers of falling size, because curves that agree lie on top of each other.
    size = max(3, 9 - 2.5 * index) if len(points) <= 60 else 0
    style = {"marker": marker, "markersize": size, "markerfacecolor": "none", "linewidth": 1}
    axes.plot(list(points), list(points.values()), color=colour, label=name, **style)  # type: ignore[arg-type]


def _image(axes: Axes) -> str:
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure, file = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _differences(result: CheckResult, layouts: list[str]) -> Plot | None:
    shown = [(i, c) for i, c in enumerate(result.curves) if c.differences and c.layout in layouts]
    if not shown:
        return None
    axes, bottom = _axes("relative difference"), result.floor / 30
    for index, curves in shown:
        points = {step: max(value, bottom) for step, value in curves.differences.items()}
        _plot(axes, index, curves.layout, points)
    axes.set_yscale("log")
    axes.axhline(result.tolerance, color="#666666", linestyle="--", linewidth=1, label="tolerance")
    axes.axhspan(bottom / 2, result.floor, color="#e4e4e4", label="rounding floor")
    axes.set_ylim(bottom=bottom / 2)
    caption = (
        "Each gradient, before clipping, against the reference's for the same weights and samples."
    )
    return Plot(_image(axes), caption)


def _curves(name: str, curves: dict[str, dict[int, float]]) -> Plot | None:
    if not any(curves.values()):
        return None
    axes = _axes("")
    axes.set_ylabel(name, parse_math=False)
    for index, (layout, points) in enumerate(curves.items()):
        _plot(axes, index, layout, points)
    return Plot(_image(axes), f"Each layout's {name} by update.")


def _plot_for(finding: Finding, result: CheckResult) -> Plot | None:
    """The plot in which the finding can be seen, if there is one."""
    layouts = [finding.layout, *finding.also_on]
    if finding.cause == "scheduler-clock":
        return _curves(
            "learning rate", {c.layout: dict(enumerate(c.rates, 1)) for c in result.curves}
        )
    if finding.value is not None:
        return _curves(
            finding.value, {c.layout: c.values.get(finding.value, {}) for c in result.curves}
        )
    differing = [c.layout for c in result.curves if c.layers and c.layout in layouts]
    if finding.cause in (*IN_GRADIENTS, "state-clock", "unexplained"):
        return _differences(result, differing)
    return (
        _differences(result, layouts)
        if finding.cause == "rounding" and not result.failures
        else None
    )


def to_html(result: CheckResult) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    plots = [_plot_for(finding, result) for finding in result.findings]
    return environment.from_string(source).render(result=result, plots=plots)
