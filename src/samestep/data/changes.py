"""Whether a plan can go on from a checkpoint of another."""

from collections.abc import Mapping
from typing import Any

from samestep import arguments
from samestep.data.plan import PlanSpec, membership
from samestep.data.ramp import Ramp, Staged

_STAGED = ("batch_size", "batch_tokens", "mix")


def plan_changes(
    saved: Mapping[str, Any], plan: PlanSpec, done: int | None, subject: str
) -> list[str]:
    """How the plan differs from a saved `membership` in its first `done` steps; None is all.

    So a ramp or a mix may gain, lose or change the stages that are still to come.
    """
    # These are stored only where they are used.
    unused = {"epoch_size": None, "mix": None, "shuffle_buffer": None}
    old, new = unused | dict(saved), unused | membership(plan)
    groups = old.get("norm_group"), plan.norm_group
    if all(group is None or group >= plan.most_rows for group in groups):
        old.pop("norm_group", None)  # A group that holds any step is as good as none.
    lines, later = [], []
    for name, value in new.items():
        for line in arguments.differences(_readable(old), _readable({name: value}), subject):
            pair = old[name], value
            if name not in _STAGED or None in pair or dict not in map(type, pair):
                lines.append(line)
                continue
            stages = _stages(old[name])
            first = Staged(stages).first_difference(Staged(_stages(value))) or 1
            if done is None or first <= done:
                lines.append(f"{line}, which differs at step {first}")
            elif name != "mix":
                later.append((line, Ramp(stages)))
    if lines or not done:
        return lines  # The old ramp may not even suit the new data.
    return [
        f'{line}, which changes what `tail="drop"` leaves out of the epoch of step {done}'
        for line, ramp in later
        if plan.dropping(ramp, done) != plan.dropping(plan.ramp, done)
    ]


def _stages(stored: Any) -> dict[int, Any]:
    return (
        {int(n): value for n, value in stored.items()} if isinstance(stored, dict) else {1: stored}
    )


def _readable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has turned the numbers of steps into strings."""
    return {
        name: _stages(value) if name in _STAGED and isinstance(value, dict) else value
        for name, value in settings.items()
    }
