"""`SameStepTrainer`: one turn of Trainer's loop is one whole step of the plan."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from transformers import Trainer
from transformers.hyperparameter_search import default_hp_search_backend
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from samestep.arguments import Limit
from samestep.data.feed import Feed
from samestep.data.history import checked_noise
from samestep.data.plan import Plan, spec_of
from samestep.data.ramp import Ramp
from samestep.data.source import Source
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import Communicator
from samestep.distributed.signals import stop, stop_requests
from samestep.engine.findings import COUPLED, PADDING, WRONG_COUNT
from samestep.engine.layout import Limits
from samestep.errors import InputError
from samestep.integrations.counts import Count, require_count
from samestep.integrations.plans import source_sizes
from samestep.integrations.recording import Recording
from samestep.integrations.steps import adapter_settings
from samestep.lineage import Lineage
from samestep.losses.terms import Joint, Loss, require_loss
from samestep.transformers import (
    compat,
    packing,
    planning,
    predicting,
    reporting,
    searching,
    settings,
    sharding,
)
from samestep.transformers.branching import checkpoint_to_load
from samestep.transformers.checkpoint_hooks import CheckpointHooks
from samestep.transformers.counting import Counter, as_divisor
from samestep.transformers.gathering import Gathering
from samestep.transformers.objective import Objective
from samestep.transformers.resuming import Checkpoints
from samestep.transformers.searching import Search
from samestep.transformers.step_hooks import StepHooks
from samestep.transformers.stepping import Stepper
from samestep.transformers.versions import require_known_trainer


class SameStepTrainer(StepHooks, CheckpointHooks):
    """A `Trainer` whose steps, logs and checkpoints are the same on any layout.

    It takes Trainer's arguments, and these keywords. Those not listed are `Plan`'s; left out, they
    follow the `TrainingArguments`. Put it first among the bases to mix it into another trainer.

    Args:
        batch_size: Samples in a step, over all processes. Give this or `batch_tokens`. Either may
            be a ramp.
        loss: What `step.update` takes, in the place of `compute_loss`: a function of a batch that
            returns terms, or a `Joint`.
        count: A function of a batch: what the mean loss divides by. By default the labels that
            a language model or token classifier predicts, and otherwise the number of samples.
        micro_batch: The most rows in a micro-batch. With neither limit given, it is
            `per_device_train_batch_size`.
        micro_tokens: The most rows x longest length in a micro-batch; needs `lengths`.
            Either limit may be `"auto"`, to find the fastest that fits during the first steps.
        packed: Whether samples are packed with no padding, by `samestep.pack` unless there is a
            `data_collator`. Then `micro_tokens` counts real tokens. It needs `lengths`.
        lengths: Each training sample's length, for a cut that avoids padding.
        mix: The weights of the parts of the training data, which is a ConcatDataset, or with
            streams a ChainDataset.
        norm_group: BatchNorm takes its statistics from each run of this many samples of a step.
        on_nonfinite: Whether a NaN or infinite step raises, or is skipped by all ranks.
        audit: Whether to test the loss for a dependence on the cut, at the first step that is cut.
        accept: Outcomes of the audit, such as `"padding"`, that are not to stop the run.
        noise: What keys dropout and other noise: each `"sample"`, alike on any layout, or each
            `"micro_batch"`, which leaves the draws to torch's kernels and follows the layout.
        config: The experiment's settings, as a dict, a dataclass or a Namespace. Checkpoints hold
            them, trackers get them, and a resume stops if they differ.
        resume_from: Another run's checkpoint or `output_dir`, to branch from with this script's
            rate, schedule and config. Once the branch has checkpoints, it goes on from those.
    """

    _known_bases: tuple[type, ...] = ()
    _files_of_sums: tuple[str, ...] = ()
    """Where a single number that is gathered is a sum, unless a trial shows it to be another."""

    def __init__(
        self,
        *trainer_arguments: Any,
        batch_size: int | Mapping[int, int] | None = None,
        batch_tokens: int | Mapping[int, int] | None = None,
        loss: Loss | None = None,
        count: Count | None = None,
        micro_batch: Limit = None,
        micro_tokens: Limit = None,
        packed: bool = False,
        lengths: Any = None,
        epochs: int | None = None,
        steps: int | None = None,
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
        **trainer_keywords: Any,
    ) -> None:
        require_known_trainer()
        settings.refuse_overrides(type(self), SameStepTrainer, self._known_bases)
        require_count(count)
        if loss is not None:
            require_loss(loss)
        given = {
            "batch_size": batch_size,
            "batch_tokens": batch_tokens,
            "lengths": lengths,
            "epochs": epochs,
            "steps": steps,
            "tail": tail,
            "shuffle": shuffle,
            "shuffle_buffer": shuffle_buffer,
            "seed": seed,
            "sampling_weights": sampling_weights,
            "epoch_size": epoch_size,
            "mix": mix,
            "norm_group": norm_group,
        }
        self._search = Search({name: value for name, value in given.items() if value is not None})
        self._limits = Limits(micro_batch, micro_tokens, bool(packed))
        self._count, self._given_loss = count, loss
        self._noise = checked_noise(noise)
        self._settings = adapter_settings(on_nonfinite, audit, accept)
        own = {"config": config, "resume_from": resume_from}
        for name in settings.taken_by_later_bases(type(self), SameStepTrainer, own):
            trainer_keywords[name], own[name] = own[name], None
        self._lineage = Lineage(**own)
        self._recording, self._directory = Recording(Communicator(), self._lineage), ""
        self._stepper = None
        self._objective = None
        self._training_step: Callable[..., Any] | None = None
        self._give_up = None
        super().__init__(*trainer_arguments, **trainer_keywords)
        self._lineage.leave_out(own=[self.args.output_dir])
        if packed:
            packing.prepare(self)
        self._gathering = Gathering(self, self._files_of_sums)
        settings.refuse_unsupported(self)
        if loss is not None:
            settings.refuse_other_losses(self, count)
        settings.warn_of_unused(self.args)

    @property
    def plan(self) -> Plan:
        """Which samples form each step; `plan.steps` is a scheduler's total."""
        if self._stepper is not None:
            return self._plan
        return self._make_plan(self.get_train_dataloader())

    def hyperparameter_search(self, hp_space: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trainer's. `hp_space` may also name the plan's keywords, such as `batch_size`."""
        self._search.begin(self)
        backend = kwargs.get("backend", args[3] if args[3:] else None)
        if hp_space is None and (backend or default_hp_search_backend()) == "optuna":
            hp_space = searching.default_space
        return super().hyperparameter_search(hp_space, *args, **kwargs)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        if trial is not None and self.hp_search_backend is not None:
            self._search.begin_trial(self, trial)
            self._gathering = Gathering(self, self._files_of_sums)
        try:
            with self._starting_anew(trial), searching.in_trial(self, trial):
                return self._train(resume_from_checkpoint, trial, *args, **kwargs)
        except searching.PrunedElsewhereError:
            return TrainOutput(self.state.global_step, math.nan, {})

    def _train(self, asked: Any, trial: Any, *args: Any, **kwargs: Any) -> TrainOutput:
        settings.refuse_unsupported(self)
        handler = self.callback_handler
        call = partial(self._call_event, handler.call_event)
        comm, self._training_step = settings.joined_communicator(self.args), self._own_step()
        # Trainer's own handler may save within a step, on one rank, and then reports a success.
        taken = ["SIGTERM"] if self.args.enable_jit_checkpoint else []
        try:
            with (
                comm.together(),
                stop_requests(comm, *taken),
                compat.replaced(handler, "call_event", call),
                compat.replaced(self, "training_step", self._whole_step),
                sharding.training(self),
                ExitStack() as stack,
            ):
                own = self._training_step, self.compute_loss, self.compute_loss_func
                loss = *own, self._given_loss, self.args
                self._recording = recording = Recording(comm, self._lineage, loss)
                stack.push(lambda _, error, __: recording.close(error))
                self._directory = compat.output_dir(self, trial)
                checkpoint = checkpoint_to_load(
                    self._lineage, comm, asked, self._directory, is_trial=trial is not None
                )
                output = super().train(checkpoint, trial, *args, **kwargs)
                if number := max(comm.exchange("the end of training", comm.own_signal)):
                    stop(number)
            return output._replace(training_loss=output.metrics["train_loss"])
        finally:
            self._close_stepper()
            self.accelerator.sync_gradients = True  # Every Accelerator in the process shares it.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._close_stepper()
        feed = self._make_feed(dataloader)
        self._objective = self._make_objective()
        comm = settings.joined_communicator(args)
        self._stepper = Stepper(feed, comm, self._settings, self._recording)
        self._checkpoints = Checkpoints(self, self._stepper, self._lineage, self._directory)
        self.callback_handler.callbacks[:0] = [self._stepper, self._checkpoints]
        return planning.loop_sizes(feed.plan, self.get_total_train_batch_size(args))

    def get_total_train_batch_size(self, args: Any) -> int:
        """The samples in the largest step; with a token budget, the first epoch's average."""
        if "batch_tokens" in self._plan_keywords:
            plan = spec_of(self.plan)
            if plan.is_streamed:  # Only reported, so the first step will do.
                return len(plan.samples(1)) if self._stepper else 1
            return round(plan.epoch_size / plan.schedule.steps_before(1))
        if "batch_size" in self._plan_keywords:
            return Ramp.of("batch_size", self._plan_keywords["batch_size"]).largest
        return int(super().get_total_train_batch_size(args))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        is_in_loss = self._objective is not None and self._objective.is_in_loss
        if is_in_loss and self._gathering.puts_off(partial(super().log, dict(logs), start_time)):
            return
        if self._stepper and is_in_loss:
            reporting.check_log_in_loss(self, self._stepper.feed, logs)
        elif self._stepper:
            reporting.correct_losses(logs, self._stepper, self.state.global_step)
        super().log(logs, start_time)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Evaluate each sample once; the loss is the mean over the whole dataset."""
        if self._stepper is None or self._objective is None:
            self._objective = self._make_objective()
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        return predicting.evaluation_loop(
            self,
            dataloader,
            self._objective,
            self._evaluation_group(),
            prediction_loss_only,
            ignore_keys,
            metric_key_prefix,
            self._give_up,
            self._limits.packed,
            self._stepper.feed.keys_by_sample if self._stepper else self._noise == "sample",
        )

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Tensor | None:
        """For `prediction_step`, which may also be called outside an evaluation."""
        counter = (self._objective or self._make_objective()).counter
        return as_divisor(counter.declared(batch_samples[0]), device)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            reporting.correct_card(
                Path(str(self.args.output_dir), "README.md"), self._plan_keywords
            )

    # What the trainers of other libraries change.

    def _starting_anew(self, trial: Any) -> AbstractContextManager[None]:
        """Wraps `train`, to renew what Trainer keeps when it calls `model_init`."""
        return nullcontext()

    def _make_plan(self, loader: Any) -> Plan:
        keywords, dataset = self._plan_keywords, planning.training_data(self, loader)
        if "lengths" not in keywords and (found := self._lengths_of(dataset)) is not None:
            keywords = {**keywords, "lengths": found}
        if is_stream(dataset):
            return planning.make_stream_plan(self.args, dataset, keywords)
        return planning.make_plan(self.args, loader, keywords, self._source_sizes)

    def _source_sizes(self, dataset: Any) -> list[int]:
        return source_sizes(dataset)

    def _lengths_of(self, dataset: Any) -> Any:
        return None

    def _collate_of(self, loader: Any) -> Any:
        """That of the training steps."""
        return packing.collate_of(self, loader) if self._limits.packed else loader.collate_fn

    def _own_loss(self) -> Loss | None:
        """What takes the place of `compute_loss`, in training and in evaluation."""
        return self._given_loss

    def _counts(self) -> Count | None:
        """Declares the denominators of a loss that has several."""
        return None

    def _own_step(self) -> Callable[..., Any] | None:
        """A `training_step` that is to run for each micro-batch."""
        is_stock = getattr(self.training_step, "__func__", None) is Trainer.training_step
        return None if is_stock else self.training_step

    def _evaluation_group(self) -> int | None:
        """How many samples a `Joint` combines in an evaluation; None for all."""
        if "batch_tokens" in self._plan_keywords and self.train_dataset is None:
            return None
        is_unknown = "batch_tokens" in self._plan_keywords and is_stream(self.train_dataset)
        if is_unknown and isinstance(self._own_loss(), Joint):
            raise InputError(
                "A `Joint` is evaluated in groups of a step's samples, which a stream under "
                "`batch_tokens` does not fix. Use `batch_size`, or `samestep.evaluate`."
            )
        return self.get_total_train_batch_size(self.args)

    # Its own.

    @property
    def _plan_keywords(self) -> dict[str, Any]:
        return self._search.keywords(self)

    def _call_event(
        self, stock: Any, event: str, args: Any, state: Any, control: Any, **objects: Any
    ) -> Any:
        if event == "on_epoch_begin" and self._checkpoints.is_epoch_over:
            return control
        if event != "on_train_begin":
            return stock(event, args, state, control, **objects)
        with reporting.showing_run(args, self._plan_keywords, self._lineage.config):
            control = stock(event, args, state, control, **objects)
        self._checkpoints.restore_frozen()
        return control

    def _close_stepper(self) -> None:
        if self._stepper is not None:
            self._stepper.feed.end()
            self.remove_callback(self._stepper)
            self.remove_callback(self._checkpoints)
        self._stepper = None

    def _make_objective(self) -> Objective:
        is_custom = settings.has_custom_loss(self)
        has_function = self.compute_loss_func is not None or self.label_smoother is not None
        counter = Counter(self._count, self.model, has_function, is_custom, self._settings.accept)
        loss, counts = self._own_loss(), self._counts()
        objective = Objective(self, counter, self._gathering, loss, counts, self._training_step)
        has_own = is_custom or has_function or settings.has_custom_prediction(self)
        is_accepted = not {COUPLED, PADDING, WRONG_COUNT}.isdisjoint(self._settings.accept)
        objective.audits_evaluation = self._settings.audits and has_own and not is_accepted
        return objective

    def _make_feed(self, loader: Any) -> Feed:
        self._plan = self._make_plan(loader)
        source = Source(planning.training_data(self, loader), self._collate_of(loader))
        return planning.open_feed(self, loader, self._plan, source, self._limits, self._noise)
