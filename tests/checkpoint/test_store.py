import collections
import contextlib
import json
import math
import pickle
import resource
import shutil
import signal
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import samestep as ss
from tests import reference, tagging
from tests.reference import assert_close


def run_steps(directory, steps, *, state=None, name=lambda step: None, **options):
    """The model's bias is the number of the step, so that a checkpoint shows where it is from."""
    model, seen = nn.Linear(300, 1), []
    plan = ss.Plan(4, batch_size=2, steps=steps)
    state = {"net": model} | (state or {})
    with ss.Run(plan, [0] * 4, state=state, directory=directory, progress=False, **options) as run:
        for step in run:
            seen.append(step.number)
            model.bias.data.fill_(step.number)
            step.save(name(step))
    return seen


def names(directory):
    return sorted(path.name for path in (directory / "checkpoints").iterdir())


def step_in(directory, **options):
    model = nn.Linear(300, 1)
    ss.load_weights(model, directory, **options)
    return model.bias.item()


def test_keep_deletes_only_our_own_numbered_checkpoints(tmp_path):
    run_steps(tmp_path, 3, name=lambda step: "best" if step.number < 3 else None)
    shelf = tmp_path / "checkpoints"
    (shelf / "step-00000001").mkdir()
    (shelf / "step-00000001" / "notes.txt").write_text("mine")
    shutil.copytree(shelf / "step-00000003", shelf / "step-00000003-copy")
    run_steps(tmp_path, 7, keep=2)
    assert names(tmp_path) == [
        "best",
        "step-00000001",
        "step-00000003-copy",
        "step-00000006",
        "step-00000007",
    ]
    found = [step_in(tmp_path, checkpoint=which) for which in (None, "best", np.int64(6))]
    assert [*found, step_in(shelf / "step-00000003-copy")] == [7, 2, 6, 3]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b": 3") + 2 if path.name == "manifest.json" else -2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
@pytest.mark.parametrize("file", ["*.safetensors", "state.json", "manifest.json"])
def test_a_damaged_newest_checkpoint_is_named_kept_and_passed_over(tmp_path, damage, file):
    run_steps(tmp_path, 3)
    damage(next((tmp_path / "checkpoints/step-00000003").glob(file)))
    with pytest.raises(ss.SamestepError, match="is damaged"):
        step_in(tmp_path, checkpoint=3)
    with pytest.warns(ss.SamestepWarning) as caught:
        assert run_steps(tmp_path, 4, keep=1) == [3, 4]
    assert "step-00000003 is damaged" in str(caught[0].message)
    assert names(tmp_path) == ["step-00000003.set-aside-1", "step-00000004"]


def test_all_ranks_pass_over_a_damaged_checkpoint(ranks, tmp_path):
    run_steps(tmp_path, 3)
    truncate(tmp_path / "checkpoints/step-00000003/state.json")
    assert ranks(3, run_steps, tmp_path, 4) == [[3, 4]] * 3


def test_with_no_whole_checkpoint_the_run_does_not_start_again(tmp_path):
    run_steps(tmp_path, 1)
    truncate(tmp_path / "checkpoints/step-00000001/state.json")
    with pytest.raises(ss.SamestepError, match="No whole checkpoint is left"):
        run_steps(tmp_path, 2)


def test_a_kill_between_the_renames_that_replace_a_name_loses_nothing(tmp_path):
    run_steps(tmp_path, 2, name=lambda step: "best" if step.number == 1 else None)
    (tmp_path / "checkpoints/best").rename(tmp_path / "checkpoints/.best.samestep-replaced")
    assert step_in(tmp_path, checkpoint="best") == 1
    run_steps(tmp_path, 3)
    assert names(tmp_path) == ["best", "step-00000002", "step-00000003"]


def test_a_newer_format_is_refused(tmp_path):
    run_steps(tmp_path, 2)
    path = tmp_path / "checkpoints/step-00000002/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    with pytest.raises(ss.SamestepError, match=r"format 2.*Upgrade samestep"):
        run_steps(tmp_path, 3)


def test_a_second_live_run_is_refused(ranks, tmp_path):
    def second_run(_):
        errors = ranks.errors(2, run_steps, tmp_path, 1)
        assert all("Another run is using" in str(error) for error in errors)

    assert run_steps(tmp_path, 1, name=second_run) == [1]


@pytest.mark.parametrize("processes", [1, 2])
def test_a_write_that_fails_leaves_the_earlier_checkpoints_whole(ranks, tmp_path, processes):
    def fill_the_disk():
        limits, handler = (
            resource.getrlimit(resource.RLIMIT_FSIZE),
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        )

        def limit_files(_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))

        try:
            run_steps(tmp_path, 4, keep=1, name=limit_files)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)

    run_steps(tmp_path, 2)
    for error in ranks.errors(processes, fill_the_disk):
        assert "step-00000003 could not be written" in str(error)
    assert names(tmp_path) == ["step-00000001", "step-00000002"]
    assert run_steps(tmp_path, 4) == [3, 4]


def test_a_directory_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ss.SamestepError, match="cannot write to"):
        run_steps(tmp_path / "file" / "run", 1)


def test_ranks_with_different_directories_are_refused(ranks, tmp_path):
    errors = ranks.errors(2, lambda: run_steps(tmp_path / str(tagging.rank()), 1))
    assert all("shared file system" in str(error) for error in errors)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_one_host_name_and_one_path_on_separate_disks_are_refused(ranks, tmp_path):
    def as_in_a_container():
        (own := tmp_path / str(tagging.rank())).mkdir()
        with contextlib.chdir(own):
            run_steps("/proc/self/cwd/run", 1, name=pytest.fail)

    assert all("shared file system" in str(error) for error in ranks.errors(2, as_in_a_container))


@pytest.mark.parametrize("name", ["../up", "", ".hidden", "step-00000009", 5])
def test_bad_names(tmp_path, name):
    with pytest.raises(ss.SamestepError, match="name"):
        run_steps(tmp_path, 1, name=lambda _: name)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_any_plain_state_comes_back_and_nothing_is_unpickled(tmp_path, monkeypatch):
    base = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "tied": [base, base],
        "views": [base.T, base[1], base[0, 0]],
        "kinds": [base.bfloat16(), base > 4, base.cdouble() * 1j, base[:0], base.to_sparse()],
        "array": np.arange(6, dtype=np.uint32).reshape(2, 3),
    }
    plain = {
        "numbers": [1, 2**80, 0.1, -math.inf, True, None, np.float32(0.1), np.int64(3), "é"],
        "containers": [(1, [2]), {3: 4, (5,): 6}, {7}, collections.Counter([1, 1]), {"$float": 1}],
        "others": [b"\0\xff", torch.float16, torch.Size([2]), Path("a"), collections.deque([1], 3)],
    }
    run_steps(tmp_path, 1, state={"tensors": Holder(tensors), "plain": Holder(plain)})
    for function in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, function, None)
    state = {"tensors": Holder(), "plain": Holder()}
    run_steps(tmp_path, 1, state=state)
    assert repr(state["plain"].state) == repr(plain)
    assert_close(state["tensors"].state, tensors, tolerance=0)
    files = (tmp_path / "checkpoints/step-00000001").iterdir()
    assert {path.suffix for path in files} == {".json", ".safetensors"}


def test_a_dict_in_state_is_restored_in_place(tmp_path):
    saved = {"best": 0.5, "history": [1, 2], "ema": ([torch.ones(2)], np.ones(1)), "seen": {3}}
    run_steps(tmp_path, 1, state={"loop": saved})
    history, shadow, array, seen = [], torch.zeros(2), np.zeros(1), set()
    fresh = {"best": math.inf, "history": history, "ema": ([shadow], array), "seen": seen}
    run_steps(tmp_path, 2, state={"loop": fresh})
    assert (fresh["best"], history, shadow.tolist(), array[0], seen) == (
        0.5,
        [1, 2],
        [1, 1],
        1,
        {3},
    )


def test_state_that_cannot_be_saved_is_refused_before_training(tmp_path):
    with pytest.raises(ss.SamestepError, match="`odd/ratio` is a Fraction"):
        run_steps(tmp_path, 1, state={"odd": Holder({"ratio": Fraction(1, 3)})}, name=pytest.fail)


def test_every_rank_starts_from_the_state_of_rank_zero(ranks):
    def start():
        holder = Holder({"shadow": torch.full((2,), tagging.rank())})
        with ss.Run(ss.Plan(1, batch_size=1, steps=1), [0], state={"ema": holder}, progress=False):
            return holder.state["shadow"].tolist()

    assert ranks(2, start) == [[0, 0]] * 2


def test_load_weights_by_key_into_any_wrapper_and_precision(ranks, tmp_path):
    model = reference.tagger(seed=1)
    ema = AveragedModel(reference.tagger(seed=2))
    state = {"net": ss.Learner(model, reference.sgd(model)), "ema": ema}
    with ss.Run(ss.Plan(1, batch_size=1, steps=1), [0], state=state, directory=tmp_path) as run:
        list(run)

    def load(wrapper, **options):
        fresh = reference.tagger().float()
        ss.load_weights(tagging.wrap(fresh, wrapper), tmp_path, **options)
        return tagging.full_state(fresh)

    assert_close(ranks(3, load, "fsdp"), [model.float().state_dict()] * 3, tolerance=0)
    assert_close(load("dp", key="ema"), ema.module.float().state_dict(), tolerance=0)
    for options, message in [({"key": "x"}, r"\['net', 'ema'\]"), ({"checkpoint": 2}, "only")]:
        with pytest.raises(ss.SamestepError, match=message):
            load("plain", **options)
    with pytest.raises(ss.SamestepError, match="`weight` is not in the checkpoint"):
        ss.load_weights(nn.Linear(1, 1), tmp_path)
    with pytest.raises(ss.SamestepError, match="no checkpoint in"):
        ss.load_weights(model, tmp_path / "absent")
