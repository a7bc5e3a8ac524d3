"""Stops a step in which a parameter that has begun to require a gradient is in no optimizer.

One that has required a gradient all along is left out on purpose, as under a linear probe.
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

    def note_frozen(self) -> None:
        self._always = {key: each for key, each in self._always.items() if each.requires_grad}

    def begin(self, parameters: Sequence[Tensor], held: Iterable[Tensor]) -> None:
        """Before a step, with the modules' parameters and those that any optimizer holds."""
        known, self._suspects = {*map(id, held), *map(id, self._exempt)}, []
        if known.issuperset(map(id, parameters)):
            return
        for parameter in parameters:
            if id(parameter) not in known:
                if not parameter.requires_grad:
                    self._always.pop(id(parameter), None)
                if id(parameter) not in self._always:
                    self._suspects.append(parameter)

    def reached(self, gradients: Gradients) -> list[int]:
        """After a pass. A copy that the loss runs under `no_grad` is never among them."""
        return [n for n, p in enumerate(self._suspects) if p.requires_grad and gradients.has(p)]

    def refuse(
        self, title: str, modules: Modules, gradients: Gradients, reports: Iterable[list[int]]
    ) -> None:
        """Every rank must call, with all ranks' `reached`, once the gradients are added up."""
        if not (places := set(self.reached(gradients)).union(*reports)):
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
                "was unfrozen or added during the run, but no optimizer holds it, so it would not "
                "learn. Make the optimizer from all of `model.parameters()`, frozen or not, or "
                f"call its `add_param_group` when you unfreeze. {how_to_accept(NO_OPTIMIZER)} "
                "No weight was changed."
            )
        )
