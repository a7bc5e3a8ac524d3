"""Streams whose functions remember earlier records, or draw random numbers."""

import random
import sqlite3
import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from functools import cache, partial
from itertools import chain, count

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.data.streams.memory import Memory
from samestep.data.streams.shards import Shards
from samestep.errors import InputError
from tests.streams import support
from tests.streams.support import SHARDS, Records, Seekable, record, steps_of
from tests.streams.test_readings import Passing, plain_steps, table

PLAN = {"batch_size": 25, "steps": 12, "shuffle_buffer": 30}


def through_resumes(ranks, make, folder, **plan):
    """The steps of an unbroken run, once those of a broken one have proved to be the same."""
    whole, found = steps_of(make, **plan), {}
    for processes, stop in [(2, 4), (1, 7), (3, None)]:
        found |= ranks(processes, steps_of, make, stop=stop, run={"directory": folder}, **plan)[-1]
    assert found == whole
    return list(whole.values())


class Firsts:
    def __init__(self):
        self.ids = {}

    def __call__(self, each):
        if each["id"] % 200 not in self.ids:
            self.ids[each["id"] % 200] = each["id"]
        return {"keep": self.ids[each["id"] % 200] == each["id"]}


def is_kept(each):
    return each["keep"]


def without_duplicates(kind, folder):
    firsts, data = Firsts(), partial(support.from_hub_library, folder)

    def read(numbers):
        return filter(lambda each: is_kept(firsts(each)), map(record, numbers))

    whole = data().map(firsts).filter(is_kept)

    def anew():
        seen = set()
        return data().filter(lambda each: not (each["id"] % 200 in seen or seen.add(each["id"])))

    return {
        "filter": lambda: data().filter(lambda each: is_kept(firsts(each))),
        "map": lambda: whole,
        "read": lambda: ss.Stream(read, shards=SHARDS),
        "its shards": lambda: ss.Stream(lambda n: whole.shard(10, n), shards=range(10)),
        "made anew": lambda: anew,
    }[kind]()


@pytest.mark.parametrize("kind", ["filter", "map", "read", "its shards", "made anew"])
def test_a_function_that_remembers_sees_every_record_on_any_layout(kind, ranks, tmp_path):
    pytest.importorskip("datasets")
    support.write_shards(tmp_path)
    make = partial(without_duplicates, kind, tmp_path)
    steps = through_resumes(ranks, make, tmp_path / "run", **PLAN)
    assert sorted(chain(*steps[:8])) == list(range(200))


def hidden(period, start):
    """Its code shows no write, and it remembers nothing until `start` records into a shard."""
    known = {}

    def read(shard):
        alias = known
        for place, number in enumerate(range(150 * shard, 150 * shard + 150)):
            if place < start or alias.setdefault(period(shard, place), number) == number:
                yield record(number)

    return ss.Stream(read, shards=range(3))


def shifted(shard, place):
    return (place + 45 * shard) % 150


def unshifted(shard, place):
    return place


@pytest.mark.parametrize("start", [0, 60])
def test_memory_that_only_shows_as_it_changes(start, ranks, tmp_path):
    make = partial(hidden, shifted, start)
    size = len(list(make()))
    steps = through_resumes(ranks, make, tmp_path, **PLAN | {"batch_size": size // 10})
    kept = [divmod(number, 150) for number in chain(*steps[:10])]
    assert max(Counter(shifted(*each) for each in kept if each[1] >= start).values()) == 1


def test_ranks_whose_memories_have_parted_are_stopped(ranks):
    for error in ranks.errors(2, steps_of, partial(hidden, unshifted, 60), **PLAN):
        assert "remembers earlier ones" in str(error)


def test_memory_that_outlives_a_reading_is_named():
    rest = []

    def in_sevens(numbers):
        for number in numbers:
            rest.append(number)
            if len(rest) == 7:
                yield record(rest[0])
                rest.clear()

    with pytest.raises(InputError, match="`rest` outlives a reading"):
        steps_of(partial(ss.Stream, in_sevens, shards=[range(5), range(5, 59)]), **PLAN)


class Numbering:
    def __call__(self, each):
        self.last = self.last + 1 if hasattr(self, "last") else 0
        return self.last


class Tally:
    def __init__(self):
        self.calls, self.least = 0, 3

    def measure(self, each):
        self.calls += 1
        return len(each) > self.least


def test_only_what_is_both_changed_and_read_is_kept():
    seen, table, log, counts, numbers = set(), {"a": 1}, [], Counter(), count()
    state, stopwords, rest, calls = {"rest": []}, {"the"}, [], 0

    def carries(batch):
        nonlocal rest
        whole = rest + batch
        rest = whole[4:]
        return whole[:4]

    def tallies(each):
        nonlocal calls
        calls += 1
        counts[each] += 1
        log.append(each)
        return each

    def encodes(each):
        each["ids"] = [table[word] for word in each["words"] if word not in stopwords]
        each["ids"].append(0)
        return each

    def caps(each):
        counts[each] += 1
        return counts[each] < 9

    for function, expected in [
        (tallies, None),
        (encodes, None),
        (Tally().measure, None),
        (lambda each: torch.add(np.append(each, 1), 1), None),
        (carries, "rest"),
        (caps, "counts"),
        (Numbering(), "last"),
        (lambda each: each in seen or seen.add(each), "seen"),
        (lambda each, known=table: known.setdefault(each, 0), "known"),
        (partial(lambda known, each: each in known or known.add(each), seen), "known"),
        (lambda each: state["rest"].extend(each) or state["rest"][:4], "state"),
        (lambda each: next(numbers), "numbers"),
    ]:
        assert Memory([(function, "map")]).kept == expected
    options, other = Namespace(least=3), bytearray()
    assert Memory([(lambda each: len(each) > options.least, "filter")]).kept is None
    assert Memory([(lambda each: each not in other, "filter")]).kept == "other"
    growing = defaultdict(count().__next__)
    memory = Memory([(tallies, "map"), (function := lambda word: growing[word], "map")])
    tallies("a")
    assert memory.changed() is None
    function("a")
    assert memory.changed() == "growing"


def test_a_tokenizing_map_is_shared_and_sought_in(tmp_path):
    pytest.importorskip("datasets")
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "1": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?")

    def tokenize(batch):
        tokenizer.pad_token = tokenizer.unk_token
        return tokenizer(list(map(str, batch["id"])), truncation=True, max_length=4, padding=True)

    support.write_shards(tmp_path)
    data = support.from_hub_library(tmp_path).map(tokenize, batched=True)
    assert Shards(ss.Stream(data), "it", splits=True).count == data.num_shards > 1
    plan = dict(PLAN)
    plan["each"] = lambda step, plan, _: plan._spec.schedule.formed[step.number - 1].position
    mark, _, _, remembers, *_ = steps_of(lambda: data, **plan)[8]["sources"][0]
    assert not remembers
    assert all(place.state for place in mark.places if place.offset)


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table seen(id primary key)")
    return connection


def is_first(execute, number):
    return execute("insert or ignore into seen values(?)", (number % 800,)).rowcount


def through_a_database(form):
    connection = database()
    execute, held = connection.execute, {"seen": connection}
    functions = {
        "object": lambda rows: {"id": [n for n in rows["id"] if is_first(connection.execute, n)]},
        "method": lambda rows: {"id": [n for n in rows["id"] if is_first(execute, n)]},
        "item": lambda rows: {"id": [n for n in rows["id"] if is_first(held["seen"].execute, n)]},
    }
    return table(range(1200)).map(functions[form], batched=True, batch_size=20)


class Forwarding(Passing):
    def __iter__(self):
        yield from self.data


class InADatabase(Passing):
    def __iter__(self):
        seen = database()
        yield from (each for each in self.data if is_first(seen.execute, each["id"]))


DATABASES = {form: partial(through_a_database, form) for form in ("object", "method", "item")}
DATABASES["forwarded"] = lambda: Forwarding(through_a_database("object"))
DATABASES["in a class"] = lambda: InADatabase(table(range(1200)))


@pytest.mark.filterwarnings("ignore:.*read forward instead", "ignore::ResourceWarning")
@pytest.mark.parametrize("kind", DATABASES)
def test_what_a_database_has_gathered_is_there_after_a_resume(kind, tmp_path):
    plan, run = {"batch_size": 70, "steps": 14}, {"directory": tmp_path}
    found = steps_of(lambda: DATABASES[kind], stop=4, run=run, **plan)
    found |= steps_of(lambda: DATABASES[kind], run=run, **plan)
    assert found == plain_steps(Records(800), **plan)


def test_arrays_models_and_cached_functions_are_no_memory_of_a_map():
    array, model, cached = np.arange(9), torch.nn.Linear(1, 1), cache(abs)
    part = slice(3)  # TRL truncates with one.
    assert Memory([(lambda each: (array[part], model(each), cached(each)), "map")]).kept is None


def in_fives(rows):
    return {"id": rows["id"][: len(rows["id"]) // 5 * 5 : 5]}


def summed(rows):
    return {"id": int(sum(rows["id"])) % 1500}


BATCHED = {
    "drop": lambda: table(range(600)).map(dict, batched=True, batch_size=150, drop_last_batch=True),
    "drop all": lambda: table(range(600)).map(
        dict, batched=True, batch_size=300, drop_last_batch=True
    ),
    "batch": lambda: table(range(600)).batch(3).map(summed),
    "batch of arrays": lambda: (
        table(range(600)).with_format("numpy").batch(3).with_format(None).map(summed)
    ),
    "batch and drop": lambda: table(range(600)).batch(3, drop_last_batch=True).map(summed),
    "one batch": lambda: table(range(603)).map(in_fives, batched=True, batch_size=None),
    "indices": lambda: table(range(600)).map(lambda _, n: {"id": n}, with_indices=True),
    "filter by index": lambda: table(range(600)).filter(lambda _, n: n < 300, with_indices=True),
    "skip": lambda: table(range(600)).skip(100),
    "packs short shards": lambda: table(range(27)).map(in_fives, batched=True),
}


@pytest.mark.parametrize("kind", BATCHED)
def test_a_shuffle_buffer_changes_no_record(kind):
    expected = sorted(int(each["id"]) for each in BATCHED[kind]())
    found = steps_of(BATCHED[kind], batch_size=len(expected), steps=1, shuffle_buffer=30)
    assert found == {1: expected}


def test_a_map_that_packs_long_shards_is_shared():
    data = table(range(603)).map(in_fives, batched=True)
    assert Shards(ss.Stream(data), "it", splits=True).count == 3


class LateNoise(Seekable):
    def __iter__(self):
        for each in super().__iter__():
            yield record(each["id"] + 700 * (each["id"] > 40 and random.random() < 0.3))


def late_noise():
    return ss.Stream(LateNoise, shards=[290, 300, 310])


def test_draws_that_begin_late_are_the_same_on_any_layout_and_follow_the_seed(ranks, tmp_path):
    plan = PLAN | {"batch_size": 60}
    through_resumes(ranks, late_noise, tmp_path, **plan)
    one, other = (steps_of(partial(LateNoise, 300), batch_size=99, steps=1, seed=n) for n in (1, 2))
    assert one != other


def test_draws_that_begin_late_are_not_frozen_over_passes():
    with pytest.raises(InputError, match=r"Pass 2 .* move random changes"):
        steps_of(partial(LateNoise, 300), batch_size=100, steps=7)


def seeds_itself():
    random.seed(5)
    return (each for each in Records(900) if random.random() < 0.5)


def test_a_stream_that_seeds_the_generators_itself_gives_its_own_records(tmp_path):
    expected = [each["id"] for each in seeds_itself()] * 3
    size = len(expected) // 4
    plan = {"batch_size": size, "steps": 4, "run": {"directory": tmp_path}}
    with warnings.catch_warnings(action="error"):
        found = steps_of(lambda: seeds_itself, stop=2, **plan)
        found |= steps_of(lambda: seeds_itself, **plan)
    assert list(found.values()) == [sorted(expected[n * size :][:size]) for n in range(4)]
