"""Each trial of `hyperparameter_search` against a run that is made with its values."""

import pytest
import torch

from samestep.errors import InputError
from samestep.transformers import SameStepTrainer
from tests.reference import sentences
from tests.transformers_adapter.support import Tagger, arguments, collate, quiet, records, targets

optuna = pytest.importorskip("optuna")

DATA = records(sentences(30))
OF_ARGUMENTS = ("seed", "learning_rate", "num_train_epochs", "max_steps", "weight_decay")


def make(folder, args=None, **keywords):
    defaults = {"count": targets, "lengths": [len(each["labels"]) for each in DATA]}
    trainer = SameStepTrainer(
        None,
        arguments(folder, **{"learning_rate": 0.05, "weight_decay": 0} | (args or {})),
        collate,
        DATA,
        records(sentences(4, seed=1)),
        model_init=lambda: Tagger().double(),
        **defaults | keywords,
    )
    return quiet(trainer)


def search(trainer, trials, **options):
    """Runs each of `trials`. Returns the best, and the objectives that this rank has seen."""
    objectives = []

    def space(trial):
        trial.suggest_int("nth", trial.number, trial.number)
        return trials[trial.number]

    def objective(metrics):
        objectives.append(metrics["eval_loss"])
        return objectives[-1]

    best = trainer.hyperparameter_search(space, objective, len(trials), backend="optuna", **options)
    return best, objectives


def alone(folder, values):
    args = {name: value for name, value in values.items() if name in OF_ARGUMENTS}
    keywords = {name: value for name, value in values.items() if name not in args}
    size = {} if "batch_tokens" in keywords else {"batch_size": 12}
    trainer = make(folder, args, **size | keywords)
    trainer.train()
    return trainer.evaluate()["eval_loss"]


TRIALS = [
    {"batch_size": 5},
    {"batch_size": 16, "seed": 3, "learning_rate": 0.02},
    {"batch_tokens": 60, "num_train_epochs": 1.5, "weight_decay": 0.5},
    {"max_steps": 2},
    {"batch_size": {1: 4, 3: 9}, "tail": "drop", "shuffle": False},
    {},
]


def searched(folder, trials):
    return search(make(folder, batch_size=12), trials)[1]


def test_each_trial_is_the_run_with_its_values(tmp_path):
    expected = [alone(tmp_path, values) for values in TRIALS]
    best, found = search(make(tmp_path, batch_size=12), TRIALS)
    assert found == expected
    assert len(set(found)) == len(TRIALS)
    assert best.run_id == str(expected.index(min(expected)))


def test_trials_are_the_same_on_two_ranks(tmp_path, ranks):
    for found in ranks(2, searched, tmp_path, TRIALS[:3]):
        assert found == pytest.approx([alone(tmp_path, each) for each in TRIALS[:3]], rel=1e-6)


def test_a_value_takes_the_place_of_the_keyword_that_says_the_same(tmp_path):
    trials = [{"seed": 5, "num_train_epochs": 3}, {"seed": 6, "num_train_epochs": 1}]
    trainer = make(tmp_path, {"num_train_epochs": 3}, batch_size=12, steps=2, seed=9)
    assert search(trainer, trials)[1] == [alone(tmp_path, values) for values in trials]


def test_the_default_space_varies_the_step_and_its_best_can_be_trained_again(tmp_path):
    trainer = make(tmp_path, batch_size=12)
    sampler = optuna.samplers.RandomSampler(0)
    best = trainer.hyperparameter_search(n_trials=3, backend="optuna", sampler=sampler)
    assert best.hyperparameters.keys() == {*OF_ARGUMENTS[:3], "batch_size"}
    search(trainer, [{"batch_size": 7}])  # The last trial's values stay set.
    for name, value in best.hyperparameters.items():
        setattr(trainer.args, name, value)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == best.objective
    assert best.objective == alone(tmp_path, best.hyperparameters)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"per_device_train_batch_size": 4}, 'per_device_train_batch_size.*over "batch_size"'),
        ({"gradient_accumulation_steps": 2}, 'gradient_accumulation_steps.*over "batch_size"'),
        ({"micro_batch": 2}, "micro_batch.*one result"),
        ({"noise": "sample"}, "noise.*cannot change"),
        ({"max_steps": 2, "num_train_epochs": 1}, "only one of them"),
    ],
)
def test_a_name_that_would_change_nothing_stops_the_search(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        search(make(tmp_path, batch_size=12), [values])


def pruned(folder):
    class Second(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1

    trainer = make(folder, {"eval_strategy": "epoch"}, batch_size=12)
    found = search(trainer, [{"batch_size": n} for n in (10, 15, 30)], pruner=Second())[1]
    return torch.tensor(found)


def test_all_ranks_give_up_a_pruned_trial(tmp_path, ranks):
    expected = pruned(tmp_path)
    assert len(expected) == 5
    for found in ranks(2, pruned, tmp_path):
        torch.testing.assert_close(found, expected)


def test_each_trial_may_branch_from_one_checkpoint(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    make(tmp_path / "parent", saving, batch_size=12).train()
    branch = {"batch_size": 12, "resume_from": tmp_path / "parent" / "checkpoint-2"}
    for rate in (0.01, 0.02):  # The second search finds the first one's folders.
        expected = make(tmp_path / str(rate), saving | {"learning_rate": rate}, **branch)
        expected.train()
        found = search(make(tmp_path / "search", saving, **branch), [{"learning_rate": rate}])[1]
        assert found == [expected.evaluate()["eval_loss"]]
