"""With `norm_group`, any layout equals a plain loop that runs the groups one by one."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import samestep as ss
from tests import front_ends, tagging
from tests.engine import norm_models as models
from tests.engine.norm_models import GROUP, MODELS, Net, data, plain_loop
from tests.reference import assert_close

ROWS = data()


def plan_of(rows=ROWS, **options):
    usual = {"batch_size": 12, "epochs": 1, "shuffle": False, "norm_group": GROUP}
    return ss.Plan(len(rows), **usual | options)


def train(model, plan=None, rows=ROWS, *, loss=None, before=lambda number: 0, **options):
    learner = ss.Learner(model, Net.make_optimizer(model))
    loss = loss or (lambda batch: ss.Mean.from_mean(model(batch), len(batch)))
    with ss.Run(plan or plan_of(), rows, state={"net": learner}, progress=False, **options) as run:
        for step in run:
            before(step.number)
            step.update(learner, loss)
    return model.state_dict()


def watched(model):
    """The rows of each call."""
    calls = []
    model.on_call = lambda rows: calls.append(rows)
    return calls


def steps_of(plan):
    return [plan.samples(number) for number in range(1, plan.steps + 1)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("micro_batch", [3, 6, None])
def test_any_cut_equals_the_plain_loop(name, micro_batch):
    model, plan = MODELS[name](), plan_of(shuffle=True)
    calls = watched(model)
    expected = plain_loop(MODELS[name](), ROWS, steps_of(plan))
    assert_close(train(model, plan, micro_batch=micro_batch), expected)
    last = {3: [3, 3, 4], 6: [6, 3, 4], None: [12, 12, 7]}
    assert calls[-3:] == last[micro_batch if name in models.SHARING else 3]


@pytest.mark.parametrize(
    ("processes", "options"),
    [(2, {}), (3, {"micro_batch": 3}), (2, {"audit": False})],
)
def test_several_processes_equal_the_plain_loop(ranks, processes, options):
    expected = {name: plain_loop(make(), ROWS) for name, make in MODELS.items()}
    found = ranks(processes, lambda: {n: train(make(), **options) for n, make in MODELS.items()})
    assert_close(found[0], expected)
    assert_close(found, found[:1] * processes, tolerance=0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_wrappers_and_fillers(ranks, wrapper):
    def compute(name):
        model = MODELS[name]()
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(model.norm), fully_shard(model)
        train(tagging.wrap(model, "ddp") if wrapper == "ddp" else model, micro_batch=6)
        return tagging.full_state(model)

    for name in ("twice", "average", "sequence_first"):
        expected = plain_loop(MODELS[name](), ROWS)
        assert_close(ranks(3, compute, name), [expected] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [False, True])
def test_a_compiled_model_still_compiles(hidden):
    def backend(graph, inputs):
        from torch._dynamo.backends.debugging import aot_eager

        graphs.append(graph)
        return aot_eager(graph, inputs)

    graphs, model = [], MODELS["twice"]()
    torch.compiler.reset()
    compiled = torch.compile(model.forward if hidden else model, backend=backend, fullgraph=True)
    loss = lambda batch: ss.Mean.from_mean(compiled(batch), len(batch))  # noqa: E731
    train(model if hidden else compiled, loss=loss, micro_batch=6)
    assert_close(model.state_dict(), plain_loop(MODELS["twice"](), ROWS))
    assert graphs


def test_autocast():
    def use(norm, hidden):
        with torch.autocast("cpu", torch.bfloat16):
            return norm(hidden.view(-1, 4, 6) @ torch.eye(6)).float()

    model, other = (Net(nn.BatchNorm1d(4), use).float() for _ in range(2))
    calls = watched(model)
    # Powers of two, so that both round their gradients to bfloat16 alike.
    rows = ROWS[:8].float()
    found = train(model, plan_of(rows, norm_group=4), rows)
    assert_close(found, plain_loop(other, rows, size=4), tolerance=1e-6)
    assert calls[-1] == 8


def test_bitwise_ends_on_the_same_bits_with_any_limit(ranks):
    def compute(micro_batch):
        names = ("twice", "average", "sync", "checkpointed", "folded")
        return {n: train(MODELS[n](), micro_batch=micro_batch, bitwise=True) for n in names}

    alone = compute(12)
    assert_close(alone, {name: plain_loop(MODELS[name](), ROWS) for name in alone})
    assert_close(ranks(3, compute, 3), [alone] * 3, tolerance=0)


def failing_above(most):
    def on_call(rows):
        if rows > most:
            raise torch.OutOfMemoryError("out of memory")

    return on_call


@pytest.mark.parametrize("most", [4, 7])
def test_a_retry_for_memory_keeps_the_groups(most):
    model = MODELS["average"]()
    model.last.register_forward_hook(lambda _, __, output: failing_above(most)(len(output)))
    if most == 4:  # The audit's two groups do not fit either.
        found = train(model)
    else:
        with pytest.warns(ss.SamestepWarning, match="`micro_batch=6`"):
            found = train(model)
    assert_close(found, plain_loop(MODELS["average"](), ROWS))


def test_a_group_that_runs_out_of_memory_is_not_split():
    model = MODELS["1d"]()
    model.on_call = failing_above(2)
    with pytest.raises(ss.SamestepError, match="one group of `norm_group=3`"):
        train(model, audit=False)


def test_the_counting_pass_and_joint_move_the_statistics_once(ranks):
    def compute(kind):
        model = MODELS["twice"]()

        def two_means(batch):
            errors = model.encode(batch)[:, 0].square()
            return ss.Mean(errors) + ss.Mean(errors, where=batch[:, 1] > 0)

        loss = two_means if kind == "count" else ss.Joint(model.encode, lambda rows: rows.std())
        return train(model, loss=loss, micro_batch=6)

    for kind in ("count", "joint"):
        model = MODELS["twice"]()
        optimizer = model.make_optimizer(model)
        for rows in ROWS.split(12):
            optimizer.zero_grad()
            out = torch.cat([model.encode(rows[g]) for g in models.groups_of([*range(len(rows))])])
            both = out.square().mean() + out[rows[:, 1] > 0].square().mean()
            (both if kind == "count" else out.std()).backward()
            optimizer.step()
        assert_close([compute(kind), *ranks(2, compute, kind)], [model.state_dict()] * 3)


class Sequences(Net):
    """Its loss ignores padding, but its BatchNorm cannot."""

    def __init__(self, trims=False):
        super().__init__(nn.BatchNorm1d(1), None)
        self.trims = trims

    def forward(self, batch):
        self.on_call(len(batch))
        if self.trims:
            batch = batch[:, : (batch != 0).sum(1).max()]
        values = self.norm(batch[:, None])[:, 0] * (batch != 0)
        return (values.sum(1) - 1).square().mean() / 20


# The first step has no padding, so no trial on its samples could show any.
LENGTHS = [8] * 12 + [8, 2, 3, 2, 3, 4, 5, 8, 2, 3, 3, 2, 4, 4, 4, 8, 2, 2, 2]
SEQUENCES = [row[:length] for row, length in zip(ROWS, LENGTHS, strict=True)]


def pad(samples):
    return pad_sequence(samples, batch_first=True)


@pytest.mark.parametrize("known", [False, True])
def test_a_groups_padded_width_ignores_the_cut(known):
    plan, limit = plan_of(), {"micro_batch": 6}
    if known:
        plan, limit = plan_of(lengths=LENGTHS), {"micro_tokens": 48}
    found = train(Sequences(), plan, SEQUENCES, collate=pad, **limit)
    assert_close(found, plain_loop(Sequences(), SEQUENCES, collate=pad))


def test_nor_does_the_width_that_a_model_trims_its_batch_to():
    rows = pad(SEQUENCES)
    found = train(Sequences(trims=True), rows=rows, micro_batch=6)
    assert_close(found, plain_loop(Sequences(trims=True), rows))


def test_a_call_that_the_audit_has_not_seen_is_not_split_by_its_size(ranks):
    def compute(loop):
        model = MODELS["twice"]()

        def before(number):
            model.use = models.twice if number == 1 else models.two_views

        return loop(model, before)

    expected = compute(lambda model, before: plain_loop(model, ROWS, before=before))
    found = ranks(2, compute, lambda model, before: train(model, before=before))
    assert_close(found, [expected] * 2)


def test_a_layer_that_starts_to_train_later_gets_its_groups():
    first, second = MODELS["twice"](), MODELS["twice"]()
    calls = watched(first)
    found = train(first, before=lambda number: first.norm.train(number > 1))
    assert_close(found, plain_loop(second, ROWS, before=lambda n: second.norm.train(n > 1)))
    assert calls[-1] == 7


def test_a_loss_may_switch_the_layer_on_itself():
    make = lambda: Net(nn.BatchNorm1d(4), lambda norm, x: models.twice(norm.train(), x))  # noqa: E731
    assert_close(train(make().eval(), micro_batch=6), plain_loop(make(), ROWS))


def test_a_layer_with_no_running_statistics_is_evaluated_in_groups(ranks):
    model = MODELS["untracked"]()

    def loss(batch):
        return ss.Mean.from_mean(model(batch), len(batch))

    def evaluate():
        with ss.Run(plan_of(), ROWS, state={"net": model}, progress=False) as run:
            return run.evaluate(ROWS, loss)["loss"]

    groups = models.groups_of([*range(len(ROWS))])
    expected = sum(model(ROWS[group]).item() * len(group) for group in groups) / len(ROWS)
    assert_close([evaluate(), *ranks(2, evaluate)], [expected] * 3)
    with pytest.raises(ss.SamestepError, match="no running statistics"):
        ss.evaluate(model, ROWS, loss, micro_batch=4)


class Renormalised(nn.BatchNorm1d):
    def forward(self, x):
        shift = self.running_mean.clone()[:, None]
        return super().forward(x) + shift


class Uncounted(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, training=self.training)


@pytest.mark.parametrize(
    ("kind", "words"), [(Renormalised, "reads the running"), (Uncounted, "`num_batches_tracked`")]
)
def test_a_layer_with_a_rule_of_its_own_is_right_alone_and_stops_on_two(ranks, kind, words):
    make = lambda: Net(kind(4), models.shaped(6))  # noqa: E731
    assert_close(train(make(), micro_batch=6), plain_loop(make(), ROWS))
    assert all(words in str(error) for error in ranks.errors(2, lambda: train(make())))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.torchscript
def test_a_scripted_layer_is_not_given_the_whole_step(tracks):
    layer = torch.jit.script(nn.BatchNorm1d(4, track_running_stats=tracks))
    with pytest.raises(ss.SamestepError, match="side effect" if tracks else "coupled"):
        train(Net(layer, models.shaped(6)))


class OwnBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.variance = nn.Buffer(torch.zeros(4)), nn.Buffer(torch.ones(4))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mean, self.variance, training=True)


@pytest.mark.parametrize("audit", [True, False])
@pytest.mark.parametrize(("norm_group", "micro_batch"), [(None, 6), (GROUP, 6), (GROUP, None)])
@pytest.mark.parametrize(
    "make", [OwnBuffers, lambda: nn.InstanceNorm1d(4, track_running_stats=True)]
)
def test_other_running_statistics_stop_a_step_that_is_cut(make, norm_group, micro_batch, audit):
    model, plan = Net(make(), models.shaped(6)), plan_of(norm_group=norm_group)
    with pytest.raises(ss.SamestepError, match=r"side effect.*the buffer `norm\."):
        train(model, plan, micro_batch=micro_batch, audit=audit)


@pytest.mark.parametrize("front_end", [front_ends.lightning, front_ends.trainer])
def test_the_adapters_equal_the_plain_loop(ranks, front_end):
    def compute(name, micro_batch):
        model = MODELS[name]()
        front_end(model, ROWS, micro_batch=micro_batch, count=len, norm_group=GROUP)
        return model.state_dict()

    for name in ("1d", "sequence_first"):
        found = [compute(name, 12), *ranks(2, compute, name, 6)]
        assert_close(found, [plain_loop(MODELS[name](), ROWS)] * 3)


@pytest.mark.parametrize(
    ("plan", "limit", "words"),
    [
        ({}, {"micro_batch": 2}, "Pass `micro_batch=3` or more"),
        ({"lengths": LENGTHS}, {"micro_tokens": 23}, "Pass `micro_tokens=24` or more"),
        ({"norm_group": 0}, {}, "`norm_group` is 0"),
        ({"norm_group": 2.5}, {}, "`norm_group` must be a whole number"),
    ],
)
def test_bad_input(plan, limit, words):
    with pytest.raises(ss.SamestepError, match=words):
        train(MODELS["1d"](), plan_of(**plan), **limit)


def test_a_lazy_layer_with_only_buffers_must_have_run():
    with pytest.raises(ss.SamestepError, match="Run one batch"):
        train(Net(nn.LazyBatchNorm1d(affine=False), models.flat))
