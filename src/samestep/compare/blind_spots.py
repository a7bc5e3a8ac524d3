"""What may differ between two runs, and could not have shown in their numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samestep.compare.differences import Difference, Stages, facts_of
from samestep.compare.jumps import Finding
from samestep.compare.pair import Pair
from samestep.compare.stored import StoredRun, continued_in
from samestep.record.arguments import ALL, ONE, is_incidental

DRIFTED = 0.3, 1e-2
"""Past these distances of gradient and loss, a change of the loss by a tenth can hide."""
_COARSE = 1e-3, 1e-4
"""Past these, a setting that is off by a little can."""
_PLAIN_FLOAT32 = 1e-5
_UNGROWN = 10 * _PLAIN_FLOAT32, _PLAIN_FLOAT32
"""Past these, logs alone do not tell rounding that has grown from a change that adds up."""
_CONTENTS_EVERY = 64
"""At the least, as for samples that lie on a device."""


def blind_spots(pair: Pair) -> Iterator[Finding]:
    yield from _of_ends(pair)
    if (names := suspects(pair)) and (step := pair.first_beyond(*_COARSE)):
        text = f"From step {step:,} on the runs are too far apart to show whether a difference"
        are_options = all(_is_argument(name) or name.startswith("config: ") for name in names)
        fix = " If it cannot, give both runs a `config` that leaves it out." * are_options
        yield Finding(step, False, f"{text} matters ({listed(names, 3)}).{fix}")
    elif not pair.is_recorded and (step := pair.first_beyond(*_UNGROWN)):
        text = f"From step {step:,} on the logs differ by more than float32 rounds in one step."
        like = "Rounding grows like that, but so does a small change"
        yield Finding(step, False, f"{text} {like}, and there is no record to tell.")
    elif (step := pair.first_beyond(*_COARSE)) and (why := _not_covered(pair)):
        text = f"From step {step:,} on the runs are too far apart for a small change to show"
        yield Finding(step, False, f"{text}, and {why}.")
    reached = max((gaps.steps[-1] for gaps in pair.gaps), default=0)
    if not pair.gaps:
        yield Finding(None, False, "The runs have no update or logged value at a common step.")
    elif not pair.is_recorded and reached < 0.8 * pair.last_step:
        yield Finding(None, False, f"Nothing after step {reached:,} can be compared.")


def suspects(pair: Pair, *sections: str) -> list[str]:
    """The differences that may change the numbers: all, or those of some sections."""
    found = pair.differ_in(*sections) if sections else pair.differences
    return [f"{each.section}: {each.name}" for each in found if _may_matter(pair, each)]


def unless_drifted(pair: Pair, finding: Finding, decision: str) -> Finding:
    """For a decision that a loop takes from its own results, which rounding may have moved."""
    step = pair.first_beyond(*DRIFTED)
    if step is None or finding.step is None or step >= finding.step:
        return finding
    why = f"The runs have drifted since step {step:,}, which can move {decision}."
    return Finding(finding.step, False, f"{finding.text} {why}")


def listed(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def _of_ends(pair: Pair) -> Iterator[Finding]:
    for label, run, other in (("A", pair.a, pair.b), ("B", pair.b, pair.a)):
        last, is_shorter = run.last_step, run.last_step < other.last_step
        if run.has_ended is False or (is_shorter and not run.has_ended):
            of = "".join(f" of {steps}" for steps in run.values("plan", "steps")[-1:])
            why = "is still going or was stopped. Compare again once it has ended."
            if later := continued_in(run):
                why = f"was resumed in another folder. Pass that one: {later}"
            text = f"{label} has not finished: it is at step {last}{of}, and {why}"
            yield Finding(None, False, text)
        elif is_shorter:
            text = f"{label} ends at step {last:,}, and the other goes on to step"
            found = Finding(last + 1, True, f"{text} {other.last_step:,}.")
            is_early = last not in run.values("plan", "steps")[-1:]
            yield unless_drifted(pair, found, "an early stop") if is_early else found
        elif _is_cut_off(run, other):
            text = f"{label}'s log ends at step {run.log.last_step:,}, though the run reached step"
            yield Finding(None, False, f"{text} {last:,}, so it was cut short. Copy it again.")


def _is_cut_off(run: StoredRun, other: StoredRun) -> bool:
    """Whether its log stops long before the run did, where the other's goes on."""
    if not run.log.curves or other.log.last_step <= run.log.last_step:
        return False
    steps = np.unique(np.concatenate([[0], *(curve.steps for curve in run.log.curves.values())]))
    return bool(run.last_step - run.log.last_step >= np.diff(steps).max(initial=0) > 0)


def _may_matter(pair: Pair, difference: Difference) -> bool:
    section, name, *values = difference
    if _is_argument(f"{section}: {name}"):
        return not pair.are_configs_known()  # These say which of them differ.
    if section in ("config", "options"):
        are_known = section == "options" or pair.are_configs_known()
        return are_known and not all(map(_is_incidental, (name, name), values, pair.runs))
    if section in ("optimizer", "scheduler"):
        return not pair.is_recorded or (section == "optimizer" and name.endswith("type"))
    if section == "plan" and name not in ("seed", "noise", "norm_group"):
        return name != "steps" and not pair.is_recorded  # Or the indices would differ.
    # These act at once, so a step that agrees in every digit clears them.
    step = pair.other_samples[1] if section == "data" and pair.other_samples else 1
    acts = section in ("plan", "model", "weights", "data")
    return acts and pair.distance_at(step) > _PLAIN_FLOAT32


def _is_argument(name: str) -> bool:
    return name == f"options: {ALL}" or name.startswith(f"options: {ONE}")


def _is_incidental(name: str, value: Any, run: StoredRun) -> bool:
    """By its name, or as a script's own name for a part of the layout."""
    values = value.values() if isinstance(value, Stages) else [value]
    if all(is_incidental(name, each) for each in values):
        return True
    names = "processes", "micro_batch", "micro_tokens", "workers"
    layout = [each for own in names for each in run.values("layout", own)]
    return all(each in layout and (each is None or type(each) is int) for each in values)


def _not_covered(pair: Pair) -> str | None:
    """What is missing of the evidence that nothing changed where the numbers cannot tell."""
    if pair.other_samples:
        return f"step {pair.other_samples[1]:,} holds samples that are not quite the same"
    if pair.updates.last_known_contents() < max(pair.last_step - _CONTENTS_EVERY, 1):
        return "what their samples hold is not known"
    if not all(any(reads for _, reads in run.noted("reads")) for run in pair.runs):
        return "what their losses read is not known"
    if not all(run.values("code", "script") for run in pair.runs):
        return "their code is not known, as in a notebook"
    # A process that a script has started knows it as a module.
    is_one_script = all(
        script in [*facts_of(other, "code").values(), *other.values("code", "script")]
        for run, other in (pair.runs, pair.runs[::-1])
        for script in run.values("code", "script")
    )
    files = ["script"] * (not is_one_script)
    files += [each.name for each in pair.differ_in("code") if each.name.startswith("module")]
    return f"their code differs ({listed(files, 3)})" if files else None
