"""The reduction that starts during the last backward pass, over gloo as between hosts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from samestep import Mean
from samestep.errors import PeerError
from tests.reference import assert_close

WIDTH, CLIP = 72, 0.01
DATA = torch.randn(22, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# The last step of an epoch has one sample, so that ranks are idle.
PLAN = ss.Plan(len(DATA), batch_size=7, epochs=2)


@pytest.fixture(autouse=True)
def over_gloo(ranks):
    ranks.environment = {"SAMESTEP_SHARED_MEMORY": "0"}
    yield
    ranks.environment = {}


class Model(nn.Module):
    def __init__(self, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in range(6))
        self.table = nn.Embedding(2, WIDTH, sparse=True, dtype=dtype)

    def through(self, x, order):
        for index in order:
            x = self.layers[index](x).tanh()
        return x


def plain(model, x, step):
    return model.through(x, range(6))


def by_step(model, x, step):
    """Another order in each step, and layers that are left out."""
    order = torch.randperm(6, generator=torch.Generator().manual_seed(step)).tolist()
    return model.through(x, order[step % 3 :])


def by_sample(model, x, step):
    return torch.stack([model.through(row, [0, 1, 2] if row[0] > 0 else [5, 3]) for row in x])


def repeated(model, x, step):
    """Reentrant checkpointing gives a shared layer its gradient in several parts."""
    x = model.through(x, range(3))
    for _ in range(1 + step // 3):
        x = checkpoint(model.through, x, [3, 4, 5], use_reentrant=True)
    return x


def with_table(model, x, step):
    rows = (x[:, 0] > 0).long()
    return plain(model, x + (model.table(rows) if step % 3 else model.table.weight[rows]), step)


def unfreezing(model, x, step):
    model.layers[0].requires_grad_(step > 3)
    return plain(model, x, step)


def short_of_memory(model, x, step):
    hidden = model.through(x, range(2))
    if step == 3 and len(x) > 1 and dist.is_initialized() and dist.get_rank() == 1:

        def fail(_):
            raise torch.OutOfMemoryError

        hidden.register_hook(fail)
    return model.through(hidden, range(2, 6))


def train(forward, dtype=torch.float64, stop=None, **options):
    model = Model(dtype)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.5), clip_norm=CLIP)
    options = {"micro_batch": 2, "audit": False, "progress": False} | options
    with ss.Run(PLAN, DATA.to(dtype), state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda x, n=step.number: Mean(forward(model, x, n) ** 2))
            if step.number == stop:
                step.save()
                break
    return model.state_dict()


def whole_batches(forward):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(1, PLAN.steps + 1):
        optimizer.zero_grad()
        (forward(model, DATA[PLAN.samples(step)], step) ** 2).mean().backward()
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        norm = sum(each.to_dense().square().sum() for each in gradients).sqrt()
        for each in gradients:
            each.mul_(min(1, CLIP / (norm.item() + 1e-6)))
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("processes", [2, 3])
@pytest.mark.parametrize(
    "forward", [plain, by_step, by_sample, repeated, with_table, unfreezing, short_of_memory]
)
def test_it_equals_whole_batches(ranks, processes, forward):
    first, *others = ranks(processes, train, forward)
    assert_close(first, whole_batches(forward))
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("forward", [plain, by_step, repeated])
def test_no_bit_depends_on_what_was_sent_early(ranks, tmp_path, forward, dtype):
    """A resumed run has no schedule in its first step."""
    ranks(3, train, forward, dtype, stop=5, directory=tmp_path)
    resumed = ranks(3, train, forward, dtype, directory=tmp_path)
    assert_close(resumed[0], ranks(3, train, forward, dtype)[0], 0)


def test_a_gradient_that_the_user_keeps_is_not_overwritten(ranks):
    def run():
        model, kept = Model(), []
        for step in range(4):
            ss.backward(model, [DATA[step:]], lambda x: Mean(plain(model, x, 0) ** 2))
            kept.append((model.layers[5].bias.grad, model.layers[5].bias.grad.clone()))
        return all(torch.equal(*each) for each in kept)

    assert ranks(2, run) == [True, True]


def test_half_is_under_way_at_the_first_layer(ranks):
    def run():
        sent, shares = [], {}

        def watched(model, x, step):
            hidden = model.through(x, [0])
            total = sum(each.nbytes for each in model.parameters())
            hidden.register_hook(lambda _: shares.update({step: sum(sent) / total}))
            sent.clear()
            return model.through(hidden, range(1, 6))

        def all_reduce(tensor, **options):
            sent.append(tensor.nbytes)
            return stock(tensor, **options)

        stock = dist.all_reduce
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_reduce", all_reduce)
            train(watched)
        return shares

    for shares in ranks(2, run):
        assert all(0.5 <= shares[step] < 1 for step in (2, 3, 5, 6, 7)), shares


@pytest.mark.parametrize("place", ["in the loss", "between steps"])
def test_training_goes_on_after_one_rank_has_failed(ranks, place):
    def run():
        model = Model()

        def fail_on_one(now):
            if now == place and dist.get_rank() == 1:
                raise KeyError("on purpose")

        def step(fails):
            def batches():
                fail_on_one(fails and "between steps")
                yield DATA[dist.get_rank() :: 2]

            def loss(x):
                fail_on_one(fails and "in the loss")
                return Mean(plain(model, x, 0) ** 2)

            ss.backward(model, batches(), loss)

        for _ in range(2):
            step(False)
        with pytest.raises((KeyError, PeerError), match="on purpose"):
            step(True)
        step(False)
        return [each.grad for each in model.layers.parameters()]

    model = Model()
    (plain(model, DATA, 0) ** 2).mean().backward()
    for gradients in ranks(2, run):
        assert_close(gradients, [each.grad for each in model.layers.parameters()])
