"""What `samestep plan` can say of streams, without reading them."""

from itertools import pairwise
from typing import Any

from samestep.data.mixer import WHOLE
from samestep.data.plan import Plan, spec_of
from samestep.errors import InputError

_NOT_FOR_STREAMS = ("samples", "lengths", "column", "accumulation")


def answer(options: dict[str, Any], staged: dict[str, Any]) -> dict[str, Any]:
    """`staged` holds `batch_size`, `batch_tokens` and `mix`, as `Plan` takes them."""
    for name, value in options.items():
        is_old = name in ("old_batch_size", "old_batch_tokens", "old_lr", "old_ema")
        if (is_old or name in _NOT_FOR_STREAMS) and value not in (None, ()):
            raise InputError(f"`{name}` does not go with --stream. Leave out one of the two.")
    mix = staged["mix"]
    sources = len(next(iter(mix.values())) if isinstance(mix, dict) else mix or [1])
    size = [None] * sources if mix else None
    given = staged | {name: options[name] for name in ("epochs", "steps", "shuffle_buffer")}
    given |= {"seed": options["seed"] or None, "shuffle": None if options["shuffle"] else False}
    given = {name: value for name, value in given.items() if value is not None}
    plan = spec_of(Plan(size, lengths=len, **given))
    unit = "samples" if plan.batch_size else "tokens"
    firsts = {*plan.ramp.firsts, *(plan.mix.firsts if plan.mix else ())}
    edges = [*sorted(first for first in firsts if first <= plan.steps), plan.steps + 1]
    stages, shares = [], [0] * sources
    for first, stop in pairwise(edges):
        held = plan.ramp.total(stop - 1) - plan.ramp.total(first - 1)
        stages.append({"first_step": first, "last_step": stop - 1, unit: held})
        for source, share in enumerate(plan.mix.at(first) if plan.mix else [WHOLE]):
            shares[source] += held * share
    keywords = [f"{name}={value!r}" for name, value in given.items()]
    keywords += ["lengths=length_of_record"] * (unit == "tokens")
    return staged | {
        "stream": True,
        "unit": unit,
        "total_steps": plan.steps,
        "total": plan.ramp.total(plan.steps),
        "stages": stages,
        "sources": [{unit: round(share / WHOLE)} for share in shares] if mix else [],
        "code": [f"plan = samestep.Plan({size}, {', '.join(keywords)})"],
    }


def render(found: dict[str, Any]) -> str:
    unit = found["unit"]
    bound = "at most " * (unit == "tokens")
    lines = [f"{found['total_steps']:,} steps hold {bound}{found['total']:,} {unit}."]
    if len(found["stages"]) > 1:
        lines += [
            f"  Steps {each['first_step']:,} to {each['last_step']:,}: {bound}{each[unit]:,} {unit}"
            for each in found["stages"]
        ]
    lines += [
        f"  Source {n}: about {each[unit]:,} {unit}" for n, each in enumerate(found["sources"])
    ]
    lines += ["A stream that ends starts another pass; how often depends on its size.", ""]
    return "\n".join(lines + found["code"])
