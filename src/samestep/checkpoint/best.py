"""Which checkpoints of a name are the best by a value."""

from typing import NamedTuple


class Score(NamedTuple):
    """What `step.save(name, by=, keep=, mode=)` was given."""

    value: float
    keep: int
    mode: str
    """`"min"` or `"max"`."""
