"""`Run`, `backward` and `evaluate` on what Accelerate and Fabric have prepared."""

import gc
import os
import socket
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

import samestep as ss
from samestep.errors import InputError
from tests import reference
from tests.reference import CLASS_WEIGHTS, assert_close, pad, sentences

VALIDATION = sentences(9, seed=1)
FRAMEWORKS = ["accelerate", "fabric"]
pytestmark = pytest.mark.filterwarnings("ignore:.*has been overridden after learning rate")


@contextmanager
def framework(name, precision=None, **options):
    """An Accelerator or a launched Fabric, in the process group that is already there."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    # Neither framework makes a scaler on a CPU by itself.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22) if precision == "fp16" else None
    if name == "fabric":
        from lightning.fabric import Fabric
        from lightning.fabric.plugins import MixedPrecision

        if precision:
            options["plugins"] = MixedPrecision(
                "16-mixed" if scaler else "bf16-mixed", "cpu", scaler
            )
        fabric = Fabric(accelerator="cpu", devices=size, **options)
        fabric.launch()
        yield fabric
        return
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    accelerator = Accelerator(cpu=True, mixed_precision=precision, **options)
    if scaler:
        accelerator.scaler, accelerator.native_amp = scaler, True
    try:
        yield accelerator
    finally:
        reset()


def prepare(owner, dtype=torch.float64):
    model = reference.tagger().to(dtype)
    return (getattr(owner, "prepare", None) or owner.setup)(model, reference.sgd(model))


def loss_of(model):
    def loss(batch):
        words, tags = batch
        nll = F.cross_entropy(model(words).mT, tags, reduction="none")
        return ss.Mean(nll, where=tags != -100, weight=CLASS_WEIGHTS[tags.clamp(0)].to(nll))

    return loss


def weights_of(model):
    return {name: p.double() for name, p in getattr(model, "module", model).state_dict().items()}


def plan_of(size):
    return ss.Plan(size, batch_size=12, epochs=2)


def expected(size):
    steps = [plan_of(size).samples(n) for n in range(1, plan_of(size).steps + 1)]
    weights, rows = reference.train(
        sentences(size), steps, weights=CLASS_WEIGHTS, validation=VALIDATION
    )
    return dict(weights), [[row["loss"], row["validation"]] for row in rows]


def run_with(owner, size, dtype=torch.float64, directory=None, stop=None):
    model, optimizer = prepare(owner, dtype)
    plan, loss, rows = plan_of(size), loss_of(model), []
    scheduler = reference.schedule(optimizer, plan.steps)
    if hasattr(owner, "prepare"):
        scheduler = owner.prepare(scheduler)
    learner = ss.Learner(model, optimizer, scheduler=scheduler)
    options = {"micro_batch": 3, "collate": pad, "directory": directory, "progress": False}
    with ss.Run(plan, sentences(size), state={"net": learner}, **options) as run:
        for step in run:
            rows.append(
                [step.update(learner, loss)["loss"], run.evaluate(VALIDATION, loss)["loss"]]
            )
            if step.number == stop:
                step.save()
                break
    return weights_of(model), rows


def train_with_run(name, size, precision=None, **options):
    with framework(name, precision) as owner, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lr_scheduler")
        return run_with(owner, size, torch.float32 if precision else torch.float64, **options)


def train_with_backward(name, size):
    with framework(name) as owner:
        model, optimizer = prepare(owner)
        plan, data, loss, rows = plan_of(size), sentences(size), loss_of(model), []
        scheduler = reference.schedule(optimizer, plan.steps)
        for number in range(1, plan.steps + 1):
            own = [data[i] for i in plan.samples(number)[dist.get_rank() :: dist.get_world_size()]]
            result = ss.backward(model, [pad(own[i : i + 3]) for i in range(0, len(own), 3)], loss)
            optimizer.step()
            scheduler.step()
            rows.append([result["loss"], ss.evaluate(model, VALIDATION, loss, collate=pad)["loss"]])
        return weights_of(model), rows


@pytest.mark.parametrize("train", [train_with_run, train_with_backward])
@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_training_is_exact(ranks, name, processes, train):
    for size in (103, 99, 97):
        assert_close(ranks(processes, train, name, size), [expected(size)] * processes)


@pytest.mark.parametrize(("first", "second"), [FRAMEWORKS, FRAMEWORKS[::-1]])
def test_a_checkpoint_resumes_anywhere_and_has_plain_names(ranks, tmp_path, first, second):
    weights, rows = expected(103)
    ranks(2, train_with_run, first, 103, directory=tmp_path, stop=5)
    resumed = ranks(3, train_with_run, second, 103, directory=tmp_path)
    assert_close(resumed, [(weights, rows[5:])] * 3)
    plain = reference.tagger(seed=9)
    ss.load_weights(plain, tmp_path)
    assert_close(dict(plain.state_dict()), weights)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 3e-3)])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_mixed_precision_loses_no_step(ranks, name, precision, tolerance):
    for weights, rows in ranks(2, train_with_run, name, 30, precision):
        assert_close((weights, rows), expected(30), tolerance)
        assert abs(rows[0][0] - expected(30)[1][0][0]) > 1e-6, "autocast was not on"


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_backward_needs_the_frameworks_scaler(name):
    data, exact = sentences(12), reference.tagger()
    reference.whole_loss(exact, data, CLASS_WEIGHTS).backward()
    reference.sgd(exact).step()
    with framework(name, "fp16") as owner:
        model, optimizer = prepare(owner, torch.float32)
        with pytest.raises(InputError, match=r"scaler=accelerator\.scaler"):
            ss.backward(model, [pad(data)], loss_of(model))
        with pytest.raises(InputError, match="prepared for fp16"):
            ss.Learner(model, optimizer, precision="bf16")
        scaler = owner.scaler if name == "accelerate" else owner.strategy.precision.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": 256.0})
        ss.backward(model, [pad(data[:5]), pad(data[5:])], loss_of(model), scaler=scaler)
        optimizer.step()
    assert_close(weights_of(model), dict(exact.state_dict()), 1e-3)


def test_accelerates_accumulation_is_refused():
    with framework("accelerate", gradient_accumulation_steps=2) as accelerator:
        model, optimizer = prepare(accelerator)
        with pytest.raises(InputError, match="gradient_accumulation_steps=2"):
            ss.Learner(model, optimizer)
        with pytest.raises(InputError, match="gradient_accumulation_steps=2"):
            ss.backward(model, [pad(VALIDATION)], loss_of(model))
        unrelated = reference.tagger()
        assert ss.backward(unrelated, [pad(VALIDATION)], loss_of(unrelated))["loss"] > 0


def test_accumulation_and_fp16_are_found_in_a_frozen_heap():
    try:
        with framework("accelerate", gradient_accumulation_steps=2) as accelerator:
            model, _ = prepare(accelerator)
            gc.freeze()
            with pytest.raises(InputError, match="gradient_accumulation_steps=2"):
                ss.backward(model, [pad(VALIDATION)], loss_of(model))
        with framework("accelerate", "fp16") as accelerator:
            model, optimizer = prepare(accelerator)
            gc.freeze()
            with pytest.raises(InputError, match="prepared for fp16"):
                ss.Learner(model, optimizer, precision="bf16")
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("prepared", ["model", "optimizer"])
def test_accumulation_and_fp16_are_found_with_only_one_part_prepared(prepared):
    def parts(accelerator):
        model = reference.tagger().float()
        both = {"model": model, "optimizer": reference.sgd(model)}
        return both | {prepared: accelerator.prepare(both[prepared])}

    with framework("accelerate", gradient_accumulation_steps=2) as accelerator:
        model, optimizer = parts(accelerator).values()
        with pytest.raises(InputError, match="gradient_accumulation_steps=2"):
            ss.Learner(model, optimizer)
    with framework("accelerate", "fp16") as accelerator:
        model, optimizer = parts(accelerator).values()
        with pytest.raises(InputError, match="prepared for fp16"):
            ss.Learner(model, optimizer, precision="bf16")


def backward_with_scheduler(**options):
    with framework("accelerate", **options) as accelerator:
        model, optimizer = prepare(accelerator)
        scheduler = accelerator.prepare(reference.schedule(optimizer, 9))
        ss.backward(model, [pad(VALIDATION)], loss_of(model))
        optimizer.step()
        scheduler.step()
        return scheduler.scheduler.last_epoch


def test_a_scheduler_that_ticks_for_each_process_is_refused(ranks):
    for error in ranks.errors(2, backward_with_scheduler):
        assert "advances 2 times" in str(error)
    assert ranks(2, backward_with_scheduler, step_scheduler_with_optimizer=False) == [1, 1]


def use_loaders(name):
    with framework(name) as owner:
        model, _ = prepare(owner)
        loss, wrap = loss_of(model), getattr(owner, "prepare", None) or owner.setup_dataloaders
        padded, even = (wrap(DataLoader(VALIDATION[:n], 2, collate_fn=pad)) for n in (9, 8))
        result = ss.backward(model, even, loss)["loss"]
        model, _ = prepare(owner)
        with pytest.raises(InputError, match="This prepared loader repeats samples"):
            ss.backward(model, padded, loss)
        batches = iter(padded)
        with pytest.raises(InputError, match="has read a prepared loader"):
            ss.backward(model, [next(batches)], loss)
        del batches
        with pytest.raises(InputError, match="has read a prepared loader"):
            ss.backward(model, list(padded), loss)
        with pytest.raises(InputError, match=r"pass `loader\.dataset`"):
            ss.evaluate(model, even, loss)
        with pytest.raises(InputError, match=r"pass `loader\.dataset`"):
            ss.Run(plan_of(8), even)
        return result


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_prepared_loader_is_taken_only_if_it_repeats_nothing(ranks, name):
    exact = reference.whole_loss(reference.tagger(), VALIDATION[:8], CLASS_WEIGHTS).item()
    assert_close(ranks(2, use_loaders, name), [exact] * 2)


def communicate_in_the_loss(name, method):
    with framework(name) as owner:
        model, _ = prepare(owner)

        def loss(batch):
            getattr(owner, method)(torch.ones(1))
            return loss_of(model)(batch)

        ss.backward(model, [pad(VALIDATION)] * (1 + dist.get_rank()), loss)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("accelerate", method) for method in ("gather", "gather_for_metrics", "reduce")),
        *(("fabric", method) for method in ("all_gather", "all_reduce")),
    ],
)
def test_a_frameworks_collective_inside_the_loss_is_refused(ranks, name, method):
    for error in ranks.errors(2, communicate_in_the_loss, name, method):
        assert "The loss communicates with other ranks" in str(error)


def test_fabrics_bypassed_extensions_are_named():
    from lightning.fabric.plugins import Precision

    class Noisy(Precision):
        def post_backward(self, tensor, module):
            raise NotImplementedError

    class Watcher:
        def on_after_optimizer_step(self, **_):
            raise NotImplementedError

    with framework("fabric", plugins=Noisy(), callbacks=Watcher()) as fabric:
        model, optimizer = prepare(fabric)
        with pytest.warns(ss.SamestepWarning, match="on_after_optimizer_step"):
            learner = ss.Learner(model, optimizer)
        with pytest.raises(InputError, match="Noisy runs the backward pass"):
            ss.Run(plan_of(9), VALIDATION, state={"net": learner})


def test_importing_samestep_imports_no_framework():
    code = (
        "import sys, samestep; [getattr(samestep, name) for name in samestep.__all__]; "
        "print(sorted({'accelerate', 'lightning', 'lightning_fabric', 'pytorch_lightning', "
        "'transformers', 'torchmetrics', 'wandb', 'tensorboard'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


SCRIPT = """
import sys, torch, samestep as ss
from tests.modules.test_prepared import run_with

if sys.argv[1] == "accelerate":
    from accelerate import Accelerator
    owner = Accelerator(cpu=True)
else:
    from lightning.fabric import Fabric
    owner = Fabric() if sys.argv[1] == "fabric run" else Fabric(accelerator="cpu", devices=2)
    if sys.argv[1] == "fabric.launch":
        owner.launch()
result = run_with(owner, 30)
if ss.is_main():
    torch.save((torch.distributed.get_world_size(), result), sys.argv[2])
"""
LAUNCHERS = {
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    "fabric run": "fabric run --accelerator cpu --devices 2 --main-port {port}",
    "fabric.launch": "python",
}


@pytest.mark.soak
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_frameworks_own_launchers(tmp_path, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        program, *options = LAUNCHERS[launcher].format(port=free.getsockname()[1]).split()
    script, result = tmp_path / "train.py", tmp_path / "result.pt"
    script.write_text(SCRIPT)
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "OMP_NUM_THREADS": "1",
    }
    command = [Path(sys.executable).with_name(program), *options, script, launcher, result]
    subprocess.run(command, env=environment, check=True, timeout=240)
    assert_close(torch.load(result), (2, expected(30)))
