"""The one loop over micro-batches, and the reduction that ends it."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from samestep.data.step_input import MicroBatch, StepInput, is_out_of_memory
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded, local_gradients
from samestep.engine.plain_sum import PlainSum
from samestep.engine.tree_sum import TreeSum
from samestep.errors import InputError, raised_on_all_ranks, warn
from samestep.losses.totals import TermRecorder, Totals
from samestep.modules.buffers import Buffers
from samestep.modules.wrappers import Modules

T = TypeVar("T")


@dataclass
class Job:
    """What one gradient is computed from."""

    comm: Communicator
    modules: Modules
    """Every module that the loss may run."""
    parameters: list[Tensor]
    """Those that get the gradient, in the same order on every rank."""
    frozen: list[Tensor]
    """Those that join them, should the loss unfreeze them."""
    share: StepInput
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    loss_scale: float | None = None
    bitwise: bool = False
    trains_all: bool = False
    """Whether `parameters` is known to hold all of the modules' that need a gradient."""

    @property
    def title(self) -> str:
        """Opens a message about this job."""
        return self.share.label[0].upper() + self.share.label[1:]


class Gradient(NamedTuple):
    """A finished computation. `.grad` times `factor` is the step's gradient."""

    totals: Totals
    raw_norm: float
    factor: float = 1.0

    @property
    def norm(self) -> float:
        return self.raw_norm * self.factor

    @property
    def is_empty(self) -> bool:
        """Whether the step held no target at all."""
        return self.totals.terms["loss"].is_empty

    @property
    def loss_is_finite(self) -> bool:
        return math.isfinite(self.totals.terms["loss"].value)

    @property
    def applies(self) -> bool:
        """Whether an update can be made of it."""
        return self.loss_is_finite and math.isfinite(self.norm)


class Redo(Exception):
    """Raised on all ranks once the job has changed: its share is cut smaller, or it trains more."""


class _Report(NamedTuple):
    usage: Any
    sheet: Any
    buffer_shapes: int
    ran: bool
    parameters: int
    unfrozen: list[int]


class Passes:
    """Runs a job's micro-batches as often as needed, each time from the same state."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.buffers = Buffers(job.modules)
        self._is_dirty = False
        self._out_of_memory: int | None = None
        self.reset()

    def reset(self) -> None:
        """Undo every earlier pass."""
        job = self.job
        if self._is_dirty:
            self.buffers.restore()
            job.modules.reshard()
        self._is_dirty = False
        for parameter in job.parameters:
            parameter.grad = None
        self.sum = (TreeSum if job.bitwise else PlainSum)(job.comm, job.modules, job.parameters)

    def visit(self, work: Callable[[MicroBatch, Any], None]) -> None:
        """Call `work` on each of this rank's micro-batches. A meeting of the ranks must follow."""
        job, self._is_dirty = self.job, True
        job.share.start_pass()
        for index, call in enumerate(job.share.calls):
            self.buffers.restart_power_iterations()
            before_filler = Buffers(job.modules) if call.is_filler else None
            try:
                work(call, job.share.batch(index))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if job.modules.in_lockstep:
                    error.add_note(
                        "samestep cannot redo this step while other ranks wait inside FSDP or "
                        "SyncBatchNorm. Set a smaller `micro_batch` or `micro_tokens`."
                    )
                    raise
                self._out_of_memory = call.ordinal
                return
            if before_filler:
                before_filler.restore()

    def visit_backward(self, work: Callable[[MicroBatch, Any], None]) -> None:
        """`visit`, for `work` that leaves gradients."""

        def work_and_take(call: MicroBatch, batch: Any) -> None:
            work(call, batch)
            self.sum.take(call.ordinal)

        with self.sum.collecting():
            self.visit(work_and_take)
        if self.job.bitwise:
            self._refuse_moved_buffers()

    def exchange(self, stage: str, payload: T) -> list[T]:
        """Exchange `payload`, unless some rank has run out of memory."""
        job = self.job
        own, self._out_of_memory = self._out_of_memory, None
        answers = job.comm.exchange(f"{job.share.label}{stage}", (own, payload))
        for failed, _ in answers:
            if failed is not None:
                job.share.shrink(failed)
                raise Redo
        return [answer for _, answer in answers]

    def reduce(self, recorder: TermRecorder) -> Gradient:
        """Add up gradients and terms over the ranks, and make the buffers equal."""
        job = self.job
        # A GPU is waited for once, after the reduction; a CPU's numbers can ride along at once.
        early = _can_read_at_once(job)
        sheet = recorder.read()[0] if early else None
        own = _Report(
            self.sum.report(),
            sheet,
            self.buffers.shapes(),
            bool(job.share.calls),
            len(job.parameters),
            [index for index, parameter in enumerate(job.frozen) if parameter.requires_grad],
        )
        reports = self.exchange("", own)
        if len({report.parameters for report in reports}) > 1:
            problem = "The ranks train different numbers of parameters."
            raise raised_on_all_ranks(
                InputError(f"{problem} Freeze and unfreeze the same ones on every rank.")
            )
        if unfrozen := {index for report in reports for index in report.unfrozen}:
            # Also on a rank with no samples, whose loss never ran.
            job.parameters += [job.frozen[index].requires_grad_() for index in sorted(unfrozen)]
            job.frozen = [p for index, p in enumerate(job.frozen) if index not in unfrozen]
            raise Redo
        self.sum.reduce([report.usage for report in reports])
        source = next((rank for rank, report in enumerate(reports) if report.ran), 0)
        same_shapes = len({report.buffer_shapes for report in reports}) == 1
        self.buffers.share(job.comm, source, same_shapes=same_shapes)
        with_gradient = [parameter for parameter in job.parameters if parameter.grad is not None]
        sheet, norms = recorder.read(*_norms(local_gradients(with_gradient)))
        if early:
            gradient = Gradient(Totals([report.sheet for report in reports]), math.hypot(*norms))
        else:
            own_norm = math.hypot(*map(self._share_of_norm, norms, with_gradient))
            sheets, norms = zip(*self.exchange(" (its numbers)", (sheet, own_norm)), strict=True)
            gradient = Gradient(Totals(sheets), math.hypot(*norms))
        if "loss" not in gradient.totals.terms:
            raise raised_on_all_ranks(
                InputError("No rank passed a micro-batch. Pass at least one in all.")
            )
        if not with_gradient and not gradient.is_empty:
            warn(
                "The loss reached none of the parameters being trained, so nothing was learned. "
                "Check for `detach()`, `no_grad`, or an optimizer made for another model."
            )
        return gradient

    def _share_of_norm(self, norm: float, parameter: Any) -> float:
        """This rank's part, such that each distinct element counts once over all ranks."""
        if not is_sharded(parameter):
            return norm if self.job.comm.rank == 0 else 0.0
        return norm * math.sqrt(parameter.device_mesh.shape[-1] / self.job.comm.size)

    def _refuse_moved_buffers(self) -> None:
        for slot in self.buffers.slots:
            if isinstance(slot.module, _BatchNorm) or slot.is_power_iteration:
                continue
            if slot.current.shape != slot.saved.shape or not torch.allclose(
                slot.current, slot.saved, rtol=0, atol=0, equal_nan=True
            ):
                raise InputError(
                    f"The forward pass changed the buffer `{slot.name}` of a "
                    f"{type(slot.module).__name__}, so each micro-batch depends on those before it "
                    "on its rank. Update it between steps, or use `bitwise=False`."
                )


def _can_read_at_once(job: Job) -> bool:
    return not job.modules.sharded and all(parameter.is_cpu for parameter in job.parameters)


def _norms(gradients: list[Tensor]) -> list[Tensor]:
    """The norm of each gradient, in order, as flat tensors."""
    if not gradients:
        return []
    if len({(gradient.device, gradient.dtype) for gradient in gradients}) > 1:
        return [norm for gradient in gradients for norm in _norms([gradient])]
    dtype = torch.promote_types(gradients[0].dtype, torch.float32)
    return [torch.stack(torch._foreach_norm(gradients, 2, dtype=dtype))]
