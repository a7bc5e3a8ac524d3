"""Streams as evaluation data, against the same records in a list."""

import tracemalloc
from functools import partial
from itertools import chain, cycle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

import samestep as ss
from samestep.data.streams import evaluated
from samestep.data.streams.spilled import Spilled
from samestep.errors import InputError
from tests import reference
from tests.streams.support import Records, Seekable, collate, length, record
from tests.streams.test_run import mean_id
from tests.training.test_pretraining import DATA, SENTENCES


def of_a_mixture():
    decoded = ss.Stream(partial(Records, 600), decode=lambda each: record(each["id"] + 1100))
    sources = [Seekable(1100), decoded, [record(n) for n in range(1700, 2100)]]
    options = {"collate": collate, "lengths": length, "micro_tokens": 900}
    model = torch.nn.Linear(1, 1)
    found = [ss.evaluate(model, kind(sources), mean_id, **options) for kind in (list, ChainDataset)]
    return [(each["loss"], each["count"]) for each in found]


def test_evaluate_takes_a_mixtures_list_and_counts_each_record_once(ranks):
    for found in [of_a_mixture(), *ranks(2, of_a_mixture)]:
        assert found == [(pytest.approx(2099 / 2), 2100)] * 2
    with pytest.raises(InputError, match="source 1 is empty"):
        ss.evaluate(torch.nn.Linear(1, 1), [Records(3), Records(0)], mean_id, collate=collate)


def validated(kind, workers=0, **options):
    from tests.lightning_adapter.fitting import Tagging, fit, loader, make_trainer

    data = {"list": DATA, "stream": ss.Stream(DATA), "endless": ss.Stream(partial(cycle, DATA))}
    val, strategy = loader(data[kind], 4, num_workers=workers), {"batch_size": 5}
    options |= {"max_steps": 4, "val_check_interval": 2}
    _, curves = fit(module := Tagging(), loader(DATA), strategy, val=val, **options)
    trainer = make_trainer(strategy | {"count": module.count}, **options)
    [last] = trainer.validate(module, val, verbose=False)
    return torch.tensor([*(value for _, value in curves["val_loss"]), last["val_loss"]])


def test_lightning_validates_on_a_stream(ranks):
    pytest.importorskip("lightning")
    expected = validated("list")
    assert len(expected) == 3
    for found in [validated("stream", 1), *ranks(3, validated, "stream")]:
        reference.assert_close(found, expected)
    limit = {"limit_val_batches": 2}
    reference.assert_close(validated("endless", **limit), validated("list", **limit))


def predicted(folder, make, **args):
    from tests.transformers_adapter.support import records, tagging_trainer

    trainer = tagging_trainer(folder, SENTENCES, {"per_device_eval_batch_size": 4} | args)
    data = make(list(records(SENTENCES)))
    output = trainer.predict(data)
    scores = [torch.tensor(output.predictions), torch.tensor(output.label_ids)]
    return scores, output.metrics["test_loss"], trainer.evaluate(data)["eval_loss"]


def test_trainer_evaluates_and_predicts_on_a_stream(ranks, tmp_path):
    pytest.importorskip("transformers")
    [expected] = ranks(1, predicted, tmp_path, list)
    each_reads = {"accelerator_config": {"dispatch_batches": False}}
    for processes, args in [(1, {}), (3, {}), (2, each_reads)]:
        for found in ranks(processes, predicted, tmp_path, ss.Stream, **args):
            reference.assert_close(found, expected)


def heavy():
    return ({"id": number, "ballast": bytes(20_000)} for number in range(1501))


def ids_of(samples):
    return {"ids": torch.tensor([sample["id"] for sample in samples], dtype=torch.float64)}


def seen_by_lightning(folder):
    import lightning

    from tests.lightning_adapter.fitting import make_trainer

    class Module(lightning.LightningModule):
        def validation_step(self, batch):
            seen.extend(batch["ids"].tolist())

    seen, loader = [], DataLoader(ss.Stream(heavy), 16, collate_fn=ids_of)
    make_trainer({"batch_size": 16}).validate(Module(), loader, verbose=False)
    return seen


def seen_by_trainer(folder):
    from tests.transformers_adapter.support import tagging_trainer

    class Model(torch.nn.Linear):
        def forward(self, ids):
            seen.extend(ids.tolist())
            return {"logits": ids}

    seen, args = [], {"per_device_eval_batch_size": 16, "remove_unused_columns": False}
    trainer = tagging_trainer(folder, SENTENCES, args)
    trainer.model = trainer.model_wrapped = Model(1, 1)
    trainer.data_collator = ids_of
    assert trainer.predict(ss.Stream(heavy)).predictions.tolist() == list(range(1501))
    return seen


def with_peak(see, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluated, "_STRETCH", 64)
        see(folder)  # The imports.
        tracemalloc.start()
        try:
            return see(folder), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("see", [seen_by_lightning, seen_by_trainer])
def test_the_adapters_hold_little_of_a_long_stream(see, ranks, tmp_path):
    pytest.importorskip("lightning" if see is seen_by_lightning else "transformers")
    seen, peaks = zip(*ranks(3, with_peak, see, tmp_path), strict=True)
    assert set(chain(*seen)) == set(range(1501))
    assert see is seen_by_trainer or sum(map(len, seen)) == 1501  # Trainer's is in its output.
    assert max(peaks) < 1501 * 20_000 / 4


def test_workers_read_a_pass_that_is_in_a_file():
    spilled = Spilled()
    spilled.extend([(0, b"a"), (0, b"")])
    spilled.extend([(2, b"bcd")])
    # As for a worker that is spawned.
    for copy in (spilled, ForkingPickler.loads(ForkingPickler.dumps(spilled))):
        assert [copy[n] for n in (2, 0, 1)] == [(2, b"bcd"), (0, b"a"), (0, b"")]


def of_trl(folder, method, is_streamed):
    from tests.trl_adapter.support import dataset, trainer_of

    data = dataset("text" if method == "SFT" else "pairs", 7, 1)
    data = data.to_iterable_dataset(num_shards=2) if is_streamed else data
    found = trainer_of(folder, method, {}, 2, eval_dataset=data).evaluate()
    return {
        name: value for name, value in found.items() if "second" not in name and "time" not in name
    }


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_evaluates_on_a_stream(method, ranks, tmp_path):
    pytest.importorskip("trl")
    [expected] = ranks(1, of_trl, tmp_path, method, False)
    assert ranks(2, of_trl, tmp_path, method, True)[1] == pytest.approx(expected, abs=2e-5)
