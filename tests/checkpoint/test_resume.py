import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import samestep as ss
from tests import reference, tagging
from tests.reference import assert_close

DATA = reference.sentences(23)
PLAN = ss.Plan(23, batch_size=7, epochs=3)
FORMAT_1 = Path(__file__).parent / "format_1"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), eps=1e-3)


@pytest.mark.parametrize(
    ("first", "second"), [(1, 2), (2, 4), (4, 6), (6, 8)], ids="stops at step {}".format
)
def test_fsdp_then_plain_then_ddp_matches_the_unbroken_run(ranks, tmp_path, first, second):
    problem = {"make_optimizer": adamw, "clip_norm": 0.3}
    rows = []
    for processes, wrapper, micro_batch, stop in [
        (2, "fsdp", 2, first),
        (1, "plain", 5, second),
        (3, "ddp", 1, 10),
        (3, "fsdp", None, None),
    ]:
        options = {"wrapper": wrapper, "micro_batch": micro_batch, "stop_after": stop} | problem
        weights, more = ranks(processes, tagging.train, DATA, PLAN, directory=tmp_path, **options)[
            -1
        ]
        rows += more
    assert_close((weights, rows), reference.train(DATA, tagging.steps_of(PLAN), **problem))


def test_a_compiled_modules_checkpoint_opens_in_a_plain_one(tmp_path):
    model = nn.Sequential(torch.compile(nn.Linear(2, 2)))
    wrapped = nn.DataParallel(torch.compile(model))
    with ss.Run(PLAN, DATA, state={"net": wrapped}, directory=tmp_path) as run:
        list(run)
    plain = nn.Sequential(nn.Linear(2, 2))
    ss.load_weights(plain, tmp_path)
    assert torch.equal(plain[0].weight, model[0].weight)


def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """The fixture was written by two FSDP2 ranks at step 5. It must never be regenerated."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    manifest = json.loads((tmp_path / "checkpoints/step-00000005/manifest.json").read_text())
    assert manifest["format"] == 1
    weights, rows = tagging.train(DATA, PLAN, directory=tmp_path, make_optimizer=adamw)
    expected, all_rows = reference.train(DATA, tagging.steps_of(PLAN), make_optimizer=adamw)
    # The fixture's first weights were drawn in float32, whose last bit follows the processor.
    assert_close((weights, rows), (expected, all_rows[5:]), tolerance=1e-5)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == PLAN.steps


def train(
    directory, plan=PLAN, schedule=None, optimizer=adamw, model=None, stop_after=None, **extra
):
    model = model or reference.tagger()
    optimizer = optimizer(model)
    scheduler = schedule and schedule(optimizer, plan.steps)
    learner = ss.Learner(
        model, optimizer, scheduler=scheduler, precision=extra.pop("precision", None)
    )
    options = {"state": {"net": learner}, "collate": reference.pad, "progress": False} | extra
    with ss.Run(plan, DATA[: plan._spec.size], directory=directory, **options) as run:
        for step in run:
            step.log(train=step.update(learner, tagging.token_loss(model)))
            if step.number == stop_after:
                step.save()
                break
    return model.state_dict(), learner


def warm_then_cosine(optimizer, steps):
    phases = [
        lr_scheduler.LinearLR(optimizer, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, steps),
    ]
    return lr_scheduler.SequentialLR(optimizer, phases, [3])


def cosine(optimizer, steps):
    return lr_scheduler.CosineAnnealingLR(optimizer, steps)


def linear_decay(optimizer, steps):
    return lr_scheduler.LambdaLR(optimizer, lambda update: 1 - update / steps)


def warm_up(optimizer, _):
    return lr_scheduler.LambdaLR(optimizer, lambda update: min(1, (update + 1) / 20))


@pytest.mark.parametrize(
    ("optimizer", "schedule"),
    [
        (adamw, warm_then_cosine),
        (lambda m: torch.optim.NAdam(m.parameters()), linear_decay),
        (
            lambda m: torch.optim.ASGD(m.parameters()),
            lambda o, _: lr_scheduler.MultiStepLR(o, [2, 7]),
        ),
        (lambda m: torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=2), None),
        (reference.sgd, lambda o, _: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2)),
        (lambda m: torch.optim.Adam(m.named_parameters(), lr=torch.tensor(0.01)), cosine),
        pytest.param(
            adamw,
            lambda o, _: torch.optim.swa_utils.SWALR(o, 0.01),
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="it saves a function"),
        ),
    ],
)
def test_optimizers_and_schedulers_resume_to_the_bit(tmp_path, optimizer, schedule):
    options = {"optimizer": optimizer, "schedule": schedule}
    train(tmp_path, stop_after=5, **options)
    assert_close(train(tmp_path, **options)[0], train(None, **options)[0], tolerance=0)


def test_muon_with_adamw_and_the_loss_scale_resume(tmp_path):
    def both(model):
        matrices, rest = (
            [p for p in model.parameters() if (p.ndim == 2) == flat] for flat in (1, 0)
        )
        return [torch.optim.Muon(matrices), torch.optim.AdamW(rest)]

    def fit(directory, **options):
        model = reference.tagger().float()
        model.out.weight.data *= 30
        return train(directory, model=model, optimizer=both, precision="fp16", **options)

    fit(tmp_path, stop_after=5)
    (resumed, learner), (unbroken, expected) = fit(tmp_path), fit(None)
    assert_close(resumed, unbroken, tolerance=0)
    assert learner._record.loss_scale == expected._record.loss_scale
    assert learner._record.loss_scale.value < 2**16
    assert learner.updates == PLAN.steps


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_finished_job_says_so_and_changes_nothing(tmp_path, capsys):
    weights, before = train(tmp_path)[0], snapshot(tmp_path)
    again, learner = train(tmp_path, model=reference.tagger(seed=5))
    assert "already finished all 12 steps" in capsys.readouterr().err
    assert snapshot(tmp_path) == before
    assert_close((again, learner.updates), (weights, 12), tolerance=0)


@pytest.mark.parametrize("schedule", [None, warm_up])
def test_a_longer_plan_continues_a_shorter_one(tmp_path, schedule):
    train(tmp_path, ss.Plan(23, batch_size=7, steps=5), schedule)
    assert_close(train(tmp_path, PLAN, schedule)[0], train(None, PLAN, schedule)[0], tolerance=0)


def plan(**change):
    return ss.Plan(**{"size": 23, "batch_size": 7, "epochs": 1} | change)


def wider():
    model = reference.tagger()
    model.out = nn.Linear(7, 9, bias=False, dtype=torch.float64)
    return model


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"plan": plan(seed=1, batch_size=8)}, "batch_size was 7, now 8.*seed was 0, now 1"),
        ({}, {"plan": plan(size=22)}, "size was 23, now 22"),
        ({}, {"plan": plan(epochs=None, steps=2)}, "now ends at step 2"),
        ({"plan": plan(tail="carry")}, {"plan": plan(tail="carry", epochs=2)}, "step 4 now holds"),
        ({"schedule": cosine}, {"schedule": cosine, "plan": PLAN}, "T_max was 4, now 12"),
        ({"schedule": warm_then_cosine}, {"schedule": warm_then_cosine, "plan": PLAN}, "T_max"),
        (
            {"schedule": linear_decay},
            {"schedule": linear_decay, "plan": PLAN},
            "at update 1 was 0.75",
        ),
        ({}, {"schedule": cosine}, r"schedulers were \[\], now"),
        ({}, {"optimizer": reference.sgd}, r"were \['AdamW'\], now \['SGD'\]"),
        ({}, {"optimizer": lambda m: torch.optim.AdamW(m.parameters(), 0.5)}, "lr was 0.001, now"),
        ({}, {"optimizer": lambda m: adamw(m.out)}, "other parameters"),
        ({}, {"model": wider()}, r"`out.bias` is only in.*had shape \(4, 7\), now \(9, 7\)"),
        ({}, {"model": reference.tagger().float()}, "was torch.float64, now torch.float32"),
        ({}, {"state": {"other": nn.Linear(1, 1)}}, "`state` held"),
    ],
)
def test_another_experiment_is_refused_with_what_differs(tmp_path, before, after, message):
    train(tmp_path, **{"plan": plan()} | before)
    files = snapshot(tmp_path)
    with pytest.raises(ss.SamestepError, match=f"(?s){message}.*load_weights"):
        train(tmp_path, **{"plan": plan()} | after)
    assert snapshot(tmp_path) == files


def test_metrics_are_rewound_and_the_cut_rows_are_kept_aside(tmp_path):
    train(tmp_path, stop_after=3)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "train/loss": 9}\n{"step": 5, "tra')
    train(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert rows[3]["train/loss"] != 9
    assert (tmp_path / "metrics.rewound").read_text().startswith('{"step": 4, "train/loss": 9}')


def train_in_stages(directory, stop_after=None):
    """Changes what is trained at fixed steps, which a resumed loop never sees again."""
    model = reference.tagger()
    model.embedding.requires_grad_(False)
    optimizer = torch.optim.SGD([*model.hidden.parameters(), *model.out.parameters()], 0.1, 0.5)
    learner, hidden = ss.Learner(model, optimizer), []
    options = {"collate": reference.pad, "directory": directory, "progress": False}
    with ss.Run(PLAN, DATA, state={"net": learner}, **options) as run:
        for step in run:
            if step.number == 3:
                model.hidden.requires_grad_(False).eval()
                model.embedding.requires_grad_(True)
                optimizer.add_param_group({"params": model.embedding.parameters(), "lr": 0.7})
            step.update(learner, tagging.token_loss(model))
            hidden.append(model.hidden.weight.detach().clone())
            if step.number == stop_after:
                step.save()
                break
    return model, hidden


def test_freezing_unfreezing_modes_and_added_groups_are_resumed(tmp_path):
    unbroken, hidden = train_in_stages(None)
    assert not torch.equal(hidden[0], hidden[1])
    assert torch.equal(hidden[1], hidden[-1])
    train_in_stages(tmp_path, stop_after=5)
    resumed, _ = train_in_stages(tmp_path)
    assert_close(resumed.state_dict(), unbroken.state_dict(), tolerance=0)
    assert (resumed.training, resumed.hidden.training) == (True, False)


def test_tied_weights_under_fsdp(ranks, tmp_path):
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    def save_or_load(seed):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(tied(seed))
        with ss.Run(PLAN, DATA, state={"net": model}, directory=tmp_path, progress=False) as run:
            list(run)
        return tagging.full_state(model)

    ranks(2, save_or_load, 0)
    assert_close(ranks(3, save_or_load, 1), [tied(0).state_dict()] * 3, tolerance=0)
