"""An evaluation of a model whose rotary frequencies follow the longest row."""

import pytest
import torch

import samestep as ss
from tests.packing.support import by_token, lengths_of, pad, samples, token_losses
from tests.packing.test_run import LONG_ROPE, with_rope

ROPES = [LONG_ROPE, {"rope_type": "dynamic"}]


def evaluate(model, data, **options):
    return ss.evaluate(model, data, lambda b: by_token(model, b), collate=pad, **options)["loss"]


@torch.no_grad()
def each_alone(rope, threshold, data):
    """With a new model for each, since dynamic scaling remembers the longest so far."""
    found = [token_losses(with_rope(rope, threshold).eval(), pad([each])) for each in data]
    return float(sum(losses.sum() for losses, _ in found) / sum(mask.sum() for _, mask in found))


@pytest.mark.parametrize("rope", ROPES)
def test_it_stops_with_a_fix_that_is_right(rope):
    data = samples()[:12]
    with pytest.raises(ss.SamestepError, match=r"rotary frequencies.*`micro_batch=1`"):
        evaluate(with_rope(rope, 6), data, micro_batch=4)
    expected = pytest.approx(each_alone(rope, 6, data), abs=1e-12)
    assert evaluate(with_rope(rope, 6), data, micro_batch=1) == expected
    accept = ["padding", "side effect"]
    assert evaluate(with_rope(rope, 6), data, micro_batch=4, accept=accept) != expected


@pytest.mark.parametrize(("threshold", "shortest"), [(20, 1), (4, 5)])
def test_samples_on_one_side_of_the_threshold_go_together(threshold, shortest):
    data = [each for each in samples()[:12] if len(each["input_ids"]) >= shortest]
    found = evaluate(with_rope(LONG_ROPE, threshold), data, micro_batch=4, lengths=lengths_of(data))
    assert found == pytest.approx(each_alone(LONG_ROPE, threshold, data), abs=1e-6)
