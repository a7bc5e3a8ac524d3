"""Hybrid sharding and tensor parallelism on four ranks, against one process."""

from functools import cache

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep import Mean
from tests.reference import assert_close

GENERATOR = torch.Generator().manual_seed(0)
DATA = [(torch.randint(11, (4,), generator=GENERATOR), n % 3) for n in range(19)]
PLAN = ss.Plan(len(DATA), batch_size=6, steps=4)
WIDTH, HEAD = 8, 2


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.norm = rate, nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        layers = self.query, self.key, self.value
        heads = [layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in layers]
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.rate * self.training)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.rate, self.training)
        hidden = F.dropout(self.up(self.norm(x)).tanh(), self.rate, self.training)
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.embed, self.block = nn.Embedding(11, WIDTH), Block(rate)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)).mean(1))


def mesh_of(**sizes):
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split(model, mesh, *, along_sequence=False):
    from torch.distributed.tensor import Replicate, Shard, parallel

    styles = {name: parallel.ColwiseParallel() for name in ("query", "key", "value", "up")}
    styles |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
    if along_sequence:
        from_whole = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
        parallel.parallelize_module(
            model.block.norm, mesh, parallel.PrepareModuleInput(**from_whole)
        )
        styles["norm"] = parallel.SequenceParallel()
        styles["up"] = parallel.ColwiseParallel(input_layouts=Shard(1))
    parallel.parallelize_module(model.block, mesh, styles)


def shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def spread(model, kind):
    if kind == "hybrid":
        shard(model, mesh := mesh_of(replicate=2, shard=2))
    elif kind == "tensor":
        split(model, mesh := mesh_of(tp=4))
    elif kind != "whole":
        split(model, (mesh := mesh_of(dp=2, tp=2))["tp"], along_sequence="sequence" in kind)
        if "sharded" in kind:
            shard(model, mesh["dp"])
    return None if kind == "whole" else mesh


def loss_of(model):
    return lambda batch: Mean(F.cross_entropy(model(batch[0]), batch[1], reduction="none"))


def whole(model):
    state = model.state_dict()
    return {n: v.full_tensor() if hasattr(v, "full_tensor") else v for n, v in state.items()}


def train(kind, rate=0.2, *, stop=None, names_mesh=True, **options):
    torch.manual_seed(0)
    model = Model(rate).double()
    mesh = spread(model, kind)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3, foreach=False)
    learner, norms = ss.Learner(model, optimizer, clip_norm=0.3), []
    options = {"micro_batch": 2, "progress": False, "mesh": mesh if names_mesh else None} | options
    with ss.Run(PLAN, DATA, state={"net": learner}, **options) as run:
        for step in run:
            norms.append(step.update(learner, loss_of(model))["grad_norm"])
            if step.number == stop:
                step.save()
                break
        found = run.evaluate(DATA, loss_of(model))
        assert run.audits == {"net": "passed"}
    assert found.counts["loss"] == len(DATA)
    return whole(model), norms[-2:], found["loss"]


@cache
def one_process():
    found = train("whole", micro_batch=6)
    assert min(found[1]) > 0.3, "it must clip"
    return found


KINDS = ["hybrid", "tensor", "tensor, replicated", "tensor, sharded", "sequence, replicated"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_mesh_takes_the_steps_of_one_process(ranks, kind):
    for found in ranks(4, train, kind, names_mesh=kind != "tensor, replicated"):
        assert_close(found, one_process(), 1e-10)


@pytest.mark.parametrize(
    ("first", "then"), [("tensor, sharded", "hybrid"), ("tensor, replicated", "tensor, sharded")]
)
def test_a_run_resumes_onto_another_mesh(ranks, tmp_path, first, then):
    ranks(4, train, first, stop=2, directory=tmp_path)
    assert_close(ranks(4, train, then, directory=tmp_path)[3], one_process(), 1e-10)
    ss.load_weights(model := Model(0).double(), tmp_path)
    assert_close(model.state_dict(), one_process()[0], 1e-10)


@pytest.mark.parametrize("kind", ["hybrid", "tensor, replicated", "tensor, sharded"])
def test_replicas_that_were_made_unlike_start_alike(ranks, kind):
    def run():
        torch.manual_seed(dist.get_rank())
        spread(model := Model(0), kind)
        with ss.Run(PLAN, DATA, state={"net": model}, progress=False):
            return whole(model)

    first, *others = ranks(4, run)
    assert_close(others, [first] * 3, 0)


def test_backward_and_evaluate_find_the_mesh(ranks):
    def run(kind, shares):
        torch.manual_seed(0)
        spread(model := Model(0).double(), kind)
        batch = torch.utils.data.default_collate(DATA[shares()])
        found = ss.backward(model, [batch], loss_of(model))
        return found["loss"], found["grad_norm"], ss.evaluate(model, DATA, loss_of(model))["loss"]

    expected = run("whole", lambda: slice(None))
    for found in ranks(4, run, "tensor, replicated", lambda: slice(dist.get_rank() // 2, None, 2)):
        assert_close(found, expected)
    for error in ranks.errors(4, run, "tensor", lambda: slice(dist.get_rank() * 4, None, 99)):
        assert "hold parts of one replica" in str(error)


def test_what_cannot_be_supported_is_refused(ranks):
    def run():
        with pytest.raises(ValueError, match="pipeline parallelism is not supported"):
            ss.Run(PLAN, DATA, mesh=mesh_of(pp=2, dp=2))
        shard(model := Model(0), mesh_of(stage=2, dp=2)["dp"])
        with pytest.raises(ValueError, match="do not cover the 4 processes"):
            ss.Run(PLAN, DATA, state={"net": model})
        with pytest.raises(ValueError, match="tensor parallelism"):
            train("tensor", bitwise=True)
        with pytest.raises(ValueError, match="DeviceMesh"):
            train("whole", mesh=4)

    ranks(4, run)


def test_noise_of_an_unknown_split_stops(ranks):
    def run():
        spread(model := Model(0), "tensor")
        model.block.down.register_forward_pre_hook(
            lambda _, inputs: inputs[0] * torch.rand(len(inputs[0]), 1, 4), prepend=True
        )
        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
        with ss.Run(PLAN, DATA, state={"net": learner}, micro_batch=2) as run:
            next(iter(run)).update(learner, loss_of(model))

    for error in ranks.errors(4, run):
        assert "tensor parallelism has split" in str(error)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 16), nn.RMSNorm(2), nn.Linear(16, 4)

    def forward(self, x):
        return self.down(self.norm(self.up(x).unflatten(-1, (-1, 2))).flatten(1))


def train_heads(styles, loss, sharded=False):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(0)
    model, data = Heads().double(), torch.randn(7, 4).double()
    if styles:
        parallel.parallelize_module(model, (mesh := mesh_of(dp=2, tp=2))["tp"], styles(parallel))
    if sharded:
        fully_shard(model, mesh=mesh["dp"] if styles else None)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1, foreach=False))
    plan = ss.Plan(7, batch_size=7, epochs=2)
    with ss.Run(plan, data, state={"net": learner}, micro_batch=3, progress=False) as run:
        results = [dict(step.update(learner, lambda x: loss(model, x))) for step in run]
    return whole(model), results


@pytest.mark.parametrize("sharded", [False, True])
def test_a_parameter_on_split_activations_stops_until_it_is_in_the_plan(ranks, sharded):
    def loss(model, x):
        return Mean(model(x) ** 2)

    def linears(parallel):
        return {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}

    def with_norm(parallel):
        style = parallel.SequenceParallel(sequence_dim=1, use_local_output=True)
        return linears(parallel) | {"norm": style}

    for error in ranks.errors(4, train_heads, linears, loss, sharded):
        assert "Step 1" in str(error)
        assert "a copy of `norm.weight`," in str(error)
    assert_close(ranks(4, train_heads, with_norm, loss, sharded)[3], train_heads(None, loss))


def test_terms_take_a_dtensor_whole(ranks):
    def loss(model, x):
        out = model.up(x)
        mean = Mean(out**2, where=x[:, :1] > 0)
        return {"loss": mean, "sum": ss.Sum(out), "rows": ss.Collect(out)}

    def styles(parallel):
        return {"up": parallel.ColwiseParallel(use_local_output=False)}

    assert_close(ranks(4, train_heads, styles, loss)[3], train_heads(None, loss))


def test_a_penalty_on_sharded_weights_stops(ranks):
    def loss(model, x):
        penalty = Mean.from_mean(model.up.weight.square().sum(), len(x))
        return penalty + Mean(model(x).square().sum(1))

    for error in ranks.errors(2, train_heads, None, loss, True):
        assert "outside its module's forward pass" in str(error)
