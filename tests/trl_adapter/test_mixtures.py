"""A mixture with a ramp, against TRL's own trainer on the plan's steps as whole batches."""

import pytest
from torch.utils.data import ConcatDataset, DataLoader

from samestep import SamestepError
from tests.reference import assert_close
from tests.tagging import steps_of
from tests.trl_adapter.support import dataset, trainer_of

MIXED = {"mix": [0.6, 0.4], "batch_size": {1: 2, 3: 5}}
RUN = {"max_steps": 5, "eval_strategy": "no", "save_strategy": "steps", "save_steps": 2}


def sources(method):
    return [dataset("text" if method == "SFT" else "pairs", *each) for each in ((14, 0), (5, 2))]


def ours(folder, method, case, resume=None, **more):
    data = ConcatDataset(sources(method))
    trainer = trainer_of(folder, method, RUN | case, 2, train_dataset=data, **MIXED, **more)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return dict(trainer.model.state_dict()), steps_of(trainer.plan), trainer.state.log_history[-1]


def stock(folder, method, case, steps):
    """Each source is prepared by a trainer of its own."""
    each = [trainer_of(folder, method, RUN | case, train_dataset=one) for one in sources(method)]
    trainer, rows = each[0], ConcatDataset([one.train_dataset for one in each])
    loader = DataLoader(rows, batch_sampler=steps, collate_fn=trainer.data_collator)
    trainer.get_train_dataloader = lambda: loader
    trainer.train()
    return dict(trainer.model.state_dict()), len(each[0].train_dataset)


@pytest.mark.parametrize(
    ("method", "case", "more"),
    [
        ("SFT", {}, {"packed": True}),
        ("SFT", {"packing": True, "max_length": 30}, {}),
        ("DPO", {}, {}),
    ],
    ids=["packed", "TRL's packing", "DPO"],
)
def test_a_mixture_resumes_on_another_layout(ranks, tmp_path, method, case, more):
    [(weights, steps, last)] = ranks(1, ours, tmp_path, method, case, **more)
    [(expected, first_size)] = ranks(1, stock, tmp_path / "stock", method, case, steps)
    assert last["mix/0/samples"] == sum(i < first_size for step in steps for i in step)
    assert_close(weights, expected, 2e-5)
    assert_close(ranks(2, ours, tmp_path, method, case, 2, **more)[1][0], expected, 2e-5)


@pytest.mark.parametrize(
    ("second", "message"),
    [([{"text": "w1"}], "Source 1 of the ConcatDataset is a list"), (None, "has the columns")],
)
def test_sources_that_trl_cannot_read_as_one(tmp_path, second, message):
    data = ConcatDataset([dataset("text", 4, 0), second or dataset("completion", 4, 0)])
    with pytest.raises(SamestepError, match=message):
        trainer_of(tmp_path, "SFT", RUN, 2, train_dataset=data, **MIXED)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_a_branch_takes_another_mix_from_its_step_on(tmp_path, method):
    def train(name, mix, **more):
        data = ConcatDataset(sources(method))
        more |= {"train_dataset": data, "batch_size": 4, "mix": mix}
        trainer = trainer_of(tmp_path / name, method, RUN, 2, **more)
        trainer.train()
        return dict(trainer.model.state_dict())

    staged, origin = {1: [0.6, 0.4], 3: [0.1, 0.9]}, tmp_path / "parent" / "checkpoint-2"
    train("parent", [0.6, 0.4])
    assert_close(train("branch", staged, resume_from=origin), train("whole", staged), 0)
    with pytest.raises(SamestepError, match=r"mix was \[0.6, 0.4\], now \[0.1, 0.9\]"):
        train("other", [0.1, 0.9], resume_from=origin)
