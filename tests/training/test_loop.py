import json
import os
import pty
import random
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep import Collect, Mean
from samestep.errors import PeerError
from tests.reference import assert_close
from tests.tagging import rank

DATA = torch.arange(1.0, 11.0)[:, None]


def parts(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1, 3), nn.Dropout(), nn.Linear(3, 1))
    return model, ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.01))


def make_run(learner, data=DATA, plan=None, **options):
    plan = plan or ss.Plan(10, batch_size=4, epochs=2)
    return ss.Run(plan, data, **{"state": {"net": learner}, "progress": False} | options)


def rows_in(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def test_a_steps_facts():
    plan = ss.Plan(10, batch_size=4, epochs=2, tail="carry")
    with make_run(parts()[1], plan=plan) as run:
        facts = [(s.number, s.epoch, s.ends_epoch, s.is_last, s.every(np.int64(2))) for s in run]
    assert facts == [
        (1, 1, False, False, False),
        (2, 1, False, False, True),
        (3, 1, True, False, False),
        (4, 2, False, False, True),
        (5, 2, True, True, False),
    ]


def test_log_writes_one_row_a_step_and_skips_collected_rows(tmp_path):
    model, learner = parts()
    with make_run(learner, directory=tmp_path) as run:
        for step in run:
            result = step.update(learner, lambda x: {"loss": Mean(model(x)), "x": Collect(x)})
            assert result["x"].flatten().tolist() == [i + 1 for i in run._plan.samples(step.number)]
            step.log(train=result)
            step.log(tokens=np.int64(3), val={"acc": torch.tensor([0.5]), "gap": float("nan")})
            with pytest.warns(ss.SamestepWarning, match='"val/curve" holds several'):
                step.log(val={"curve": [1, 2]})
    rows = rows_in(tmp_path)
    assert len(rows) == 6
    assert rows[-1] == {
        "step": 6,
        "train/loss": result["loss"],
        "train/grad_norm": result["grad_norm"],
        "train/lr": 0.01,
        "tokens": 3,
        "val/acc": 0.5,
        "val/gap": None,
    }


@pytest.mark.parametrize("ending", ["break", "exception"])
def test_break_commits_the_step_and_an_exception_discards_it(tmp_path, ending):
    try:
        with make_run(parts()[1], directory=tmp_path) as run:
            for step in run:
                step.log(n=step.number)
                step.save()
                if step.number == 2:
                    if ending == "break":
                        break
                    raise KeyError
    except KeyError:
        pass
    expected = [1, 2] if ending == "break" else [1]
    assert [row["n"] for row in rows_in(tmp_path)] == expected
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == expected


def test_weights_changed_after_break_are_not_saved_as_that_step(tmp_path):
    model, learner = parts()

    def run_and_change():
        with make_run(learner, directory=tmp_path) as run:
            for step in run:
                step.save()
                break
            model.load_state_dict(parts(1)[0].state_dict())

    with pytest.raises(ss.SamestepError, match="changed after `break`"):
        run_and_change()
    assert not (tmp_path / "checkpoints").exists()


def test_a_step_that_the_loop_left_untouched_is_still_to_come():
    with make_run(parts()[1]) as run:
        numbers = [step.number for step, _ in zip(run, range(2), strict=False)]
        assert numbers + [step.number for step in run] == [1, 2, 3, 4, 5, 6]


def test_a_step_taken_with_next_can_be_trained_and_saved(tmp_path):
    model, learner = parts()
    with make_run(learner, directory=tmp_path) as run:
        step = next(iter(run))
        step.update(learner, lambda x: Mean(model(x)))
        step.save()
    assert (tmp_path / "checkpoints/step-00000001").is_dir()


def draws():
    return [torch.rand(1).item(), np.random.random(), random.random()]


def test_the_loop_bodys_draws_are_keyed_and_evaluation_leaves_them(ranks):
    def body(micro_batch, evaluates):
        model, learner = parts()
        seen = []
        with make_run(learner, micro_batch=micro_batch) as run:
            for step in run:
                seen += draws()
                step.update(learner, lambda x: Mean(model(x)))
                seen += draws()
                if evaluates:
                    run.evaluate(DATA, lambda x: Mean(torch.rand_like(x)))
                seen += draws()
        return seen

    alone = body(None, False)
    assert len(set(alone)) == len(alone)
    assert ranks(3, body, 1, True) == [alone] * 3


@pytest.mark.parametrize("noise", ["sample", "micro_batch"])
def test_no_two_micro_batches_or_updates_share_a_dropout_mask(ranks, noise):
    def masks():
        model, learner = parts()
        seen = []

        def loss(x):
            return {"loss": Mean(model(x)), "drawn": ss.Collect(torch.rand(len(x)))}

        with make_run(learner, micro_batch=1, audit=False, noise=noise) as run:
            for step in run:
                for _ in range(2):
                    seen += step.update(learner, loss)["drawn"].tolist()
        return seen

    first, second = ranks(2, masks)
    assert first == second
    assert len(set(first)) == 40


def test_evaluation_sets_eval_mode_on_all_of_state_and_restores_it():
    model, learner = parts()
    teacher = nn.Sequential(nn.Dropout(), nn.Dropout())
    teacher[1].eval()

    def fn(x):
        modes = [module.training for root in (model, teacher) for module in root.modules()]
        return Mean(x * (any(modes) or torch.is_grad_enabled()))

    with make_run(learner, state={"net": learner, "teacher": teacher}) as run:
        assert run.evaluate(DATA, fn)["loss"] == 0
    assert all(module.training for module in model.modules())
    assert [module.training for module in teacher.modules()] == [True, True, False]


def test_progress_is_plain_lines_off_a_terminal(capsys):
    model, learner = parts()
    with make_run(learner, progress=True) as run:
        for step in run:
            step.update(learner, lambda x: Mean(model(x) * 0 + 1.5))
    text = capsys.readouterr().err
    assert "\x1b" not in text
    assert text.splitlines()[-1].startswith("step 6/6  loss 1.5  ")
    assert text.endswith("samples/s  0:00:00 left\n")


def test_progress_is_one_bar_on_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w", encoding="utf-8") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        with make_run(parts()[1], progress=True) as run:
            list(run)
    seen = b""
    with suppress(OSError):  # A terminal passes text on in parts, and ends with an error.
        while part := os.read(screen, 4096):
            seen += part
    os.close(screen)
    text = seen.decode()
    assert "━" in text
    assert "step 6/6" in text
    assert text.count("\n") == 1


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(DATA)

    def __len__(self):
        return 10


def update_with(loss):
    def act(model, learner):
        with make_run(learner) as run:
            next(iter(run)).update(learner, lambda x: loss(model(x)))

    return act


def in_step(action, **options):
    def act(model, learner):
        with make_run(learner, **options) as run:
            for step in run:
                action(run, step, model, learner)

    return act


def opening(**options):
    return in_step(lambda *_: None, **options)


LONG = ss.Plan(10, batch_size=4, epochs=1, lengths=[1, 2, 3, 4, 5, 6, 70, 8, 9, 10])
BAD_INPUT = {
    r"bare tensor.*reduction=\"none\"": update_with(lambda out: out.mean()),
    "`where` has shape": update_with(lambda out: Mean(out, where=out[:, 0] > 0)),
    'under the key "loss"': update_with(lambda out: {"nll": Mean(out)}),
    '"lr" is a name': update_with(lambda out: {"loss": Mean(out), "lr": Mean(out)}),
    "dataset is empty": opening(data=[]),
    "has 9 samples, but the plan was made for 10": opening(data=DATA[1:]),
    "is a stream, but the plan was made": opening(data=Stream()),
    r"pass `loader\.dataset`": opening(data=torch.utils.data.DataLoader(DATA)),
    "`micro_batch` is 0": opening(micro_batch=0),
    "`micro_batch` must be a whole number": opening(micro_batch=1.5),
    "`workers` is -1": opening(workers=-1),
    "`micro_tokens` needs each sample's length": opening(micro_tokens=8),
    "Sample 6 has 70 tokens, more than `micro_tokens=20`": opening(plan=LONG, micro_tokens=20),
    "`state` must map names": opening(state=[1]),
    "cannot be saved and restored": opening(state={"best": 0.5}),
    "no `directory`": opening(keep=2),
    "not in the run's `state`": in_step(lambda r, s, m, own: s.update(own, Mean), state={}),
    "takes a learner first": in_step(lambda r, s, model, _: s.update(model, Mean)),
    "Pass a function": in_step(lambda r, s, model, own: s.update(own, Mean(model(DATA)))),
    "nowhere to save": in_step(lambda r, step, *_: step.save()),
    "`n` is 0": in_step(lambda r, step, *_: step.every(0)),
    "cannot be logged": in_step(lambda r, step, *_: step.log(note=object())),
    "`lengths` has 2 entries": in_step(lambda run, *_: run.evaluate(DATA, Mean, lengths=[1, 2])),
    "Check its path": in_step(lambda run, *_: run.evaluate([], Mean)),
    "must be opened": lambda _, learner: iter(make_run(learner)),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named_on_every_rank_before_any_weight_changes(ranks, message):
    def attempt():
        model, learner = parts()
        with pytest.raises(ss.SamestepError, match=message):
            BAD_INPUT[message](model, learner)
        return model.state_dict()

    assert_close(ranks(2, attempt), [parts()[0].state_dict()] * 2, tolerance=0)


def evaluates_alone(run, step, model, learner):
    if ss.is_main():
        run.evaluate(DATA, Mean)
    step.update(learner, lambda x: Mean(model(x)))


DISAGREEMENTS = {
    "plan's seed: 0 on rank 0, but 1 on rank 1": lambda _, learner: make_run(
        learner, plan=ss.Plan(10, batch_size=4, epochs=1, seed=rank())
    ),
    "plan's steps": lambda _, learner: make_run(
        learner, plan=ss.Plan(10, batch_size=4, steps=1 + rank())
    ),
    "`micro_batch`": lambda _, learner: make_run(learner, micro_batch=1 + rank()),
    "models' parameters": lambda *_: make_run(nn.Linear(1, 1 + rank())),
    "Rank 0 is at `evaluate` in step 1, but rank 1 is at .*step 1.*on every rank": in_step(
        evaluates_alone
    ),
    "different datasets": in_step(lambda run, *_: run.evaluate(DATA[rank() :], Mean)),
    "dataset has 9 samples": lambda _, learner: make_run(learner, data=DATA[rank() :]),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise(ranks, message):
    def attempt():
        with pytest.raises(ss.SamestepError, match=message):
            DISAGREEMENTS[message](*parts())
        return True

    assert ranks(2, attempt) == [True, True]


@pytest.mark.parametrize("action", ["save", "break"])
def test_saving_or_leaving_on_one_rank_raises_on_all(ranks, tmp_path, action):
    def attempt():
        model, learner = parts()
        with make_run(learner, directory=tmp_path) as run:
            for step in run:
                step.update(learner, lambda x: Mean(model(x)))
                if ss.is_main():
                    if action == "break":
                        break
                    step.save()

    assert all("called on every rank" in str(error) for error in ranks.errors(2, attempt))


def test_evaluating_alone_outside_a_run_raises_when_the_others_leave(ranks):
    def attempt():
        if ss.is_main():
            with pytest.raises(PeerError, match="called on every rank"):
                ss.evaluate(parts()[0], DATA, Mean)
        else:
            dist.destroy_process_group()
        return True

    assert ranks(2, attempt) == [True, True]


@pytest.mark.parametrize("where", ["dataset", "worker", "loss", "body", "evaluation"])
def test_one_ranks_exception_ends_all_and_shows_on_all(ranks, where):
    def fail(place):
        if place == where and rank() == 1:
            raise ZeroDivisionError("rank one's own trouble")

    class Data:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            fail("worker" if torch.utils.data.get_worker_info() else "dataset")
            return DATA[index]

    def attempt():
        model, learner = parts()
        with make_run(learner, Data(), workers=int(where == "worker")) as run:
            for step in run:
                step.update(learner, lambda x: fail("loss") or Mean(model(x)))
                fail("body")
                run.evaluate(DATA, lambda x: fail("evaluation") or Mean(x))

    errors = ranks.errors(3, attempt)
    assert [type(error) for error in errors] == [PeerError, ZeroDivisionError, PeerError]
    assert all("rank one's own trouble" in str(error) for error in errors)


def test_a_step_with_no_targets_makes_no_update_and_says_so():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    learner, before = ss.Learner(model, optimizer, scheduler=scheduler), model.weight.item()
    with make_run(learner) as run, pytest.warns(ss.SamestepWarning, match="Step 1 .* no targets"):
        result = next(iter(run)).update(learner, lambda x: Mean(model(x), where=x < 0))
    assert (learner.updates, scheduler.last_epoch, result.counts["loss"]) == (0, 0, 0)
    assert model.weight.item() == before
