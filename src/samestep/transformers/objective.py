"""Turns what a trainer computes for one batch into the engine's terms."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from samestep.data.batches import map_leaves
from samestep.data.planned import PlannedStep
from samestep.errors import InputError
from samestep.integrations.counts import Count, Counted
from samestep.losses.terms import Collect, Joint, Loss, Mean, checked, functions_of
from samestep.losses.totals import named_terms
from samestep.modules.snapshot import Snapshot
from samestep.transformers import compat, settings
from samestep.transformers.counting import Counter, as_divisor, number_of_samples
from samestep.transformers.gathering import Gathering
from samestep.transformers.overriding import SHOWN_LOSS, are_terms, trained_by, value_of

_COLLECTIVES = {"gather", "gather_for_metrics", "pad_across_processes", "reduce"}
_OWN_PREFIX = "samestep: "
_TRAINERS_NAMES = ("epoch", "grad_norm", "learning_rate", "step")


class Objective:
    """One for each call of training, or evaluation outside it."""

    def __init__(
        self,
        trainer: Any,
        counter: Counter,
        gathering: Gathering,
        own: Loss | None,
        counts: Count | None,
        training_step: Callable[..., Any] | None,
    ) -> None:
        self.counter = counter
        self.counts = counts
        self.gathering = gathering
        self.own = own and self._on_device(own)
        """What the trainer was given as `loss`."""
        self.is_in_loss = False
        self.audits_evaluation = False
        """Whether the next evaluation that is cut is to be audited."""
        self._trainer = trainer
        self._training_step = training_step
        self.is_custom = bool(self._training_step) or settings.has_custom_loss(trainer)
        """Whether the trainer's own methods run for each batch, and so may keep state."""

    @contextmanager
    def computing(self, *, may_gather: bool) -> Iterator[Snapshot | None]:
        """Keep the loss from the other ranks, and from scaling by their number for DDP."""
        args, accelerator = self._trainer.args, self._trainer.accelerator
        with ExitStack() as undo:
            undo.enter_context(compat.replaced(self, "is_in_loss", True))
            undo.enter_context(compat.replaced(args, "average_tokens_across_devices", False))
            refuses = args.world_size > 1 and not may_gather
            for name in _COLLECTIVES - vars(accelerator).keys() if refuses else ():
                undo.enter_context(compat.replaced(accelerator, name, _refuse_collective))
            yield undo.enter_context(self.gathering.watching() if may_gather else nullcontext())

    def for_training(self, step: PlannedStep | None) -> Callable[[Any], Any]:
        """With no `step`, for calls that train nothing."""
        trainer = self._trainer

        def loss(batch: Any) -> dict[str, Any]:
            """Each micro-batch is put to the trainer as if it were a whole batch."""
            batch, reported = compat.prepared_inputs(trainer, batch), dict[str, Any]()
            unchanged = map_leaves(batch, lambda leaf: leaf)  # A loss may pop the labels.
            declared = self.counter.declared(batch)
            divisor = as_divisor(declared, trainer.args.device)
            self.gathering.begin()
            if self._training_step:
                returned, reported = trained_by(
                    self._training_step, trainer, trainer.model_wrapped, batch, divisor
                )
            else:
                with trainer.compute_loss_context_manager():
                    returned = trainer.compute_loss(
                        trainer.model_wrapped, batch, num_items_in_batch=divisor
                    )
            is_cut = None if step is None or step.is_audited else step.is_cut
            return self._terms(returned, reported, unchanged, declared, is_cut)

        # Messages and the audit look at the user's function.
        own = trainer.compute_loss_func or trainer.model
        own = (
            trainer.compute_loss
            if settings.has_custom_loss(trainer)
            else self._training_step or own
        )
        vars(loss)["__wrapped__"] = getattr(own, "forward", own)
        return loss

    def predict(self, model: Any, batch: Any, *options: Any) -> tuple[dict[str, Any], Any]:
        """The terms of `prediction_step`'s loss, and what it returned."""
        trainer, found = self._trainer, list[Any]()
        stock = self._forward if self.own else trainer.compute_loss

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            returned = stock(*args, **kwargs)
            loss, *outputs = returned if isinstance(returned, tuple) else (returned,)
            if not are_terms(loss):
                return returned
            if kwargs.get("return_outputs") and not outputs and not options[0]:
                raise InputError(
                    "`compute_loss` returned terms alone, but the predictions are wanted too. With "
                    "`return_outputs`, return `(terms, outputs)`."
                )
            found.append(terms := named_terms(loss))
            value = value_of(terms["loss"])  # type: ignore[arg-type]
            return (value, *(outputs or [{}])) if kwargs.get("return_outputs") else value

        unchanged = map_leaves(batch, lambda leaf: leaf)
        self.gathering.begin()
        with (
            compat.replaced(trainer, "compute_loss", compute_loss),
            compat.without_seq2seq_padding(trainer),
        ):
            loss, *outputs = trainer.prediction_step(model, batch, *options)
        returned = found[-1] if found else loss
        if returned is None or self.own:
            return self.gathering.terms(None), (None, *outputs)
        terms = self._terms(returned, {}, unchanged, self.counter.declared(unchanged), True)
        return terms, (loss.as_subclass(Tensor), *outputs)

    def _forward(self, model: Any, inputs: Any, **_: Any) -> tuple[Tensor, Any]:
        """For predictions, where `loss` has taken the place of the model's own."""
        outputs = model(**inputs)
        if isinstance(outputs, Tensor):
            outputs = {"logits": outputs}
        return torch.zeros(()), outputs if isinstance(outputs, Mapping) else (None, *outputs)

    def _terms(
        self, loss: Any, reported: Any, batch: Any, declared: Counted | None, is_cut: bool | None
    ) -> dict[str, Any]:
        """`is_cut` is None where the count is not to be checked."""
        if are_terms(loss):
            return reportable(reported | named_terms(loss)) | self.gathering.terms(declared)
        count = number_of_samples(batch) if declared is None else declared
        mean = Mean.from_mean(loss, count)
        if is_cut is not None:
            labels = batch.get("labels")
            mean = checked(mean, self.counter.verify(loss, count, labels, is_cut=is_cut))
        if SHOWN_LOSS in reported:
            reported[SHOWN_LOSS] = Mean.from_mean(reported[SHOWN_LOSS], count)
        return {"loss": mean, **reported, **self.gathering.terms(count)}

    def _on_device(self, loss: Loss) -> Loss:
        function = functions_of(loss)[0] if isinstance(loss, Joint) else loss

        @wraps(function, updated=())
        def prepared(batch: Any) -> Any:
            with self._trainer.compute_loss_context_manager():
                returned = function(compat.prepared_inputs(self._trainer, batch))
            return returned if isinstance(loss, Joint) else reportable(named_terms(returned))

        if hasattr(owner := getattr(function, "__self__", function), "__dict__"):
            vars(prepared)["__self__"] = owner  # The engine restores its state on a retry.
        return Joint(prepared, functions_of(loss)[1]) if isinstance(loss, Joint) else prepared


def reportable(terms: dict[str, Any]) -> dict[str, Any]:
    for name, term in terms.items():
        if isinstance(term, Collect):
            raise InputError(
                f'"{name}" is a `Collect`, but Trainer logs only numbers. Return a `Mean` or a '
                "`Sum`, and compute a metric of all rows in `compute_metrics`."
            )
        if name in _TRAINERS_NAMES:
            raise InputError(f'"{name}" is a name that Trainer logs itself. Rename that term.')
    return terms


def reported_in(result: Mapping[str, Any]) -> dict[str, float]:
    """The values to log, with "loss" among them."""
    values = {name: value for name, value in result.items() if not name.startswith(_OWN_PREFIX)}
    return values | ({"loss": result[SHOWN_LOSS]} if SHOWN_LOSS in result else {})


def _refuse_collective(*_: Any, **__: Any) -> None:
    raise InputError(
        "The loss communicates with other ranks, but they run different numbers of micro-batches. "
        "Return this micro-batch's own values: samestep reduces the loss and its other terms. For "
        "a loss that couples samples, pass a `Joint` as `loss`."
    )
