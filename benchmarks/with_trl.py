"""TRL's trainers on MedQuAD: as they come, in each of their fast settings, and samestep's."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.trainer_pt_utils import BatchRebalanceSampler

import samestep.trl
from benchmarks import texts
from benchmarks.models import VOCABULARY, small_gpt2
from benchmarks.texts import LONGEST, Tokens
from benchmarks.trainers import QUIET_TRAINER
from benchmarks.workload import Contender, Entry, Workload

OURS, DEFAULT, SMALL = "samestep", "TRL, default", "samestep, tokens of one sample"
_PADDING, _END = "<pad>", "<end>"


def contenders(method: str, data: Path, rounds: int, quick: bool) -> list[Contender]:
    """DPO's rejected answer is that of another question."""
    batch_size, micro_batch = (8, 2) if quick else (32, 8)
    shape = Workload(
        partial(small_gpt2, quick), None, batch_size, micro_batch, 1, rounds, is_trl=True
    )
    pairs = texts.representative(
        texts.medquad_pairs(data), shape.timed_samples, lambda p: len(p[1])
    )
    rows = [
        {"prompt": _text(question), "completion": _text(answer)}
        if method == "SFT"
        else {"prompt": _text(question), "chosen": _text(answer), "rejected": _text(other)}
        for (question, answer), (_, other) in zip(pairs, pairs[1:] + pairs[:1], strict=True)
    ]
    work = replace(shape, dataset=rows[:batch_size] + rows)
    one_sample = LONGEST * (1 if method == "SFT" else 2)
    stock = partial(_train, method, is_ours=False)
    # With one sample a step the sampler shows its bare shuffle.
    shuffled = [index for [index] in BatchRebalanceSampler([1] * len(work.dataset), 1, 1, 1)]
    arranged = [row for _, row in sorted(zip(shuffled, work.dataset, strict=True))]
    found = [
        Contender(OURS, partial(_train, method, is_ours=True), work),
        Contender(DEFAULT, stock, work),
        Contender(
            SMALL,
            partial(_train, method, is_ours=True, micro_tokens=one_sample, packed=method == "SFT"),
            work,
        ),
        Contender("TRL, one sample at a time", stock, replace(work, micro_batch=1)),
    ]
    if method == "DPO":
        return found
    rebalanced = partial(stock, train_sampling_strategy="batch_rebalance")
    packed = replace(work, dataset=work.dataset * 4, micro_batch=1, batch_size=batch_size // 2)
    return [
        *found,
        Contender("TRL, batch_rebalance", rebalanced, replace(work, dataset=arranged)),
        Contender(
            "TRL, padding_free", partial(stock, padding_free=True), replace(work, micro_batch=2)
        ),
        Contender("TRL, packing", partial(stock, packing=True), packed, has_own_steps=True),
    ]


def _text(tokens: Tokens) -> str:
    return "".join(f"{2 + token % (VOCABULARY - 2)} " for token in tokens)


def _tokenizer() -> PreTrainedTokenizerFast:
    words = [_PADDING, _END, *map(str, range(2, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, _PADDING))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token=_PADDING, eos_token=_END)


def _train(
    method: str,
    entry: Entry,
    *,
    is_ours: bool,
    micro_tokens: int | None = None,
    packed: bool = False,
    **changes: Any,
) -> None:
    datasets.disable_progress_bars()
    work, on_cpu = entry.work, entry.device.type == "cpu"
    settings = QUIET_TRAINER | {
        "remove_unused_columns": True,
        "use_cpu": on_cpu,
        "bf16": not on_cpu,
        "dataloader_pin_memory": not on_cpu,
        "max_length": LONGEST,
        "max_steps": work.steps,
        "per_device_train_batch_size": entry.micro_batch,
        "gradient_accumulation_steps": entry.accumulation,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
    }
    config = getattr(trl, f"{method}Config")(**(settings | changes))
    config._n_gpu = min(config.n_gpu, 1)  # One process would otherwise take every GPU.
    keywords: dict[str, Any] = (
        {"batch_size": work.batch_size, "micro_tokens": micro_tokens, "packed": packed}
        if is_ours
        else {}
    )
    if method == "DPO":
        keywords["ref_model"] = work.make_model().to(entry.device).eval()
    home, name = (samestep.trl, f"SameStep{method}") if is_ours else (trl, method)
    getattr(home, f"{name}Trainer")(
        model=entry.model,
        args=config,
        train_dataset=datasets.Dataset.from_list(work.dataset),
        processing_class=_tokenizer(),
        optimizers=(entry.optimizer, None),
        **keywords,
    ).train()
