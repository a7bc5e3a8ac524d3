"""The CUDA path. These skip without a GPU."""

import warnings

import pytest
import torch
from torch import nn

import samestep as ss
from samestep import Mean
from tests import noisy_job, reference, tagging
from tests.modules.test_mesh import whole
from tests.reference import assert_close

pytestmark = pytest.mark.gpu

DATA = reference.sentences(23)
PLAN = ss.Plan(23, batch_size=7, epochs=2, lengths=reference.lengths_of(DATA))


def train_on_gpu(directory, stop_after=None, workers=0):
    model = reference.tagger().to(ss.device())
    optimizer = reference.sgd(model)
    scheduler = reference.schedule(optimizer, PLAN.steps)
    learner = ss.Learner(model, optimizer, scheduler=scheduler, clip_norm=0.3)
    options = {"collate": reference.pad, "workers": workers, "directory": directory}
    with ss.Run(PLAN, DATA, state={"net": learner}, micro_batch=2, **options) as run:
        for step in run:
            step.update(learner, tagging.token_loss(model))
            if step.number == stop_after:
                step.save()
                break
    return model.cpu().state_dict()


@pytest.mark.parametrize("processes", [1, 2])
def test_a_resumed_run_matches_the_whole_batch(tmp_path, processes):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    ss.launch(train_on_gpu, tmp_path, 3, processes=processes)
    expected = reference.train(DATA, tagging.steps_of(PLAN), clip_norm=0.3)[0]
    assert_close(train_on_gpu(tmp_path, workers=1), expected)


@pytest.mark.parametrize("kind", ["transformer", "cnn"])
def test_a_bitwise_run_repeats_in_another_process(tmp_path, kind):
    launched = ss.launch(noisy_job.train, kind, tmp_path / "there", processes=1)
    assert launched == noisy_job.train(kind, tmp_path / "here")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("kind", ["transformer", "cnn"])
def test_two_gpus_end_on_the_bits_of_one(tmp_path, kind):
    launched = ss.launch(noisy_job.train, kind, tmp_path / "two", processes=2)
    assert launched == noisy_job.train(kind, tmp_path / "one")


def steps_on_gpu(loss, **options):
    model = nn.Linear(8, 8).cuda()
    learner = ss.Learner(model, torch.optim.AdamW(model.parameters()), clip_norm=1, **options)
    plan = ss.Plan(64, batch_size=16, steps=3)
    with ss.Run(plan, torch.randn(64, 8), state={"net": learner}, micro_batch=8) as run:
        for step in run:
            step.update(learner, lambda x: loss(model(x)))
            yield learner


@pytest.mark.parametrize(
    "loss",
    [
        lambda out: Mean(out**2, where=out > 0),
        lambda out: Mean.from_mean((out**2).mean(), torch.ones_like(out, dtype=torch.long).sum()),
    ],
)
def test_a_step_waits_for_the_device_once(loss):
    steps = steps_on_gpu(loss)
    next(steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            next(steps)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    list(steps)
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_fp16_overflows_are_replayed():
    *_, learner = steps_on_gpu(lambda out: Mean(1000 * out.float() ** 2), precision="fp16")
    assert learner.updates == 3
    assert learner._loss_scale.value < 2**16


def test_running_out_of_memory_is_survived():
    def greedy(out):
        torch.empty(2**45 if len(out) > 4 else 1, dtype=torch.uint8, device="cuda")
        return Mean(out**2)

    with pytest.warns(ss.SamestepWarning, match="micro_batch=4"):
        *_, learner = steps_on_gpu(greedy)
    assert learner.updates == 3


def train_wide(sharded):
    torch.manual_seed(0)
    data = torch.randn(21, 512, dtype=torch.float64)
    layers = [each for _ in range(4) for each in (nn.Linear(512, 512), nn.Dropout(0.1), nn.Tanh())]
    model = nn.Sequential(*layers).to(ss.device(), torch.float64)
    if sharded:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.5), clip_norm=0.01)
    plan = ss.Plan(21, batch_size=10, epochs=2)
    with ss.Run(plan, data, state={"net": learner}, micro_batch=2) as run:
        for step in run:
            step.update(learner, lambda x: {"loss": Mean(model(x) ** 2), "x": ss.Collect(x)})
    return {name: value.cpu() for name, value in whole(model).items()}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharded", [False, True])
def test_buckets_and_shards_over_nccl_give_the_steps_of_one_gpu(sharded):
    assert_close(ss.launch(train_wide, sharded, processes=2), train_wide(False), 1e-10)
