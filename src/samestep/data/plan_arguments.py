"""Refuses the arguments of a plan that do not go together."""

from typing import Any

from samestep.arguments import optional_whole_number, whole_number
from samestep.errors import InputError


def read_sizes(size: Any, *, is_mixed: bool) -> list[int]:
    is_list = isinstance(size, list | tuple) or getattr(size, "ndim", 0) == 1
    if is_list and not is_mixed:
        raise InputError(
            f"`size` must be a whole number, but is {size!r:.60}. For several sources, also pass "
            "their weights as `mix`; to join them as they are, pass the sum."
        )
    if is_mixed and not (is_list and len(size)):
        raise InputError(
            f"`mix` needs the size of each source, but `size` is {size!r:.60}. Pass a list, as in "
            "`Plan([len(a), len(b)], mix=[0.7, 0.3], ...)`."
        )
    named = {f"size[{n}]": each for n, each in enumerate(size)} if is_list else {"size": size}
    for name, value in named.items():
        if value is not None and whole_number(name, value, least=None) < 1:
            raise InputError(
                f"`{name}` is {value}, so the dataset is empty and there is nothing to train on. "
                "Pass `len(dataset)` of a dataset with at least one sample."
            )
    return [optional_whole_number(name, value) or 0 for name, value in named.items()]


def refuse_beside_stream(epochs: Any, steps: Any, sampling_weights: Any, lengths: Any) -> None:
    if epochs is not None or steps is None:
        raise InputError(
            "A stream's size is not known, so `epochs` cannot say how long the run is. Give its "
            "length with `steps` alone."
        )
    if sampling_weights is not None:
        raise InputError(
            "`sampling_weights` draws samples by index, which a stream does not have. Remove it; "
            "`mix` weighs whole streams."
        )
    if lengths is not None and not callable(lengths):
        raise InputError(
            f"With a stream, `lengths` is a function of a record, but it is {lengths!r:.60}. Pass "
            'one such as `lambda record: len(record["input_ids"])`.'
        )


def refuse_beside_mix(epochs: Any, steps: Any, sampling_weights: Any) -> None:
    if epochs is not None or steps is None:
        raise InputError(
            "The sources of a `mix` make passes at rates of their own, so `epochs` cannot say how "
            "long the run is. Give its length with `steps` alone."
        )
    if sampling_weights is not None:
        raise InputError(
            "`mix` and `sampling_weights` both say how often a sample is taken. Remove one of the "
            "two."
        )


def require_one(**pair: Any) -> None:
    given = [value for value in pair.values() if value is not None]
    if len(given) != 1:
        first, second = pair
        problem = "Both were given" if given else "Neither was given"
        raise InputError(f"A plan takes exactly one of `{first}` and `{second}`. {problem}.")
