"""What every contender of a case is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


@dataclass(frozen=True)
class Workload:
    """Warm-up steps, and then `rounds` timed rounds of `round_steps` steps."""

    make_model: Callable[[], nn.Module]
    dataset: Any
    batch_size: int
    micro_batch: int
    warm_up_steps: int
    rounds: int
    round_steps: int = 1
    is_text: bool = True
    """Text is padded, clipped, and shuffled beforehand, so that all see the same steps."""
    lengths: list[int] | None = None
    heats: int = 1
    """How often all of it is run, in fresh processes. With several, the steps must be alike."""
    norm_group: int | None = None
    is_trl: bool = False
    """Then token 0 is padding, and only a pass that is followed by a backward pass counts."""

    @property
    def steps(self) -> int:
        return self.warm_up_steps + self.rounds * self.round_steps

    @property
    def timed_samples(self) -> int:
        return self.rounds * self.round_steps * self.batch_size

    @property
    def shuffle(self) -> bool:
        return not self.is_text

    @property
    def clip_norm(self) -> float | None:
        return 1.0 if self.is_text else None

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss: Tensor = (model(**batch) if self.is_text else model(*batch))["loss"]
        return loss


@dataclass(frozen=True)
class Entry:
    """One contender's start, in one of its processes."""

    work: Workload
    model: nn.Module
    optimizer: Optimizer
    device: torch.device
    rank: int
    processes: int

    @property
    def micro_batch(self) -> int:
        return min(self.work.micro_batch, self.work.batch_size // self.processes)

    @property
    def accumulation(self) -> int:
        return self.work.batch_size // (self.processes * self.micro_batch)


@dataclass(frozen=True)
class Contender:
    name: str
    train: Callable[[Entry], None]
    work: Workload
    has_own_steps: bool = False
    """Whether it chooses other samples, so that its rounds cannot be paired with the others'."""
