"""Hands a mixture to TRL, which takes one `Dataset` and may drop or merge its rows."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset, IterableDataset, concatenate_datasets
from torch.utils.data import ChainDataset, ConcatDataset

from samestep.errors import InputError


class Sources:
    def __init__(self, dataset: ConcatDataset[Any]) -> None:
        self._parts: list[Any] = list(dataset.datasets)
        for nth, part in enumerate(self._parts):
            if not isinstance(part, Dataset):
                raise InputError(
                    f"Source {nth} of the ConcatDataset is a {type(part).__name__}, but TRL "
                    "prepares only a `datasets.Dataset`. Convert it with `Dataset.from_list`."
                )
            if (own := set(part.column_names)) != (first := set(self._parts[0].column_names)):
                raise InputError(
                    f"Source {nth} has the columns {sorted(own)} and source 0 has {sorted(first)}, "
                    "but TRL reads all in one format. Make them alike, as with `select_columns`."
                )
        self.joined = concatenate_datasets(self._parts)
        self.sizes = list(map(len, self._parts))

    def prepared(self, prepare: Callable[[Dataset], Dataset]) -> Dataset:
        """Each on its own, so that no packed row or shuffle mixes two."""
        parts = list(map(prepare, self._parts))
        self.sizes = list(map(len, parts))
        return concatenate_datasets(parts)


class Streams:
    def __init__(self, dataset: ChainDataset) -> None:
        self._parts: list[Any] = list(dataset.datasets)
        for nth, part in enumerate(self._parts):
            if not isinstance(part, IterableDataset):
                raise InputError(
                    f"Source {nth} of the ChainDataset is a {type(part).__name__}, but TRL streams "
                    "only a `datasets.IterableDataset`. Convert it with `to_iterable_dataset`."
                )
            if (own := set(next(iter(part), ()))) != (first := set(next(iter(self._parts[0]), ()))):
                raise InputError(
                    f"Source {nth} has the columns {sorted(own)} and source 0 has {sorted(first)}, "
                    "but TRL reads all in one format. Make them alike, as with `select_columns`."
                )
        self.joined = concatenate_datasets(self._parts[:1])
        """TRL only looks at its first record."""

    def prepared(self, prepare: Callable[[Any], Any]) -> ChainDataset:
        return ChainDataset(list(map(prepare, self._parts)))
