"""Manual optimization, against stock Lightning with whole steps as its batches."""

from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import samestep as ss
from samestep.errors import CheckpointError, InputError
from tests.lightning_adapter.fitting import make_trainer, on, stock_trainer
from tests.lightning_adapter.test_terms import assert_same, finished
from tests.reference import assert_close

pytestmark = pytest.mark.filterwarnings(
    "error::samestep.SamestepWarning", "ignore:Using ModelCheckpoint with manual"
)

STEP = 7


def data(rows, size=23):
    """An epoch's last step has two samples, so one of three ranks has none."""
    both = torch.randn(size, 6, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return DataLoader(TensorDataset(both[:, :4], both[:, 4:]), rows)


class Gan(L.LightningModule):
    """One `training_step` for both Trainers; only `backpropagate` differs."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        torch.manual_seed(0)
        self.maker = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 4)).double()
        self.critic = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1)).double()
        self.fooled = tm.MeanMetric()

    def backpropagate(self, step, loss):
        if isinstance(step, list):
            self.manual_backward(value := loss(step))
            return value.item()
        return step.backward(loss)["loss"]

    def real_loss(self, batch):
        real = batch[0].requires_grad_()
        scores = self.critic(real)
        [slope] = torch.autograd.grad(scores.sum(), real, create_graph=True)
        self.log("real", scores.mean(), on_epoch=True)
        return F.softplus(-scores).mean() + slope.square().sum(1).mean()

    def fake_loss(self, batch):
        return F.softplus(self.critic(self.maker(batch[1]).detach())).mean()

    def maker_loss(self, batch):
        scores = self.critic(self.maker(batch[1]))
        self.fooled(scores.detach())
        self.log("fooled", self.fooled, on_epoch=True)
        return F.softplus(-scores).mean()

    def training_step(self, step, batch_idx):
        of_maker, of_critic = self.optimizers()
        for _ in range(2):
            self.toggle_optimizer(of_critic)
            of_critic.zero_grad()
            loss = self.backpropagate(step, self.real_loss) + self.backpropagate(
                step, self.fake_loss
            )
            self.clip_gradients(of_critic, 0.2, "norm")
            of_critic.step()
            self.untoggle_optimizer(of_critic)
        self.log("critic_loss", loss, on_epoch=True)
        # Untoggled, and added up over steps.
        self.log("maker_loss", self.backpropagate(step, self.maker_loss))
        if batch_idx % 2:
            of_maker.step()
            of_maker.zero_grad()
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def validation_step(self, batch):
        self.log("val", self.fake_loss(batch))

    def configure_optimizers(self):
        both = [torch.optim.SGD(net.parameters(), 0.3, 0.5) for net in (self.maker, self.critic)]
        total = self.trainer.estimated_stepping_batches
        return both, [torch.optim.lr_scheduler.CosineAnnealingLR(each, total) for each in both]


def stock(kind=Gan, **options):
    return finished(stock_trainer(**{"max_epochs": 2} | options), kind(), data(STEP), data(9, 9))


def ours(rows, kind=Gan, resume=None, strategy=None, **options):
    trainer = make_trainer({"batch_size": STEP} | (strategy or {}), **{"max_epochs": 2} | options)
    return finished(trainer, kind(), data(rows), data(rows, 9), resume=resume)


def saver(folder, every=1):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=every, save_top_k=-1)


@pytest.mark.parametrize(("processes", "rows"), [(1, 3), (1, 7), (2, 2), (3, 2)])
def test_a_gan_with_toggling_clipping_and_schedules(ranks, tmp_path, processes, rows):
    expected = stock(callbacks=[LearningRateMonitor("step")], enable_checkpointing=False)
    assert len(expected[1]["lr-SGD-1"]) == 8
    for found in on(ranks, processes, ours, rows, callbacks=[LearningRateMonitor("step")]):
        assert_same(found, expected)


def test_checkpoints_and_limits_count_steps(tmp_path):
    _, curves = ours(3, max_steps=7, val_check_interval=3, callbacks=[saver(tmp_path, 3)])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step=3.ckpt", "step=6.ckpt"]
    assert [x + 1 for x, _ in curves["val"]] == [3, 6]
    assert [x + 1 for x, _ in curves["maker_loss"]] == list(range(1, 8))


def test_a_resume_on_another_layout_keeps_a_gradient_that_is_being_added_up(ranks, tmp_path):
    ranks(2, ours, 2, callbacks=[saver(tmp_path)])
    expected = stock()
    assert_same(ours(3, resume=tmp_path / "step=1.ckpt"), expected, after=1)
    for found in ranks(3, ours, 1, resume=tmp_path / "step=6.ckpt"):
        assert_same(found, expected, after=6)


def test_a_checkpoint_of_stock_lightning_goes_on_with_the_next_step(tmp_path):
    expected = stock(callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)])
    with pytest.warns(ss.SamestepWarning, match="goes on at step 5"):
        found = ours(3, resume=tmp_path / "epoch=0.ckpt")
    assert_same(found, expected, after=4)


def test_batch_norm_takes_its_groups_in_each_update(ranks):
    class Normalised(Gan):
        def __init__(self):
            super().__init__()
            self.maker.insert(1, nn.BatchNorm1d(5).double())
            self.critic.insert(1, nn.BatchNorm1d(3).double())

    class ByGroups(Normalised):
        def backpropagate(self, step, loss):
            groups = list(zip(*(tensor.split(4) for tensor in step), strict=True))
            value = sum(loss(group) * len(group[0]) for group in groups) / len(step[0])
            self.manual_backward(value)

    expected, _ = stock(changed(in_turn, ByGroups, maker_loss=plain_maker_loss))
    kind = changed(in_turn, Normalised, maker_loss=plain_maker_loss)
    for weights, _ in ranks(2, ours, 4, kind, strategy={"norm_group": 4}):
        assert_close(weights, expected)
    with pytest.raises(InputError, match="norm_group"):
        ours(4, kind)


def plain_maker_loss(self, batch):
    return F.softplus(-self.critic(self.maker(batch[1]))).mean()


class Sharded(Gan):
    def configure_model(self):
        for net in (self.maker, self.critic):
            fully_shard(net, mesh=self.device_mesh["data_parallel"])

    def real_loss(self, batch):
        return F.softplus(-self.critic(batch[0])).mean()


class Unsharded(Gan):
    real_loss = Sharded.real_loss


@pytest.mark.filterwarnings("ignore:FSDP2")
def test_sharded_networks_resume_unsharded_and_back(ranks, tmp_path):
    def run(folder, resume=None):
        return ours(2, Sharded, resume, callbacks=[saver(tmp_path / folder)])[1]

    expected = stock(Unsharded)
    ranks(2, run, "first")
    assert_same(ours(3, Unsharded, tmp_path / "first/step=3.ckpt"), expected, after=3)
    curves, _ = ranks(2, run, "second", tmp_path / "first/step=5.ckpt")
    weights = torch.load(tmp_path / "second/step=8.ckpt")["state_dict"]
    assert_same((weights, curves), expected, after=5)


class Noisy(Gan):
    """It draws in the transfer hook, in each loss, and in `training_step` itself."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + torch.randn_like(batch[0]), batch[1]]

    def loss(self, name, shift, batch):
        noise = torch.randn(len(batch[0]), 2, dtype=torch.float64)
        self.log_dict({f"{name}_data": batch[0].mean(), f"{name}_noise": noise.mean()})
        return F.softplus(self.critic(F.dropout(self.maker(noise), 0.3) - batch[0]) + shift).mean()

    def training_step(self, step):
        for name, optimizer in zip(("maker", "critic"), self.optimizers(), strict=True):
            optimizer.zero_grad()
            step.backward(partial(self.loss, name, torch.rand(()).item()))
            optimizer.step()


def test_each_update_has_its_own_noise_which_no_layout_changes(ranks, tmp_path):
    whole = ours(STEP, Noisy, callbacks=[saver(tmp_path)])
    curves = whole[1]
    assert curves["maker_data"] == curves["critic_data"]
    assert len({y for name in ("maker_noise", "critic_noise") for _, y in curves[name]}) == 16
    assert_same(ours(2, Noisy), whole)
    for found in ranks(3, ours, 2, Noisy, tmp_path / "step=2.ckpt"):
        assert_same(found, whole, after=2)


def changed(training_step, base=Gan, **members):
    return type("Changed", (base,), {"training_step": training_step} | members)


def test_terms_a_joint_and_a_closure():
    def scores(self, batch):
        return self.critic(self.maker(batch[1]) - batch[0])

    def training_step(self, step):
        def terms(batch):
            own, wanted = scores(self, batch), batch[0][:, :1] > -0.5
            if isinstance(step, list):
                return own.square()[wanted].mean() + own.cos().mean()
            return ss.Mean(own.square(), where=wanted) + ss.Mean(own.cos())

        def spread(batch):
            return scores(self, batch).var()

        def closure():
            of_critic.zero_grad()
            return self.backpropagate(step, terms)

        of_maker, of_critic = self.optimizers()
        of_critic.step(closure)
        of_maker.zero_grad()
        joint = ss.Joint(partial(scores, self), torch.var)
        self.log("spread", self.backpropagate(step, spread if isinstance(step, list) else joint))
        of_maker.step()

    def configure_optimizers(self):
        search = torch.optim.LBFGS(self.critic.parameters(), 0.1, max_iter=2)
        return torch.optim.SGD(self.maker.parameters(), 0.3), search

    kind = changed(training_step, configure_optimizers=configure_optimizers)
    assert_same(ours(3, kind, max_epochs=1), stock(kind, max_epochs=1))


def in_turn(self, step):
    for optimizer, loss in zip(self.optimizers(), (self.maker_loss, self.fake_loss), strict=True):
        optimizer.zero_grad(set_to_none=False)
        self.backpropagate(step, loss)
        optimizer.step()


def with_scaler():
    return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**24))]


def test_an_overflow_is_replayed_while_gradients_add_up():
    class Steep(Gan):
        """Its gradients pass through float16, one at a lower scale than the other."""

        def training_step(self, step):
            optimizer = self.optimizers()[1]
            optimizer.zero_grad()
            for factor in (0.1, 30):
                self.backpropagate(step, partial(self.loss, factor))
            optimizer.step()

        def loss(self, factor, batch):
            return self.critic(batch[0]).half().double().sin().mean() * factor

        def on_before_optimizer_step(self, optimizer):
            self.log("norm", torch.cat([p.grad.flatten() for p in self.critic.parameters()]).norm())
            self.clip_gradients(optimizer, 0.1, "norm")

    # The weights are float64, so float16 alone rounds.
    assert_close(ours(3, Steep, plugins=with_scaler()), stock(Steep), 2e-3)
    with pytest.raises(InputError, match="still holds the loss scale"):
        ours(3, plugins=with_scaler())


@pytest.mark.parametrize("plugins", [list, with_scaler])
def test_a_skipped_gradient_moves_nothing(plugins):
    def maker_loss(self, batch):
        return Gan.maker_loss(self, batch) * (torch.nan if self.global_step == 1 else 1)

    def weights(steps):
        kind, skips = changed(in_turn, maker_loss=maker_loss), {"on_nonfinite": "skip"}
        return ours(3, kind, strategy=skips, max_steps=steps, plugins=plugins())[0]

    first = weights(1)
    with pytest.warns(ss.SamestepWarning, match=r"Step 2 \(backward 1\): the loss is nan"):
        second = weights(2)
    assert {name.split(".")[0] for name in first if not first[name].equal(second[name])} == {
        "critic"
    }


def keeps_the_fakes(self, step):
    def maker_loss(batch):
        self.fakes = self.maker(batch[1])
        return self.critic(self.fakes).mean()

    step.backward(maker_loss)
    step.backward(lambda batch: self.critic(self.fakes.detach()).mean())


def keeps_them_in_a_variable(self, step):
    def maker_loss(batch):
        nonlocal fakes
        fakes = self.maker(batch[1]).detach()
        return self.maker_loss(batch)

    fakes = None
    step.backward(maker_loss)
    step.backward(lambda batch: self.critic(torch.cat([batch[0], fakes])).mean())


def keeps_a_number(self, step):
    def maker_loss(batch):
        loss = self.maker_loss(batch)
        self.balance = self.maker(batch[1]).mean().item()
        return loss

    step.backward(maker_loss)
    self.rate = 0.1 * self.balance


def couples_the_second(self, step):
    def loss(power, batch):
        return self.critic(batch[0]).mean() ** power

    for power in (1, 2):
        step.backward(partial(loss, power))


def steps_in_the_loss(self, step):
    step.backward(lambda batch: self.optimizers()[0].step() or self.fake_loss(batch))


def saves_midway(self, step):
    in_turn(self, step)
    self.trainer.save_checkpoint("never.ckpt")


def becomes_automatic(self, step):
    self.automatic_optimization = True


REFUSED = {
    "so it gets no batch.*step.backward": lambda self, batch: self.fake_loss(batch),
    "gives `training_step` no batch": lambda self, batch: self.critic(batch),
    "cannot use `manual_backward`": lambda self, _: self.manual_backward(self.critic[0].bias.sum()),
    "was given a Tensor": lambda self, step: step.backward(self.critic[0].bias.sum()),
    "trains nothing that is returned": lambda self, step: self.fake_loss,
    "called inside a loss": lambda self, step: step.backward(lambda _: step.backward(len)),
    "`Changed.fakes` was set by a loss": keeps_the_fakes,
    "`Changed.balance` was set by a loss": keeps_a_number,
    "`fakes` was set by a loss": keeps_them_in_a_variable,
    r"backward 2\) is cut .* grouped differently": couples_the_second,
    "stepped inside a loss": steps_in_the_loss,
    '"fooled" was updated in `training_step` itself': lambda self, step: self.fooled.update(1.0),
    "cannot be saved in the middle": saves_midway,
    "`automatic_optimization` was changed": becomes_automatic,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        ours(3, changed(REFUSED[message]))


def test_hooks_see_what_a_loss_has_kept():
    def training_step(self, step):
        step.backward(lambda batch: setattr(self, "real", batch[0]) or self.fake_loss(batch))

    def on_train_batch_end(self, *_):
        self.log("kept", float(len(self.real)))

    _, curves = ours(1, changed(training_step, on_train_batch_end=on_train_batch_end), max_steps=1)
    assert curves["kept"] == [(0, 1)]


def test_a_checkpoint_of_half_a_step_is_not_resumed(tmp_path):
    def fake_loss(self, batch):
        return {}["broken"] if self.global_step == 1 else Gan.fake_loss(self, batch)

    with pytest.raises(KeyError):
        ours(3, changed(in_turn, fake_loss=fake_loss), callbacks=[OnExceptionCheckpoint(tmp_path)])
    with pytest.raises(CheckpointError, match="after an error in the middle"):
        ours(3, changed(in_turn), tmp_path / "on_exception.ckpt")


def test_ranks_that_take_other_branches_stop_together(ranks):
    def training_step(self, step):
        step.backward(self.fake_loss)
        if self.global_rank:
            step.backward(self.maker_loss)

    for error in ranks.errors(2, ours, 3, changed(training_step)):
        assert isinstance(error, ss.SamestepError)
        assert "backward 2" in str(error)


def test_several_optimizers_are_not_left_to_automatic_optimization():
    class Automatic(Gan):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = True

        def training_step(self, batch):
            return self.maker_loss(batch)

    class Late(Automatic):
        def configure_optimizers(self):
            return torch.optim.SGD(self.maker.parameters())

        def on_train_start(self):
            self.trainer.optimizers += [torch.optim.SGD(self.critic.parameters())]

    with pytest.raises(RuntimeError, match="only supported with manual optimization"):
        ours(3, Automatic)
    with pytest.raises(InputError, match="has 2 optimizers"):
        ours(3, Late)
    with pytest.raises(InputError, match="nothing would step"):
        ours(3, strategy={"loss": len})
