"""Untidy streams, and a run that reports which records each step trained on."""

import json

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

import samestep as ss

MOST = 1500


def record(number):
    return {"id": number, "tokens": [1 + (number + n) % 11 for n in range(2 + number * 7 % 9)]}


def length(record):
    return len(record["tokens"])


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Records(IterableDataset):
    reads = 0

    def __init__(self, size, first=0):
        self.numbers = range(first, first + size)

    def __iter__(self):
        for number in self.numbers:
            Records.reads += 1
            yield record(number)


class Seekable(Records):
    """As torchdata has it. With `lags`, its state is one record behind."""

    def __init__(self, size, lags=False):
        super().__init__(size)
        self.place, self.lags = 0, lags

    def __iter__(self):
        while self.place < len(self.numbers):
            Records.reads += 1
            self.place += 1
            yield record(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": (torch.tensor(max(self.place - self.lags, 0)),)}

    def load_state_dict(self, state):
        self.place = int(state["place"][0])


EDGES = [0, 31, 31, 70, 75, 140, 141, 190, 230, 260, 299, 331]
SHARDS = list(map(range, EDGES, EDGES[1:]))


def read_shard(numbers):
    return Records(len(numbers), numbers.start)


def sharded():
    return ss.Stream(read_shard, shards=SHARDS)


def write_shards(folder):
    for nth, numbers in enumerate(filter(None, SHARDS)):
        rows = (json.dumps(record(number)) + "\n" for number in numbers)
        (folder / f"{nth:02}.jsonl").write_text("".join(rows))


def from_hub_library(folder):
    import datasets

    files = sorted(map(str, folder.glob("*.jsonl")))
    return datasets.load_dataset("json", data_files=files, split="train", streaming=True)


def collate(samples):
    values = [sample.get("value", 1.0) for sample in samples]
    return torch.tensor([sample["id"] for sample in samples]), torch.tensor(values)


def steps_of(make, size=None, *, stop=None, run=None, each=None, **plan):
    """Each step's ids, sorted. They are read from its gradient, so all ranks' count."""
    table = torch.nn.Embedding(MOST, 1)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.0)
    learner, found, plan = ss.Learner(table, optimizer), {}, ss.Plan(size, **plan)
    gradients = []
    optimizer.register_step_pre_hook(lambda *_: gradients.append(table.weight.grad[:, 0].clone()))
    options = {"state": {"net": learner}, "collate": collate, "progress": False} | (run or {})
    with ss.Run(plan, make(), **options) as steps:
        for step in steps:
            step.update(learner, lambda batch: ss.Sum(table(batch[0])[:, 0] * batch[1]))
            counts = gradients.pop()
            found[step.number] = (
                torch.arange(MOST).repeat_interleave(counts.round().long()).tolist()
            )
            if each:
                found[step.number] = each(step, plan, counts)
            if step.number == stop:
                step.save()
                break
    return found
