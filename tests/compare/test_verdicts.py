"""Verdicts on real pairs of runs. `calibrate.py` counts them on many more."""

import shutil
import time
from functools import partial

import pytest
import torch

import samestep as ss
from samestep.compare import report
from samestep.compare.stored import read_run
from samestep.compare.verdict import OTHER, SAME, UNKNOWN, compare
from tests.compare.experiments import train

STEPS, LATE = 30, 20
CHAOTIC = {"name": "ReLU, chaotic AdamW", "precision": "bf16", "steps": 45}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains each run once."""
    made = {}

    def trained(**options):
        options = {"steps": STEPS} | options
        if (key := repr(sorted(options.items()))) not in made:
            train(made.setdefault(key, tmp_path_factory.mktemp("run")), **options)
        return made[key]

    return trained


def judge(a, b):
    return compare(read_run(a), read_run(b))


def named(result):
    return {(each.section, each.name): (each.a, each.b) for each in result.differences}


def without_record(path, tmp_path):
    return shutil.copytree(path, tmp_path / path.name, ignore=shutil.ignore_patterns("_record"))


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize(
    "name", ["tanh, SGD", "conv, BatchNorm, AdamW", "transformer, dropout", "LoRA", "experts"]
)
def test_another_cut_is_rounding(run, name, precision):
    given = {"name": name, "precision": precision, "steps": 15}
    result = judge(run(**given), run(**given, micro_batch=12))
    assert result.status == SAME, result.findings
    assert named(result) == {("layout", "micro_batch"): (None, 12)}
    assert result.first_difference is not None


def test_a_run_that_moved_between_layouts_is_the_same(run, ranks, tmp_path):
    ranks(3, train, tmp_path, steps=STEPS, stop=7)
    train(tmp_path, steps=STEPS, micro_batch=5)
    result = judge(run(), tmp_path)
    assert result.status == SAME, result.findings
    assert named(result)["layout", "processes"] == (1, {1: 3, 8: 1})


def test_another_precision_is_rounding(run):
    result = judge(run(), run(precision="bf16"))
    assert result.status == SAME, result.findings
    assert named(result) == {("precision", "autocast"): ([], ["bfloat16"])}


@pytest.mark.parametrize(
    ("change", "step", "why"),
    [
        ("weights", 1, "start from other weights"),
        ("order", 1, "Step 1 holds other samples"),
        ("data", 1, "At the same indices"),
        ("loss scale", 1, "The loss differs by 5e-01"),
        ("decay", 1, "`weight_decay` is 0.0001 in A and 0.0002 in B"),
        ("rate 1%", 1, "`lr` is 0.003 in A and 0.00303 in B"),
        ("dropout", 1, "`dropout` is [] in A and [0.05] in B"),
        ("eps or momentum", 1, "`eps` is 1e-08 in A and 1e-07 in B"),
        ("beta2 or nesterov", 1, "`beta2` is 0.999 in A and 0.998 in B"),
        ("validation set", 6, '"val/loss"'),
        ("shorter", LATE + 1, "B ends at step 20"),
        ("late schedule", LATE, "`lr`"),
        ("late loss", LATE, "The loss differs"),
        ("late data", LATE, "The loss differs"),
        ("late freeze", LATE, "trainable tensors"),
        ("late reset", LATE, "has lost its state in B alone"),
        ("decay by hand", 2, "outside the optimizer by 0 in A and 0.0001 in B"),
        ("smoothing 1%", 1, "the gradient by 1e-02"),
    ],
)
def test_a_change_is_found_at_its_step(run, tmp_path, change, step, why):
    a, b = run(name="ReLU, AdamW", micro_batch=12), run(name="ReLU, AdamW", change=change)
    result = judge(a, b)
    assert (result.status, result.step) == (OTHER, step), result.findings
    assert why in " ".join(report.evidence(result))
    assert judge(b, a).status == OTHER
    if change not in ("late freeze", "decay by hand"):  # Only a record shows those.
        assert judge(without_record(a, tmp_path), b).status != SAME


def test_a_setting_that_no_row_holds_decides_too(run):
    result = judge(run(precision="bf16"), run(precision="bf16", change="beta2 or nesterov"))
    assert result.status == OTHER
    assert "`nesterov` is False in A and True in B" in " ".join(report.evidence(result))


def test_drifted_runs_are_the_same_only_as_far_as_their_records_cover(run, tmp_path):
    a, b = run(**CHAOTIC, config={"x": 1}), run(**CHAOTIC, config={"x": 1}, micro_batch=12)
    result = judge(a, b)
    assert result.status == SAME, result.findings
    assert result.gaps[0].gradient.max() > 0.5
    assert "drifted too far" in report.evidence(result)[-1]

    late = judge(b, run(**CHAOTIC, config={"x": 1}, change="late schedule"))
    assert (late.status, late.step) == (OTHER, 30)
    assert late.drifted_at < 30

    other_config = judge(b, run(**CHAOTIC, config={"x": 2}))
    assert other_config.status == UNKNOWN
    assert "config: x" in other_config.findings[0].text
    assert judge(without_record(a, tmp_path), b).status == UNKNOWN

    edited = read_run(b)
    edited.attempts[0]["code"]["script"] = "another"
    assert "their code differs (script)" in compare(read_run(a), edited).findings[0].text


def test_16_bits_can_hide_a_small_edit_of_the_code(run):
    a, b = read_run(run(precision="bf16")), read_run(run(precision="bf16", micro_batch=12))
    assert (compare(a, b).status, compare(a, b).drifted_at) == (SAME, None)
    b.attempts[0]["code"]["script"] = "another"
    assert compare(a, b).status == UNKNOWN


def test_drift_may_move_what_a_loop_decides_from_its_results(run):
    a, b = run(**CHAOTIC, config={"x": 1}, micro_batch=12), run(**CHAOTIC, change="shorter")
    assert "can move an early stop" in judge(a, b).findings[0].text
    a, b = (run(**CHAOTIC, plateau=True, **own) for own in ({"micro_batch": 12}, {}))
    assert "can move a plateau" in judge(a, b).findings[0].text


def test_a_config_that_names_the_layout_or_the_run_casts_no_doubt(run):
    a = run(**CHAOTIC, config={"rows": None, "name": "a"})
    b = run(**CHAOTIC, config={"rows": 12, "name": "b"}, micro_batch=12)
    assert judge(a, b).status == SAME


def test_values_of_the_machine_decide_nothing(run):
    def log(offset, step):
        now = time.monotonic() + offset
        return {"wall_time": now, "t": now, "gpu": {"memory_gb": offset}, "text": str(offset)} | {
            "eval_s": now,
            "val": {"qps": now, "it": {"s": now}},
        }

    result = judge(run(log=partial(log, 1e6)), run(log=partial(log, 2e6), micro_batch=12))
    assert result.status == SAME, result.findings
    assert all(f'"{name}"' in " ".join(result.notes) for name in ("wall_time", "t", "text"))


@pytest.mark.parametrize("name", ["loss_s", "micro_f1"])
def test_a_result_is_not_taken_for_a_time(run, name):
    def log(value, step):
        return {"test": {name: value}}

    assert judge(run(log=partial(log, 0.5)), run(log=partial(log, 0.6))).status == OTHER


@pytest.mark.parametrize("change", ["decay by hand", "late reset"])
def test_what_a_loop_does_to_weights_and_state_shows_through_drift(run, change):
    assert judge(run(**CHAOTIC, micro_batch=12), run(**CHAOTIC, change=change)).status == OTHER


def test_a_steady_stretch_in_16_bits_casts_doubt(run):
    a, b = run(precision="bf16", micro_batch=12), run(precision="bf16", change="smoothing 1%")
    assert (judge(a, b).status, judge(a, b).step) == (UNKNOWN, 1)


def two_learners(directory, *, critic_turns=2, scale=1.0, micro_batch=None, skips=()):
    """It logs nothing. The second learner's loss is zero but for rounding."""
    torch.manual_seed(0)
    data, models = list(torch.randn(40, 3)), [torch.nn.Linear(3, 1) for _ in range(2)]
    critic, actor = (
        ss.Learner(m, torch.optim.SGD(m.parameters(), 0.05), on_nonfinite="skip") for m in models
    )

    def surrogate(x):
        y = scale * models[1](x).tanh()
        return ss.Mean(y * 3 / 3 - y.detach())

    options = {"directory": directory, "micro_batch": micro_batch, "progress": False}
    state = {"critic": critic, "actor": actor}
    with ss.Run(ss.Plan(40, batch_size=10, steps=8), data, state=state, **options) as run:
        for step in run:
            factor = float("nan") if step.number in skips else 1.0
            for _ in range(critic_turns):
                step.update(critic, lambda x, f=factor: ss.Mean(f * models[0](x) ** 2))
            step.update(actor, surrogate)
    return directory


@pytest.mark.filterwarnings("ignore::samestep.SamestepWarning")
@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"micro_batch": 3}, SAME),
        ({"critic_turns": 1}, OTHER),
        ({"scale": 1.02}, OTHER),
        ({"skips": (3, 8)}, UNKNOWN),
    ],
)
def test_several_learners_with_no_log(tmp_path, options, status):
    a = two_learners(tmp_path / "a", skips=(3,))
    result = judge(a, two_learners(tmp_path / "b", **{"skips": (3,)} | options))
    assert result.status == status, result.findings
    if "scale" in options:
        assert all("of `actor`" in each.text for each in result.findings)


def test_a_branch_is_its_parent_until_it_changes(run, tmp_path):
    train(tmp_path / "a", steps=STEPS, stop=10)
    train(tmp_path / "same", steps=STEPS, resume_from=tmp_path / "a", micro_batch=12)
    train(tmp_path / "other", steps=STEPS, resume_from=tmp_path / "a", change="rate 1%")
    assert judge(run(), tmp_path / "same").status == SAME
    result = judge(run(), tmp_path / "other")
    assert (result.status, result.step) == (OTHER, 11)
