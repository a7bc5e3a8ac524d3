"""`samestep check` for a test suite."""

import io
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from rich.console import Console

from samestep.check.errors import CheckError
from samestep.check.experiment import check
from samestep.check.findings import TIMEOUT
from samestep.check.layouts import parse_layouts
from samestep.check.report.terminal import show

__all__ = ["CheckError", "assert_layout_invariant"]


def assert_layout_invariant(
    command: Sequence[str | os.PathLike[str]],
    layouts: str | Sequence[str],
    *,
    steps: int | None = None,
    accept: Collection[str] = (),
    timeout: float = TIMEOUT,
    cwd: str | os.PathLike[str] | None = None,
    constants: Mapping[str, object] | None = None,
    network: bool = False,
) -> None:
    """Fail unless a training script means the same on every layout.

        assert_layout_invariant(
            ["train.py", "--batch-size={micro_batch}", "--accum={accumulation}"],
            "1x12x1,1x3x4,2x3x2",
        )

    The arguments are those of `samestep check`, with `constants` for `--set`; the script runs in
    `cwd`. A fault raises `AssertionError` with the whole report, and a check that could not be made
    raises `CheckError`. A passing check prints its report, which says what was not checked.
    """
    __tracebackhide__ = True
    if isinstance(command, str):
        raise CheckError('Give the command as a list of words, as in ["train.py", "--lr=0.1"].')
    result = check(
        [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in command],
        parse_layouts(layouts if isinstance(layouts, str) else ",".join(layouts)),
        steps=steps,
        accept=[accept] if isinstance(accept, str) else accept,
        timeout=timeout,
        cwd=None if cwd is None else Path(cwd),
        constants=[f"{name}={value}" for name, value in (constants or {}).items()],
        network=network,
        announce=print,
        growth=False,
    )
    text = io.StringIO()
    show(result, Console(file=text, width=100, color_system=None))
    if result.failures:
        raise AssertionError(text.getvalue())
    print(text.getvalue())
