"""The ranks as data parallelism sees them, when several hold the parts of one replica."""

from typing import TypeVar

import torch.distributed as dist

from samestep.distributed.communicator import Communicator

T = TypeVar("T")


class Replicas(Communicator):
    """`rank` numbers the replicas, and each one's first part answers for it.

    So all parts take the same decisions. Tensors move between the ranks that hold the same part.
    """

    def __init__(self, job: Communicator, replicas: tuple[tuple[int, ...], ...]) -> None:
        super().__init__(None, job.timeout)
        self._job, self.size = job, len(replicas)
        self.rank = next(n for n, ranks in enumerate(replicas) if job.rank in ranks)
        self.parts = replicas
        """The job's ranks that hold each replica."""
        peers = [list(ranks) for ranks in zip(*replicas, strict=True)]
        self.peers = next(frozenset(ranks) for ranks in peers if job.rank in ranks)
        self.within = dist.new_subgroups_by_enumeration(list(map(list, replicas)), job.timeout)[0]
        """The parts of this replica."""
        self.control, self.on_device = (
            dist.new_subgroups_by_enumeration(peers, job.timeout, backend)[0]
            for backend in ("gloo", None)
        )

    @property
    def job(self) -> Communicator:
        return self._job

    def exchange(self, tag: str, payload: T) -> list[T]:
        return self.of_replicas(self.job.exchange(tag, payload))

    def of_replicas(self, answers: list[T]) -> list[T]:
        return [answers[ranks[0]] for ranks in self.parts]

    def announce(self, error: BaseException) -> None:
        self.job.announce(error)


def replicas_of(job: Communicator, replicas: tuple[tuple[int, ...], ...]) -> Communicator:
    """Every rank must call, with the ranks of each replica."""
    if len(replicas) < job.size and replicas not in job.views:
        job.views[replicas] = Replicas(job, replicas)
    return job.views.get(replicas, job)
