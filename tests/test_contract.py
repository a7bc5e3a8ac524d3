"""What every front end promises, against one whole-batch loop."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

import samestep as ss
from tests import front_ends
from tests.front_ends import backward, lightning, run, sgd, trainer, whole_batch
from tests.reference import assert_close

DATA = torch.randn(36, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
DATA[4:8, 0] = -1  # A micro-batch with no target.

FRAMEWORKS = [pytest.param(each, marks=pytest.mark.slow) for each in (lightning, trainer)]
every_front_end = pytest.mark.parametrize("train", [run, backward, *FRAMEWORKS])
# `backward` is given its micro-batches, so it can neither collate others nor cut them smaller.
those_that_cut = pytest.mark.parametrize("train", [run, *FRAMEWORKS])


class Net(nn.Module):
    make_optimizer = staticmethod(sgd)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 4).double()

    def forward(self, rows):
        return self.mean(self.layer(rows), rows)

    def mean(self, out, rows):
        """Divides by hand, so a micro-batch with no target gives 0 / 0."""
        wanted = rows[:, 0] > 0
        return ((out - rows.flip(1)).square().sum(1) * wanted).sum() / wanted.sum()


def trained(train, kind=Net, data=DATA, **options):
    train(model := kind(), data, **{"micro_batch": 4} | options)
    return model


def assert_exact(train, kind=Net, **options):
    model, expected = trained(train, kind, **options), trained(whole_batch, kind)
    assert_close(model.state_dict(), expected.state_dict())
    return model


def assert_stops(train, kind, message, **options):
    model = kind()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ss.SamestepError, match=message):
        train(model, DATA, **{"micro_batch": 4} | options)
    assert_close(model.state_dict(), before, tolerance=0)


@every_front_end
@pytest.mark.parametrize("micro_batch", [1, 5, 12])
def test_any_cut_gives_the_whole_batch(train, micro_batch):
    assert_exact(train, micro_batch=micro_batch)


@every_front_end
def test_so_do_several_processes(ranks, train):
    ranks(2, assert_exact, train, micro_batch=5)


# Retries.


class Observant(Net):
    """It keeps statistics of every kind, and writes to its batch."""

    def __init__(self):
        super().__init__()
        self.rows, self.seen, self.total = 0, [], torch.zeros((), dtype=torch.float64)
        self.metric = torchmetrics.SumMetric(sync_on_compute=False).set_dtype(torch.float64)

    def forward(self, rows):
        rows.mul_(0.5)
        self.rows += len(rows)
        self.seen += rows[:, 1].tolist()
        self.total += rows.sum()
        self.metric.update(rows[:, 2].sum())
        return super().forward(rows)

    def assert_saw_each_row_once(self):
        half = DATA / 2
        assert (self.rows, self.seen) == (len(DATA), half[:, 1].tolist())
        assert_close((self.total, self.metric.compute()), (half.sum(), half[:, 2].sum()), 1e-6)


class Tight(Observant):
    def forward(self, rows):
        loss = super().forward(rows)
        if 3 < len(rows) < 12 and (rows == DATA[20] / 2).all(1).any():
            raise torch.OutOfMemoryError
        return loss


class Thawing(Observant):
    def __init__(self):
        super().__init__()
        self.layer.bias.requires_grad_(False)

    def forward(self, rows):
        self.layer.bias.requires_grad_(self.layer.bias.requires_grad or self.rows >= 12)
        return super().forward(rows)


@those_that_cut
def test_a_step_that_runs_out_of_memory_is_redone_with_no_trace(train):
    with pytest.warns(ss.SamestepWarning, match="ran out of memory"):
        assert_exact(train, Tight).assert_saw_each_row_once()


@every_front_end
def test_a_step_that_unfreezes_a_parameter_is_redone_with_no_trace(train):
    assert_exact(train, Thawing, audit=False).assert_saw_each_row_once()


class Steep(Observant):
    """Its gradient passes through float16, where the first loss scales overflow."""

    def mean(self, out, rows):
        return super().mean(out.half().double(), rows)


@those_that_cut
def test_an_overflow_is_replayed_with_no_trace(train):
    model = trained(train, Steep, fp16=True)
    assert_close(model.state_dict(), trained(whole_batch, Steep).state_dict(), 2e-3)
    model.assert_saw_each_row_once()


# The audit.


class Contrastive(Net):
    def mean(self, out, rows):
        nll = F.cross_entropy(out @ rows.T, torch.arange(len(rows)), reduction="none")
        return nll[rows[:, 0] > 0].mean()


@those_that_cut
def test_the_audit_leaves_no_trace(train):
    assert_exact(train, Observant).assert_saw_each_row_once()


@those_that_cut
def test_a_coupled_loss_stops_unless_it_is_uncut_accepted_or_not_audited(train):
    assert_stops(train, Contrastive, "coupled .*Joint")
    assert_exact(train, Contrastive, micro_batch=12)
    accepted = trained(train, Contrastive, accept=["coupled loss"])
    assert_close(accepted.state_dict(), trained(train, Contrastive, audit=False).state_dict(), 0)


@those_that_cut
def test_a_wrong_count_stops(train):
    assert_stops(train, Net, "wrong count", micro_batch=6, count=len)


# Side effects.


class Centered(Net):
    persistent = True

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(4).double(), persistent=self.persistent)

    def forward(self, rows):
        loss = self.mean(self.layer(rows - self.center), rows)
        self.move(rows)
        return loss

    def move(self, rows):
        self.center.lerp_(rows.mean(0), 0.5)


class CenteredUnsaved(Centered):
    persistent = False


class CenteredAnew(Centered):
    def move(self, rows):
        self.center = self.center.lerp(rows.mean(0), 0.5)


class CountsRows(Centered):
    def move(self, rows):
        self.center.data += 1e-3 * len(rows)


class CenteredByAParameter(Centered):
    def __init__(self):
        Net.__init__(self)
        self.center = nn.Parameter(torch.zeros(4).double(), requires_grad=False)


class CenteredByAHook(Centered):
    def __init__(self):
        super().__init__()
        self.layer.register_forward_hook(lambda _, inputs, out: Centered.move(self, inputs[0]))

    def move(self, rows):
        pass


EFFECTS = [
    Centered,
    CenteredUnsaved,
    CenteredAnew,
    CountsRows,
    CenteredByAParameter,
    CenteredByAHook,
]


@every_front_end
@pytest.mark.parametrize("audit", [True, False])
def test_a_side_effect_stops_a_step_that_is_cut(train, audit):
    for kind in EFFECTS:
        assert_stops(train, kind, "side effect .*`.*center`", audit=audit)


@every_front_end
def test_a_side_effect_goes_on_if_the_step_is_whole_or_it_is_accepted(train):
    assert_exact(train, Centered, micro_batch=12)
    assert trained(train, Centered, accept=["side effect"]).center.all()


@every_front_end
def test_a_side_effect_shows_with_one_micro_batch_on_each_rank(ranks, train):
    ranks(2, assert_stops, train, CountsRows, "side effect", micro_batch=6, audit=False)


class Taught(Net):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.layer).requires_grad_(False)

    def forward(self, rows):
        self.teacher.weight.data = 0.999 * self.teacher.weight + 0.001 * self.layer.weight.detach()
        return self.mean(self.layer(rows) - self.teacher(rows.flip(1)), rows)


class WarmsUp(Net):
    calls = 10_000

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows) * self.calls / 1e6


class Remembers(Net):
    last = 0

    def forward(self, rows):
        loss = self.mean(self.layer(rows) - self.last, rows)
        self.last = rows.mean(0)
        return loss


@those_that_cut
def test_the_audit_finds_slow_side_effects_and_those_in_plain_attributes(train):
    assert_stops(train, Taught, "side effect .*teacher.weight")
    assert_stops(train, WarmsUp, "side effect .*WarmsUp.calls")
    assert_stops(train, Remembers, "side effect .*Remembers.last")


class Replays(Net):
    def __init__(self):
        super().__init__()
        self.extra = iter(DATA[:3].clone())

    def forward(self, rows):
        return self.mean(self.layer(rows + next(self.extra)), rows)


@those_that_cut
def test_an_iterator_in_the_loss_is_a_side_effect_and_the_audit_takes_nothing_from_it(train):
    assert_stops(train, Replays, "side effect .*iterator `Replays.extra`")
    assert_exact(train, Replays, micro_batch=12)


class Clamped(Net):
    """None of its writes adds up."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.ones(0).double(), persistent=False)

    def forward(self, rows):
        self.layer.weight.data.clamp_(-0.3, 0.3)
        if len(self.cache) < len(rows):
            self.cache = torch.ones(len(rows)).double()
        return self.mean(self.layer(rows) * self.cache[: len(rows), None], rows)


@every_front_end
def test_a_clamp_and_a_cache_are_no_side_effects(ranks, train):
    assert_exact(train, Clamped, micro_batch=5)
    ranks(2, assert_exact, train, Clamped, micro_batch=6, audit=False)


# Gradients.


class Adversarial(Net):
    clears = True

    def forward(self, rows):
        probe = rows.clone().requires_grad_()
        self.layer(probe).square().sum().backward()
        if self.clears:
            self.zero_grad()
        return self.mean(self.layer(rows + 0.1 * probe.grad.sign()), rows)


class Careless(Adversarial):
    clears = False


@every_front_end
def test_a_loss_may_clear_gradients_but_may_not_leave_any(train):
    assert_exact(train, Adversarial)
    assert_stops(train, Careless, "called `backward")


class Hooked(Net):
    def __init__(self):
        super().__init__()
        self.layer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        self.layer.bias.register_post_accumulate_grad_hook(self.halve)

    def halve(self, parameter):
        parameter.grad.mul_(0.5)


@every_front_end
def test_a_parameters_hooks_see_the_whole_steps_gradient_once(ranks, train):
    assert_exact(train, Hooked, micro_batch=12)
    ranks(2, lambda: bool(assert_exact(train, Hooked)))


class Scripted(Net):
    def __init__(self):
        super().__init__()
        layers = nn.Sequential(self.layer, nn.BatchNorm1d(4).double().eval())
        self.layer = torch.jit.trace(layers, DATA)
        self.other = torch.jit.script(nn.Sequential(nn.PReLU()).double())
        self.register_buffer("scale", torch.ones(1).double().expand(4))

    def mean(self, out, rows):
        return super().mean(self.other(out) * self.scale, rows)


@every_front_end
@pytest.mark.filterwarnings("error:Step 1", "ignore::DeprecationWarning")
@pytest.mark.torchscript
def test_torchscript_and_expanded_buffers_train(train):
    assert_exact(train, Scripted)


class Narrow(Net):
    def __init__(self):
        super().__init__()
        self.layer.bfloat16()

    def forward(self, rows):
        return self.layer(rows.bfloat16()).mean()


@every_front_end
def test_a_sum_of_bfloat16_gradients_does_not_stall(train, monkeypatch):
    monkeypatch.setattr(front_ends, "BATCH_SIZE", 600)
    data = torch.ones(600, 4)
    expected = trained(whole_batch, Narrow, data).state_dict()
    assert_close(trained(train, Narrow, data, micro_batch=1).state_dict(), expected, 2**-8)


class Langevin(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data += 0.01 * torch.randn_like(parameter)
        return loss


class Wandering(Net):
    @staticmethod
    def make_optimizer(model):
        return Langevin(model.parameters(), 0.1)

    def forward(self, rows):
        torch.rand(len(rows))
        return super().forward(rows)


@those_that_cut
def test_an_optimizers_noise_is_the_same_on_every_rank_and_layout(ranks, train):
    expected = trained(train, Wandering, micro_batch=12).state_dict()
    assert_close(
        ranks(2, lambda: trained(train, Wandering, micro_batch=5).state_dict()), [expected] * 2
    )


def test_backward_stops_when_an_optimizer_has_drawn_the_ranks_apart(ranks):
    errors = ranks.errors(2, trained, backward, Wandering, micro_batch=5)
    assert all("optimizer or the loop" in str(error) for error in errors)


class Gathering(Net):
    def forward(self, rows):
        dist.all_reduce(rows.sum())
        return super().forward(rows)


@every_front_end
def test_a_collective_in_the_loss_is_refused_and_does_not_hang(ranks, train):
    ranks(2, assert_stops, train, Gathering, "communicates with other ranks", micro_batch=5)


# Resuming.


class Crashing(Net):
    def forward(self, rows):
        if (rows == DATA[-1]).all(1).any():
            raise KeyError("the last step")
        return super().forward(rows)


class Resumed(Net):
    def forward(self, rows):
        assert not (rows == DATA[0]).all(1).any()
        return super().forward(rows)


@every_front_end
def test_a_resume_with_another_cut_equals_the_unbroken_run(train, tmp_path):
    with pytest.raises(KeyError):
        trained(train, Crashing, folder=tmp_path)
    resumed = trained(train, Resumed, folder=tmp_path, micro_batch=5)
    assert_close(resumed.state_dict(), trained(whole_batch).state_dict())
