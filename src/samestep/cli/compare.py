"""`samestep compare`."""

import os
import traceback
from pathlib import Path

import click

from samestep.errors import InputError

_RUN = click.Path(path_type=Path, readable=False)
_FILE = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)


class _Failure(click.ClickException):
    exit_code = 2


@click.command()
@click.argument("first", metavar="RUN_A", type=_RUN)
@click.argument("second", metavar="[RUN_B]", type=_RUN, required=False)
@click.option("--json", "json_path", type=_FILE, help="Write the result as JSON.")
@click.option("--report", type=_FILE, help="Write a self-contained HTML page with the curves.")
def compare(first: Path, second: Path | None, json_path: Path | None, report: Path | None) -> None:
    """Say whether two runs are the same experiment.

    \b
    samestep compare runs/a runs/b --report page.html

    The exit status is 0 if they differ by rounding alone, 1 if by more, and 2 if it cannot tell.
    Given one run, it plots it.
    """
    from samestep.check.report.terminal import without_controls

    try:
        runs = list(filter(None, (first, second)))
        for path in filter(None, (json_path, report)):
            _require_writable(path, runs)
        status = _compare(runs, json_path, report)
    except (InputError, OSError) as error:
        raise _Failure(without_controls(str(error))) from None
    except KeyboardInterrupt:
        raise _Failure("Interrupted.") from None
    except Exception:
        # Python's own status for this would be 1, which here means another experiment.
        problem = f"The comparison itself failed:\n{traceback.format_exc()}"
        raise _Failure(without_controls(problem)) from None
    raise SystemExit(status)


def _require_writable(path: Path, runs: list[Path]) -> None:
    if not os.access(path.absolute().parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only.")
    for run in (run.resolve() for run in runs):
        own = ("metrics.jsonl", "timing.jsonl", "_record", "checkpoints")
        if any(path.resolve().is_relative_to(run / name) for name in own):
            raise InputError(f"{path} belongs to the run, and would be lost. Choose another name.")


def _compare(paths: list[Path], json_path: Path | None, page_path: Path | None) -> int:
    from rich.console import Console

    from samestep.compare import report, verdict
    from samestep.compare.stored import read_run

    runs = list(map(read_run, paths))
    result = verdict.compare(*runs) if len(runs) == 2 else None
    if result:
        report.show(result, Console())
    else:
        report.show_one(runs[0], Console())
    if json_path:
        text = report.to_json(result) if result else report.one_to_json(runs[0])
        json_path.write_text(text, encoding="utf-8")
    if page_path:
        from samestep.compare import page

        text = page.to_html(result) if result else page.one_to_html(runs[0])
        page_path.write_text(text, encoding="utf-8", errors="replace")
    return result.status if result else 0
