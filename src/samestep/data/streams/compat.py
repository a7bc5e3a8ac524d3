"""The private names of `datasets` that streams rely on. Tests pin them."""

import copy
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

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


def is_of_datasets(source: Any) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def nodes_of(dataset: Any) -> int:
    """How many `split_dataset_by_node` has split it among."""
    return int(getattr(getattr(dataset, "_distributed", None), "world_size", 1))


def is_its_shards(dataset: Any) -> bool:
    """Whether its shards, one after another, are known to give its records."""
    layer = getattr(dataset, "_ex_iterable", None)
    while type(layer).__name__ in _ROW_BY_ROW and not getattr(layer, "with_indices", False):
        layer = getattr(layer, "ex_iterable", None)
    return type(layer).__name__ in _READERS and not getattr(dataset, "_shuffling", None)


def _layers(dataset: Any) -> Iterator[Any]:
    layers = [getattr(dataset, "_ex_iterable", None)]
    while layers:
        if (layer := layers.pop()) is not None:
            layers += [getattr(layer, "ex_iterable", None), *getattr(layer, "ex_iterables", ())]
            yield layer


def functions_in(dataset: Any) -> Iterator[tuple[Any, bool]]:
    """Those of `map`, `filter` and `from_generator`, with arguments; and whether it is a filter."""
    for layer in _layers(dataset):
        is_filter = hasattr(layer, "mask_function")
        if function := getattr(layer, "mask_function" if is_filter else "function", None):
            yield partial(function, **getattr(layer, "fn_kwargs", None) or {}), is_filter
        builder = getattr(getattr(layer, "generate_examples_fn", None), "__self__", None)
        if function := getattr(getattr(builder, "config", None), "generator", None):
            yield partial(function, **layer.kwargs), False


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


def unread(dataset: Any) -> Any:
    """A copy with a position of its own, at the start."""
    dataset = copy.copy(dataset)
    dataset.load_state_dict(None)
    return dataset
