"""Shared files of frozen weights, through resumes and branches."""

import os
import warnings

import pytest
import torch

import samestep as ss
from tests.checkpoint.test_frozen import (
    CHANGES,
    assert_saved,
    copies,
    shared_file,
    train,
    weights,
)
from tests.checkpoint.test_store import flip_a_bit, truncate
from tests.reference import assert_close


@pytest.mark.parametrize("layouts", [(1, 3, 2), (3, 2, 1)])
def test_links_go_on_after_a_resume_on_any_layout(ranks, tmp_path, layouts):
    history = {}
    for processes, until in zip(layouts, (2, 5, 6), strict=True):
        options = {"until": until, "sharded": processes > 1, "seed": len(history)}
        history |= ranks(processes, train, tmp_path, **options)[0]
    assert list(history) == [1, 2, 3, 4, 5, 6]
    assert_saved(tmp_path, history)
    assert copies(tmp_path) == 1


@pytest.mark.parametrize("how", ["tensor", "tensor, sharded"])
def test_under_tensor_parallelism(ranks, tmp_path, how):
    def change(step, model):
        if step.number == 5:
            part = model[1].weight.data.to_local()
            part += torch.distributed.get_rank() % 2  # Rank 0 sees no change.

    history = ranks(4, train, tmp_path, until=2, sharded=how)[0]
    truncate(shared_file(tmp_path, 2))
    history |= ranks(4, train, tmp_path, until=3, sharded=how)[0]
    history |= train(tmp_path, until=4, seed=1)
    assert copies(tmp_path) == 1
    history |= ranks(4, train, tmp_path, change, sharded=how, seed=2)[0]
    assert list(history) == [1, 2, 3, 4, 5, 6]
    assert not history[5]["1.weight"].equal(history[4]["1.weight"])
    assert_saved(tmp_path, history)
    assert_close(history[4], train(tmp_path / "whole", until=4)[4], 1e-5)


@pytest.mark.parametrize("until", [2, 5])
def test_a_change_just_after_a_resume_is_not_missed(ranks, tmp_path, until):
    train(tmp_path, until=until)
    options = {"each_step": lambda _, model: CHANGES["a swap"](model), "until": until + 1}
    assert_saved(tmp_path, ranks(2, train, tmp_path, sharded=True, **options)[0])


def test_a_branch_links_to_its_parent(tmp_path):
    train(tmp_path / "a", until=3)
    history = train(tmp_path / "b", resume_from=tmp_path / "a")
    assert copies(tmp_path) == 1
    (tmp_path / "a").rename(tmp_path / "gone")
    assert_saved(tmp_path / "b", history)


@pytest.mark.parametrize(
    ("before", "after", "damage"), [(1, 1, flip_a_bit), (3, 2, truncate), (2, 1, os.unlink)]
)
def test_a_resume_restores_a_damaged_file_from_the_script(ranks, tmp_path, before, after, damage):
    def resume():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return train(tmp_path, sharded=after > 1), [str(each.message) for each in caught]

    history = ranks(before, train, tmp_path, until=3, sharded=before > 1)[0]
    damage(shared_file(tmp_path, 3))
    with pytest.raises(ss.SamestepError, match="A run restores one as it resumes"):
        weights(tmp_path, 3)
    rest, said = ranks(after, resume)[0]
    assert list(rest) == [4, 5, 6]
    assert any("is restored" in line for line in said)
    assert_saved(tmp_path, history | rest)


def test_other_weights_restore_nothing(ranks, tmp_path):
    train(tmp_path, until=3)
    flip_a_bit(path := shared_file(tmp_path, 3))
    damaged = path.read_bytes()
    for error in ranks.errors(2, train, tmp_path, seed=1):
        assert "No whole checkpoint is left" in str(error)
    assert path.read_bytes() == damaged
    assert len(os.listdir(tmp_path / "checkpoints")) == 3


def test_an_earlier_checkpoint_with_other_frozen_weights_is_used(tmp_path):
    def merge(step, model):
        if step.number == 2:
            model[0].weight.data.add_(torch.ones(()))

    history = train(tmp_path, merge, until=4)
    for path in (tmp_path / "checkpoints/step-00000004").glob("frozen-*"):
        if path.stat().st_size > 400_000:
            flip_a_bit(path)
    with pytest.warns(ss.SamestepWarning) as caught:
        resumed = train(tmp_path, merge, until=4)
    assert "step-00000002 is used instead" in str(caught[0].message)
    assert_close(resumed[4], history[4], 0)


def test_tensors_of_every_form_are_shared_and_restored(tmp_path):
    def run(steps):
        torch.manual_seed(0)
        model, values = (
            torch.nn.Linear(300, 300).bfloat16().requires_grad_(False),
            torch.randn(6, 5),
        )
        forms = [values.T, values[1:, 2], values[:1, 3], values[0, 0], values[:0], values > 0]
        forms += [(values * 1j).conj(), values.to(torch.float8_e5m2fnuz), torch.randn(30_000)]
        for number, form in enumerate(forms):
            model.register_buffer(f"form{number}", form)
        expected = {name: value.clone() for name, value in model.state_dict().items()}
        plan = ss.Plan(1, batch_size=1, steps=steps)
        with ss.Run(plan, [0], state={"net": model}, directory=tmp_path, progress=False) as run:
            for step in run:
                step.save()
        assert repr(dict(model.state_dict())) == repr(expected)

    run(2)
    run(3)
    assert shared_file(tmp_path, 1).samefile(shared_file(tmp_path, 3))
    truncate(shared_file(tmp_path, 3))
    with pytest.warns(ss.SamestepWarning, match="is restored"):
        run(4)
