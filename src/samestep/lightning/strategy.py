"""The strategy, for either of Lightning's two packages. It imports neither."""

import sys
from collections.abc import Collection, Mapping
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from functools import partial
from operator import length_hint
from pathlib import Path
from typing import Any, ClassVar, Literal

from torch import Tensor

from samestep import arguments
from samestep.arguments import Limit, optional_whole_number
from samestep.data.history import History, checked_noise
from samestep.data.ramp import Ramp
from samestep.distributed.signals import stop_requests
from samestep.errors import InputError, raised_on_all_ranks, warn
from samestep.integrations.counts import Count, require_count
from samestep.integrations.plans import require_no_gap
from samestep.integrations.recording import Recording
from samestep.integrations.steps import adapter_settings
from samestep.lightning import branching, compat, upstream
from samestep.lightning.automatic import Automatic
from samestep.lightning.checkpoints import Checkpoints
from samestep.lightning.clock import count_validation_in_steps, exact_steps
from samestep.lightning.counting import Counter
from samestep.lightning.loaders import Options
from samestep.lightning.manual import Manual
from samestep.lightning.ranks import Ranks
from samestep.lightning.refusals import (
    check_any,
    check_fit,
    check_schedules,
    refuse_other_optimization,
)
from samestep.lightning.resume import EarlyStops, keep_best_scores
from samestep.lightning.signals import Signals, end
from samestep.lightning.steps import LightningStepInput, StepLoader
from samestep.lightning.supplied import supply_steps
from samestep.lightning.validation import Evaluations
from samestep.lineage import Lineage
from samestep.losses.terms import Loss, require_loss
from samestep.rng.generators import preserved


class SameStep(Ranks):
    """Makes each of Lightning's batches one whole step, the same on any layout.

    Args:
        batch_size: Samples in a step, over all devices. Give this or `batch_tokens`.
        batch_tokens: The most real tokens in a step; needs `lengths`. Either may be a ramp.
        count: `count(batch)` is what the mean loss divides by; by default, the samples.
        loss: What `step.update` takes, a `Joint` too. It takes the place of `training_step`, and
            of a validation or test step that the module lacks.
        lengths: Each training sample's length, for token budgets and a cut with little padding.
        micro_batch: The most rows at once. With neither limit, the loader's batch size.
        micro_tokens: The most rows x longest at once. Either limit may be `"auto"`.
        packed: Whether the loader's `collate_fn` packs samples, as `samestep.pack` does. Then
            `micro_tokens` counts real tokens. It needs `lengths`.
        tail: As in `Plan`. By default `"flush"`, or `"drop"` if the loader has `drop_last`.
        shuffle: As in `Plan`. By default the loader's.
        seed: As in `Plan`. By default that of `seed_everything`, or 0.
        sampling_weights: As in `Plan`. By default those of the loader's WeightedRandomSampler.
        epoch_size: As in `Plan`. By default that sampler's `num_samples`.
        mix: As in `Plan`: the weights of the parts of the loader's ConcatDataset, or with
            streams its ChainDataset.
        shuffle_buffer: As in `Plan`, for a loader of an IterableDataset.
        norm_group: BatchNorm takes its statistics from each run of this many samples of a step.
        on_nonfinite: Whether a NaN or infinite step raises, or is skipped by all ranks.
        audit: Whether to test the loss for a dependence on the cut, at the first step that is cut.
        accept: Outcomes of the audit, such as `"padding"`, that are not to stop the run.
        noise: What keys dropout and other noise: each `"sample"`, alike on any layout, or each
            `"micro_batch"`, which leaves the draws to torch's kernels and follows the layout.
        config: The experiment's settings, as a dict, a dataclass or a Namespace. Checkpoints hold
            them, loggers get them, and a resume stops if they differ.
        resume_from: Another run's checkpoint or directory, to branch from with this script's rates,
            schedules and config. Once the branch has checkpoints, it goes on from those.
        start_method: As in DDPStrategy. By default `"popen"`, or `"fork"` in a notebook.
        timeout: As in DDPStrategy.
        process_group_backend: As in DDPStrategy.
        **refused: Any other keyword is an error that says what to do instead.
    """

    _plain: ClassVar[Any]
    _home: ClassVar[str]

    def __init__(
        self,
        *,
        batch_size: int | Mapping[int, int] | None = None,
        batch_tokens: int | Mapping[int, int] | None = None,
        count: Count | None = None,
        loss: Loss | None = None,
        lengths: Any = None,
        micro_batch: Limit = None,
        micro_tokens: Limit = None,
        packed: bool = False,
        tail: Literal["flush", "carry", "drop"] | None = None,
        shuffle: bool | None = None,
        shuffle_buffer: int | None = None,
        seed: int | None = None,
        sampling_weights: Any = None,
        epoch_size: int | None = None,
        mix: Any = None,
        norm_group: int | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        audit: bool = True,
        accept: Collection[str] = (),
        noise: Literal["sample", "micro_batch"] = "sample",
        config: Any = None,
        resume_from: str | Path | None = None,
        start_method: str | None = None,
        timeout: timedelta | None = None,
        process_group_backend: str | None = None,
        **refused: Any,
    ) -> None:
        _check_arguments(batch_size, batch_tokens, refused)
        require_count(count)
        if loss is not None:
            require_loss(loss)
        arguments.one_of("tail", tail, (None, "flush", "carry", "drop"))
        if start_method is None and (hasattr(sys, "ps1") or sys.flags.interactive):
            start_method = "fork"  # Lightning's own choice in a notebook.
        launching = {
            "start_method": start_method,
            "timeout": timeout,
            "process_group_backend": process_group_backend,
        }
        super().__init__(**{name: value for name, value in launching.items() if value is not None})
        self._options = Options(
            None if batch_size is None else Ramp.of("batch_size", batch_size),
            None if batch_tokens is None else Ramp.of("batch_tokens", batch_tokens),
            lengths,
            arguments.limit("micro_batch", micro_batch),
            arguments.limit("micro_tokens", micro_tokens),
            tail,
            shuffle,
            None if seed is None else arguments.whole_number("seed", seed, least=None),
            sampling_weights,
            optional_whole_number("epoch_size", epoch_size),
            mix,
            optional_whole_number("norm_group", norm_group),
            bool(packed),
            optional_whole_number("shuffle_buffer", shuffle_buffer),
        )
        self._count = count
        self._loss = loss
        self._history = History(checked_noise(noise))
        """It outlasts a reloaded loader, and a `fit` that another continues."""
        self._settings = adapter_settings(on_nonfinite, audit, accept)
        self._lineage = Lineage(config, resume_from)
        self._notices: set[str] = set()
        self._undo = ExitStack()
        self._steps: StepLoader | None = None
        self._training: Automatic | Manual | None = None
        self._is_in_odd_batch = False
        """Whether an evaluation step is running for which another rank has no batch."""
        self._early_stops = EarlyStops()
        self._checkpoints: Checkpoints | None = None
        self._earlier_epochs: int | None = None
        """Where the plan of this Trainer's previous `fit` ended."""

    def __repr__(self) -> str:
        # The other package's Trainer refuses this class, and quotes only this.
        return f"<SameStepStrategy for {self._home}>"

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _notify(self, message: str) -> None:
        if message not in self._notices and self.is_global_zero:
            self._notices.add(message)
            warn(message)

    # Starting and ending.

    def connect(self, model: Any) -> None:
        super().connect(model)
        upstream.require_known(model.trainer)
        if self._loss is not None:
            supply_steps(model, self._undo)

    def setup_environment(self) -> None:
        super().setup_environment()
        trainer = self._trainer
        count = self._counter = Counter(self._count, self._settings.accept, self._notify)
        shared = self._comm, count, self._options, self._history, self._notify
        self._evaluations = Evaluations(
            self.lightning_module, *shared, self._loss, self._settings.accept
        )
        compat.replace_sigterm_handler(trainer, partial(end, trainer), self._undo)
        if trainer.state.fn == "predict":
            return
        # Its sampler would pad the data, and would hide the user's from `process_dataloader`.
        compat.keep_samplers(trainer, self._undo)
        compat.process_loaders(trainer.fit_loop, self._step_loader, self._undo)
        self._evaluations.attach(trainer, self._undo)
        if trainer.state.fn == "fit":
            self._earlier_epochs = self._steps.feed.plan.epochs if self._steps else None
            self._steps = self._checkpoints = None
            self._signals = Signals(trainer, self._comm, self._undo)
            self._evaluations.between_batches = self._signals.look
            self._early_stops = EarlyStops()
            self._early_stops.watch(trainer, self._undo)
            compat.wrap_before_transfer(self.lightning_module, self._keyed, self._undo)
            compat.wrap(trainer.fit_loop, "run", self._run_fit, self._undo)
            self._lineage.leave_out(roots=[trainer.default_root_dir])
            if self._lineage.is_branch:
                branching.refuse_parents_logs(trainer, self._lineage, self._comm)
            restore = partial(branching.restore, trainer, self._lineage, self._comm)
            compat.wrap_restore(trainer, restore, self._undo)
            count_validation_in_steps(trainer)
            if not self._options.has_even_epochs:
                compat.correct_step_estimate(trainer, exact_steps)

    def _run_fit(self, run: Any) -> None:
        assert self._checkpoints is not None
        with stop_requests(self._comm), ExitStack() as stack:
            stack.push(lambda _, error, __: self._recording.close(error))
            self._checkpoints.run_fit(run)

    def setup(self, trainer: Any) -> None:
        if trainer.state.fn != "predict":
            check_any(trainer)
            self._undo.enter_context(preserved())  # Keyed draws must not outlive the call.
        if trainer.state.fn == "fit":
            check_fit(trainer, self._notify)
            if (sync := compat.layer_sync(self)) and self.world_size > 1:
                assert self.model is not None
                self.model = sync.apply(self.model)
        self._plain.setup(self, trainer)
        if trainer.state.fn == "fit":
            loss = self._loss, trainer.lightning_module.training_step
            self._recording = Recording(self._comm, self._lineage, loss)
            self._undo.enter_context(self._recording.watching())
            self._training = self._new_training(trainer)
            shared = self._evaluations.in_fit, self._comm, self._notify
            self._checkpoints = Checkpoints(trainer, self._training, *shared, self._lineage)

    def _new_training(self, trainer: Any) -> Automatic | Manual:
        shared = trainer, self._comm, self._counter, self._settings, self._notify, self._recording
        if trainer.lightning_module.automatic_optimization:
            return Automatic(*shared, loss=self._loss, undo=self._undo)
        if self._loss is not None:
            raise InputError(
                "`loss` takes the place of `training_step`, so under manual optimization nothing "
                "would step the optimizers. Pass it to `step.backward` in `training_step` instead."
            )
        return Manual(*shared, undo=self._undo)

    def teardown(self) -> None:
        self._undo.close()
        if self._steps is not None:
            self._steps.close()
        super().teardown()

    # Data.

    def process_dataloader(self, dataloader: Any) -> Any:
        """For predictions. The other loops put functions of their own in its place."""
        if self._comm.size > 1 and self._has_shards:
            sizes = self._comm.exchange("a prediction loader", length_hint(dataloader))
            if len(set(sizes)) > 1:
                raise raised_on_all_ranks(
                    InputError(
                        f"The ranks would predict {sizes} batches, but a sharded model needs "
                        "equally many on each. Choose a batch size that gives them that, or "
                        "predict on one device."
                    )
                )
        return dataloader

    def _step_loader(self, dataloader: Any) -> StepLoader:
        trainer = self._trainer
        steps = StepLoader(
            dataloader, trainer, self._options, self._history, self._comm, self._notify
        )
        if self._steps is not None:
            self._steps.close()
            if steps.identity != self._steps.identity:
                raise InputError(
                    "There are several training loaders, or a reloaded one that differs in size or "
                    "order, but a run has one plan. Use one; `ConcatDataset` joins datasets."
                )
        self._steps = steps
        return steps

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        batch = self._keyed(super().batch_to_device, batch, device, dataloader_idx)
        if self._steps is not None and self._steps.step is not None:
            self._steps.step.note_transferred(batch)
        return batch

    def _keyed(self, hook: Any, *args: Any, **kwargs: Any) -> Any:
        step = self._steps.step if self._steps and self._trainer.training else None
        with step.transferring() if step else nullcontext():
            return hook(*args, **kwargs)

    # Steps.

    def on_train_start(self) -> None:
        if self._steps is None or self._trainer.train_dataloader is not self._steps:
            raise InputError(
                "The training loaders are in a list, dict or CombinedLoader, but a run has one "
                "plan. Pass one DataLoader; `StackDataset` and `ConcatDataset` combine datasets."
            )
        check_schedules(self._trainer)
        require_no_gap(
            self._steps.feed.plan, self._steps.sampler.last_number(), self._earlier_epochs
        )
        assert self._checkpoints is not None
        self._log_config()
        self._checkpoints.start_training(self._steps)

    def _log_config(self) -> None:
        """What the module has sent stays: some loggers refuse a second value for a name."""
        sent = self._trainer.lightning_module.hparams_initial
        if config := {k: v for k, v in (self._lineage.config or {}).items() if k not in sent}:
            for logger in self._trainer.loggers:
                logger.log_hyperparams(dict(config))
                logger.save()

    def on_train_end(self) -> None:
        self._signals.look()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        assert self._training is not None
        assert self._steps is not None
        assert self._checkpoints is not None
        step, run, trainer = self._steps.step, super().training_step, self._trainer
        assert step is not None
        is_manual = isinstance(self._training, Manual)
        refuse_other_optimization(trainer, is_manual=is_manual)
        done = trainer.global_step
        samples = step.feed.step(step.number).samples
        step.begin(args[0])
        output = self._training.run(step, lambda batch: run(batch, *args[1:], **kwargs))
        refuse_other_optimization(trainer, is_manual=is_manual)
        self._recording.end_step(samples)
        self._checkpoints.after_training_step()
        self._log_sources(step, done)
        if is_manual:
            compat.set_manual_steps(trainer, trainer.global_step + 1)
        return output

    def _log_sources(self, step: LightningStepInput, done: int) -> None:
        """Straight to the loggers, since `self.log` would round a count to float32."""
        trainer, plan = self._trainer, step.feed.plan
        every = trainer.log_every_n_steps
        is_due = (every and (done + 1) % every == 0) or done + 1 == trainer.max_steps
        if plan.mix is not None and is_due:
            for logger in trainer.loggers:
                logger.log_metrics(plan.seen.row(step.number), step=done)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        assert self._training is not None
        return self._training.backward(closure_loss)

    def optimizer_step(self, optimizer: Any, closure: Any, model: Any = None, **kwargs: Any) -> Any:
        assert self._training is not None
        if self._training.is_in_pass:
            raise InputError(
                "An optimizer was stepped inside a loss, which runs once for each micro-batch. "
                "Use manual optimization, and step it after `step.backward`; see docs/lightning.md."
            )
        stock = partial(super().optimizer_step, optimizer, model=model, **kwargs)
        return self._training.optimizer_step(stock, optimizer, closure)

    @property
    def _is_in_step(self) -> bool:
        return self._is_in_odd_batch or (self._training is not None and self._training.is_in_pass)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        sanity = trainer.sanity_checking
        lengths = trainer.num_sanity_val_batches if sanity else trainer.num_val_batches
        return self._evaluate(super().validation_step, lengths, *args)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, self._trainer.num_test_batches, *args)

    def _evaluate(self, run: Any, lengths: list[Any], *args: Any) -> Any:
        self._is_in_odd_batch = not all(each.is_on_all_ranks for each in self._evaluations.fetched)
        try:
            return self._evaluations.step(run, lengths, *args)
        finally:
            self._is_in_odd_batch = False

    # Checkpoints.

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if self._steps is not None and self._checkpoints is not None:
            is_whole = "optimizer_states" in checkpoint
            self._early_stops.add_to(checkpoint.get("callbacks", {}))
            checkpoint = checkpoint | self._checkpoints.additions(self._steps, is_whole=is_whole)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        if self._trainer.state.fn == "fit":
            states = checkpoint.get("callbacks", {})
            if is_branching := self._lineage.parent is not None:
                branching.forget_parents_files(self._trainer, states)
            self._early_stops.load(self._trainer, states, goes_on=is_branching)
            keep_best_scores(self._trainer, states)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """This is the one call that a strategy gets after the loops are restored."""
        self._earlier_epochs = None
        self._trainer.fit_loop.setup_data()
        load = partial(super().load_optimizer_state_dict, checkpoint)
        if self._steps is not None and self._checkpoints is not None:
            self._checkpoints.load(checkpoint, self._steps, load)
        else:
            load()
        if self._early_stops.has_stopped:
            self._trainer.should_stop = True
            self._notify(
                "EarlyStopping had ended the checkpoint's run, so it stays ended. To train on, "
                "raise its `patience`, remove it, or branch with `resume_from=`."
            )


def _check_arguments(batch_size: Any, batch_tokens: Any, refused: Any) -> None:
    if (batch_size is None) == (batch_tokens is None):
        raise InputError(
            "SameStepStrategy takes exactly one of `batch_size` and `batch_tokens`: the size of a "
            "whole step, over all devices."
        )
    for name in refused:
        if name in ("epochs", "steps"):
            raise InputError(f"The Trainer decides when to stop. Pass it `max_{name}` instead.")
        raise InputError(
            f"SameStepStrategy has no argument `{name}`. It does not wrap the model in DDP, and "
            "handles unused parameters by itself, so remove any of DDP's own options. Give "
            "plugins and devices to the Trainer."
        )
