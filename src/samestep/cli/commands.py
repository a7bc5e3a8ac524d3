"""The subcommands. They import torch only when they run, so `--help` is instant."""

import click

from samestep.cli.check import check
from samestep.cli.compare import compare
from samestep.cli.demo import demo
from samestep.cli.plan import plan


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="samestep")
def main() -> None:
    """Make a PyTorch training step mean one thing on any layout."""


main.add_command(check)
main.add_command(compare)
main.add_command(demo)
main.add_command(plan)
