"""`SameStepSentenceTransformerTrainer`: the loss sees the embeddings of a whole step."""

from bisect import bisect_right
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

from sentence_transformers import SentenceTransformerTrainer
from torch import Tensor, nn
from torch.utils.data import BatchSampler, RandomSampler
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from samestep.data.arranged import Distinct
from samestep.data.feed import Feed
from samestep.data.plan import Plan, arranged, spec_of
from samestep.data.source import dataset_size
from samestep.engine.layout import Limits
from samestep.errors import InputError, warn
from samestep.integrations.plans import is_shuffled
from samestep.losses.terms import Loss
from samestep.modules.wrappers import Modules
from samestep.sentence_transformers import (
    compat,
    evaluating,
    kinds,
    loss_attributes,
    loss_state,
    planning,
)
from samestep.sentence_transformers.first_loss import FirstLoss
from samestep.sentence_transformers.step_loss import StepLoss
from samestep.transformers import SameStepTrainer, settings
from samestep.transformers.compat import replaced
from samestep.transformers.objective import Objective

_BYPASSED = ("compute_loss", "training_step", "prediction_step")


class _BeforeTrainer(Trainer):
    """Stands where the stock evaluation calls Trainer's, before it runs the evaluator."""

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        output: EvalLoopOutput = self._evaluate_loss(*args, **kwargs)
        return output


class SameStepSentenceTransformerTrainer(
    SameStepTrainer, SentenceTransformerTrainer, _BeforeTrainer
):
    """A `SentenceTransformerTrainer` whose steps, logs and checkpoints are the same on any layout.

    It takes that trainer's arguments, and `SameStepTrainer`'s keywords but for `count`. `loss` is
    a loss of sentence-transformers, which sees all `batch_size` samples of a step at once.
    """

    _known_bases = (*SentenceTransformerTrainer.__mro__, _BeforeTrainer)

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        loss: Any = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        if keywords.get("count") is not None:
            raise InputError("`count` has no use, since the loss sees a whole step. Remove it.")
        self._losses: list[tuple[StepLoss, Objective]] = []
        """Of each dataset, in this call of `train`."""
        self._next_loss: Loss | None = None
        args = settings.without_accumulation(args)
        # By position, since SameStepTrainer has a `loss` of its own.
        super().__init__(model, args, train_dataset, eval_dataset, loss, *more, **keywords)
        self._refuse_unsupported()
        self._check_drop_last()
        self._first_numbers = loss_attributes.numbers_of(self)
        self._loss_argument = loss, self.loss
        """With what the trainer made of it."""
        self._first_loss: FirstLoss | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._refuse_unsupported()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._losses, self._next_loss = [], None

    def get_batch_sampler(self, dataset: Any, batch_size: int, *_: Any, **__: Any) -> Any:
        """A loader only carries its settings: the plan does what `args.batch_sampler` asks."""
        return BatchSampler(RandomSampler(range(len(dataset))), batch_size, drop_last=False)

    def get_multi_dataset_batch_sampler(
        self, dataset: Any, batch_samplers: list[Any], *_: Any, **__: Any
    ) -> Any:
        for source, sampler in zip(dataset.datasets, batch_samplers, strict=True):
            if is_shuffled(sampler, len(source)) is None:
                return sampler  # A subclass's, which the plan then refuses.
        return self.get_batch_sampler(dataset, batch_samplers[0].batch_size)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """The loss over groups like the steps, and the evaluator's metrics as rank 0 has them."""
        self._refuse_unsupported()
        comm = settings.joined_communicator(self.args)
        takes_part = comm.is_main or compat.SHARES_EVALUATOR
        with comm.together(), replaced(self, "evaluator", self.evaluator if takes_part else None):
            output = SentenceTransformerTrainer.evaluation_loop(self, *args, **kwargs)
            return output._replace(metrics=comm.exchange("the evaluator", output.metrics)[0])

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self._stepper and output_dir and _internal_call and self.args.should_save:
            loss_state.save(self, output_dir)
            loss_attributes.save(self, output_dir, self._first_numbers)

    def _load_from_checkpoint(self, checkpoint_path: str) -> None:  # type: ignore[override]
        super()._load_from_checkpoint(checkpoint_path)
        loss_state.load(self, checkpoint_path)
        loss_attributes.load(self, checkpoint_path)

    def _starting_anew(self, trial: Any) -> AbstractContextManager[None]:
        if self.model_init is not None:
            if self._first_loss is None or not self._first_loss.is_in(self):
                given, made = self._loss_argument
                self._first_loss = FirstLoss(self, given if self.loss is made else self.loss)
            self._first_loss.restore(self)
        return super()._starting_anew(trial)

    def _lengths_of(self, dataset: Any) -> Any:
        dataset_size(dataset)
        adds_up = "batch_tokens" in self._plan_keywords
        is_exact = adds_up or self._limits.micro_tokens is not None
        return planning.lengths_of(self, dataset, adds_up=adds_up, is_exact=is_exact)

    def _make_plan(self, loader: Any) -> Plan:
        plan, args = super()._make_plan(loader), self.args
        if (arrangement := planning.arrangement_of(self, loader.dataset)) is None:
            return plan
        is_in_steps = "steps" in self._plan_keywords or args.max_steps > 0
        epochs = None if is_in_steps else spec_of(plan).epochs or args.num_train_epochs
        plan = arranged(plan, arrangement, epochs)
        if isinstance(arrangement.dealers[0], Distinct) and not arrangement.in_turns:
            planning.warn_of_short_steps(plan)
        return plan

    def _make_feed(self, loader: Any) -> Feed:
        self._losses, self._next_loss = [], None
        feed = super()._make_feed(loader)
        if self._limits == Limits():
            lengths = feed.plan.lengths
            feed.layout = planning.within_mini_batches(self, feed.layout, loader.dataset, lengths)
        loss_state.start_alike(self, settings.joined_communicator(self.args))
        return feed

    def _own_loss(self) -> Loss | None:
        return self._next_loss

    def _whole_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        stepper, number = self._running, self.state.global_step + 1
        sources = planning.sources_of(stepper.feed.source.dataset)
        model.train()
        # Not before the first step, since Trainer wraps the model and loads its weights late.
        for source in () if self._losses else sources:
            loss = StepLoss.of(self, source, model)
            self._next_loss = loss.for_engine
            self._losses.append((loss, self._make_objective()))
        first = stepper.feed.step(number).samples.indices[0]
        ends = list(accumulate(map(len, sources)))
        loss, self._objective = self._losses[bisect_right(ends, first)]
        loss.begin_step()
        updates = len(stepper.losses)
        value = super()._whole_step(model, inputs, num_items_in_batch)
        if len(stepper.losses) == updates:
            loss.undo()
        elif loss.components:
            for name, component in loss.components[-1][1].items():
                stepper.unlogged_terms.setdefault(name, []).append(float(component))
        return value

    def _evaluate_loss(
        self, dataloader: Any, *_: Any, metric_key_prefix: str = "eval", **__: Any
    ) -> EvalLoopOutput:
        is_keyed = self._stepper.feed.keys_by_sample if self._stepper else self._noise == "sample"
        losses = evaluating.losses_over(
            self, dataloader, self._plan_keywords, keys_by_sample=is_keyed
        )
        if self._give_up:
            self._give_up()
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in losses.items()}
        nothing: Any = None
        return EvalLoopOutput(nothing, nothing, metrics, len(dataloader.dataset))

    def _refuse_unsupported(self) -> None:
        for name in _BYPASSED:
            own = getattr(getattr(self, name), "__func__", None)
            is_in_train = name == "training_step" and self._stepper is not None
            if own is not getattr(SameStepSentenceTransformerTrainer, name) and not is_in_train:
                raise InputError(
                    f"{type(self).__name__} overrides `{name}`, which would never run, because no "
                    "micro-batch has a loss of its own. Move that code into the loss or a callback."
                )
        model: Any = self.model  # None between trials.
        if self.is_fsdp_enabled or (model is not None and Modules([model]).has_shards):
            raise InputError(
                "FSDP is not supported with sentence-transformers, which saves and loads the model "
                "as a whole. Train it unsharded, or with `samestep.Run` and a `Joint`."
            )
        planning.sampler_of(self.args)
        for loss in kinds.losses_of(self).values():
            kinds.refuse_unsupported(loss)

    def _check_drop_last(self) -> None:
        """sentence-transformers sets it on several processes, so it cannot decide the steps."""
        args, tail = self.args, self._plan_keywords.get("tail")
        if not args.dataloader_drop_last or tail == "drop":
            return
        if args.parallel_mode.value != "distributed":
            raise InputError(
                "`dataloader_drop_last` is set, but sentence-transformers also sets it on several "
                'processes, so it cannot say what the steps hold. Pass `tail="drop"` as well.'
            )
        if tail is None and args.process_index == 0:
            warn(
                "`dataloader_drop_last`, which sentence-transformers sets on several processes, is "
                'not used: an epoch ends in a short step, as on one. Pass `tail="flush"` to say '
                'so, or `tail="drop"`.'
            )
