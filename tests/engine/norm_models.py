"""Models with BatchNorm, and a plain loop over its groups that imports nothing of samestep.

Each is called with rows of 25 numbers, and returns its mean loss over them.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SIZE, BATCH_SIZE, GROUP = 31, 12, 3
"""The last step has seven samples, so its seventh joins the second group."""


def data(size=SIZE):
    rows = torch.randn(size, 25, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    rows[:, 0] = rows[:, 0].abs()
    return rows


class Net(nn.Module):
    """`use(norm, hidden)` applies the layer to rows of 24 numbers. The layer has 4 channels."""

    def __init__(self, norm, use):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(24, 24), norm, nn.Linear(24, 1)
        self.use = use
        self.double()

    def encode(self, rows):
        return self.last(self.use(self.norm, self.first(rows[:, 1:])).reshape(-1, 24).tanh())

    def forward(self, rows):
        self.on_call(len(rows))
        return (self.encode(rows)[:, 0] - rows[:, 0]).square().mean()

    def on_call(self, rows):
        pass

    @staticmethod
    def make_optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.5)


def shaped(*shape):
    return lambda norm, hidden: norm(hidden.view(-1, 4, *shape))


def flat(norm, hidden):
    return hidden * norm(hidden[:, :4]).repeat(1, 6)


def twice(norm, hidden):
    return norm(norm(hidden.view(-1, 4, 6)).exp())


def checkpointed(reentrant):
    return lambda norm, hidden: checkpoint(twice, norm, hidden, use_reentrant=reentrant)


def folded(norm, hidden):
    return norm(hidden.view(-1, 4))


def two_views(norm, hidden):
    first, second = norm(torch.cat([hidden, hidden.exp()]).view(-1, 4, 6)).chunk(2)
    return first * second


def sequence_first(norm, hidden):
    """It has six positions, as many as a micro-batch of two groups has rows."""
    return norm(hidden.view(-1, 4, 6).transpose(0, 2)).transpose(0, 2)


def flipped(norm, hidden):
    return norm(hidden.view(-1, 4, 6).roll(1, 0)).roll(-1, 0)


def direct(_, hidden):
    return F.batch_norm(hidden.view(-1, 4, 6), None, None, training=True)


class WithActivation(nn.BatchNorm2d):
    """In the style of timm's BatchNormAct2d."""

    def forward(self, x):
        if self.training:
            self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        x = F.batch_norm(x, *statistics, self.weight, self.bias, self.training, self.momentum)
        return x.relu_()


def lazy():
    layer = nn.LazyBatchNorm1d()
    layer(torch.arange(8.0).view(2, 4))
    return layer


SHARING = {
    "1d": lambda: Net(nn.BatchNorm1d(4), flat),
    "2d": lambda: Net(nn.BatchNorm2d(4, momentum=0.3), shaped(2, 3)),
    "3d": lambda: Net(nn.BatchNorm3d(4, affine=False), shaped(1, 2, 3)),
    "subclass": lambda: Net(WithActivation(4), shaped(2, 3)),
    "lazy": lambda: Net(lazy(), flat),
    "sync": lambda: Net(nn.SyncBatchNorm(4), shaped(6)),
    "average": lambda: Net(nn.BatchNorm1d(4, momentum=None), twice),
    "untracked": lambda: Net(nn.BatchNorm1d(4, track_running_stats=False), shaped(6)),
    "twice": lambda: Net(nn.BatchNorm1d(4), twice),
    "checkpointed": lambda: Net(nn.BatchNorm1d(4), checkpointed(False)),
    "reentrant": lambda: Net(nn.BatchNorm1d(4), checkpointed(True)),
    "direct": lambda: Net(nn.Identity(), direct),
}
"""A micro-batch holds several groups."""
APART = {
    use.__name__: lambda use=use: Net(nn.BatchNorm1d(4), use)
    for use in (folded, two_views, sequence_first, flipped)
}
"""The layer's rows are not the samples."""
MODELS = SHARING | APART


def groups_of(samples, size=GROUP):
    groups = [samples[start : start + size] for start in range(0, len(samples), size)]
    if len(groups) > 1 and len(groups[-1]) == 1 < size:
        groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def plain_loop(model, rows, steps=None, size=GROUP, collate=torch.stack, before=lambda number: 0):
    """`steps` holds each step's indices; by default they are in order."""
    optimizer = model.make_optimizer(model)
    steps = steps or [each.tolist() for each in torch.arange(len(rows)).split(BATCH_SIZE)]
    for number, samples in enumerate(steps, 1):
        before(number)
        optimizer.zero_grad()
        for group in groups_of(samples, size):
            (model(collate([rows[n] for n in group])) * len(group) / len(samples)).backward()
        optimizer.step()
    return model.state_dict()
