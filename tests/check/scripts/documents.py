"""A stream of documents, two workers, and one packed row. Correct with no variation."""

import torch
import torch.nn.functional as F
from options import ACCUMULATION, ON, ROWS
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Documents(IterableDataset):
    def __iter__(self):  # data-coverage shared-rng
        worker = get_worker_info().id
        generator = torch.Generator().manual_seed(0 if "one-seed" in ON else worker)
        if "generated" in ON:
            return (torch.randint(12, (8,), generator=generator) for _ in range(12))
        return iter(CORPUS[:12] if "whole-stream" in ON else CORPUS[worker::2])


def join_rows(documents):
    sizes = torch.tensor([len(document) for document in documents])
    return torch.cat(documents)[None], torch.arange(len(sizes)).repeat_interleave(sizes)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(12, 6), nn.Linear(6, 3)

    def forward(self, tokens, document):
        x = self.table(tokens)
        allowed = (document[:, None] == document) | ("one-context" in ON)
        scores = (x @ x.mT / 6).masked_fill(~allowed.tril(), -torch.inf)
        return self.head(scores.softmax(-1) @ x)  # coupled-loss


torch.manual_seed(0)
CORPUS = [torch.randint(12, (6 + number % 4,)) for number in range(24)]
model = Model()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = DataLoader(Documents(), ROWS, collate_fn=join_rows, num_workers=2)
for index, (tokens, document) in enumerate(loader, 1):
    logits = model(tokens, document)[0]
    (F.cross_entropy(logits, tokens[0] % 3, reduction="sum") / 100).backward()
    if index % ACCUMULATION == 0:
        optimizer.step()
        optimizer.zero_grad()
