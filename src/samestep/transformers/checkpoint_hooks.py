"""The methods of Trainer that save, load or stop a run, as `SameStepTrainer` overrides them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from samestep.transformers import compat, sharding
from samestep.transformers.resuming import Checkpoints
from samestep.transformers.stepping import Stepper
from samestep.transformers.weights import loading_all


class CheckpointHooks(Trainer):
    """A base of `SameStepTrainer` alone, which sets these attributes."""

    _stepper: Stepper | None
    _checkpoints: Checkpoints
    _give_up: Callable[[], None] | None
    """Ends an evaluation, and the process, if a signal has come."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._stepper and _internal_call:
            self._stepper.recording.flush()
        super().save_model(output_dir, _internal_call)
        if self._stepper and output_dir and _internal_call and self.args.should_save:
            self._checkpoints.save(output_dir)

    # Trainer has no public hook for these.

    def _init_training_state(
        self, max_steps: Any, per_epoch: Any, epochs: Any, checkpoint: Any, trial: Any
    ) -> tuple[int, int]:
        """The epochs that are done, and the batches to skip: none, since the step says it all."""
        super()._init_training_state(max_steps, per_epoch, epochs, checkpoint, trial)
        return 0 if checkpoint is None else self._checkpoints.load(checkpoint, epochs), 0

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with loading_all(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with loading_all(self, str(self.state.best_model_checkpoint)):
            super()._load_best_model()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._checkpoints.loading_optimizer():
            if checkpoint is not None and sharding.is_sharded_by_user(self):
                sharding.load_optimizer(self, checkpoint)
            else:
                super()._load_optimizer_and_scheduler(checkpoint)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if sharding.is_sharded_by_user(self):
            sharding.save_optimizer(self, super()._save_optimizer_and_scheduler, output_dir)
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and sharding.is_sharded_by_user(self):
            sharding.save_model(self, super()._save, output_dir)
        else:
            super()._save(output_dir, state_dict)

    def _run_epoch(self, *args: Any, **loop: Any) -> None:
        if not self._checkpoints.is_due or self._checkpoints.make_up(loop):
            super()._run_epoch(*args, **loop)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._checkpoints.latest = [grad_norm, kwargs.get("learning_rate")]
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        self._checkpoints.stop_if_asked(trial, [])

    def _evaluate(self, trial: Any, ignore_keys: Any, skip_scheduler: bool = False) -> Any:
        if skip_scheduler and self.state.global_step:
            return {}  # `eval_on_start` after a resume, which early stopping would count.
        due = [] if skip_scheduler else [True, self.control.should_save]
        self._checkpoints.stop_if_asked(trial, due)
        # With several datasets, a resume would log the finished ones again.
        give_up = partial(self._checkpoints.stop_if_asked, trial, due)
        is_one = not isinstance(self.eval_dataset, dict)
        with compat.replaced(self, "_give_up", give_up if is_one else None):
            return super()._evaluate(trial, ignore_keys, skip_scheduler)
