"""Streams from local shards, beside `split_dataset_by_node` with a DataLoader and DDP.

The model is next to nothing, so that reading decides the time.
"""

import json
import resource
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import tokenizers
import torch
import torch.distributed as dist
from datasets.distributed import split_dataset_by_node
from torch import Tensor, nn
from torch.utils.data import DataLoader

import samestep as ss
from benchmarks.cases import Settings
from benchmarks.processes import Job
from benchmarks.scale import Finding

_BATCH, _BUFFER, _WIDTH = 256, 2000, 128
_SHARDS, _ROWS, _ROW_GROUP = 16, 4096, 1024
_WARM_UP = 8
_TARGET = 0.9


def measure(settings: Settings) -> list[Finding]:
    rows, findings = _ROWS // 16 if settings.quick else _ROWS, []
    with tempfile.TemporaryDirectory() as name:
        for form in ("parquet", "json"):
            files = _write(Path(name), form, _SHARDS, rows)
            for processes, workers in (
                [(2, 0)] if settings.quick else [(1, 0), (2, 0), (4, 0), (1, 1)]
            ):
                race = partial(_race, files, rows, processes, workers, min(settings.repeats, 3))
                findings += map(race, [False, True] if form == "parquet" else [False])
        for shards in (_SHARDS, _SHARDS * (2 if settings.quick else 10)):
            findings.append(_growth(_write(Path(name), "parquet", shards, rows), rows))
    return findings


def _write(folder: Path, form: str, shards: int, rows: int) -> list[str]:
    rng, paths = np.random.default_rng(0), [folder / f"{n:03}.{form}" for n in range(shards)]
    for path in paths:
        letters = rng.integers(97, 123, rows * 800, np.uint8).tobytes().decode()
        sizes = rng.integers(_WIDTH, 800, rows)
        texts = [letters[800 * n : 800 * n + size] for n, size in enumerate(sizes)]
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, _ROW_GROUP)
        else:
            path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return list(map(str, paths))


def _stream(files: list[str], tokenizes: bool) -> Any:
    form = Path(files[0]).suffix[1:]
    data = datasets.load_dataset(form, data_files=files, split="train", streaming=True)
    if not tokenizes:
        return data
    letters = {chr(number): number for number in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))

    def tokenize(batch: Any) -> Any:
        return {"ids": [each.ids for each in tokenizer.encode_batch(batch["text"])]}

    return data.map(tokenize, batched=True, remove_columns="text")


def _collate(samples: list[Any]) -> Tensor:
    if "ids" in samples[0]:
        return torch.tensor([sample["ids"][:_WIDTH] for sample in samples]) / 128
    joined = bytearray("".join(sample["text"][:_WIDTH] for sample in samples), "ascii")
    return torch.frombuffer(joined, dtype=torch.uint8).view(-1, _WIDTH) / 128


def _ours(stream: Callable[[], Any], steps: int, workers: int, **options: Any) -> Iterator[Any]:
    model = nn.Linear(_WIDTH, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    plan = ss.Plan(None, batch_size=_BATCH, steps=steps, shuffle_buffer=_BUFFER)
    options |= {"collate": _collate, "workers": workers, "progress": False}
    with ss.Run(plan, stream(), state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, lambda batch: ss.Mean(model(batch) ** 2))
            yield step


def _theirs(processes: int, stream: Callable[[], Any], steps: int, workers: int) -> Iterator[Any]:
    model: nn.Module = nn.Linear(_WIDTH, 1)
    data = stream()
    if processes > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        data = split_dataset_by_node(data, dist.get_rank(), processes)
    data = data.shuffle(seed=0, buffer_size=_BUFFER // processes)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(data, _BATCH // processes, collate_fn=_collate, num_workers=workers)
    for batch in islice(loader, steps):
        optimizer.zero_grad()
        (model(batch) ** 2).mean().backward()
        optimizer.step()
        yield batch


def _rate(loop: Callable[[], Iterator[Any]], *_: Any) -> float:
    """Records a second, once the buffers are full."""
    _allow_workers()
    times = [time.perf_counter() for _ in loop()]
    return (len(times) - _WARM_UP - 1) * _BATCH / (times[-1] - times[_WARM_UP])


def _allow_workers() -> None:
    torch.multiprocessing.current_process().daemon = False


def _ask(name: str, processes: int, function: Callable[..., Any]) -> Any:
    with closing(Job(name, processes, function)) as job:
        return job.receive()[0]


def _race(
    files: list[str], rows: int, processes: int, workers: int, repeats: int, tokenizes: bool
) -> Finding:
    # Short of the end, where a buffer only drains.
    steps = max((len(files) * rows - 2 * _BUFFER) // _BATCH, 2 * _WARM_UP - 1)
    stream = partial(_stream, files, tokenizes)
    loops = [partial(loop, stream, steps, workers) for loop in (_ours, partial(_theirs, processes))]
    heats = [
        [_ask("a stream", processes, partial(_rate, f)) for f in loops] for _ in range(repeats)
    ]
    form = Path(files[0]).suffix[1:] + " with a tokenizing `map`" * tokenizes
    ours, theirs = np.median(heats, axis=0)
    return Finding(
        f"{form}, {processes} rank(s), {workers} worker(s)",
        f"{ours:,.0f} records/s against {theirs:,.0f}: {ours / theirs:.2f}",
        f"{_TARGET} or more",
        bool(ours / theirs >= _TARGET),
    )


def _growth(files: list[str], rows: int) -> Finding:
    """One pass on one process, and then a resume near its end."""
    steps, stream = len(files) * rows // _BATCH, partial(_stream, files, False)

    def whole(folder: str, *_: Any) -> tuple[float, float]:
        start = time.perf_counter()
        deque(_ours(stream, steps - 2, 0, directory=folder), 0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return time.perf_counter() - start, peak

    def resumed(folder: str, *_: Any) -> float:
        start = time.perf_counter()
        deque(_ours(stream, steps - 1, 0, directory=folder), 0)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        seconds, peak = _ask("a pass", 1, partial(whole, folder))
        again = _ask("a resume", 1, partial(resumed, folder))
    return Finding(
        f"One pass over {len(files) * rows:,} records in {len(files)} Parquet shards",
        f"{seconds:.1f} s and {peak:.0f} MB at the peak; a resume at its end takes {again:.1f} s",
    )
