"""Which `noise` a run has, and which it resumes with."""

import pytest
import torch

import samestep as ss
from samestep.engine.step_engine import StepEngine
from tests import front_ends
from tests.checkpoint.records import edit_records
from tests.engine.norm_models import Net, data
from tests.tagging import rank

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
every_front_end = pytest.mark.parametrize(
    "front_end", [front_ends.run, front_ends.lightning, front_ends.trainer]
)


def train(front_end, **options):
    model = Net(torch.nn.Identity(), lambda _, hidden: hidden)
    front_end(model, data(72), micro_batch=6, count=len, **options)


@every_front_end
def test_the_scripts_holds_unless_the_run_began_with_no_record(front_end, tmp_path, monkeypatch):
    stock, seen = StepEngine.gradient, []

    def gradient(engine, step, *args, **kwargs):
        if engine.steps:
            raise KeyError
        seen.append(step.feed.keys_by_sample)
        return stock(engine, step, *args, **kwargs)

    def one_step(**options):
        with pytest.raises(KeyError):
            train(front_end, folder=tmp_path, **options)
        for path in sorted(tmp_path.glob("*.ckpt"), key=lambda path: path.stat().st_mtime)[:-1]:
            path.unlink()

    monkeypatch.setattr(StepEngine, "gradient", gradient)
    one_step(), one_step(noise="micro_batch"), one_step()
    edit_records(tmp_path, lambda record: (record.pop("noise"), record.pop("keeps_noise")))
    one_step(), one_step(noise="sample")
    assert seen == [True, False, True, False, False]


@every_front_end
def test_it_is_checked_and_the_same_on_all_ranks(ranks, front_end):
    with pytest.raises(ss.SamestepError, match="Pass one of 'sample', 'micro_batch'"):
        train(front_end, noise=True)
    errors = ranks.errors(2, lambda: train(front_end, noise=("sample", "micro_batch")[rank()]))
    assert all(isinstance(error, ss.SamestepError) and "rank" in str(error) for error in errors)
