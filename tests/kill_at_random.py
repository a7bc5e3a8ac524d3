"""Sends kill -9 to a bitwise job at random moments, and checks what it leaves and ends on.

Run `python -m tests.kill_at_random DIRECTORY --kills 200`. Each attempt has 1 to 3 processes,
forked from this one so that they need not import torch again.
"""

import argparse
import multiprocessing
import os
import random
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint

import samestep as ss
from tests import noisy_job

STEPS = 30
FORK = multiprocessing.get_context("fork")


def job(directory, **options):
    return noisy_job.train("cnn", directory, steps=STEPS, save_every=1, keep=2, **options)


def fail_on_warnings():
    """Such as that of a damaged checkpoint. The job's BatchNorm has no groups on purpose."""
    warnings.simplefilter("error", ss.SamestepWarning)
    warnings.filterwarnings("ignore", ".*the BatchNorm layer")


def one_rank(directory, store, rank, processes, in_loop):
    fail_on_warnings()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=processes)
    try:
        digest = job(directory, each_step=lambda _: os.write(in_loop, b"."))
    except Exception as error:
        if isinstance(error, ss.SamestepWarning) or processes == 1:
            raise
        os._exit(3)  # A peer was killed.
    (directory / f"digest-{rank}").write_text(digest)
    os._exit(0)


def attempt(directory, store, chance, kills_it):
    """Returns whether the job was killed, and whether that was during a save."""
    processes, (heard, in_loop) = chance.randint(1, 3), os.pipe()
    ranks = [
        FORK.Process(target=one_rank, args=(directory, store, rank, processes, in_loop))
        for rank in range(processes)
    ]
    for process in ranks:
        process.start()
    os.close(in_loop)
    victim = chance.choice(ranks)
    if kills_it:
        if chance.random() < 0.9:  # The rest strike while the job starts and resumes.
            os.read(heard, 1)
        time.sleep(chance.uniform(0, 0.15))
        victim.kill()
    saving = any((directory / "checkpoints").glob(".*"))
    for process in ranks:
        # Like torchrun, end peers that still wait for the victim to join.
        process.join(0.5 if kills_it else None)
        process.kill()
        process.join()
    os.close(heard)
    codes = [process.exitcode for process in ranks]
    assert set(codes) <= ({0, 3, -9} if -9 in codes else {0}), codes
    return victim.exitcode == -9, saving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--kills", type=int, default=200)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    fail_on_warnings()
    expected = job(arguments.directory / "unbroken")
    rows, chance = noisy_job.logged(arguments.directory / "unbroken"), random.Random(0)
    kills = during_saves = finished = attempts = 0
    while True:
        directory, attempts = arguments.directory / f"job-{finished}", attempts + 1
        store = arguments.directory / f"store-{attempts}"
        killed, saving = attempt(directory, store, chance, kills < arguments.kills)
        kills, during_saves = kills + killed, during_saves + (killed and saving)
        for checkpoint in (directory / "checkpoints").glob("[!.]*"):
            ss.load_weights(noisy_job.cnn(), checkpoint)
        if not killed:
            assert (directory / "digest-0").read_text() == expected
            assert noisy_job.logged(directory) == rows
            finished += 1
            if kills == arguments.kills:
                break
    print(f"{kills} kills, {during_saves} during a save; {finished} jobs ended on the right bits")


if __name__ == "__main__":
    main()
