import pytest

from samestep.cli import scaling


def test_sgd_gives_the_imagenet_recipe_of_goyal_et_al():
    assert scaling.sgd(8192 / 256, 0.1).values == pytest.approx({"lr": 3.2})


def test_adam_scales_all_four_settings():
    values = scaling.adam(4, 1e-3, 0.9, 0.999, 1e-8).values
    expected = {"lr": 2e-3, "beta1": 0.6, "beta2": 0.996, "eps": 5e-9}
    assert values == pytest.approx(expected, rel=1e-12, abs=0)
    back = scaling.adam(1 / 4, *values.values()).values
    assert list(back.values()) == pytest.approx([1e-3, 0.9, 0.999, 1e-8], rel=1e-12, abs=0)


@pytest.mark.parametrize("factor", [10, 16])
def test_adam_gives_no_beta_outside_its_range(factor):
    rule = scaling.adam(factor, 1e-3, 0.9, 0.999, 1e-8)
    assert rule.values["beta1"] is None
    assert rule.values["beta2"] == pytest.approx(1 - factor / 1000)
    assert "k below 10" in rule.limits


def test_the_same_batch_changes_nothing():
    assert list(scaling.adam(1, 1e-3, 0.0, 0.99, 1e-8).values.values()) == [1e-3, 0.0, 0.99, 1e-8]


def test_one_scaled_ema_step_moves_as_far_as_the_small_steps_that_it_replaces():
    average, weights = 5.0, 1.0
    for _ in range(8):
        average = 0.99 * average + 0.01 * weights
    decay = scaling.ema(8, 0.99).values["decay"]
    assert decay * 5.0 + (1 - decay) * weights == pytest.approx(average, rel=1e-12)
