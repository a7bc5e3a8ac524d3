"""Turns `training_step`, or another function of a batch, into a loss for the engine."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from samestep.errors import InputError
from samestep.integrations.steps import AdaptedEngine
from samestep.lightning.counting import Counter, loss_of
from samestep.lightning.logs import Tally
from samestep.lightning.steps import LightningStepInput
from samestep.losses.balance import WithBalance
from samestep.losses.terms import Collect, Joint, Loss, Mean, Term, checked, functions_of
from samestep.modules.attributes import is_users_object


def users_function(loss: Loss) -> Any:
    """What a loss runs for each batch, with no `partial` or module around it."""
    function = functions_of(loss)[0] if isinstance(loss, Joint) else loss
    function = getattr(function, "func", function)
    return getattr(function, "forward", function)


class StepLoss:
    """The user's loss in one update. It hands what each micro-batch logs to the tally."""

    def __init__(
        self, loss: Loss, step: LightningStepInput, tally: Tally, count: Counter, trainer: Any
    ) -> None:
        self.step = step
        self.call: Callable[[Any], Any] = self._in_precision
        """Runs the user's function on a batch."""
        self.after_forward: Callable[[], None] = lambda: None
        self.logs_loss = False
        """Whether the loss itself is logged, as the other returned terms are."""
        self.extras: dict[str, Any] = {}
        """What this rank's first micro-batch returned beside terms."""
        self._function = users_function(loss)
        owner = getattr(self._function, "__self__", self._function)
        self.owners = [owner] if is_users_object(owner) else []
        """What may keep state, beside the module."""
        self._loss = loss
        self._tally = tally
        self._count = count
        self._precision = trainer.precision_plugin.train_step_context
        self._has_combined = False

    def for_engine(self, engine: AdaptedEngine) -> Loss:
        is_joint = isinstance(self._loss, Joint)

        def loss(batch: Any) -> Any:
            return self._encode(batch) if is_joint else self._terms(batch, engine)

        self.step.before_pass = self._before_pass
        vars(loss)["__wrapped__"] = self._function  # Messages and the audit look at the user's.
        return Joint(loss, self._combine) if is_joint else loss

    def _before_pass(self) -> None:
        """Only the last pass logs. A `Joint`'s begins with `combine`."""
        if not self._has_combined:
            self._tally.clear(alone=self.step.is_one_piece)
        self._has_combined = False

    def _in_precision(self, batch: Any) -> Any:
        with self._precision():
            loss = self._loss
            return functions_of(loss)[0](batch) if isinstance(loss, Joint) else loss(batch)

    def _forward(self, batch: Any) -> tuple[Any, Any, int]:
        """The output, with the batch's count and rows."""
        call, tally = self.step.call, self._tally
        assert call.positions is not None
        rows = len(call.positions)
        count = tally.metrics.count = self._count(batch, rows)
        tally.is_muted = call.is_filler
        output = self.call(batch)
        self.after_forward()
        return output, count, rows

    def _encode(self, batch: Any) -> Any:
        output, count, rows = self._forward(batch)
        self._tally.end_batch(count, rows, None)
        return output

    def _combine(self, *rows: Tensor) -> Tensor:
        assert isinstance(self._loss, Joint)
        self._tally.clear(alone=self.step.is_one_piece)
        self._has_combined = True
        with self._tally.whole(self.step.rows), self._precision():
            value: Tensor = functions_of(self._loss)[1](*rows)
            if self.logs_loss:
                log_combined(self._tally, "loss", value, self.step.rows)
        return value

    def _terms(self, batch: Any, engine: AdaptedEngine) -> dict[str, Term | Collect]:
        output, count, rows = self._forward(batch)
        step, loss = self.step, loss_of(output)
        named = dict(output) if isinstance(output, Mapping) else {"loss": loss}
        terms = {n: each for n, each in named.items() if isinstance(each, Term | Collect)}
        if output is None:
            if engine.is_sharded:
                raise InputError(
                    "`training_step` returned None, but under FSDP the other ranks wait for "
                    "its backward pass. Return the loss, and a `count` of 0 for this batch."
                )
            terms["loss"] = Mean.from_sum(0.0, 0)
        elif isinstance(loss, Tensor):
            self._count.note_plain_loss(batch)
            is_real = not step.call.is_filler
            checks = self._count.verify(loss, count, is_cut=step.is_cut) if is_real else []
            terms["loss"] = checked(Mean.from_mean(loss, count), checks)
            loss = terms["loss"] if isinstance(loss, WithBalance) else loss
        elif not isinstance(loss, Term):
            name = getattr(self._function, "__name__", "loss")
            raise InputError(
                f"`{name}` returned {output!r:.60}. Return the mean loss as a tensor, a term such "
                'as a `Mean`, a dict with either under "loss", or None to leave this micro-batch '
                "out. A `Joint` goes to the strategy's `loss`."
            )
        self._tally.log_returned({n: t for n, t in terms.items() if n != "loss" or self.logs_loss})
        self._tally.end_batch(count, rows, loss)
        if not step.call.is_filler and step.call.ordinal == step.calls[0].ordinal:
            self.extras = {name: each for name, each in named.items() if name not in terms}
        return terms


def log_combined(tally: Tally, name: str, value: Any, rows: int) -> None:
    """Log what `combine` returned. Anything but one number is refused by its caller."""
    if isinstance(value, Tensor) and value.numel() == 1:
        tally.log_returned({name: Mean.from_mean(value.detach().double(), rows)})
