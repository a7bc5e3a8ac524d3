"""Draws the demo's loss curves, and how far each layout strays from the first."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from samestep.demo.loops import DemoLayout, Outcome

_STYLES = [("#1f2933", "-"), ("#d9480f", "--"), ("#1c7ed6", ":")]
_FLOOR = 1e-9


def draw(outcomes: dict[DemoLayout, dict[str, Outcome]], path: Path) -> None:
    first_layout, first = next(iter(outcomes.items()))
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, len(first), sharex=True, sharey="row")
    for loop, curves, gaps in zip(first, top, bottom, strict=True):
        for (layout, outcome), (colour, dashes) in zip(outcomes.items(), _STYLES, strict=False):
            losses = np.array(outcome[loop].losses)
            steps = np.arange(1, len(losses) + 1)
            curves.plot(steps, losses, dashes, color=colour, label=str(layout))
            if layout != first_layout:
                gap = np.maximum(abs(losses - first[loop].losses), _FLOOR)
                gaps.semilogy(steps, gap, dashes, color=colour)
        curves.set_title(loop)
        gaps.set_xlabel("step")
        gaps.set_ylim(_FLOOR, 1)
        for axes in (curves, gaps):
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
    top[0].set_ylabel("training loss")
    bottom[0].set_ylabel(f"distance from the loss of {first_layout}")
    top[-1].legend(title="processes x micro-batch x accumulation", frameon=False)
    figure.savefig(path, dpi=110)
