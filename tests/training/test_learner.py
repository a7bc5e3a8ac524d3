import math
import resource
import warnings

import psutil
import pytest
import torch
from torch import nn

import samestep as ss
from samestep import Mean
from tests import reference, tagging
from tests.reference import assert_close
from tests.tagging import rank

X = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
PLAN = ss.Plan(12, batch_size=5, epochs=2)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def train(learner, loss, data=X, plan=PLAN, **options):
    options = {"micro_batch": 2, "progress": False, "audit": False} | options
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        return [step.update(learner, loss) for step in run]


def test_several_optimizers_and_schedulers_step_once_an_update():
    def make():
        model = net().double()
        matrices, rest = (
            [p for p in model.parameters() if (p.ndim == 2) == is_2d] for is_2d in (1, 0)
        )
        optimizers = [torch.optim.Adafactor(matrices), torch.optim.AdamW(rest)]
        return (
            model,
            optimizers,
            [torch.optim.lr_scheduler.ExponentialLR(o, 0.9) for o in optimizers],
        )

    model, optimizers, schedulers = make()
    train(
        ss.Learner(model, optimizers, scheduler=schedulers),
        lambda x: Mean(model(x) ** 2),
        X.double(),
    )
    expected, optimizers, schedulers = make()
    for indices in tagging.steps_of(PLAN):
        expected.zero_grad()
        expected(X.double()[indices]).square().mean().backward()
        for each in (*optimizers, *schedulers):
            each.step()
    assert_close(model.state_dict(), expected.state_dict())


def test_each_groups_rate_is_given_as_it_was_used():
    def rates(*groups):
        model = net()
        own = [each | {"params": [p]} for each, p in zip(groups, model.parameters(), strict=False)]
        optimizers = [torch.optim.SGD(part) for part in (own[:2], own[2:]) if part]
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
        learner = ss.Learner(model, optimizers, scheduler=halving)
        second = train(learner, lambda x: Mean(model(x) ** 2))[1]
        return {name: value for name, value in second.items() if name.startswith("lr")}

    assert rates({"lr": 0.5, "name": "all"}) == {"lr": 0.25}
    assert rates({"lr": 0.5}, {"lr": torch.tensor(0.25), "name": "bias"}, {"lr": 0.1}) == {
        "lr": 0.25,
        "lr/0": 0.25,
        "lr/bias": 0.125,
        "lr/2": 0.1,
    }
    twins = rates({"lr": 0.5, "name": "a"}, {"lr": 0.25, "name": "a"})
    assert twins == {"lr": 0.25, "lr/a-0": 0.25, "lr/a-1": 0.125}


def test_lbfgs_gets_its_closure(ranks):
    def fit(ours):
        model = net().double()
        optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
        if ours:
            train(ss.Learner(model, optimizer), lambda x: Mean(model(x) ** 2), X.double())
        for indices in [] if ours else tagging.steps_of(PLAN):

            def closure(indices=indices):
                optimizer.zero_grad()
                loss = model(X.double()[indices]).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)
        return model.state_dict()

    assert_close(ranks(2, fit, True), [fit(False)] * 2)


def test_bf16_runs_under_autocast_and_agrees_with_the_whole_batch(ranks):
    def fit():
        model, dtypes = net(), set()

        def loss(x):
            dtypes.add(model(x).dtype)
            return Mean(model(x).float() ** 2)

        learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0), precision="bf16")
        train(learner, loss, plan=ss.Plan(12, batch_size=12, steps=1))
        return dtypes, model[0].weight.grad

    model = net()
    with torch.autocast("cpu", torch.bfloat16):
        model(X).float().square().mean().backward()
    for dtypes, gradient in ranks(2, fit):
        assert dtypes == {torch.bfloat16}
        assert (gradient - model[0].weight.grad).norm() < 2**-7 * gradient.norm()


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_is_replayed_and_loses_no_step(ranks, fused):
    def fit(precision):
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=fused)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=PLAN.steps)
        learner = ss.Learner(model, optimizer, scheduler=scheduler, precision=precision)
        results = train(learner, lambda x: Mean(500 * model(x).float() ** 2))
        moved = model[0].weight.detach() - net()[0].weight.detach()
        return moved, [r["lr"] for r in results], learner.updates, learner._record.loss_scale.value

    moved, rates, _, _ = fit(None)
    for half_moved, half_rates, updates, scale in ranks(2, fit, "fp16"):
        assert scale < 2**10
        assert (updates, half_rates) == (PLAN.steps, rates)
        assert (half_moved - moved).norm() < 5e-3 * moved.norm()


def test_fp16_does_not_mistake_a_large_denominator_for_an_overflow():
    model = nn.Linear(3, 50_000)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters()), precision="fp16")
    train(learner, lambda x: Mean(model(x).float() ** 2), plan=ss.Plan(12, batch_size=4, steps=1))
    assert (learner.updates, learner._record.loss_scale.value) == (1, 2**16)


def poisoned(model, kind):
    """Sample 7 spoils the loss, or only the gradient."""

    def loss(x):
        bad = (x == X[7]).all(1, keepdim=True)
        values = model(x).float() * torch.where(bad, math.nan, 1.0)
        return Mean(values, where=~bad if kind == "gradient" else None)

    return loss


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("kind", ["loss", "gradient"])
def test_a_non_finite_step_raises_on_all_ranks_naming_its_samples(ranks, kind, precision):
    number = next(n for n in (1, 2, 3) if 7 in PLAN.samples(n))

    def fit():
        model = net()
        learner = ss.Learner(model, torch.optim.SGD(model.parameters()), precision=precision)
        with pytest.raises(FloatingPointError) as caught:
            train(learner, poisoned(model, kind))
        return (
            str(caught.value),
            learner.updates,
            all(p.isfinite().all() for p in model.parameters()),
        )

    for message, updates, finite in ranks(2, fit):
        assert f"Step {number} " in message
        assert str(PLAN.samples(number)) in message
        assert ("`where` masks" in message) == (kind == "gradient")
        assert (updates, finite) == (number - 1, True)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_all_ranks_skip_together_and_restore_buffers(ranks, precision):
    def fit():
        model = nn.Sequential(net(), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        options = {"scheduler": scheduler, "precision": precision, "on_nonfinite": "skip"}
        learner = ss.Learner(model, optimizer, **options)
        train(learner, poisoned(model, "gradient"), micro_batch=None, accept=["BatchNorm"])
        assert learner._record.loss_scale.value > 1
        return learner.updates, scheduler.last_epoch, model[1].num_batches_tracked.item()

    assert ranks(2, fit) == [(4, 4, 4)] * 2


def train_under_a_memory_cap(data, plan, bytes_per_token, **options):
    """The last rank's address space is capped, so a large micro-batch really fails to allocate."""
    honest_loss = tagging.token_loss

    def greedy_loss(model, weights):
        def loss(batch):
            result = honest_loss(model, weights)(batch)
            torch.empty(batch[0].numel() * bytes_per_token, dtype=torch.uint8)
            return result

        return loss

    tagging.train(data, plan, **options | {"directory": None})
    unlimited = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(tagging, "token_loss", greedy_loss)
        if rank() == torch.distributed.get_world_size() - 1:
            cap = psutil.Process().memory_info().vms + 25 * 2**25
            resource.setrlimit(resource.RLIMIT_AS, (cap, unlimited[1]))
        try:
            result = tagging.train(data, plan, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, unlimited)
    return result, [str(each.message) for each in caught if "memory" in str(each.message)]


SENTENCES = reference.sentences(23)


@pytest.mark.parametrize("lengths", [None, reference.lengths_of(SENTENCES)], ids=["rows", "tokens"])
@pytest.mark.parametrize("processes", [1, 2])
def test_running_out_of_memory_halves_the_micro_batch_and_changes_nothing(
    ranks, processes, lengths
):
    plan = ss.Plan(23, batch_size=16, epochs=2, lengths=lengths)
    expected = reference.train(SENTENCES, tagging.steps_of(plan), validation=SENTENCES)
    outcomes = ranks(
        processes, train_under_a_memory_cap, SENTENCES, plan, 2**25, validation=SENTENCES
    )
    assert [len(caught) for _, caught in outcomes] == [1, 0][:processes]
    assert_close([actual for actual, _ in outcomes], [expected] * processes)


@pytest.mark.parametrize(
    ("processes", "bytes_per_token", "options", "message"),
    [
        (2, 2**25, {"bitwise": True, "micro_batch": 8}, "change the bits.*`micro_batch=4`"),
        (2, 2**30, {}, "cannot be cut smaller"),
        (1, 2**25, {"wrapper": "fsdp"}, "Set a smaller `micro_batch`"),
    ],
)
def test_out_of_memory_that_cannot_be_mended_says_what_to_set(
    ranks, processes, bytes_per_token, options, message
):
    def attempt():
        plan = ss.Plan(23, batch_size=16, epochs=1)
        with pytest.raises(RuntimeError, match=message):
            train_under_a_memory_cap(SENTENCES, plan, bytes_per_token, **options)
        return True

    assert all(ranks(processes, attempt))


def sgd(model):
    return torch.optim.SGD(model.parameters())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: ss.Learner(m, sgd(net())), "none of the model's parameters"),
        (lambda m: ss.Learner(m, [sgd(m), sgd(m)]), "held twice"),
        (lambda m: ss.Learner(m, torch.optim.SGD), "Pass a torch optimizer"),
        (lambda m: ss.Learner(sgd(m), m), "Module"),
        (lambda m: ss.Learner(m, sgd(m), clip_norm=0), "positive number"),
        (lambda m: ss.Learner(m, sgd(m), precision="16-mixed"), "'bf16', 'fp16'"),
        (lambda m: ss.Learner(m, sgd(m), on_nonfinite="ignore"), "'raise', 'skip'"),
        (
            lambda m: ss.Learner(m, sgd(m), scheduler=torch.optim.lr_scheduler.StepLR(sgd(m), 1)),
            "another optimizer",
        ),
        (
            lambda m: ss.Learner(
                m, o := sgd(m), scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau(o)
            ),
            "run's `state`",
        ),
    ],
)
def test_bad_learners(make, message):
    with pytest.raises(ss.SamestepError, match=message):
        make(net())


def test_a_loss_that_reaches_no_parameter_is_reported():
    model = net()
    with pytest.warns(ss.SamestepWarning, match="reached none of the parameters"):
        train(ss.Learner(model, sgd(model)), lambda x: Mean(model(x).detach()))
