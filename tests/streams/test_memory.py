"""Streams whose functions remember earlier records, or draw random numbers."""

import random
import warnings
from argparse import Namespace
from collections import Counter, defaultdict
from functools import partial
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
        assert Memory([(function, False)]).kept == expected
    options, other = Namespace(least=3), bytearray()
    assert Memory([(lambda each: len(each) > options.least, True)]).kept is None
    assert Memory([(lambda each: each not in other, True)]).kept == "other"
    growing = defaultdict(count().__next__)
    memory = Memory([(tallies, False), (function := lambda word: growing[word], False)])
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
