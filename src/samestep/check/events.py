"""What a recording holds: the only vocabulary that the observer and the diagnosis share.

Each process appends events to its own file as they happen, so a recording survives an abort.
They are stored as plain dictionaries, because the observer is imported under another name.
"""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.float64]
"""A short linear image of a gradient or of weights: sums of sketches are sketches of sums."""

WEIGHTS_CAP = 1024 * 2**20
SAMPLES_CAP = 512 * 2**20
EVENTS_CAP = 512 * 2**20


@dataclass
class Settings:
    """What the observer in each process of one run is told."""

    store: str
    """The folder in which the reference leaves weights, samples and draws for the other runs."""
    processes: int
    micro_batch: int
    accumulation: int
    target: str
    supervisor: int
    cwd: str
    on_cpu: bool = True
    """Whether the CPU and gloo stand in for CUDA and NCCL."""
    gpus: int = 0
    """How many GPUs the script's own code is then told that it has."""
    controls: bool = True
    reference: bool = False
    restore: bool = True
    replay: bool = False
    steps: int | None = None
    feed: dict[tuple[int, str, int, int], list[str]] = field(default_factory=dict)
    """The reference's samples to deliver in place of (rank, stream, sweep, batch number)."""


@dataclass(eq=False)
class Event:
    rank: int = field(default=0, kw_only=True)


@dataclass(eq=False)
class Fact(Event):
    """Something that is true of the whole run, said once."""

    name: str
    value: str = ""
    where: str | None = None


@dataclass(eq=False)
class Sweep(Event):
    """One iteration over a DataLoader has begun."""

    stream: str
    number: int
    where: str | None
    size: int | None
    batches: int | None
    drawn: int | None
    """How many samples the sampler offers, before `drop_last`."""
    built: str | None = None
    """The line that made the loader."""
    sharded_at: str | None = None
    """The line that made its DistributedSampler, if it has one."""
    drops: bool = False
    iterable: bool = False
    yields_at: str | None = None
    """The `__iter__` of an iterable dataset, if the user wrote it."""


@dataclass(eq=False)
class Delivery(Event):
    """A batch left a DataLoader."""

    serial: int
    stream: str
    sweep: int
    number: int
    indices: list[int] | None
    contents: list[str]
    fed: list[str]
    """The contents that the script received: its own, unless the reference's replaced them."""
    worker: int | None
    draws: list[str]
    """Fingerprints of the random generators that loading it used."""
    shuffled: bool = False
    """Whether the dataset shuffled something to make it, as a stream does when it starts."""
    generated: bool = False
    """Whether arrays of random numbers went into it."""
    drew_at: str | None = None
    seeded_at: str | None = None


@dataclass(eq=False)
class Exhausted(Event):
    stream: str
    sweep: int


@dataclass(eq=False)
class Shuffle(Event):
    where: str | None


@dataclass(eq=False)
class Permutation(Event):
    """Something was shuffled before training began, as data is before it is split."""

    where: str | None
    size: int
    state: str
    """A fingerprint of the generator beforehand."""


@dataclass(eq=False)
class Draw(Event):
    """Random numbers were drawn for the rows of a training batch."""

    kind: str
    """`dropout`, `noise`, or `samples` where no DataLoader supplies them."""
    state: str
    where: str | None
    seeded_at: str | None = None


@dataclass(eq=False)
class Inference(Event):
    """A model was run to evaluate it."""

    rows: list[str]
    noisy: bool
    where: str | None
    trained: bool = True
    """Whether an optimizer holds the model, as it does not a teacher or an average."""
    guard: str | None = None
    loop: str | None = None


@dataclass(eq=False)
class Term(Event):
    """One reduction to a scalar inside a loss."""

    key: str
    kind: str
    """`mean`, `sum`, or `other` for a scalar that is not linear in what it reduces."""
    where: str | None
    value: float
    count: float | None
    coefficient: float
    """The gradient that reached it."""
    gradients: dict[str, Sketch]
    """Its share of the micro-batch's gradient, where the loss could be taken apart."""


@dataclass(eq=False)
class Statistic(Event):
    """A mean or a spread over rows went into the loss of the micro-batch in progress."""

    where: str | None
    rows: int
    in_model: bool
    differentiable: bool


@dataclass(eq=False)
class Moved(Event):
    """Some state changed between two micro-batches of one update."""

    kind: str
    """`weights`, `average` or `buffer`."""
    name: str
    where: str | None


@dataclass(eq=False)
class Buffers(Event):
    """The size of each saved buffer as an update begins."""

    sizes: dict[str, float]


@dataclass(eq=False)
class Backward(Event):
    """One micro-batch."""

    serial: int
    where: str | None
    deliveries: list[int]
    rows: list[str]
    shape: tuple[int, ...]
    outputs: list[float]
    """One number of each row of the last layer's output."""
    weightless: int
    """How many of those rows had no gradient."""
    loss: float | None
    scale: float
    terms: list[Term]
    gradients: dict[str, Sketch]
    """What it added to each optimizer's gradient, before any reduction."""
    noisy: bool
    rounding: float | None
    epsilon: float
    mixes: bool | None
    couples: bool | None
    communicates: bool
    abandoned: int = 0
    """How many forward passes before its own never had a backward pass."""
    called_at: str | None = None
    """The line that called the model."""
    scaled_at: list[tuple[str, float]] = field(default_factory=list)
    """The user's lines that multiplied or divided the loss by a number, with the factor."""
    attends_at: str | None = None
    """Where samples that share one row see each other, if they do."""


@dataclass(eq=False)
class Clip(Event):
    optimizer: str
    where: str | None
    limit: float
    before: Sketch
    after: Sketch


@dataclass(eq=False)
class Cleared(Event):
    """An optimizer's gradients were set to zero or None."""

    optimizer: str
    where: str | None


@dataclass(eq=False)
class Start(Event):
    """An optimizer's parameters, as the script initialised them."""

    optimizer: str
    weights: Sketch


@dataclass(eq=False)
class Update(Event):
    optimizer: str
    number: int
    where: str | None
    skipped: bool
    held: list[int]
    """The micro-batches since the gradients were last cleared."""
    gradient: Sketch
    weights: Sketch
    """After the update, and before the reference's are restored."""
    aligned: bool
    """Whether the update began from the reference's weights."""
    rates: list[float]
    ticks: int
    layers: list[tuple[str, int]]
    """Each parameter's name and its length in a sketch; only in the first update."""
    guard: str | None = None
    """The line whose test of a remainder let this happen, here and in other events."""
    rate_set_at: str | None = None
    """The line that last wrote a learning rate, or that stepped the scheduler which did."""
    by_scheduler: bool = False


@dataclass(eq=False)
class Collective(Event):
    name: str
    where: str | None
    on_weights: bool = False
    size: int | None = None


@dataclass(eq=False)
class Log(Event):
    values: dict[str, float]
    x: float | None
    sink: str
    where: dict[str, str | None]
    guard: str | None = None


@dataclass(eq=False)
class Printed(Event):
    text: str
    where: str | None = None
    after_evaluation: bool = True


@dataclass(eq=False)
class Saved(Event):
    where: str | None
    guard: str | None = None
    after_updates: int | None = None
    """If another thread wrote it: how many `Update`s there had been when that got its work."""


@dataclass(eq=False)
class End(Event):
    how: str
    """`stopped` at the step limit, `leaving` the process group, `exit`, or `error`."""
    detail: str = ""
    after_loop: bool = False
    """Whether an error came from where no further update could have followed."""


_KINDS: dict[str, type[Event]] = {kind.__name__: kind for kind in Event.__subclasses__()}


def encode(event: Event) -> bytes:
    fields = dict(vars(event))
    if isinstance(event, Backward):
        fields["terms"] = [vars(term) for term in event.terms]
    body = pickle.dumps((type(event).__name__, fields))
    return len(body).to_bytes(8, "little") + body


def decode(body: bytes) -> Event:
    fields: dict[str, Any]
    name, fields = pickle.loads(body)
    if name == "Backward":
        fields["terms"] = [Term(**term) for term in fields["terms"]]
    return _KINDS[name](**fields)


class Reader:
    """Follows the event files of one run while they grow."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._offsets: dict[Path, int] = {}
        self.by_process: dict[Path, list[Event]] = {}

    def read(self) -> int:
        """Take in every complete new event, and return how many there were."""
        count = 0
        for path in sorted(self._directory.glob("*.events")):
            offset = self._offsets.get(path, 0)
            with path.open("rb") as file:
                file.seek(offset)
                while len(header := file.read(8)) == 8:
                    size = int.from_bytes(header, "little")
                    body = file.read(size)
                    if len(body) < size:
                        break
                    self.by_process.setdefault(path, []).append(decode(body))
                    offset += 8 + size
                    count += 1
            self._offsets[path] = offset
        return count

    def has_fact(self, name: str) -> bool:
        events = (event for events in self.by_process.values() for event in events)
        return any(isinstance(event, Fact) and event.name == name for event in events)

    def ranks(self) -> list[list[Event]]:
        """The events of each process that took part in training, in rank order."""
        active = (Start, Backward, Update, Collective, Delivery)
        found = [
            events
            for events in self.by_process.values()
            if any(isinstance(event, active) for event in events)
        ]
        # A parent that only prepares data and spawns the ranks is not one of them.
        training = [e for e in found if any(isinstance(x, Start | Update | Collective) for x in e)]
        return sorted(training or found, key=lambda events: max(e.rank for e in events))
