"""Changes the real torch as a later release might, and expects an error with its version."""

import ast
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement
from torch import nn

import samestep as ss
from samestep import versions
from samestep.check.errors import CheckError
from samestep.check.experiment import check
from samestep.check.layouts import parse_layouts
from samestep.checkpoint.compat import inner_schedulers
from samestep.engine import compat

ROOT = Path(__file__).parent.parent
NAMED = re.escape(f"cannot work with torch {torch.__version__}: ")


def update(model):
    return ss.backward(model, [torch.ones(2, 1)], lambda batch: ss.Mean(model(batch)))


def test_a_private_name_that_is_gone_stops_the_import(python, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import torch, samestep\ndel torch._guards.CompileContext\nsamestep.Run")
    done = subprocess.run([python, script], capture_output=True, text=True)
    assert re.search(NAMED + "it has no `torch._guards.CompileContext", done.stderr)


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_each_private_name_of_the_core_is_listed():
    listed = [
        f"{home}.{name}." for home, names in versions.TORCH_NAMES.items() for name in names.split()
    ]
    packages = "checkpoint data devices distributed engine losses modules noise rng training"
    used = {
        name
        for package in packages.split()
        for path in (ROOT / "src/samestep" / package).rglob("*.py")
        for name in private_names(path)
        if re.fullmatch(r"torch(\.\w+)*\._[^_][\w.]*", name)
    }
    assert len(used) > 20
    unlisted = {name for name in used if not any(n.startswith(f"{name}.") for n in listed)}
    assert unlisted == {"torch._inductor.config"}  # Slow to import, and needed only to compile.


def all_reduce(tensor):
    return dist.group.WORLD.allreduce([tensor])


CHANGES = {
    "`_version`": (torch.Tensor, "_version", 0),
    "`_storage_Use_Count`": (torch._C, "_storage_Use_Count", lambda _: 2),
    "`_backward_hooks`": (torch.Tensor, "register_hook", lambda *_: None),
    "`_forward_hooks`": (nn.Module, "register_forward_hook", lambda *_: None),
    "`_saved_total_weight`": (torch.ops.aten, "cross_entropy_loss", lambda x, _: x.mean()),
    "`_rank_not_in_group`": (
        dist.distributed_c10d,
        "all_reduce",
        type(all_reduce)(all_reduce.__code__.replace(co_filename="distributed_c10d.py"), {}),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_meaning_stops_before_the_first_step(name, monkeypatch):
    model = nn.Linear(1, 1)
    compat.require_known_torch.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(*CHANGES[name])
        with pytest.raises(ss.SamestepError, match=f"{NAMED}.*{name}"):
            update(model)
    assert model.weight.grad is None
    update(model)
    assert model.weight.grad == 1


def test_a_wrapper_that_lacks_a_name_is_refused(ranks):
    def refused():
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh

        from samestep.modules.wrappers import fsdp_groups

        ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        del ddp.require_forward_param_sync
        with pytest.raises(ss.SamestepError, match=f"{NAMED}.*`require_forward_param_sync`"):
            update(ddp)
        sharded = fully_shard(nn.Linear(1, 2), mesh=init_device_mesh("cpu", (1,)))
        del fsdp_groups(sharded)[0].gradient_divide_factor
        with pytest.raises(ss.SamestepError, match=f"{NAMED}.*`gradient_divide_factor`"):
            update(sharded)

    ranks(1, refused)


def test_a_scheduler_that_hides_its_parts_is_refused():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    chain = torch.optim.lr_scheduler.ChainedScheduler(
        [torch.optim.lr_scheduler.StepLR(optimizer, 2)]
    )
    del chain._schedulers
    with pytest.raises(ss.SamestepError, match=f"{NAMED}`ChainedScheduler` has no `_schedulers`"):
        inner_schedulers(chain)


# In a process of its own, since kernels last as long as that.
NOISY = """
import numpy as np, torch, samestep as ss
library = torch.library.Library("aten", "FRAGMENT")
{change}
def train(draw, **options):
    model = torch.nn.Linear(1, 1)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), 0.1))
    plan, state = ss.Plan(4, batch_size=4, steps=1), dict(net=learner)
    try:
        with ss.Run(plan, torch.ones(4, 1), state=state, progress=False, **options) as run:
            for step in run:
                step.update(learner, lambda batch: ss.Mean(model(draw(batch))))
        print("trained")
    except ss.SamestepError as error:
        print(error)
{runs}
"""


def printed(python, folder, change, runs):
    script = folder / "script.py"
    script.write_text(NOISY.format(change=textwrap.dedent(change), runs=textwrap.dedent(runs)))
    done = subprocess.run([python, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_new_random_operator_stops_only_the_runs_that_would_key_it(python, tmp_path):
    change = """
    schema = "laplace(Tensor self, Generator? generator=None) -> Tensor"
    library.define(schema, tags=torch.Tag.nondeterministic_seeded)
    library.impl("laplace", lambda x, generator=None: x + np.random.default_rng(0).laplace(), "CPU")
    """
    runs = """
    train(torch.nn.functional.dropout)
    train(torch.ops.aten.laplace, noise="micro_batch")
    train(torch.ops.aten.laplace)
    train(torch.ops.aten.laplace, micro_batch=2, audit=False)
    """
    plain, unkeyed, *keyed = printed(python, tmp_path, change, runs)
    assert (plain, unkeyed, len(keyed)) == ("trained", "trained", 2)
    assert all(re.search(NAMED + "the draw at line .* `aten.laplace.default`", k) for k in keyed)


def test_a_dropout_that_passes_the_keyed_kernels_by_stops_every_keyed_run(python, tmp_path):
    change = 'library.impl("dropout", lambda x, p, train: x * np.random.rand(), "AutogradCPU")'
    runs = "train(abs)\ntrain(abs)\ntrain(abs, noise='micro_batch')"
    *keyed, unkeyed = printed(python, tmp_path, change, runs)
    assert (unkeyed, len(keyed)) == ("trained", 2)
    assert all(re.search(NAMED + "`dropout` draws its noise where", each) for each in keyed)


def test_check_does_not_judge_what_it_cannot_observe(tmp_path):
    # The observer starts at the end of torch's import, so the name is gone by then.
    (tmp_path / "train.py").write_text(
        "import sys\n"
        "def forget(event, arguments):\n"
        "    if event == 'import' and arguments[0].endswith('record.compat'):\n"
        "        del sys.modules['torch.nn.utils.clip_grad']._clip_grads_with_norm_\n"
        "sys.addaudithook(forget)\n"
        "import torch\n"
    )
    words = [sys.executable, "train.py", "{micro_batch}"]
    with pytest.raises(CheckError, match=re.escape(f"cannot observe torch {torch.__version__}")):
        check(words, parse_layouts("1x2x1,1x1x2"), cwd=tmp_path)


def test_the_ranges_in_errors_and_docs_are_those_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = [line for name in extras.keys() - {"dev", "test"} for line in extras[name]]
    declared = {
        (each.name, bound.version)
        for each in map(Requirement, project["dependencies"] + lines)
        for bound in each.specifier
        if bound.operator == ">="
    }
    page = (ROOT / "docs/versions.md").read_text()
    assert set(re.findall(r"\| `([\w-]+)` \| ([\d.]+) \|", page)) == declared
    assert {(name, tested.split()[0]) for name, tested in versions.TESTED.items()} <= declared
