"""The private names of `datasets` that streams rely on. Tests pin them."""

import atexit
import copy
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Literal

Role = Literal["read", "map", "filter"]

STATE_KEY = "examples_iterable"
_SLEEP = "SLEEP_TIME_ON_THREADS_SHUTDOWN"
_READERS = {"ExamplesIterable", "ArrowExamplesIterable"}
# Not `take`, `skip`, `shuffle` or `interleave_datasets`, whose shards hold other records than the
# whole does, or whose state leaves out a buffer.
_ROW_BY_ROW = {
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
}
# The functions of `batch`, whose records are the batches.
_BATCHING = {"_batch_fn", "_batch_arrow_table"}

_earliest_exit = float("-inf")


def is_of_datasets(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def nodes_of(dataset: Any) -> int:
    """How many `split_dataset_by_node` has split it among."""
    return int(getattr(getattr(dataset, "_distributed", None), "world_size", 1))


def is_its_shards(dataset: Any) -> bool:
    """Whether its shards, one after another, are known to give its records."""
    layer = getattr(dataset, "_ex_iterable", None)
    while type(layer).__name__ in _ROW_BY_ROW and not _spans_shards(layer):
        layer = getattr(layer, "ex_iterable", None)
    return type(layer).__name__ in _READERS and not getattr(dataset, "_shuffling", None)


def _spans_shards(layer: Any) -> bool:
    """Whether its records would be others if it began anew in each shard."""
    if getattr(layer, "with_indices", False) or getattr(layer, "drop_last_batch", False):
        return True
    if not _maps_batches(layer):
        return False
    takes_all = (layer.batch_size or 0) <= 0
    return takes_all or getattr(layer.function, "__name__", None) in _BATCHING


def _maps_batches(layer: Any) -> bool:
    return type(layer).__name__ == "MappedExamplesIterable" and layer.batched


def has_batched_map(dataset: Any) -> bool:
    return any(map(_maps_batches, _layers(dataset)))


def _layers(dataset: Any) -> Iterator[Any]:
    layers = [getattr(dataset, "_ex_iterable", None)]
    while layers:
        if (layer := layers.pop()) is not None:
            layers += [getattr(layer, "ex_iterable", None), *getattr(layer, "ex_iterables", ())]
            yield layer


def functions_in(dataset: Any) -> Iterator[tuple[Any, Role]]:
    """Those of `map`, `filter` and `from_generator`, with arguments; and which each is."""
    for layer in _layers(dataset):
        role: Role = "filter" if hasattr(layer, "mask_function") else "map"
        if function := getattr(layer, "mask_function" if role == "filter" else "function", None):
            yield partial(function, **getattr(layer, "fn_kwargs", None) or {}), role
        builder = getattr(getattr(layer, "generate_examples_fn", None), "__self__", None)
        if function := getattr(getattr(builder, "config", None), "generator", None):
            yield partial(function, **layer.kwargs), "read"


def shards_in(dataset: Any) -> Iterator[Any]:
    """What its readers are given, which for files includes their paths."""
    for layer in _layers(dataset):
        for value in getattr(layer, "kwargs", {}).values():
            yield from value if isinstance(value, list) else ()


def is_plain_table(dataset: Any) -> bool:
    """Whether its records are the rows of its Arrow tables, with nothing decoded or mapped."""
    layer = getattr(dataset, "_ex_iterable", None)
    while type(layer).__name__ == "SelectColumnsIterable":
        layer = getattr(layer, "ex_iterable", None)
    is_arrow = type(layer).__name__ == "ArrowExamplesIterable"
    is_formatted = getattr(dataset, "_formatting", True)
    return is_arrow and not is_formatted and _is_plain(dataset.features)


def _is_plain(feature: Any) -> bool:
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if type(feature).__name__ in ("List", "LargeList"):
        return _is_plain(feature.feature)
    return type(feature).__name__ in ("Value", "ClassLabel")


def before_maps(dataset: Any) -> Iterator[Any] | None:
    """Its rows as they are stored, if they are tables that go through a `map` or `filter`."""
    *_, reader = _layers(dataset)
    if type(reader).__name__ != "ArrowExamplesIterable" or not any(functions_in(dataset)):
        return None
    return (row for _, row in copy.copy(reader))


def unread(dataset: Any) -> Any:
    """A copy with a position of its own, at the start."""
    own = copy.copy(dataset)
    own.__dict__ = dict(vars(dataset))  # Its `__setstate__` takes over the original's.
    own._ex_iterable = _copied(dataset._ex_iterable)
    own.load_state_dict(None)
    return own


def _copied(layer: Any) -> Any:
    """Each layer has a position, and `data.skip(n)` shares its layers with `data.take(n)`."""
    own = copy.copy(layer)
    if hasattr(layer, "ex_iterable"):
        own.ex_iterable = _copied(layer.ex_iterable)
    if hasattr(layer, "ex_iterables"):
        own.ex_iterables = list(map(_copied, layer.ex_iterables))
    return own


class _OnePass(dict[str, Any]):
    """A state that is spent once applied. `datasets` would begin every later pass there too."""

    is_spent = False

    def __getitem__(self, name: str) -> Any:
        self.is_spent |= name == STATE_KEY and is_own_frame(sys._getframe(1))
        return super().__getitem__(name)

    def __bool__(self) -> bool:
        return not self.is_spent


def for_one_pass(state: Any) -> Any:
    """Any `state_dict`, which may hold those of `datasets` at any depth."""
    if type(state) is dict:
        if STATE_KEY in state:
            return _OnePass(state)
        return {name: for_one_pass(item) for name, item in state.items()}
    return type(state)(map(for_one_pass, state)) if type(state) in (list, tuple) else state


def show_loaded_state(dataset: Any) -> None:
    """Until its next record, its `state_dict` would still give where it stood before."""
    state = getattr(dataset, "_starting_state_dict", None)
    if isinstance(state, _OnePass) and state and state.get("epoch") == dataset.epoch:
        dataset._state_dict = dict(state)


def is_own_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "datasets.iterable_dataset"


def is_endless(dataset: Any) -> bool:
    return _is_endless(getattr(dataset, "_ex_iterable", None))


def _is_endless(layer: Any) -> bool:
    kind = type(layer).__name__
    if layer is None or kind == "TakeExamplesIterable":
        return False
    if kind == "RepeatExamplesIterable" and layer.num_times is None:
        return True
    if parts := getattr(layer, "ex_iterables", None):
        reads_all = getattr(layer, "stopping_strategy", "").startswith("all_exhausted")
        return (any if reads_all or kind.startswith("Vertically") else all)(map(_is_endless, parts))
    return _is_endless(getattr(layer, "ex_iterable", None))


def sleeps_when_closed(source: Any) -> bool:
    """As a shuffled or interleaved reading of Parquet does."""
    return is_of_datasets(source) and any(
        (hasattr(layer, "stopping_strategy") or hasattr(layer, "max_input_shards"))
        and getattr(layer, "sleep_on_threads_shutdown", False)
        for layer in _layers(source)
    )


@contextmanager
def without_sleep(sleeps: bool) -> Iterator[None]:
    """The sleep lets Arrow's threads end before Python does, so it is put off until then."""
    global _earliest_exit
    config = sys.modules.get("datasets.config")
    if not sleeps or not (seconds := getattr(config, _SLEEP, 0)):
        yield
        return
    setattr(config, _SLEEP, 0)
    try:
        yield
    finally:
        setattr(config, _SLEEP, seconds)
        _earliest_exit = time.monotonic() + seconds


@atexit.register
def _sleep_what_is_owed() -> None:
    if (seconds := _earliest_exit - time.monotonic()) > 0:
        time.sleep(seconds)
