"""`load_weights` into a model that has changed."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

import samestep as ss
from tests import tagging
from tests.reference import assert_close


def net(seed, classes=7, *, tied=False, head="head", positions=5):
    torch.manual_seed(seed)
    body = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    body[2].running_mean.normal_()
    body.register_buffer("positions", torch.randn(positions))
    model = nn.Sequential()
    model.add_module("body", body)
    model.add_module(head, nn.Linear(4, classes))
    if tied:
        model[1].weight = body[0].weight
    return model


def save(model, directory):
    plan = ss.Plan(1, batch_size=1, steps=1)
    with ss.Run(plan, [0], state={"net": model}, directory=directory, progress=False) as run:
        list(run)


CHANGES = {
    "a head of another size": ({}, {"classes": 3}, ["head.weight", "head.bias"]),
    "a head that was tied": ({"tied": True}, {"classes": 3}, ["head.weight", "head.bias"]),
    "a head of another name": (
        {"tied": True},
        {"head": "score"},
        ["score.weight", "score.bias", "head.weight", "head.bias"],
    ),
    "a new head that is tied": (
        {},
        {"head": "score", "tied": True},
        ["score.bias", "head.weight", "head.bias"],
    ),
    "a head that is tied now": ({}, {"tied": True}, ["head.weight"]),
    "a buffer of another shape": ({}, {"positions": 9}, ["body.positions"]),
}


@pytest.mark.parametrize("wrapper", ["plain", "ddp", "fsdp"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_fits_is_loaded_and_the_rest_is_named(ranks, tmp_path, change, wrapper):
    old, new, unfit = CHANGES[change]
    save(net(0, **old), tmp_path)

    def load():
        model = net(1, **new)
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            wrapped = fully_shard(model)
        else:
            wrapped = tagging.wrap(model, wrapper)
        with pytest.raises(ss.SamestepError, match=rf"(?s)`{unfit[0]}`.*pass `strict=False`"):
            ss.load_weights(wrapped, tmp_path)
        assert_close(tagging.full_state(model), net(1, **new).state_dict(), 0)
        return ss.load_weights(wrapped, tmp_path, strict=False), tagging.full_state(model)

    expected = net(1, **new)
    fitting = {k: v for k, v in net(0, **old).state_dict().items() if k not in unfit}
    expected.load_state_dict(fitting, strict=False)
    for names, weights in [load()] if wrapper == "plain" else ranks(2, load):
        assert (names, names.step) == (unfit, 1)
        assert_close(weights, expected.state_dict(), 0)


@pytest.mark.parametrize("strict", [True, False])
def test_a_part_of_a_model_is_pointed_to(tmp_path, strict):
    save(net(0), tmp_path / "whole")
    save(net(0).body, tmp_path / "part")
    first, second = net(1), net(1)
    with pytest.raises(ss.SamestepError, match=r'No weight fits.*`key="net.body"`'):
        ss.load_weights(first.body, tmp_path / "whole", strict=strict)
    with pytest.raises(ss.SamestepError, match=r'`model.get_submodule\("body"\)`'):
        ss.load_weights(second, tmp_path / "part", strict=strict)
    with pytest.raises(ss.SamestepError, match=r"no part `bod`.*\['body', 'head'\]"):
        ss.load_weights(first.body, tmp_path / "whole", key="net.bod", strict=strict)
    assert ss.load_weights(first.body, tmp_path / "whole", key="net.body", strict=strict) == []
    assert_close(first.body.state_dict(), net(0).body.state_dict(), 0)


def test_a_counter_alone_is_no_fit(tmp_path):
    save(nn.BatchNorm1d(3), tmp_path)
    with pytest.raises(ss.SamestepError, match="No weight fits"):
        ss.load_weights(nn.BatchNorm1d(4), tmp_path, strict=False)


@pytest.mark.parametrize("strict", [True, False])
def test_modules_that_take_their_shapes_from_the_checkpoint(tmp_path, strict):
    old = nn.Sequential(nn.Linear(2, 3), PerChannelMinMaxObserver())
    old(torch.randn(4, 2))
    save(old, tmp_path)
    new = nn.Sequential(nn.LazyLinear(3), PerChannelMinMaxObserver())
    assert ss.load_weights(new, tmp_path, strict=strict) == []
    assert_close(new.state_dict(), old.state_dict(), 0)
