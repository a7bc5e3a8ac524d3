"""Runs the demo and prints what it found."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from samestep.demo.loops import DemoLayout, Outcome, train_both
from samestep.demo.picture import draw
from samestep.distributed.launch.launcher import launch

LAYOUTS = [DemoLayout(1, 32, 1), DemoLayout(1, 8, 4), DemoLayout(2, 4, 4)]


def compare(steps: int, dropout: float, picture: Path) -> None:
    console = Console(highlight=False, markup=False)
    console.print(
        f"Training a small transformer, with dropout {dropout:g}, on Python's own manual: {steps} "
        "steps of 32 paragraphs.\n"
        "A layout is processes x micro-batch x accumulation. All three are the same experiment."
    )
    outcomes = {}
    for layout in LAYOUTS:
        console.print(f"  training on {layout} ...")
        if layout.processes == 1:
            outcomes[layout] = train_both(layout, steps, dropout)
        else:
            outcomes[layout] = launch(
                train_both, layout, steps, dropout, processes=layout.processes
            )
    console.print(_table(outcomes))
    draw(outcomes, picture)
    console.print(f"The curves are in {picture}", soft_wrap=True)


def _table(outcomes: dict[DemoLayout, dict[str, Outcome]]) -> Table:
    first = outcomes[LAYOUTS[0]]
    table = Table("loop", "layout", box=box.SIMPLE)
    for heading in ("last loss", f"weights off {LAYOUTS[0]}", "tokens/s", "speed"):
        table.add_column(heading, justify="right")
    for loop, reference in first.items():
        for layout, both in outcomes.items():
            losses, weights, speed = both[loop]
            apart = (weights - reference.weights).norm() / reference.weights.norm()
            table.add_row(
                loop,
                str(layout),
                f"{losses[-1]:.6f}",
                "-" if layout == LAYOUTS[0] else f"{apart:.1e}",
                f"{speed:,.0f}",
                f"{speed / both['usual loop'].tokens_per_second:.2f}x",
            )
        table.add_section()
    return table
