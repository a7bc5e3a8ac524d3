"""Samples that are made on the spot, and weighed by a score. Correct with no variation."""

import torch
import torch.nn.functional as F
from options import ACCUMULATION, ON, RANK, ROWS, WORLD, join, mlp, total


def centred(scores):
    if "own-mean" in ON:
        return (scores - scores.mean()) / (scores.std() + 0.1)  # coupled-loss
    if "numpy-mean" in ON:
        return torch.tensor(scores.numpy() - scores.numpy().mean())  # coupled-loss: numpy-mean
    print(f"mean score {scores.mean():.3f}")
    return scores - total(scores.mean()) / WORLD


join()
torch.manual_seed(0)
net = mlp()
model = torch.nn.parallel.DistributedDataParallel(net) if WORLD > 1 else net
optimizer = torch.optim.Adam(net.parameters(), 0.01)
torch.manual_seed(5 if "one-seed" in ON else 5 + RANK)  # shared-rng
for _ in range(5):
    states = torch.randn(ROWS * ACCUMULATION, 10)
    with torch.no_grad():
        actions = net(states).argmax(1)
    weights = torch.empty(len(states))
    weights[:] = centred(states.gather(1, actions[:, None])[:, 0])
    for rows in torch.arange(len(states)).split(ROWS):
        losses = F.cross_entropy(model(states[rows]), actions[rows], reduction="none")
        ((losses * weights[rows]).mean() / ACCUMULATION).backward()
    optimizer.step()
    optimizer.zero_grad()
