"""Other people's subclasses and losses, against the stock Trainer with whole steps as batches."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import Trainer

import samestep as ss
from samestep.transformers import SameStepTrainer
from tests import reference
from tests.transformers_adapter.support import Tagger, arguments, collate, quiet, records, targets

DATA = records(reference.sentences(30))
_TIMES = ("runtime", "per_second", "total_flos", "preparation_time", "train_loss")


def train(folder, kind, rows=None, *, resume=None, changes=None, **keywords):
    """With no `rows`, on whole steps without samestep. `loss` is a function of the model."""
    torch.manual_seed(0)
    model = Tagger().double()
    sizes = {"per_device_train_batch_size": rows or 8, "per_device_eval_batch_size": rows or 100}
    settings = {"optim": "sgd", "learning_rate": 0.3, "train_sampling_strategy": "sequential"}
    settings |= {"logging_steps": 2, "eval_strategy": "epoch", **sizes, **(changes or {})}
    if rows:
        kind = kind if issubclass(kind, SameStepTrainer) else type("B", (SameStepTrainer, kind), {})
        own = {"loss": keywords["loss"](model)} if "loss" in keywords else {"count": targets}
        keywords |= {"batch_size": 8, **own}
    trainer = kind(model, arguments(folder, **settings), collate, DATA[:19], DATA[19:], **keywords)
    quiet(trainer).train(resume_from_checkpoint=resume)
    logs = [
        {name: value for name, value in row.items() if not name.endswith(_TIMES)}
        for row in trainer.state.log_history
    ]
    return model.state_dict(), logs


def assert_same(runs, expected):
    for run in runs:
        assert [row.keys() for row in run[1]] == [row.keys() for row in expected[1]]
        reference.assert_close(run, expected, 1e-6)  # Trainer adds its losses in float32.


class Wrapping(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["labels"] = inputs["labels"].masked_fill(inputs["labels"] == 2, 1)
        return super().training_step(model, inputs, num_items_in_batch)


class Rewriting(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs))
        self.accelerator.backward(loss / 2)
        self.accelerator.backward(self.compute_loss(model, inputs) / 4)
        return loss.detach()


class Gathering(Trainer):
    """Every way in which subclasses gather a metric."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.metrics, self.tokens = defaultdict(list), 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs, labels, accelerator = model(**inputs), inputs["labels"], self.accelerator
        gather, logits = accelerator.gather_for_metrics, outputs["logits"].detach()
        right, count = gather(((logits.argmax(-1) == labels).sum(), targets(inputs)))
        lengths = (inputs["input_ids"] != 0).sum(1)
        words = gather(accelerator.pad_across_processes(inputs["input_ids"], dim=1))
        self.tokens += accelerator.reduce(lengths.sum()).item()
        values = {
            "accuracy": right.sum() / count.sum(),
            "mean over targets": gather(outputs["loss"].detach()).mean(),
            "mean over samples": gather(logits[:, 0, 0].mean()).sum() / accelerator.num_processes,
            "longest": gather(lengths.max()).max(),
            "any rare word": gather((inputs["input_ids"] == reference.RARE).any().float()).max(),
            "median": gather(lengths).median(),
            "last word of the first": words[0, words[0].count_nonzero() - 1],
            "tokens": torch.tensor(self.tokens),
        }
        for name, value in values.items():
            self.metrics[name].append(value.item())
        if model.training and self.state.global_step == 2:
            self.log({"inside": values["median"].item()})
        return (outputs["loss"], outputs) if return_outputs else outputs["loss"]

    def log(self, logs, start_time=None):
        if "inside" not in logs:
            logs |= {name: sum(each) / len(each) for name, each in self.metrics.items()}
            self.metrics.clear()
        super().log(logs, start_time)


@pytest.mark.parametrize(
    ("kind", "processes", "rows"),
    [(Wrapping, 2, 3), (Rewriting, 3, 1), (Gathering, 3, 2), (Gathering, 1, 1), (Gathering, 1, 8)],
)
def test_a_subclass_gives_what_it_gives_on_whole_steps(ranks, tmp_path, kind, processes, rows):
    [expected] = ranks(1, train, tmp_path, kind)
    assert_same(ranks(processes, train, tmp_path, kind, rows), expected)


def two_means(model, batch):
    logits, labels = model(batch["input_ids"])["logits"], batch["labels"]
    errors = F.cross_entropy(logits.mT, labels, reduction="none")
    size = ss.Mean(logits[:, 0].square())
    return {"loss": ss.Mean(errors, where=labels != -100) + size, "size": size}


def match(first, second):
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def joint(model):
    return ss.Joint(lambda batch: model(batch["input_ids"])["logits"][:, 0].chunk(2, 1), match)


class WholeTwoMeans(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        size = outputs["logits"][:, 0].square().mean()
        self.sizes = [*getattr(self, "sizes", []), size.item()]
        return (outputs["loss"] + size, outputs) if return_outputs else outputs["loss"] + size

    def log(self, logs, start_time=None):
        for name in logs.keys() & {"loss", "eval_loss"}:
            mine = self.sizes[-1:] if name == "eval_loss" else self.sizes
            logs[name.replace("loss", "size")] = sum(mine) / len(mine)
            del self.sizes[-len(mine) :]
        super().log(logs, start_time)


class TermsInLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        terms = two_means(model, inputs)
        return (terms, model(**inputs)) if return_outputs else terms


class TermsThroughStep(TermsInLoss):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs, num_items_in_batch)


class TermsInStep(TermsInLoss):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return two_means(model, inputs)


def first_score(prediction):
    return {"score": prediction.predictions[:, 0, 0].mean()}


@pytest.mark.parametrize("kind", [TermsInLoss, TermsThroughStep, TermsInStep, Trainer])
def test_terms_are_trained_logged_and_resumed(ranks, tmp_path, kind):
    common = {"changes": {"save_strategy": "steps", "save_steps": 1}}
    common["compute_metrics"] = first_score
    [expected] = ranks(1, train, tmp_path / "stock", WholeTwoMeans, **common)
    if kind is Trainer:
        common["loss"] = lambda model: lambda batch: two_means(model, batch)
    assert_same(ranks(2, train, tmp_path, kind, 3, **common), expected)
    checkpoint = str(tmp_path / "checkpoint-1")
    assert_same(ranks(3, train, tmp_path / "later", kind, 1, resume=checkpoint, **common), expected)


class WholeJoint(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        loss = match(*outputs["logits"][:, 0].chunk(2, 1))
        return (loss, outputs) if return_outputs else loss


def test_a_joint_spans_the_step(ranks, tmp_path):
    steps = {"changes": {"per_device_eval_batch_size": 8}}
    [expected] = ranks(1, train, tmp_path, WholeJoint, **steps)
    assert_same(ranks(3, train, tmp_path, Trainer, 2, loss=joint), expected)


class ReadsGradient(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]
        return loss


class Perturbs(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.model.out.weight.data += 1
        loss = super().training_step(model, inputs, num_items_in_batch)
        self.model.out.weight.data -= 1
        return loss


class Skips(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return torch.zeros(())


class HalfGathered(Trainer):
    def compute_loss(self, model, inputs, **keywords):
        self.seen = self.accelerator.gather(targets(inputs)).sum().item()
        self.widths = [inputs["input_ids"].shape[1]]
        return super().compute_loss(model, inputs, **keywords)


class GathersARecall(Trainer):
    def compute_loss(self, model, inputs, **keywords):
        logits, is_one = model(**inputs)["logits"].detach(), inputs["labels"] == 1
        self.accelerator.gather(logits[is_one].sum() / is_one.sum().clamp(min=1))
        return super().compute_loss(model, inputs, **keywords)


class WeighsItsEvaluation(Trainer):
    def prediction_step(self, model, inputs, *_):
        logits = model(**inputs)["logits"].mT
        return F.cross_entropy(logits, inputs["labels"], reference.CLASS_WEIGHTS), None, None


class GathersSometimes(Trainer):
    def compute_loss(self, model, inputs, **keywords):
        if len(inputs["labels"]) > 2:
            self.accelerator.gather(targets(inputs))
        return super().compute_loss(model, inputs, **keywords)


@pytest.mark.parametrize(
    ("kind", "keywords", "message"),
    [
        (ReadsGradient, {}, "reads a gradient.*on_pre_optimizer_step"),
        (Perturbs, {"audit": False}, "changes a weight"),
        (Skips, {}, "neither called"),
        (HalfGathered, {}, r"`self.widths\[-1\]` comes from its own batch alone"),
        (GathersARecall, {}, "no sum, mean or extreme"),
        (WeighsItsEvaluation, {}, "evaluation's loss on 3 samples"),
        (GathersSometimes, {}, "gathers other things"),
        (Wrapping, {"loss": joint}, "`training_step` would have no effect"),
        (Trainer, {"loss": lambda _: lambda b: ss.Collect(b["labels"])}, "logs only numbers"),
    ],
)
def test_what_cannot_be_right_stops(tmp_path, kind, keywords, message):
    with pytest.raises(ss.SamestepError, match=message):
        train(tmp_path, kind, 3, **keywords)


class Generating(SameStepTrainer, transformers.Seq2SeqTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs, num_items_in_batch)


def translate(folder, kind, rows, **keywords):
    import peft

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    lora = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, init_lora_weights=False)
    model = peft.get_peft_model(transformers.T5ForConditionalGeneration(config), lora)
    settings = arguments(folder, per_device_train_batch_size=rows, optim="sgd", learning_rate=0.3)
    names = ("use_cpu", "report_to", "disable_tqdm", "optim", "learning_rate", "num_train_epochs")
    args = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        train_sampling_strategy="sequential",
        predict_with_generate=True,
        generation_max_length=13,
        save_strategy="no",
        **{name: getattr(settings, name) for name in names},
    )

    def masked(samples):
        batch = collate(samples)
        return batch | {"attention_mask": (batch["input_ids"] != 0).long()}

    trainer = quiet(kind(model, args, masked, DATA[:19], **keywords))
    trainer.train()
    output = trainer.predict(DATA[19:27])
    return model.state_dict(), output.predictions, output.metrics["test_loss"]


def test_generation_with_an_adapter_and_a_step_of_ones_own(ranks, tmp_path):
    [expected] = ranks(1, translate, tmp_path, transformers.Seq2SeqTrainer, 8)
    for run in ranks(2, translate, tmp_path, Generating, 3, batch_size=8):
        reference.assert_close(run, expected, 1e-5)
