"""Bitwise runs with every kind of noise. As a script: `noisy_job.py MODEL DIRECTORY [options]`."""

import argparse
import hashlib
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import samestep as ss

SIZE = 45
LENGTHS = [2 + (index * 7) % 19 for index in range(SIZE)]


class Sentences:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        words = 1 + (torch.arange(LENGTHS[index]) * (index + 3)) % 29
        noisy = words.masked_fill(torch.rand(len(words)) < 0.1, random.randrange(1, 30))
        return noisy.roll(np.random.randint(2)), words % 5


def pad(samples):
    words, tags = zip(*samples, strict=True)
    return pad_sequence(words, True), pad_sequence(tags, True, -100)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 1024, dropout=0.1, batch_first=True)
        self.out = nn.Linear(32, 5)

    def forward(self, words):
        hidden = self.layer(self.embedding(words), src_key_padding_mask=words == 0)
        return self.out(hidden).transpose(1, 2)


class Pictures:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        picture = (torch.arange(64.0) * (1 + index % 5)).sin().reshape(1, 8, 8)
        return picture + 0.3 * torch.randn(1, 8, 8), index % 5


def dimmed(samples):
    pictures, labels = torch.utils.data.default_collate(samples)
    return pictures * (1 - 0.2 * torch.rand(len(pictures), 1, 1, 1)), labels


def cnn():
    first = [nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout2d(0.1), nn.Flatten()]
    model = nn.Sequential(
        *first, nn.Linear(216, 16), nn.BatchNorm1d(16, momentum=None), nn.Linear(16, 5)
    )
    return model.to(memory_format=torch.channels_last)


def train(kind, directory, *, steps=12, workers=0, save_every=4, each_step=None, **options):
    """Returns the SHA-256 of the weights and buffers."""
    torch.manual_seed(0)
    is_text = kind == "transformer"
    model, data = (Transformer(), Sentences()) if is_text else (cnn(), Pictures())
    model.to(ss.device())
    plan = ss.Plan(SIZE, batch_size=19, steps=steps, lengths=LENGTHS if is_text else None)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=plan.steps)
    learner = ss.Learner(model, optimizer, scheduler=scheduler, clip_norm=0.5)

    def loss(batch):
        return ss.Mean(
            F.cross_entropy(model(batch[0]), batch[1], reduction="none"), where=batch[1] >= 0
        )

    options = {"micro_batch": 3, "bitwise": True, "audit": False, "progress": False} | options
    options |= {"collate": pad if is_text else dimmed, "workers": workers, "directory": directory}
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        for step in run:
            step.log(train=step.update(learner, loss))
            if step.every(6):
                step.log(val=run.evaluate(data, loss))
                step.save("sixth")
            if step.every(save_every):
                step.save()
            if each_step:
                each_step(step)
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


def logged(directory):
    return [json.loads(line) for line in Path(directory, "metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind")
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--kill", default="", help="STEP:RANK,...; each happens once")
    parser.add_argument(
        "--pause", type=float, default=0, help="a step's length until `hurry` exists"
    )
    arguments = parser.parse_args()
    ss.device()
    rank, processes = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "1")

    def each_step(step):
        if rank == "0":
            with open(arguments.directory / "trace", "a") as trace:
                trace.write(f"{step.number} {processes}\n")
        mark = arguments.directory / f"killed-{step.number}"
        if f"{step.number}:{rank}" in arguments.kill.split(",") and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        if not (arguments.directory / "hurry").exists():
            time.sleep(arguments.pause)

    options = {"steps": arguments.steps, "workers": arguments.workers, "each_step": each_step}
    digest = train(arguments.kind, arguments.directory, **options)
    (arguments.directory / f"digest-{rank}").write_text(digest)


if __name__ == "__main__":
    main()
