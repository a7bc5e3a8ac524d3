"""Words the answer of `samestep plan`."""

import textwrap
from collections.abc import Iterator
from typing import Any

from samestep.cli.experiment import Experiment
from samestep.cli.frameworks import needs_plan_order
from samestep.data.plan import spec_of

_SAME_LEARNING_RATE = (
    "A new layout alone needs no new learning rate: keep the batch size, and total_steps and the "
    "schedule stay too. Only a new global batch size does."
)
_TITLES = {
    "pytorch": "Plain PyTorch",
    "lightning": "Lightning",
    "accelerate": "Accelerate",
    "transformers": "transformers' Trainer",
    "sgd": "SGD",
    "adam": "Adam",
    "ema": "EMA",
}


def render(experiment: Experiment, answer: dict[str, Any], micro_limit: int | None) -> str:
    sections = [
        _counts(experiment, answer, micro_limit),
        _stages(answer["stages"]),
        _sources(answer["sources"]),
        _preamble(experiment, answer),
        *(_framework(name, recipe) for name, recipe in answer["frameworks"].items()),
        _scaling(answer["scaling"]),
    ]
    return "\n\n".join(text for section in sections if (text := "\n".join(section)))


def plan_code(experiment: Experiment) -> str:
    lengths = ", lengths=lengths" if experiment.batch_tokens else ""
    return f"plan = samestep.Plan({experiment.size}, {_keywords(experiment.options())}{lengths})"


def _counts(experiment: Experiment, answer: dict[str, Any], limit: int | None) -> Iterator[str]:
    samples = f"{experiment.samples:,}"
    if lengths := experiment.lengths:
        samples += f" ({sum(lengths):,} tokens; lengths {min(lengths):,} to {max(lengths):,})"
    budgets = spec_of(experiment.plan).ramp.values
    step = "".join(f"{budget:,}, then " for budget in budgets[:-1])
    if experiment.batch_size is None:
        step = f"at most {step}{budgets[-1]:,} tokens"
    else:
        step += _many(budgets[-1], "sample")
    layout = answer["layout"]
    if layout["accumulation"] is not None:
        step += " = {processes} x {micro_batch} x {accumulation}".format(**layout)
        step += " (processes x micro-batch x accumulation)"
        if limit not in (None, layout["micro_batch"]):
            step += f"; micro-batches of {limit} would change the batch size"
    per_epoch = f"{experiment.first_epoch.steps:,}"
    if experiment.steps_per_epoch is None:
        per_epoch += " start in the first epoch; later epochs can differ"
    rows = {
        "Samples": samples,
        "A step": step,
        "Steps per epoch": per_epoch,
        "total_steps": str(experiment.plan.steps),
        "Tail": _tail(experiment),
    }
    if experiment.mix:
        del rows["Steps per epoch"], rows["Tail"]
    for label, text in rows.items():
        yield _wrap(text, f"{label:<17}")


def _stages(stages: list[dict[str, Any]]) -> Iterator[str]:
    return _table(
        [
            {
                "Steps": f"{stage['first_step']:,} to {stage['last_step']:,}",
                "A step": stage.get("batch_size") or stage["batch_tokens"],
                "Samples seen": stage["samples_seen"],
                "Tokens seen": stage["tokens_seen"],
            }
            for stage in stages
        ]
    )


def _sources(sources: list[dict[str, Any]]) -> Iterator[str]:
    amounts = [source.get("tokens", source["samples"]) for source in sources]
    total = sum(amounts)
    return _table(
        [
            {
                "Source": str(nth),
                "Size": source["size"],
                "Samples seen": source["samples"],
                "Tokens seen": source.get("tokens"),
                "Share": f"{100 * amount / total:.3g}%",
                "Passes": f"{source['passes']:,.3f}",
            }
            for nth, (source, amount) in enumerate(zip(sources, amounts, strict=True))
        ]
    )


def _table(rows: list[dict[str, Any]]) -> Iterator[str]:
    """A column of None is left out."""
    columns = [
        [title, *(f"{row[title]:,}" if isinstance(first, int) else row[title] for row in rows)]
        for title, first in (rows[0].items() if rows else ())
        if first is not None
    ]
    first_width, *widths = [max(map(len, column)) for column in columns] or [0]
    for label, *cells in zip(*columns, strict=True):
        yield "  ".join([label.ljust(first_width), *map(str.rjust, cells, widths)])


def _tail(experiment: Experiment) -> str:
    samples, tokens = experiment.leftover
    where = (
        "each epoch" if experiment.fixed_batch_size and experiment.tail != "carry" else "epoch 1"
    )
    if not samples:
        return f"none: {where} ends on a full step"
    held = _many(samples, "sample") + (f" ({_many(tokens, 'token')})" if tokens else "")
    if experiment.tail == "drop":
        return f"{held} of {where}, dropped by a fair random choice"
    if experiment.tail == "carry" and experiment.epochs != 1:
        return f"{held} of {where}, carried into a step that the next epoch fills"
    return f"{held} in the last step of {where}"


def _preamble(experiment: Experiment, answer: dict[str, Any]) -> Iterator[str]:
    processes = answer["layout"]["processes"]
    if (batch_size := experiment.fixed_batch_size) is None:
        missing = "token budget" if experiment.batch_tokens else "ramp"
        missing = "exact mixture" if experiment.mix else missing
        yield _wrap(f"The stock frameworks have no {missing}, so these settings use samestep.")
    elif answer["layout"]["accumulation"] is None:
        below = batch_size // processes * processes
        sizes = " or ".join(str(size) for size in (below, below + processes) if size)
        yield _wrap(
            f"The stock frameworks cannot share {batch_size} samples among {processes} "
            f"processes (they can share {sizes}), so these settings use samestep."
        )
    else:
        yield _wrap(
            "The settings below give these step counts. The stock frameworks still weight every "
            "micro-batch equally, which `samestep check` tests."
        )
        if needs_plan_order(experiment):
            yield _wrap(
                f"None can {experiment.tail} a tail by whole steps, so first make the whole plan "
                "one long epoch:"
            )
    yield from (f"  {line}" for line in answer["code"])


def _framework(name: str, recipe: dict[str, Any]) -> Iterator[str]:
    yield _TITLES[name]
    for call, keywords in recipe["settings"].items():
        text = _keywords(keywords)
        yield f"  your loop: {text}" if call == "loop" else f"  {call}({text})"
    yield _wrap(recipe["advice"], "  ")
    if repeated := recipe["repeated_samples"]:
        yield f"  Its padding repeats {_many(repeated, 'sample')} in each pass over the dataset."


def _scaling(scaling: dict[str, Any] | None) -> Iterator[str]:
    yield _wrap(_SAME_LEARNING_RATE)
    if scaling is None:
        return
    if scaling["factor"] == 1:
        yield "The batch size is the same as before, so change nothing."
        return
    yield f"\nApproximations for a batch k = {scaling['factor']:.6g} times the old one:"
    for name, rule in scaling["approximations"].items():
        values = (
            f"{key}={'none' if value is None else format(value, _precision(key))}"
            for key, value in rule["values"].items()
        )
        yield f"  {_TITLES[name]:<5} {', '.join(values)}"
        yield _wrap(f"{rule['formula']} ({rule['source']}). {rule['limits']}", " " * 8)
    yield "  Divide warm-up and other lengths that count steps by k."


def _precision(name: str) -> str:
    """What matters in a decay is its distance from 1."""
    return ".6g" if name in ("lr", "eps") else ".12g"


def _keywords(keywords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items())


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _wrap(text: str, label: str = "") -> str:
    return textwrap.fill(
        text, 88, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
    )
