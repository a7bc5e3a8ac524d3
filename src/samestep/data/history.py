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

    @property
    def noise(self) -> str:
        return "micro_batch" if self.keeps_noise else self.asked_noise

    def dump(self) -> dict[str, Any]:
        """JSON-ready."""
        return {"noise": self.noise, "keeps_noise": self.keeps_noise}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.keeps_noise = saved.get("keeps_noise", True)
