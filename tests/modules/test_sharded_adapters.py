"""Both adapters on FSDP2, against the same script on one process with a whole model."""

import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import fully_shard

from samestep.transformers import SameStepTrainer
from tests import reference
from tests.lightning_adapter import fitting
from tests.modules.test_mesh import whole
from tests.reference import assert_close
from tests.transformers_adapter import support

DATA = reference.sentences(17)


class Sharded(fitting.Tagging):
    def __init__(self, shards, rate):
        super().__init__()
        self.rate = rate
        self.net, self.shards, self.validated = reference.tagger(), shards, []

    def configure_model(self):
        if self.shards:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        if self.rate is None:
            return super().configure_optimizers()
        optimizer = reference.sgd(self.net)
        optimizer.param_groups[0]["lr"] = self.rate
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def validation_step(self, batch, batch_idx):
        self.validated.append(len(batch[0]))
        super().validation_step(batch, batch_idx)


def fit(folder, shards, resume=None, rate=None, **strategy):
    module = Sharded(shards, rate)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    train, val = fitting.loader(DATA, 2), fitting.loader(DATA[:5], 1)
    options = {"max_epochs": 2, "gradient_clip_val": 0.2, "num_sanity_val_steps": 0}
    strategy["batch_size"] = 8
    _, curves = fitting.fit(
        module, train, strategy, val=val, resume=resume, callbacks=[saving], **options
    )
    return whole(module.net), [value for _, value in curves["val_loss"]], sum(module.validated)


def test_lightning_on_shards_and_from_their_checkpoints(ranks, tmp_path):
    *expected, validated = fit(tmp_path / "whole", False)
    assert not dist.is_initialized()
    found = ranks(2, fit, tmp_path / "shards", True)
    assert_close(found[0][:2], expected, 1e-10)
    assert sum(each[2] for each in found) == validated
    saved = "step=2.ckpt"
    assert_close(fit(tmp_path / "a", False, tmp_path / "shards" / saved)[:2], expected, 1e-10)
    resumed = ranks(3, fit, tmp_path / "b", True, tmp_path / "whole" / saved)
    assert_close(resumed[0][:2], expected, 1e-10)


def test_lightning_branches_on_shards(ranks, tmp_path):
    unbroken = ranks(2, fit, tmp_path / "a", True)[0][0]
    branch = {"rate": 0.7, "resume_from": tmp_path / "a" / "step=2.ckpt"}
    expected = fit(tmp_path / "whole", False, **branch)[0]
    assert any(not torch.allclose(unbroken[name], expected[name]) for name in expected)
    assert_close(ranks(3, fit, tmp_path / "b", True, **branch)[0][0], expected, 1e-10)
    (tmp_path / "b" / "step=6.ckpt").unlink()
    assert_close(ranks(2, fit, tmp_path / "b", True, **branch)[0][0], expected, 1e-10)


def test_lightning_shards_on_one_device_too(ranks, tmp_path):
    def alone():
        dist.destroy_process_group()
        return fit(tmp_path / "shards", True)

    assert_close(ranks(1, alone)[0], fit(tmp_path / "whole", False), 1e-10)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config).double()


def use_trainers_fsdp(trainer):
    """Accelerate does this by itself only on an accelerator."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type="FULL_STATE_DICT"
    )
    state = trainer.accelerator.state
    state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True


def fine_tune(folder, how=None, resume=None, changes=(), **keywords):
    model = llama()
    tokens = torch.randint(16, (13, 5))
    data = [{"input_ids": row, "labels": row.where(row > 3, -100)} for row in tokens]
    saving = {"save_strategy": "steps", "save_steps": 2, "per_device_eval_batch_size": 2}
    training = {"max_grad_norm": 0.2, "learning_rate": 0.01, "adam_epsilon": 1e-3}
    training.update(changes)
    arguments = support.arguments(folder, per_device_train_batch_size=2, **saving, **training)
    if how == "fully_shard":
        for part in (*model.model.layers, model):
            fully_shard(part)
    keywords |= {"train_dataset": data, "batch_size": 6}
    trainer = support.quiet(SameStepTrainer(model, arguments, **keywords))
    try:
        if how == "fsdp":
            use_trainers_fsdp(trainer)
        trainer.train(resume and str(resume))
        predicted = trainer.predict(data[:5])
        return whole(trainer.model), predicted.predictions, predicted.metrics["test_loss"]
    finally:
        trainer.accelerator.state._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("how", ["fully_shard", "fsdp"])
def test_trainer_on_shards_and_from_their_checkpoints(ranks, tmp_path, how):
    expected = fine_tune(tmp_path / "whole")
    # The model's loss and norms are float32.
    assert_close(ranks(2, fine_tune, tmp_path / "shards", how)[1], expected, 1e-6)
    saved = tmp_path / "shards" / "checkpoint-2"
    assert_close(ranks(3, fine_tune, tmp_path / "a", how, saved)[0], expected, 1e-6)
    if how == "fully_shard":
        assert_close(fine_tune(tmp_path / "b", resume=saved), expected, 1e-6)
        last = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "shards" / "checkpoint-6")
        assert_close(last.double().state_dict(), expected[0], 1e-6)


@pytest.mark.parametrize("how", ["fully_shard", "fsdp"])
def test_trainer_branches_on_shards(ranks, tmp_path, how):
    def branch(name, parent, how):
        changes = {"learning_rate": 0.03, "lr_scheduler_type": "cosine", "weight_decay": 0.3}
        origin = tmp_path / parent / "checkpoint-2"
        return fine_tune(tmp_path / name, how, changes=changes, resume_from=origin)

    unbroken = fine_tune(tmp_path / "whole")
    expected = branch("whole branch", "whole", None)
    assert abs(expected[2] - unbroken[2]) > 1e-3
    ranks(2, fine_tune, tmp_path / "a", how)
    assert_close(ranks(3, branch, "b", "a", how)[0], expected, 1e-6)
    shutil.rmtree(tmp_path / "b" / "checkpoint-6")
    assert_close(ranks(2, branch, "b", "a", how)[0], expected, 1e-6)
