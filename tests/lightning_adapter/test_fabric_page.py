"""The script of docs/fabric.md, against a whole-batch loop."""

import csv
import os
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.reference import assert_close
from tests.test_docs import ROOT, blocks


def run_page(folder, processes):
    """Its data and plan, and the weights after each of its two loops."""
    rank, before = str(dist.get_rank()), os.getcwd()
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(processes))
    names, weights = {"__name__": "page"}, []
    os.chdir(folder)
    torch.set_default_dtype(torch.float64)
    try:
        for block in blocks(ROOT / "docs" / "fabric.md"):
            exec(block.replace("devices=2", f"devices={processes}"), names)
            weights += [names["model"].state_dict()] if "model" in names else []
    finally:
        os.chdir(before)
        torch.set_default_dtype(torch.float32)
    assert names["fabric"].world_size == processes
    steps = [names["plan"].samples(number) for number in range(1, names["plan"].steps + 1)]
    return weights, (names["train"], names["held_out"], steps)


def whole_batch(train, held_out, steps):
    torch.manual_seed(1)
    model = torch.nn.Linear(8, 3, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
    losses, accuracies, (x, y) = {}, {}, held_out.tensors
    for number, indices in enumerate(steps, 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(train[indices][0]), train[indices][1])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses[number] = loss.item()
        accuracies[number] = (model(x).argmax(1) == y)[y != -100].double().mean().item()
    return model.state_dict(), losses, accuracies


def logged(folder, version):
    curves = defaultdict(dict)
    with (folder / f"logs/lightning_logs/version_{version}/metrics.csv").open() as file:
        for row in csv.DictReader(file):
            for name in (name for name, value in row.items() if value and name != "step"):
                curves[name][int(row["step"])] = float(row[name])
    return dict(curves)


def test_both_loops_equal_the_whole_batch_and_resume_on_another_layout(ranks, tmp_path):
    results = ranks(2, run_page, tmp_path, 2)
    weights, losses, accuracies = whole_batch(*results[0][1])
    last = {"own_accuracy": {10: accuracies[10]}}
    expected = {"loss": losses, "own_loss": losses, "accuracy": {n: accuracies[n] for n in (5, 10)}}
    assert_close(logged(tmp_path, 0), expected | last)

    results += ranks(3, run_page, tmp_path, 3)
    assert_close(logged(tmp_path, 1), {"own_loss": {n: losses[n] for n in (9, 10)}} | last)
    assert_close([found for found, _ in results], [[weights] * 2] * 5)
