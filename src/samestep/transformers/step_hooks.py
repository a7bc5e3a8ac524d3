"""The methods of Trainer that one turn of its loop calls, as `SameStepTrainer` overrides them."""

from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer

from samestep.data.planned import PlannedStep
from samestep.engine.layout import Limits
from samestep.errors import InputError
from samestep.transformers import compat
from samestep.transformers.counting import input_tokens
from samestep.transformers.objective import Objective
from samestep.transformers.stepping import Stepper


class StepHooks(Trainer):
    """A base of `SameStepTrainer` alone, which sets these attributes."""

    _stepper: Stepper | None
    _objective: Objective | None
    _limits: Limits

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """One empty batch stands for the coming step, whose samples `_whole_step` loads."""
        return [] if self._running.epoch_is_over else [{}], None

    def _whole_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """The loop's `training_step`: leaves the exact gradient, which Trainer then applies."""
        number, stepper = self.state.global_step + 1, self._running
        optimizer: Any = self.optimizer
        model.train()
        optimizer.train()
        stepper.feed.begin_step(number)
        step = PlannedStep(stepper.feed, number, 0, f"step {number}")
        assert self._objective is not None
        applies = stepper.backward(step, self._objective, model, self, self._clip_norm)
        # With these, Trainer steps neither the optimizer nor the scheduler.
        self.accelerator.sync_gradients = applies
        compat.mark_skipped(optimizer, not applies)
        if batches := stepper.batches(number):
            # Trainer adds the operations of `inputs` itself, so one micro-batch is left to it.
            self.current_flos += sum(map(self.floating_point_ops, batches[1:]))
            inputs.update(batches[0])
        interval = self.args.torch_empty_cache_steps
        if interval is not None and self.state.global_step % interval == 0:
            clear_device_cache()
        return torch.full((), stepper.losses[-1] if applies else 0.0, device=self.args.device)

    def floating_point_ops(self, inputs: Any) -> int:
        """Trainer's estimate, which walks the whole model, made once for each shape of batch."""
        known = self._stepper.operations if self._stepper else {}
        shapes = tuple(getattr(value, "shape", None) for value in inputs.values())
        if shapes not in known:
            known[shapes] = super().floating_point_ops(inputs)
        return known[shapes]

    # Trainer has no public hook for these.

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._running.is_clipped:
            return self._running.norm
        return super()._clip_grad_norm(model)  # type: ignore[no-untyped-call]

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        known = self._running.norm if grad_norm is None else grad_norm
        return super()._get_grad_norm(model, known)  # type: ignore[no-untyped-call]

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """Ranks run different numbers of micro-batches, so they add up once a step."""
        wanted = self.args.include_num_input_tokens_seen
        if wanted != "no" and self._limits.packed:
            self.state.num_input_tokens_seen += self._real_tokens()
        elif wanted != "no":
            batches = self._running.batches(self.state.global_step + 1)
            own = sum(input_tokens(self, batch) for batch in batches)
            self.state.num_input_tokens_seen += sum(self._running.comm.exchange("tokens", own))

    @property
    def _running(self) -> Stepper:
        if self._stepper is None:
            raise InputError("SameStepTrainer runs its steps only inside `train()`. Call that.")
        return self._stepper

    def _clip_norm(self) -> float | None:
        """The limit that the engine applies as it scales the gradient, unless the user clips."""
        is_users = compat.overrides_clipping(self, StepHooks)
        return None if is_users or self.args.max_grad_norm <= 0 else self.args.max_grad_norm

    def _real_tokens(self) -> int:
        """Those of the open step, which is packed."""
        lengths: Any = self._running.feed.step(self.state.global_step + 1).samples.lengths
        return int(lengths.sum())
