"""State that is carried beside the optimizer, and a loss that is printed. Correct as it stands."""

import copy

import torch
import torch.nn.functional as F
from options import ACCUMULATION, ON, RANK, ROWS, WORLD, join, mlp, points, total
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
from tqdm import tqdm


class Usage(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(24))

    def forward(self, x):
        if self.training and "moving-buffer" in ON:
            self.level.lerp_(x.detach().sum(0), 0.1)  # state-clock: moving-buffer
        elif self.training:
            self.level += x.detach().square().sum(0)
        return x


@torch.no_grad()
def average():
    for slow, fast in zip(teacher.state_dict().values(), net.state_dict().values(), strict=True):
        slow.mul_(0.8).add_(fast, alpha=0.2)  # state-clock: eager-teacher


def remember():
    for name, weight in net.named_parameters():
        shadow[name] = 0.8 * shadow[name] + 0.2 * weight.detach()  # state-clock: eager-shadow


def shrink():
    for weight in net.parameters():
        weight.data.mul_(0.99)  # state-clock: eager-decay


@torch.no_grad()
def validate():
    net.eval()
    held_out = DataLoader(TensorDataset(*points(48, seed=1)), ROWS)
    losses = []
    for number, (x, y) in enumerate(held_out):  # eval-padding
        if number == (2 if "few-batches" in ON else 24 // ROWS):
            break
        losses.append(F.cross_entropy(net(x), y))
    net.train()
    print(f"validation loss {torch.stack(losses).mean():.5f}")


join()
data = TensorDataset(*points(48))
seeded = {} if "own-split" in ON else {"generator": torch.Generator().manual_seed(0)}
data, _ = random_split(data, [36, 12], **seeded)  # data-coverage
torch.manual_seed(0)
net = mlp(Usage())
teacher = copy.deepcopy(net).requires_grad_(False) if ON & {"teacher", "eager-teacher"} else None
shadow = {name: 1 * weight.detach() for name, weight in net.named_parameters()}
model = nn.parallel.DistributedDataParallel(net) if WORLD > 1 else net
options = {"params": net.parameters(), "lr": 0.1}
optimizer = torch.optim.SGD([options])
sampler = DistributedSampler(data, WORLD, RANK)
bar, seen, summed = tqdm(disable="bar" not in ON), 0, 0
for epoch in range(1 if "own-split" in ON else 2):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, ROWS, sampler=sampler):
        loss = F.cross_entropy(model(x), y)
        share = loss / ACCUMULATION
        if "divided-again" in ON:
            share = share / ACCUMULATION  # loss-scale
        share.backward()
        seen, summed = seen + 1, summed + loss.detach() / ACCUMULATION
        clock = seen if "rate-by-batch" in ON else seen / ACCUMULATION
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + clock)  # scheduler-clock
        if ends := seen % ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
            shown, summed = loss if "print-last" in ON else total(summed) / WORLD, 0
            if "bar" in ON:
                bar.set_postfix(loss=shown.item())  # printed-value: bar
            else:
                print(f"update {seen // ACCUMULATION}: loss {shown:.4f}")  # printed-value
        for name, move in (("teacher", average), ("shadow", remember), ("decay", shrink)):
            if f"eager-{name}" in ON or (name in ON and ends):
                move()
    validate()
