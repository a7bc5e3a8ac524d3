"""Streams of torchdata, streams that know of workers, and streams on a mesh."""

from functools import partial
from itertools import chain

import pytest
import torch
from torch.utils.data import get_worker_info

import samestep as ss
from samestep.errors import InputError
from tests.modules import test_mesh
from tests.reference import assert_close
from tests.streams import support
from tests.streams.support import SHARDS, Records, Seekable, record, steps_of
from tests.streams.test_run import mean_id, no_warning, reads_of


def of_torchdata(kind):
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    if kind == "stateful loader":
        return lambda: StatefulDataLoader(Seekable(1500), batch_size=None)
    node = nodes.Mapper(nodes.IterableWrapper(Seekable(1500)), dict)
    return nodes.Loader(node) if kind == "nodes" else node


@pytest.mark.parametrize("kind", ["nodes", "stateful loader"])
def test_a_source_of_torchdata_is_sought_in(kind, ranks, tmp_path):
    pytest.importorskip("torchdata")
    make, run = partial(of_torchdata, kind), {"directory": tmp_path}
    found, _ = ranks(2, reads_of, make, stop=18, run=run)[1]
    with no_warning():
        rest, reads = reads_of(make, run=run)
    assert found | rest == reads_of(partial(Records, 1500))[0]
    assert reads < 600


def test_a_bare_node_of_torchdata_is_refused_with_the_fix():
    pytest.importorskip("torchdata")
    with pytest.raises(InputError, match=r"nodes.Loader\(node\)"):
        reads_of(partial(of_torchdata, "node"))


def by_worker(items):
    worker = get_worker_info()
    return items[worker.id :: worker.num_workers] if worker else items


def shard_by_worker(numbers):
    return map(record, by_worker(numbers))


def evaluated(make):
    plan, model = ss.Plan(None, batch_size=4, steps=1), torch.nn.Linear(1, 1)
    with ss.Run(plan, make(), state={"model": model}, collate=support.collate, workers=2) as run:
        return run.evaluate(make(), mean_id, micro_batch=100)["count"]


def test_a_stream_that_shards_itself_by_worker_gives_all_its_records(ranks, tmp_path):
    make = partial(ss.Stream, shard_by_worker, shards=SHARDS)
    plan = {"batch_size": {1: 50, 7: 31}, "steps": 7, "shuffle_buffer": 30}
    found = ranks(2, steps_of, make, stop=3, run={"workers": 2, "directory": tmp_path}, **plan)[1]
    found |= steps_of(make, run={"workers": 1, "directory": tmp_path}, **plan)
    assert found == steps_of(support.sharded, **plan)
    assert sorted(chain(*found.values())) == list(range(331))
    assert evaluated(make) == 331


def some_rows(numbers):
    return [test_mesh.DATA[number] for number in numbers]


def on_a_mesh(kind, stop=None, **options):
    torch.manual_seed(0)
    model = test_mesh.Model(0.2).double()
    mesh, loss = test_mesh.spread(model, kind), test_mesh.loss_of(model)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1, foreach=False))
    stream = ss.Stream(some_rows, shards=[range(5), range(5, 6), range(6, 19)])
    plan = ss.Plan(None, batch_size=15, steps=8, shuffle_buffer=7)
    options |= {"micro_batch": 4, "progress": False, "mesh": mesh}
    with ss.Run(plan, stream, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, loss)
            if step.number == stop:
                step.save()
                break
        found = run.evaluate(stream, loss)
    assert found.counts["loss"] == 19
    return test_mesh.whole(model), found["loss"]


def test_under_fsdp_and_tensor_parallelism(ranks, tmp_path):
    ranks(4, on_a_mesh, "hybrid", stop=6, directory=tmp_path)
    expected = on_a_mesh("whole")
    for found in ranks(4, on_a_mesh, "tensor, sharded", directory=tmp_path):
        assert_close(found, expected, 1e-10)
