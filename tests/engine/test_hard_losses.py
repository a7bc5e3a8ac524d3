"""Several denominators, coupled samples and several learners, against whole-batch loops."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

import samestep as ss
from samestep import Joint, Mean, Sum
from tests import tagging
from tests.reference import assert_close

SIZE = 17
PLAN = ss.Plan(SIZE, batch_size=7, epochs=2, lengths=[1 + 37 * (i % 4) for i in range(SIZE)])
_generator = torch.Generator().manual_seed(0)
DATA = [
    (*torch.randn(2, 4, generator=_generator, dtype=torch.float64), index % 6 == 1)
    for index in range(SIZE)
]


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.hidden = nn.Linear(4, 5, dtype=torch.float64)
        self.out = nn.Linear(5, 4, dtype=torch.float64)

    def forward(self, x):
        return self.out(self.hidden(x).tanh())


class Problem(NamedTuple):
    whole: object
    ours: object
    counts: object = None


def detection(model, _):
    def parts(batch):
        out = model(batch[0])
        return (out - batch[1]) ** 2, F.softplus(out[:, 0]), out[:, 1] ** 2 / 50

    def whole(batch):
        boxes, scores, penalty = parts(batch)
        found = boxes[batch[2]].mean() if batch[2].any() else 0
        return found + 0.1 * scores.mean() + penalty.sum()

    def ours(batch):
        boxes, scores, penalty = parts(batch)
        return Mean(boxes, where=batch[2][:, None]) + 0.1 * Mean(scores) + Sum(penalty)

    return Problem(whole, ours)


def declared(model, temperature):
    return detection(model, temperature)._replace(counts=lambda b: (4 * b[2].sum(), len(b[2])))


def coupled(encode, combine):
    return Problem(lambda batch: combine(*encode(batch)), Joint(encode, combine))


def info_nce(model, temperature):
    def combine(left, right):
        logits = F.normalize(left) @ F.normalize(right).T * temperature.exp()
        return F.cross_entropy(logits, torch.arange(len(left)))

    return coupled(lambda batch: model(torch.stack(batch[:2], 1)).unbind(1), combine)


def dice(model, _):
    def combine(predicted, truth):
        # The ramp makes the order of the rows matter.
        ramp = torch.linspace(1, 2, len(truth))[:, None]
        return 1 - 2 * (ramp * predicted * truth).sum() / (predicted.sum() + truth.sum())

    return coupled(lambda batch: (model(batch[0]).sigmoid(), batch[1] > 0), combine)


def setup(problem, wrapper="plain"):
    model, temperature = Net(), nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
    wrapped = tagging.wrap(model, wrapper)
    groups = [{"params": wrapped.parameters()}, {"params": [temperature]}]
    optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.5)
    return model, wrapped, temperature, optimizer, problem(wrapped, temperature)


def batch_of(indices):
    return default_collate([DATA[index] for index in indices])


def whole_loop(problem):
    model, _, temperature, optimizer, problem = setup(problem)
    losses = []
    for indices in tagging.steps_of(PLAN):
        optimizer.zero_grad()
        losses.append(problem.whole(batch_of(indices)))
        losses[-1].backward()
        optimizer.step()
    return model.state_dict(), temperature.item(), [loss.item() for loss in losses]


def run_loop(problem, wrapper="plain", stop_after=None, **options):
    model, wrapped, temperature, optimizer, problem = setup(problem, wrapper)
    learner, losses = ss.Learner(wrapped, optimizer), []
    with ss.Run(
        PLAN, DATA, state={"net": learner}, micro_batch=2, progress=False, **options
    ) as run:
        for step in run:
            losses.append(step.update(learner, problem.ours, counts=problem.counts)["loss"])
            if step.number == stop_after:
                step.save()
                break
    assert run.audits["net"] == "passed"
    return tagging.full_state(model), temperature.item(), losses


PROBLEMS = pytest.mark.parametrize("problem", [detection, declared, info_nce, dice])


@PROBLEMS
@pytest.mark.parametrize(
    ("processes", "wrapper"), [(1, "plain"), (2, "ddp"), (3, "plain"), (3, "fsdp")]
)
def test_run_matches_the_whole_batch(ranks, problem, processes, wrapper):
    for actual in ranks(processes, run_loop, problem, wrapper):
        assert_close(actual, whole_loop(problem))


@PROBLEMS
def test_bitwise_through_a_resume(ranks, tmp_path, problem):
    unbroken = run_loop(problem, bitwise=True)
    assert_close(unbroken, whole_loop(problem))
    start = ranks(3, run_loop, problem, "ddp", 4, bitwise=True, directory=tmp_path)[0]
    *state, losses = ranks(2, run_loop, problem, bitwise=True, directory=tmp_path)[1]
    assert_close((*state, start[2] + losses), unbroken, tolerance=0)


@pytest.mark.parametrize("problem", [detection, declared, info_nce])
def test_backward_matches_the_whole_batch(ranks, problem):
    def own_loop(problem):
        model, wrapped, temperature, optimizer, problem = setup(problem, "ddp")
        everything, losses = nn.ModuleList([wrapped, nn.ParameterList([temperature])]), []
        for indices in tagging.steps_of(PLAN):
            own = indices[tagging.rank() :: 3]
            batches = [batch_of(own[start : start + 2]) for start in range(0, len(own), 2)]
            losses.append(
                ss.backward(everything, batches, problem.ours, counts=problem.counts)["loss"]
            )
            optimizer.step()
        return model.state_dict(), temperature.item(), losses

    for actual in ranks(3, own_loop, problem):
        assert_close(actual, whole_loop(problem))


def calls_by_step(make_loss, counts=None):
    model, calls = Net(), []
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def loss(batch):
        calls[-1] += 1
        return make_loss(model(batch[0]), len(calls))

    plan = ss.Plan(SIZE, batch_size=6, steps=4, tail="carry")
    with ss.Run(
        plan, DATA, state={"n": learner}, micro_batch=2, audit=False, progress=False
    ) as run:
        for step in run:
            calls.append(0)
            step.update(learner, loss, counts=counts)
    return calls


def test_only_several_undeclared_denominators_cost_a_pass():
    assert calls_by_step(lambda out, _: Mean(out, where=out > 0)) == [3] * 4
    assert calls_by_step(lambda out, _: Mean(out[:, 0]) + Mean(out[:, 1])) == [3] * 4
    assert calls_by_step(lambda out, _: Mean(out) + Mean(out[:, 0])) == [6] * 4
    assert calls_by_step(lambda out, n: Mean(out) + (Sum(out) if n == 2 else 0)) == [3, 6, 6, 3]
    counts = lambda batch: [4 * len(batch[0]), len(batch[0])]  # noqa: E731
    assert calls_by_step(lambda out, _: Mean(out) + Mean(out[:, 0]), counts) == [3] * 4


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (lambda b: (4 * b[2].sum(), len(b[2]) + 1), "declared 11 for mean 2 but the loss used 7"),
        (lambda b: len(b[2]), "declared 1 denominator.*has 2"),
        (lambda b: "many", "one number for each"),
    ],
)
def test_a_wrong_declaration_is_caught_before_the_update(counts, message):
    model, _, _, optimizer, problem = setup(detection)
    learner, plan = ss.Learner(model, optimizer), ss.Plan(SIZE, batch_size=7, steps=1)
    with (
        pytest.raises(ss.SamestepError, match=message),
        ss.Run(plan, DATA, state={"net": learner}, micro_batch=2) as run,
    ):
        next(iter(run)).update(learner, problem.ours, counts=counts)
    assert_close(model.state_dict(), Net().state_dict(), tolerance=0)


def test_infonce_has_the_whole_steps_negatives():
    model, _, _, _, problem = setup(info_nce)
    result = ss.backward(model, [batch_of([0, 0])] * 4, problem.ours)
    assert result["loss"] == pytest.approx(math.log(8), abs=1e-12)


def test_dice_is_pooled():
    model = nn.Linear(1, 1)
    parts = [torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 8.0]])]
    loss = Joint(lambda x: x + 0 * model.bias, lambda x: 2 * x[:, 0].sum() / x[:, 1].sum())
    assert ss.backward(model, parts, loss)["loss"] == pytest.approx(0.2)


def test_joint_replays_dropout_and_moves_batchnorm_once():
    def compute(use_joint):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).double()
        pieces = torch.randn(7, 4).double().split(4)
        combine = lambda rows: (rows @ rows.T).logsumexp(1).mean()  # noqa: E731
        if use_joint:
            ss.backward(model, pieces, Joint(model, combine), accept=["BatchNorm"])
        else:
            combine(torch.cat([model(piece) for piece in pieces])).backward()
        return [parameter.grad for parameter in model.parameters()], model.state_dict()

    assert_close(compute(True), compute(False))


def test_joint_evaluates_in_groups_of_the_plans_batch_size(ranks):
    def evaluate():
        model, _, _, _, problem = setup(info_nce)
        with ss.Run(PLAN, DATA, state={"net": model}, micro_batch=2, progress=False) as run:
            return run.evaluate(DATA, problem.ours)["loss"]

    whole = setup(info_nce)[-1].whole
    groups = [range(7), range(7, 14), range(14, 17)]
    expected = sum(whole(batch_of(group)).item() * len(group) for group in groups) / SIZE
    assert_close(ranks(3, evaluate), [expected] * 3)


_private = torch.Generator()


@pytest.mark.parametrize(
    ("encode", "combine", "message"),
    [
        (lambda out: out[:1], torch.sum, "1 rows for 2 samples"),
        (lambda out: out.sum(), torch.sum, "one row per sample"),
        (lambda out: out[:, : len(out)], torch.sum, "different shapes"),
        (lambda out: out, lambda rows: rows.sum(1), r"shape \(7,\), not a scalar"),
        (lambda out: out, Mean, "not a scalar tensor"),
        (lambda out: out * torch.randn(4, generator=_private), torch.sum, "called again"),
    ],
)
def test_bad_joints(encode, combine, message):
    def problem(model, _):
        return Problem(None, Joint(lambda batch: encode(model(batch[0])), combine))

    with pytest.raises(ss.SamestepError, match=message):
        run_loop(problem)


def gan(wrapper="plain"):
    models = [Net(0), Net(1)]
    generator, critic = (tagging.wrap(model, wrapper) for model in models)
    losses = [
        lambda b: F.softplus(-critic(generator(b[1]))[:, 0]),
        lambda b: F.softplus(critic(generator(b[1]))[:, 0]) + F.softplus(-critic(b[0])[:, 0]),
    ]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5) for model in models]
    ema = AveragedModel(models[0], multi_avg_fn=get_ema_multi_avg_fn(0.8))
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizers[0], "max", patience=0)
    by_epoch = torch.optim.lr_scheduler.StepLR(optimizers[1], 1, 0.5)
    return models, (generator, critic), losses, optimizers, ema, plateau, by_epoch


class Noisy:
    """Draws the generator's noise in the dataset, and remembers what it drew."""

    def __init__(self):
        self.drawn = {}

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.drawn[index] = DATA[index][0], torch.randn(4, dtype=torch.float64)
        return self.drawn[index]


def run_gan(wrapper="plain", stop_after=None, **options):
    models, wrapped, losses, optimizers, ema, plateau, by_epoch = gan(wrapper)
    generator, critic = map(ss.Learner, wrapped, optimizers)
    state = {"g": generator, "d": critic, "ema": ema, "plateau": plateau, "epochs": by_epoch}
    data, batches = Noisy(), []
    with ss.Run(PLAN, data, state=state, micro_batch=2, progress=False, **options) as run:
        for step in run:
            step.update(critic, lambda batch: Mean(losses[1](batch)))
            batches.append([data.drawn.get(index) for index in PLAN.samples(step.number)])
            if step.number % 2:
                kept = [parameter.grad.clone() for parameter in models[1].parameters()]
                step.update(generator, lambda batch: Mean(losses[0](batch)))
                assert_close([parameter.grad for parameter in models[1].parameters()], kept, 0)
                ema.update_parameters(models[0])
            plateau.step(run.evaluate(DATA, lambda batch: Mean(losses[0](batch)))["loss"])
            if step.ends_epoch:
                by_epoch.step()
            if step.number == stop_after:
                step.save()
                break
    weights = [module.state_dict() for module in (*models, ema)]
    return weights, (generator.updates, critic.updates), batches


def test_a_gan_with_an_ema_and_metric_driven_schedules(ranks, tmp_path):
    *alone, batches = run_gan()
    models, _, losses, optimizers, ema, plateau, by_epoch = gan()
    for number, samples in enumerate(batches, 1):
        for which in (1, 0) if number % 2 else (1,):
            optimizers[which].zero_grad()
            losses[which](default_collate(samples)).mean().backward()
            optimizers[which].step()
        if number % 2:
            ema.update_parameters(models[0])
        plateau.step(losses[0](batch_of(range(SIZE))).mean().item())
        if number % 3 == 0:
            by_epoch.step()
    assert optimizers[0].param_groups[0]["lr"] < 0.3
    expected = [[module.state_dict() for module in (*models, ema)], (3, 6)]
    assert_close(alone, expected)
    assert_close(ranks(2, run_gan, "ddp")[1][:2], expected)
    ranks(3, run_gan, "ddp", 4, bitwise=True, directory=tmp_path)
    resumed = ranks(2, run_gan, bitwise=True, directory=tmp_path)[1][:2]
    assert_close(resumed, expected)
    assert_close(resumed, run_gan(bitwise=True)[:2], tolerance=0)
