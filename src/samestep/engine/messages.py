"""What the ranks tell each other at the end of a pass."""

from typing import Any, NamedTuple, Self

from samestep.distributed.communicator import Communicator
from samestep.engine.job import Job
from samestep.engine.passes import Pass
from samestep.engine.tensor_parallel import require_equal_copies, require_equal_losses
from samestep.losses.totals import RankTotals


class Report(NamedTuple):
    """One rank's; or of all ranks, each field by rank."""

    out_of_memory: Any
    work: Any
    usage: Any
    side_effects: Any
    parameters: Any
    unfrozen: Any
    without_optimizer: Any
    noise: Any
    batch_norm: Any
    readings: Any


class Readings(NamedTuple):
    """What a rank has to read from its device after a training pass."""

    terms: RankTotals
    side_effects: Any
    statistics: Any
    rider: Any = None

    def whole(self, job: Job, work: Pass) -> Self:
        """It waits for the device."""
        work.recorder.reader.read()
        return self if job.rider is None else self._replace(rider=job.rider())


def share_numbers(
    comm: Communicator, job: Job, readings: Readings, norms: list[float]
) -> tuple[list[Readings], list[float]]:
    """A device's second message: each replica's readings, and each rank's part of the norm."""
    own = readings, job.gradients.share_of_norm(norms)
    both = comm.job.exchange(f"{job.step.label} (its numbers)", own)
    if comm.job is not comm:
        require_equal_losses(comm, job.title, [each.terms for each, _ in both])
        require_equal_copies(comm, job, job.gradients.by_parameter(norms))
    return [each for each, _ in comm.of_replicas(both)], [share for _, share in both]
