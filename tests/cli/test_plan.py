import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

import samestep
from samestep import Plan
from samestep.cli import main

LENGTHS = [1 + index * index % 23 for index in range(103)]


def invoke(arguments):
    lengths = "".join(f"{length}\n" for length in LENGTHS)
    return CliRunner().invoke(main, ["plan", *shlex.split(arguments)], input=lengths)


def ask(arguments):
    result = invoke(f"{arguments} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def read(arguments, exit_code=0):
    result = invoke(arguments)
    assert result.exit_code == exit_code, result.output
    return " ".join(result.output.split())


def test_it_runs_without_torch():
    command = "-X importtime -m samestep plan --samples 5e4 --batch-size 256 --epochs 3"
    result = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert "total_steps 588" in " ".join(result.stdout.split())
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "lightning", "transformers", "accelerate"}


def test_q4_two_processes_halve_the_steps_at_the_same_per_process_batch():
    one, two = (ask(f"--samples 8192 --micro-batch 32 --epochs 3 --processes {n}") for n in (1, 2))
    assert (one["batch_size"], one["steps_per_epoch"], one["total_steps"]) == (32, 256, 768)
    assert (two["batch_size"], two["steps_per_epoch"], two["total_steps"]) == (64, 128, 384)


@pytest.mark.parametrize(
    ("tail", "per_epoch", "total", "words"),
    [
        ("flush", 9, 27, "7 samples in the last step of each epoch"),
        ("carry", None, 26, "7 samples of epoch 1, carried"),
        ("drop", 8, 24, "7 samples of each epoch, dropped"),
    ],
)
def test_each_tail(tail, per_epoch, total, words):
    arguments = f"--samples 103 --batch-size 12 --epochs 3 --tail {tail}"
    answer = ask(arguments)
    assert (answer["steps_per_epoch"], answer["total_steps"]) == (per_epoch, total)
    assert answer["tail"] == {"policy": tail, "samples": 7, "tokens": None}
    assert f"total_steps {total} Tail {words}" in read(arguments)


def test_an_unshuffled_token_budget_matches_a_greedy_packing():
    steps = [[]]
    for length in LENGTHS:
        if sum(steps[-1]) + length > 70:
            steps.append([])
        steps[-1].append(length)
    answer = ask("--lengths - --batch-tokens 70 --epochs 2 --no-shuffle")
    assert (answer["steps_per_epoch"], answer["total_steps"]) == (len(steps), 2 * len(steps))
    assert (answer["tail"]["samples"], answer["tail"]["tokens"]) == (len(steps[-1]), sum(steps[-1]))


def test_a_shuffled_token_budget_follows_the_seed_and_promises_no_fixed_epoch():
    answer = ask("--lengths - --batch-tokens 70 --epochs 5 --tail drop --seed 3")
    plan = Plan(103, batch_tokens=70, lengths=LENGTHS, epochs=5, tail="drop", seed=3)
    assert (answer["steps_per_epoch"], answer["total_steps"]) == (None, plan.steps)
    kept = [i for n in range(answer["first_epoch_steps"]) for i in plan.samples(n + 1)]
    assert answer["tail"]["samples"] == 103 - len(set(kept)) == 103 - len(kept) > 0
    assert answer["tail"]["tokens"] == sum(LENGTHS) - sum(LENGTHS[i] for i in kept)
    assert answer["frameworks"]["lightning"]["settings"]["SameStepStrategy"]["seed"] == 3


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        ("--batch-size 24 --processes 2", [2, 12, 1]),
        ("--batch-size 24 --processes 2 --micro-batch 5", [2, 4, 3]),
        ("--batch-size 24 --processes 2 --micro-batch 64", [2, 12, 1]),
        ("--batch-size 24 --processes 2 --accumulation 6", [2, 2, 6]),
        ("--processes 3 --micro-batch 4 --accumulation 2", [3, 4, 2]),
        ("--batch-size 24 --processes 5 --micro-batch 2", [5, 2, None]),
    ],
)
def test_the_layout_never_changes_the_batch_size(arguments, layout):
    answer = ask(f"--samples 103 --steps 7 {arguments}")
    assert (answer["batch_size"], list(answer["layout"].values())) == (24, layout)


def test_an_uneven_share_names_the_nearest_batch_sizes_and_the_adapters():
    text = read("--samples 103 --steps 7 --batch-size 24 --processes 5")
    assert "they can share 20 or 25" in text
    assert "SameStepTrainer(batch_size=24" in text


def test_scaling_is_labelled_and_sourced():
    base = "--samples 1000 --epochs 1 --batch-size 128"
    text = read(f"{base} --old-batch-size 32 --old-lr 1e-3 --old-beta2 0.95 --old-ema 0.9")
    for words in [
        "Approximations for a batch k = 4",
        "SGD lr=0.004 lr x k (Goyal et al. 2017",
        "Adam lr=0.002, beta1=0.6, beta2=0.8, eps=5e-09",
        "Malladi et al. 2022",
        "EMA decay=0.6561 decay ^ k (Busbridge et al. 2023",
    ]:
        assert words in text
    assert "beta1=none" in read(f"{base} --old-batch-size 8 --old-lr 1e-3")
    assert "change nothing" in read(f"{base} --processes 8 --old-batch-size 128 --old-lr 1e-3")
    assert "A new layout alone needs no new learning rate" in read(base)
    tokens = ask("--lengths - --batch-tokens 64 --steps 1 --old-batch-tokens 32 --old-ema 0.5")
    assert tokens["scaling"]["approximations"]["ema"]["values"] == {"decay": 0.25}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--batch-size 4", "with --samples, or a file with --lengths"),
        ("--samples 9", "Give a step's size"),
        ("--samples many --batch-size 4", "'--samples': 'many' is not a number"),
        ("--samples 0 --batch-size 4", "The least is 1"),
        ("--samples 9 --batch-size 4 --steps 2", "exactly one of --epochs and --steps. Both"),
        ("--samples 9 --batch-tokens 40", "needs each sample's length"),
        ("--samples 9 --batch-size 4 --column n", "Give the file with --lengths"),
        ("--samples 3 --batch-size 4 --tail drop", "--batch-size 4, so --tail drop would drop all"),
        ("--samples 9 --batch-size 8 --micro-batch 3 --accumulation 2", "is 6 samples a step"),
        ("--samples 9 --batch-size 8 --accumulation 3", "not --batch-size 8"),
        ("--samples 9 --batch-size 4 --old-lr 0.1", "Give the old one as --old-batch-size"),
        ("--samples 9 --batch-size 4 --old-batch-size 2", "with --old-lr"),
        ("--samples 9 --batch-size 4 --old-batch-size 2 --old-ema 1", "from 0 to below 1"),
        ("--samples 9 --batch-size 4 --old-batch-size 2 --old-lr nan", "not a positive number"),
        ("--lengths - --samples 9 --batch-size 4", "the file holds 103 lengths"),
        ("--lengths - --batch-tokens 5", "Raise --batch-tokens to at least 19"),
        ("--lengths - --batch-tokens 50 --accumulation 2", "Leave out --accumulation"),
        ("--lengths - --batch-tokens 50 --old-batch-size 2 --old-lr 1", "as --old-batch-tokens"),
        ("--lengths no-such-file --batch-size 4", "No such file"),
    ],
)
def test_bad_input_names_the_flag_to_change(arguments, message):
    assert message in read(f"{arguments} --epochs 1", exit_code=2)


def test_too_many_epochs_to_pack_are_refused_with_the_limit(tmp_path):
    (tmp_path / "lengths").write_text("3\n4\n5\n6\n")
    budget = f"--lengths {tmp_path / 'lengths'} --batch-tokens 10"
    assert "the limit for 4 lengths is 99,206" in read(f"{budget} --epochs 1e9", exit_code=2)
    assert ask(f"{budget} --steps 1e15")["total_steps"] == 10**15
    assert ask("--samples 1e15 --batch-size 1e15 --epochs 1e15")["total_steps"] == 10**15


@pytest.mark.parametrize("tail", ["flush", "carry", "drop"])
@pytest.mark.parametrize(("name", "stages"), [("size", {1: 4, 6: 12}), ("tokens", {1: 30, 6: 90})])
def test_a_ramp(name, stages, tail):
    flags = " ".join(f"--batch-{name} {first}:{value}" for first, value in stages.items())
    arguments = f"--lengths - {flags} --epochs 2 --tail {tail}"
    plan = Plan(103, lengths=LENGTHS, epochs=2, tail=tail, **{f"batch_{name}": stages})
    answer = ask(arguments)
    assert (answer["total_steps"], answer["steps_per_epoch"]) == (plan.steps, None)
    assert [(stage["last_step"], stage["samples_seen"]) for stage in answer["stages"]] == [
        (number, sum(len(plan.samples(n + 1)) for n in range(number))) for number in (5, plan.steps)
    ]
    assert name == "tokens" or answer["tail"]["samples"] == (103 - 5 * 4) % 12
    assert f"SameStepStrategy(batch_{name}={stages}" in read(arguments)


def test_a_mixture_shows_what_is_seen_of_each_source():
    arguments = "--samples 9e8 --samples 200,000 --mix 0.9,0.1 --mix 9,001:1,1 --batch-size 100"
    answer = ask(f"{arguments} --steps 1e4")
    assert [source["samples"] for source in answer["sources"]] == [860_000, 140_000]
    assert answer["stages"][0]["sources"][1] == {"samples": 90_000, "passes": 0.45}
    assert "1 200,000 140,000 14% 0.700" in read(f"{arguments} --steps 1e4")


def test_a_mixture_of_tokens_takes_one_file_or_one_for_each_source(tmp_path):
    for name, lengths in {"a": LENGTHS[:80], "b": LENGTHS[80:]}.items():
        (tmp_path / name).write_text(json.dumps(lengths))
    rest = "--mix 3,1 --batch-tokens 90 --steps 20"
    answer = ask(f"--lengths - --samples 80 --samples 23 {rest}")
    assert answer == ask(f"--lengths {tmp_path / 'a'} --lengths {tmp_path / 'b'} {rest}")
    names = {"samestep": samestep, "lengths": LENGTHS}
    exec(answer["code"][0], names)
    seen = [index for number in range(1, 21) for index in names["plan"].samples(number)]
    assert answer["sources"][1]["tokens"] == sum(LENGTHS[index] for index in seen if index >= 80)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--samples 5 --batch-size 2", "There are 2 sources. Give their weights with --mix"),
        ("--samples 5 --batch-size 2 --mix 1", "--mix is [1.0], but there are 2 source"),
        ("--batch-size 2 --mix 1,-1", "not a list of weights"),
        ("--batch-size 2 --batch-size 4", "--batch-size has two values for step 1"),
        ("--batch-size 3:4", "--batch-size starts at step 3"),
        ("--batch-size 2 --batch-size 3:4 --accumulation 2", "Leave out --accumulation"),
        ("--batch-size 2 --batch-size 3:4 --old-batch-size 2 --old-lr 1", "is a ramp"),
    ],
)
def test_bad_stages_and_sources(arguments, message):
    assert message in read(f"--samples 9 --steps 5 {arguments}", exit_code=2)
