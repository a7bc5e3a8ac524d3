"""Whether a plan can go on from a checkpoint of another."""

from collections.abc import Mapping
from typing import Any

from samestep import arguments
from samestep.data.plan import PlanSpec, membership
from samestep.data.ramp import Ramp, Staged

_STAGED = ("batch_size", "batch_tokens", "mix")
# These are stored only where they are used.
_UNUSED = {"epoch_size": None, "mix": None, "shuffle_buffer": None, "looks_ahead": None}


def plan_changes(
    saved: Mapping[str, Any], plan: PlanSpec, done: int | None, subject: str
) -> list[str]:
    """How the plan differs from a saved `membership` in its first `done` steps; None is all.

    So a ramp or a mix may gain, lose or change the stages that are still to come, and a mixture
    its last sources, if they have had no share.
    """
    old, new = _readable(_UNUSED | dict(saved)), _readable(_UNUSED | membership(plan))
    looks_ahead = old.pop("looks_ahead"), new.pop("looks_ahead")
    groups = old.get("norm_group"), plan.norm_group
    if all(group is None or group >= plan.most_rows for group in groups):
        old.pop("norm_group", None)  # A group that holds any step is as good as none.
    if plan.mix and old["mix"] is None and (mixed := _as_mixture(old, plan, done)):
        old = mixed
    if obstacle := _obstacle(old, plan):
        return [f"{subject}{obstacle}"]
    before, after = _without_unused_sources(old, plan, done) or (old, new)
    lines, later = [], []
    for name, value in new.items():
        if name not in old or before[name] == after[name]:
            continue
        [line] = arguments.differences(old, {name: value}, subject)
        if name not in _STAGED or None in (old[name], value):
            lines.append(line)
            continue
        stages = _stages(before[name])
        first = Staged(stages).first_difference(Staged(_stages(after[name]))) or 1
        if done is None or first <= done:
            if isinstance(old[name], dict) or isinstance(value, dict):
                line += f", which differs at step {first}"
            lines.append(line + _staged_form(name, old[name], value, done))
        elif name != "mix":
            later.append((line, Ramp(stages)))
    if lines or not done:
        return lines  # The old ramp may not even suit the new data.
    if looks_ahead[0] != looks_ahead[1]:
        first = min(each[0] for each in looks_ahead if each)
        if first <= done:
            return [
                f"{subject}later stages change the order from step {first} on, since the old or "
                "the new ones keep every source within 2 samples of its share only if it looks "
                "ahead to them (keep the stages, or let fewer sources come and go)"
            ]
    return [
        f'{line}, which changes what `tail="drop"` leaves out of the epoch of step {done}'
        for line, ramp in later
        if plan.dropping(ramp, done) != plan.dropping(plan.ramp, done)
    ]


def _as_mixture(old: dict[str, Any], plan: PlanSpec, done: int | None) -> dict[str, Any] | None:
    """A plan without `mix` as a mixture of one source, if that takes the same steps."""
    if (size := old["size"]) is not None:
        # A mixture shuffles in another way, and knows of no end of an epoch.
        is_in_order = old["shuffle"] is False and old["tail"] != "drop" and not plan.is_streamed
        if not is_in_order or done is None or plan.seen.samples(min(done, plan.steps)) > size:
            return None
    lengths = old["lengths"] and [old["lengths"]]
    return old | {"size": [size], "mix": [1.0], "lengths": lengths, "tail": plan.tail}


def _obstacle(old: dict[str, Any], plan: PlanSpec) -> str | None:
    """Why the old plan cannot become this mixture, whatever its stages."""
    if plan.mix is not None and old["mix"] is None:
        return (
            f"mix was None, now {_readable(membership(plan))['mix']!r}, and a mixture takes a "
            "dataset's samples in another order (a run that is to gain sources must begin as a "
            f"mixture of one, with `mix=[1]` and the size `[{old['size']}]`)"
        )
    if plan.is_streamed and isinstance(old["size"], list) and None not in old["size"]:
        return (
            f"size was {old['size']}, now {membership(plan)['size']}, and a mixture with a stream "
            "keys its samples' random draws in another way (add the source as a dataset)"
        )
    return None


def _without_unused_sources(
    old: dict[str, Any], plan: PlanSpec, done: int | None
) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Both mixtures, up to the old one's last source that has had a share."""
    if plan.mix is None or old["mix"] is None or done is None:
        return None
    if isinstance(old["size"], str):  # Of many sources, only the number and a digest are stored.
        count = int(old["size"].split()[0])
    else:
        stages = _stages(old["mix"])
        taken = [shares for first, shares in stages.items() if first <= max(done, 1)]
        count = 1 + max(nth for shares in taken for nth, share in enumerate(shares) if share)
        mix = {first: shares[:count] for first, shares in stages.items()}
        lengths = old["lengths"] and old["lengths"][:count]
        old = old | {"size": old["size"][:count], "lengths": lengths}
        old["mix"] = mix if len(mix) > 1 else mix[1]
    return old, _readable(_UNUSED | membership(plan, count))


def _staged_form(name: str, old: Any, new: Any, done: int | None) -> str:
    """Advice on how to make the change from the next step on."""
    before, after = _stages(old), Staged(_stages(new))
    if not done or isinstance(before[1], str) or isinstance(after.at(1), str):
        return ""
    stages = {first: value for first, value in before.items() if first <= done}
    if name == "mix":
        if (added := len(after.at(1)) - len(before[1])) < 0:
            return ""
        stages = {first: shares + [0.0] * added for first, shares in stages.items()}
    stages[done + 1] = after.at(done + 1)
    stages |= {first: value for first, value in after.as_dict().items() if first > done}
    if (staged := Staged(stages)).is_constant:
        return ""
    return f" (`{name}={staged.as_dict()}` changes it only after step {done})"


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
