"""Pins what the trainer takes from sentence-transformers and torch beyond documented names."""

import inspect
import runpy

import pytest
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformerTrainer

from samestep.sentence_transformers import compat
from tests.sentence_transformers_adapter.support import encoder, losses

pytestmark = pytest.mark.slow


def test_the_overridden_methods():
    loading = inspect.signature(SentenceTransformerTrainer._load_from_checkpoint)
    assert list(loading.parameters) == ["self", "checkpoint_path"]
    source = inspect.getsource(SentenceTransformerTrainer.evaluation_loop)
    assert "dataloader=dataloader" in source
    assert "metric_key_prefix=metric_key_prefix" in source


def test_a_stand_in_runs_with_no_hook_and_leaves_no_trace():
    layer, hooked = torch.nn.Identity(), []
    layer.register_forward_hook(lambda *_: hooked.append(True))
    with compat.called_as(layer, lambda value: value + 1):
        assert layer(1) == 2
    assert not hooked
    assert layer(1) == 1
    assert hooked


def test_writes_are_seen():
    first, second, written = torch.ones(2), torch.ones(2), []
    with compat.Writes(written.append):
        first.add(1)
        first.add_(1)
        torch.add(first, 1, out=second)
    assert list(map(id, written)) == [id(first), id(second)]


def test_columns_are_embedded_apart():
    model, calls = encoder(), []
    model.register_forward_hook(lambda *_: calls.append(True))
    with compat.columns_apart():
        losses.TripletLoss(model)([dict(model.preprocess(["w1"])) for _ in range(3)], None)
    assert len(calls) == 3


def test_an_old_version_is_named(monkeypatch):
    monkeypatch.setattr(sentence_transformers, "__version__", "5.6.1")
    with pytest.raises(ImportError, match=r"sentence-transformers 5\.6\.1\. Install 5\.7"):
        runpy.run_path(compat.__file__)
