"""`step.finish`, and `load_weights` in the step that saves."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

import samestep as ss
from tests import tagging


@contextmanager
def counting(directory, steps=9, **options):
    """A run whose bias is the number of updates. Yields it, its model, and the update."""
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 1.0))
    plan, state = ss.Plan(4, batch_size=2, steps=steps), {"net": learner}
    options |= {"state": state, "directory": directory, "progress": False}
    with ss.Run(plan, torch.zeros(4, 1), **options) as run:
        yield run, model, lambda step: step.update(learner, lambda x: ss.Mean(-model(x)))


def bias_in(directory, **options):
    ss.load_weights(model := nn.Linear(1, 1), directory, **options)
    return model.bias.item()


def stop_early(directory, steps=9, breaks=False, finishes=lambda step: step.number == 3):
    made = []
    with counting(directory, steps, keep=directory and 1) as (run, model, update):
        for step in run:
            update(step)
            made.append(step.number)
            if finishes(step):
                step.finish()
                if breaks:
                    break
    return made, model.bias.item()


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("processes", [1, 2])
def test_a_run_that_was_finished_stays_finished(ranks, tmp_path, processes, breaks):
    assert ranks(processes, stop_early, tmp_path, breaks=breaks) == [([1, 2, 3], 3)] * processes
    assert stop_early(tmp_path) == stop_early(tmp_path, steps=20) == ([], 3)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]


def test_finish_ends_a_run_that_has_no_directory():
    assert stop_early(None) == ([1, 2, 3], 3)


def test_finish_on_one_rank_is_an_error_on_all(ranks, tmp_path):
    errors = ranks.errors(2, stop_early, tmp_path, finishes=lambda _: tagging.rank() == 0)
    assert all("every rank" in str(error) for error in errors)


@pytest.mark.parametrize("processes", [1, 2])
def test_load_weights_gives_what_this_step_saved(ranks, tmp_path, processes):
    def load_in_each_step():
        found = []
        with counting(tmp_path, steps=3) as (run, model, update):
            for step in run:
                update(step)
                step.save()
                step.save("best")
                ss.load_weights(model, tmp_path, checkpoint="best")
                found.append(
                    {
                        model.bias.item(),
                        bias_in(tmp_path),
                        bias_in(tmp_path, checkpoint="best"),
                        bias_in(tmp_path, checkpoint=step.number),
                        bias_in(tmp_path / "checkpoints" / "best"),
                    }
                )
        return found

    assert ranks(processes, load_in_each_step) == [[{1}, {2}, {3}]] * processes


def test_load_weights_after_break_gives_what_the_last_step_saved(tmp_path):
    with counting(tmp_path) as (run, model, update):
        for step in run:
            update(step)
            step.save("best")
            if step.number == 2:
                break
        ss.load_weights(model, tmp_path, checkpoint="best")
    assert model.bias.item() == bias_in(tmp_path, checkpoint="best") == 2


def test_load_weights_is_refused_once_the_step_has_moved_on_from_its_save(tmp_path):
    with counting(tmp_path, steps=2) as (run, _, update):
        for step in run:
            step.save("best")
            update(step)
            with pytest.raises(ss.SamestepError, match="changed the weights since its `save`"):
                bias_in(tmp_path, checkpoint="best")


@pytest.mark.parametrize("processes", [1, 2])
def test_load_weights_ranks_this_steps_save_among_the_others(ranks, tmp_path, processes):
    def load_in_each_step():
        found, other = [], nn.Linear(1, 1)
        with counting(tmp_path, steps=5) as (run, _, update):
            for step, value in zip(run, [5, 3, 4, 9, 1], strict=True):
                update(step)
                step.save("best", by=value, keep=2)
                best = ss.load_weights(other, tmp_path / "checkpoints/best")
                assert (best.step, best.path.name) == (other.bias.item(), f"best-{best.step:08d}")
                found.append((best.step, bias_in(tmp_path)))
                assert value == 9 or bias_in(tmp_path, checkpoint=step.number) == step.number
        return found

    expected = [(1, 1), (2, 2), (2, 3), (2, 3), (5, 5)]
    assert ranks(processes, load_in_each_step) == [expected] * processes


def test_a_value_is_not_stored_with_the_weights_of_a_later_update(tmp_path):
    with counting(tmp_path, steps=1) as (run, _, update):
        for step in run:
            step.save("best", by=0)
            with pytest.raises(ss.SamestepError, match="save below the step's last `update`"):
                update(step)
    assert bias_in(tmp_path, checkpoint="best") == 0


def test_a_sharded_model_is_ranked_after_its_evaluation(ranks, tmp_path):
    def train():
        from torch.distributed.fsdp import fully_shard

        model, data = nn.Linear(1, 1), torch.zeros(4, 1)
        nn.init.zeros_(model.bias)
        learner = ss.Learner(fully_shard(model), torch.optim.SGD(model.parameters(), 1.0))
        plan = ss.Plan(4, batch_size=2, steps=3)
        with ss.Run(plan, data, state={"net": learner}, directory=tmp_path, progress=False) as run:
            for step in run:
                step.update(learner, lambda x: ss.Mean(-model(x)))
                distance = run.evaluate(data, lambda x: ss.Mean((model(x) - 2).abs()))["loss"]
                step.save("best", by=distance)
                with torch.no_grad():
                    model(data)  # FSDP then keeps the weights whole, which is no change.

    ranks(2, train)
    assert bias_in(tmp_path, checkpoint="best") == 2


@pytest.mark.parametrize("processes", [1, 2])
def test_a_value_is_not_stored_with_weights_that_were_swapped_back(ranks, tmp_path, processes):
    def swap():
        with counting(tmp_path, steps=2) as (run, model, update):
            for step in run:
                update(step)
                step.save("best", by=-step.number)
                model.bias.data += 1
                if not step.is_last:
                    model.bias.data -= 1

    for error in ranks.errors(processes, swap):
        assert "Step 2 changed the weights after `save" in str(error)
    assert [(each.value, bias_in(each.path)) for each in ss.checkpoints(tmp_path)] == [(-1, 1)]


def test_digits_are_a_step_unless_they_are_a_name(tmp_path):
    with counting(tmp_path, steps=3) as (run, _, update):
        for step in run:
            update(step)
            step.save("1" if step.is_last else None)
            assert bias_in(tmp_path, checkpoint="1") == (3 if step.is_last else 1)
    assert [bias_in(tmp_path, checkpoint=each) for each in ("1", "2", 1)] == [3, 2, 1]


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_on_the_meta_device_is_refused(tmp_path, strict):
    stop_early(tmp_path)
    with pytest.raises(ss.SamestepError, match=r"`weight` is on the meta device.*to_empty"):
        ss.load_weights(nn.Linear(1, 1, device="meta"), tmp_path, strict=strict)


def test_the_best_weights_are_not_saved_again_under_a_worse_value(tmp_path):
    with counting(tmp_path, steps=3) as (run, model, update):
        for step, value in zip(run, [1, 3, 2], strict=True):
            update(step)
            step.save("best", by=value, keep=2)
            if step.is_last:
                with pytest.warns(ss.SamestepWarning, match="that checkpoint is not written"):
                    ss.load_weights(model, tmp_path, checkpoint="best")
    found = [(each.step, each.value, bias_in(each.path)) for each in ss.checkpoints(tmp_path)]
    assert found == [(1, 1, 1), (2, 3, 2), (3, None, 1)]
