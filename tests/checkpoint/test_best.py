"""`step.save(name, by=)`, and `checkpoints`."""

import math
import os
import shutil
import signal

import pytest
from torch import nn

import samestep as ss
from samestep.checkpoint import staging, store
from samestep.checkpoint.finding import find_checkpoint
from tests import tagging
from tests.checkpoint.test_hosts import in_a_fork
from tests.checkpoint.test_store import flip_a_bit, names, step_in

VALUES = [math.nan, math.inf, 5.0, 3.0, 4.0, 3.0, 9.0, 3.0, 1.0, 7.0]


def train(directory, until=10, save=None, **options):
    """The model's bias is the number of the step. Returns the steps that were made."""
    model, made = nn.Linear(300, 1), []
    plan = ss.Plan(4, batch_size=2, steps=len(VALUES))
    options |= {"state": {"net": model}, "directory": directory, "progress": False}
    with ss.Run(plan, [0] * 4, **options) as run:
        for step in run:
            made.append(step.number)
            model.bias.data.fill_(step.number)
            (save or best())(step)
            if step.number == until:
                break
    return made


def best(name="best", keep=2, mode="min"):
    return lambda step: step.save(name, by=VALUES[step.number - 1], keep=keep, mode=mode)


def kept(directory, name="best"):
    return [each.step for each in ss.checkpoints(directory) if each.name == name]


@pytest.mark.parametrize("keep", [1, 2, 4])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_best_stay_after_every_step(tmp_path, mode, keep):
    def save(step):
        so_far = [n for n in range(1, step.number) if not math.isnan(VALUES[n - 1])]
        order = sorted(so_far, key=lambda n: VALUES[n - 1], reverse=mode == "max")  # Stable.
        assert kept(tmp_path) == sorted(order[:keep])
        assert not order or step_in(tmp_path, checkpoint="best") == order[0]
        best(keep=keep, mode=mode)(step)
        step.save()

    assert len(train(tmp_path, save=save, keep=1)) == 10


def test_the_ranking_holds_through_resumes_on_any_layout(ranks, tmp_path):
    ranks(2, train, tmp_path, 5)
    assert ranks(3, train, tmp_path, 8) == [[6, 7, 8]] * 3
    assert names(tmp_path) == ["best-00000004", "best-00000006"]
    assert train(tmp_path, keep=1) == [7, 8, 9, 10]
    shelf = tmp_path / "checkpoints"
    assert ss.checkpoints(tmp_path) == [
        (4, "best", shelf / "best-00000004", 3.0),
        (9, "best", shelf / "best-00000009", 1.0),
        (10, None, shelf / "step-00000010", None),
    ]
    assert step_in(shelf / "best") == 9
    assert step_in(tmp_path, checkpoint=4) == step_in(tmp_path, checkpoint="best-00000004") == 4
    loaded = ss.load_weights(nn.Linear(300, 1), tmp_path, checkpoint="best")
    assert (loaded, loaded.step, loaded.path) == ([], 9, shelf / "best-00000009")

    def found_together():
        comm = ss.distributed.communicator.current_communicator("a test")
        return find_checkpoint(shelf / "best", comm=comm).folder

    assert ranks(2, found_together) == [shelf / "best-00000009"] * 2


def test_one_that_is_not_among_the_best_is_not_copied(tmp_path, monkeypatch):
    copied, copies = staging.Staging.copied, []
    monkeypatch.setattr(staging.Staging, "copied", lambda *a: copies.append(1) or copied(*a))
    train(tmp_path, save=best(keep=1))
    assert len(copies) == 4  # Steps 2, 3, 4 and 9.


@pytest.mark.parametrize("at", ["_delete", "_publish"])
def test_a_kill_after_one_of_a_steps_checkpoints_appears_loses_none(tmp_path, monkeypatch, at):
    def save(step):
        best("first", keep=1)(step)
        best("second", keep=1)(step)

    def killed():
        def kill(self, folder, *rest):
            if folder.name.startswith(("first-00000004", ".second-00000009")[at == "_publish"]):
                os.kill(os.getpid(), signal.SIGKILL)
            stock(self, folder, *rest)

        stock = getattr(store.CheckpointStore, at)
        monkeypatch.setattr(store.CheckpointStore, at, kill)
        train(tmp_path, save=save)

    assert in_a_fork(killed) == -signal.SIGKILL
    assert kept(tmp_path, "first") == [4, 9]
    assert step_in(tmp_path, checkpoint="first") == 9
    assert train(tmp_path, save=lambda _: None, until=None) == [10]
    assert names(tmp_path) == ["first-00000009", "second-00000009", "step-00000010"]


def test_a_damaged_one_gives_up_its_place(tmp_path):
    train(tmp_path, 6)
    flip_a_bit(next((tmp_path / "checkpoints/best-00000004").glob("*.safetensors")))
    with pytest.warns(ss.SamestepWarning, match="best-00000006 is used instead"):
        assert step_in(tmp_path, checkpoint="best") == 6
    with pytest.warns(ss.SamestepWarning, match="no longer ranked"):
        train(tmp_path, 8)
    assert kept(tmp_path) == [4, 6, 8]


@pytest.mark.parametrize("file", ["state.json", "manifest.json"])
def test_a_step_that_is_redone_takes_its_place_again(tmp_path, file):
    train(tmp_path, 4)
    (tmp_path / "checkpoints/best-00000004" / file).write_text("{")
    with pytest.warns(ss.SamestepWarning) as caught:
        assert train(tmp_path, 5) == [4, 5]
    assert "best-00000004 is damaged" in str(caught[0].message)
    assert (kept(tmp_path), step_in(tmp_path, checkpoint="best")) == ([4, 5], 4)


def test_keep_may_change_and_a_users_copy_stays(tmp_path):
    train(tmp_path, 6, best(keep=3))
    shutil.copytree(tmp_path / "checkpoints/best-00000005", tmp_path / "checkpoints/mine-00000005")
    train(tmp_path, 7, best(keep=1))
    assert names(tmp_path) == ["best-00000004", "mine-00000005"]
    train(tmp_path, 7, best(keep=3))
    assert kept(tmp_path) == [4, 6, 7]


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (best(mode="max"), 'ranked with `mode="min"`'),
        (lambda step: step.save("best"), "got no `by`"),
        (best("step"), "is kept for"),
        (lambda step: step.save("best", by=tagging.rank()), "ranks differ"),
    ],
)
def test_what_would_spoil_the_ranking_is_refused(ranks, tmp_path, save, message):
    train(tmp_path, 4)
    assert all(message in str(error) for error in ranks.errors(2, train, tmp_path, save=save))
    assert names(tmp_path) == ["best-00000003", "best-00000004"]


def test_one_that_was_saved_without_a_value_is_kept_apart(tmp_path):
    train(tmp_path, 3, lambda step: step.save("best"))
    with pytest.warns(ss.SamestepWarning, match="is now best-unranked-00000003"):
        train(tmp_path, 5)
    assert step_in(tmp_path / "checkpoints/best") == 4
    assert step_in(tmp_path, checkpoint=3) == 3


def test_listing_what_is_absent_damaged_or_no_run(tmp_path):
    assert ss.checkpoints(tmp_path / "absent") == []
    train(tmp_path, 4)
    (tmp_path / "checkpoints/best-00000003/manifest.json").write_text("{")
    with pytest.warns(ss.SamestepWarning, match="not listed"):
        assert kept(tmp_path) == [4]
    for part in ("checkpoints", "checkpoints/best-00000004"):
        with pytest.raises(ss.SamestepError, match="Pass the run's `directory`"):
            ss.checkpoints(tmp_path / part)
