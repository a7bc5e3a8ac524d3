"""Opens a framework's training data, if it has streams."""

from typing import Any

from samestep.data.plan import PlanSpec
from samestep.data.source import Source
from samestep.data.streams.reader import Reader, sources_in
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError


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
