"""Pins each private name of torch that checkpoints use."""

import torch
from torch import nn
from torch.optim import lr_scheduler

from samestep.checkpoint import compat


def test_a_version_rises_with_a_change_in_place():
    tensor = torch.zeros(1)
    assert compat.version_of(tensor) < compat.version_of(tensor.add_(1))


def test_a_schedulers_parts_and_its_rates_are_found():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.125)
    parts = [lr_scheduler.StepLR(optimizer, 3), lr_scheduler.ExponentialLR(optimizer, 0.5)]
    assert list(compat.inner_schedulers(lr_scheduler.ChainedScheduler(parts))) == parts
    assert list(compat.inner_schedulers(lr_scheduler.SequentialLR(optimizer, parts, [1]))) == parts
    assert len(compat.state_without_rates(parts[0])) == len(parts[0].state_dict()) - 1


def test_a_layer_is_told_its_version():
    class Versioned(nn.BatchNorm1d):
        def _load_from_state_dict(self, state, prefix, metadata, *_):
            self.told = metadata["version"]

    layer = Versioned(1)
    layer.load_state_dict(compat.with_layer_versions({}, layer.state_dict()))
    assert layer.told == 2


def test_a_shard_knows_where_it_begins(ranks):
    def offsets():
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        return compat.shard_offsets(distribute_tensor(torch.ones(5, 2), mesh, [Shard(0)]))

    assert ranks(2, offsets) == [[0, 0], [3, 0]]
