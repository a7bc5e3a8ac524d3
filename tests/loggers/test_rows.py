"""What the log holds beside the steps' numbers: values outside the loop, text and time."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import samestep as ss
from samestep.errors import InputError
from tests.loggers.readers import (
    offline_wandb,
    tensorboard_curves,
    wandb_curves,
    wandb_files,
    wandb_records,
)

DATA = torch.arange(1.0, 7.0, dtype=torch.float64)[:, None]
TEXT = "# <b>é</b>\n*two*"


class Tracker:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        if not name.startswith("log"):
            raise AttributeError(name)
        return lambda *arguments: self.calls.append((name, *arguments))


def train(directory, loggers=None, progress=False):
    """The loss w * x, whose mean over the data falls from 3.5 by 1.53125 a step."""
    model = torch.nn.Linear(1, 1, bias=False).double()
    torch.nn.init.ones_(model.weight)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.125))

    def loss(x):
        return ss.Mean(model(x))

    plan = ss.Plan(len(DATA), batch_size=6, steps=3, lengths=[2] * 6)
    options = {"directory": directory, "loggers": loggers, "progress": progress}
    with ss.Run(plan, DATA, state={"net": learner}, config={"a": {"b": 1}}, **options) as run:
        run.log(val=run.evaluate(DATA, loss))
        for step in run:
            step.update(learner, loss)
            if step.number == 2:
                run.log(held_out=run.evaluate(DATA, loss))
                step.save()
            if step.is_last:
                step.log(sample=TEXT)
        run.log(inside=1)
    run.log(test=run.evaluate(DATA, loss), beams=["a", "b"])
    return run


def rows(directory, name="metrics.jsonl"):
    return [json.loads(line) for line in (directory / name).read_text().splitlines()]


ROWS = [
    {"step": 0, "val/loss": 3.5},
    {"step": 2, "held_out/loss": 0.4375},
    {"step": 3, "sample": TEXT, "inside": 1, "test/loss": -1.09375, "beams/0": "a", "beams/1": "b"},
]


@pytest.mark.parametrize("processes", [1, 2])
def test_the_log_is_the_same_however_often_the_script_runs(tmp_path, ranks, processes):
    for lost in ([], [], [3], [2, 3]):
        for step in lost:
            shutil.rmtree(tmp_path / "checkpoints" / f"step-{step:08d}")
        ranks(processes, lambda: train(tmp_path) and None)
        assert rows(tmp_path) == ROWS
        assert [row["step"] for row in rows(tmp_path, "timing.jsonl")] == [2, 3]


def test_time_is_kept_apart_and_covers_the_steps_since_the_row_before(tmp_path):
    train(tmp_path)
    first, second = rows(tmp_path, "timing.jsonl")
    assert first["elapsed"] == pytest.approx(2 * first["seconds_per_step"])
    assert second["elapsed"] == pytest.approx(first["elapsed"] + second["seconds_per_step"])
    for row in (first, second):
        assert row["samples_per_second"] * row["seconds_per_step"] == pytest.approx(6)
        assert row["tokens_per_second"] * row["seconds_per_step"] == pytest.approx(12)


def test_a_finished_run_that_is_opened_only_to_score_it(tmp_path):
    def opened(steps=2):
        return ss.Run(ss.Plan(6, batch_size=6, steps=steps), DATA, directory=tmp_path)

    first = opened()
    first.log(note="before")
    with first:
        for step in first:
            step.log(n=step.number)
    with opened() as run:
        run.log(score=0.5)
    assert rows(tmp_path) == [
        {"step": 0, "note": "before"},
        {"step": 1, "n": 1},
        {"step": 2, "n": 2, "score": 0.5},
    ]
    with opened(4) as run:
        for step in run:
            if step.number == 4:
                break
            step.log(n=step.number)
        run.log(score=0.75)
    with pytest.raises(InputError, match="has later steps"):
        first.log(score=1)
    assert rows(tmp_path)[3:] == [{"step": 3, "n": 3, "score": 0.75}]


def test_a_trackers_log_gets_only_numbers_that_agree_across_layouts(tmp_path):
    train(tmp_path, tracker := Tracker())
    assert [call for call in tracker.calls if call[0] != "log_time"] == [
        ("log_config", {"a.b": 1}),
        ("log", 0, {"val/loss": 3.5}),
        ("log", 2, {"held_out/loss": 0.4375}),
        ("log_text", 3, {"sample": TEXT}),
        ("log", 3, {"inside": 1}),
        ("log", 3, {"test/loss": -1.09375}),
        ("log_text", 3, {"beams/0": "a", "beams/1": "b"}),
    ]
    assert [call[1] for call in tracker.calls if call[0] == "log_time"] == [2, 3]
    train(tmp_path, again := Tracker())
    assert not again.calls


def test_tensorboard_and_wandb_get_all_of_it(tmp_path):
    with offline_wandb(tmp_path):
        train(tmp_path / "a", ["tensorboard", "wandb"])
    during, after = wandb_files(tmp_path / "a")
    assert during.name == after.name
    sent = wandb_curves(during) | wandb_curves(after)
    for curves in (sent, tensorboard_curves(tmp_path / "a" / "tensorboard")):
        assert (curves["val/loss"], curves["test/loss"]) == ([(0, 3.5)], [(3, -1.09375)])
        assert [step for step, _ in curves["time/tokens_per_second"]] == [2, 3]
    assert sent["sample"] == [(3, TEXT)]
    updates = [item for record in wandb_records(during) for item in record.config.update]
    assert ("a.b", "1") in [(item.key, item.value_json) for item in updates]
    events = EventAccumulator(str(tmp_path / "a" / "tensorboard"))
    events.Reload()
    texts = {
        name: events.Tensors(f"{name}/text_summary")[0].tensor_proto.string_val[0].decode()
        for name in ("sample", "config")
    }
    assert texts["sample"] == "    # <b>é</b>\n    *two*"
    assert json.loads(texts["config"]) == {"a.b": 1}


def test_the_progress_line_keeps_the_latest_validation(tmp_path, capsys):
    train(tmp_path, progress=True)
    assert "held_out/loss 0.4375" in capsys.readouterr().err.splitlines()[-1]


def test_results_are_json():
    model = torch.nn.Linear(1, 1).double()
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.125))

    def loss(x):
        return {"loss": ss.Mean(model(x)), "rows": ss.Sum(torch.ones(len(x)))}

    with ss.Run(ss.Plan(6, batch_size=6, steps=1), DATA, state={"net": learner}) as run:
        [trained] = [step.update(learner, loss) for step in run]
    for result in (trained, run.evaluate(DATA, loss), ss.evaluate(model, DATA, loss)):
        assert json.loads(json.dumps(result)) == result
        assert (result["rows"], json.dumps(result.counts)) == (6, '{"loss": 6}')
