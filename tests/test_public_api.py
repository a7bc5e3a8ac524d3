"""What is public is promised for good: adding to this list is a decision, changing it a break."""

import importlib
import inspect
import subprocess
import sys
from importlib.metadata import version

import pytest

import samestep as ss

SIGNATURES = {
    "Plan": "size, *, batch_size=None, batch_tokens=None, lengths=None, epochs=None, steps=None, "
    "tail='flush', shuffle=True, shuffle_buffer=None, seed=0, sampling_weights=None, "
    "epoch_size=None, mix=None, norm_group=None",
    "Plan.steps": None,
    "Plan.samples": "self, number",
    "Plan.samples_seen": "self, number",
    "Plan.tokens_seen": "self, number",
    "Stream": "records, *, shards=None, decode=None",
    "Mean": "values, *, where=None, weight=None, name=None",
    "Mean.from_sum": "total, count, *, name=None",
    "Mean.from_mean": "mean, count, *, name=None",
    "Product": "first, second, *, where=None, name=None",
    "Sum": "values",
    "Collect": "values",
    "Joint": "encode, combine",
    "Learner": "model, optimizer, *, scheduler=None, clip_norm=None, precision=None, "
    "on_nonfinite='raise'",
    "Learner.updates": None,
    "Run": "plan, dataset, *, state=mappingproxy({}), micro_batch=None, micro_tokens=None, "
    "packed=False, collate=None, workers=0, prefetch_factor=None, worker_timeout=None, "
    "directory=None, keep=None, resume_from=None, config=None, loggers=None, bitwise=False, "
    "audit=True, accept=(), noise='sample', mesh=None, progress=True",
    "Run.audits": None,
    "Run.limits": None,
    "Run.evaluate": "self, dataset, fn, *, micro_batch=None, micro_tokens=None, lengths=None, "
    "collate=None",
    "Run.log": "self, **groups",
    "Run.wait_for_save": "self",
    "Step": None,
    "Step.number": None,
    "Step.epoch": None,
    "Step.ends_epoch": None,
    "Step.is_last": None,
    "Step.every": "self, n",
    "Step.update": "self, learner, loss, *, counts=None",
    "Step.log": "self, **groups",
    "Step.save": "self, name=None, *, by=None, keep=None, mode='min'",
    "Step.finish": "self",
    "evaluate": "model, dataset, fn, *, micro_batch=None, micro_tokens=None, lengths=None, "
    "collate=None, accept=()",
    "backward": "model, micro_batches, loss, *, scaler=None, counts=None, accept=()",
    "load_weights": "model, directory, *, key=None, checkpoint=None, strict=True",
    "checkpoints": "directory",
    "pack": "samples, *, boundaries=False",
    "launch": "fn, *args, processes",
    "device": "*, timeout=None",
    "is_main": "",
    "SamestepError": None,
    "SamestepWarning": None,
}

STRATEGY = (
    "*, batch_size=None, batch_tokens=None, count=None, loss=None, lengths=None, "
    "micro_batch=None, micro_tokens=None, packed=False, tail=None, shuffle=None, "
    "shuffle_buffer=None, seed=None, sampling_weights=None, "
    "epoch_size=None, mix=None, "
    "norm_group=None, on_nonfinite='raise', audit=True, accept=(), noise='sample', "
    "config=None, resume_from=None, start_method=None, timeout=None, "
    "process_group_backend=None, **refused"
)
SUBMODULES = {
    "lightning": {"SameStepStrategy": STRATEGY, "ManualStep": None},
    "lightning.pytorch_lightning": {"SameStepStrategy": STRATEGY, "ManualStep": None},
    "transformers": {
        "SameStepTrainer": "*trainer_arguments, batch_size=None, batch_tokens=None, loss=None, "
        "count=None, micro_batch=None, micro_tokens=None, packed=False, lengths=None, "
        "epochs=None, steps=None, tail=None, shuffle=None, shuffle_buffer=None, seed=None, "
        "sampling_weights=None, epoch_size=None, mix=None, norm_group=None, "
        "on_nonfinite='raise', audit=True, accept=(), noise='sample', config=None, "
        "resume_from=None, **trainer_keywords"
    },
    "sentence_transformers": {"SameStepSentenceTransformerTrainer": None},
    "trl": {"SameStepSFTTrainer": None, "SameStepDPOTrainer": None},
    "testing": {
        "assert_layout_invariant": "command, layouts, *, steps=None, accept=(), timeout=180.0, "
        "cwd=None, constants=None, network=False",
        "CheckError": None,
    },
}


def spelled(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def test_the_names():
    found = set(ss.__all__)
    for name in ss.__all__:
        value = getattr(ss, name)
        if inspect.isclass(value) and not issubclass(value, Exception):
            found |= {f"{name}.{member}" for member in dir(value) if not member.startswith("_")}
    assert found == set(SIGNATURES)


@pytest.mark.parametrize("name", [name for name, text in SIGNATURES.items() if text is not None])
def test_the_signatures(name):
    value = ss
    for part in name.split("."):
        value = getattr(value, part)
    assert spelled(value) == SIGNATURES[name]


@pytest.mark.parametrize("name", SUBMODULES)
def test_the_submodules(name):
    module, expected = importlib.import_module(f"samestep.{name}"), SUBMODULES[name]
    found = {each: expected.get(each) and spelled(getattr(module, each)) for each in module.__all__}
    assert found == expected


def test_the_adapters_add_only_the_trainers_plan_to_their_frameworks_classes():
    from samestep.lightning import SameStepStrategy
    from samestep.transformers import SameStepTrainer

    def added(kind):
        return {name for name in set(dir(kind)) - set(dir(kind.__bases__[-1])) if name[0] != "_"}

    assert (added(SameStepStrategy), added(SameStepTrainer)) == (set(), {"plan"})


def imports_of(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return done.stdout


def test_the_library_imports_no_framework():
    loaded = set(imports_of("from samestep import *").split())
    assert "torch" in loaded
    assert not loaded & {"lightning", "transformers", "accelerate", "wandb", "tensorboard"}
    assert "torch._dynamo" not in loaded  # It takes seconds.


@pytest.mark.parametrize(
    ("flag", "answer"), [("--help", "demo"), ("--version", version("samestep"))]
)
def test_help_and_version_need_no_torch(flag, answer):
    output = imports_of(f"from samestep.cli import main\nmain([{flag!r}], standalone_mode=False)")
    assert answer in output
    assert "torch" not in output.split()
