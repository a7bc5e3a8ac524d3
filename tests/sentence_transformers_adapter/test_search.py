"""Each trial of `hyperparameter_search` against a run that is made with its values."""

import pytest
import torch

from samestep.sentence_transformers import SameStepSentenceTransformerTrainer
from tests.sentence_transformers_adapter.support import WIDTH, arguments, encoder, losses, texts
from tests.transformers_adapter.support import quiet
from tests.transformers_adapter.test_search import search


def classifier(model):
    return losses.SoftmaxLoss(model, WIDTH, 3).double()


def make(folder, is_made, batch_size=7, **args):
    first = encoder()  # Its first call seeds torch.
    torch.manual_seed(1)
    data = texts(label=lambda rng: rng.randrange(3))
    trainer = SameStepSentenceTransformerTrainer(
        args=arguments(folder, **args),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        loss=classifier(first) if is_made else classifier,
        model_init=lambda: encoder(),
        batch_size=batch_size,
    )
    return quiet(trainer)


@pytest.mark.parametrize("is_made", [True, False])
def test_each_trial_starts_with_the_first_weights_of_the_loss(tmp_path, is_made):
    trials, expected = [{"batch_size": 4}, {"batch_size": 8, "seed": 3}], []
    for values in trials:
        trainer = make(tmp_path, is_made, **values)
        trainer.train()
        expected.append(trainer.evaluate()["eval_loss"])
    assert search(make(tmp_path, is_made), trials)[1] == expected
    assert expected[0] != expected[1]
