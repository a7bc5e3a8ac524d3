"""What the scripts here share: a layout, and a list of variations to switch on."""

import argparse
import multiprocessing
import os

import torch

parser = argparse.ArgumentParser()
parser.add_argument("rows", type=int)
parser.add_argument("accumulation", type=int)
parser.add_argument("variations", nargs="*")
args = parser.parse_args()
ROWS, ACCUMULATION, ON = args.rows, args.accumulation, set(args.variations)
RANK, WORLD = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


def join():
    if WORLD > 1:
        torch.distributed.init_process_group("gloo")


def total(value):
    value = torch.as_tensor(value).detach().clone()
    if WORLD > 1:
        torch.distributed.all_reduce(value)
    return value


def points(count, seed=0, width=10, classes=4):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, width, generator=generator)
    return inputs, (inputs[:, :classes] + torch.randn(count, classes, generator=generator)).argmax(
        1
    )


def mlp(*middle, width=10, classes=4):
    nn = torch.nn
    return nn.Sequential(nn.Linear(width, 24), *middle, nn.Tanh(), nn.Linear(24, classes))


# The scripts have no `__main__` guard, which the default method of Python 3.14 would need.
multiprocessing.set_start_method("fork", force=True)
