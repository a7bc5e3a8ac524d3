"""Holds back `self.log` over the micro-batches of a step or an evaluation, and adds them up."""

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric

from samestep.devices.transfers import kept, numbers_of
from samestep.distributed.communicator import Communicator
from samestep.errors import InputError, raised_on_all_ranks
from samestep.lightning import compat, log_warnings
from samestep.lightning.entries import NOT_SENT, Entry, How, from_its_mean, from_the_loss, reduced
from samestep.lightning.loaders import Notify
from samestep.lightning.logged_terms import Beside, Losses, value_and_weight
from samestep.lightning.metrics import (
    Metrics,
    Origin,
    load_merged,
    put_back,
    state_to_send,
    states_of,
)
from samestep.losses.balance import WithBalance
from samestep.losses.terms import Mean, Term
from samestep.losses.totals import RankTotals, TermRecorder, Totals

_REDUCTIONS: dict[Any, str] = {"avg": "mean", sum: "sum", min: "min", max: "max"}
for _name in ("mean", "sum", "min", "max"):
    _REDUCTIONS |= {_name: _name, getattr(torch, _name): _name}

# The values are equal on all ranks already. Together these skip Lightning's sync and its warning.
_NO_SYNC = {"sync_dist": True, "rank_zero_only": True}
_RETURNED, _MEAN_METRIC = " the returned loss", " the MeanMetric "

_Report = tuple[dict[str, Entry], RankTotals]


class _Batch(NamedTuple):
    """A micro-batch whose values are still to be weighed, since its numbers may be on a device."""

    counted: Any
    loss: Any
    rows: int
    logged: list[tuple[str, bool | float, Any]]
    """Each name; whether its value is the loss, or the number that may be; and its `batch_size`."""
    mean_metrics: list[str]


class Tally:
    """Stands in for `module.log`."""

    def __init__(
        self,
        module: Any,
        comm: Communicator,
        notify: Notify,
        *,
        training: bool,
        has_count: bool = False,
    ) -> None:
        self.metrics = Metrics(module)
        self._module = module
        self._comm = comm
        self._notify = notify
        self._training = training
        self._has_count = has_count
        self._log: Callable[..., None] = module.log
        self._entries: dict[str, Entry] = {}
        self._pending: list[tuple[str, Any, Any]] = []
        self._batches: list[_Batch] = []
        self._terms = TermRecorder()
        self._own_terms: dict[str, Term] = {}
        """Those that the running micro-batch has logged."""
        self._sent: dict[str, Any] = {}
        self._varied: set[str] = set()
        """The names whose weights were seen to differ."""
        self._alone = False
        self.is_muted = False
        self._muted_metrics: list[Callable[[], None]] = []
        """The calls that would have logged an evaluation's metric objects."""
        self.doubts_losses = False
        """Whether a plain number that is called a loss is likely a mean over other than samples."""
        self.may_sync = comm.size == 1
        """Whether every rank has a batch beside the running one."""

    def clear(self, *, alone: bool = False) -> None:
        """`alone` says that one micro-batch will be all there is, on any rank."""
        self._entries, self._pending, self._batches, self._alone = {}, [], [], alone
        self._terms, self._own_terms = TermRecorder(), {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        attributes = vars(self._module)
        own = attributes.get("log")
        attributes["log"] = self.log
        try:
            if self.metrics.named:
                with self.metrics.watched(may_sync=self.may_sync):
                    yield
            else:
                yield
        finally:
            del attributes["log"]
            if own is not None:
                attributes["log"] = own

    @contextmanager
    def whole(self, rows: int) -> Iterator[None]:
        """Wraps a `Joint`'s `combine`, which all ranks run on the same rows. Rank 0's counts."""
        self.is_muted, self.metrics.count = self._comm.rank > 0, rows
        own = [(m, states_of(m)) for m in self.metrics.named.values() if self.is_muted]
        yield
        self.end_batch(rows, rows, None)
        for metric, states in own:
            put_back(metric, states)
        self.unmute()

    def unmute(self) -> None:
        """Lightning reduces an evaluation's metric objects, so every rank must have logged them."""
        self.is_muted = False
        while self._muted_metrics:
            self._muted_metrics.pop(0)()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: Any = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        is_lightnings = isinstance(value, Metric) and not self._training
        if self.is_muted and not is_lightnings:
            return
        reduction = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
        if reduction is None or enable_graph or sync_dist_group is not None:
            raise InputError(
                f'"{name}" is reduced over micro-batches and all ranks, so its `self.log` takes no '
                "`enable_graph` or `sync_dist_group`, and `reduce_fx` is mean, sum, min or max."
            )
        on_step = self._training if on_step is None else on_step
        on_epoch = not self._training if on_epoch is None else on_epoch
        how = How(prog_bar, logger, on_step, on_epoch, reduction, add_dataloader_idx)
        if isinstance(value, WithBalance) and reduction == "mean":
            counts = self._has_count or batch_size is None
            value = Mean.from_mean(value, self.metrics.count if counts else batch_size)
        if isinstance(value, Term):
            self._record_term(name, value, how)
            return
        is_number = isinstance(value, numbers.Real) or (
            isinstance(value, Tensor) and value.numel() == 1
        )
        origin = self.metrics.origin(value) if reduction == "mean" or not is_number else None
        if not is_number and (origin is None or isinstance(value, Tensor) or not self._training):
            # Lightning reduces a metric over an evaluation exactly, and refuses anything else.
            log = partial(
                self._log, name, value, **how._asdict(), metric_attribute=metric_attribute
            )
            if self.is_muted:
                self._muted_metrics.append(log)
            else:
                log()
            return
        if not self._training and (on_step or not on_epoch):
            # An evaluation has no steps; these are values of this rank's batches, as in Lightning.
            own = how._replace(on_epoch=False)._asdict()
            self._log(f"{name}_step" if on_epoch else name, value, **own, **_NO_SYNC)
            if not on_epoch:
                return
        self._record(name, value, batch_size, how, origin)

    @property
    def has_terms(self) -> bool:
        """Whether the running micro-batch has logged any."""
        return bool(self._own_terms)

    def log_returned(self, terms: Mapping[str, Any], prefix: str = "") -> None:
        """Log those of a step's outputs that are terms, unless it has done so itself."""
        names = {*self._own_terms, *(name for name, *_ in self._pending)}
        logged = list(self._own_terms.values())
        for key, term in terms.items():
            name = key if str(key).startswith(prefix) else f"{prefix}{key}"
            if isinstance(term, Term) and name not in names and term not in logged:
                self.log(name, term)

    def _record_term(self, name: str, term: Term, how: How) -> None:
        if not self._training:
            how = how._replace(on_step=False, on_epoch=True)  # An evaluation has no steps.
        self._entry(name, Entry(how, is_term=True))
        self._own_terms[name] = term
        self._terms.add({name: term}, None)

    def _entry(self, name: str, new: Entry) -> Entry:
        entry = self._entries.setdefault(name, new)
        if entry.how != new.how:
            raise InputError(f'`self.log("{name}", ...)` got different arguments. Keep them equal.')
        if new.metric != entry.metric:
            raise InputError(f'"{name}" was logged from different metrics. Give each its own name.')
        if new.is_term != entry.is_term:
            raise InputError(log_warnings.about_mixture(name))
        return entry

    def _record(
        self, name: str, value: Any, batch_size: Any, how: How, origin: Origin | None
    ) -> None:
        new = Entry(how)
        if origin is not None:
            new = Entry(how, origin.metric, origin.key, is_object=isinstance(value, Metric))
        entry = self._entry(name, new)
        needs_copy = not self._alone and (entry.how.on_step or not entry.is_object)
        if needs_copy and origin is not None and origin.arguments is not None:
            copy = self.metrics.copy(origin.metric, name)
            if not entry.states:
                copy.reset()
                entry.states.append(None)
            args, kwargs = origin.arguments
            copy.update(*args, **kwargs)
        if not entry.metric and not entry.values:
            entry.doubt = log_warnings.about_kind(name)
            entry.is_running = self.metrics.is_running_value(value)
        if not entry.is_object:
            entry.values.append(kept(value))
            self._pending.append((name, value, batch_size))

    def end_batch(self, count: Any, rows: int, loss: Any) -> None:
        """Note what weighs the values that this micro-batch logged."""
        term = next(iter(self._own_terms.values()), None) if loss is None else loss
        self._own_terms = {}
        if isinstance(term, Term) and not self.is_muted:
            self._note_terms(term, rows)
        elif self.doubts_losses:
            for name, _, batch_size in self._pending:
                self._entries[name].is_unweighted |= batch_size is None and "loss" in name.lower()
        if isinstance(loss, Tensor) and any(log_warnings.about_kind(n) for n, *_ in self._pending):
            self._record(_RETURNED, loss, None, NOT_SENT, None)
        has_loss = isinstance(loss, Tensor) and loss.numel() == 1
        logged = [(n, has_loss and _likeness(v, loss), kept(size)) for n, v, size in self._pending]
        needs_loss = any(isinstance(likeness, float) for _, likeness, _ in logged)
        own_loss = kept(loss) if needs_loss else 0.0
        self._batches.append(_Batch(count, own_loss, rows, logged, list(self.metrics.weighted)))
        self._pending.clear()
        self.metrics.end_batch()

    def _note_terms(self, loss: Term, rows: int) -> None:
        unweighted = () if self._has_count else self.metrics.weighted
        if self._alone or not (self._pending or unweighted):
            return
        beside = Beside.of(loss, rows, self._terms.reader)
        for name, _, batch_size in self._pending:
            self._entries[name].beside.append(beside)
            self._entries[name].is_unweighted |= batch_size is None and not self._has_count
        for name in unweighted:
            self._entry(f"{_MEAN_METRIC}{name}", Entry(NOT_SENT)).beside.append(beside)

    def _weigh(self, entries: dict[str, Entry]) -> None:
        """Turn all values and weights into numbers, by one read."""
        batches, self._batches = self._batches, []
        wanted = [value for entry in entries.values() for value in entry.values]
        for batch in batches:
            wanted += [*batch[:2], *(size for *_, size in batch.logged if size is not None)]
        read = iter(numbers_of(wanted))
        for entry in entries.values():
            entry.values = [next(read) for _ in entry.values]
        for batch in batches:
            count, loss, rows = next(read), next(read), batch.rows
            for name, likeness, given in batch.logged:
                entry, size = entries[name], None if given is None else next(read)
                is_loss = likeness == loss if isinstance(likeness, float) else likeness
                entry.weights.append(count if is_loss or size is None else size)
                if size is not None and not is_loss:
                    entry.rows.add(rows)
                if count != rows and not is_loss:
                    entry.doubt = entry.doubt or log_warnings.about_weight(name, given, rows)
            for name in batch.mean_metrics if count != rows else ():
                if "loss" not in name.lower():
                    self._notify(
                        f'The MeanMetric "{name}" is averaged as a mean over `count`, like the '
                        "loss. To confirm that, or if it is a mean over something else, pass it a "
                        "`weight`."
                    )

    def report_in_step(self) -> _Report:
        """What `gather` would send if the step ended now. Call it while `listening`."""
        self.metrics.note_windows()
        return self._report()

    def _report(self) -> _Report:
        for name in () if self._alone else self.metrics.windows:
            raise InputError(
                f'The window of the metric "{name}" counts its updates, and here it gets one for '
                "each micro-batch, so its value would follow the layout. Update it once a step in "
                '`on_train_batch_end`, where `outputs["loss"]` is the step\'s loss.'
            )
        self._weigh(self._entries)
        for name, entry in self._entries.items():
            if entry.states and entry.metric and self._comm.size > 1:
                entry.states = [state_to_send(self.metrics.copy(entry.metric, name))]
        return self._entries, self._terms.read()

    def gather(
        self, tag: str, rows: int = 1, reports: Sequence[_Report] | None = None
    ) -> Iterator[tuple[str, Entry, Any, float]]:
        """Each name with its value over all ranks, and its weight. Every rank must call.

        `rows` are the step's samples. With all ranks' `reports`, nothing is sent.
        """
        answers = reports or self._comm.exchange(tag, self._report())
        self._entries, self._terms = {}, TermRecorder()
        merged: dict[str, Entry] = {}
        for entries, _ in answers:
            for name, entry in entries.items():
                if (first := merged.setdefault(name, entry)) is not entry:
                    first.take(name, entry)
        if not merged:
            return
        terms = Totals([totals for _, totals in answers]).terms
        means = list(merged.values())
        merged.pop(_RETURNED, None)
        for name, entry in merged.items():
            if entry.is_term:
                yield name, entry, *value_and_weight(terms[name], rows)
                continue
            if name.startswith(_MEAN_METRIC):
                if not Losses(entry.beside).count_samples and len(entry.beside) > 1:
                    problem = log_warnings.about_mean_metric(name.removeprefix(_MEAN_METRIC))
                    raise raised_on_all_ranks(InputError(problem))
                continue
            if exact := from_the_loss(name, entry):
                yield name, entry, *exact
                continue
            if log_warnings.about_kind(name) and (exact := from_its_mean(entry, means)):
                yield name, entry, *exact
                continue
            self._voice_doubts(name, entry)
            value: Any
            value, weight = reduced(entry.how.reduce_fx, entry.values, entry.weights)
            if entry.metric and entry.states:
                copy = self.metrics.copy(entry.metric, name)
                if self._comm.size > 1:
                    load_merged(copy, entry.states)
                value = copy.compute() if entry.key is None else copy.compute()[entry.key]
            elif entry.metric and entry.is_object:
                value = compat.step_value(self.metrics.named[entry.metric]) if self._alone else None
            yield name, entry, value, weight

    def _voice_doubts(self, name: str, entry: Entry) -> None:
        if len(set(entry.weights)) > 1:
            self._varied.add(name)
        if len(set(entry.values)) > 1 and entry.how.reduce_fx == "mean" and not entry.metric:
            if entry.is_running:
                raise raised_on_all_ranks(
                    InputError(
                        f'"{name}" is a metric\'s `compute()` after each of {len(entry.values)} '
                        "micro-batches, and the mean of those would follow the layout. Log the "
                        "metric object, or call `compute` in a hook that ends the batch or epoch."
                    )
                )
            if log_warnings.is_no_mean(name) and not entry.rows:
                fix = "If it is a mean, pass the number of things that it is over as `batch_size`."
                raise raised_on_all_ranks(InputError(f"{entry.doubt} {fix}"))
            if len(entry.rows) > 1 and name not in self._varied:
                self._notify(log_warnings.about_fixed_size(name))
            if entry.doubt:
                self._notify(entry.doubt)

    def send(self, name: str, how: How, value: float, weight: float) -> None:
        """Hand a finished value to Lightning, in float64 so that its epoch's mean is exact."""
        # A NaN would spoil the epoch's mean even at weight 0.
        is_void = how.reduce_fx == "mean" and not weight and math.isnan(value)
        pair = torch.tensor([0 if is_void else value, weight], dtype=torch.float64, device="cpu")
        sent, batch_size = pair.unbind()
        if (record := self._sent.get(name)) is not None:
            # `self.log` takes longer than all of samestep's own work on a step.
            record.update(sent, batch_size)
        else:
            self._log(name, sent, **how._asdict(), batch_size=batch_size, **_NO_SYNC)
            # A module's own version of `log` has to see every value.
            if self._training and getattr(self._log, "__qualname__", "") == "LightningModule.log":
                record = self._sent[name] = compat.training_record(self._module.trainer, name)
        if is_void and record is not None:
            compat.set_step_value(record, sent + math.nan)

    def forget(self, name: str) -> None:
        """Lightning no longer holds what was sent under this name."""
        self._sent.pop(name, None)

    def send_metric(self, name: str, entry: Entry, step_value: Any) -> None:
        assert entry.metric is not None
        metric = self.metrics.named[entry.metric]
        compat.set_step_value(metric, step_value)
        self._log(name, metric, **entry.how._asdict(), metric_attribute=entry.metric)


def _likeness(value: Any, loss: Tensor) -> bool | float:
    """Whether `value` is the loss or its `detach()`; a number that may be its `item()` is kept."""
    if isinstance(value, Tensor):
        return value.data_ptr() == loss.data_ptr()
    return isinstance(value, float) and value != 0 and value
