"""The result as one HTML file that needs no network and runs no script."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..findings import CheckResult

_STYLES = (("#444444", "o"), ("#0072b2", "s"), ("#d55e00", "^"), ("#009e73", "D"), ("#cc79a7", "v"))


def _axes(label: str) -> Axes:
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()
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
    figure, file = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    figure.savefig(file, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _differences(result: CheckResult) -> str | None:
    if not any(curves.differences for curves in result.curves):
        return None
    axes, bottom = _axes("relative difference"), result.floor / 30
    for index, curves in enumerate(result.curves):
        if curves.differences:
            shown = {step: max(value, bottom) for step, value in curves.differences.items()}
            _plot(axes, index, curves.layout, shown)
    axes.set_yscale("log")
    axes.axhline(result.tolerance, color="#666666", linestyle="--", linewidth=1, label="tolerance")
    axes.axhspan(bottom / 2, result.floor, color="#e4e4e4", label="rounding floor")
    axes.set_ylim(bottom=bottom / 2)
    return _image(axes)


def _rates(result: CheckResult) -> str:
    axes = _axes("learning rate")
    for index, curves in enumerate(result.curves):
        _plot(axes, index, curves.layout, dict(enumerate(curves.rates, 1)))
    axes.set_ylim(0, 1.1 * max(rate for c in result.curves for rate in c.rates) or 1)
    return _image(axes)


def to_html(result: CheckResult) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = environment.from_string(source)
    return template.render(result=result, differences=_differences(result), rates=_rates(result))
