"""One way to train through each of the four front ends.

The model is called with a batch of rows and returns its mean loss, over the rows whose first
number is positive. Each function trains it in place by plain SGD on consecutive steps of `data`.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import samestep as ss
from tests.tagging import rank

BATCH_SIZE, RATE = 12, 0.1


def targets(rows):
    return (rows[:, 0] > 0).sum()


def sgd(model, momentum=0.5):
    return torch.optim.SGD(model.parameters(), RATE, momentum)


def whole_batch(model, data, **_):
    optimizer = model.make_optimizer(model)
    for rows in data.split(BATCH_SIZE):
        optimizer.zero_grad()
        model(rows.clone()).backward()
        optimizer.step()


def run(model, data, *, micro_batch, count=targets, folder=None, fp16=False, **options):
    optimizer = model.make_optimizer(model)
    learner = ss.Learner(model, optimizer, precision="fp16" if fp16 else None)
    group = options.pop("norm_group", None)
    plan = ss.Plan(len(data), batch_size=BATCH_SIZE, epochs=1, shuffle=False, norm_group=group)
    options |= {"micro_batch": micro_batch, "directory": folder, "progress": False}
    with ss.Run(plan, data, state={"net": learner}, **options) as steps:
        for step in steps:
            step.update(learner, _mean_of(model, count))
            if folder:
                step.save()


def _mean_of(model, count):
    def loss(rows):
        number = count(rows)  # First, since the model may write to its batch.
        return ss.Mean.from_mean(model(rows), number)

    return loss


def backward(model, data, *, micro_batch, count=targets, folder=None, fp16=False, **options):
    options.pop("audit", None)
    optimizer, scaler = model.make_optimizer(model), torch.amp.GradScaler("cpu", enabled=fp16)
    processes = dist.get_world_size() if dist.is_initialized() else 1
    saved, first = folder and Path(folder, "saved"), 0
    if saved and saved.exists():
        first, weights, state = torch.load(saved)
        model.load_state_dict(weights), optimizer.load_state_dict(state)
    for number, rows in list(enumerate(data.split(BATCH_SIZE), 1))[first:]:
        own = rows.split(micro_batch)[rank() :: processes]
        ss.backward(model, own, _mean_of(model, count), scaler=scaler, **options)
        scaler.step(optimizer)
        scaler.update()
        if saved and not rank():
            torch.save((number, model.state_dict(), optimizer.state_dict()), saved)


def lightning(model, data, *, micro_batch, count=targets, folder=None, fp16=False, **options):
    import lightning as L

    from tests.lightning_adapter.fitting import make_trainer

    class Module(L.LightningModule):
        def training_step(self, rows):
            return self.net(rows)

        def configure_optimizers(self):
            return model.make_optimizer(model)

    module = Module()
    module.net = model
    savers = [L.pytorch.callbacks.ModelCheckpoint(folder, "saved", every_n_train_steps=1)]
    trainer = make_trainer(
        {"batch_size": BATCH_SIZE, "count": count, **options},
        max_epochs=1,
        logger=False,
        callbacks=savers if folder else [],
        plugins=[L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
        if fp16
        else [],
    )
    saved = folder and next(Path(folder).glob("saved*"), None)
    trainer.fit(module, torch.utils.data.DataLoader(data, micro_batch), ckpt_path=saved)


def trainer(model, data, *, micro_batch, count=targets, folder=None, fp16=False, **options):
    from samestep.transformers import SameStepTrainer
    from tests.transformers_adapter.support import arguments, quiet

    class Wrapped(torch.nn.Module):
        def forward(self, rows):
            return {"loss": self.net(rows)}

    wrapped = Wrapped()
    wrapped.net = model
    saving = {"save_strategy": "steps", "save_steps": 1} if folder else {}
    with tempfile.TemporaryDirectory() as scratch:
        own = SameStepTrainer(
            wrapped,
            arguments(
                folder or scratch, num_train_epochs=1, lr_scheduler_type="constant", **saving
            ),
            train_dataset=[{"rows": row} for row in data],
            optimizers=(model.make_optimizer(model), None),
            batch_size=BATCH_SIZE,
            micro_batch=micro_batch,
            count=lambda batch: count(batch["rows"]),
            shuffle=False,
            **options,
        )
        if fp16:  # Trainer makes one only for a GPU.
            own.accelerator.scaler = torch.amp.GradScaler("cpu")
        quiet(own).train(resume_from_checkpoint=bool(folder and any(Path(folder).iterdir())))
