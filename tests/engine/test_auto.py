"""`micro_batch="auto"` and `micro_tokens="auto"`. The search is given times, and reads no clock."""

import json
import math
import re

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.engine.tuning import memory
from samestep.engine.tuning.search import Search
from tests.packing import support
from tests.packing.support import assert_same, make_model, make_plan, pad, samples

LIMITS = [2**n for n in range(1, 11)]


def searched(time_of, growth_of=lambda _: math.inf, steps=20):
    search, tried = Search(LIMITS, steps), []
    while not search.is_over:
        tried.append(search.limit)
        search.note(time_of(search.limit), growth_of(search.limit))
    return search.limit, tried


@pytest.mark.parametrize("best", LIMITS)
def test_it_finds_the_fastest_though_steps_are_disturbed(best):
    def time_of(limit):
        return limit / best + best / limit

    assert searched(time_of)[0] == best
    generator = np.random.default_rng(best)
    limit, tried = searched(lambda limit: time_of(limit) * (1 + generator.exponential(0.05)))
    assert limit == best
    assert len(tried) <= 20


@pytest.mark.parametrize("room", [1, 2, 5, 70, 600])
def test_it_tries_nothing_that_would_not_fit(room):
    limit, tried = searched(lambda limit: 1 / limit, lambda limit: room / limit)
    assert limit == max(tried) == max(each for each in LIMITS if each <= max(2, room))


def train(options, most_rows=math.inf, stop_at=None):
    data, model = samples(), make_model("own", 0.2)
    learner = ss.Learner(model, torch.optim.SGD(model.parameters(), support.RATE))

    def loss(batch):
        if len(batch["labels"]) > most_rows:
            raise torch.OutOfMemoryError("out of memory")
        return support.by_token(model, batch)

    options = {"collate": pad, "audit": False, "progress": False} | options
    plan, limits = make_plan(data, epochs=4, lengths=options.pop("lengths", None)), []
    with ss.Run(plan, data, state={"net": learner}, **options) as run:
        for step in run:
            step.update(learner, loss)
            limits.append(run.limits)
            if step.number == stop_at:
                step.save()
                break
    return support.weights(model), limits


LENGTHS = {"lengths": support.lengths_of(samples())}


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch": "auto"},
        {"micro_tokens": "auto", "workers": 1, **LENGTHS},
        {"micro_tokens": "auto", "packed": True, "collate": ss.pack, **LENGTHS},
    ],
)
def test_no_step_is_lost_and_the_choice_is_kept_and_printed(options, capsys):
    found, limits = train(options)
    assert_same(found, train({})[0])
    [(name, value)] = re.findall(r'(\w+)="auto" is (\d+)', capsys.readouterr().err)
    assert {each[name] for each in limits[7:]} == {int(value)}
    assert len({each[name] for each in limits}) > 1


def test_ranks_agree(ranks):
    first, *others = ranks(3, train, {"micro_batch": "auto"})
    assert all(limits == first[1] for _, limits in others)
    assert_same(first[0], train({})[0])


@pytest.mark.filterwarnings("error::samestep.SamestepWarning")
@pytest.mark.parametrize("lengths", [{}, LENGTHS])
def test_a_limit_that_runs_out_of_memory_is_dropped_quietly(lengths):
    found, limits = train({"micro_batch": "auto", **lengths}, most_rows=4)
    assert_same(found, train({})[0])
    assert limits[-1]["micro_batch"] <= 4


def test_it_stays_within_its_share_of_the_memory(monkeypatch):
    torch.ones(1 << 24)  # The process's peak is then above what it holds.
    monkeypatch.setattr(memory, "HOST_SHARE", 1e-6)
    assert {each["micro_batch"] for each in train({"micro_batch": "auto"})[1]} == {2}


def test_a_resume_keeps_the_choice_on_the_same_machine_only(tmp_path, ranks, capsys):
    options = {"micro_batch": "auto", "directory": tmp_path}
    chosen = train(options, stop_at=8)[1][-1]
    [manifest] = (path for path in tmp_path.rglob("*.json") if "auto_limit" in path.read_text())
    assert json.loads(manifest.read_text())["auto_limit"]["value"] == chosen["micro_batch"]
    assert train(options, stop_at=9)[1] == [chosen]
    assert "as this run chose before" in capsys.readouterr().err
    found, limits = ranks(2, train, options)[0]
    assert [each["micro_batch"] for each in limits[:2]] == [2, 2]
    assert_same(found, train({})[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batch": "auto", "bitwise": True}, "the bits depend on the limit"),
        ({"micro_tokens": "auto"}, "needs each sample's length"),
        ({"micro_batch": "auto", "micro_tokens": "auto"}, "one is enough"),
        ({"micro_batch": "Auto"}, 'a whole number, or "auto"'),
    ],
)
def test_bad_settings_get_the_cause(options, message):
    with pytest.raises(ss.SamestepError, match=message):
        train(options)
