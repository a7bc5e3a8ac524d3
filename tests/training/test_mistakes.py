"""Mistakes of the loop that are wrong on any layout, and correct programs that resemble them."""

import copy
import functools
import warnings
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import SGD
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import AveragedModel

import samestep as ss
from tests import tagging
from tests.modules.test_prepared import framework
from tests.reference import assert_close

X = torch.randn(13, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
PLAN = ss.Plan(13, batch_size=5, epochs=3)


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle or [nn.Tanh()], nn.Linear(4, 2)).double()


def squares(model):
    return lambda x: ss.Mean((model(x) - x[:, :2]) ** 2)


class Loop:
    """A script. `before` and `after` are its code on each side of the update."""

    scheduler = None

    def __init__(self, wrapper="plain"):
        self.model, self.state = net(), {}
        self.freeze()
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.model[0]), fully_shard(self.model)
        self.optimizer = SGD(self.trained(), 0.1, 0.5)
        self.make()

    def trained(self):
        return [p for p in self.model.parameters() if p.requires_grad]

    def freeze(self): ...
    def make(self): ...
    def before(self, step): ...
    def after(self, step): ...

    def loss(self, x):
        return squares(self.model)(x)

    def train(self, directory=None, stop_after=None, **options):
        self.learner = ss.Learner(self.model, self.optimizer, scheduler=self.scheduler)
        options = {"micro_batch": 2, "progress": False, "audit": False} | options
        state = {"net": self.learner, **self.state}
        with warnings.catch_warnings():
            warnings.simplefilter("error", ss.SamestepWarning)
            with ss.Run(PLAN, X, state=state, directory=directory, **options) as self.run:
                for step in self.run:
                    self.before(step)
                    step.update(self.learner, self.loss)
                    self.after(step)
                    if step.number == stop_after:
                        step.save()
                        break
        return tagging.full_state(self.model)

    def by_hand(self):
        """The same script with no samestep."""
        for number, indices in enumerate(tagging.steps_of(PLAN), 1):
            step = SimpleNamespace(number=number, ends_epoch=number % 3 == 0)
            self.before(step)
            self.model.zero_grad()
            (self.model(X[indices]) - X[indices, :2]).square().mean().backward()
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            self.after(step)
        return self.model.state_dict()


class ByEpoch(Loop):
    def make(self):
        self.own = schedules.StepLR(self.optimizer, 2)

    def after(self, step):
        if step.ends_epoch:
            self.own.step()


class Plateau(ByEpoch):
    def make(self):
        plateau = schedules.ReduceLROnPlateau(self.optimizer, patience=0)
        self.own = SimpleNamespace(step=lambda: plateau.step(1.0))


class OfTransformers(ByEpoch):
    def make(self):
        from transformers import get_linear_schedule_with_warmup

        self.own = get_linear_schedule_with_warmup(self.optimizer, 0, 4)


class MadeMidway(ByEpoch):
    def make(self): ...

    def before(self, step):
        if step.number == 2:
            super().make()


class Counting:
    def __init__(self, optimizer):
        self._optimizer, self.count = optimizer, 0

    def step(self):
        self.count += 1
        self._optimizer.param_groups[0]["lr"] = 0.1 / (1 + self.count)


class HomeMade(ByEpoch):
    def make(self):
        self.own = Counting(self.optimizer)


class Holder:
    def __init__(self, part):
        self.state_dict = lambda: {"part": part.state_dict()}
        self.load_state_dict = lambda saved: part.load_state_dict(saved["part"])


class HeldButLeftOut(ByEpoch):
    def make(self):
        super().make()
        self.state["holder"] = Holder(nn.Identity())
        self.state["holder"].scheduler = self.own


class Averaged(Loop):
    def make(self):
        self.ema = AveragedModel(self.model)

    def after(self, step):
        if step.number >= 3:
            self.ema.update_parameters(self.model)


class OnlyItsModule(Averaged):
    def make(self):
        super().make()
        self.state["average"] = self.ema.module


class AveragedMidway(Averaged):
    def make(self): ...

    def before(self, step):
        if step.number == 3:
            super().make()


class AveragedAnew(AveragedMidway):
    make = Averaged.make


UNSAVED = [ByEpoch, Plateau, OfTransformers, MadeMidway, HomeMade, HeldButLeftOut, Averaged]
UNSAVED += [OnlyItsModule, AveragedMidway, AveragedAnew]


@pytest.mark.parametrize("script", UNSAVED)
def test_what_a_resume_would_lose_stops_before_the_next_update(script, tmp_path):
    loop = script()
    with pytest.raises(ss.SamestepError, match=r"Step 4: .* not in the run's `state`"):
        loop.train(tmp_path)
    assert loop.learner.updates == 3


@pytest.mark.parametrize("script", [ByEpoch, Averaged])
def test_it_goes_on_with_no_directory_or_if_accepted(script, tmp_path):
    expected = script().by_hand()
    assert_close(script().train(), expected)
    assert_close(script().train(tmp_path, accept=["unsaved state"]), expected)


def test_no_checkpoint_is_written_without_it_on_any_rank(ranks, tmp_path):
    errors = ranks.errors(2, lambda: Plateau().train(tmp_path, stop_after=3))
    assert all("Step 3: the loop steps a ReduceLROnPlateau" in str(error) for error in errors)
    assert not list(tmp_path.glob("checkpoints/step*"))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_it_is_found_through_accelerates_optimizer(tmp_path):
    with framework("accelerate") as accelerator:
        loop = MadeMidway()
        loop.optimizer = accelerator.prepare(loop.optimizer)
        with pytest.raises(ss.SamestepError, match="Step 4: the loop steps a StepLR"):
            loop.train(tmp_path)


def test_a_scheduler_that_is_first_stepped_in_the_last_step_loses_nothing(tmp_path):
    class AtTheEnd(ByEpoch):
        def after(self, step):
            if step.is_last:
                self.own.step()

    AtTheEnd().train(tmp_path)
    assert list(tmp_path.glob("checkpoints/step*9"))


class InState(ByEpoch):
    def make(self):
        super().make()
        self.state["epochs"] = self.own


class InSequence(ByEpoch):
    def make(self):
        o = self.optimizer
        chain = schedules.ChainedScheduler([schedules.StepLR(o, 1), schedules.LinearLR(o)])
        self.own = schedules.SequentialLR(o, [schedules.LinearLR(o), schedules.StepLR(o, 1)], [2])
        self.scheduler, self.state["epochs"] = chain, self.own


class InHolder(ByEpoch):
    def make(self):
        super().make()
        self.state["holder"] = Holder(self.own)


class AverageInHolder(Averaged):
    def make(self):
        super().make()
        self.state["holder"] = Holder(self.ema)


class CountInVariable(OnlyItsModule):
    def make(self):
        super().make()
        self.state["own"] = {"count": 0}

    def after(self, step):
        self.ema.n_averaged.fill_(self.state["own"]["count"])
        super().after(step)
        self.state["own"]["count"] = int(self.ema.n_averaged)


class AveragedForAMoment(Loop):
    def after(self, step):
        self.ema = AveragedModel(self.model)
        self.ema.update_parameters(self.model)


@pytest.mark.parametrize("script", [AverageInHolder, CountInVariable, AveragedForAMoment])
def test_a_correct_average_resumes(script, tmp_path):
    script().train(tmp_path, stop_after=5)
    (resumed := script()).train(tmp_path)
    (expected := script()).by_hand()
    assert_close(resumed.ema.state_dict(), expected.ema.state_dict())


class ByNumber(Loop):
    def make(self):
        self.unused = schedules.StepLR(self.optimizer, 1)

    def before(self, step):
        self.optimizer.param_groups[0]["lr"] = 0.1 / step.number


class ByVariable(Loop):
    def make(self):
        self.state["own"] = {"rate": 0.1}

    def before(self, step):
        self.state["own"]["rate"] *= 0.9
        self.optimizer.param_groups[0]["lr"] = self.state["own"]["rate"]


class ToldTheTime(Loop):
    def make(self):
        self.own = schedules.CosineAnnealingWarmRestarts(self.optimizer, 2)

    def after(self, step):
        self.own.step(step.number / 3)


class LikeTimm(Loop):
    class Schedule(Counting):
        def step(self, epoch):
            self.count = epoch - 1
            super().step()

    def make(self):
        self.own = self.Schedule(self.optimizer)

    def after(self, step):
        self.own.step(step.number)


class Metered(ByEpoch):
    class Meter(Counting):
        def step(self):
            self.count += 1

    def make(self):
        self.own, self.scheduler = self.Meter(self.optimizer), schedules.StepLR(self.optimizer, 2)


@pytest.mark.parametrize(
    "script",
    [
        *(InState, InSequence, InHolder),
        *(ByNumber, ByVariable, ToldTheTime, LikeTimm, Metered),
    ],
)
def test_a_correct_schedule_resumes(script, tmp_path):
    script().train(tmp_path, stop_after=4)
    assert_close(script().train(tmp_path), script().by_hand())


@pytest.mark.parametrize(("side", "updates"), [("before", 0), ("after", 1)])
@pytest.mark.parametrize("is_chained", [False, True])
def test_a_learners_scheduler_is_not_stepped_by_the_loop(side, updates, is_chained):
    def make():
        loop = Loop()
        loop.scheduler = schedules.ExponentialLR(loop.optimizer, 0.9)
        if is_chained:
            loop.scheduler = schedules.ChainedScheduler([loop.scheduler])
        loop.optimizer.step()  # With no gradient, so that torch does not warn of the order.
        setattr(loop, side, lambda step: loop.scheduler.step())
        return loop

    with pytest.raises(ss.SamestepError, match='has stepped the ExponentialLR of "net"'):
        (loop := make()).train()
    assert loop.learner.updates == updates
    assert_close(make().train(accept=["stepped twice"]), make().by_hand())


class LeftOver(Loop):
    def after(self, step):
        self.optimizer.step()


class LeftOverWithClipping(Loop):
    def after(self, step):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.01)
        self.optimizer.step()
        self.optimizer.zero_grad()


class LeftOverAtTheTop(Loop):
    before = LeftOver.after


class LeftOverWithZeros(LeftOver):
    def loss(self, x):
        return ss.Mean(self.model[0](x) ** 2 + 0 * self.model(x).sum(1, keepdim=True))


def stops_at_its_own_step(script, wrapper="plain"):
    loop = script(wrapper)
    with pytest.raises(ss.SamestepError, match=r'steps the SGD of "net" .* applied in step 1,'):
        loop.train()
    return tagging.full_state(loop.model)


@pytest.mark.parametrize(
    "script", [LeftOver, LeftOverWithClipping, LeftOverAtTheTop, LeftOverWithZeros]
)
def test_a_gradient_is_not_applied_twice(script, tmp_path):
    once = script()
    once.before = once.after = lambda step: None
    assert_close(stops_at_its_own_step(script), once.train(tmp_path, stop_after=1))


def test_a_second_step_stops_every_rank_unless_it_is_accepted(ranks):
    found = ranks(2, stops_at_its_own_step, LeftOverWithClipping, "fsdp")
    assert_close(found, [stops_at_its_own_step(LeftOver)] * 2)
    assert_close(LeftOver().train(accept=["stepped twice"]), LeftOver().by_hand())


def zero_through_data(loop):
    for parameter in loop.model.parameters():
        parameter.grad.data.zero_()


def own_gradient(loop):
    loop.model(X).square().mean().backward()


def own_closure(loop):
    loop.optimizer.zero_grad()
    own_gradient(loop)


@pytest.mark.parametrize("computes", [False, True])
@pytest.mark.parametrize(
    "clear",
    [
        lambda loop: loop.optimizer.zero_grad(),
        lambda loop: loop.optimizer.zero_grad(set_to_none=False),
        zero_through_data,
    ],
)
def test_the_loop_may_step_on_cleared_gradients_or_its_own(clear, computes):
    class Own(Loop):
        def after(self, step):
            clear(self)
            if computes:
                own_gradient(self)
            self.optimizer.step()

    assert_close(Own().train(), Own().by_hand())


class ByBackward(Loop):
    def after(self, step):
        ss.backward(self.model, [X[:7], X[7:]], self.loss)
        self.optimizer.step()


class WithClosure(Loop):
    def after(self, step):
        self.optimizer.step(lambda: own_closure(self))


class SecondOptimizer(Loop):
    def after(self, step):
        SGD(self.model.parameters(), 0.01).step()


@pytest.mark.parametrize("script", [ByBackward, WithClosure, SecondOptimizer])
def test_other_steps_of_the_loop_go_on(script):
    assert_close(script().train(), script().by_hand())


def test_the_loop_may_step_after_an_update_that_was_skipped():
    model = net()
    learner = ss.Learner(model, optimizer := SGD(model.parameters(), 0.1), on_nonfinite="skip")
    with ss.Run(PLAN, X, state={"net": learner}, progress=False, audit=False) as run:
        for step in run:
            step.update(learner, squares(model))
            with pytest.warns(ss.SamestepWarning, match="the loss is nan"):
                step.update(learner, lambda x: ss.Mean(model(x) * torch.nan))
            optimizer.step()
    assert learner.updates == PLAN.steps


class Forgotten(Loop):
    def freeze(self):
        self.model[0].requires_grad_(False)

    def before(self, step):
        if step.number == 5:
            self.model[0].requires_grad_()


class FrozenByTheLoop(Forgotten):
    def freeze(self): ...

    def trained(self):
        return self.model[2].parameters()

    def before(self, step):
        self.model[0].requires_grad_(step.number >= 5)


class InTheLoss(Forgotten):
    def before(self, step):
        self.number = step.number

    def loss(self, x):
        self.model[0].requires_grad_(self.number >= 5)
        return super().loss(x)


class NewOptimizer(Forgotten):
    def before(self, step):
        super().before(step)
        self.optimizer = SGD(self.model.parameters(), 0.1)


class NewLayer(Loop):
    def before(self, step):
        if step.number == 5:
            self.model[0] = net()[0]


def stops_at_step_5(script, wrapper="plain", **options):
    loop = script(wrapper)
    with pytest.raises(ss.SamestepError, match=r"Step 5 .*`0.weight` \(2 .* no optimizer holds"):
        loop.train(**options)
    return loop.learner.updates, all(p.grad is None for p in loop.model[2].parameters())


@pytest.mark.parametrize("script", [Forgotten, FrozenByTheLoop, InTheLoss, NewOptimizer, NewLayer])
def test_a_layer_that_joins_no_optimizer_stops_the_run(script):
    assert stops_at_step_5(script) == (4, True)


@pytest.mark.parametrize(
    ("script", "wrapper", "options"),
    [
        (InTheLoss, "plain", {"micro_batch": 5, "bitwise": True}),  # Two ranks have no samples.
        (Forgotten, "plain", {"audit": True}),
        (Forgotten, "fsdp", {}),
    ],
)
def test_it_stops_every_rank(ranks, script, wrapper, options):
    assert ranks(3, stops_at_step_5, script, wrapper, **options) == [(4, True)] * 3


def test_it_is_caught_when_the_checkpoint_holds_the_unfrozen_layer(ranks, tmp_path):
    class BeforeTheSave(Forgotten):
        def before(self, step): ...

        def after(self, step):
            if step.number == 4:
                self.model[0].requires_grad_()

    BeforeTheSave().train(tmp_path, stop_after=4)
    assert ranks(2, stops_at_step_5, BeforeTheSave, directory=tmp_path) == [(4, True)] * 2


class Probe(Loop):
    def trained(self):
        return self.model[2].parameters()


class NewHead(Loop):
    def make(self):
        self.model[2] = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 2)).double()


def stops_at_once(**options):
    with pytest.raises(ss.SamestepError, match=r"Step 1 .*`2.0.weight` \(4 .* shape \(2, 4\)"):
        (loop := NewHead()).train(**options)
    return loop.learner.updates


def test_a_head_that_was_replaced_after_the_optimizer_was_made_stops_the_run(ranks):
    assert stops_at_once(audit=True) == 0
    assert ranks(3, stops_at_once, micro_batch=5, bitwise=True) == [0] * 3
    assert_close(NewHead().train(accept=["no optimizer"]), NewHead().by_hand())


@pytest.mark.parametrize(
    ("shape", "used_in", "depth"), [((), range(3, 10), 0), ((2, 2), [1, 5], 0), ((2, 2), [5], 2)]
)
def test_a_probe_may_train_a_parameter_outside_the_model(shape, used_in, depth):
    model = net(nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))))
    outside = nn.Parameter(torch.ones(shape, dtype=torch.float64))
    learner = ss.Learner(model, SGD([*model[2].parameters(), outside], 0.1))
    with ss.Run(PLAN, X, state={"net": learner}, progress=False, audit=False) as run:
        for step in run:
            scale = outside if step.number in used_in else torch.ones(())
            step.update(learner, squares(lambda x, scale=scale: model(x) * scale.mean()))
    assert learner.updates == PLAN.steps
    assert (outside != 1).all()


class UnfrozenTarget(Loop):
    def freeze(self):
        self.model[1].target = nn.Linear(3, 2).double().requires_grad_(False)

    def before(self, step):
        self.model.requires_grad_()

    def loss(self, x):
        return ss.Mean((self.model(x) - x[:, :2] + 0 * self.model[1].target(x).detach()) ** 2)


def test_a_layer_may_be_left_out_on_purpose():
    assert_close(Probe().train(), Probe().by_hand())
    assert_close(UnfrozenTarget().train(), UnfrozenTarget().by_hand())
    assert_close(Forgotten().train(accept=["no optimizer"]), Forgotten().by_hand())


@pytest.mark.parametrize("toggles", [False, True])
def test_two_learners_may_share_a_module(toggles):
    def make():
        model = net(nn.Linear(4, 4)).requires_grad_(False)
        model[1].requires_grad_()  # No optimizer ever holds it.
        return model, [(model[n], SGD(model[n].parameters(), 0.1)) for n in (0, 2)]

    def switch(model, part):
        model.requires_grad_(not toggles)
        part.requires_grad_()
        model[1].requires_grad_(not toggles or part is model[0])

    model, parts = make()
    learners = {str(n): ss.Learner(model, optimizer) for n, (_, optimizer) in enumerate(parts)}
    with ss.Run(PLAN, X, state=learners, micro_batch=2, progress=False, audit=False) as run:
        for step in run:
            for (part, _), learner in zip(parts, learners.values(), strict=True):
                switch(model, part)
                step.update(learner, squares(model))
    expected, parts = make()
    for indices in tagging.steps_of(PLAN):
        for part, optimizer in parts:
            switch(expected, part)
            expected.zero_grad()
            (expected(X[indices]) - X[indices, :2]).square().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())


class Unfreezing(Forgotten):
    def __init__(self, how, when, schedule, wrapper="plain"):
        self.how, self.when, self.schedule = how, when, schedule
        super().__init__(wrapper)

    def trained(self):
        if self.how == "named":
            return self.model[2].named_parameters("2")
        return self.model.parameters() if self.how == "flag" else super().trained()

    def make(self):
        self.scheduler = {
            None: lambda _: None,
            "steps": lambda o: schedules.StepLR(o, 2, 0.5),
            "cosine": lambda o: schedules.CosineAnnealingLR(o, 9),
            "function": lambda o: schedules.LambdaLR(o, lambda n: 1 / (1 + n)),
        }[self.schedule](self.optimizer)

    def before(self, step):
        if step.number == 5 or (self.when == ">=" and step.number > 5):
            self.model[0].requires_grad_()
            if self.how != "flag" and len(self.optimizer.param_groups) == 1:
                self.add_group()

    def add_group(self):
        layer = self.model[0]
        held = layer.named_parameters("0") if self.how == "named" else layer.parameters()
        group = {"params": held, "lr": 0.05, "initial_lr": 0.05}
        self.optimizer.add_param_group(group | {"name": "body"})
        if self.scheduler:
            self.scheduler.base_lrs.append(0.05)
        if self.schedule == "function":
            self.scheduler.lr_lambdas.append(self.scheduler.lr_lambdas[0])


@pytest.mark.parametrize(
    ("how", "when", "schedule", "wrapper"),
    [
        ("flag", "==", None, "plain"),
        ("flag", ">=", "function", "fsdp"),
        ("group", "==", None, "fsdp"),
        ("group", ">=", "steps", "plain"),
        ("group", "==", "cosine", "plain"),
        ("named", "==", "function", "plain"),
    ],
)
def test_a_loop_that_unfreezes_resumes_on_any_layout(ranks, tmp_path, how, when, schedule, wrapper):
    def train(wrapper, stop_after, **options):
        return Unfreezing(how, when, schedule, wrapper).train(tmp_path, stop_after, **options)

    train("plain", 4)
    ranks(2, train, wrapper, 5, micro_batch=1)
    ranks(3, train, wrapper, 7, audit=True)
    assert_close(train("plain", None, micro_batch=5), Unfreezing(how, when, schedule).by_hand())


def test_a_function_that_the_loop_gave_the_scheduler_is_not_guessed(tmp_path):
    class NewFunction(Unfreezing):
        def add_group(self):
            super().add_group()
            self.scheduler.lr_lambdas[1] = lambda n: 1 / (1 + min(n, 7))

    NewFunction("group", "==", "function").train(tmp_path, stop_after=6)
    with pytest.raises(ss.SamestepError, match="gave the scheduler a new function"):
        NewFunction("group", "==", "function").train(tmp_path)


def noisy():
    return net(nn.BatchNorm1d(4), nn.Dropout())


class Wrapping(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __call__(self, x):  # As transformers' layers do.
        return super().__call__(x)

    def forward(self, x):
        return self.inner(x)


class Teaching:
    def __init__(self, teacher):
        self.parts = {"teachers": [teacher]}

    def predict(self, x):
        return self.parts["teachers"][0].forward(x)

    def __call__(self, x):
        return squares(self.predict)(x)


def by_global(teacher):
    def helper(x):
        return next(TEACHER(each) for each in [x])  # noqa: F821

    home = {"TEACHER": teacher, "__name__": "script"}
    return squares(type(helper)(helper.__code__, home))


def inside_the_model(teacher, model):
    class Both(nn.Module):
        def forward(self, x):
            return self.hidden[0](x)

    model[1].both = both = Both()
    both.hidden = [teacher]
    return squares(both)


def by_import(teacher):
    helper = ModuleType("helper")
    helper.teacher = teacher
    # Compiled code hides its calls, so this one has to be found beforehand.
    return squares(torch.compile(lambda x: helper.teacher(x), backend="eager"))


def hidden(module):
    """A function that gives it, and that no search by reference sees through."""
    shelf = [*[None] * 100, module]
    return lambda: shelf[-1]


def far(teacher):
    get = hidden(teacher)
    return lambda x: get()(x)


WAYS = {
    "imported": lambda teacher, _: by_import(teacher),
    "far": lambda teacher, _: squares(far(teacher)),
    "far and compiled": lambda teacher, _: squares(far(torch.compile(teacher, backend="eager"))),
    "built": lambda teacher, _: squares(lambda x: nn.Dropout()(teacher(x))),
    "combined": lambda teacher, _: ss.Joint(
        lambda x: x, functools.partial(lambda f, x: (f(x) - x[:, :2]).square().mean(), far(teacher))
    ),
    "closure": lambda teacher, _: squares(teacher),
    "average": lambda teacher, _: squares(AveragedModel(teacher)),
    "object": lambda teacher, _: Teaching(teacher),
    "method": lambda teacher, _: torch.no_grad()(Teaching(teacher).__call__),
    "partial": lambda teacher, _: functools.partial(lambda m, x: squares(m)(x), teacher),
    "global": lambda teacher, _: by_global(teacher),
    "unregistered": inside_the_model,
    "compiled": lambda teacher, _: squares(torch.compile(teacher, backend="eager")),
    "joint": lambda teacher, _: ss.Joint(
        lambda x: teacher(x) - x[:, :2], lambda rows: rows.square().mean()
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_model_outside_the_state_is_evaluated_in_eval_mode(way):
    model, teacher = net(), noisy()
    teacher[0].eval()
    expected = (copy.deepcopy(teacher).eval()(X) - X[:, :2]).square().mean().item()
    before = copy.deepcopy(teacher.state_dict()), [each.training for each in teacher.modules()]
    fn = WAYS[way](teacher, model)
    run = ss.Run(PLAN, X, state={"net": model}, micro_batch=4)
    assert_close([run.evaluate(X, fn)["loss"], ss.evaluate(model, X, fn)["loss"]], [expected] * 2)
    assert_close((teacher.state_dict(), [each.training for each in teacher.modules()]), before)


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_scripted_and_exported_models_are_evaluated():
    teacher, plain = net(nn.Dropout()), net(nn.Identity())
    expected = (plain(X) - X[:, :2]).square().mean().item()
    frozen = torch.jit.freeze(torch.jit.script(plain).eval())
    for other in (torch.jit.script(teacher), frozen, torch.export.export(plain, (X,)).module()):
        assert_close(ss.evaluate(net(), X, squares(other))["loss"], expected)


def test_dropout_that_the_function_switches_on_stays_on(ranks):
    def evaluate(rows):
        model, other = net(), net(nn.Dropout()).eval()
        found = ss.evaluate(model, X, lambda x: squares(other.train())(x), micro_batch=rows)
        return found["loss"], other.training

    loss, is_training = evaluate(13)
    assert not is_training
    assert abs(loss - (net(nn.Identity())(X) - X[:, :2]).square().mean()) > 1e-3
    assert_close(ranks(2, evaluate, 3), [(loss, False)] * 2)


@pytest.mark.parametrize("was_training", [False, True])
def test_dropout_stays_on_in_a_model_that_is_first_seen_when_called(ranks, was_training):
    def evaluate(rows, hide):
        get = hide(other := noisy().train(was_training))

        def predict(x):
            get()[2].train()
            return get()(x)

        loss = ss.evaluate(net(), X, squares(predict), micro_batch=rows)["loss"]
        return loss, {each.training for each in other.modules()} == {was_training}

    loss, _ = evaluate(13, lambda module: lambda: module)
    assert abs(loss - (noisy().eval()(X) - X[:, :2]).square().mean()) > 1e-3
    assert_close(ranks(2, evaluate, 3, hidden), [(loss, True)] * 2)


def test_a_sharded_model_is_switched_when_it_is_called(ranks):
    def evaluate():
        from torch.distributed.fsdp import fully_shard

        model, other = fully_shard(net()), fully_shard(net(nn.Dropout()))
        return ss.evaluate(model, X, squares(far(other)), micro_batch=3)["loss"], other.training

    expected = (net(nn.Identity())(X) - X[:, :2]).square().mean().item()
    assert_close(ranks(2, evaluate), [(expected, True)] * 2)


@pytest.mark.parametrize("what", ["module", "in place", "function"])
def test_evaluations_compile_a_model_once(what):
    graphs, model = [], Wrapping(Wrapping(net(nn.Dropout())))
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    torch.compiler.reset()
    if what == "in place":
        model.compile(**options)
    whole = model if what == "module" else lambda x: model(x)
    fn = squares(model if what == "in place" else torch.compile(whole, **options))
    expected = (net(nn.Identity())(X) - X[:, :2]).square().mean().item()
    assert_close([ss.evaluate(model, X, fn)["loss"] for _ in range(3)], [expected] * 3)
    assert len(graphs) == 1


def test_terms_made_in_a_module_are_told_apart_by_the_loop_around_it():
    head = Wrapping(ss.Mean)

    def fn(x):
        total = 0
        for sign in (-1, 1):
            if (rows := x[sign * x[:, 0] > 0]).numel():
                total = total + head(rows)
        return total

    with pytest.raises(ss.SamestepError, match="with sign=-1"):
        ss.evaluate(net(), X, fn, micro_batch=1)


def test_an_evaluation_leaves_torch_and_the_datasets_modules_alone():
    methods, augment, modes = dict(vars(nn.Module)), nn.Identity(), []
    augment.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    predict = far(teacher := noisy())
    with pytest.raises(ZeroDivisionError):
        ss.evaluate(
            net(), X, lambda x: (predict(x), 1 / 0), collate=lambda s: augment(torch.stack(s))
        )
    assert set(modes) == {True}
    assert teacher.training
    assert dict(vars(nn.Module)) == methods


def test_a_part_keeps_its_mode_when_its_owner_is_outside_the_state():
    whole = noisy()
    part = whole[1].eval()
    ss.evaluate(part, X, squares(whole))
    assert (whole.training, part.training) == (True, False)


class MeanTeacher(Loop):
    def make(self):
        self.other = net(nn.Identity()).requires_grad_(False)

    def follow(self, share):
        for own, new in zip(self.other.parameters(), self.model.parameters(), strict=True):
            own.data.lerp_(new.data, share)

    def after(self, step):
        self.follow(0.1)

    def loss(self, x):
        return ss.Mean((self.model(x) - x[:, :2] - self.other(x) / 2) ** 2)


class TargetNetwork(MeanTeacher):
    def after(self, step):
        if step.number % 3 == 0:
            self.follow(1.0)


class EvaluatedAverage(MeanTeacher):
    def make(self):
        super().make()
        self.loss = squares(self.model)

    def after(self, step):
        super().after(step)
        if step.ends_epoch:
            self.run.evaluate(X, squares(self.other))


class MovedFirst(MeanTeacher):
    before, after = MeanTeacher.after, Loop.after


class SharesALayer(MeanTeacher):
    def make(self):
        self.other = nn.Sequential(
            self.model[0], copy.deepcopy(self.model[2]).requires_grad_(False)
        )


class NeverCalled(MeanTeacher):
    def loss(self, x):
        return ss.Mean((self.model(x) - self.other[2].bias) ** 2)


class Centre(MeanTeacher):
    def make(self):
        self.other = nn.Module()
        self.other.register_buffer("centre", X[0, :2].clone())

    def after(self, step):
        self.other.centre.lerp_(self.model[2].bias.detach(), 0.1)

    def loss(self, x):
        return ss.Mean((self.model(x) - self.other.centre) ** 2)


@pytest.mark.parametrize(
    ("script", "where"),
    [
        *((each, "2: the loss") for each in (MeanTeacher, MovedFirst, SharesALayer, NeverCalled)),
        (Centre, "2: the loss"),
        (TargetNetwork, "3: the loss"),
        (EvaluatedAverage, "4: `eval"),
    ],
)
def test_weights_that_a_resume_would_lose_stop_the_run(ranks, tmp_path, script, where):
    def train(name, stop_after=None):
        loop = script()
        loop.state["other"] = loop.other
        return loop.train(tmp_path / name, stop_after), loop.other.state_dict()

    for error in ranks.errors(3, lambda: script().train(tmp_path / "lost", micro_batch=5)):
        assert f"Step {where}" in str(error)
        assert "not in the run's `state`" in str(error)
    train("resumed", 5)
    assert_close(train("resumed"), train("whole"))


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_no_checkpoint_lacks_a_target_network(tmp_path, when, replaces):
    """A script that is restarted would go on from that checkpoint with no error."""
    loop = MeanTeacher()

    def synchronize(step):
        if step.number == 6 and replaces:
            loop.other = copy.deepcopy(loop.model).requires_grad_(False)
        elif step.number == 6:
            loop.follow(1.0)

    loop.after = lambda _: None
    setattr(loop, when, synchronize)
    with pytest.raises(ss.SamestepError, match=r"Step 6: .* `0.weight` has changed"):
        loop.train(tmp_path, stop_after=6)
    assert not list(tmp_path.glob("checkpoints/step*"))


class Scheduled(Centre):
    def before(self, step):
        self.other.centre.fill_(1 / step.number)

    def after(self, step): ...


class MadeInEachStep(MeanTeacher):
    def before(self, step):
        self.other = copy.deepcopy(self.model).requires_grad_(False)
        self.other[0].weight *= 0.5

    def after(self, step): ...


class OldPolicy(MeanTeacher):
    def before(self, step):
        self.other.float().load_state_dict(self.model.state_dict())

    def after(self, step):
        step.update(self.learner, self.loss)

    def loss(self, x):
        return ss.Mean((self.model(x) - x[:, :2] - self.other(x.float()) / 2) ** 2)


class LoadedForEachEvaluation(MeanTeacher):
    loss = Loop.loss  # It reaches the other model through `self`.

    def after(self, step):
        if step.number % 2 == 0:
            self.follow(1.0)
            self.run.evaluate(X, squares(self.other))


class CopiedForEachStep(MeanTeacher):
    def before(self, step):
        self.follow(1.0)

    def after(self, step): ...


class Cast(MeanTeacher):
    def before(self, step):
        if step.number >= 3:
            self.other.float()

    def after(self, step): ...

    def loss(self, x):
        return ss.Mean((self.model(x) - self.other(x.to(self.other[0].weight))) ** 2)


class Renormed(MeanTeacher):
    def make(self):
        table = nn.Embedding.from_pretrained(10 + X[:, :2], max_norm=1.0)
        self.other = nn.Sequential(table)

    def after(self, step):
        self.other(torch.tensor([step.number]))

    def loss(self, x):
        return ss.Mean((self.model(x) - self.other(torch.tensor([0]))) ** 2)


FRESH = [CopiedForEachStep, MadeInEachStep, OldPolicy, LoadedForEachEvaluation, Scheduled]


@pytest.mark.parametrize("script", [*FRESH, Cast, Renormed])
def test_other_weights_outside_the_state_resume(script, tmp_path):
    script().train(tmp_path, stop_after=5)
    assert_close(script().train(tmp_path), script().train())


def test_a_sharded_teacher_is_told_from_a_sharded_average(ranks, tmp_path):
    def train(share):
        from torch.distributed.fsdp import fully_shard

        loop = MeanTeacher("fsdp")
        fully_shard(loop.other[0]), fully_shard(loop.other)
        loop.after = lambda _: share and (loop.other.reshard(), loop.follow(share))
        return loop.train(tmp_path / str(share), micro_batch=5)

    (expected := MeanTeacher()).after = lambda _: None
    assert_close(ranks(2, train, 0)[0], expected.train())
    assert all("Step 2: the loss" in str(error) for error in ranks.errors(2, train, 0.1))


@pytest.mark.parametrize("kind", ["average", "saved average", "copy", "teacher"])
def test_an_evaluated_model_that_a_resume_would_lose_is_named(tmp_path, kind):
    loop, other = Loop(), net()
    loop.state |= {"other": Holder(other)} if kind == "saved average" else {}
    share = {"copy": 1.0, "teacher": 0.0}.get(kind, 0.1)

    def after(step):
        for own, new in zip(other.parameters(), loop.model.parameters(), strict=True):
            own.data.lerp_(new.data, share)
        loop.run.evaluate(X, squares(other))

    loop.after = after
    if kind == "average":
        with pytest.raises(ss.SamestepWarning, match="a resume would lose them"):
            loop.train(tmp_path)
    else:
        assert_close(loop.train(tmp_path), Loop().by_hand())
