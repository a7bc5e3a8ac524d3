"""`samestep check`."""

import contextlib
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from samestep.check.errors import CheckError
from samestep.check.findings import CAUSES, TIMEOUT, CheckResult
from samestep.check.layouts import TrialLayout, parse_layouts, telling_layouts

_FILE = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)


class _Failure(click.ClickException):
    exit_code = 2


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Rejoin layouts that the shell split at the spaces after their commas."""
        for index in range(args.index("--") if "--" in args else len(args)):
            if args[index].startswith("--layouts"):
                at = index + ("=" not in args[index])
                while at + 1 < len(args) and args[at].endswith(",") and args[at + 1][:1].isdigit():
                    args[at : at + 2] = [args[at] + args[at + 1]]
                break
        return super().parse_args(ctx, args)


@click.command(cls=_Command, context_settings={"allow_interspersed_args": False})
@click.option(
    "--layouts",
    metavar="A,B,...",
    help="Each is processes x micro-batch x accumulation. The first is the reference.",
)
@click.option("--batch-size", type=int, metavar="N", help="Pick layouts for this global batch.")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    metavar="N",
    help="Stop each run after N updates.  [default: into the second epoch, if that is near]",
)
@click.option(
    "--set",
    "constants",
    multiple=True,
    metavar="NAME=VALUE",
    help="Give a constant of the script this value, placeholders filled in. May be repeated.",
)
@click.option("--network", is_flag=True, help="Let the trials open connections of their own.")
@click.option(
    "--accept",
    type=click.Choice(CAUSES),
    multiple=True,
    metavar="CAUSE",
    help="Report this cause, but do not fail on it. May be repeated.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="How long a run may make no progress.",
)
@click.option("--json", "json_path", type=_FILE, help="Write the findings as JSON.")
@click.option("--report", type=_FILE, help="Write a self-contained HTML report.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def check(
    layouts: str | None,
    batch_size: int | None,
    steps: int | None,
    constants: tuple[str, ...],
    network: bool,
    accept: tuple[str, ...],
    timeout: float,
    json_path: Path | None,
    report: Path | None,
    command: tuple[str, ...],
) -> None:
    """Say why a script trains differently on another layout.

    \b
    samestep check --layouts 1x12x1,1x3x4,2x3x2 -- \\
        train.py --batch-size {micro_batch} --accum {accumulation}

    In COMMAND, {processes}, {micro_batch}, {accumulation} and {batch_size} are filled in. The
    exit status is 0 for no fault, 1 for a fault, and 2 if the check could not be made.
    """
    from samestep.check import experiment
    from samestep.check.report.terminal import without_controls

    try:
        chosen = _choose_layouts(layouts, batch_size)
        for path in filter(None, (json_path, report)):
            if not os.access(path.absolute().parent, os.W_OK):
                raise CheckError(f"Cannot write {path}: its folder is missing or read-only.")
        with _interruptible(), _progress() as (announce, progress):
            result = experiment.check(
                command,
                chosen,
                steps=steps,
                accept=accept,
                timeout=timeout,
                constants=constants,
                network=network,
                announce=announce,
                progress=progress,
            )
        _deliver(result, json_path, report)
    except (CheckError, OSError) as error:
        raise _Failure(without_controls(str(error))) from None
    except KeyboardInterrupt:
        raise _Failure("Interrupted. The trial runs have been ended.") from None
    except Exception:
        # Python's own status for this would be 1, which here means that a fault was found.
        raise _Failure(f"The check itself failed:\n{traceback.format_exc()}") from None
    raise SystemExit(1 if result.failures else 0)


def _choose_layouts(text: str | None, batch_size: int | None) -> list[TrialLayout]:
    if text is not None and batch_size is None:
        return parse_layouts(text)
    if text is None and batch_size is not None:
        return telling_layouts(batch_size)
    raise CheckError(
        "Give either --layouts 1x12x1,1x3x4,2x3x2 or --batch-size 12, before the command."
    )


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Treat a polite kill, or a closed terminal, like Ctrl-C, so that the runs are cleaned up."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)


@contextlib.contextmanager
def _progress() -> Iterator[tuple[Callable[[str], None], Callable[[str, int], None]]]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, highlight=False)
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    started: set[str] = set()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting")

        def update(name: str, updates: int) -> None:
            if name not in started and not console.is_terminal:
                console.print(f"Running {name}")
            started.add(name)
            bar.update(task, description=f"Running {name}: {updates} updates")

        yield lambda notice: console.print(notice, style="dim"), update


def _deliver(result: CheckResult, json_path: Path | None, report: Path | None) -> None:
    from rich.console import Console

    from samestep.check.report import data, terminal

    terminal.show(result, Console())
    if json_path:
        json_path.write_text(data.to_json(result), encoding="utf-8")
    if report:
        from samestep.check.report import page

        report.write_text(page.to_html(result), encoding="utf-8", errors="replace")
