"""Resumes onto data that has changed, and onto data that only seems to have."""

import json
import shutil
from functools import partial

import pytest

import samestep as ss
from samestep.data.streams.records import Freezer, checksum_of, thaw
from samestep.errors import CheckpointError, InputError
from tests.streams import support
from tests.streams.support import Records, length, record, sharded, steps_of

BUDGETS = [{"batch_size": 37}, {"batch_tokens": 230, "lengths": length}]


def with_a_long_record():
    return (record(n) | {"tokens": [1] * 150} if n == 500 else record(n) for n in range(500, 923))


def sources(count):
    return [with_a_long_record, sharded(), [record(n) for n in range(1000, 1017)]][:count]


@pytest.mark.parametrize("budget", BUDGETS, ids=["samples", "tokens"])
def test_a_run_gains_sources_and_takes_the_steps_of_the_final_plan(budget, ranks, tmp_path):
    plan = budget | {"steps": 20, "shuffle_buffer": 20}
    final = {1: [1, 0, 0], 8: [1, 2, 0], 14: [3, 3, 4]}
    whole = steps_of(partial(sources, 3), [None, None, 17], mix=final, **plan)
    plan["run"] = {"directory": tmp_path}
    found = steps_of(lambda: with_a_long_record, stop=7, **plan)
    with pytest.raises(CheckpointError, match=r"`mix=\{1: \[1.0, 0.0\], 8: \[0.5, 0.5\]\}`"):
        steps_of(partial(sources, 2), [None] * 2, mix=[1, 1], **plan)
    mix = {1: [1, 0], 8: [1, 2]}
    found |= ranks(2, steps_of, partial(sources, 2), [None] * 2, mix=mix, stop=13, **plan)[1]
    found |= steps_of(partial(sources, 3), [None, None, 17], mix=final, **plan)
    assert found == whole


def test_a_run_on_datasets_gains_a_dataset_but_no_stream(tmp_path):
    def rows(count):
        return partial(list, Records(count))

    final, plan = {1: [1, 1, 0], 7: [1, 1, 2]}, {"batch_size": 8, "steps": 10}
    whole = steps_of(rows(30), [9, 8, 13], mix=final, **plan)
    plan["run"] = {"directory": tmp_path}
    found = steps_of(rows(17), [9, 8], mix=[1, 1], stop=6, **plan)
    with pytest.raises(CheckpointError, match="add the source as a dataset"):
        steps_of(lambda: [rows(9)(), rows(8)(), Records(9)], [9, 8, None], mix=final, **plan)
    assert found | steps_of(rows(30), [9, 8, 13], mix=final, **plan) == whole


def lines_of(path):
    return map(json.loads, path.read_text().splitlines())


def from_files(kind, folder):
    paths = sorted(folder.glob("*.jsonl"))
    if kind == "list":
        return [each for path in paths for each in lines_of(path)]
    return (
        ss.Stream(lines_of, shards=paths) if kind == "files" else support.from_hub_library(folder)
    )


@pytest.mark.parametrize("kind", ["list", "files", "datasets"])
def test_a_resume_accepts_moved_files_but_not_grown_ones(kind, tmp_path):
    pytest.importorskip("datasets")
    (first := tmp_path / "first").mkdir()
    support.write_shards(first)
    plan = {"batch_size": 30, "steps": 9, "run": {"directory": tmp_path / "run"}}
    steps_of(partial(from_files, kind, first), stop=4, **plan)
    make = partial(from_files, kind, moved := shutil.move(first, tmp_path / "moved"))
    assert steps_of(make, stop=5, **plan) == {5: list(range(120, 150))}
    with (moved / "09.jsonl").open("a") as file:
        print(json.dumps(record(999)), file=file)
    with pytest.raises(CheckpointError, match=r"had [\d,]+ (records|bytes in its files), and now"):
        steps_of(make, **plan)


def test_a_stream_that_has_outgrown_its_first_pass_trains_on_nothing_new(tmp_path):
    plan, seen = {"batch_size": 50, "steps": 30, "run": {"directory": tmp_path}}, []
    steps_of(partial(Records, 350), stop=9, **plan)
    with pytest.raises(InputError, match="more than its 350"):
        steps_of(partial(Records, 900), each=lambda *found: seen.append(found[2]), **plan)
    assert not sum(seen)[350:].any()


def test_equal_sets_are_equal_records_in_any_order():
    one, other = (
        {"id": 1, "tags": [{frozenset(each), "a"}, set(each)]} for each in ([0, 8], [8, 0])
    )
    assert list(one["tags"][1]) != list(other["tags"][1])
    assert Freezer()(one) == Freezer()(other) != Freezer()(one | {"tags": [set(), {0}]})
    assert thaw(Freezer()(one)) == one


def test_where_a_record_was_found_is_kept_but_not_compared(tmp_path):
    def at(url):
        return lambda: [each | {"__url__": url, "tags": set("abc")} for each in Records(300)]

    frozen = [Freezer()(at(url)()[0]) for url in ("/here/0.tar", "/elsewhere/0.tar")]
    assert thaw(frozen[0]) == at("/here/0.tar")()[0]
    assert checksum_of(frozen[0]) == checksum_of(frozen[1]) != checksum_of(Freezer()(at("")()[1]))
    plan = {"batch_size": 50, "steps": 5, "run": {"directory": tmp_path}}
    steps_of(at("/here/0.tar"), stop=4, **plan)
    assert steps_of(at("/elsewhere/0.tar"), **plan) == {5: list(range(200, 250))}
