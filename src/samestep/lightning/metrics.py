"""torchmetrics objects over several micro-batches and ranks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities.data import dim_zero_mean

from samestep.data.batches import map_leaves, to_device
from samestep.errors import InputError
from samestep.lightning import compat
from samestep.losses.totals import on_host

State = dict[str, Any]


class Origin(NamedTuple):
    """Where a logged value came from."""

    metric: str
    arguments: tuple[Any, Any] | None
    """Those of the metric's call on the running batch, if it had one."""
    key: Any = None
    """The value's key, if the metric returned a dict."""


class Metrics:
    """A module's metrics, and what they were called with for the running batch."""

    def __init__(self, module: nn.Module) -> None:
        self.named = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
        self._names = {id(metric): name for name, metric in self.named.items()}
        self._returned: list[tuple[Any, Origin]] = []
        self._copies: dict[tuple[str, str], Metric] = {}
        self.updated: set[str] = set()
        """Those that took an update while they were watched."""
        self.count: Any = 1.0
        """That of the running batch."""
        self.weighted: set[str] = set()
        """The MeanMetrics that were given `count` as a weight."""
        self.windows: set[str] = set()
        """The `Running` wrappers that took an update while they were watched."""
        self._window_updates: dict[str, int] = {}

    def origin(self, value: Any) -> Origin | None:
        """The metric that `value` is, or that returned it for the running batch."""
        if isinstance(value, Metric):
            name = self._names.get(id(value))
            calls = (each for _, each in reversed(self._returned) if each.metric == name)
            return None if name is None else next(calls, Origin(name, None))._replace(key=None)
        return next((origin for each, origin in self._returned if each is value), None)

    def is_running_value(self, value: Any) -> bool:
        """Whether `value` is what a metric's `compute` gave."""
        results = (_by_key(compat.computed(metric)).values() for metric in self.named.values())
        return any(each is value for result in results for each in result)

    def end_batch(self) -> None:
        self._returned.clear()
        self.weighted.clear()

    @contextmanager
    def watched(self, *, may_sync: bool) -> Iterator[None]:
        before = {name: metric.update_count for name, metric in self.named.items()}
        self._window_updates = {
            name: compat.window_updates(metric) for name, metric in self.named.items()
        }
        with ExitStack() as undo:
            undo.callback(self.end_batch)
            for name, metric in self.named.items():
                undo.enter_context(metric.register_forward_hook(self._record, with_kwargs=True))
                if _is_plain_mean(metric):
                    undo.callback(vars(metric).update, update=metric.update)
                    vars(metric)["update"] = partial(self._update, name, metric.update)
                if not may_sync:
                    undo.callback(vars(metric).update, dist_sync_fn=metric.dist_sync_fn)
                    vars(metric)["dist_sync_fn"] = _refuse_sync
            yield
        self.updated.update(n for n, count in before.items() if self.named[n].update_count != count)
        self.note_windows()

    def note_windows(self) -> None:
        """Call it while they are watched."""
        for name, before in self._window_updates.items():
            if compat.window_updates(self.named[name]) != before:
                self.windows.add(name)

    def _record(self, metric: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        name = self._names[id(metric)]
        if _is_plain_mean(metric):
            args, kwargs = self._with_weight(name, *args, **kwargs), {}
        for key, value in _by_key(result).items():
            self._returned.append((value, Origin(name, (args, kwargs), key)))

    def _update(self, name: str, update: Any, *args: Any, **kwargs: Any) -> None:
        update(*self._with_weight(name, *args, **kwargs))

    def _with_weight(self, name: str, value: Any, weight: Any = None) -> tuple[Any, Any]:
        """One number for a whole batch is a mean, and a plain mean of those follows the cut."""
        if weight is not None or torch.as_tensor(value).ndim:
            return value, weight
        self.weighted.add(name)
        return value, self.count

    def copy(self, name: str, logged_as: str) -> Metric:
        """A private copy of a metric, which never talks to other ranks."""
        if (name, logged_as) not in self._copies:
            left_out: dict[int, Any] = {}
            for part in _parts(self.named[name]):
                left_out |= compat.not_to_copy(part)
            copy = self._copies[name, logged_as] = deepcopy(self.named[name], left_out)
            for part in _parts(copy):
                part.distributed_available_fn = bool
        return self._copies[name, logged_as]


def _state(metric: Metric) -> State:
    state = {key: _copied(value) for key, value in metric.metric_state.items()}
    return state | {"update_count": metric.update_count}


def _load(metric: Metric, state: State) -> None:
    vars(metric).update({key: _copied(state[key]) for key in metric.metric_state})
    compat.set_update_count(metric, state["update_count"])


def states_of(metric: Metric) -> list[State]:
    """A copy of all that a metric has seen, for `put_back` or `load_merged`."""
    return list(map(_state, _parts(metric)))


def put_back(metric: Metric, states: list[State]) -> None:
    for part, state in zip(_parts(metric), states, strict=True):
        _load(part, state)


def _by_key(result: Any) -> Mapping[Any, Any]:
    return result if isinstance(result, Mapping) else {None: result}


def _is_plain_mean(metric: nn.Module) -> bool:
    return getattr(type(metric), "update", None) is MeanMetric.update


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return list(value) if isinstance(value, list) else value


def _refuse_sync(*_: Any, **__: Any) -> None:
    raise InputError(
        "A metric tried to gather from all ranks inside a step, but the ranks run different "
        "numbers of micro-batches. Remove `dist_sync_on_step` or the call of `compute`, and log "
        "the metric object: it is reduced over the whole step or loader."
    )


def _parts(metric: Metric) -> list[Metric]:
    """A metric and those that it wraps."""
    return [module for module in metric.modules() if isinstance(module, Metric)]


def state_to_send(metric: Metric) -> list[State]:
    return [map_leaves(part.metric_state, on_host) for part in _parts(metric)]


def load_merged(metric: Metric, ranks: Sequence[list[State]]) -> None:
    """Give `metric` the states of several ranks, combined as it declares."""
    for part, *states in zip(_parts(metric), *ranks, strict=True):
        for key, reduce in compat.reductions(part).items():
            values = to_device([state[key] for state in states], part.device)
            setattr(part, key, _merged(values, reduce))
        compat.set_update_count(part, len(states))


def can_go_on_merged(metric: Metric) -> bool:
    """Whether the merged states of several ranks can take further updates."""
    return all(
        isinstance(getattr(part, key), list) or reduce not in (None, dim_zero_mean)
        for part in _parts(metric)
        for key, reduce in compat.reductions(part).items()
    )


def _merged(values: list[Any], reduce: Any) -> Any:
    if isinstance(values[0], list):
        return [item for value in values for item in value]
    if len(values) == 1:
        return values[0]
    return reduce(torch.stack(values)) if callable(reduce) else torch.stack(values)
