"""The cases: each one's workload, its contenders, and what is expected of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from benchmarks import loops, models, texts, trainers
from benchmarks.texts import Tokens
from benchmarks.workload import Contender, Workload

OURS, BITWISE, JOINT = "samestep", "samestep, bitwise", "samestep, Joint"
HAND, ACCELERATE, LIMIT = "hand-written loop", "Accelerate", "no-padding limit"
LIGHTNING, STRATEGY = "Lightning", "Lightning with SameStepStrategy"
TRAINER, OUR_TRAINER = "Trainer", "SameStepTrainer"
GROUPED, REBALANCED = "Trainer, group_by_length", "Trainer, batch_rebalance"
PACKED, FLATTENED = "samestep, packed", "Trainer, DataCollatorWithFlattening"
AUTO, SWEPT = 'samestep, "auto"', "samestep, a limit of"
CONTROL = "Lightning again, as a control"
ACCUMULATION, WHOLE = "plain accumulation", "whole-batch pass"
BY_MICRO_BATCH = "samestep, noise by micro-batch"
ONE_GROUP, FOUR_GROUPS = "samestep, a group at a time", "samestep, four groups at a time"

# A title, the batch and the micro-batch.
RAGGED = {"medquad": ("MedQuAD", 32, 8), "ewt": ("EWT", 128, 32), "demo": ("Demo text", 64, 16)}


@dataclass(frozen=True)
class Settings:
    data: Path | None
    repeats: int
    quick: bool


class Comparison(NamedTuple):
    contender: str
    against: str
    """With a `*` in either name, the fastest that matches counts."""
    least_speed: float | None = None
    most_memory: float | None = None


class Case(NamedTuple):
    title: str
    contenders: list[Contender]
    comparisons: list[Comparison]


@cache
def corpus(name: str, data: Path | None) -> list[Tokens]:
    if name == "demo":
        return texts.demo()
    assert data is not None
    return texts.medquad(data) if name == "medquad" else texts.ewt(data)


def _samples(sequences: list[Tokens], vocabulary: int) -> list[dict[str, Tensor]]:
    """Token 0 is left for filling."""
    return [{"input_ids": torch.tensor(tokens) % (vocabulary - 1) + 1} for tokens in sequences]


def _ragged_work(shape: Workload, timed: list[Tokens]) -> Workload:
    """It warms up on its first timed step."""
    chosen = timed[: shape.batch_size] * shape.warm_up_steps + timed
    return replace(
        shape, dataset=_samples(chosen, models.VOCABULARY), lengths=list(map(len, chosen))
    )


def _peers(work: Workload) -> list[Contender]:
    return [
        Contender(ACCELERATE, loops.accelerate, work),
        Contender(LIGHTNING, trainers.lightning, work),
        Contender(STRATEGY, trainers.lightning_adapter, work),
        Contender(OUR_TRAINER, trainers.trainer_adapter, work),
        Contender(TRAINER, trainers.trainer, work),
    ]


def _rebalanced(work: Workload) -> Contender:
    train = partial(trainers.trainer, sampling="batch_rebalance")
    return Contender(REBALANCED, train, trainers.for_rebalancing(work))


def ragged(name: str, settings: Settings, processes: int) -> Case:
    title, batch_size, micro_batch = RAGGED[name]
    if settings.quick:
        batch_size, micro_batch = 8, 2
    model = partial(models.small_gpt2, settings.quick)
    shape = Workload(model, None, batch_size, micro_batch, 1, settings.repeats)
    sequences = corpus(name, settings.data)
    timed = texts.representative(sequences, shape.timed_samples, len)
    work = _ragged_work(shape, timed)
    unpadded = replace(_ragged_work(shape, texts.equalized(timed, batch_size)), lengths=None)
    grouped = _ragged_work(shape, trainers.grouped_by_length(sequences, shape, processes))
    micro_tokens = trainers.peak_rebalanced_tokens(work, processes)
    ours = partial(loops.samestep, micro_tokens=micro_tokens)
    # As many as the limit's micro-batches hold, which are smaller than the peers'.
    packed = partial(loops.samestep, micro_tokens=_most_tokens(unpadded), packed=True)
    return Case(
        f"{title}, small GPT-2 (samestep has `micro_tokens={micro_tokens}`)",
        [
            Contender(LIMIT, loops.hand_written, unpadded),
            Contender(OURS, ours, work),
            Contender(PACKED, packed, work),
            Contender(BITWISE, partial(ours, bitwise=True), work),
            _rebalanced(work),
            Contender(GROUPED, trainers.trainer, grouped, has_own_steps=True),
            Contender(HAND, loops.hand_written, work),
            *_peers(work),
        ],
        [
            *(Comparison(OURS, peer) for peer in (LIGHTNING, ACCELERATE, TRAINER)),
            Comparison(OURS, HAND),
            Comparison(OURS, GROUPED),
            Comparison(OURS, REBALANCED),
            Comparison(OURS, LIMIT),
            Comparison(PACKED, OURS),
            Comparison(PACKED, LIMIT, 0.93, 1.0),
            Comparison(PACKED, REBALANCED, 1.2, 1.0),
            Comparison(PACKED, GROUPED, 1.1, 1.0),
            Comparison(BITWISE, OURS, 0.9),
            Comparison(BITWISE, REBALANCED, 1.0),
            Comparison(STRATEGY, LIGHTNING, 2.0),
            Comparison(OUR_TRAINER, TRAINER, 2.0),
        ],
    )


def _most_tokens(work: Workload) -> int:
    """The real tokens of the largest micro-batch of consecutive samples."""
    lengths = np.array([len(sample["input_ids"]) for sample in work.dataset])
    return int(lengths.reshape(-1, work.micro_batch).sum(1).max())


def _text_work(name: str, settings: Settings, rounds: int, warm_up: int = 1) -> Workload:
    """It warms up on the timed steps, in turn."""
    _, batch_size, micro_batch = (name, 8, 4) if settings.quick else RAGGED[name]
    model = partial(models.small_gpt2, settings.quick)
    shape = Workload(model, None, batch_size, micro_batch, warm_up, rounds)
    timed = texts.representative(corpus(name, settings.data), shape.timed_samples, len)
    chosen = [*islice(cycle(timed), warm_up * batch_size), *timed]
    lengths = list(map(len, chosen))
    return replace(shape, dataset=_samples(chosen, models.VOCABULARY), lengths=lengths)


def flattened(name: str, settings: Settings, processes: int) -> Case:
    """Attention over one row is quadratic, so the peer is tried with fewer samples too."""
    work = _text_work(name, settings, settings.repeats)
    contenders, comparisons = [], []
    for rows in (work.micro_batch, work.micro_batch // 2, work.micro_batch // 4):
        own = replace(work, micro_batch=rows)
        tokens, peer = _most_tokens(own), f"{FLATTENED}, {rows} in a row"
        ours = partial(loops.samestep, micro_tokens=tokens, packed=True)
        contenders += [Contender(peer, trainers.trainer_flattening, own)]
        contenders += [Contender(f"{PACKED}, {tokens} tokens", ours, own)]
        comparisons += [Comparison(contenders[-1].name, peer)]
    comparisons += [Comparison(f"{PACKED}*", f"{FLATTENED}*", 1.05)]
    return Case(f"{RAGGED[name][0]} against one flat row, small GPT-2", contenders, comparisons)


def compiled(settings: Settings, processes: int) -> Case:
    """Everyone has compiled all that it will before the timing begins."""
    name = "ewt" if settings.data else "demo"
    work = _text_work(name, settings, settings.repeats, settings.repeats)
    ours = partial(loops.samestep, micro_tokens=work.micro_batch * 24, packed=True)
    with_compiler = f"{PACKED} and compiled"
    return Case(
        f"{RAGGED[name][0]} under torch.compile, small GPT-2",
        [
            Contender(PACKED, ours, work),
            Contender(with_compiler, partial(ours, compiles=True), work),
        ],
        [Comparison(with_compiler, PACKED)],
    )


def auto(kind: str, settings: Settings, processes: int) -> Case:
    """Only "auto" needs a long warm-up, in which it searches."""
    options: dict[str, Any] = {}
    name, rounds = "micro_batch", settings.repeats * (1 if settings.quick else 2)

    def work(warm_up: int) -> Workload:
        if kind == "GPT-2":
            return _text_work("ewt" if settings.data else "demo", settings, rounds, warm_up)
        if kind == "BERT":
            model = partial(models.small_bert, settings.quick, 0.0)
            return _with_random_tokens(Workload(model, None, 64, 64, warm_up, rounds), 32)
        return replace(_images(settings, 1, rounds), warm_up_steps=warm_up)

    limits = {"GPT-2": [128, 256, 512, 1024, 2048], "BERT": [4, 8, 16, 32, 64]}
    if kind == "GPT-2":
        name, options = "micro_tokens", {"packed": True}
    contenders = [
        Contender(f"{SWEPT} {n}", partial(loops.samestep, **options | {name: n}), work(2))
        for n in limits.get(kind, [8, 16, 32, 64, 128])
    ]
    searching = partial(loops.samestep, **options | {name: "auto"})
    return Case(
        f'`{name}="auto"`, small {kind}',
        [Contender(AUTO, searching, work(4 if settings.quick else 32)), *contenders],
        [Comparison(AUTO, f"{SWEPT}*", 0.95)],
    )


def pretrained(settings: Settings, processes: int) -> Case:
    name = "ewt" if settings.data else "demo"
    shape = Workload(models.distilgpt2, None, 32, 8, 1, min(2, settings.repeats))
    timed = texts.representative(corpus(name, settings.data), shape.timed_samples, len)
    # A step takes many seconds, so it warms up on the first words alone.
    warm_up = [tokens[:4] for tokens in timed[: shape.batch_size]]
    chosen = warm_up + timed
    dataset = _samples(chosen, texts.END_OF_TEXT + 1)
    work = replace(shape, dataset=dataset, lengths=list(map(len, chosen)))
    micro_tokens = trainers.peak_rebalanced_tokens(work, processes)
    return Case(
        f"{RAGGED[name][0]}, distilgpt2 (samestep has `micro_tokens={micro_tokens}`)",
        [
            Contender(TRAINER, trainers.trainer, work),
            Contender(OURS, partial(loops.samestep, micro_tokens=micro_tokens), work),
            _rebalanced(work),
        ],
        [Comparison(OURS, TRAINER, 2.3), Comparison(OURS, REBALANCED, 1.15, 1.0)],
    )


def _with_random_tokens(work: Workload, length: int) -> Workload:
    size = (work.steps * work.batch_size, length)
    tokens = np.random.default_rng(0).integers(models.VOCABULARY, size=size)
    return replace(work, dataset=_samples(tokens.tolist(), models.VOCABULARY))


def equal(is_short: bool, settings: Settings, processes: int) -> Case:
    """Many rounds and heats, since 2% is at stake. A short step is near the target's 20 ms."""
    length, batch_size, rounds, round_steps = (16, 4, 16, 4) if is_short else (64, 16, 8, 1)
    model = partial(models.small_gpt2, settings.quick)
    rounds = 1 if settings.quick else rounds
    shape = Workload(model, None, batch_size, 4, 3, rounds, round_steps, heats=settings.repeats)
    work = _with_random_tokens(shape, length)
    return Case(
        f"Sequences of {length} tokens, small GPT-2",
        [
            Contender(HAND, loops.hand_written, work),
            Contender(OURS, loops.samestep, work),
            Contender(BITWISE, partial(loops.samestep, bitwise=True), work),
            Contender(CONTROL, trainers.lightning, work),
            *_peers(work),
        ],
        [
            Comparison(CONTROL, LIGHTNING),
            Comparison(OURS, HAND, 0.98, 1.05),
            *(Comparison(OURS, peer) for peer in (LIGHTNING, ACCELERATE, TRAINER)),
            Comparison(BITWISE, OURS, 0.9),
            Comparison(STRATEGY, LIGHTNING, 0.97),
            Comparison(OUR_TRAINER, TRAINER, 0.97),
        ],
    )


class _PerSample(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self._images, self._labels = images, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._images[index], self._labels[index]


def digits(kind: Callable[[Tensor, Tensor], Any], settings: Settings, processes: int) -> Case:
    """A round is an epoch, which every contender shuffles in its own way."""
    batch_size, steps = 64, 2 if settings.quick else 28
    # Whole steps only: the peers would pad the last one with repeated samples.
    images, labels = (torch.tensor(a[: steps * batch_size]) for a in load_digits(return_X_y=True))
    dataset = kind(images.float() / 16, labels.long())
    rounds = settings.repeats * (1 if settings.quick else 10)
    work = Workload(models.DigitsMLP, dataset, batch_size, batch_size, steps, rounds, steps, False)
    return Case(
        f"Digits in a {'TensorDataset' if kind is TensorDataset else 'plain Dataset'}, tiny MLP",
        [
            Contender(HAND, loops.hand_written, work),
            Contender(OURS, loops.samestep, work),
            Contender(LIGHTNING, trainers.lightning, work),
            Contender(ACCELERATE, loops.accelerate, work),
            Contender(TRAINER, trainers.trainer, work),
        ],
        [
            Comparison(OURS, HAND, 0.9),
            Comparison(OURS, LIGHTNING, 1.0),
            Comparison(OURS, ACCELERATE),
            Comparison(OURS, TRAINER, 1.0),
        ],
    )


def joint(settings: Settings, processes: int) -> Case:
    batch_size = 256 if settings.quick else 1024
    model = partial(models.PairEncoder, settings.quick)
    work = _with_random_tokens(
        Workload(model, None, batch_size, 32, 1, min(2, settings.repeats)), 16
    )
    return Case(
        "InfoNCE over pairs of 8 tokens, small GPT-2",
        [
            Contender(ACCUMULATION, loops.contrastive_accumulation, work),
            Contender(JOINT, loops.samestep_joint, work),
            Contender(WHOLE, loops.contrastive_whole_batch, replace(work, micro_batch=batch_size)),
        ],
        [Comparison(JOINT, ACCUMULATION, 1 / 1.5), Comparison(JOINT, WHOLE)],
    )


def dropout(name: str, settings: Settings, processes: int) -> Case:
    make = {"GPT-2": models.small_gpt2, "BERT": models.small_bert}[name]
    rounds = 1 if settings.quick else 8
    shape = Workload(
        partial(make, settings.quick, 0.1), None, 16, 4, 3, rounds, heats=settings.repeats
    )
    work = _with_random_tokens(shape, 64)
    return Case(
        f"Dropout of 0.1, sequences of 64 tokens, small {name}",
        [
            Contender(BY_MICRO_BATCH, partial(loops.samestep, noise="micro_batch"), work),
            Contender(OURS, loops.samestep, work),
        ],
        [Comparison(OURS, BY_MICRO_BATCH, 0.95)],
    )


def _images(settings: Settings, steps: int, rounds: int) -> Workload:
    """A round is an epoch of so many `steps`."""
    group, batch_size = 8, 128
    generator, size = torch.Generator().manual_seed(0), steps * batch_size
    images = torch.randn(size, 3, 32, 32, generator=generator)
    dataset = TensorDataset(images, torch.randint(10, (size,), generator=generator))
    model = partial(models.SmallResNet, settings.quick)
    work = Workload(model, dataset, batch_size, group, steps, rounds, steps, False)
    return replace(work, norm_group=group)


def batch_norm(settings: Settings, processes: int) -> Case:
    """The plain loop runs the groups one by one."""
    work = _images(settings, 1, 1) if settings.quick else _images(settings, 2, 6)
    work, group = replace(work, heats=settings.repeats), work.micro_batch
    return Case(
        f"BatchNorm in groups of {group}, small ResNet",
        [
            Contender(HAND, loops.hand_written, work),
            Contender(ONE_GROUP, loops.samestep, work),
            Contender(FOUR_GROUPS, loops.samestep, replace(work, micro_batch=4 * group)),
        ],
        [Comparison(ONE_GROUP, HAND, 0.95), Comparison(FOUR_GROUPS, HAND, 0.95)],
    )


def fine_tuning(method: str, settings: Settings, processes: int) -> Case:
    from benchmarks import with_trl

    assert settings.data
    ours, default, small, *others = with_trl.contenders(
        method, settings.data, settings.repeats, settings.quick
    )
    comparisons = [Comparison(ours.name, default.name, 1.5, 1.0)]
    for other in others:
        least = 1.05 if other.has_own_steps else 1.0  # That is TRL's packing.
        comparisons += [Comparison(small.name, other.name, least)]
    return Case(f"{method} on MedQuAD, small GPT-2", [ours, default, small, *others], comparisons)


CASES: dict[str, Callable[[Settings, int], Case]] = {
    "medquad": partial(ragged, "medquad"),
    "ewt": partial(ragged, "ewt"),
    "demo": partial(ragged, "demo"),
    "medquad-flat": partial(flattened, "medquad"),
    "ewt-flat": partial(flattened, "ewt"),
    "compiled": compiled,
    "auto-gpt2": partial(auto, "GPT-2"),
    "auto-bert": partial(auto, "BERT"),
    "auto-resnet": partial(auto, "ResNet"),
    "equal": partial(equal, False),
    "equal-short": partial(equal, True),
    "digits-tensors": partial(digits, TensorDataset),
    "digits-samples": partial(digits, _PerSample),
    "joint": joint,
    "dropout-gpt2": partial(dropout, "GPT-2"),
    "dropout-bert": partial(dropout, "BERT"),
    "batchnorm": batch_norm,
    "sft": partial(fine_tuning, "SFT"),
    "dpo": partial(fine_tuning, "DPO"),
    "distilgpt2": pretrained,
}
