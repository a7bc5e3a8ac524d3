"""Parts of a sum that differ between micro-batches, against the same formula on the whole step."""

import pytest
import torch
from torch import nn

import samestep as ss
from samestep import Mean
from tests.reference import assert_close
from tests.tagging import rank

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TASKS = torch.tensor([0, 1, 0, 1, 0, 1, 1, 2, 2, 2, 2, 2])


def named_loop(errors, tasks, mean):
    return sum((1 + t) * mean(errors[tasks == t], name=f"task {t}") for t in tasks.unique())


def named_branches(errors, tasks, mean):
    if (tasks != 2).all():
        first = mean(errors, name="first")
    else:
        first = mean(errors[tasks != 2], name="first")
    return first + mean(errors.sqrt())


def named_part_first(errors, tasks, mean):
    rare = mean(errors[tasks == 2], name="rare") if (tasks == 2).any() else 0
    return rare + mean(errors.sqrt())


def fixed_loop(errors, tasks, mean):
    return sum(mean(errors[tasks == task] * (1 + task)) for task in range(3))


def unnamed_loop(errors, tasks, mean):
    return sum(mean(errors[tasks == task]) for task in tasks.unique())


def skipping_loop(errors, tasks, mean):
    terms = []
    for name, task in {"a": 0, "b": 2}.items():
        if (tasks == task).any():
            terms.append(mean(errors[tasks == task]) * len(name))
    return sum(terms)


def through_a_helper(errors, tasks, mean):
    def of(task):
        return mean(errors[tasks == task])

    return sum([of(task) for task in sorted(set(tasks.tolist()))])


def model_and_loss(terms, mean):
    torch.manual_seed(0)
    model = nn.Linear(3, 1).double()
    return model, lambda batch: terms(model(batch[0])[:, 0] ** 2, batch[1], mean)


def cut(terms, processes=1, **options):
    model, loss = model_and_loss(terms, Mean)
    batches = list(zip(X.split(6), TASKS.split(6), strict=True))[rank() :: processes]
    return ss.backward(model, batches, loss, **options)["loss"], model.weight.grad


def whole(terms):
    model, loss = model_and_loss(terms, lambda values, name=None: values.mean())
    (value := loss((X, TASKS))).backward()
    return value.item(), model.weight.grad


@pytest.mark.parametrize("terms", [named_loop, named_branches, named_part_first, fixed_loop])
def test_named_parts_and_fixed_loops_are_matched(terms):
    assert_close(cut(terms), whole(terms))


def test_ranks_match_them_too(ranks):
    assert_close(ranks(2, cut, named_loop, 2), [whole(named_loop)] * 2)


def test_counts_may_be_declared_by_name():
    def counts(batch):
        return {f"task {task}": (batch[1] == task).sum() for task in batch[1].unique()}

    assert_close(cut(named_loop, counts=counts), whole(named_loop))


@pytest.mark.parametrize("terms", [unnamed_loop, skipping_loop, through_a_helper])
def test_a_loop_that_makes_other_parts_is_refused(terms):
    with pytest.raises(ss.SamestepError, match="name="):
        cut(terms)


def test_two_parts_may_not_share_a_name():
    with pytest.raises(ss.SamestepError, match='named "both"'):
        cut(lambda errors, _, mean: mean(errors, name="both") + mean(errors[:1], name="both"))
