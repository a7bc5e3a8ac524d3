"""The `samestep` command."""

from samestep.cli.commands import main

__all__ = ["main"]
