"""The contenders that own the loop: Lightning and transformers' Trainer, stock and adapted.

None of them logs, saves or shows progress, and neither does any other contender.
"""

from dataclasses import replace
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import default_collate
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from benchmarks.loops import loader
from benchmarks.models import pad, targets
from benchmarks.texts import Tokens, representative
from benchmarks.workload import Entry, Workload

QUIET_LIGHTNING: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
QUIET_TRAINER: dict[str, Any] = {
    "output_dir": "trainer",
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "remove_unused_columns": False,
    "lr_scheduler_type": "constant",
    "ddp_find_unused_parameters": False,
}


class _Module(L.LightningModule):
    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.model = entry.model
        self._entry = entry

    def training_step(self, batch: Any) -> Tensor:
        return self._entry.work.loss(self.model, batch)

    def configure_optimizers(self) -> Optimizer:
        return self._entry.optimizer


def lightning(entry: Entry) -> None:
    strategy = DDPStrategy(gradient_as_bucket_view=True) if entry.processes > 1 else "auto"
    _fit(entry, strategy, entry.accumulation, loader(entry, shards=True))


def lightning_adapter(entry: Entry) -> None:
    from samestep.lightning import SameStepStrategy

    work = entry.work
    strategy = SameStepStrategy(batch_size=work.batch_size, count=targets, lengths=work.lengths)
    _fit(entry, strategy, 1, loader(entry, shards=False))


def _fit(entry: Entry, strategy: Any, accumulation: int, batches: Any) -> None:
    L.Trainer(
        accelerator=entry.device.type,
        devices=entry.processes,
        strategy=strategy,
        max_steps=entry.work.steps,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=entry.work.clip_norm,
        **QUIET_LIGHTNING,
    ).fit(_Module(entry), batches)


def trainer(entry: Entry, *, sampling: str | None = None) -> None:
    Trainer(**_trainer_arguments(entry, entry.accumulation, sampling)).train()


def trainer_flattening(entry: Entry) -> None:
    flatten = DataCollatorWithFlattening()
    arguments = _trainer_arguments(entry, entry.accumulation, None)
    Trainer(**arguments | {"data_collator": flatten}).train()


def trainer_adapter(entry: Entry) -> None:
    from samestep.transformers import SameStepTrainer

    work, stock = entry.work, _trainer_arguments(entry, 1, None)
    SameStepTrainer(**stock, batch_size=work.batch_size, lengths=work.lengths).train()


def _trainer_arguments(entry: Entry, accumulation: int, sampling: str | None) -> dict[str, Any]:
    work, on_cpu = entry.work, entry.device.type == "cpu"
    arguments = TrainingArguments(
        use_cpu=on_cpu,
        dataloader_pin_memory=not on_cpu,
        max_steps=work.steps,
        per_device_train_batch_size=entry.micro_batch,
        gradient_accumulation_steps=accumulation,
        max_grad_norm=work.clip_norm or 0.0,
        train_sampling_strategy=sampling or ("random" if work.shuffle else "sequential"),
        **QUIET_TRAINER,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # One process would otherwise take every GPU.
    return {
        "model": entry.model,
        "args": arguments,
        "train_dataset": work.dataset,
        "data_collator": pad if work.is_text else _named_digits,
        "optimizers": (entry.optimizer, None),
    }


def _named_digits(samples: list[Any]) -> dict[str, Tensor]:
    images, labels = default_collate(samples)
    return {"images": images, "labels": labels}


def grouped_by_length(sequences: list[Tokens], work: Workload, processes: int) -> list[Tokens]:
    """The timed steps' worth of the micro-batches that `group_by_length` forms on all the data.

    On a short epoch it would have few samples to sort, and far more padding than in real use.
    """
    order = list(
        LengthGroupedSampler(
            work.batch_size // processes,
            lengths=list(map(len, sequences)),
            generator=torch.Generator().manual_seed(0),
        )
    )
    # The ranks take consecutive micro-batches at the same time, so these stay together.
    rows = min(work.batch_size, work.micro_batch * processes)
    turns = [
        [sequences[i] for i in order[stop - rows : stop]] for stop in range(rows, len(order), rows)
    ]
    chosen = representative(turns, work.timed_samples // rows, lambda turn: sum(map(len, turn)))
    return [tokens for turn in chosen for tokens in turn]


def for_rebalancing(work: Workload) -> Workload:
    """The dataset so arranged that `batch_rebalance`'s shuffle gives everyone else's steps."""
    assert work.lengths
    size = len(work.dataset)
    # With one sample a step the sampler shows its bare shuffle.
    shuffled = [index for [index] in BatchRebalanceSampler([1] * size, 1, 1, 1)]
    order = torch.tensor(shuffled).argsort().tolist()
    dataset, lengths = [work.dataset[i] for i in order], [work.lengths[i] for i in order]
    return replace(work, dataset=dataset, lengths=lengths)


def peak_rebalanced_tokens(work: Workload, processes: int) -> int:
    """The most rows x longest in any micro-batch that `batch_rebalance` forms."""
    lengths = for_rebalancing(work).lengths
    assert lengths
    accumulation = max(1, work.batch_size // (processes * work.micro_batch))
    return max(
        len(batch) * int(max(lengths[index] for index in batch))
        for rank in range(processes)
        for batch in BatchRebalanceSampler(
            lengths, work.batch_size, processes, accumulation, rank=rank
        )
    )
