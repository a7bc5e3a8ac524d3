"""The record that the adapters keep for `samestep compare`."""

import numpy as np
import pytest
from click.testing import CliRunner
from lightning.pytorch.loggers import CSVLogger

from samestep import SamestepWarning
from samestep.cli import main
from samestep.compare.stored import read_run
from samestep.record.files import read_attempts, read_updates
from tests.compare.test_evidence import evaluated
from tests.lightning_adapter import test_branch as lightning
from tests.transformers_adapter import test_branch as transformers

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:The dirpath has")


def with_lightning(folder, rows=3, seed=0, resume=None, **keywords):
    logger = CSVLogger(folder.parent, name="", version=folder.name)
    options = {"logger": logger, "max_steps": 6, "gradient_clip_val": 0.1}
    resume = resume and resume / "checkpoints" / "step=4.ckpt"
    lightning.run(None, micro_batch=rows, seed=seed, resume=resume, options=options, **keywords)


def with_trainer(folder, rows=3, seed=0, resume=None, **keywords):
    args = {"per_device_train_batch_size": rows, "max_grad_norm": 0.1}
    args |= {"per_device_eval_batch_size": rows, "eval_strategy": "steps", "eval_steps": 3}
    transformers.run(folder, args, resume and str(resume / "checkpoint-4"), seed=seed, **keywords)


def assert_same_steps(folder, other):
    (own, is_whole), (others, _) = read_updates(folder), read_updates(other)
    assert is_whole
    assert own["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert own["contents"].all()
    for name in ("indices", "contents", "loss", "norm", "sketch"):
        np.testing.assert_allclose(own[name], others[name], atol=1e-5, equal_nan=False)
    np.testing.assert_array_equal(own["settings"], others["settings"])
    assert own["edited"][[1, 2, 3, 5]].tolist() == [0] * 4  # A resume leaves step 5's unknown.
    first, second = read_run(folder), read_run(other)
    assert len(evaluated(first)) == 4
    assert evaluated(first) == evaluated(second)
    assert first.noted("reads")[0] == second.noted("reads")[0]


@pytest.mark.parametrize("train", [with_lightning, with_trainer])
def test_twins_have_one_record_and_another_seed_another(tmp_path, ranks, train):
    train(tmp_path / "a", config={"width": 8})
    assert read_attempts(tmp_path / "a")[0]["config"] == {"width": 8}
    ranks(2, train, tmp_path / "twin", 2)
    assert_same_steps(tmp_path / "twin", tmp_path / "a")
    train(tmp_path / "resumed", 5, resume=tmp_path / "a", config={"width": 8})
    assert_same_steps(tmp_path / "resumed", tmp_path / "a")
    train(tmp_path / "other", seed=1)
    for name, status, words in (
        ("twin", 0, "The same experiment"),
        ("resumed", 0, "The same experiment"),
        ("other", 1, "seed"),
    ):
        done = CliRunner().invoke(main, ["compare", str(tmp_path / "a"), str(tmp_path / name)])
        assert (done.exit_code, words in done.output) == (status, True), done.output


class Weighted(lightning.Scheduled):
    def on_train_batch_start(self, *_):
        self.hparams.weight = 0.5 if self.global_step >= 3 else 1.0

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.hparams.weight


def test_what_a_frameworks_loss_reads_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(lightning, "Scheduled", Weighted)
    with_lightning(tmp_path / "a")
    transformers.run(tmp_path / "b", {"label_smoothing_factor": 0.0, "max_steps": 1})
    assert read_run(tmp_path / "a").noted("reads")[1] == (4, {"hparams.weight": 0.5})
    [(_, reads)] = read_run(tmp_path / "b").noted("reads")
    assert reads["TrainingArguments.label_smoothing_factor"] == 0


def test_a_fit_by_epochs_shows_no_number_of_planned_steps(tmp_path):
    logger = CSVLogger(tmp_path, name="", version="a")
    lightning.run(None, options={"logger": logger, "max_steps": -1, "max_epochs": 1})
    assert "steps" not in read_attempts(tmp_path / "a")[0]["plan"]
    output = CliRunner().invoke(main, ["compare", str(tmp_path / "a")]).output
    assert f"ended at step {len(read_updates(tmp_path / 'a')[0])}." in " ".join(output.split())


def test_a_record_alone_does_not_fail_a_script_that_resumes_from_any_file(tmp_path):
    transformers.run(tmp_path, {"save_strategy": "no", "max_steps": 1})
    with pytest.warns(SamestepWarning, match="saved no checkpoint"):
        assert len(transformers.run(tmp_path, resume=any(tmp_path.iterdir()))[1]) == 6
