"""Streams as evaluation data, against the same records in a list."""

from functools import partial
from itertools import cycle

import pytest
import torch
from torch.utils.data import ChainDataset

import samestep as ss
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
