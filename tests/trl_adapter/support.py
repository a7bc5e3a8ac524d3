"""Tiny models, a tokenizer and ragged data for TRL, and a run whose results can be compared."""

import random

import torch
import transformers
from datasets import Dataset, disable_progress_bars
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.reference import assert_close
from tests.transformers_adapter.support import arguments, quiet

WORDS = [f"w{n}" for n in range(24)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }} end {% endgeneration %}{% else %}{{ m.content }} end "
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
STEP = 7
_TIMES = ("runtime", "per_second", "total_flos", "preparation_time")


def tokenizer():
    words = ["pad", "end", "unknown", "user", "assistant", *WORDS]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "unknown"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="pad", eos_token="end", chat_template=TEMPLATE
    )


def model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = SIZES | {"num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=29, eos_token_id=1, pad_token_id=0, **(sizes | changes)
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def dataset(form, size, seed):
    draw = random.Random(seed)

    def text(most=9):
        return " ".join(draw.choices(WORDS, k=draw.randint(1, most))) + " "

    def turns(*roles):
        return [{"role": role, "content": text()} for role in roles]

    make = {
        "text": lambda: {"text": text() + text()},
        "completion": lambda: {"prompt": text(), "completion": text()},
        "messages": lambda: {"messages": turns(*["user", "assistant"] * draw.randint(1, 2))},
        "pairs": lambda: {"prompt": text(), "chosen": text(), "rejected": text()},
        "unequal pairs": lambda: {"prompt": text(), "chosen": text(150), "rejected": text(150)},
        "chat pairs": lambda: {
            "prompt": turns("user"),
            "chosen": turns("assistant"),
            "rejected": turns("assistant"),
        },
    }[form]
    return Dataset.from_list([make() for _ in range(size)])


def trainer_of(folder, method, case, rows=None, *, mixin=None, **keywords):
    """With no `rows`, the stock trainer with whole steps and one batch for evaluation."""
    import peft
    import trl

    import samestep.trl

    disable_progress_bars()
    case = dict(case)
    form = case.pop("form", "text" if method == "SFT" else "pairs")
    net, adapter = case.pop("model", {}), case.pop("peft", None)
    arguments(folder)  # It tells Accelerate of the ranks.
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": [],
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 0.1,
        "num_train_epochs": 2,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "per_device_train_batch_size": rows or STEP,
        "per_device_eval_batch_size": rows or 100,
    }
    keywords["args"] = getattr(trl, f"{method}Config")(str(folder), **(settings | case))
    if adapter:
        kind, options = adapter
        keywords["peft_config"] = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    elif method == "DPO":
        keywords["ref_model"] = model(seed=1, **net)
    if rows:
        keywords.setdefault("batch_size", STEP)
    kind = getattr(samestep.trl, f"SameStep{method}Trainer")
    kind = kind if rows else getattr(trl, f"{method}Trainer")
    kind = type("Own", (mixin, kind), {}) if mixin else kind
    data = {"train_dataset": dataset(form, 15, 0), "eval_dataset": dataset(form, 5, 1)}
    return quiet(kind(processing_class=tokenizer(), **{"model": model(**net)} | data | keywords))


def train(*args, resume=None, **keywords):
    trainer = trainer_of(*args, **keywords)
    trainer.train(resume_from_checkpoint=resume)
    logs = [
        {name: value for name, value in row.items() if not name.endswith(_TIMES)}
        for row in trainer.state.log_history
    ]
    return dict(trainer.model.state_dict()), logs


def assert_same(run, expected):
    """TRL computes its losses in float32."""
    assert [row.keys() for row in run[1]] == [row.keys() for row in expected[1]]
    assert_close(run, expected, 2e-5)
