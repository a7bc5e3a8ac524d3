"""Streams that keep their position in odd places, against a plain reading of each."""

import json
import logging
import pickle
import random
import sys
import time
from collections import deque
from difflib import SequenceMatcher
from functools import partial
from itertools import accumulate, chain, count, cycle, dropwhile, islice, repeat, takewhile

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset

import samestep as ss
from samestep.data.streams import compat, evaluated, fingerprints
from samestep.data.streams.shards import Shards
from samestep.errors import CheckpointError, InputError
from tests.streams import support
from tests.streams.support import Records, Seekable, record, steps_of
from tests.streams.test_run import mean_id, no_warning, reads_of

PLAN = {"batch_size": 50, "steps": 16}


def plain_steps(stream, batch_size, steps):
    passes = chain.from_iterable(stream() if callable(stream) else stream for _ in count())
    ids = (each["id"] for each in passes)
    return {number + 1: sorted(islice(ids, batch_size)) for number in range(steps)}


def counted(stream):
    return ss.evaluate(torch.nn.Linear(1, 1), stream, mean_id, collate=support.collate)["count"]


class Rewinds(IterableDataset):
    def __init__(self, size=700, first=0):
        self.size, self.first = size, first

    def __iter__(self):
        self.place = 0
        return self

    def __next__(self):
        if self.place == self.size:
            raise StopIteration
        self.place += 1
        return record(self.first + self.place - 1)


class CountsOnItself(IterableDataset):
    def __iter__(self):
        self.place = 0
        while self.place < 700:
            self.place += 1
            yield record(self.place - 1)


class HoldsAnIterator(IterableDataset):
    def __iter__(self):
        self.rest = iter(Records(700))
        return (next(self.rest) for _ in range(700))


def through_a_function(shared):
    def read():
        yield from shared

    return read


def returned(shared):
    return lambda: shared


ONE_POSITION = {
    "rewinds": Rewinds,
    "counts": CountsOnItself,
    "holds": HoldsAnIterator,
    "returned": lambda: returned(Rewinds()),
    "wrapped": lambda: through_a_function(Rewinds()),
    "wrapped count": lambda: through_a_function(CountsOnItself()),
    "chained": lambda: ChainDataset([Rewinds()]),
}


@pytest.mark.parametrize("kind", ONE_POSITION)
def test_an_object_with_one_position_gives_all_its_records(kind, tmp_path):
    stream, run = ONE_POSITION[kind](), {"directory": tmp_path}

    def evaluates(step, plan, counts):
        assert step.number % 5 != 1 or counted(stream) == 700
        return counts.nonzero()[:, 0].tolist()

    found = steps_of(lambda: stream, stop=7, run=run, each=evaluates, **PLAN)
    found |= steps_of(lambda: stream, run=run, **PLAN)
    assert found == plain_steps(Records(700), **PLAN)
    with pytest.raises(InputError, match="keeps its position in one object"):
        steps_of(lambda: [stream] * 2, [None] * 2, mix=[1, 1], **PLAN)


def test_an_object_with_no_position_may_be_two_sources():
    found = steps_of(lambda: [Records(700)] * 2, [None] * 2, mix=[1, 1], **PLAN)
    assert found == {n: sorted(ids * 2) for n, ids in plain_steps(Records(700), 25, 16).items()}


def test_shards_that_are_their_own_iterators(ranks):
    make = partial(ss.Stream, partial(Rewinds, 400), shards=[0, 400])
    found = ranks(2, steps_of, make, shuffle_buffer=20, **PLAN)[1]
    assert sorted(chain(*found.values())) == list(range(800))
    assert counted(Rewinds(2500)) == 2500


def table(numbers):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": list(numbers)}).to_iterable_dataset(3)


def test_readings_of_datasets_do_not_move_each_other(tmp_path):
    data, run = table(range(900)), {"directory": tmp_path}
    train, held_out = data.skip(200).take(600), data.take(200)
    expected = plain_steps(train, **PLAN)

    def evaluates(step, plan, counts):
        assert step.number != 2 or (counted(held_out), counted(train)) == (200, 600)
        return counts.nonzero()[:, 0].tolist()

    found = steps_of(lambda: train, stop=9, run=run, each=evaluates, **PLAN)
    with no_warning():
        assert found | steps_of(lambda: train, run=run, **PLAN) == expected
    found = steps_of(lambda: [train] * 2, [None] * 2, mix=[1, 1], batch_size=100, steps=16)
    assert found == {number: sorted(ids * 2) for number, ids in expected.items()}


class Passing(IterableDataset):
    def __init__(self, data):
        self.data = data

    def state_dict(self):
        return {"data": [self.data.state_dict()]}

    def load_state_dict(self, state):
        self.data.load_state_dict(state["data"][0])


class Cycling(Passing):
    def __iter__(self):
        while True:
            yield from self.data


class Pickling(Cycling):
    def state_dict(self):
        return pickle.dumps(super().state_dict())

    def load_state_dict(self, state):
        super().load_state_dict(pickle.loads(state))


def weighted(share):
    nodes = pytest.importorskip("torchdata.nodes")
    parts = {"a": table(range(230)), "b": table(range(1000, 1040))}
    parts = {name: nodes.IterableWrapper(part) for name, part in parts.items()}
    weights = {"a": 1 - share, "b": share}
    return nodes.Loader(nodes.MultiNodeWeightedSampler(parts, weights, "CYCLE_FOREVER", 0, 1))


CYCLING = {
    "class": lambda: Cycling(table(range(230))),
    "function": lambda: lambda: Cycling(table(range(230))),
    "pickled": lambda: Pickling(table(range(230))),
    "nodes": partial(weighted, 0.2),
    "a rare source": partial(weighted, 0.005),
}


@pytest.mark.parametrize("kind", CYCLING)
def test_later_passes_of_a_nested_dataset_begin_at_its_start(kind, tmp_path):
    plan, found = {"batch_size": 100, "steps": 20}, {}
    with no_warning():
        for stop in (4, 7, 10, 13, None):
            found |= steps_of(CYCLING[kind], stop=stop, run={"directory": tmp_path}, **plan)
    assert found == plain_steps(CYCLING[kind](), **plan)


def repeating(records):
    """From 900 on, every 100th is one of the first."""
    for each in records:
        number = each["id"]
        yield record(number - 900 if number >= 900 and number % 100 == 0 else number)


class InALocal(Passing):
    def __iter__(self):
        seen = set()
        for each in repeating(self.data):
            if each["id"] not in seen:
                seen.add(each["id"])
                yield each


class InAnAttribute(Passing):
    def __iter__(self):
        self.seen = {}
        return filter(self.is_new, repeating(self.data))

    def is_new(self, each):
        return self.seen.setdefault(each["id"], each) is each


class Window:
    def __init__(self):
        self.seen = deque(maxlen=950)

    def admits(self, number):
        is_new = number not in self.seen
        self.seen.append(number)
        return is_new


class InAHelper(Passing):
    def __iter__(self):
        window = Window()
        yield from (each for each in repeating(self.data) if window.admits(each["id"]))


class InACount(Passing):
    def __iter__(self):
        for seen, each in enumerate(self.data):
            if seen < 1000:
                yield each


class InAFlag(Passing):
    def __iter__(self):
        seen = False
        for each in self.data:
            if each["id"] == 7:
                seen = True
            if each["id"] < 1000 or seen:
                yield each


class InAnAttributesFlag(Passing):
    seen = None

    def __iter__(self):
        self.seen = None
        for each in self.data:
            self.seen = "seven" if each["id"] == 7 else self.seen
            yield record(1499) if each["id"] == 1000 and not self.seen else each


class InADict(Passing):
    def __init__(self, data):
        super().__init__(data)
        self.seen = {"seven": False}

    def __iter__(self):
        self.seen["seven"] = False
        for each in self.data:
            self.seen["seven"] |= each["id"] == 7
            if each["id"] != 1000 or self.seen["seven"]:
                yield each


class InAPeriod(Passing):
    def __iter__(self):
        for seen, each in enumerate(self.data, 1):
            if seen % 900:
                yield each


class InAGenerator(Passing):
    make = staticmethod(random.Random)

    def __iter__(self):
        seen = self.make(0)
        for each in self.data:
            if seen.random() < 0.5 or each["id"] < 1000:
                yield each


class InNumPysGenerator(InAGenerator):
    make = staticmethod(np.random.default_rng)


class InALibrarysObject(Passing):
    def __iter__(self):
        seen = SequenceMatcher(None, "seven", "")
        for each in self.data:
            if each["id"] == 7:
                seen.set_seq2("seven")
            if each["id"] != 1000 or seen.ratio():
                yield each


OMITTING = [InALocal, InAnAttribute, InAHelper, InACount, InAFlag, InAnAttributesFlag, InADict]
OMITTING += [InAPeriod, InAGenerator, InNumPysGenerator, InALibrarysObject]


@pytest.mark.parametrize("kind", OMITTING)
def test_a_state_that_omits_what_the_reading_has_gathered_is_not_trusted(kind, ranks, tmp_path):
    make, plan = partial(kind, Seekable(1500)), {"batch_size": 70, "steps": 20}
    found = ranks(2, steps_of, make, stop=6, run={"directory": tmp_path}, **plan)[1]
    with pytest.warns(ss.SamestepWarning, match="lacks what `seen` held"):
        found |= steps_of(make, run={"directory": tmp_path}, **plan)
    assert found == plain_steps(make(), **plan)


def by_a_range(data):
    rest = iter(data)
    for _ in range(900):
        yield next(rest)


def by_a_named_count(data):
    numbers = count()
    return (each for each in data if next(numbers) < 900)


def as_long_as(limit, data):
    return (each for _, each in zip(limit, data, strict=False))


LIMITS = {
    "islice": lambda data: islice(data, 900),
    "islice that ends with a buffer": lambda data: islice(data, 512),
    "range": by_a_range,
    "zip": lambda data: as_long_as(range(900), data),
    "list": lambda data: as_long_as([0] * 900, data),
    "repeat": lambda data: as_long_as(repeat(0, 900), data),
    "count": by_a_named_count,
    "second variable": lambda data: (x for x, n in zip(data, count()) if n < 900),
    "enumerate": lambda data: (x for _, x in takewhile(lambda x: x[0] < 900, enumerate(data))),
    "accumulate": lambda data: as_long_as(takewhile((900).__ge__, accumulate(repeat(1))), data),
    "cycle": cycle,
    "dropwhile": lambda data: dropwhile(lambda each: each["id"] % 100 != 7, data),
}


class Limited(Passing):
    def __init__(self, limit):
        super().__init__(table(range(1000)))
        self.limit = limit

    def __iter__(self):
        yield from self.limit(self.data)


@pytest.mark.parametrize("kind", LIMITS)
def test_a_count_inside_an_iterator_does_not_start_again(kind, tmp_path):
    make, plan = partial(Limited, LIMITS[kind]), {"batch_size": 70, "steps": 20}
    found = steps_of(make, stop=6, run={"directory": tmp_path}, **plan)
    with pytest.warns(ss.SamestepWarning, match="It is read forward"):
        found |= steps_of(make, run={"directory": tmp_path}, **plan)
    assert found == plain_steps(make(), **plan)


class LimitedByWhatIsLeft(Passing):
    def __iter__(self):
        for _ in count():
            yield from islice(map(dict, self.data), 900 - self.data.place)
            self.data.place = 0


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Nothing shows the count of an islice.")
def test_a_limit_that_follows_the_state_is_sought_in(tmp_path):
    plan, run = {"batch_size": 70, "steps": 20}, {"directory": tmp_path}
    found = steps_of(lambda: LimitedByWhatIsLeft(Seekable(1500)), stop=6, run=run, **plan)
    with no_warning():
        found |= steps_of(lambda: LimitedByWhatIsLeft(Seekable(1500)), run=run, **plan)
    assert found == plain_steps(Records(900), **plan)


def test_an_islice_that_has_no_pickle_is_not_trusted():
    class AsInPython314(islice):
        def __reduce__(self):
            raise TypeError("cannot pickle")

    assert fingerprints.of_iterator(AsInPython314([], 9)) == fingerprints.UNKNOWN


class Drawing(Passing):
    """Its generator outlives a reading, and decides nothing before record 1,000."""

    def __init__(self, is_saved):
        super().__init__(Seekable(1500))
        self.rng, self.is_saved = np.random.RandomState(0), is_saved

    def __iter__(self):
        return (each for each in self.data if self.rng.rand() < 0.5 or each["id"] < 1000)

    def state_dict(self):
        return super().state_dict() | ({"rng": self.rng.get_state()} if self.is_saved else {})

    def load_state_dict(self, state):
        super().load_state_dict(state)
        if self.is_saved:
            self.rng.set_state(state["rng"])


def test_a_generator_that_outlives_a_reading_must_be_in_the_state(tmp_path):
    plan, saved, omitted = {"batch_size": 60, "steps": 20}, *(partial(Drawing, n) for n in (1, 0))
    found = steps_of(saved, stop=6, run={"directory": tmp_path / "saved"}, **plan)
    with no_warning():
        found |= steps_of(saved, run={"directory": tmp_path / "saved"}, **plan)
    assert found == plain_steps(saved(), **plan)
    steps_of(omitted, stop=6, run={"directory": tmp_path}, **plan)
    with pytest.warns(ss.SamestepWarning), pytest.raises(CheckpointError, match="draws from `rng`"):
        steps_of(omitted, run={"directory": tmp_path}, **plan)


class ByFileAndLine(IterableDataset):
    """A complete state. Its local variables count from where the reading began."""

    file = line = 0

    def __iter__(self):
        start, began = self.line, time.monotonic()
        for file in range(self.file, 2):
            for nth, number in enumerate(range(750 * file + start, 750 * file + 750)):
                self.file, self.line = file, start + nth + 1
                if nth % 100 == 0:
                    logging.getLogger(__name__).debug("%f", time.monotonic() - began)
                yield record(number)
            start = 0
        self.file = self.line = 0

    def state_dict(self):
        return {"at": [self.file, self.line]}

    def load_state_dict(self, state):
        self.file, self.line = state["at"]


def test_where_a_reading_began_is_no_omitted_state(tmp_path):
    found = steps_of(ByFileAndLine, stop=6, run={"directory": tmp_path}, **PLAN)
    with no_warning():
        found |= steps_of(ByFileAndLine, run={"directory": tmp_path}, **PLAN)
    assert found == plain_steps(Records(1500), **PLAN)


class Complete(Passing):
    """What it leaves out is a tally, a log, a table that outlives a reading, and where it began."""

    def __init__(self, data):
        super().__init__(data)
        self.seen, self.cache, self.tally = set(), {}, {"all": 0}

    def __iter__(self):
        start, log = self.data.place, []
        for nth, each in enumerate(repeating(self.data)):
            self.tally["all"] += 1
            if nth % 100 == 0 and start > 0:
                log.append(nth)
            if each["id"] not in self.seen:
                self.seen.add(each["id"])
                yield self.cache.setdefault(each["id"], each)
        self.seen = set()

    def state_dict(self):
        return super().state_dict() | {"seen": self.seen}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.seen = set(state["seen"])


def complete():
    return Complete(Seekable(1500))


def test_a_complete_state_is_sought_in(ranks, tmp_path):
    found, _ = ranks(2, reads_of, complete, stop=18, run={"directory": tmp_path})[1]
    with no_warning():
        rest, reads = reads_of(complete, run={"directory": tmp_path})
    assert found | rest == reads_of(lambda: list(complete()))[0]
    assert reads < 700


def test_a_filter_that_tokenizes_or_logs_is_shared(tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "1": 1}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?")
    log = logging.getLogger(__name__)

    def has_a_one(each):
        log.debug("record %d", each["id"])
        return 1 in tokenizer(str(each["id"]))["input_ids"] and bool(words.encode("1").ids)

    data = table(range(600)).filter(has_a_one)
    assert Shards(ss.Stream(data), "it", splits=True).count == 3
    expected = [number for number in range(600) if "1" in str(number)]
    plan = {"batch_size": len(expected) // 5, "steps": 5, "shuffle_buffer": 20}
    found = steps_of(lambda: data, stop=4, run={"directory": tmp_path}, **plan)
    found |= steps_of(lambda: data, run={"directory": tmp_path}, **plan)
    assert sorted(chain(*found.values())) == expected


@pytest.mark.parametrize("wrap", [ss.Stream, through_a_function])
def test_the_sleep_of_datasets_is_put_off_until_the_exit(wrap, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    for nth in range(2):
        rows = datasets.Dataset.from_dict({"id": range(600 * nth, 600 * nth + 600)})
        rows.to_parquet(tmp_path / f"{nth}.parquet")
    data = datasets.load_dataset("parquet", data_dir=str(tmp_path), split="train", streaming=True)
    data, sleeps = data.shuffle(seed=0, buffer_size=40), []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(compat, "_earliest_exit", float("-inf"))
    found = steps_of(partial(wrap, data), **PLAN)
    assert counted(wrap(data)) == 1200
    assert max(sleeps, default=0) < 1
    sleeps.clear()
    compat._sleep_what_is_owed()
    assert len(sleeps) == 1 or not compat.sleeps_when_closed(data)
    assert found == plain_steps(data, **PLAN)


def test_no_reading_outlives_its_run_or_evaluation():
    opened = []

    def read(shard):
        opened.append(shard)
        try:
            yield from Records(2000)
        finally:
            opened.remove(shard)

    stream, model = ss.Stream(read, shards=range(3)), torch.nn.Linear(1, 1)
    plan = ss.Plan(None, shuffle_buffer=9, **PLAN)
    with ss.Run(plan, stream, state={"model": model}, collate=support.collate) as run:
        assert sorted(opened) == [0, 1, 2]
        with pytest.raises(ZeroDivisionError) as kept:
            run.evaluate(stream, lambda _: 1 / 0)
        assert sorted(opened) == [0, 1, 2], kept
    assert opened == []


def with_default_nodesplitter(path):
    import webdataset

    return steps_of(partial(webdataset.WebDataset, path, shardshuffle=False), **PLAN)


def test_webdatasets_call_for_a_nodesplitter_gets_the_right_fix(ranks, tmp_path):
    pytest.importorskip("webdataset")
    for error in ranks.errors(2, with_default_nodesplitter, str(tmp_path / "0.tar")):
        assert "`nodesplitter=None`" in str(error)


def for_ever():
    while True:
        yield from Records(7)


def test_an_evaluation_that_cannot_end_is_stopped():
    datasets, ten = pytest.importorskip("datasets"), table(range(10))
    both = partial(datasets.interleave_datasets, [ten.repeat(None), table(range(600))])
    for stream, cause in [
        (ten.repeat(None).map(dict), "repeat"),
        (both(stopping_strategy="all_exhausted"), "repeat"),
        (through_a_function(ten.repeat(None)), "repeat"),
        ([Records(1500), for_ever], "source 1 .* `for_ever` has no way out"),
        (ss.Stream(lambda _: for_ever(), shards=[0]), "for_ever"),
        (Cycling(ten), "Cycling.__iter__"),
        (partial(cycle, Records(7)), "itertools.cycle"),
    ]:
        with pytest.raises(InputError, match=cause):
            counted(stream)

    def lines(rest):
        while True:
            yield json.loads(rest.pop())

    def until_an_error():
        try:
            yield from lines(['{"id": 1}'] * 1100)
        except IndexError:
            return

    for stream in [ten.repeat(None).take(1100), ten.repeat(110), both(), until_an_error]:
        assert counted(stream) == len(list(stream() if callable(stream) else stream))


def test_a_long_evaluation_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(evaluated, "_SECONDS_TO_FIRST_LINE", 0)
    assert counted(lambda: islice(for_ever(), 1100)) == 1100
    assert "read 1,024 records of its stream; the first has come 147" in capsys.readouterr().err
