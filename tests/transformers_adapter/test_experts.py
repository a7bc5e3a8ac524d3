"""A router's balance loss is the whole step's, with no code from the user."""

import pytest
import torch
import transformers
from torch.distributed import get_rank
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from samestep.transformers import SameStepTrainer
from tests.reference import assert_close
from tests.transformers_adapter.support import arguments, logged, quiet
from tests.transformers_adapter.test_language_models import SIZES, TEXTS, collate

DATA = [{"input_ids": text} for text in TEXTS]
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 4},
    "olmoe": {"num_experts": 4},
    "doge": {"is_moe": True, "num_experts": 4},
}


def make_model(family):
    torch.manual_seed(0)
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "initializer_range": 0.3}
    options |= {"num_experts_per_tok": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(family, **(SIZES | options | FAMILIES[family]))
    return transformers.AutoModelForCausalLM.from_config(config)


class Reweighing(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = (outputs.loss - outputs.aux_loss.float() * 0.2) / 2
        return (loss, outputs) if return_outputs else loss


class Squaring(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        return outputs.loss + 1e-9 * outputs.aux_loss**2


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, loss: loss.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


class Reversing(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return _Reversed.apply(model(**inputs).loss)


def train(folder, family, rows, kind=transformers.Trainer, changes=None, resume=None, **keywords):
    """With no `rows`, the stock trainer on whole steps."""
    sizes = {"per_device_train_batch_size": rows or 8, "per_device_eval_batch_size": rows or 100}
    settings = {"optim": "sgd", "learning_rate": 0.1, "train_sampling_strategy": "sequential"}
    args = arguments(folder, **sizes, **settings, **changes or {})
    if rows:
        kind, keywords["batch_size"] = type("Both", (SameStepTrainer, kind), {}), 8
    trainer = quiet(kind(make_model(family), args, collate, DATA, **keywords))
    trainer.train(resume)
    return trainer.model.state_dict(), logged(trainer, "loss"), trainer.evaluate(DATA)["eval_loss"]


@pytest.mark.parametrize(
    ("family", "processes", "kind", "changes"),
    [
        ("mixtral", 3, transformers.Trainer, {}),
        ("qwen3_moe", 2, Reweighing, {"gradient_checkpointing": True}),
        ("olmoe", 1, transformers.Trainer, {"torch_compile_backend": "eager"}),
    ],
)
def test_trainer(ranks, tmp_path, family, processes, kind, changes):
    [expected] = ranks(1, train, tmp_path, family, None, kind)
    for run in ranks(processes, train, tmp_path, family, 3, kind, changes):
        assert_close(run, expected, 1e-5)


def test_a_resume_and_the_best_model_have_the_experts_weights(ranks, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    [expected] = ranks(1, train, tmp_path, "mixtral", None, changes=saving)
    for run in ranks(2, train, tmp_path / "b", "mixtral", 3, resume=f"{tmp_path}/checkpoint-2"):
        assert_close(run, expected, 1e-5)

    saving |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    saving |= {"metric_for_best_model": "loss", "greater_is_better": True}
    [run] = ranks(1, train, tmp_path / "c", "mixtral", 3, changes=saving, eval_dataset=DATA)
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "c" / "checkpoint-2")
    assert_close(run[0], best.state_dict(), 0)


def own_loop(wrapper):
    model = net = make_model("mixtral")
    if wrapper == "DDP":
        net = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        for each in (*model.model.layers, model):
            fully_shard(each)
    result = ss.backward(
        net,
        [collate(DATA[start : start + 4]) for start in range(0, len(DATA), 4)][get_rank() :: 2],
        lambda b: ss.Mean.from_mean(net(**b).loss, (b["labels"][:, 1:] != -100).sum()),
    )
    gradients = [p.grad if wrapper == "DDP" else p.grad.full_tensor() for p in model.parameters()]
    with torch.no_grad():
        assert type(model(**collate(DATA)).loss) is torch.Tensor
    return result["loss"], gradients


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_a_models_own_loss_in_the_users_loop(ranks, wrapper):
    whole = make_model("mixtral")
    loss = whole(**collate(DATA)).loss
    loss.backward()
    for run in ranks(2, own_loop, wrapper):
        assert_close(run, (loss.item(), [p.grad for p in whole.parameters()]), 1e-5)


@pytest.mark.parametrize(
    ("family", "kind", "message"),
    [
        ("mixtral", Squaring, "cannot follow"),
        ("mixtral", Reversing, "cannot follow"),
        ("doge", transformers.Trainer, "transformers 5"),
    ],
)
def test_what_cannot_be_followed_stops_however_small(ranks, tmp_path, family, kind, message):
    [error] = ranks.errors(1, train, tmp_path, family, 3, kind, audit=False)
    assert message in str(error)
    assert 'accept=["coupled loss"]' in str(error)
