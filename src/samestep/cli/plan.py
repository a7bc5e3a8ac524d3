"""`samestep plan`: step counts and settings for people who keep their own loop. Needs no torch."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import IO, Any

import click
from click.core import ParameterSource

from samestep.cli import frameworks, plan_text, scaling, stream_plan
from samestep.cli.experiment import Experiment, even_layout
from samestep.cli.length_file import read_lengths
from samestep.cli.typed_numbers import Typed, count, decay, positive, stage, weights
from samestep.errors import InputError

_COUNT, _POSITIVE, _DECAY = Typed(count), Typed(positive), Typed(decay)
_STAGE, _MIX = Typed(partial(stage, count)), Typed(partial(stage, weights))
_STAGED = ("batch_size", "batch_tokens", "mix")
_option = partial(click.option, show_default=True)
_repeated = partial(click.option, multiple=True)


@click.command()
@_repeated("--samples", type=_COUNT, help="The dataset's size; with --mix, once for each source.")
@_repeated("--lengths", type=click.File("rb"), help="A file with each sample's length, or -.")
@_option("--stream", is_flag=True, help="The data is a stream; with --mix, every source is.")
@_option("--shuffle-buffer", type=_COUNT, help="The records of a stream shuffled at a time.")
@_option("--column", help="The lengths' column in that file: a name, or a number from 1.")
@_repeated("--batch-size", type=_STAGE, help="Samples in a step, over all processes.")
@_repeated("--batch-tokens", type=_STAGE, help="The most real tokens in a step.")
@_repeated("--mix", type=_MIX, metavar="WEIGHTS", help="The sources' weights, such as 0.7,0.3.")
@_option("--epochs", type=_COUNT, help="Passes over the data.")
@_option("--steps", type=_COUNT, help="The total number of steps.")
@_option(
    "--tail",
    type=click.Choice(["flush", "carry", "drop"]),
    default="flush",
    help="What happens to an epoch's leftover samples.",
)
@_option("--shuffle/--no-shuffle", default=True, help="Whether each epoch has a new order.")
@_option("--seed", type=Typed(partial(count, least=None)), default=0, help="Keys the order.")
@_option("--processes", type=_COUNT, default=1, help="Data-parallel processes.")
@_option("--micro-batch", type=_COUNT, help="The most samples in one forward pass.")
@_option("--accumulation", type=_COUNT, help="Micro-batches of each process in a step.")
@_option("--old-batch-size", type=_COUNT, help="The global batch size that you tuned for.")
@_option("--old-batch-tokens", type=_COUNT, help="The same, with --batch-tokens.")
@_option("--old-lr", type=_POSITIVE, help="The learning rate at the old batch size.")
@_option("--old-beta1", type=_DECAY, default=0.9, help="Adam's beta1 there.")
@_option("--old-beta2", type=_DECAY, default=0.999, help="Adam's beta2 there.")
@_option("--old-eps", type=_POSITIVE, default=1e-8, help="Adam's epsilon there.")
@_option("--old-ema", type=_DECAY, help="The decay of a weight average there.")
@_option("--json", "as_json", is_flag=True, help="Print JSON.")
def plan(as_json: bool, **options: Any) -> None:
    """Print a run's step counts, and the settings that give them in each framework.

    \b
    samestep plan --samples 50,000 --batch-size 256 --epochs 3 --processes 2 --micro-batch 32
    samestep plan --lengths lengths.txt --batch-tokens 4096 --steps 1e4 --tail carry
    samestep plan --samples 9e6 --samples 2e5 --mix 0.9,0.1 --batch-size 256 --steps 1e4

    For stages, repeat --batch-size, --batch-tokens or --mix with the step at which each starts:
    --batch-size 32 --batch-size 501:128.
    """
    try:
        if options["stream"]:
            found = stream_plan.answer(options, {n: _staged(n, options[n]) for n in _STAGED})
            click.echo(json.dumps(found, indent=2) if as_json else stream_plan.render(found))
            return
        experiment = _experiment(options)
        answer = _answer(experiment, options)
    except InputError as error:
        raise click.UsageError(_in_flags(str(error))) from error
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        click.echo(plan_text.render(experiment, answer, options["micro_batch"]))


def _experiment(options: dict[str, Any]) -> Experiment:
    files = [_lengths(file, options["column"]) for file in options["lengths"]]
    if not files and options["column"] is not None:
        raise InputError("--column picks a column of a file. Give the file with --lengths.")
    sizes, lengths = _sizes(list(options["samples"]), files), list(chain(*files)) or None
    batch_size, batch_tokens, mix = (_staged(name, options[name]) for name in _STAGED)
    if options["shuffle_buffer"]:
        raise InputError("--shuffle-buffer shuffles a stream. Give --stream, or leave it out.")
    if len(sizes) > 1 and not mix:
        raise InputError(f"There are {len(sizes)} sources. Give their weights with --mix.")
    if options["accumulation"] and (isinstance(batch_size, dict) or (batch_size and mix)):
        raise InputError(
            "A ramp or a mixture needs samestep, which cuts each step itself. Leave out "
            "--accumulation."
        )
    if batch_tokens and not lengths:
        raise InputError("--batch-tokens needs each sample's length. Give a file with --lengths.")
    if batch_tokens and options["accumulation"]:
        raise InputError("Under --batch-tokens the accumulation varies. Leave out --accumulation.")
    if not batch_size and not batch_tokens:
        if not options["micro_batch"]:
            raise InputError(
                "Give a step's size with --batch-size or --batch-tokens, or as a layout with "
                "--processes, --micro-batch and --accumulation."
            )
        batch_size = options["processes"] * options["micro_batch"] * (options["accumulation"] or 1)
    rest = {name: options[name] for name in ("epochs", "steps", "tail", "shuffle", "seed")}
    return Experiment(sizes, lengths, batch_size, batch_tokens, mix, **rest)


def _staged(name: str, stages: Sequence[tuple[int, Any]]) -> Any:
    """None, one value or a dict of stages, as `Plan` takes them."""
    found: dict[int, Any] = {}
    for first, value in stages:
        if found.setdefault(first, value) != value:
            raise InputError(
                f"`{name}` has two values for step {first}. Put each later stage's first step "
                f"before it, as in `{name}` 501:..."
            )
    return found[1] if list(found) == [1] else dict(sorted(found.items())) or None


def _lengths(file: IO[bytes], column: str | None) -> list[int]:
    try:
        return read_lengths(file.read(), column)
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="--lengths") from error


def _sizes(samples: list[int], files: list[list[int]]) -> list[int]:
    """Of each source. One file may hold the lengths of all."""
    counts = list(map(len, files))
    if not samples and not files:
        raise InputError("Give the dataset's size with --samples, or a file with --lengths.")
    if samples and files and counts not in (samples, [sum(samples)]):
        given, held = (" + ".join(f"{n:,}" for n in each) for each in (samples, counts))
        raise InputError(
            f"--samples is {given}, but the file holds {held} lengths. "
            "Give a length for each sample; --samples can then be left out."
        )
    return samples or counts


def _answer(experiment: Experiment, options: dict[str, Any]) -> dict[str, Any]:
    total_steps = experiment.plan.steps
    processes, micro_batch = options["processes"], options["micro_batch"]
    layout = {"processes": processes, "micro_batch": micro_batch, "accumulation": None}
    code = [plan_text.plan_code(experiment)]
    if (batch_size := experiment.fixed_batch_size) and (
        even := even_layout(batch_size, processes, micro_batch, options["accumulation"])
    ):
        layout, recipes = even._asdict(), frameworks.stock_recipes(experiment, even)
        code = code + frameworks.ORDER_CODE if frameworks.needs_plan_order(experiment) else []
    else:
        recipes = frameworks.samestep_recipes(experiment, processes, micro_batch)
    return {
        "samples": experiment.samples,
        "batch_size": experiment.batch_size,
        "batch_tokens": experiment.batch_tokens,
        "mix": experiment.mix,
        "layout": layout,
        "steps_per_epoch": experiment.steps_per_epoch,
        "first_epoch_steps": experiment.first_epoch.steps,
        "total_steps": total_steps,
        "tail": {"policy": experiment.tail, **experiment.leftover._asdict()},
        "stages": experiment.stages,
        "sources": experiment.sources,
        "code": code,
        "frameworks": {name: recipe._asdict() for name, recipe in recipes.items()},
        "scaling": _scaling(experiment, options),
    }


def _scaling(experiment: Experiment, options: dict[str, Any]) -> dict[str, Any] | None:
    source = click.get_current_context().get_parameter_source
    given = {
        name
        for name in options
        if name.startswith("old_") and source(name) is not ParameterSource.DEFAULT
    }
    if not given:
        return None
    unit = "batch_size" if experiment.batch_size else "batch_tokens"
    if given & {"old_batch_size", "old_batch_tokens"} != {f"old_{unit}"}:
        raise InputError(
            f"The scaling rules compare two batches in one unit. Give the old one as `old_{unit}`."
        )
    lr, ema = options["old_lr"], options["old_ema"]
    if lr is None and given - {f"old_{unit}"} != {"old_ema"}:
        raise InputError("Give the learning rate to scale with --old-lr.")
    if isinstance(getattr(experiment, unit), dict):
        raise InputError(
            f"The scaling rules compare two batches, but `{unit}` is a ramp. Ask for one of its "
            "sizes at a time."
        )
    factor = getattr(experiment, unit) / options[f"old_{unit}"]
    rules = {}
    if lr is not None:
        adam = (options[f"old_{name}"] for name in ("beta1", "beta2", "eps"))
        rules = {"sgd": scaling.sgd(factor, lr), "adam": scaling.adam(factor, lr, *adam)}
    if ema is not None:
        rules["ema"] = scaling.ema(factor, ema)
    return {
        "factor": factor,
        "approximations": {key: rule._asdict() for key, rule in rules.items()},
    }


def _in_flags(message: str) -> str:
    """Rewrite the keywords that `Plan`'s errors name, such as `batch_size=4`, as flags."""

    def flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')} {match[2] or ''}".rstrip()

    return re.sub(r'`(\w+)(?:="?(\w+)"?)?`', flag, message).replace('`"carry"`', "--tail carry")
