"""The run's `state`: what it holds, and how the ranks start from the same."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samestep.checkpoint.compat import version_of
from samestep.checkpoint.digests import of_tensor
from samestep.checkpoint.placing import Placer
from samestep.checkpoint.sharing import Links, find_links, parts
from samestep.checkpoint.structure import share_as_saved
from samestep.data.batches import map_leaves, tensors_in
from samestep.distributed.communicator import Communicator
from samestep.distributed.tensors import is_sharded, local
from samestep.errors import InputError
from samestep.losses.totals import on_host
from samestep.modules.buffers import Buffers
from samestep.modules.mesh import copy_first_replica
from samestep.modules.wrappers import Modules, distinct
from samestep.training.entries import DictEntry, Entry, ModuleEntry, make_entry
from samestep.training.learner import Learner, LearnerRecord, record_of


class State:
    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise InputError('`state` must map names to objects, as in `state={"net": learner}`.')
        self.entries = {name: make_entry(name, value) for name, value in given.items()}
        self.learners: dict[str, LearnerRecord] = {
            n: record_of(v) for n, v in given.items() if isinstance(v, Learner)
        }
        roots = [learner.model for learner in self.learners.values()]
        self._modules = Modules(roots + [v for v in given.values() if isinstance(v, nn.Module)])
        others = {name: value for name, value in given.items() if name not in self.learners}
        self.owners = [SimpleNamespace(**others)] if others else []
        """Through it the engine undoes what a loss does to the other entries."""

    def modules(self) -> Modules:
        self._modules = self._modules.refreshed()
        return self._modules

    def name_of(self, learner: Any) -> str:
        if not isinstance(learner, Learner):
            raise InputError(
                f"`update` takes a learner first, but got a {type(learner).__name__}. "
                "Make one with `Learner(model, optimizer)`."
            )
        for name, known in self.learners.items():
            if known is record_of(learner):
                return name
        raise InputError(
            "This learner is not in the run's `state`, so it would not start alike on all ranks or "
            'be saved. Name it there: `Run(..., state={"net": learner})`.'
        )

    def optimizers(self) -> list[Optimizer]:
        return distinct(each for entry in self.entries.values() for each in entry.optimizers())

    def schedulers(self) -> list[Any]:
        return [each for entry in self.entries.values() for each in entry.schedulers()]

    def dump(self) -> dict[str, Any]:
        return {name: entry.dump() for name, entry in self.entries.items()}

    def dicts(self) -> dict[str, Any]:
        return {name: e.value for name, e in self.entries.items() if isinstance(e, DictEntry)}

    def links(self, dumped: Mapping[str, Any]) -> Links:
        return find_links(parts(self._dicts_first(dumped)), self._weights(dumped))

    def models_with(self, saved: Mapping[str, Any]) -> list[tuple[nn.Module, Any]]:
        """Each model that `saved` holds, with its weights from there."""
        entries = ((self.entries[name], value) for name, value in saved.items())
        return [(e.model, value["model"]) for e, value in entries if isinstance(e, ModuleEntry)]

    def restore(self, saved: Mapping[str, Any], sharing: Mapping[str, Any] | None) -> None:
        """Put back some entries, or all. `sharing` is `Placer`'s record."""
        share_as_saved(self.models_with(saved))
        current, saved = self._dicts_first(self.dump()), self._dicts_first(saved)
        dicts = [name for name in self.dicts() if name in saved]
        placer = Placer(current, saved, dicts, self._weights(current), sharing)
        for name, value in saved.items():
            if name in dicts:
                placer.fill(name, current[name], value)
            else:
                self.entries[name].restore(placer.linked(name, value))

    def _dicts_first(self, dumped: Mapping[str, Any]) -> dict[str, Any]:
        """In an order that does not follow the script's. A dict owns what it shares."""
        names = sorted(dumped, key=lambda n: (not isinstance(self.entries[n], DictEntry), n))
        return {name: dumped[name] for name in names}

    def _weights(self, dumped: Mapping[str, Any]) -> set[str]:
        """The paths of the tensors that are loaded in place."""
        held = {
            name: {part: dumped[name].get(part) for part in ("model", "other_parameters")}
            for name, entry in self.entries.items()
            if isinstance(entry, ModuleEntry)
        }
        return {path for path, part in parts(held).items() if isinstance(part, Tensor)}

    def refuse_partial_metrics(self) -> None:
        """For several ranks: each feeds a metric its own samples, and only rank 0's is saved."""
        kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
        for metric in self.modules().of_type(kind):
            if metric.sync_on_compute and metric.metric_state.keys() & metric.state_dict().keys():
                raise InputError(
                    f"The {type(metric).__name__} in `state` is persistent, so a checkpoint would "
                    "hold rank 0's part of it and a resume would give that to every rank. Call "
                    "`persistent(False)` on it. If every rank feeds it the same values, make it "
                    "with `sync_on_compute=False` instead."
                )

    def versions(self) -> list[int]:
        """Numbers that change when a parameter does."""
        return [version_of(parameter) for parameter in self.parameters()]

    def digests(self) -> list[bytes]:
        """Of this rank's parameters. Unlike versions, they see a change through `.data`."""
        self.modules().reshard()
        return [of_tensor(local(parameter.detach())) for parameter in self.parameters()]

    def parameters(self) -> list[Tensor]:
        found: list[Tensor] = [*self.modules().parameters()]
        found += [parameter for each in self.learners.values() for parameter in each.parameters()]
        return distinct(found)

    def outline(self) -> dict[str, Any]:
        """What must be equal on all ranks before any tensor can be sent."""
        shapes = [(tuple(p.shape), p.dtype.itemsize, p.requires_grad) for p in self.parameters()]
        return {
            "the names in `state`": list(self.entries),
            "the models' parameters (a hash of their shapes)": hash(tuple(shapes)),
            "the number of buffers": len(Buffers(self.modules()).slots),
            "`clip_norm`": [learner.clip_norm for learner in self.learners.values()],
            "`precision`": [learner.precision for learner in self.learners.values()],
            "the optimizers' settings": [e.optimizer_settings for e in self.learners.values()],
            "the schedulers' settings": [e.scheduler_settings for e in self.learners.values()],
        }

    def copy_from_main(self, replicas: Communicator, *, resumed: bool) -> None:
        """Give every rank the weights of rank 0, and its other state, such as a hand-made EMA."""
        if (comm := replicas.job).size == 1:
            return
        buffers = Buffers(self.modules())
        buffers.share(
            comm, 0, same_shapes=len(set(comm.exchange("starting", buffers.shapes()))) == 1
        )
        copy_first_replica(replicas, self.parameters())
        if resumed or all(entry.kind != Entry.kind for entry in self.entries.values()):
            return
        dumped = self.dump()
        own = {
            name: dumped[name]
            for name, entry in self.entries.items()
            if entry.kind == Entry.kind and not _holds_shards(dumped[name])
        }
        main, links = comm.from_main(
            "sharing the state", lambda: (map_leaves(own, on_host), self.links(dumped))
        )
        if comm.rank:
            placed = {name: _placed_like(main[name], own[name]) for name in own if name in main}
            self.restore(placed, {"links": links, "borrowed": []})


def _holds_shards(state: Any) -> bool:
    return any(map(is_sharded, tensors_in(state)))


def _placed_like(state: Any, own: Any) -> Any:
    devices = (tensor.device for tensor in tensors_in(own))
    return map_leaves(state, lambda v: v.to(next(devices, "cpu")) if isinstance(v, Tensor) else v)
