"""`SameStepTrainer`: one turn of Trainer's loop is one whole step of the plan."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import Trainer
from transformers.hyperparameter_search import default_hp_search_backend
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from samestep.arguments import Limit
from samestep.data.feed import Feed
from samestep.data.groups import group_sizes
from samestep.data.history import History, checked_noise
from samestep.data.plan import Plan, digest, membership, spec_of
from samestep.data.planned import PlannedStep
from samestep.data.prefetch import Workers
from samestep.data.ramp import Ramp
from samestep.data.source import Source
from samestep.data.streams.stream import is_stream
from samestep.distributed.communicator import Communicator
from samestep.distributed.signals import stop, stop_requests
from samestep.engine.findings import COUPLED, PADDING, WRONG_COUNT
from samestep.engine.layout import Limits, make_feed
from samestep.errors import InputError, warn
from samestep.integrations.counts import Count, require_count
from samestep.integrations.lineage import Lineage
from samestep.integrations.plans import source_sizes
from samestep.integrations.recording import Recording
from samestep.integrations.steps import adapter_settings
from samestep.integrations.streams import open_streams
from samestep.losses.terms import Joint, Loss, require_loss
from samestep.modules.wrappers import Modules
from samestep.transformers import (
    compat,
    packing,
    predicting,
    reporting,
    searching,
    settings,
    sharding,
)
from samestep.transformers.branching import checkpoint_to_load
from samestep.transformers.counting import Counter, as_divisor, input_tokens
from samestep.transformers.gathering import Gathering
from samestep.transformers.objective import Objective
from samestep.transformers.resuming import Checkpoints
from samestep.transformers.searching import Search
from samestep.transformers.stepping import Stepper, mean_of
from samestep.transformers.versions import require_known_trainer
from samestep.transformers.weights import loading_all


class SameStepTrainer(Trainer):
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
        self._stepper: Stepper | None = None
        self._objective: Objective | None = None
        self._training_step: Callable[..., Any] | None = None
        self._give_up: Callable[[], None] | None = None
        super().__init__(*trainer_arguments, **trainer_keywords)
        self._lineage.leave_out(str(self.args.output_dir))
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
                self._recording = recording = Recording(comm, self._lineage)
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
        plan, batch_size = feed.plan, self.get_total_train_batch_size(args)
        epochs = 1
        while plan.schedule.steps_before(epochs) < plan.steps:
            epochs += 1
        # Only a bound: with token budgets, ramps or a carried tail, epochs differ in their steps.
        per_epoch = max(map(self._steps_in, range(epochs)))
        if plan.batch_tokens and plan.is_streamed:
            samples = batch_size * plan.steps
        elif plan.batch_tokens:
            most = plan.epoch_size * (epochs + (plan.tail == "carry"))
            samples = min(batch_size * plan.steps, most)
        else:
            samples = plan.seen.samples(plan.steps)
        return epochs, per_epoch, plan.size or samples, samples, batch_size, per_epoch, plan.steps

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

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Trainer's own running sum is float32, and makes up a loss for a step that had none.
        is_in_loss = self._objective is not None and self._objective.is_in_loss
        if is_in_loss and self._gathering.puts_off(partial(super().log, dict(logs), start_time)):
            return
        if stepper := self._stepper:
            if is_in_loss:
                self._check_log_in_loss(logs)
            elif "loss" in logs and "learning_rate" in logs:
                logs["loss"] = mean_of(stepper.unlogged)
                logs |= {name: mean_of(each) for name, each in stepper.unlogged_terms.items()}
                logs |= stepper.sources_seen(self.state.global_step)
                stepper.unlogged.clear()
                stepper.unlogged_terms.clear()
            elif "train_loss" in logs and "train_runtime" in logs:
                logs["train_loss"] = mean_of(stepper.losses)
                logs |= stepper.sources_seen(self.state.global_step)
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

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._stepper and _internal_call:
            self._stepper.recording.flush()
        super().save_model(output_dir, _internal_call)
        if self._stepper and output_dir and _internal_call and self.args.should_save:
            self._checkpoints.save(output_dir)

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
        keywords, dataset = self._plan_keywords, settings.training_data(self, loader)
        if "lengths" not in keywords and (found := self._lengths_of(dataset)) is not None:
            keywords = {**keywords, "lengths": found}
        if is_stream(dataset):
            return settings.make_stream_plan(self.args, dataset, keywords)
        return settings.make_plan(self.args, loader, keywords, self._source_sizes)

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

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Tensor | None:
        """For `prediction_step`, which may also be called outside an evaluation."""
        counter = (self._objective or self._make_objective()).counter
        return as_divisor(counter.declared(batch_samples[0]), device)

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
    def _plan_keywords(self) -> dict[str, Any]:
        return self._search.keywords(self)

    @property
    def _running(self) -> Stepper:
        if self._stepper is None:
            raise InputError("SameStepTrainer runs its steps only inside `train()`. Call that.")
        return self._stepper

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

    def _check_log_in_loss(self, logs: dict[str, float]) -> None:
        model: Any = self.model
        fix = 'Return such values as `Mean`s in a dict beside "loss", or gather them first.'
        if not model.training:
            warn(f"`log` inside an evaluation's loss records single batches of rank 0. {fix}")
            return
        number = self.state.global_step + 1
        feed = self._running.feed
        step, group = feed.step(number), feed.plan.norm_group
        pieces = sum(map(len, step.shares))
        if group:  # Each may need a micro-batch of its own.
            pieces = len(group_sizes(len(step.samples.indices), group))
        if pieces > 1:
            raise InputError(
                f"`log` was called inside `compute_loss` with {list(logs)}, but step {number} is "
                f"cut into {pieces} micro-batches, so one of them would pass for the step. {fix}"
            )

    def _clip_norm(self) -> float | None:
        """The limit that the engine applies as it scales the gradient, unless the user clips."""
        is_users = compat.overrides_clipping(self, SameStepTrainer)
        return None if is_users or self.args.max_grad_norm <= 0 else self.args.max_grad_norm

    def _real_tokens(self) -> int:
        """Those of the open step, which is packed."""
        lengths: Any = self._running.feed.step(self.state.global_step + 1).samples.lengths
        return int(lengths.sum())

    def _steps_in(self, epoch: int) -> int:
        before = self._running.feed.plan.schedule.steps_before
        return before(epoch + 1) - before(epoch)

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
        model: Any = self.model
        comm, modules = settings.joined_communicator(self.args), Modules([model])
        self._plan = self._make_plan(loader)
        source = Source(settings.training_data(self, loader), self._collate_of(loader))
        plan, reader = open_streams(spec_of(self._plan), source, comm)
        limits = settings.micro_limits(loader, self._limits, plan.lengths)
        own = (membership(plan), plan.steps, digest(plan.lengths), limits, self._noise)
        if any(other != own for other in comm.exchange("the start of training", own)):
            raise InputError(
                "The ranks differ in their dataset, plan, micro-batch limits or `noise`. Give "
                "every rank the whole dataset, which samestep shares out, and the same arguments."
            )
        history = History(self._noise)
        # Trainer's own FSDP shards the model later.
        later = self.args.device if self.is_fsdp_enabled else None
        return make_feed(
            plan, source, limits, comm, modules, Workers.of(loader), history, later, reader
        )
