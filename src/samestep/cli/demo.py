"""`samestep demo`."""

import os
from pathlib import Path

import click


@click.command()
@click.option(
    "--steps", default=60, type=click.IntRange(min=2), show_default=True, help="Steps a run."
)
@click.option(
    "--dropout",
    default=0.1,
    type=click.FloatRange(0, 1, max_open=True),
    show_default=True,
    help="The model's dropout rate.",
)
@click.option(
    "--picture",
    default="samestep-demo.png",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    show_default=True,
    help="Where to save the curves.",
)
def demo(steps: int, dropout: float, picture: Path) -> None:
    """Train on three layouts, with the usual loop and with samestep."""
    if picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the name must end in .png, .svg or .pdf", param_hint="--picture")
    if not os.access(picture.parent, os.W_OK):
        raise click.BadParameter(f"cannot write in {picture.parent}", param_hint="--picture")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The two-process layout must run on any machine.

    from samestep.demo.comparison import compare

    compare(steps, dropout, picture)
