import pytest
import torch
from torch import nn

import samestep as ss
from samestep import Mean
from tests import noisy_job, reference, tagging
from tests.reference import assert_close


def crash_at(number):
    def each_step(step):
        if step.number == number:
            raise KeyError

    return each_step


@pytest.mark.parametrize("kind", ["transformer", "cnn"])
def test_one_digest_and_one_log_on_any_processes_workers_threads_and_restarts(
    ranks, tmp_path, kind
):
    def on_two_threads(*args):
        torch.set_num_threads(2)
        return noisy_job.train(*args), torch.get_num_threads()

    [(digest, threads_after)] = ranks(1, on_two_threads, kind, tmp_path / "first")
    assert threads_after == 2
    rows = noisy_job.logged(tmp_path / "first")
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]
    for processes, workers in [(1, 2), (2, 0), (3, 1), (4, 0)]:
        directory = tmp_path / str(processes)
        assert (
            ranks(processes, noisy_job.train, kind, directory, workers=workers)
            == [digest] * processes
        )
        assert noisy_job.logged(directory) == rows
    broken = tmp_path / "broken"
    ranks.errors(2, noisy_job.train, kind, broken, each_step=crash_at(6))
    ranks.errors(3, noisy_job.train, kind, broken, each_step=crash_at(8))
    assert noisy_job.train(kind, broken) == digest
    assert noisy_job.logged(broken) == rows


def test_the_default_mode_fails_that_comparison(ranks, tmp_path):
    alone = noisy_job.train("transformer", tmp_path / "1", bitwise=False)
    assert ranks(3, noisy_job.train, "transformer", tmp_path / "3", bitwise=False)[0] != alone


def one_step(model, data, loss, micro_batch, **options):
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), lr=0))
    plan = ss.Plan(len(data), batch_size=len(data), steps=1, shuffle=False)
    options = {"bitwise": True, "audit": False, "progress": False} | options
    with ss.Run(plan, data, state={"net": learner}, micro_batch=micro_batch, **options) as run:
        for step in run:
            step.update(learner, loss)


def test_gradients_of_any_scale_keep_float32_precision_and_their_bits(ranks):
    scales = torch.logspace(-20, 10, 7)
    data = 0.5 + torch.rand(67, 7, generator=torch.Generator().manual_seed(0))

    def gradients():
        # One tensor for each scale, and one that holds them all.
        model = nn.ParameterList([*torch.ones(7, 1), torch.ones(7)])
        one_step(
            model,
            data,
            lambda x: Mean((x * scales * (torch.cat([*model][:7]) + model[7])).sum(1)),
            2,
        )
        return torch.cat([parameter.grad for parameter in model])

    exact = (data.double() * scales.double()).mean(0).repeat(2)
    assert ((gradients() - exact).abs() / exact).max() < 4 * 2**-24
    for processes in (2, 3, 4):
        assert_close(ranks(processes, gradients), [gradients()] * processes, tolerance=0)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batchnorm_statistics_are_those_of_the_micro_batches_in_order(ranks, momentum):
    data = torch.randn(12, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def statistics():
        model = nn.BatchNorm1d(3, momentum=momentum).double()
        one_step(model, data, lambda x: Mean(model(x) + model(x**2)), 3)
        return model.state_dict()

    expected = nn.BatchNorm1d(3, momentum=momentum).double()
    for piece in data.split(3):
        expected(piece), expected(piece**2)
    assert_close(ranks(3, statistics), [expected.state_dict()] * 3)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


@pytest.mark.parametrize(
    ("make", "micro_batch", "message"),
    [
        (lambda: nn.Linear(1, 1), None, "needs `micro_batch` or `micro_tokens`"),
        (lambda: tagging.wrap(reference.tagger(), "fsdp"), 2, "FSDP2"),
        (lambda: torch.compile(nn.Linear(1, 1), backend="eager"), 2, "compiled module"),
        (lambda: nn.SyncBatchNorm(1), 2, "SyncBatchNorm"),
        (Counting, 2, "buffer `seen` (Counting)"),
    ],
)
def test_what_cannot_be_promised_is_refused(ranks, make, micro_batch, message):
    def attempt():
        model = make()
        one_step(model, torch.ones(4, 1), lambda x: Mean(model(x)), micro_batch)

    assert all(message in str(error) for error in ranks.errors(2, attempt))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batch": 4}, "micro_batch was 3, now 4"),
        ({"bitwise": False, "accept": ["BatchNorm"]}, "bitwise was True"),
        ({"noise": "micro_batch"}, "noise was 'sample', now 'micro_batch'"),
    ],
)
def test_a_resume_that_changes_the_bits_says_so(tmp_path, change, message):
    with pytest.raises(KeyError):
        noisy_job.train("cnn", tmp_path, each_step=crash_at(5))
    with pytest.warns(ss.SamestepWarning, match=f"(?s)bits will differ.*{message}"):
        noisy_job.train("cnn", tmp_path, **change)
