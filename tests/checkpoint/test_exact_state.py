"""A resumed run against an unbroken one, for state that shares memory or changes its form."""

import copy
import re
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import samestep as ss
from tests.reference import assert_close

PLAN = ss.Plan(24, batch_size=8, steps=6)


def train(directory, make, stop_after=None):
    """`make(job)` returns the loop's variables, and what each step does to them."""
    torch.manual_seed(0)
    job = SimpleNamespace(data=torch.randn(24, 4), model=nn.Linear(4, 2))
    job.optimizer = torch.optim.SGD(job.model.parameters(), 0.05, momentum=0.5)
    variables, each_step = make(job)
    learner = ss.Learner(job.model, job.optimizer)
    options = {"state": {"net": learner, "loop": variables}, "progress": False}
    with ss.Run(PLAN, job.data, directory=directory, **options) as run:
        for step in run:
            step.update(learner, lambda x: ss.Mean((job.model(x) - 1) ** 2))
            each_step(step.number)
            if step.number == stop_after:
                step.save()
                break
    return variables, job.model.state_dict(), job.data


def a_copy_replaces_the_live_weights(job):
    own = {"best": job.model.state_dict()}
    return own, lambda n: n == 1 and own.update(best=copy.deepcopy(job.model.state_dict()))


def the_live_weights_replace_a_copy(job):
    own = {"best": copy.deepcopy(job.model.state_dict())}
    return own, lambda n: n == 1 and own.update(best=job.model.state_dict())


def one_zero_becomes_two_totals(job):
    own = dict.fromkeys("ab", torch.tensor(0.0))
    return own, lambda n: own.update(a=own["a"] + 1, b=own["b"] + 10)


def one_list_becomes_two(job):
    own = dict.fromkeys("ab", [])  # noqa: RUF024
    return own, lambda n: own.update(a=[*own["a"], n], b=[*own["b"], -n])


def two_lists_become_one(job):
    own = {"a": [], "b": []}
    return own, lambda n: own.update(b=own["a"]) if n == 1 else own["a"].append(n)


def views_of_the_weights(job):
    weight = job.model.weight.detach()
    return {"flat": weight.view(-1), "turned": weight.T, "array": weight.numpy()[1]}, lambda n: 0


def a_view_that_the_loop_makes(job):
    own = {"counts": torch.zeros(6)}
    return own, lambda n: own.update(odd=own["counts"][1::2]) if n == 1 else own["odd"].add_(n)


def a_row_borrowed_from_the_dataset(job):
    own = {"hardest": job.data[0]}
    return own, lambda n: n == 1 and own.update(hardest=job.data[5] * 2)


def an_expanded_tensor(job):
    own = {"rates": torch.ones(1).expand(3)}
    return own, lambda n: own.update(rates=own["rates"] + torch.arange(3))


def deleted_keys_and_items(job):
    own = {"warm-up": True, "boosts": {"easy": 2, "hard": 1}, "queue": [1, 2], "todo": {1, 2}}

    def each_step(n):
        if n == 1:
            del own["warm-up"], own["boosts"]["easy"], own["queue"][0]
            own["todo"].remove(1)

    return own, each_step


def a_defaultdict_that_the_loop_makes(job):
    own = {}
    return own, lambda n: own.setdefault("seen", defaultdict(list))[n].append(n)


def buffers_that_come_grow_and_go(job):
    model = job.model
    model.register_buffer("history", torch.zeros(0))
    model.register_buffer("scaffold", torch.ones(2))

    def each_step(n):
        model.history = torch.cat([model.history.double(), model.bias.detach()])
        if n == 1:
            del model.scaffold
            model.register_buffer("anchor", model.bias.detach().clone())

    return {}, each_step


def a_rate_set_through_a_held_group(job):
    [group] = job.optimizer.param_groups
    return {}, lambda n: group.update(lr=group["lr"] / 2)


@pytest.mark.parametrize(
    "make",
    [
        a_copy_replaces_the_live_weights,
        the_live_weights_replace_a_copy,
        one_zero_becomes_two_totals,
        one_list_becomes_two,
        two_lists_become_one,
        views_of_the_weights,
        a_view_that_the_loop_makes,
        a_row_borrowed_from_the_dataset,
        an_expanded_tensor,
        deleted_keys_and_items,
        a_defaultdict_that_the_loop_makes,
        buffers_that_come_grow_and_go,
        a_rate_set_through_a_held_group,
    ],
)
def test_two_resumes_end_as_the_unbroken_run(tmp_path, make):
    train(tmp_path, make, stop_after=2)
    train(tmp_path, make, stop_after=4)
    (variables, *resumed), (expected, *unbroken) = train(tmp_path, make), train(None, make)
    with torch._tensor_str.printoptions(precision=10):
        assert repr(variables) == repr(expected)  # Types and the keys' order too.
    assert_close(resumed, unbroken, tolerance=0)


def test_aliases_resume_on_two_ranks(ranks, tmp_path):
    def make(job):
        parts = [a_copy_replaces_the_live_weights(job), a_view_that_the_loop_makes(job)]
        own = {str(index): variables for index, (variables, _) in enumerate(parts)}
        return own, lambda n: [each_step(n) for _, each_step in parts]

    ranks(2, train, tmp_path, make, stop_after=2)
    assert_close(ranks(2, train, tmp_path, make), ranks(2, train, None, make), tolerance=0)


def pass_through(directory, state):
    with ss.Run(PLAN, [0] * 24, state=state, directory=directory, progress=False) as run:
        list(run)


# Quantized tensors, and those that torch cannot copy, are refused.
DTYPES = {
    value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and not re.search(r"\.q|int[1-7]$|bits16", str(value))
}
if torch.__version__ < "2.10":
    DTYPES.remove(torch.float4_e2m1fn_x2)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_a_buffer_of_any_type_comes_back(tmp_path, dtype):
    raw = (torch.arange(32) % (2 if dtype == torch.bool else 100)).to(torch.uint8)
    for content in (raw, torch.zeros_like(raw)):
        model = nn.Module()
        model.register_buffer("scales", content.clone().view(dtype))
        pass_through(tmp_path, {"net": model})
    assert model.scales.dtype == dtype
    assert torch.equal(model.scales.view(torch.uint8), raw)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        lambda: torch.zeros(2, dtype=torch.uint8).view(torch.bits16),
        lambda: torch.zeros(2, dtype=torch.uint4),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: np.array(["text"]),
    ],
)
def test_what_could_not_be_loaded_is_refused_before_the_first_step(tmp_path, make):
    run = ss.Run(PLAN, [0] * 24, state={"loop": {"odd": make()}}, directory=tmp_path)
    with pytest.raises(ss.SamestepError, match=r"`loop/odd` is a .* cannot hold"), run:
        pytest.fail("it was opened")


SAVES_100_MIB = """
import sys, torch, samestep as ss
plain = [torch.ones(1024, 1024) for _ in range(12)]
turned = [torch.ones(1024, 1024).T for _ in range(13)]  # These must be copied to be written.
state = {"loop": {"plain": plain, "turned": turned}}
with ss.Run(ss.Plan(1, batch_size=1, steps=1), [0], state=state, directory=sys.argv[1]) as run:
    for step in run:
        before = open("/proc/self/status").read()
after = open("/proc/self/status").read()
print(int(after.split("VmHWM:")[1].split()[0]) - int(before.split("VmRSS:")[1].split()[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_save_copies_one_tensor_at_a_time(tmp_path):
    # With a fixed threshold, glibc gives a freed tensor back at once.
    command = ["env", "MALLOC_MMAP_THRESHOLD_=65536", sys.executable, "-c", SAVES_100_MIB, tmp_path]
    kibibytes = int(subprocess.check_output(command))
    assert kibibytes / 1024 < 4 + 8  # The largest tensor, and library code that is paged in.
