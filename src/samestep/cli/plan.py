"""`samestep plan`: step counts and settings for people who keep their own loop. Needs no torch."""

import json
import re
from functools import partial
from typing import IO, Any

import click
from click.core import ParameterSource

from samestep.cli import frameworks, plan_text, scaling
from samestep.cli.experiment import Experiment, even_layout
from samestep.cli.length_file import read_lengths
from samestep.cli.typed_numbers import Typed, count, decay, positive
from samestep.errors import InputError

_COUNT, _POSITIVE, _DECAY = Typed(count), Typed(positive), Typed(decay)
_option = partial(click.option, show_default=True)


@click.command()
@_option("--samples", type=_COUNT, help="The dataset's size.")
@_option("--lengths", type=click.File("rb"), help="A file with each sample's length, or -.")
@_option("--column", help="The lengths' column in that file: a name, or a number from 1.")
@_option("--batch-size", type=_COUNT, help="Samples in a step, over all processes.")
@_option("--batch-tokens", type=_COUNT, help="The most real tokens in a step.")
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
    """
    try:
        experiment = _experiment(options)
        answer = _answer(experiment, options)
    except InputError as error:
        raise click.UsageError(_in_flags(str(error))) from error
    if as_json:
        click.echo(json.dumps(answer, indent=2))
    else:
        click.echo(plan_text.render(experiment, answer, options["micro_batch"]))


def _experiment(options: dict[str, Any]) -> Experiment:
    lengths = _lengths(options["lengths"], options["column"], options["samples"])
    samples = len(lengths) if lengths else options["samples"]
    if samples is None:
        raise InputError("Give the dataset's size with --samples, or a file with --lengths.")
    batch_size, batch_tokens = options["batch_size"], options["batch_tokens"]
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
    return Experiment(samples, lengths, batch_size, batch_tokens, **rest)


def _lengths(file: IO[bytes] | None, column: str | None, samples: int | None) -> list[int] | None:
    if file is None:
        if column is not None:
            raise InputError("--column picks a column of a file. Give the file with --lengths.")
        return None
    try:
        lengths = read_lengths(file.read(), column)
    except InputError as error:
        raise click.BadParameter(str(error), param_hint="--lengths") from error
    if samples not in (None, len(lengths)):
        raise InputError(
            f"--samples is {samples:,}, but the file holds {len(lengths):,} lengths. "
            "Give a length for each sample; --samples can then be left out."
        )
    return lengths


def _answer(experiment: Experiment, options: dict[str, Any]) -> dict[str, Any]:
    total_steps = experiment.plan.steps
    processes, micro_batch = options["processes"], options["micro_batch"]
    layout = {"processes": processes, "micro_batch": micro_batch, "accumulation": None}
    code = [plan_text.plan_code(experiment)]
    if experiment.batch_size and (
        even := even_layout(experiment.batch_size, processes, micro_batch, options["accumulation"])
    ):
        layout, recipes = even._asdict(), frameworks.stock_recipes(experiment, even)
        code = code + frameworks.ORDER_CODE if frameworks.needs_plan_order(experiment) else []
    else:
        recipes = frameworks.samestep_recipes(experiment, processes, micro_batch)
    return {
        "samples": experiment.samples,
        "batch_size": experiment.batch_size,
        "batch_tokens": experiment.batch_tokens,
        "layout": layout,
        "steps_per_epoch": experiment.steps_per_epoch,
        "first_epoch_steps": experiment.first_epoch.steps,
        "total_steps": total_steps,
        "tail": {"policy": experiment.tail, **experiment.leftover._asdict()},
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
