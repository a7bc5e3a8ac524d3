"""Training on the simulated accelerator: the CPU's results, with no stray tensor and no wait."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep import Collect, Joint, Mean
from tests.reference import assert_close

GENERATOR = torch.Generator().manual_seed(0)
DATA = [
    (torch.randn(6, generator=GENERATOR), torch.tensor(n % 3 if n % 4 else -100)) for n in range(48)
]


def device():
    from tests.devices import simulated

    return simulated


def each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def masked(model, batch):
    return Mean(each(model, batch), where=batch[1] != -100)


def by_mean(model, batch):
    return Mean.from_mean(F.cross_entropy(model(batch[0]), batch[1]), (batch[1] != -100).sum())


def reusing_its_count(model, batch):
    count = vars(model).setdefault("count", [torch.zeros((), device=batch[1].device)])[0]
    return Mean.from_sum(each(model, batch).sum(), count.copy_((batch[1] != -100).sum()))


LOSSES = {
    "boolean mask": masked,
    "integer mask": lambda m, b: Mean(each(m, b), where=(b[1] != -100).long()),
    "weights": lambda m, b: Mean(each(m, b), weight=b[0][:, 0].abs()),
    "from_mean": by_mean,
    "reused count": reusing_its_count,
    "Collect": lambda m, b: {"loss": masked(m, b), "y": Collect(b[1]), "n": ss.Sum(b[1] > 0)},
    "two denominators": lambda m, b: masked(m, b) + Mean(m(b[0]) ** 2),
    "Joint": None,
}
LAYERS = {"tanh": nn.Tanh, "dropout": nn.Dropout, "BatchNorm": lambda: nn.BatchNorm1d(8)}


def train(where, loss="boolean mask", layer="tanh", *, stop=None, rows=2, data=DATA, **options):
    """Returns the model's state, the loop's, and where its last step waited."""
    simulated = device()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), LAYERS.get(layer, layer)(), nn.Linear(8, 3)).to(where)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    learner = ss.Learner(model, optimizer, clip_norm=0.5)
    own = {"average": None, "seen": torch.zeros(0), "moved": torch.zeros(8), "host": None}
    function = Joint(lambda b: model(b[0]), lambda r: (r @ r.T).softmax(1).diag().mean())
    if loss != "Joint":

        def function(batch):
            return LOSSES.get(loss, loss)(model, batch)

    plan = ss.Plan(48, batch_size=16, steps=6, norm_group=2 if layer == "BatchNorm" else None)
    state = {"net": learner, "own": own}
    with ss.Run(plan, data, state=state, micro_batch=rows, progress=False, **options) as run:
        for step in run:
            simulated.waits.clear()
            simulated.collectives.clear()
            result = step.update(learner, function)
            waits = list(simulated.waits)
            bias = model[0].bias.detach()
            if step.number == 1:
                own.update(average=bias.clone(), seen=bias[:0], moved=bias * 2, host=bias.cpu())
            own["average"] = own["average"].lerp(bias, 0.1)
            own["seen"], own["moved"] = torch.cat([own["seen"], bias]), own["moved"] + bias
            own["host"] = own["host"] + bias.cpu()
            if step.number == stop:
                step.save()
                break
    values = model.state_dict() | own | {"loss": torch.tensor(result["loss"])}
    return {name: value.cpu() for name, value in values.items()}, waits


def near(first, second):
    assert_close(first, second, 1e-5)


def compared(loss, layer, options):
    device().missing_dtypes.add(torch.float64)  # As on Apple's MPS.
    try:
        return [train(where, loss, layer, **options) for where in ("fake", "cpu")]
    finally:
        device().missing_dtypes.clear()


CASES = [(loss, "tanh", {}) for loss in LOSSES] + [
    ("boolean mask", "dropout", {}),
    ("Joint", "dropout", {}),
    ("boolean mask", "BatchNorm", {}),
    ("boolean mask", "BatchNorm", {"bitwise": True}),
    ("from_mean", "dropout", {"bitwise": True}),
]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(("loss", "layer", "options"), CASES)
def test_a_step_is_the_cpus_and_waits_once(ranks, processes, loss, layer, options):
    for (found, waits), (expected, _) in ranks(processes, compared, loss, layer, options):
        near(found, expected)
        # The pass that counts has to be read before the one that trains.
        assert len(waits) == 1 + (loss == "two denominators"), waits


def test_the_device_notices_what_it_should(ranks):
    def misuse():
        simulated, values = device(), torch.ones(3).to("fake", non_blocking=True)
        for wait in (values.sum().item, values.cpu, lambda: values[values > 0]):
            simulated.waits.clear()
            wait()
            assert simulated.waits
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with simulated.module.stream(simulated.Stream()):
            early = torch.ones(3).to("fake", non_blocking=True)
        with pytest.raises(RuntimeError, match="waited for"):
            early * 2

    ranks(1, misuse)


@pytest.mark.parametrize("noise", ["sample", "micro_batch"])
def test_state_resumes_where_it_lived(ranks, tmp_path, noise):
    options = {"layer": "dropout", "noise": noise}
    ranks(2, train, "fake", stop=3, directory=tmp_path, **options)
    resumed = ranks(2, train, "fake", directory=tmp_path, **options)
    assert_close(resumed[1][0], ranks(2, train, "fake", **options)[0][0], 0)


def test_state_from_a_device_resumes_on_the_cpu(ranks, tmp_path):
    ranks(1, train, "fake", stop=3, directory=tmp_path)
    near(ranks(1, train, "cpu", directory=tmp_path)[0][0], ranks(1, train, "cpu")[0][0])


def test_batches_are_pinned_and_copied_on_a_stream_of_their_own(ranks):
    def expanded(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs, labels, torch.ones(1).expand(len(samples), 5)

    def run():
        device().copies_ahead.clear()
        train("fake", collate=expanded, audit=False)
        return sum(device().copies_ahead)

    assert ranks(1, run) == [6 * 16 * (6 * 4 + 8 + 5 * 4)]


def test_rows_travel_on_the_device_and_still_buffers_not_at_all(ranks):
    def run():
        train("fake", "Joint", lambda: nn.BatchNorm1d(8).eval())
        return device().collectives

    for sent in ranks(2, run):
        assert ("allgather_", 8 * 3 * 4) in sent
        assert not [name for name, _ in sent if name == "broadcast_"]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.0 GB)"),
    ],
)
def test_any_devices_lack_of_memory_is_retried(ranks, error):
    def run():
        def greedy(model, batch):
            if len(batch[1]) > 4:
                raise error
            return masked(model, batch)

        before = device().module.emptied
        with pytest.warns(ss.SamestepWarning, match="micro_batch=4"):
            found, _ = train("fake", greedy, rows=8)
        near(found, train("cpu")[0])
        return device().module.emptied - before

    assert ranks(1, run) == [1]


@pytest.mark.parametrize("processes", [1, 2])
def test_bad_values_are_refused_when_they_are_read(ranks, processes):
    def run():
        train("fake", lambda m, b: Mean(each(m, b), where=b[1]), audit=False)

    for error in ranks.errors(processes, run):
        assert "other than 0 and 1" in str(error)


def fit(where, rows, count):
    import lightning

    from samestep.lightning import SameStepStrategy

    simulated, waits = device(), []

    class Accelerator(lightning.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device(where)]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Linear(6, 3)

        def training_step(self, batch, _):
            loss = F.cross_entropy(logits := self.net(batch[0]), batch[1])
            self.log("loss", loss)
            self.log("size", logits.abs().mean(), batch_size=torch.ones_like(batch[1]).sum())
            return loss

        def on_train_batch_start(self, *_):
            simulated.waits.clear()

        def on_train_batch_end(self, *_):
            waits[:] = [each for each in simulated.waits if "/samestep/" in each]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    strategy = SameStepStrategy(batch_size=16, count=count, audit=False)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    trainer = lightning.Trainer(
        accelerator=Accelerator(), devices=1, strategy=strategy, max_steps=6, **quiet
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(DATA, rows))
    return (
        module.cpu().state_dict(),
        {k: v.item() for k, v in trainer.logged_metrics.items()},
        waits,
    )


def test_lightning_waits_twice_for_any_number_of_micro_batches(ranks):
    def run():
        def count(batch):
            return (batch[1] != -100).sum()

        warnings.simplefilter("ignore")
        with pytest.raises(ss.SamestepError, match="wrong count"):
            fit("fake:0", 2, lambda batch: torch.ones_like(batch[1]).sum())
        return [fit(*each, count) for each in [("cpu", 16), ("fake:0", 8), ("fake:0", 2)]]

    (weights, logged, _), *others = ranks(1, run)[0]
    for own_weights, own_logged, waits in others:
        near(own_weights, weights)
        assert own_logged == pytest.approx(logged, rel=1e-5)
        assert len(waits) == 2, waits


def fine_tune(folder, where, rows):
    import transformers

    from samestep.transformers import SameStepTrainer

    simulated, waits = device(), []

    class Arguments(transformers.TrainingArguments):
        device = property(lambda self: self._setup_devices and torch.device(where))

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            simulated.waits.clear()

        def on_step_end(self, *_, **__):
            waits[:] = [each for each in simulated.waits if "/samestep/" in each]

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation="eager", **sizes)
    tokens = torch.randint(16, (16, 6))
    data = [{"input_ids": row, "labels": row.where(row > 4, -100)} for row in tokens]
    arguments = Arguments(
        folder,
        per_device_train_batch_size=rows,
        max_steps=3,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.LlamaForCausalLM(config).to(where)
    options = {"train_dataset": data, "callbacks": [Watch], "batch_size": 8, "audit": False}
    trainer = SameStepTrainer(model, arguments, **options)
    trainer.accelerator.device_placement = False
    trainer.train()
    assert model.device.type == torch.device(where).type
    return model.cpu().state_dict(), waits


def test_trainer_waits_once_for_any_number_of_micro_batches(ranks, tmp_path):
    layouts = [("cpu", 8), ("fake:0", 4), ("fake:0", 2)]
    (weights, _), *others = ranks(1, lambda: [fine_tune(tmp_path, *each) for each in layouts])[0]
    for own_weights, waits in others:
        near(own_weights, weights)
        assert len(waits) == 1, waits
