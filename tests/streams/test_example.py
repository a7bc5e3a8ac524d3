"""examples/pretrain.py on made-up corpora, with kill -9 at random."""

import json
import multiprocessing
import random
import time

import pytest
import torch
import torch.distributed as dist

pretrain = pytest.importorskip("examples.pretrain")

STEPS = 40


def write_corpora(folder):
    rng = random.Random(0)
    for column, size in {"answer": 50, "words": 23}.items():
        (folder / column).mkdir()
        for name in ("train-0", "train-1", "train-2", "test"):
            rows = [
                rng.choices(["a", "cat", "sat", "down"], k=rng.randint(1, 50)) for _ in range(size)
            ]
            rows = [{column: " ".join(row) if column == "answer" else row} for row in rows]
            (folder / column / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def one_rank(arguments, store, rank, processes):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=processes)
    pretrain.main(arguments)


def kill_after(step, processes, arguments, folder):
    context, log = multiprocessing.get_context("forkserver"), folder / "killed" / "metrics.jsonl"
    context.set_forkserver_preload([__name__])
    parts = [(arguments, folder / f"store-{step}", rank, processes) for rank in range(processes)]
    job = [context.Process(target=one_rank, args=each) for each in parts]
    try:
        for process in job:
            process.start()
        while not (log.exists() and log.read_text().count("\n") >= step):
            assert all(process.is_alive() for process in job)
            time.sleep(0.002)
    finally:
        for process in job:
            process.kill()
            process.join()


def weights(arguments):
    return dict(pretrain.main(arguments).state_dict())


@pytest.mark.parametrize("mode", ["--bitwise", "--no-bitwise"])
def test_killed_and_resumed_it_ends_on_the_weights_of_an_unbroken_run(mode, ranks, tmp_path):
    write_corpora(tmp_path)
    common = [str(tmp_path / "answer"), str(tmp_path / "words"), mode, "--steps", str(STEPS)]
    common += ["--width", "8", "--batch-tokens", "2048", "--save-every", "3", "--out"]
    [expected] = ranks(1, weights, [*common, str(tmp_path / "whole")])
    arguments = [*common, str(tmp_path / "killed")]
    kill_after(random.randrange(5, 12), 1, arguments, tmp_path)
    kill_after(random.randrange(20, 28), 3, arguments, tmp_path)
    assert (tmp_path / "killed" / "metrics.jsonl").read_text().count("\n") < STEPS
    tolerance = 0 if mode == "--bitwise" else 1e-4
    for found in ranks(2, weights, arguments):
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
