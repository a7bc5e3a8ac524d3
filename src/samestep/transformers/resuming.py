"""What the trainer adds to a checkpoint, so that a resumed run equals an unbroken one."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_callback import ExportableState

from samestep.data.plan import StepSamples, membership
from samestep.distributed.signals import stop
from samestep.errors import CheckpointError, raised_on_all_ranks, warn
from samestep.integrations.frozen import Frozen
from samestep.integrations.plans import FORMAT, require_no_gap, require_same_plan
from samestep.integrations.settings import Settings
from samestep.integrations.trainable import Trainable
from samestep.lineage import Lineage, require_steps_left
from samestep.record.facts import Trained
from samestep.transformers import compat
from samestep.transformers.branching import run_of
from samestep.transformers.stepping import Stepper

_PLAN_FILE = "samestep_plan.json"
_RESUME_FILE = "samestep_resume.json"


class Checkpoints(TrainerCallback):
    """Those of one call of `train`."""

    def __init__(self, trainer: Any, stepper: Stepper, lineage: Lineage, directory: str) -> None:
        self.is_due = False
        """Whether the resumed checkpoint was saved before an evaluation, or its epoch's end."""
        self.is_epoch_over = False
        """Whether something is due, and no step of that epoch."""
        self.latest: list[Any] = [None, None]
        """The gradient norm and the rate of the last step, for the log that ends an epoch."""
        self._trainer = trainer
        self._stepper = stepper
        self._lineage = lineage
        self._directory = directory
        self._earlier: Path | None = None
        """The directory of the run whose checkpoint was loaded."""
        self._plan = stepper.feed.plan
        self._saved: dict[str, Any] = {}
        self._settings: Settings | None = None
        self._frozen: Frozen | None = None
        self._trainable = Trainable(trainer.model)
        self._is_in_epoch = False
        self._saved_at: tuple[int, bool] | None = None
        self._has_stopped_early = False
        self._interrupted: list[bool] = []
        """`should_evaluate` and `should_save`, if a stop came before the evaluation's end."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_in_epoch = True

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_in_epoch = False

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_at = state.global_step, self._is_in_epoch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        settings = self.note_settings()
        if self._saved:
            if not self._lineage.parent:
                settings.require_same(self._saved["settings"])
            compat.set_last_logged_step(self._trainer, self._saved["last_logged_step"])
        settings.note_training()
        trainer, stepper = self._trainer, self._stepper
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else None
        trained = Trained(trainer.model, [self._optimizer], [trainer.lr_scheduler], precision)
        done = state.global_step
        stepper.recording.open(self._directory, stepper.feed, done, trained, self._earlier)

    def restore_frozen(self) -> None:
        """Call after every callback's `on_train_begin`, which may freeze layers again."""
        self._frozen = Frozen(self._trainer.model, self._saved.get("requires_grad", {}))

    @property
    def _optimizer(self) -> Any:
        optimizer = self._trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    @contextmanager
    def loading_optimizer(self) -> Iterator[None]:
        """A branch keeps the script's rates. Every rank must call."""
        settings, done = self.note_settings(), self._trainer.state.global_step
        self._trainable.require_same_held(self._saved.get("trainable"), [self._optimizer])
        if not self._lineage.parent:
            yield
            return
        branch = settings.branch(self._saved.get("settings"))
        with ExitStack() as undo:
            if branch.has_new_schedule:
                scheduler = self._trainer.lr_scheduler
                undo.enter_context(compat.replaced(scheduler, "load_state_dict", lambda _: None))
            yield
        # The parent's scheduler has counted the steps that made an update.
        counted = next(iter(branch.parents_counts), None)
        branch.apply([done if counted is None else counted], self._plan.steps - done)

    def note_settings(self) -> Settings:
        """Call before the optimizer's state is loaded."""
        if self._settings is None:
            made = [self._optimizer], [self._trainer.lr_scheduler]
            self._settings = Settings(*made, branches=bool(self._lineage.parent))
        return self._settings

    def save(self, folder: str) -> None:
        feed = self._stepper.feed
        history = feed.history.dump(membership(self._plan))
        history |= feed.position(self._trainer.state.global_step) | self._lineage.dump()
        plan = {"format": FORMAT, **history, "unlogged_losses": self._stepper.unlogged}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, _PLAN_FILE).write_text(json.dumps(plan))
        state = {
            "is_in_epoch": self._is_in_epoch,
            "interrupted": self._interrupted,
            "unlogged_terms": self._stepper.unlogged_terms,
            "latest": [None if value is None else float(value) for value in self.latest],
            "last_logged_step": compat.last_logged_step(self._trainer),
            "requires_grad": self._frozen.changes() if self._frozen else {},
            "trainable": self._trainable.dump([self._optimizer]),
            "settings": self.note_settings().dump(),
        }
        Path(folder, _RESUME_FILE).write_text(json.dumps(state))

    def load(self, folder: str, epochs: int) -> int:
        """Call once Trainer's state is loaded. Returns the epoch to go on in, or `epochs`."""
        state, plan = self._trainer.state, self._plan
        done = state.global_step
        path, self._earlier = Path(folder, _PLAN_FILE), run_of(folder)
        saved = json.loads(path.read_text()) if path.exists() else {}
        self._lineage.load(saved, done)
        if self._lineage.parent:
            require_steps_left(done, plan.steps)
            # Trainer would take the parent's folder for its best, and delete its own for that.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        if saved:
            require_same_plan(saved, membership(plan), plan, done)
            require_no_gap(plan, done, int(state.epoch) if state.epoch % 1 == 0 else None)
            self._stepper.feed.resume(saved)
            self._stepper.unlogged = saved["unlogged_losses"]
        else:
            warn(
                f"{folder} was not written by SameStepTrainer, whose order of samples differs, "
                "so the rest of its epoch may repeat some samples and skip others."
            )
        # Trainer would keep the checkpoint's intervals.
        state.compute_steps(self._trainer.args, plan.steps)
        self._restore_callbacks()
        if is_unfinished := done < plan.steps and not self._has_stopped_early:
            _require_optimizer(folder, done)
        if (path := Path(folder, _RESUME_FILE)).exists():
            self._saved = json.loads(path.read_text())
            if not self._lineage.parent:
                self._trainable.require_same_frozen(self._saved.get("trainable"))
            self.latest = self._saved["latest"]
            self._stepper.unlogged_terms = self._saved["unlogged_terms"]
            is_in_epoch = self._saved["is_in_epoch"]
            if (is_in_epoch or self._saved["interrupted"]) and 0 < done <= plan.steps:
                last = StepSamples(plan, done)
                self.is_epoch_over = last.ends_epoch or not is_unfinished
                if self.is_epoch_over or self._saved["interrupted"]:
                    self.is_due = True
                    return last.epoch - 1
        if is_unfinished and plan.is_streamed:
            return 0
        return StepSamples(plan, done + 1).epoch - 1 if is_unfinished else epochs

    def make_up(self, loop: dict[str, Any]) -> bool:
        """Do what was due. Returns whether the epoch goes on."""
        trainer, is_over = self._trainer, self.is_epoch_over
        self.is_due = self.is_epoch_over = False
        self._is_in_epoch = self._saved["is_in_epoch"]
        control, is_finished = trainer.control, trainer.state.global_step >= self._plan.steps
        control.should_training_stop = is_finished or self._has_stopped_early
        control.should_log = False
        control.should_evaluate, control.should_save = self._saved["interrupted"] or (False, False)
        compat.log_evaluate_save(trainer, loop, *self.latest)
        if not (is_over or trainer.control.should_training_stop):
            return True
        if self._is_in_epoch:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            compat.log_evaluate_save(trainer, loop, *self.latest)
        return False

    def stop_if_asked(self, trial: Any, interrupted: list[bool]) -> None:
        """Save and end the process, if the ranks have agreed on a signal. Every rank must call."""
        if not (number := self._stepper.comm.agreed_signal):
            return
        trainer, self._interrupted = self._trainer, interrupted
        if trainer.args.save_strategy != "no" or trainer.args.enable_jit_checkpoint:
            is_saved = self._saved_at == (trainer.state.global_step, self._is_in_epoch)
            if interrupted or not is_saved or trainer.args.save_only_model:
                with compat.replaced(trainer.args, "save_only_model", False):
                    compat.save_checkpoint(trainer, trial)
            # torchrun kills the other ranks once one has ended.
            self._stepper.comm.exchange("the last save", None)
        stop(number)

    def _restore_callbacks(self) -> None:
        """By default Trainer saves the callbacks' states but does not load them."""
        states, by_name = self._trainer.state.stateful_callbacks, defaultdict(list)
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                by_name[type(callback).__name__].append(callback)
        for name, callbacks in by_name.items():
            # Trainer looks each name up when it saves, and adds to a list at every save.
            saved = states.setdefault(name, [] if callbacks[1:] else callbacks[0].state())
            saved = saved[-len(callbacks) :] if isinstance(saved, list) else [saved]
            for callback, own in zip(callbacks, saved, strict=False):
                vars(callback).update(own.get("attributes", {}))
                if isinstance(callback, EarlyStoppingCallback):
                    if self._lineage.parent:
                        callback.early_stopping_patience_counter = 0
                    waited = callback.early_stopping_patience_counter
                    self._has_stopped_early |= waited >= max(1, callback.early_stopping_patience)
        if self._has_stopped_early:
            warn(
                "EarlyStoppingCallback had ended the checkpoint's run, so it stays ended. To train "
                "on, raise its patience, remove it, or branch with `resume_from=`."
            )


def _require_optimizer(folder: str, done: int) -> None:
    for name in (OPTIMIZER_NAME, SCHEDULER_NAME):
        # Accelerate's FSDP has other endings.
        if not any(Path(folder).glob(f"{Path(name).stem}[._]*")):
            raise raised_on_all_ranks(
                CheckpointError(
                    f"{folder} has no {name}, as with `save_only_model`, so the optimizer and its "
                    f"schedule would start anew at step {done + 1}. Resume from a whole "
                    "checkpoint, or load this one's weights and start a new run."
                )
            )
