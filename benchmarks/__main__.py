"""The benchmark's command line."""

import json
import shlex
import sys
import time
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from benchmarks import link
from benchmarks.environment import prepare

_NAMES = (
    "medquad ewt demo medquad-flat ewt-flat compiled auto-gpt2 auto-bert auto-resnet equal "
    "equal-short digits-tensors digits-samples joint dropout-gpt2 dropout-bert batchnorm "
    "distilgpt2 sft dpo recompiles save scale streams"
)
_NEED_DATA = ["medquad", "ewt", "medquad-flat", "ewt-flat", "sft", "dpo"]
_FINDINGS = ("recompiles", "save", "scale", "streams")
"""These race nobody, and run on one process."""


def _chosen_cases(only: str | None, data: Path | None, quick: bool) -> list[str]:
    known = _NAMES.split()
    if only is None:
        left_out = ["demo"] if data else _NEED_DATA
        return [name for name in known if name not in left_out + ["distilgpt2", "compiled"] * quick]
    for name in (names := [name.strip() for name in only.split(",")]):
        if name not in known:
            raise click.UsageError(f"There is no case {name!r}. Choose from {', '.join(known)}.")
        if name in _NEED_DATA and not data:
            raise click.UsageError(f"The case {name} needs `--data`.")
    return names


def _check_data(_: object, __: object, data: Path | None) -> Path | None:
    for name in ("medquad", "ud_ewt"):
        if data and not (data / name / "train.jsonl").is_file():
            raise click.BadParameter(f"{data} holds no {name}/train.jsonl.")
    return data


def _read_processes(_: object, __: object, text: str) -> list[int]:
    counts = [part.strip() for part in text.split(",")]
    if not set(counts) <= {"1", "2", "4"}:
        raise click.BadParameter("Choose from 1, 2 and 4, which divide every case's batch.")
    return list(map(int, counts))


def _gpu_name(processes: int) -> str:
    import torch

    from benchmarks.processes import Job

    if (gpus := torch.cuda.device_count()) < processes:
        raise click.UsageError(
            f"`--device cuda` needs a GPU for each of {processes} process(es), and found {gpus}. "
            "Lower `--processes`, or use `--device cpu`."
        )
    with closing(Job("CUDA", 1, lambda *_: torch.cuda.get_device_name())) as job:
        return str(job.receive()[0])


@click.command()
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    callback=_check_data,
    help="A folder with medquad/train.jsonl (question, answer) and ud_ewt/train.jsonl (words). "
    "Without it the ragged data is the demo's text.",
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--only", metavar="CASE,...", help=f"From: {', '.join(_NAMES.split())}.")
@click.option("--processes", default="1,2", show_default=True, callback=_read_processes)
@click.option(
    "--repeats",
    type=click.IntRange(1),
    help="Timed rounds; cheap cases take a multiple, or as many heats.",
)
@click.option("--contenders", metavar="TEXT,...", help="Only those whose name starts so.")
@click.option(
    "--link",
    "over",
    metavar="gloo|RATE",
    help="No shared memory, as between hosts; with a rate such as 1gbit, over a link that slow.",
)
@click.option("--cpu-time", is_flag=True, help="For a busy machine; sound on one CPU process only.")
@click.option("--quick", is_flag=True, help="Toy sizes, to see that everything runs.")
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path))
def main(
    data: Path | None,
    device: str,
    only: str | None,
    processes: list[int],
    repeats: int | None,
    contenders: str | None,
    over: str | None,
    cpu_time: bool,
    quick: bool,
    json_file: Path | None,
) -> None:
    """Time samestep beside its peers, and print Markdown tables."""
    names, started = _chosen_cases(only, data, quick), time.monotonic()
    if over:
        link.use(over)
    prepare(device)
    from benchmarks import compiling, report, saving, scale
    from benchmarks.cases import CASES, Settings
    from benchmarks.processes import JobError
    from benchmarks.race import race

    settings = Settings(data, repeats or (2 if quick else 4), quick)
    record: dict[str, Any] = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "hardware": report.hardware(device if device == "cpu" else _gpu_name(max(processes))),
        "cases": [],
        "failures": [],
    }

    def publish(text: str) -> None:
        click.echo(f"{text}\n")
        click.echo(f"[{time.monotonic() - started:.0f} s]", err=True)
        if json_file:
            json_file.write_text(json.dumps(record, indent=1))

    def run(name: str, count: int) -> None:
        if name in _FINDINGS:
            findings = {
                "recompiles": compiling.measure,
                "streams": lambda given: import_module("benchmarks.streams").measure(given),
                "save": partial(saving.measure, device=device),
                "scale": scale.measure,
            }[name](settings)
            record[name] = [finding._asdict() for finding in findings]
            return publish(scale.markdown(name.title(), findings))
        case, starts = CASES[name](settings, count), tuple((contenders or "").lower().split(","))
        if chosen := [each for each in case.contenders if each.name.lower().startswith(starts)]:
            clock = "cpu_seconds" if cpu_time else "seconds"
            figures = report.figures(case, race(chosen, count, device), clock)
            record["cases"].append({"case": name, "processes": count, **figures})
            publish(report.markdown(record["cases"][-1]))
        return None

    method = report.METHOD.format(clock="CPU" if cpu_time else "wall-clock")
    warning = "\n\nWith `--quick` the timings mean nothing." * quick
    publish(f"`{record['command']}`\n\n{record['hardware']}.\n\n{method}{warning}")
    for name in names:
        for count in [1] if name in _FINDINGS else processes:
            try:
                run(name, count)
            except JobError as error:
                record["failures"].append(f"{name} on {count} process(es): {error}")
                publish(f"**Failed:** {record['failures'][-1]}")
    if len(record["cases"]) > 1:
        publish(report.targets(record["cases"]))
    sys.exit(bool(record["failures"]))


if __name__ == "__main__":
    main()
