"""`evaluate`: an exact evaluation with no run."""

from collections.abc import Collection
from typing import Any

from torch import nn

from samestep import arguments
from samestep.data.source import Collate, Source, dataset_size
from samestep.distributed.communicator import current_communicator
from samestep.engine.evaluation import Evaluation, others_reached
from samestep.engine.findings import accepted_outcomes
from samestep.engine.layout import Limits, make_layout
from samestep.engine.stream_evaluation import evaluated
from samestep.errors import InputError
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.modules.mesh import data_parallel
from samestep.modules.wrappers import Modules

_DEFAULT_MICRO_BATCH = 32


def evaluate(
    model: nn.Module,
    dataset: Any,
    fn: Loss,
    *,
    micro_batch: int | None = None,
    micro_tokens: int | None = None,
    lengths: Any = None,
    collate: Collate | None = None,
    accept: Collection[str] = (),
) -> Result:
    """The terms of `fn` over the whole dataset. Call it on every rank.

    `model`, and any other module that `fn` uses, is in eval mode meanwhile. Modes and random
    state are left as they were. With no limit, micro-batches have 32 rows. A `Joint` sees the whole
    dataset as one group. The dataset may be a stream, and `lengths` is then a function of a record.
    """
    comm = current_communicator("`evaluate`")
    with comm.together():
        if not isinstance(model, nn.Module):
            raise InputError(f"`evaluate` takes the model first, but got a {type(model).__name__}.")
        modules = Modules([model])
        if micro_batch is None and micro_tokens is None:
            micro_batch = _DEFAULT_MICRO_BATCH
        replicas, accept = data_parallel(comm, modules), accepted_outcomes(accept)
        with evaluated(dataset, lengths, fn, modules, comm) as (held, known, stream):
            size = dataset_size(held)
            known = None if known is None else arguments.sample_lengths(known, size)
            layout = make_layout(replicas, modules, Limits(micro_batch, micro_tokens), known)
            source, others = Source(held, collate), others_reached(fn, modules)
            evaluation = Evaluation(
                replicas,
                modules,
                source,
                known,
                layout,
                accept=accept,
                stream=stream,
                others=others,
                checks_rotary=True,
            )
            return evaluation.run(fn)
