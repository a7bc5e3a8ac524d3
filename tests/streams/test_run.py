"""A stream's steps, on any layout and through resumes."""

import json
import random
import tarfile
import tracemalloc
import warnings
from collections import Counter
from functools import partial
from io import BytesIO
from itertools import chain, count, cycle, islice, pairwise
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, get_worker_info

import samestep as ss
from samestep.data.streams import compat
from samestep.data.streams.tables import TableRows
from samestep.errors import CheckpointError, InputError
from tests.streams import support
from tests.streams.support import Records, Seekable, length, rank, record, sharded, steps_of

ORDERS = Path(__file__).with_name("orders.json")


def mixed():
    return [sharded(), Records(23, 500), [record(n) for n in range(900, 917)]]


MIX = {"size": [None, None, 17], "mix": {1: [6, 3, 1], 9: [1, 0, 1], 12: [1, 2, 3]}}
CASES = {
    "plain": (partial(Records, 150), {"batch_size": {1: 5, 4: 37}}),
    "buffer": (partial(Seekable, 331), {"batch_size": 37, "shuffle_buffer": 50, "seed": 3}),
    "shards": (sharded, {"batch_tokens": {1: 30, 3: 230}, "lengths": length, "shuffle_buffer": 40}),
    "mix": (mixed, {**MIX, "batch_size": 37, "shuffle_buffer": 20}),
    "token mix": (mixed, {**MIX, "batch_tokens": 230, "lengths": length, "shuffle_buffer": 20}),
}


def test_without_a_buffer_the_steps_cut_the_streams_own_order():
    def numbers():
        return map(record, range(23))

    order = cycle(range(23))
    expected = {n: sorted(islice(order, 4 if n < 3 else 9)) for n in range(1, 9)}
    assert steps_of(lambda: numbers, batch_size={1: 4, 3: 9}, steps=8) == expected
    epochs = steps_of(
        lambda: numbers, batch_size=10, steps=6, each=lambda step, *_: (step.epoch, step.ends_epoch)
    )
    assert list(epochs.values()) == [(1, 0), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0)]


def test_a_token_budget_takes_records_until_one_does_not_fit(tmp_path):
    expected, totals = [[]], [0]
    for number in islice(cycle(range(50)), 400):
        if sum(length(record(n)) for n in [*expected[-1], number]) > 41:
            totals.append(totals[-1] + sum(length(record(n)) for n in expected[-1]))
            expected.append([])
        expected[-1].append(number)
    options = {"batch_tokens": 41, "lengths": length, "steps": 30}
    found = steps_of(partial(Records, 50), **options)
    assert list(found.values()) == list(map(sorted, expected[:30]))
    options["run"] = {"directory": tmp_path}
    steps_of(partial(Records, 50), stop=20, **options)
    seen = steps_of(
        partial(Records, 50),
        each=lambda step, plan, _: [plan.tokens_seen(n) for n in range(step.number + 1)],
        **options,
    )
    assert seen[30] == totals[:31]


@pytest.mark.parametrize("make", [partial(Records, 331), sharded])
def test_each_pass_holds_every_record_once_in_a_new_order(make):
    steps = steps_of(make, batch_size=1, steps=662, shuffle_buffer=60, run={"audit": False})
    order = list(chain(*steps.values()))
    assert sorted(order[:331]) == sorted(order[331:]) == list(range(331))
    assert sum(a == b for a, b in zip(order, order[331:], strict=False)) < 20
    assert sum(a + 1 == b for a, b in pairwise(order)) < 40


@pytest.mark.parametrize("name", CASES)
def test_steps_are_the_pinned_ones_on_any_layout_and_through_resumes(name, ranks, tmp_path):
    make, plan = CASES[name]
    whole = steps_of(make, steps=24, **plan)
    assert list(whole.values()) == json.loads(ORDERS.read_text())[name]
    found = {}
    for processes, workers, stop in [(2, 0, 1), (3, 0, 7), (1, 2, 13), (2, 1, 19), (3, 0, None)]:
        run = {"directory": tmp_path, "workers": workers, "micro_batch": 3 + processes}
        found |= ranks(processes, steps_of, make, steps=24, stop=stop, run=run, **plan)[-1]
    assert found == whole


@pytest.mark.parametrize("name", ["mix", "token mix"])
def test_sources_keep_their_shares_and_their_passes(name):
    make, plan = CASES[name]
    steps = steps_of(make, steps=20, **plan | {"mix": [0.7, 0.29, 0.01]})
    weigh = (lambda n: 1) if name == "mix" else (lambda n: length(record(n)))
    given, seen = [0, 0, 0], Counter()
    for ids in steps.values():
        seen.update(ids)
        for number in ids:
            given[(number >= 500) + (number >= 900)] += weigh(number)
        for amount, share in zip(given, [0.7, 0.29, 0.01], strict=True):
            assert abs(amount - share * sum(given)) <= 2 * max(map(weigh, range(9)))
        for source in (range(331), range(500, 523), range(900, 917)):
            assert max(seen[n] for n in source) - min(seen[n] for n in source) <= 1


def reads_of(make, **options):
    Records.reads = 0
    return steps_of(make, batch_size=70, steps=20, shuffle_buffer=10, **options), Records.reads


def test_a_resume_seeks_where_it_can_and_else_reads_forward(tmp_path):
    whole, reads = reads_of(partial(Records, 1500))[0], {}
    for name, make in {"seeks": partial(Seekable, 1500), "reads": partial(Records, 1500)}.items():
        reads_of(make, stop=19, run={"directory": tmp_path / name})
        rest, reads[name] = reads_of(make, run={"directory": tmp_path / name})
        assert rest == {20: whole[20]}
    assert reads["seeks"] < 500 < 1400 < reads["reads"]


def test_a_state_that_leads_elsewhere_is_not_trusted(tmp_path):
    make, run = partial(Seekable, 1500, lags=True), {"directory": tmp_path}
    reads_of(make, stop=15, run=run)
    with pytest.warns(ss.SamestepWarning, match="read forward instead"):
        rest, _ = reads_of(make, run=run)
    assert rest.items() <= reads_of(make)[0].items()


def test_one_stateful_object_serves_a_run_and_its_resume(tmp_path):
    stream, run = Seekable(1500), {"directory": tmp_path}
    found = reads_of(lambda: stream, stop=9, run=run)[0] | reads_of(lambda: stream, run=run)[0]
    assert found == reads_of(partial(Records, 1500))[0]


def test_a_stateful_object_that_something_else_reads_is_not_silently_moved():
    stream = Seekable(1500)
    with pytest.raises(InputError, match="micro_batch"):
        reads_of(lambda: stream, run={"micro_batch": 0})
    assert reads_of(lambda: stream)[0] == reads_of(partial(Records, 1500))[0]
    model = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="has one position"):
        reads_of(
            lambda: stream,
            each=lambda *_: ss.evaluate(model, stream, mean_id, collate=support.collate),
        )


@pytest.mark.parametrize("limit", [12, "auto"])
def test_a_later_record_that_exceeds_micro_tokens_goes_alone(limit):
    def growing():
        return (record(n) | {"tokens": [1] * (2 + n % 3 + 400 * (n == 1100))} for n in range(1200))

    run = {"micro_tokens": limit}
    found = steps_of(lambda: growing, batch_size=200, lengths=length, steps=6, run=run)
    assert found[6] == list(range(1000, 1200))
    options = {"micro_tokens": 12, "lengths": length, "collate": support.collate}
    assert ss.evaluate(torch.nn.Linear(1, 1), growing, mean_id, **options)["count"] == 1200


def with_dropout(data, size, **run):
    torch.manual_seed(0)
    layers = torch.nn.Embedding(12, 4), torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)
    model = torch.nn.Sequential(*layers).double()
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0.1))
    lengths = length if size is None else list(map(length, data))
    plan = ss.Plan(size, batch_size=40, lengths=lengths, steps=5, shuffle=False)

    def padded(samples):
        return pad_sequence([torch.tensor(each["tokens"]) for each in samples], batch_first=True)

    with ss.Run(plan, data, state={"net": learner}, collate=padded, progress=False, **run) as steps:
        for step in steps:
            step.update(learner, lambda x: ss.Mean(model(x)[..., 0] ** 2, where=x != 0))
    return dict(model.state_dict())


def test_a_stream_trains_as_its_list_does_dropout_included(ranks):
    expected = with_dropout(list(Records(200)), 200)
    for found in ranks(3, with_dropout, Records(200), None, micro_tokens=30, workers=1):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def test_ranks_share_the_reading_of_shards(ranks):
    many = partial(
        ss.Stream, support.read_shard, shards=[range(n, n + 150) for n in range(0, 1500, 150)]
    )
    (alone, reads), shared = reads_of(many), ranks(2, reads_of, many)
    assert all(steps == alone and own < 0.6 * reads for steps, own in shared)


DECODED = []


def augmented(record):
    DECODED.append(record["id"])
    return record | {"value": random.random() + torch.rand(()).item()}


def gradient(step, plan, counts):
    return counts[:331].tolist()


def decoded(**run):
    DECODED.clear()
    make = partial(ss.Stream, Records(331), decode=augmented)
    run |= {"audit": False}
    return steps_of(make, batch_size=30, steps=8, each=gradient, run=run), list(DECODED)


def test_only_the_rank_that_trains_on_a_record_decodes_it(ranks):
    (alone, _), shared = decoded(), ranks(3, decoded)
    assert alone == shared[0][0] == decoded(workers=2)[0]
    later = [number for _, own in shared for number in own if number >= 90]
    assert sorted(later) == list(range(90, 240))


def test_a_rank_with_no_samples_for_a_while_catches_up(ranks):
    plan = {"batch_size": {1: 3, 2: 1, 80: 5}, "steps": 84}
    found = ranks(3, steps_of, partial(Records, 50), run={"workers": 1}, **plan)
    assert found[2] == steps_of(partial(Records, 50), **plan)


def test_a_reused_record_and_a_split_by_worker_do_no_harm():
    def stream():
        worker, same = get_worker_info(), {}
        for number in range(worker.id, 40, worker.num_workers) if worker else range(40):
            same.update(record(number))
            yield same

    found = steps_of(lambda: stream, batch_size=20, steps=2, run={"workers": 2})
    assert found == {1: list(range(20)), 2: list(range(20, 40))}


def test_memory_follows_the_buffer_and_not_the_steps():
    def endless():
        return ({"id": number % 100, "text": "x" * 10_000} for number in count())

    tracemalloc.start()
    try:
        used = steps_of(
            lambda: endless,
            batch_size=50,
            steps=100,
            shuffle_buffer=200,
            each=lambda *_: tracemalloc.get_traced_memory()[0],
        )
    finally:
        tracemalloc.stop()
    assert used[100] - used[10] < 3_000_000  # The records between them take 45 MB.


def from_datasets(folder, change):
    data = support.from_hub_library(folder)
    return {
        "plain": lambda: data,
        "mapped": lambda: data.map(dict, batched=True, batch_size=7).filter(bool),
        "taken": lambda: data.take(300),
        "shuffled": lambda: data.shuffle(seed=1, buffer_size=90),
    }[change]()


@pytest.mark.filterwarnings("ignore:.*read forward instead")
@pytest.mark.parametrize("change", ["plain", "mapped", "taken", "shuffled"])
def test_streams_of_datasets(change, ranks, tmp_path):
    pytest.importorskip("datasets")
    support.write_shards(tmp_path)
    make = partial(from_datasets, tmp_path, change)
    assert compat.is_its_shards(make()) == (change in ("plain", "mapped"))
    assert compat.is_plain_table(make()) == (change == "plain")
    ids = sorted(each["id"] for each in make())
    plan = {"batch_size": {1: 50, 7: len(ids) - 300 or 1, 8: 50}, "steps": 12, "shuffle_buffer": 30}
    whole, run = steps_of(make, **plan), {"directory": tmp_path / "run"}
    assert sorted(list(chain(*whole.values()))[: len(ids)]) == ids
    found = ranks(2, steps_of, make, stop=5, run=run, **plan)[1]
    with pytest.warns() if change == "shuffled" else no_warning():
        found |= steps_of(make, run=run, **plan)
    assert found == whole


def test_tables_give_the_records_that_datasets_does(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"a": [n] * (n % 3), "b": {"c": str(n) if n % 5 else None}} for n in range(700)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet", batch_size=300)
    data = datasets.load_dataset("parquet", data_dir=str(tmp_path), split="train", streaming=True)
    assert compat.is_plain_table(data)
    for start in (0, 255, 256, 601, 700):
        (tables := TableRows(data)).load_state_dict({"rows": start})
        assert list(tables) == list(data)[start:] == rows[start:]


def no_warning():
    return warnings.catch_warnings(action="error", category=ss.SamestepWarning)


def from_tar(path):
    import webdataset

    return webdataset.WebDataset(path, shardshuffle=False, nodesplitter=None)


def from_tars(paths):
    return ss.Stream(from_tar, shards=paths, decode=lambda record: json.loads(record["json"]))


def test_webdataset_shards(ranks, tmp_path):
    pytest.importorskip("webdataset")
    paths = [str(tmp_path / f"{nth}.tar") for nth in range(3)]
    for nth, path in enumerate(paths):
        with tarfile.open(path, "w") as tar:
            for number in range(nth, 60, 3):
                member, data = tarfile.TarInfo(f"{number}.json"), json.dumps(record(number))
                member.size = len(data)
                tar.addfile(member, BytesIO(data.encode()))
    make, plan = partial(from_tars, paths), {"batch_size": 20, "steps": 4, "shuffle_buffer": 9}
    found = ranks(2, steps_of, make, **plan)[1]
    assert found == ranks(1, steps_of, make, **plan)[0]
    assert sorted(found[1] + found[2] + found[3]) == list(range(60))


def by_rank():
    return map(record, range(rank(), 300, 2))


def later_by_rank():
    return map(record, chain(range(200), range(200 + rank(), 300)))


def shards_by_rank():
    return ss.Stream(support.read_shard, shards=[range(50), range(50 + 50 * rank(), 200)])


def by_node(folder):
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(support.from_hub_library(folder), rank(), 2)


def mapped(folder, keeps_column, calls):
    """Shard 1 is stored with a column that follows the rank."""
    import datasets

    files = [str(folder / f"{n}-{rank()}.parquet") for n in range(4)]
    for n, file in enumerate(files):
        rows = {"id": range(50 * n, 50 * n + 50), "where": [rank() * (n == 1)] * 50}
        datasets.Dataset.from_dict(rows).to_parquet(file)

    def noted(batch):
        calls.append(batch["id"][0])
        return {}

    data = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    return data.map(noted, batched=True, remove_columns=None if keeps_column else "where")


def maps_of(folder, keeps_column):
    make = partial(mapped, folder, keeps_column, calls := [])
    return steps_of(make, batch_size=50, steps=3, shuffle_buffer=10), calls


def test_a_shard_is_mapped_twice_only_if_the_ranks_store_other_rows(ranks, tmp_path):
    pytest.importorskip("datasets")
    (first, own), (second, other) = ranks(2, maps_of, tmp_path, False)
    assert first == second
    assert [(own + other).count(first_id) for first_id in (50, 100, 150)] == [2, 1, 1]
    for error in ranks.errors(2, maps_of, tmp_path, True):
        assert "in its shard 1" in str(error)


def test_ranks_that_read_different_records_are_stopped(ranks, tmp_path):
    pytest.importorskip("datasets")
    support.write_shards(tmp_path)
    for make, cause in [
        (partial(ss.Stream, by_rank), "at its start.*shards itself by rank"),
        (partial(ss.Stream, later_by_rank), "after its record 130"),
        (shards_by_rank, "in its shard 1"),
        (partial(by_node, tmp_path), "split_dataset_by_node"),
    ]:
        for error in ranks.errors(2, steps_of, make, batch_size=50, steps=6, shuffle_buffer=10):
            with pytest.raises(ss.SamestepError, match=cause):
                raise error


def changing_late():
    readings = count()
    return lambda: map(record, [*range(40), 40 + next(readings)])


PLAN = {"batch_size": 20, "steps": 9}
REFUSED = {
    "Two readings": (lambda: lambda: map(record, random.sample(range(99), 99)), PLAN),
    "Pass 2 over the stream gave other records": (changing_late, PLAN),
    "The stream is empty": (list, PLAN),
    "Source 1 is empty": (lambda: [Records(9), []], PLAN | {"size": [None] * 2, "mix": [1, 1]}),
    "read only once": (lambda: iter(Records(9)), PLAN),
    "DataLoader was passed": (lambda: DataLoader(Records(9)), PLAN),
    "cannot be pickled": (lambda: [lambda: 0], PLAN),
    "must be a list of as many": (sharded, PLAN | {"size": [None] * 2, "mix": [1, 1]}),
    "the same object": (lambda: [Seekable(9)] * 2, PLAN | {"size": [None] * 2, "mix": [1, 1]}),
    "has 9 tokens, more than": (sharded, {"batch_tokens": 8, "lengths": length, "steps": 9}),
    r"`lengths\(record\)` is 0": (sharded, PLAN | {"lengths": lambda _: 0}),
    "a function of a record": (sharded, PLAN | {"lengths": [1, 2]}),
    "needs each record's length": (sharded, {"batch_tokens": 8, "steps": 9}),
    "with `steps` alone": (sharded, {"batch_size": 8, "epochs": 1}),
    "shuffles a stream": (list, PLAN | {"size": 9, "shuffle_buffer": 4}),
    r"Use `Plan\(None": (sharded, PLAN | {"size": 9}),
    "no indices": (sharded, PLAN | {"each": lambda _, plan, __: plan.samples(1)}),
    "has read only": (
        sharded,
        PLAN | {"lengths": length, "each": lambda _, plan, __: plan.tokens_seen(9)},
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals(cause):
    make, plan = REFUSED[cause]
    with pytest.raises(InputError, match=cause):
        steps_of(make, **plan)


@pytest.mark.parametrize(
    ("numbers", "buffer", "cause"),
    [
        (range(1, 900), 10, "step 1 now holds"),
        ([*range(300), *range(301, 900)], 10, "other records around step 20"),
        (range(900), 11, "shuffle_buffer was 10"),
    ],
)
def test_a_resume_on_other_data_is_refused(numbers, buffer, cause, tmp_path):
    plan = {"batch_size": 30, "steps": 25, "run": {"directory": tmp_path}}
    steps_of(partial(Records, 900), stop=20, shuffle_buffer=10, **plan)
    with pytest.raises(CheckpointError, match=cause):
        steps_of(lambda: list(map(record, numbers)), shuffle_buffer=buffer, **plan)


def mean_id(batch):
    return {"loss": ss.Mean(batch[0].double()), "count": ss.Sum(batch[1])}


def evaluations(size, make=Records):
    model, options = torch.nn.Linear(1, 1), {"collate": support.collate, "lengths": length}
    found = [ss.evaluate(model, make(size), mean_id, micro_tokens=90, **options)]
    plan = ss.Plan(None, batch_size=4, steps=1)
    with ss.Run(plan, Records(9), state={"model": model}, collate=support.collate) as run:
        found.append(run.evaluate(make(size), mean_id, micro_batch=100))
    return [(result["loss"], result["count"]) for result in found]


@pytest.mark.parametrize("size", [1, 1024, 2051])
def test_evaluate_counts_each_record_once(size, ranks):
    for found in [evaluations(size), *ranks(3, evaluations, size)]:
        assert found == [(pytest.approx((size - 1) / 2), size)] * 2


def longer_on_rank_one(size):
    return Records(size + rank())


def test_evaluate_stops_if_the_ranks_differ_late(ranks):
    for error in ranks.errors(2, evaluations, 1500, longer_on_rank_one):
        assert "read different records" in str(error)
