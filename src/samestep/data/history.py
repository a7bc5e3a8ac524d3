"""What a run's earlier steps have settled, which its checkpoints hand on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samestep import arguments


def checked_noise(noise: Any) -> str:
    arguments.one_of("noise", noise, ("sample", "micro_batch"))
    return str(noise)


@dataclass
class History:
    asked_noise: str
    """The script's."""
    keeps_noise: bool = False
    """Whether the run began before noise could be keyed by sample, and so goes on without."""
    has_normalised: bool = False
    """Whether BatchNorm has trained with no groups."""
    limit: dict[str, Any] | None = None
    """What "auto" came to, and on which machine."""

    @property
    def noise(self) -> str:
        return "micro_batch" if self.keeps_noise else self.asked_noise

    def dump(self, plan: Mapping[str, Any]) -> dict[str, Any]:
        """With the plan's `membership`. Until BatchNorm has trained, a run may yet take groups."""
        is_open = plan["norm_group"] is None and not self.has_normalised
        plan = {name: value for name, value in plan.items() if name != "norm_group" or not is_open}
        facts = {"plan": plan, "noise": self.noise, "keeps_noise": self.keeps_noise}
        return facts | {"auto_limit": self.limit} if self.limit else facts

    def load(self, saved: Mapping[str, Any]) -> None:
        self.keeps_noise = saved.get("keeps_noise", True)
        self.has_normalised = "norm_group" in saved["plan"]
        self.limit = saved.get("auto_limit")
