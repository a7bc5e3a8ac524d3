"""The benchmark runs, and compares like with like. No timing is asserted."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from benchmarks.memory import PeakMemory

ROOT = Path(__file__).parent.parent


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def quick(folder, only, processes):
    path = folder / "results.json"
    done = run("benchmarks", "--quick", "--only", only, "--processes", processes, "--json", path)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads(path.read_text())


def test_the_wait_for_a_save_is_measured_and_a_bad_link_refused(tmp_path):
    finding, space, *_ = quick(tmp_path, "save", 1)[1]["save"]
    assert "ten checkpoints" in space["what"]
    assert "The wait for a checkpoint" in finding["what"]
    assert "a rate such as 1gbit" in run("benchmarks", "--link", "fast").stderr


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    return quick(tmp_path_factory.mktemp("benchmark"), "demo,digits-samples,joint", 2)


def contenders(smoke, name):
    [case] = (case for case in smoke[1]["cases"] if case["case"] == name)
    return case["contenders"]


def test_ragged_contenders_train_on_the_same_tokens(smoke):
    rounds = {name: row["rounds"] for name, row in contenders(smoke, "demo").items()}
    limit, grouped = rounds.pop("no-padding limit"), rounds.pop("Trainer, group_by_length")
    ours = rounds["samestep"]
    assert len(rounds) == 10
    assert len(set(ours["real"])) == 2
    assert all(each["real"] == ours["real"] for each in rounds.values())
    assert limit["padded"] == limit["real"] == [real - real % 8 for real in ours["real"]]
    padding = {name: sum(each["padded"]) / sum(each["real"]) for name, each in rounds.items()}
    assert padding["Trainer"] > padding["Trainer, batch_rebalance"] > 1
    assert sum(grouped["padded"]) / sum(grouped["real"]) < padding["Trainer, batch_rebalance"]


def test_exact_contenders_end_alike_and_means_of_means_do_not(smoke):
    moved = {name: row["weights_moved"] for name, row in contenders(smoke, "demo").items()}
    exact = pytest.approx(moved["hand-written loop"], rel=1e-5)
    ours = [distance for name, distance in moved.items() if "samestep" in name.lower()]
    assert ours == [exact] * 5
    assert moved["Lightning"] != exact
    # Trainer counts GPT-2's labels before their shift, so its two samplers match only each other.
    assert moved["Trainer, batch_rebalance"] == pytest.approx(moved["Trainer"], rel=1e-5)


def test_every_round_of_digits_is_one_epoch(smoke):
    rows = contenders(smoke, "digits-samples")
    assert len(rows) == 5
    assert all(row["rounds"]["real"] == [128, 128] for row in rows.values())


def test_joint_trains_as_the_whole_batch_does_in_less_memory(smoke):
    accumulated, joint, whole = contenders(smoke, "joint").values()
    assert joint["rounds"]["real"] == whole["rounds"]["real"] == [256 * 16] * 2
    assert joint["weights_moved"] == pytest.approx(whole["weights_moved"], rel=1e-4)
    assert accumulated["weights_moved"] != pytest.approx(whole["weights_moved"], rel=1e-4)
    assert joint["peak_bytes"] < whole["peak_bytes"] / 2


def test_the_tables_name_the_hardware_and_every_comparison(smoke):
    text, record = smoke
    assert record["hardware"] in text
    for case in record["cases"]:
        for row in case["comparisons"]:
            assert f"| {row['contender']} | {row['against']} | {row['speed']:.2f}x" in text


def test_peak_memory_counts_only_what_is_alive_at_once():
    earlier = torch.empty(10**6, dtype=torch.uint8)
    memory = PeakMemory(torch.device("cpu"))
    kept = torch.empty(1000, dtype=torch.uint8)
    # As gloo does with the tensors of a collective.
    elsewhere = threading.Thread(target=[torch.empty(9000, dtype=torch.uint8)].clear)
    elsewhere.start()
    elsewhere.join()
    for size in (5000, 20_000, 3000):
        torch.empty(size, dtype=torch.uint8)
    assert memory.stop() == 21_000
    del earlier, kept


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "medquad"], "needs `--data`"),
        (["--only", "nothing"], "no case 'nothing'"),
        (["--data", "tests"], "holds no medquad/train.jsonl"),
        (["--processes", "3"], "Choose from 1, 2 and 4"),
    ],
)
def test_bad_arguments_get_the_cause(arguments, message):
    done = run("benchmarks", *arguments)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.soak
def test_the_other_cases_run(tmp_path):
    _, record = quick(tmp_path, "demo,equal,equal-short,digits-tensors,batchnorm,scale", "1,2")
    assert len(record["cases"]) == 10
    assert any("simulated" in finding["what"] for finding in record["scale"])
    for case in record["cases"][2:6]:
        del case["contenders"]["Trainer"]  # It divides by GPT-2's unshifted labels.
        moved = [row["weights_moved"] for row in case["contenders"].values()]
        assert moved == pytest.approx([moved[0]] * 8, rel=1e-5)


@pytest.mark.soak
def test_auto_is_held_against_the_fastest_limit_and_packing_stops_recompiling(tmp_path):
    _, record = quick(tmp_path, "auto-gpt2,auto-bert,auto-resnet,recompiles", 1)
    for case in record["cases"]:
        [compared], speeds = case["comparisons"], case["contenders"]
        own = speeds.pop(compared["contender"])["speed"]
        assert compared["speed"] == own / max(row["speed"] for row in speeds.values())
    assert record["recompiles"][0]["met"]


@pytest.mark.soak
def test_stock_frameworks_are_exact_on_tidy_data_and_the_adapters_on_all():
    done = run("benchmarks.stock_frameworks")
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "e-" in line]
    rows = [row for row in rows if len(row) == 7]
    assert len(rows) == 18
    for name, _, control, _, *untidy in rows:
        assert float(control) < 1e-12
        assert all((float(value) < 1e-12) == ("SameStep" in name) for value in untidy)


def test_streams_race_their_peer_and_grow(tmp_path):
    pytest.importorskip("datasets")
    findings = quick(tmp_path, "streams", 1)[1]["streams"]
    assert [bool(finding["target"]) for finding in findings] == [True] * 3 + [False] * 2
