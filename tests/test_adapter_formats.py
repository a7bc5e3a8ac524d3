"""What the adapters add to a framework's checkpoint is stored data, so its form is pinned."""

import json

import pytest
import torch

from samestep.errors import CheckpointError
from tests.lightning_adapter.fitting import Tagging, fit, loader, make_trainer
from tests.reference import sentences
from tests.transformers_adapter.support import tagging_trainer

PLAN = {
    "size": 30,
    "batch_size": 12,
    "batch_tokens": None,
    "lengths": None,
    "tail": "flush",
    "sampling_weights": None,
}
NOISE = {"noise": "sample", "keeps_noise": False}


def test_lightning_writes_format_1_and_refuses_a_newer_one(tmp_path):
    module, path, data = Tagging(), tmp_path / "1.ckpt", loader(sentences(30))
    trainer = make_trainer({"batch_size": 12, "seed": 3, "count": module.count}, max_steps=1)
    trainer.fit(module, data)
    trainer.save_checkpoint(path)
    saved = torch.load(path, weights_only=True)
    [(_, loss)] = trainer.logger.curves["loss_step"]
    targets = module.count(next(iter(loader(sentences(30), 12))))
    assert saved["samestep"] == {
        "format": 1,
        "plan": PLAN | {"shuffle": False, "seed": 3, "limit_train_batches": 1.0},
        **NOISE,
        "epoch": {"values": {"loss": (loss, targets)}, "metrics": {}},
    }
    saved["samestep"]["format"] = 2
    torch.save(saved, path)
    with pytest.raises(CheckpointError, match="Upgrade samestep"):
        fit(Tagging(), data, {"batch_size": 12, "seed": 3}, resume=path, max_steps=2)


def test_trainer_writes_format_1_and_refuses_a_newer_one(tmp_path):
    args = {"save_strategy": "steps", "save_steps": 1, "logging_steps": 1}
    tagging_trainer(tmp_path, sentences(30), args).train()
    path = tmp_path / "checkpoint-1" / "samestep_plan.json"
    saved = json.loads(path.read_text())
    plan = PLAN | {"shuffle": True, "seed": 42}
    assert saved == {"format": 1, "plan": plan, "unlogged_losses": [], **NOISE}
    path.write_text(json.dumps(saved | {"format": 2}))
    with pytest.raises(CheckpointError, match="Upgrade samestep"):
        tagging_trainer(tmp_path, sentences(30), args).train(str(path.parent))
