"""Streams in the frameworks, against the whole-batch loop on the steps that a `Run` takes."""

import json
from functools import partial

import pytest
from click.testing import CliRunner
from torch.utils.data import ChainDataset, ConcatDataset

import samestep as ss
from samestep.cli.plan import plan
from tests import reference
from tests.streams.support import steps_of
from tests.training.test_pretraining import DATA, LENGTHS, SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware")

SHARDS = [range(7), range(7, 8), range(8, 18)]
CASES = {
    "one": {"batch_size": {1: 3, 3: 17}, "shuffle_buffer": 5},
    "mix": {"batch_tokens": 12 * max(LENGTHS), "mix": [2, 1], "shuffle_buffer": 5},
}
STEPS = 10


def picked(rows, numbers):
    return [rows[number] for number in numbers]


def data_of(rows, kind):
    stream = ss.Stream(partial(picked, rows), shards=SHARDS)
    return stream if kind == "one" else ChainDataset([stream, picked(rows, range(18, len(rows)))])


def options_of(kind, lengths):
    return CASES[kind] | {"seed": 0} | ({"lengths": lengths} if kind == "mix" else {})


def expected_of(kind):
    rows = [{"id": number} for number in range(len(SENTENCES))]
    size = None if kind == "one" else [None, len(rows) - 18]
    options = options_of(kind, lambda record: LENGTHS[record["id"]])
    steps = steps_of(partial(data_of, rows, kind), size, steps=STEPS, **options)
    return reference.train(SENTENCES, list(steps.values()))[0]


def fitted(kind, folder, resume=None, **more):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.lightning_adapter.fitting import Tagging, fit, loader

    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    resume = resume and folder / f"step={resume}.ckpt"
    train = loader(data_of(DATA, kind), 3)
    options = options_of(kind, lambda record: len(record[0]))
    return fit(Tagging(), train, options, resume=resume, callbacks=[saver], max_steps=STEPS, **more)


@pytest.mark.parametrize("kind", CASES)
def test_lightning(kind, ranks, tmp_path):
    pytest.importorskip("lightning")
    from tests.lightning_adapter.fitting import on

    expected = expected_of(kind)
    weights, curves = fitted(kind, tmp_path)
    reference.assert_close(weights, expected)
    for weights, later in on(ranks, 2, fitted, kind, tmp_path, 8):
        reference.assert_close(weights, expected)
        assert kind == "one" or later["mix/1/tokens"] == curves["mix/1/tokens"][8:]
    with pytest.raises(ss.SamestepError, match="a stream is one epoch"):
        fitted(kind, tmp_path, limit_train_batches=3)


def test_lightning_goes_on_in_a_second_fit_with_workers_and_validation(tmp_path):
    lightning = pytest.importorskip("lightning")
    import torch
    from torch.utils.data import DataLoader

    from samestep.lightning import SameStepStrategy
    from tests.streams.support import Seekable, collate

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}
            self.validated = []

        def training_step(self, batch):
            self.seen[self.global_step + 1] = sorted(batch[0].tolist())
            return (self.weight * batch[1]).mean()

        def validation_step(self, batch):
            self.validated.append(self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options, module = {"batch_size": 50, "shuffle_buffer": 30, "seed": 0}, Module()
    trainer = lightning.Trainer(
        strategy=SameStepStrategy(**options, audit=False),
        accelerator="cpu",
        max_steps=6,
        val_check_interval=4,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    train = DataLoader(Seekable(331), 50, collate_fn=collate, num_workers=1)
    trainer.fit(module, train, DataLoader([0]))
    trainer.fit_loop.epoch_loop.max_steps = 13
    trainer.fit(module, train, DataLoader([0]))
    assert module.seen == steps_of(partial(Seekable, 331), steps=13, **options)
    assert module.validated == [4, 8, 12]


def trained(kind, folder, resume=None):
    from tests.transformers_adapter.support import records, tagging_trainer

    args = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 1}
    options = {"batch_size": None} | options_of(kind, lambda record: len(record["labels"]))
    trainer = tagging_trainer(folder, SENTENCES, args, **options)
    trainer.train_dataset = data_of(records(SENTENCES), kind)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize("kind", CASES)
def test_trainer(kind, ranks, tmp_path):
    pytest.importorskip("transformers")
    expected = expected_of(kind)
    for found in [*ranks(1, trained, kind, tmp_path), *ranks(2, trained, kind, tmp_path, 7)]:
        reference.assert_close(found, expected)


def tuned(folder, method, form, resume=None, **keywords):
    from tests.trl_adapter.support import dataset, trainer_of

    parts = [dataset("text" if method == "SFT" else "pairs", *each) for each in ((14, 0), (5, 2))]
    if form == "streamed":
        parts = [part.to_iterable_dataset(num_shards=2) for part in parts]
    joined = (ChainDataset if form == "streamed" else ConcatDataset)(parts)
    data = joined if "mix" in keywords else parts[0]
    case = {"max_steps": 6, "eval_strategy": "no", "save_strategy": "steps", "save_steps": 4}
    trainer = trainer_of(folder, method, case, 2, train_dataset=data, **keywords)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize(
    ("method", "keywords"), [("SFT", {"packed": True}), ("SFT", {"mix": [3, 2]}), ("DPO", {})]
)
def test_trl_on_streams_equals_trl_on_their_datasets(method, keywords, ranks, tmp_path):
    pytest.importorskip("trl")
    [expected] = ranks(1, tuned, tmp_path / "indexed", method, "indexed", **keywords)
    for processes, resume in [(1, None), (2, 4)]:
        found = ranks(processes, tuned, tmp_path, method, "streamed", resume, **keywords)
        reference.assert_close(found[-1], expected, 2e-5)


def test_the_plan_command():
    flags = "--stream --steps 10 --batch-size 4 --batch-size 6:20 --mix 3,1 --mix 9:0,1"
    found = json.loads(CliRunner().invoke(plan, f"{flags} --json").output)
    assert found["total"] == 120
    assert found["sources"] == [{"samples": 60}, {"samples": 60}]
    assert "Plan([None, None]" in CliRunner().invoke(plan, flags).output
    assert "does not go with --stream" in CliRunner().invoke(plan, f"{flags} --samples 9").output


def gaining(rows, sources, is_streamed):
    parts = [picked(rows, numbers) for numbers in (range(9), range(9, 18), range(18, 23))][:sources]
    data = ChainDataset(list(map(ss.Stream, parts))) if is_streamed else ConcatDataset(parts)
    mix = [1, 1] if sources == 2 else {1: [1, 1, 0], 8: [3, 3, 4]}
    return data, {"batch_size": 11, "mix": mix, "seed": 0}


def gained_in_lightning(folder, sources, is_streamed, resume=None):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.lightning_adapter.fitting import Tagging, fit, loader

    data, options = gaining(DATA, sources, is_streamed)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=7, save_top_k=-1)
    more = {"resume": resume and folder / "step=7.ckpt", "callbacks": [saver], "max_steps": STEPS}
    return fit(Tagging(), loader(data), options, **more)[0]


def gained_in_trainer(folder, sources, is_streamed, resume=None):
    from tests.transformers_adapter.support import records, tagging_trainer

    data, options = gaining(records(SENTENCES), sources, is_streamed)
    args = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 7}
    trainer = tagging_trainer(folder, SENTENCES, args, **options)
    trainer.train_dataset = data
    trainer.train(resume and str(folder / "checkpoint-7"))
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("train", [gained_in_lightning, gained_in_trainer])
def test_a_resume_gains_a_source(train, is_streamed, ranks, tmp_path):
    pytest.importorskip("lightning" if train is gained_in_lightning else "transformers")
    ranks(1, train, tmp_path, 2, is_streamed)
    found = ranks(2, train, tmp_path, 3, is_streamed, resume=True)[1]
    reference.assert_close(found, ranks(1, train, tmp_path / "whole", 3, is_streamed)[0])
