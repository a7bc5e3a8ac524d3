"""`Stream`: records that are read in order, perhaps from shards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, IterableDataset

from samestep.errors import InputError


class Stream(IterableDataset[Any]):
    """Says how a stream's work can be shared. Any iterable is a stream without it.

    Args:
        records: An iterable, or a function that returns one. With `shards`, a function of a shard.
        shards: File names, or whatever else `records` takes. The ranks share their reading.
        decode: Makes a sample of a record, only on the rank that trains on it, and in its workers.
            What it draws from the global generators is keyed by the record's place in the run.
    """

    def __init__(
        self,
        records: Iterable[Any] | Callable[..., Iterable[Any]],
        *,
        shards: Sequence[Any] | None = None,
        decode: Callable[[Any], Any] | None = None,
    ) -> None:
        if isinstance(records, DataLoader):
            raise InputError(
                "A DataLoader was passed where a stream belongs. samestep forms the batches "
                "itself: pass `loader.dataset`, and its collate function as `collate`."
            )
        if isinstance(records, str | bytes | dict | Stream) or not can_be_read(records):
            raise InputError(
                f"A stream is an iterable of records, or a function that returns one, but this is "
                f"{records!r:.60}. Pass one, such as a single split of `load_dataset`."
            )
        if isinstance(records, Iterator) and not isinstance(records, IterableDataset):
            raise InputError(
                f"The stream is a {type(records).__name__}, which can be read only once, so there "
                "could be no second pass and no resume. Pass the function that makes it, or for a "
                "node of torchdata, `torchdata.nodes.Loader(node)`."
            )
        if shards is not None and (
            isinstance(shards, str) or not isinstance(shards, Sequence) or not callable(records)
        ):
            raise InputError(
                "`shards` is a list in a fixed order, and `records` is then a function of one of "
                "them: `Stream(read, shards=sorted(paths))`."
            )
        if decode is not None and not callable(decode):
            raise InputError(f"`decode` is {decode!r:.60}. Pass a function of a record.")
        self.records: Any = records
        self.shards = None if shards is None else list(shards)
        self.decode = decode

    def __iter__(self) -> Iterator[Any]:
        """The samples in their own order, for use outside samestep."""
        parts = [opened(self.records)] if self.shards is None else map(self.records, self.shards)
        for part in parts:
            yield from map(self.decode, part) if self.decode else part


def can_be_read(source: Any) -> bool:
    return callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")


def opened(records: Any) -> Any:
    return records() if callable(records) and not isinstance(records, Iterable) else records


def is_stream(dataset: Any) -> bool:
    """Whether it can be read in order, but not by index."""
    if isinstance(dataset, DataLoader) or hasattr(dataset, "batch_sampler"):
        return False
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    is_iterable = callable(dataset) or isinstance(dataset, Iterable)
    return isinstance(dataset, IterableDataset) or (is_iterable and not is_indexed)


def is_or_holds_streams(dataset: Any) -> bool:
    """Whether it is a stream, or a mixture's list with one."""
    if isinstance(dataset, list | tuple):
        kinds = IterableDataset, FunctionType, MethodType, partial
        return any(issubclass(kind, kinds) for kind in set(map(type, dataset)))
    return is_stream(dataset)


def sources_in(dataset: Any) -> list[Any] | None:
    """Those of a mixture."""
    parts = dataset.datasets if isinstance(dataset, ChainDataset | ConcatDataset) else dataset
    return list(parts) if isinstance(parts, list | tuple) else None


def as_stream(source: Any) -> Stream:
    return source if isinstance(source, Stream) else Stream(source)
