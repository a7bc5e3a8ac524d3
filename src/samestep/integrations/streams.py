"""Opens a framework's data, if it has streams."""

from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from samestep.data.plan import PlanSpec
from samestep.data.source import Source
from samestep.data.streams.evaluated import EvaluatedStream
from samestep.data.streams.reader import Reader
from samestep.data.streams.stream import is_stream, sources_in
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError
from samestep.rng.generators import preserved

_KEPT_SETTINGS = (
    "collate_fn",
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
)


def streamed_size(dataset: Any, *, is_mixed: bool) -> list[int | None] | None:
    """What `Plan` takes as `size`."""
    if not is_mixed:
        return None
    if (sources := sources_in(dataset)) is None:
        raise InputError(
            f"`mix` weighs the parts of a ChainDataset, but the training stream is a "
            f"{type(dataset).__name__}. Pass `torch.utils.data.ChainDataset([a, b])`."
        )
    return [None if is_stream(source) else len(source) for source in sources]


def require_steps(steps: int) -> int:
    if steps < 1:
        raise InputError(
            "A stream's size is not known, so epochs cannot say how long the run is. Set "
            "`max_steps`."
        )
    return steps


def open_streams(
    plan: PlanSpec, source: Source, comm: Communicator
) -> tuple[PlanSpec, Reader | None]:
    """Gives `source` the records in its dataset's place. Every rank must call."""
    if not plan.is_streamed:
        return plan, None
    reader = Reader(plan, source.dataset, comm.job, has_epochs=False)
    source.dataset = reader.held
    return reader.plan, reader


def held_loader(
    loader: Any, dataset: Any, rows: int, comm: Communicator, most: int | None = None
) -> DataLoader[Any]:
    """Like `loader`, on one pass over a stream, read beforehand. Every rank must call.

    A framework's evaluation must know its batches first. With `most`, only so many are read.
    """
    with preserved(), closing(EvaluatedStream(dataset, None, comm.job, most)) as stream:
        stream.hold_all()
    return DataLoader(
        stream.held,  # type: ignore[arg-type]
        rows,
        sampler=DistributedSampler(stream.held, comm.size, comm.rank, shuffle=False),  # type: ignore[arg-type]
        **{name: getattr(loader, name) for name in _KEPT_SETTINGS},
    )
