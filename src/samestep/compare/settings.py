"""Compares what two runs' optimizers were made with, where no row of the record holds it."""

import re
from collections.abc import Iterator
from typing import Any

from samestep.compare.differences import Stages
from samestep.compare.jumps import Finding
from samestep.compare.pair import Pair
from samestep.compare.updates import of_other_parameters

_IN_EVERY_ROW = re.compile(r"(.*: )?(lr|weight_decay|eps|momentum|betas\[[01]\])")
_NOT_DECISIVE = re.compile(r"(.*: )?(decoupled_weight_decay|.*lr|.*_momentum)")


def other_settings(pair: Pair) -> Iterator[Finding]:
    found = pair.differ_in("optimizer")
    if any(each.name.endswith("type") for each in found):
        return  # One name may mean two things.
    for _, name, a, b in found:
        if pair.is_recorded and _IN_EVERY_ROW.fullmatch(name):
            continue
        text = f"The optimizer's `{name}` is {a} in A and {b} in B."
        if _set_of(a) != _set_of(b):
            if not _NOT_DECISIVE.fullmatch(name):
                yield Finding(None, True, text)
        elif len(_set_of(a)) > 1 and not pair.is_recorded:
            why = "With no record, it is not known which parameters those groups hold."
            yield Finding(None, False, f"{text} {why}")
    yield from _of_holders(pair)


def _of_holders(pair: Pair) -> Iterator[Finding]:
    """The same values, given to other parameters."""
    ours, theirs = (
        {each["after_step"]: each.get("holders") or {} for each in run.attempts}
        for run in pair.runs
    )
    for start in sorted(ours.keys() & theirs.keys()):
        learners = ours[start]
        for learner, own in learners.items():
            is_alone = len(learners) == len(theirs[start]) == 1
            other = (
                next(iter(theirs[start].values())) if is_alone else theirs[start].get(learner, {})
            )
            for name in sorted(own.keys() & other.keys()):
                is_moved = own[name].keys() == other[name].keys() and own[name] != other[name]
                has_groups = any(isinstance(v, list) for v in pair.facts("optimizer", name))
                if is_moved and has_groups and not _IN_EVERY_ROW.fullmatch(name):
                    whose = "" if is_alone else f" of `{learner}`"
                    text = f"The optimizer's `{name}`{whose} has the same values in both runs"
                    yield of_other_parameters(None, text, is_sure=pair.has_same_order)


def _set_of(value: Any) -> set[Any]:
    """Whatever the order of the groups. Versions spell "off" as None, False or 0."""
    values = value.values() if isinstance(value, Stages) else [value]
    return {each or 0 for own in values for each in (own if isinstance(own, list) else [own])}
