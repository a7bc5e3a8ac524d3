"""The contenders in which the user writes the loop: plain PyTorch, Accelerate and samestep."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import samestep as ss
from benchmarks.models import info_nce, pad, targets
from benchmarks.workload import Entry
from samestep.arguments import Limit


def loader(entry: Entry, *, shards: bool) -> DataLoader[Any]:
    """`shards` is False for a framework that shares the batches out itself."""
    work, sampler = entry.work, None
    if shards and entry.processes > 1:
        sampler = DistributedSampler[Any](work.dataset, entry.processes, entry.rank, work.shuffle)
    return DataLoader(
        work.dataset,
        entry.micro_batch,
        shuffle=work.shuffle and sampler is None,
        sampler=sampler,
        collate_fn=pad if work.is_text else None,
        pin_memory=entry.device.type == "cuda",
    )


def hand_written(entry: Entry) -> None:
    """One reduction a step, and ragged micro-batches weighted by their targets."""
    work, model = entry.work, _replicated(entry)
    for batches in _steps(entry):
        weights: Any = [1 / len(batches)] * len(batches)
        if work.lengths:
            counts = torch.stack([targets(batch) for batch in batches])
            total = counts.sum()
            if entry.processes > 1:
                dist.all_reduce(total)
            weights = counts * entry.processes / total
        for batch, weight in zip(batches, weights, strict=True):
            with _syncing(model, batch is batches[-1]):
                loss = work.loss(model, batch)
                (loss * weight if work.lengths or len(batches) > 1 else loss).backward()
        _apply(entry)


def contrastive_accumulation(entry: Entry) -> None:
    """Cheap, but each micro-batch sees only its own negatives."""
    model = _replicated(entry)
    for batches in _steps(entry):
        for batch in batches:
            with _syncing(model, batch is batches[-1]):
                (info_nce(*model(**batch)) / len(batches)).backward()
        _apply(entry)


def contrastive_whole_batch(entry: Entry) -> None:
    """One pass, with the other ranks' embeddings gathered."""

    def gathered(own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(entry.processes)]
        if entry.processes > 1:
            dist.all_gather(parts, own.detach().contiguous())
        parts[entry.rank] = own
        return torch.cat(parts)

    model = _replicated(entry)
    for [batch] in _steps(entry):
        (info_nce(*map(gathered, model(**batch))) * entry.processes).backward()
        _apply(entry)


def accelerate(entry: Entry) -> None:
    """The loop of Accelerate's guide to gradient accumulation."""
    work = entry.work
    accelerator = Accelerator(
        cpu=entry.device.type == "cpu", gradient_accumulation_steps=entry.accumulation
    )
    model, optimizer, batches = accelerator.prepare(
        entry.model, entry.optimizer, loader(entry, shards=False)
    )
    for _ in range(work.steps * work.batch_size // len(work.dataset)):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(work.loss(model, batch))
                if work.clip_norm and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), work.clip_norm)
                optimizer.step()
                optimizer.zero_grad()


def samestep(
    entry: Entry, *, micro_tokens: Limit = None, compiles: bool = False, **options: Any
) -> None:
    if compiles:
        entry.model.transformer.compile(dynamic=False)  # type: ignore[union-attr]
    work, model = entry.work, entry.model
    shift = int(type(model).__name__ != "BertForMaskedLM")

    def loss(batch: Any) -> ss.Mean:
        items = targets(batch, shift) if work.is_text else len(batch[1])
        return ss.Mean.from_mean(work.loss(model, batch), items)

    _run(entry, loss, micro_tokens, **options)


def samestep_joint(entry: Entry) -> None:
    _run(entry, ss.Joint(lambda batch: entry.model(**batch), info_nce), None)


def _run(entry: Entry, loss: Any, micro_tokens: Limit, **options: Any) -> None:
    work = entry.work
    ss.device()
    plan = ss.Plan(
        len(work.dataset),
        batch_size=work.batch_size,
        lengths=work.lengths,
        steps=work.steps,
        shuffle=work.shuffle,
        norm_group=work.norm_group,
    )
    learner = ss.Learner(entry.model, entry.optimizer, clip_norm=work.clip_norm)
    defaults = {
        "micro_batch": None if micro_tokens else entry.micro_batch,
        "micro_tokens": micro_tokens,
        "collate": ss.pack if options.get("packed") else pad if work.is_text else None,
    }
    with ss.Run(
        plan, work.dataset, state={"net": learner}, progress=False, **defaults | options
    ) as run:
        for step in run:
            step.update(learner, loss)


def _replicated(entry: Entry) -> nn.Module:
    if entry.processes == 1:
        return entry.model
    dist.init_process_group("nccl" if entry.device.type == "cuda" else "gloo")
    return DistributedDataParallel(entry.model, gradient_as_bucket_view=True)


def _syncing(model: nn.Module, syncs: bool) -> AbstractContextManager[Any]:
    if syncs or not isinstance(model, DistributedDataParallel):
        return nullcontext()
    return model.no_sync()


def _steps(entry: Entry) -> Iterator[list[Any]]:
    """This rank's micro-batches of each step, on the device."""
    source, accumulation = loader(entry, shards=True), entry.accumulation

    def epochs() -> Iterator[Any]:
        for epoch in count():
            if isinstance(source.sampler, DistributedSampler):
                source.sampler.set_epoch(epoch)
            yield from source

    batches = epochs() if entry.device.type == "cpu" else map(_mover(entry.device), epochs())
    for _ in range(entry.work.steps):
        yield list(islice(batches, accumulation))


def _mover(device: torch.device) -> Callable[[Any], Any]:
    def move(batch: Any) -> Any:
        if isinstance(batch, dict):
            return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
        return [tensor.to(device, non_blocking=True) for tensor in batch]

    return move


def _apply(entry: Entry) -> None:
    if entry.work.clip_norm:
        nn.utils.clip_grad_norm_(entry.model.parameters(), entry.work.clip_norm)
    entry.optimizer.step()
    entry.optimizer.zero_grad()
