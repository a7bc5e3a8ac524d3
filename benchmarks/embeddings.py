"""`python -m benchmarks.embeddings`: our sentence-transformers trainer beside their cached loss."""

import csv
import json
import random
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.environment import prepare

OURS, CACHED = "samestep", "cached loss"

METHOD = """\
Both trainers fine-tune {model} with MultipleNegativesRanking, dropout, clipping and fused AdamW,
on the same pairs in each step, and tokenise as they go. The cached loss embeds a mini-batch of one
column at a time, and samestep half as many pairs, so both hold as many texts. They take turns, a
step each, after a warm-up step. A speed is real tokens over {clock} time; in brackets is the range
of the single steps' ratios. Peak memory is the most that one process's tensors held at once."""

Pair = tuple[str, str]


def _queries(data: Path) -> list[Pair]:
    """Two queries of one intent."""
    with (data / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        rows = [(row["category"], row["text"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    rows.sort(key=lambda row: row[0])
    return [(a[1], b[1]) for a, b in pairwise(rows) if a[0] == b[0]]


def _answers(data: Path) -> list[Pair]:
    with (data / "medquad" / "train.jsonl").open(encoding="utf-8") as lines:
        return [(row["question"], row["answer"]) for row in map(json.loads, lines)]


class Shape(NamedTuple):
    title: str
    read: Callable[[Path], list[Pair]]
    batch_size: int
    mini_batch: int


SHAPES = {
    "banking77": Shape("Banking77, pairs of queries", _queries, 64, 16),
    "medquad": Shape("MedQuAD, questions and answers", _answers, 16, 8),
}


def _make_model(name: str) -> Any:
    from sentence_transformers import SentenceTransformer
    from torch import nn

    class Holder(nn.Module):
        """The race counts the tokens of each `attention_mask` that this is called with."""

        def __init__(self) -> None:
            super().__init__()
            self.encoder = SentenceTransformer(name, device="cpu")
            self.encoder.model_card_data.generate_widget_examples = False
            self.encoder.model_card_data.local_files_only = True
            self.encoder.register_forward_pre_hook(self._count)

        def _count(self, _: nn.Module, args: Any) -> None:
            self(attention_mask=args[0]["attention_mask"])

        def forward(self, attention_mask: Any) -> None:
            pass

    return Holder()


def _train(entry: Any, *, is_ours: bool) -> None:
    from datasets import Dataset
    from sentence_transformers import (
        SentenceTransformerTrainer,
        SentenceTransformerTrainingArguments,
    )
    from sentence_transformers.sentence_transformer import losses
    from torch.utils.data import BatchSampler

    from benchmarks.trainers import QUIET_TRAINER
    from samestep.sentence_transformers import SameStepSentenceTransformerTrainer

    def in_order(dataset: Any, batch_size: int, **_: Any) -> Any:
        return BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    work, model, on_cpu = entry.work, entry.model.encoder, entry.device.type == "cpu"
    texts = work.micro_batch
    args = SentenceTransformerTrainingArguments(
        use_cpu=on_cpu,
        dataloader_pin_memory=not on_cpu,
        max_steps=work.steps,
        per_device_train_batch_size=texts // 2 if is_ours else work.batch_size // entry.processes,
        batch_sampler="batch_sampler" if is_ours else in_order,
        **QUIET_TRAINER | {"ddp_find_unused_parameters": not is_ours},  # BERT's pooler is unused.
    )
    args._n_gpu = min(args.n_gpu, 1)
    data = Dataset.from_list([{"anchor": a, "positive": b} for a, b in work.dataset])
    kind: Any = SentenceTransformerTrainer
    loss: Any = losses.CachedMultipleNegativesRankingLoss(
        model, mini_batch_size=texts, gather_across_devices=entry.processes > 1
    )
    if is_ours:
        kind = partial(
            SameStepSentenceTransformerTrainer, batch_size=work.batch_size, shuffle=False
        )
        loss = losses.MultipleNegativesRankingLoss(model)
    kind(model, args, data, loss=loss, optimizers=(entry.optimizer, None)).train()


def _case(shape: Shape, data: Path, model: str, repeats: int) -> Any:
    from benchmarks.cases import Case, Comparison
    from benchmarks.texts import representative
    from benchmarks.workload import Contender, Workload

    size, texts = shape.batch_size, shape.mini_batch
    timed = representative(shape.read(data), repeats * size, lambda pair: len("".join(pair)))
    work = Workload(partial(_make_model, model), timed[:size] + timed, size, texts, 1, repeats)
    contenders = [
        Contender(OURS, partial(_train, is_ours=True), work),
        Contender(CACHED, partial(_train, is_ours=False), work),
    ]
    return Case(shape.title, contenders, [Comparison(OURS, CACHED, 1.0)])


@click.command()
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="A folder with banking77/train.csv (text, category) and medquad/train.jsonl.",
)
@click.option("--model", default="sentence-transformers/all-MiniLM-L6-v2", show_default=True)
@click.option("--only", type=click.Choice(list(SHAPES)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--processes", type=click.IntRange(1, 2), default=1, show_default=True)
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True, help="Steps.")
@click.option("--cpu-time", is_flag=True, help="For a busy machine; sound on one CPU process only.")
def main(
    data: Path,
    model: str,
    only: str | None,
    device: str,
    processes: int,
    repeats: int,
    cpu_time: bool,
) -> None:
    """Time both trainers with the same in-batch negatives, and print Markdown tables."""
    prepare(device)
    import samestep.sentence_transformers  # noqa: F401  (once, and not in every fork)
    from benchmarks import report
    from benchmarks.race import race

    software = (
        f"{report.hardware(device)}, sentence-transformers {version('sentence-transformers')}"
    )
    method = METHOD.format(model=model, clock="CPU" if cpu_time else "wall-clock")
    click.echo(f"{software}.\n\n{method}\n")
    for name in [only] if only else SHAPES:
        source = str(Path(model).resolve()) if Path(model).is_dir() else model
        case = _case(SHAPES[name], data, source, repeats)
        outcomes = race(case.contenders, processes, device)
        figures = report.figures(case, outcomes, "cpu_seconds" if cpu_time else "seconds")
        click.echo(f"{report.markdown({'processes': processes, **figures})}\n")


if __name__ == "__main__":
    main()
