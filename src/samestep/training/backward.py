"""`backward`: the engine, for a loop that the user keeps."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from samestep.data.given import GivenStep
from samestep.distributed.communicator import Communicator, current_communicator
from samestep.distributed.tensors import local
from samestep.engine.external_parameters import warn_of_untrained
from samestep.engine.findings import accepted_outcomes
from samestep.engine.loss_scale import scale_of
from samestep.engine.passes import Counts
from samestep.engine.step_engine import Settings, StepEngine
from samestep.errors import InputError, raised_on_all_ranks, warn
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.modules import compat
from samestep.modules.mesh import data_parallel
from samestep.modules.wrappers import Modules

_engines: WeakKeyDictionary[nn.Module, tuple[Communicator, StepEngine]] = WeakKeyDictionary()


def backward(
    model: nn.Module,
    micro_batches: Iterable[Any],
    loss: Loss,
    *,
    scaler: Any = None,
    counts: Counts | None = None,
    accept: Collection[str] = (),
) -> Result:
    """Replace `model`'s gradients by the exact gradient of the step, and return its values.

    Call it on every rank, each with its own micro-batches: any number of them, or none. With a
    GradScaler the gradient is left scaled, as `scaler.step` expects.
    """
    comm = current_communicator("`backward`")
    with comm.together():
        if not isinstance(model, nn.Module):
            raise InputError(f"`backward` takes the model first, but got a {type(model).__name__}.")
        modules = Modules([model])
        modules.reshard()
        compat.refuse_padded_loader(micro_batches, comm.size)
        if model not in _engines or _engines[model][0].job is not comm:
            modules.refuse_unsupported(comm.size)
            _check_prepared(modules, comm, scaler)
            settings = Settings(on_nonfinite="keep", searches_every_step=True)
            replicas = data_parallel(comm, modules)
            _engines[model] = replicas, StepEngine(replicas, settings)
        replicas, engine = _engines[model]
        engine.findings.accept = accepted_outcomes(accept)
        step = _given_step(micro_batches, modules, replicas, engine.steps + 1)
    scale, parameters = scale_of(scaler, modules.device, replays=False), modules.parameters()
    earlier = engine.external.found() if engine.steps == 1 else []
    try:
        gradient = engine.gradient(step, loss, modules, parameters, counts=counts, loss_scale=scale)
    finally:
        engine.release()  # Or the model would keep itself alive.
    if gradient.is_empty:
        _leave_no_update(parameters, skip_scaler=scale is not None)
    # Judgement waits for the second call: by then a GAN's other model has had its turn.
    if earlier:
        trained = {id(parameter) for each in _engines for parameter in each.parameters()}
        others = (leaf for leaf in earlier if id(leaf) not in trained)
        warn_of_untrained(others, "pass `backward` an `nn.ModuleList([model, ...])`")
    return gradient.totals.result(grad_norm=gradient.norm)


def _given_step(micro_batches: Any, modules: Modules, comm: Communicator, number: int) -> GivenStep:
    if isinstance(micro_batches, Tensor | Mapping) or not isinstance(micro_batches, Iterable):
        raise InputError("`micro_batches` is a single batch. Pass a list of them: `[batch]`.")
    batches, fillers = list(micro_batches), 0
    if modules.in_lockstep:
        numbers = comm.exchange("`backward` (its micro-batches)", len(batches))
        if 0 in numbers:
            raise raised_on_all_ranks(
                InputError(
                    f"Rank {numbers.index(0)} passed no micro-batch, but under FSDP or "
                    "SyncBatchNorm every rank must run the model. Give it one that is fully "
                    "masked, or let `Run` make the cut."
                )
            )
        fillers = max(numbers) - len(batches)
    return GivenStep(batches, fillers, modules.device, number, comm.size)


def _check_prepared(modules: Modules, comm: Communicator, scaler: Any) -> None:
    if compat.gradient_scaler(modules.all, modules.parameters()) not in (None, scaler):
        raise InputError(
            "The model was prepared for fp16, so its optimizer will unscale the gradient with the "
            "framework's scaler. Pass that one: `scaler=accelerator.scaler`, or "
            "`scaler=fabric.strategy.precision.scaler`."
        )
    compat.refuse_read_padded_loaders(modules.all, comm.size)


def _leave_no_update(parameters: list[nn.Parameter], *, skip_scaler: bool) -> None:
    warn("This step has no targets on any rank, so `backward` leaves no gradient to apply.")
    # `scaler.step` fails when every gradient is None, but skips when one is infinite.
    for parameter in parameters if skip_scaler else ():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).fill_(math.inf)
