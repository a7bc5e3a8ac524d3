"""Stops a step in which a parameter that has begun to require a gradient is in no optimizer.

One that has required a gradient all along is left out on purpose, as under a linear probe,
unless the optimizer holds an unused layer that the model lacks: then it has replaced that layer.
"""

from collections.abc import Iterable, Sequence

from torch import Tensor

from samestep.engine.findings import NO_OPTIMIZER, how_to_accept
from samestep.engine.gradients import Gradients
from samestep.errors import InputError, raised_on_all_ranks
from samestep.modules.wrappers import Modules, plain_name


class Unfrozen:
    """For one loss's updates: another may freeze these parameters for its own, as in a GAN."""

    def __init__(self, parameters: Iterable[Tensor], exempt: Iterable[Tensor] = ()) -> None:
        """Make it before a resume, which would unfreeze what the loop had."""
        self._exempt = list(exempt)
        self._always = {id(each): each for each in parameters if each.requires_grad}
        self._suspects: list[Tensor] = []
        self._orphans: list[Tensor] = []
        """Matrices that the optimizer holds, the model lacks, and the loss has never reached."""
        self._used: set[Tensor] = set()

    def note_frozen(self) -> None:
        self._always = {key: each for key, each in self._always.items() if each.requires_grad}

    def begin(
        self, parameters: Sequence[Tensor], held: Iterable[Tensor], trained: Sequence[Tensor] = ()
    ) -> None:
        """Before a step: the modules' parameters, those of any optimizer, and those of its own."""
        known, self._suspects, self._orphans = {*map(id, held), *map(id, self._exempt)}, [], []
        if known.issuperset(map(id, parameters)):
            return
        left_out: list[Tensor] = []
        for parameter in parameters:
            if id(parameter) not in known:
                if not parameter.requires_grad:
                    self._always.pop(id(parameter), None)
                (left_out if id(parameter) in self._always else self._suspects).append(parameter)
        # A probe is the smaller part, and may have a temperature or a head that waits for its turn.
        if 0 < len(left_out) <= len(trained):
            live = {*map(id, parameters), *map(id, self._used)}
            self._orphans = [p for p in trained if id(p) not in live and p.ndim > 1]
            self._suspects += left_out if self._orphans else []

    def reached(self, gradients: Gradients) -> list[int]:
        """After a pass. A copy that the loss runs under `no_grad` is never among them."""
        return [n for n, p in enumerate(self._suspects) if p.requires_grad and gradients.has(p)]

    def refuse(
        self, title: str, modules: Modules, gradients: Gradients, reports: Iterable[list[int]]
    ) -> None:
        """Every rank must call, with all ranks' `reached`, once the gradients are added up."""
        self._used.update(filter(gradients.has, self._orphans))
        orphans = [each for each in self._orphans if each not in self._used]
        places = set(self.reached(gradients)).union(*reports)
        late = {place for place in places if id(self._suspects[place]) not in self._always}
        if late:
            places = late
            problem = (
                "was unfrozen or added during the run, but no optimizer holds it, so it would not "
                "learn. Make the optimizer from all of `model.parameters()`, frozen or not, or "
                "call its `add_param_group` when you unfreeze."
            )
        elif places and orphans:
            problem = (
                "is in no optimizer, so it would not learn, while the optimizer holds a parameter "
                f"of shape {tuple(orphans[0].shape)} that neither the model nor the loss has. If a "
                "layer was replaced, make the optimizer after that. If this one is not to learn, "
                "set its `requires_grad` to False."
            )
        else:
            return
        first = self._suspects[min(places)]
        names = (
            plain_name(root, name)
            for root in modules.roots
            for name, parameter in root.named_parameters()
            if parameter is first
        )
        raise raised_on_all_ranks(
            InputError(
                f"{title}: `{next(names, tuple(first.shape))}` ({len(places)} parameter(s) in all) "
                f"{problem} {how_to_accept(NO_OPTIMIZER)} No weight was changed."
            )
        )
