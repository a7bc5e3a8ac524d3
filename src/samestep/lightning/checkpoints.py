"""What the strategy adds to Lightning's checkpoint, and how a fit takes it up."""

from collections.abc import Callable, Mapping
from typing import Any

from samestep.data.batches import to_device
from samestep.distributed.communicator import Communicator
from samestep.errors import CheckpointError, InputError, raised_on_all_ranks
from samestep.integrations.frozen import Frozen
from samestep.integrations.plans import FORMAT, require_no_gap, require_same_plan
from samestep.integrations.recording import has_record
from samestep.integrations.settings import Settings
from samestep.integrations.trainable import Trainable
from samestep.lightning import branching, compat, resume
from samestep.lightning.epoch import Epoch
from samestep.lightning.folders import record_folder
from samestep.lightning.loaders import Notify
from samestep.lightning.logs import Tally
from samestep.lightning.scopes import Scopes
from samestep.lightning.steps import LightningStepInput, StepLoader
from samestep.lightning.training import Training
from samestep.lineage import Lineage, require_steps_left
from samestep.record.facts import Trained

_MIDWAY = (
    "in the middle of a manual `training_step`: a resumed fit would make that step's first "
    "updates a second time"
)


class Checkpoints:
    """Those of one `fit`. Make it once the optimizers exist. All ranks call each method."""

    def __init__(
        self,
        trainer: Any,
        training: Training,
        scopes: Scopes,
        comm: Communicator,
        notify: Notify,
        lineage: Lineage,
    ) -> None:
        self._lineage = lineage
        self._trainer = trainer
        self._training = training
        self._scopes = scopes
        self._comm = comm
        self._notify = notify
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._settings = Settings(trainer.optimizers, schedulers, branches=bool(lineage.parent))
        self._trainable = Trainable(trainer.lightning_module)
        self._loaded: Mapping[str, Any] | None = None
        """What a checkpoint held, until training starts."""
        self._logged_ahead: Mapping[str, Any] | None = None
        """The same, if its logs hold the coming step already."""
        self._logged_step = 0
        self._record_folder: str | None = None
        self._frozen: Frozen | None = None

    def additions(self, steps: StepLoader, *, is_whole: bool) -> dict[str, Any]:
        """`is_whole` is False for a checkpoint of the weights alone."""
        trainer, own = self._trainer, {"format": FORMAT, **steps.feed.history.dump(steps.identity)}
        own |= self._lineage.dump()
        if not is_whole:
            return {"samestep": own}
        self._training.recording.flush()
        own |= steps.feed.position(trainer.global_step)
        if self._training.is_midway:
            if not compat.is_failing(trainer):
                raise InputError(
                    f"A checkpoint cannot be saved {_MIDWAY}. Save it in `on_train_batch_end`."
                )
            return {"samestep": own | {"is_midway": True}}
        # An error may have come between `toggle_optimizer` and its undoing.
        is_manual = not trainer.lightning_module.automatic_optimization
        is_toggled = is_manual and compat.is_failing(trainer)
        state = self._loaded or {
            "due": resume.what_is_due(trainer, steps.sampler),
            "monitored": resume.monitored_values(trainer),
            "logs": compat.dump_epoch_logs(trainer),
            "is_step_logged": self._logged_step > trainer.global_step,
            "waiting": [c.state_key for c in trainer.callbacks if compat.is_waiting_to_save(c)],
            "settings": self._settings.dump(),
            "trainable": self._trainable.dump(trainer.optimizers),
            "skipped": self._training.skipped,
            "requires_grad": self._frozen.changes() if self._frozen and not is_toggled else {},
            "record": self._record_folder,
            "epochs": steps.feed.plan.epochs,
            "gradients": self._training.gradients_to_save(),
        }
        if self._loaded and self._lineage.parent:
            trainable = self._trainable.dump(trainer.optimizers)
            state = {**state, "settings": self._settings.dump(), "trainable": trainable}
        if steps.sampler.position()[1] or _needs_epoch(state):
            with self._scopes.as_in_training():
                own["epoch"] = self._training.epoch_state()
        return {"samestep": own, "samestep_resume": state}

    def load(self, checkpoint: Any, steps: StepLoader, load_optimizers: Callable[[], None]) -> None:
        """Call after the loops are restored, and before the schedulers are."""
        trainer, state = self._trainer, checkpoint.get("samestep_resume")
        self._lineage.load(checkpoint.get("samestep", {}), trainer.global_step)
        if saved := checkpoint.get("samestep"):
            if saved.get("is_midway"):
                problem = f"The checkpoint was saved after an error {_MIDWAY}."
                fix = "Resume from an earlier one, or load only its weights."
                raise raised_on_all_ranks(CheckpointError(f"{problem} {fix}"))
            # Where a fraction of each epoch is taken, later sizes decide which steps those are.
            done = None if 0 < trainer.limit_train_batches < 1 else steps.sampler.last_number()
            require_same_plan(saved, steps.identity, steps.feed.plan, done)
            steps.feed.resume(saved)
            self._training.resumed = saved.get("epoch", self._training.resumed)
        elif trainer.global_step:
            if not trainer.lightning_module.automatic_optimization:
                compat.set_manual_steps(trainer, compat.trained_batches(trainer))
            self._notify(
                "The checkpoint was not saved by SameStepStrategy. Training goes on at step "
                f"{trainer.global_step + 1} of the plan, whichever samples the earlier ones held."
            )
        if state:
            if not self._lineage.parent:
                self._trainable.require_same_frozen(state.get("trainable"))
                self._settings.require_same(state["settings"])
            self._training.skipped = state.get("skipped", 0)
            require_no_gap(steps.feed.plan, steps.sampler.last_number(), state["epochs"])
            self._training.resumed = self._training.resumed | {"is_logged": True}
            self._loaded = state
            # The unbroken run has no sanity check here, and its hooks may leave traces.
            trainer.fit_loop.epoch_loop.val_loop.restarting = trainer.global_step > 0
        steps.sampler.restore_epoch()
        if self._lineage.parent:
            self._branch(checkpoint, steps, load_optimizers)
        else:
            load_optimizers()

    def _branch(self, checkpoint: Any, steps: StepLoader, load: Callable[[], None]) -> None:
        trainer = self._trainer
        require_steps_left(trainer.global_step, branching.length_of(trainer))
        branch = self._settings.branch(self._loaded["settings"] if self._loaded else None)
        branching.require_same_groups(trainer.optimizers, checkpoint["optimizer_states"])
        self._trainable.require_same_held((self._loaded or {}).get("trainable"), trainer.optimizers)
        load()
        if branch.has_new_schedule:
            checkpoint["lr_schedulers"] = []  # Lightning loads them next.
        counted = steps.sampler, self._training.skipped, branch.parents_counts
        branch.apply(*branching.schedule_counts(trainer, *counted))

    def run_fit(self, run: Callable[[], None]) -> None:
        """Lightning passes over a fit that has no steps left, though their hooks may be due."""
        loop = self._trainer.fit_loop
        if self._loaded and self._loaded["due"] and loop.skip:
            loop.reset()
            loop.on_run_start()
            loop.on_run_end()
        else:
            run()

    def start_training(self, steps: StepLoader) -> None:
        trainer, clock = self._trainer, steps.sampler
        state, self._loaded = self._loaded, None
        clock.start_training()
        self._settings.note_training()
        if state or not self._frozen:
            self._frozen = Frozen(trainer.lightning_module, (state or {}).get("requires_grad", {}))
        self._open_record(steps, state.get("record") if state else None)
        if state is None:
            return
        self._training.load_gradients(state.get("gradients", {}))
        compat.monitored(trainer).update(
            to_device(state["monitored"], trainer.strategy.root_device)
        )
        for callback in trainer.callbacks:
            if callback.state_key in state["waiting"]:
                compat.wait_to_save(callback)
        if clock.position()[1] or _needs_epoch(state):
            self._restore_logs(state)
        self._logged_ahead = state if state["is_step_logged"] else None
        if state["due"]:
            resume.make_up(trainer, clock, state["due"], lambda: self._last_batch(steps))

    def _open_record(self, steps: StepLoader, earlier: str | None) -> None:
        """By default each fit gets a new folder, so a resume brings the `earlier` steps along."""
        trainer = self._trainer

        def own_folder() -> str | None:
            folder = record_folder(trainer)
            is_parents = self._lineage.parent and folder and folder == earlier
            return None if is_parents and has_record(str(folder)) else folder

        if folder := self._comm.from_main("the record's folder", own_folder):
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            precision = str(trainer.precision)
            trained = Trained(trainer.lightning_module, trainer.optimizers, schedulers, precision)
            done = steps.sampler.last_number()
            self._training.recording.open(folder, steps.feed, done, trained, earlier)
        self._record_folder = folder

    def after_training_step(self) -> None:
        self._logged_step, self._loaded = self._trainer.global_step + 1, None
        if self._logged_ahead:
            self._restore_logs(self._logged_ahead)  # Or the step would count twice.
            self._logged_ahead = None

    def _restore_logs(self, state: Mapping[str, Any]) -> None:
        tally = Tally(self._trainer.lightning_module, self._comm, self._notify, training=True)
        Epoch(tally, self._comm, self._notify, self._training.resumed)  # It loads the metrics.
        compat.load_epoch_logs(self._trainer, state["logs"])

    def _last_batch(self, steps: StepLoader) -> Any:
        step = LightningStepInput(steps.feed, steps.sampler.last_number(), self._trainer, place=1)
        batch = compat.transferred(self._trainer, step.on_host(0))
        compat.weigh_later_logs(self._trainer, step.rows)
        step.end()
        return batch


def _needs_epoch(state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint from between two epochs holds logs that are still to be reported."""
    due = state["due"]
    return bool(state["is_step_logged"] or (due and due["stage"] != "on_train_epoch_start"))
