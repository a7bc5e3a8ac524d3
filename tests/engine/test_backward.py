import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from samestep import Mean
from tests import reference, tagging
from tests.reference import assert_close
from tests.tagging import rank

DATA = reference.sentences(9)


class Scalar(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    def forward(self, items):
        return self.w * torch.tensor(items)


def scalar_gradient(shares, make_loss, **options):
    model = Scalar()
    ss.backward(model, shares[rank()], lambda batch: make_loss(model, batch), **options)
    return model.w.grad.item()


def test_unequal_micro_batches():
    assert scalar_gradient([[[4], [0, 0, 0]]], lambda model, x: Mean(model(x))) == 1


def test_class_weights():
    batches = [([4], [3]), ([0], [1])]
    assert scalar_gradient([batches], lambda model, b: Mean(model(b[0]), weight=b[1])) == 3


@pytest.mark.parametrize("counts", [None, lambda batch: [len(items) for items in batch]])
def test_two_terms_keep_their_own_denominators(ranks, counts):
    shares = [[([4], [2, 2, 2])], [([0, 0, 0], [6])]]

    def loss(model, batch):
        return Mean(model(batch[0])) + Mean(model(batch[1]))

    assert ranks(2, scalar_gradient, shares, loss, counts=counts) == [4, 4]


def by_hand(model, batch):
    mask = torch.tensor(batch[1])
    return Mean.from_mean((model(batch[0]) * mask).sum() / mask.sum(), mask.sum())


@pytest.mark.parametrize("loss", [lambda model, b: Mean(model(b[0]), where=b[1]), by_hand])
def test_a_fully_masked_rank(ranks, loss):
    shares = [[([7, 7], [False, False])], [([2, 4], [True, True])]]
    assert ranks(2, scalar_gradient, shares, loss) == [3, 3]


class Far(torch.Tensor):
    """Takes the path of a count on a GPU, which the host does not wait for."""

    is_cpu = False


def test_an_unread_count_of_zero_costs_one_more_pass_and_only_once(ranks):
    def compute():
        model, calls, gradients = Scalar(), [], []

        def loss(batch):
            calls[-1] += 1
            count = torch.tensor(sum(batch[1]))
            mean = (model(batch[0]) * torch.tensor(batch[1])).sum() / count
            return Mean.from_mean(mean, count.as_subclass(Far))

        for mask in ([1, 0], [0, 0], [0, 0]):
            calls.append(0)
            result = ss.backward(model, [[([9, 7], mask), ([2, 4], [1, 1])][rank()]], loss)
            gradients.append((result["loss"], model.w.grad.item()))
        return calls, gradients

    assert ranks(2, compute) == [([1, 2, 1], [(5, 5), (3, 3), (3, 3)])] * 2


def whole_gradients():
    model = reference.tagger()
    loss = reference.whole_loss(model, DATA)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("wrapper", "shares"),
    [
        ("plain", [[], [[0, 2], [3], [1, 4, 5]], [[6, 7, 8]]]),
        ("ddp", [[], [[0, 2], [3], [1, 4, 5]], [[6, 7, 8]]]),
        ("fsdp", [[[3]], [[0, 2], [1], [4, 5]], [[6, 7, 8]]]),
    ],
)
def test_any_shares_give_the_whole_gradient(ranks, wrapper, shares):
    def compute():
        model = reference.tagger()
        wrapped = tagging.wrap(model, wrapper)
        batches = [reference.pad([DATA[i] for i in piece]) for piece in shares[rank()]]
        for _ in range(2):  # The second call replaces the first one's gradient.
            result = ss.backward(wrapped, iter(batches), tagging.token_loss(wrapped))
        found = {name: parameter.grad for name, parameter in model.named_parameters()}
        whole = {n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in found.items()}
        return result["loss"], whole

    assert whole_gradients()[1]["idle"] is None
    for actual in ranks(3, compute):
        assert_close(actual, whole_gradients())


def test_a_ddp_wrapper_that_has_trained_and_has_buffers_survives_an_empty_rank(ranks):
    def compute():
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        )
        model(torch.randn(4, 2)).sum().backward()
        ss.backward(model, [torch.randn(4, 2)] * rank(), lambda x: Mean(model(x) ** 3))
        return model.state_dict(), model.module[0].weight.grad

    first, second = ranks(2, compute)
    assert first[0]["module.1.num_batches_tracked"] == 2
    assert_close(first, second, tolerance=0)


@pytest.mark.parametrize("transport", ["gloo"], indirect=True)
@pytest.mark.parametrize(("width", "reductions"), [(10, 0), (20_000, 2)])
def test_gradients_cross_processes_once_a_step(ranks, transport, width, reductions):
    """Small ones travel with the ranks' one message. Others leave before it, in two halves."""

    def collectives():
        model = tagging.wrap(nn.Linear(4, width), "ddp")
        for _ in range(2):  # Steps that are powers of two also compare the ranks' weights.
            ss.backward(model, torch.ones(5, 4).split(1), lambda x: Mean(model(x)))
        with torch.profiler.profile() as profile:
            ss.backward(model, torch.ones(5, 4).split(1), lambda x: Mean(model(x)))
        return [event.name for event in profile.events() if event.name.startswith("c10d::")]

    assert ranks(2, collectives) == [["c10d::allreduce_"] * reductions + ["c10d::allgather_"]] * 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    model, x = nn.Linear(2, 1).double(), torch.randn(5, 2).double()
    expected = torch.autograd.grad(model(x).square().mean(), model.weight)[0]

    def loss(batch):
        return Mean(checkpoint(model, batch.requires_grad_(), use_reentrant=reentrant).square())

    ss.backward(model, x.split(2), loss)
    assert_close(model.weight.grad, expected)


def test_sparse_gradients_stay_sparse(ranks):
    def compute(shares):
        torch.manual_seed(0)
        model = nn.Embedding(6, 2, sparse=True).double()
        ss.backward(model, map(torch.tensor, shares[rank()]), lambda ids: Mean(model(ids) ** 2))
        return model.weight.grad.coalesce().indices().tolist(), model.weight.grad.to_dense(), model

    for rows, gradient, model in ranks(3, compute, [[[1, 1], [4]], [], [[4, 5]]]):
        dense = model.weight.detach().requires_grad_()
        assert rows == [[1, 4, 5]]
        assert_close(
            gradient, torch.autograd.grad(dense[[1, 1, 4, 4, 5]].square().mean(), dense)[0]
        )


def test_spectral_norm_iterates_once_a_step():
    def gradient(rows):
        torch.manual_seed(0)
        old = nn.utils.spectral_norm(nn.Linear(4, 4))
        model = nn.Sequential(
            old, nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        ).double()
        x = torch.randn(6, 4).double()
        if rows:
            ss.backward(model, x.split(rows), lambda batch: Mean(model(batch) ** 2))
        else:
            model(x).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert_close(gradient(2), gradient(None))


def test_a_scaler_gets_the_scaled_gradient_also_on_an_empty_rank(ranks):
    def step():
        torch.manual_seed(0)
        model, x = nn.Linear(3, 400), torch.randn(300, 3)
        exact = torch.autograd.grad(model(x).square().mean(), model.bias)[0]
        expected = model.bias.detach() - exact
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")

        def loss(batch):
            with torch.autocast("cpu", torch.float16):
                return Mean(model(batch).square())

        ss.backward(model, x.split(128)[: 3 * rank()], loss, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        return ((model.bias - expected).norm() / exact.norm()).item(), scaler.get_scale()

    for error, scale in ranks(2, step):
        assert error < 2e-3
        assert scale == 2.0**16


@pytest.mark.parametrize("scaled", [False, True])
def test_no_targets_make_no_update(scaled):
    model = Scalar().float()
    optimizer, scaler = (
        torch.optim.AdamW(model.parameters()),
        torch.amp.GradScaler("cpu", enabled=scaled),
    )
    with pytest.warns(ss.SamestepWarning, match="no targets"):
        result = ss.backward(model, [[1.0]], lambda x: Mean(model(x), where=[0]), scaler=scaler)
    scaler.step(optimizer)
    assert math.isnan(result["loss"])
    assert model.w.item() == 1


def test_the_users_random_stream_advances_as_in_a_plain_loop():
    model = nn.Linear(2, 2)

    def loss(x):
        hidden = nn.functional.dropout(model(x))
        return Mean(hidden) + Mean(hidden, where=hidden != 0)

    torch.manual_seed(1)
    ss.backward(model, [torch.ones(3, 2)] * 2, loss)
    after = torch.rand(1)
    torch.manual_seed(1)
    loss(torch.ones(3, 2)), loss(torch.ones(3, 2))
    assert torch.rand(1) == after


@pytest.mark.parametrize("trained_too", [True, False])
def test_parameters_outside_the_model_are_left_alone(trained_too):
    model, other = Scalar(), Scalar()
    if trained_too:
        ss.backward(other, [[5.0]], lambda x: Mean(other(x)))
    with contextlib.nullcontext() if trained_too else pytest.warns(match="outside the model"):
        for _ in range(3):
            ss.backward(model, [[1.0], [3.0]], lambda x: Mean(model(x) * other.w))
    assert model.w.grad == 2
    assert other.w.grad == (5 if trained_too else None)


@pytest.mark.parametrize("feature", ["static_graph", "hook"])
def test_a_ddp_wrapper_that_would_change_the_reduction_is_refused(ranks, feature):
    def compute():
        model = nn.parallel.DistributedDataParallel(
            Scalar(), static_graph=feature == "static_graph"
        )
        if feature == "hook":
            model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        ss.backward(model, [[1.0]], lambda x: Mean(model(x)))

    assert all(feature in str(error) for error in ranks.errors(2, compute))


def test_fsdp_needs_a_micro_batch_on_every_rank(ranks):
    def compute():
        model = tagging.wrap(reference.tagger(), "fsdp")
        ss.backward(model, [reference.pad(DATA)] * rank(), tagging.token_loss(model))

    assert all("Rank 0 passed no micro-batch" in str(error) for error in ranks.errors(2, compute))


@pytest.mark.parametrize(
    ("batches", "message"), [([], "No rank passed"), (torch.ones(2), "single batch")]
)
def test_bad_micro_batches(batches, message):
    with pytest.raises(ss.SamestepError, match=message):
        scalar_gradient([batches], lambda model, x: Mean(model(x)))


def test_a_plain_leaf_outside_the_model_gets_no_provisional_gradient():
    model, temperature = Scalar(), torch.ones((), requires_grad=True)
    ss.backward(model, [[1.0], [3.0]], lambda x: Mean(model(x) * temperature))
    with pytest.warns(ss.SamestepWarning, match="outside the model"):
        ss.backward(model, [[1.0], [3.0]], lambda x: Mean(model(x) * temperature))
    assert temperature.grad is None


def test_a_parameter_of_combine_alone_gets_its_gradient_from_outside_the_model(ranks):
    def compute():
        model, temperature = Scalar(), nn.Parameter(torch.ones(()))
        loss = ss.Joint(model, lambda rows: (rows * temperature).prod())
        for _ in range(2):
            ss.backward(model, [[2.0, 3.0]] if rank() else [[5.0]], loss)
        return temperature.grad.item(), model.w.grad.item()

    assert ranks(2, compute) == [(90, 90)] * 2


def test_gradients_that_share_memory_are_kept_apart():
    model = nn.ParameterList([torch.zeros(3), torch.zeros(3)])

    def loss(x):
        return Mean(x * (model[0].view(3, 1) + model[1].view(3, 1)).sum(1))

    ss.backward(model, torch.ones(5, 3).split(3), loss)
    assert_close([parameter.grad for parameter in model], [torch.ones(3) / 3] * 2, tolerance=1e-7)


def test_gradients_that_overlap_in_part_are_kept_apart():
    model = nn.ParameterList([torch.zeros(size) for size in (2, 4, 3, 3)])

    def loss(x):
        return Mean((x * (torch.cat([*model][:2]) + torch.cat([*model][2:]))).sum(1))

    data = torch.arange(30.0).view(5, 6)
    ss.backward(model, data.split(3), loss)
    gradients = torch.cat([parameter.grad for parameter in model])
    assert_close(gradients, data.mean(0).repeat(2), tolerance=1e-6)


def test_a_parameter_that_only_masked_samples_use_gets_zero_as_in_the_whole_batch():
    model = nn.ModuleList([Scalar(), Scalar()])
    batches = [(0, [2.0], [True]), (1, [4.0], [False])]
    ss.backward(model, batches, lambda batch: by_hand(model[batch[0]], batch[1:]))
    assert [parameter.grad for parameter in model.parameters()] == [2, 0]


def test_a_frozen_parameter_loses_its_last_gradient():
    model = nn.Linear(1, 1)
    for _ in range(2):
        ss.backward(model, [torch.ones(1, 1)], lambda x: Mean(model(x)))
        model.bias.requires_grad_(False)
    assert model.bias.grad is None


@pytest.mark.parametrize("processes", [1, 3])
def test_a_parameter_that_the_loss_unfreezes_gets_the_steps_gradient(ranks, processes):
    """The third rank has no samples, so its loss never runs."""

    def compute():
        model = nn.Linear(1, 1, bias=True).double()
        nn.init.ones_(model.weight).requires_grad_(False)
        nn.init.ones_(model.bias)

        def loss(x):
            model.weight.requires_grad_()
            return Mean(model(x))

        batches = torch.tensor([[1.0], [2.0], [6.0]], dtype=torch.float64).split(2)
        ss.backward(model, batches[rank() :: processes], loss)
        return model.weight.grad.item(), model.bias.grad.item()

    assert ranks(processes, compute) == [pytest.approx((3, 1), abs=1e-14)] * processes


@pytest.mark.parametrize("processes", [1, 2])
def test_a_conjugated_parameter_gets_the_whole_batchs_gradient(ranks, processes):
    def compute():
        torch.manual_seed(0)
        model = nn.ParameterList([torch.randn(4, dtype=torch.complex128)])
        data = torch.randn(6, 4, dtype=torch.complex128)

        def values(x):
            return (x @ model[0].conj()).abs()

        [expected] = torch.autograd.grad(values(data).mean(), model[0])
        ss.backward(model, data.split(4)[rank() :: processes], lambda x: Mean(values(x)))
        return (model[0].grad - expected).abs().max()

    assert max(ranks(processes, compute)) < 1e-14


def test_ranks_with_different_weights_are_refused(ranks):
    def compute():
        model = reference.tagger(seed=rank())
        ss.backward(model, [reference.pad(DATA)], tagging.token_loss(model))

    assert all("weights differ" in str(error) for error in ranks.errors(2, compute))


def test_a_sparse_buffer_is_left_alone(ranks):
    def compute():
        model = Scalar()
        model.register_buffer("adjacency", torch.eye(2).to_sparse())
        return ss.backward(model, [[1.0 + rank()]], lambda x: Mean(model(x)))["loss"]

    assert ranks(2, compute) == [1.5, 1.5]


def test_fsdp_leaves_no_gradient_on_the_head_of_an_empty_term(ranks):
    class TwoHeads(nn.Sequential):
        def forward(self, x):
            return self[0](x) + 0, self[1](x) + 0

    def compute():
        from torch.distributed.fsdp import fully_shard

        model = TwoHeads(nn.Linear(2, 2), nn.Linear(2, 2))
        fully_shard(model[1])
        fully_shard(model)

        def loss(x):
            first, second = model(x)
            return Mean(first) + Mean(second, where=x < 0)

        ss.backward(model, [torch.ones(1, 2)] * (1 + rank()), loss)
        return [parameter.grad is None for parameter in model.parameters()]

    assert ranks(2, compute) == [[False, False, True, True]] * 2


def test_fsdp_keeps_apart_heads_of_one_shape_that_different_ranks_use(ranks):
    class Heads(nn.Sequential):
        def forward(self, x):
            return self[rank()](x) + 0

    def compute():
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(Heads(*(nn.Linear(1, 2, bias=False) for _ in range(2))))
        ss.backward(model, [torch.tensor([[4.0 + 4 * rank()]])], lambda x: Mean(model(x)))
        return [head.weight.grad.full_tensor().flatten().tolist() for head in model]

    assert ranks(2, compute) == [[[1, 1], [2, 2]]] * 2


@pytest.mark.parametrize("channels", [2, 256])
def test_a_gradient_keeps_its_parameters_strides(ranks, transport, channels):
    """Fused optimizers walk a parameter and its gradient in memory order."""

    def compute():
        torch.manual_seed(0)
        model = nn.Conv2d(8, channels, 3).double().to(memory_format=torch.channels_last)
        x = torch.randn(4, 8, 5, 5).double()
        [expected] = torch.autograd.grad(model(x).square().mean(), model.weight)
        ss.backward(model, [x[rank() :: 2]], lambda x: Mean(model(x) ** 2))
        assert model.weight.grad.stride() == model.weight.stride()
        assert_close(model.weight.grad, expected)

    ranks(2, compute)


def test_the_bits_do_not_depend_on_earlier_calls():
    torch.manual_seed(0)
    model, x, gradients = nn.Linear(30, 10), torch.randn(7, 30), []
    for rows in (7, 7, 3, 7):
        ss.backward(model, [x[:rows]], lambda x: Mean(model(x) ** 2))
        gradients.append(model.weight.grad)
    assert torch.equal(gradients[0], gradients[1])
    assert torch.equal(gradients[0], gradients[3])
