"""The lines around each finding. They are read to be shown, and decide nothing."""

import contextlib
import textwrap
import tokenize
from collections.abc import Sequence
from pathlib import Path

from ..findings import CheckResult

_CONTEXT, _WIDEST = 2, 160


def quote_lines(result: CheckResult, folders: Sequence[Path]) -> None:
    for finding in result.findings:
        name, _, number = (finding.where or "").rpartition(":")
        path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if path is None:
            continue
        first = max(int(number) - _CONTEXT, 1)
        with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as file:
            lines = file.read().expandtabs(4).split("\n")[first - 1 : int(number) + _CONTEXT]
            text = textwrap.dedent("\n".join(lines)).rstrip().split("\n")
            finding.source = [(at, line[:_WIDEST]) for at, line in enumerate(text, first)]
