"""`backward`: the engine, for a loop that the user keeps."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.batches import to_device
from samestep.data.step_input import MicroBatch
from samestep.distributed.communicator import Communicator, current_communicator
from samestep.distributed.tensors import is_sharded, local
from samestep.engine.engine import (
    compute_gradient,
    require_loss,
    scale_gradients,
    trained_and_frozen,
    transaction,
)
from samestep.engine.external_parameters import ExternalParameters
from samestep.engine.faults import scale_of
from samestep.engine.means import Counts, Expectations
from samestep.engine.passes import Job
from samestep.errors import InputError, SamestepError, raised_on_all_ranks, warn
from samestep.losses.terms import Loss
from samestep.losses.totals import Result
from samestep.modules import compat
from samestep.modules.wrappers import Modules
from samestep.rng.generators import RandomState
from samestep.rng.keys import Purpose, key

_WEIGHT_TOLERANCE = 1e-5


@dataclass
class _History:
    expected: Expectations = field(default_factory=Expectations)
    calls: int = 0
    first_strangers: set[Tensor] = field(default_factory=set)


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def backward(
    model: nn.Module,
    micro_batches: Iterable[Any],
    loss: Loss,
    *,
    scaler: Any = None,
    counts: Counts | None = None,
) -> Result:
    """Replace `model`'s gradients by the exact gradient of the step, and return its values.

    Call it on every rank, each with its own micro-batches: any number of them, or none. With a
    GradScaler the gradient is left scaled, as `scaler.step` expects.
    """
    comm = current_communicator("`backward`")
    with comm.together():
        if not isinstance(model, nn.Module):
            raise InputError(f"`backward` takes the model first, but got a {type(model).__name__}.")
        require_loss(loss)
        modules = Modules([model])
        modules.reshard()
        if model not in _histories:
            modules.refuse_unsupported(comm.size)
            _check_prepared(modules, comm, scaler)
            _require_equal_weights(modules, comm)
        compat.refuse_padded_loader(micro_batches, comm.size)
        history = _histories.setdefault(model, _History())
        history.calls += 1
        parameters, frozen = trained_and_frozen(modules.parameters())
        share = _GivenShare(micro_batches, modules, comm, history.calls)
    job = Job(comm, modules, parameters, frozen, share, loss_scale=scale_of(scaler, modules.device))
    with ExternalParameters(modules) as strangers, transaction(job) as passes:
        gradient = compute_gradient(passes, strangers.watching(loss), counts, history.expected)
        if gradient.is_empty:
            passes.reset()
            _leave_no_update(job.parameters, skip_scaler=job.loss_scale is not None)
        else:
            scale_gradients(job.parameters, gradient.factor * (job.loss_scale or 1))
    # Judgement waits for the second call: by then a GAN's other model has had its turn, and a
    # tensor that belongs to one batch has gone.
    if history.calls == 2:
        _warn_of_untrained(history.first_strangers & strangers.without_gradient)
    history.first_strangers = strangers.without_gradient if history.calls == 1 else set()
    return gradient.totals.result(grad_norm=0.0 if gradient.is_empty else gradient.norm)


def _warn_of_untrained(strangers: set[Tensor]) -> None:
    trained = {id(parameter) for model in _histories for parameter in model.parameters()}
    if shapes := sorted(tuple(leaf.shape) for leaf in strangers if id(leaf) not in trained):
        warn(
            f"The loss uses {len(shapes)} parameter(s) outside the model (shapes {shapes[:3]}), "
            "and `backward` gives them no gradient. To train them, pass "
            "`nn.ModuleList([model, ...])`; otherwise set their `requires_grad` to False."
        )


def _require_equal_weights(modules: Modules, comm: Communicator) -> None:
    if comm.size == 1:
        return
    replicated = [p.detach() for p in modules.parameters() if not is_sharded(p)]
    own = [float(parameter.abs().sum(dtype=torch.float64)) for parameter in replicated]
    first, *others = comm.exchange("the first `backward`", own)
    for rank, other in enumerate(others, 1):
        if len(other) != len(first) or not np.allclose(first, other, _WEIGHT_TOLERANCE, 0, True):
            raise raised_on_all_ranks(
                InputError(
                    f"Rank {rank}'s weights differ from rank 0's, so their gradients do not belong "
                    "to one model. Seed all ranks alike before making it, or wrap it in DDP."
                )
            )


def _check_prepared(modules: Modules, comm: Communicator, scaler: Any) -> None:
    if compat.gradient_scaler(modules.all, modules.parameters()) not in (None, scaler):
        raise InputError(
            "The model was prepared for fp16, so its optimizer will unscale the gradient with the "
            "framework's scaler. Pass that one: `scaler=accelerator.scaler`, or "
            "`scaler=fabric.strategy.precision.scaler`."
        )
    compat.warn_of_padded_loaders(modules.all, comm.size)


def _leave_no_update(parameters: list[Tensor], *, skip_scaler: bool) -> None:
    warn("This step has no targets on any rank, so `backward` leaves no gradient to apply.")
    if skip_scaler:
        # `scaler.step` fails when every gradient is None, but skips when one is infinite.
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).fill_(math.inf)


class _GivenShare:
    """The user's own micro-batches. They draw from the user's own random stream."""

    label = "`backward`"
    size = 1

    def __init__(
        self, micro_batches: Iterable[Any], modules: Modules, comm: Communicator, number: int
    ) -> None:
        if isinstance(micro_batches, Tensor | Mapping) or not isinstance(micro_batches, Iterable):
            raise InputError("`micro_batches` is a single batch. Pass a list of them: `[batch]`.")
        self._batches = list(micro_batches)
        self._device = modules.device
        self._start = RandomState()
        self._is_fresh = True
        self._number = number
        self.calls = [MicroBatch(ordinal, None) for ordinal in range(len(self._batches))]
        if modules.in_lockstep:
            numbers = comm.exchange("`backward` (its micro-batches)", len(self._batches))
            if 0 in numbers:
                raise raised_on_all_ranks(
                    InputError(
                        f"Rank {numbers.index(0)} passed no micro-batch, but under FSDP or "
                        "SyncBatchNorm every rank must run the model. Give it one that is fully "
                        "masked, or let `Run` make the cut."
                    )
                )
            self.calls += [MicroBatch(0, None, is_filler=True)] * (max(numbers) - len(self.calls))

    @property
    def combine_key(self) -> int:
        # Counted rather than drawn, since the second pass would take a draw back.
        return key(torch.initial_seed(), Purpose.COMBINE, self._number)

    def start_pass(self) -> None:
        if not self._is_fresh:
            self._start.restore()
        self._is_fresh = False

    def batch(self, index: int) -> Any:
        return to_device(self._batches[self.calls[index].ordinal], self._device)

    def shrink(self, ordinal: int) -> None:
        raise raised_on_all_ranks(
            SamestepError(
                f"Micro-batch {ordinal + 1} of one rank ran out of memory. Pass `backward` smaller "
                "micro-batches; the gradient stays the same. `Run` does that by itself."
            )
        )
