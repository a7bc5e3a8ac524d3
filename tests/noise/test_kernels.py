"""The keyed kernels draw what torch's do, and draw it well."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep.noise import compat, counters, fused, kernels
from samestep.noise.draws import Rows
from samestep.noise.recording import Recording
from samestep.noise.rules import Rule, Rules, Tie
from samestep.rng.keys import Purpose, keys

SHAPE = (8, 50, 100)
SIZE = math.prod(SHAPE)
# A correlation or a share that is this many standard errors out has a chance of 1 in 10^6.
SIGMAS = 4.9


class ByFirstAxis(Recording):
    def _apply(self, call, shape):
        return self._key(call, Rule(Tie.AXIS, (-len(shape),)), shape)


def keyed(draw, positions=range(8), seed=0, step=1, stock_seed=0):
    kernels.install()
    torch.manual_seed(stock_seed)
    with ByFirstAxis(Rules(), Rows(seed, Purpose.MODEL, step, 1, np.array(positions), None), ()):
        return draw()


def full(value, dtype=torch.float64):
    return torch.full(SHAPE, value, dtype=dtype)


def into(function, *arguments):
    return function(*arguments, out=torch.empty(0, dtype=torch.float64))


WEIGHTS = torch.tensor([0.1, 0.0, 3.0, 1.0, 0.5]).expand(8000, 5)
DRAWS = {
    "rand": lambda: torch.rand(SHAPE),
    "rand, float16": lambda: torch.rand(SHAPE, dtype=torch.float16),
    "rand, complex": lambda: torch.rand(SHAPE, dtype=torch.complex64),
    "rand_like": lambda: torch.rand_like(full(0).transpose(1, 2)),
    "uniform_": lambda: full(0).uniform_(-2, 5),
    "randn": lambda: torch.randn(SHAPE),
    "randn, bfloat16": lambda: torch.randn(SHAPE, dtype=torch.bfloat16),
    "randn, complex": lambda: torch.randn(SHAPE, dtype=torch.complex128),
    "normal_": lambda: full(0).normal_(2, 3),
    "normal of means": lambda: torch.normal(full(2), 3),
    "normal of deviations": lambda: into(torch.normal, 2, full(3)),
    "normal of both": lambda: torch.normal(full(2)[..., :1], full(3)),
    "normal of a size": lambda: torch.normal(2, 3, SHAPE),
    "randint": lambda: torch.randint(-3, 7, SHAPE),
    "randint_like": lambda: torch.randint_like(full(0), 1000),
    "random_": lambda: full(0, torch.int64).random_(),
    "random_, all of int64": lambda: full(0, torch.int64).random_(-(2**63), None),
    "random_, uint8": lambda: full(0, torch.uint8).random_(),
    "random_, bool": lambda: full(0, torch.bool).random_(),
    "bernoulli": lambda: torch.bernoulli(full(0.3)),
    "bernoulli of a number": lambda: torch.bernoulli(full(0), 0.3),
    "bernoulli_ of a tensor": lambda: full(0).bernoulli_(torch.linspace(0, 1, 100)),
    "exponential_": lambda: full(0).exponential_(3),
    "geometric_": lambda: full(0).geometric_(0.2),
    "log_normal_": lambda: full(0).log_normal_(1, 0.5),
    "cauchy_": lambda: full(0).cauchy_(1, 2),
    "dropout": lambda: F.dropout(full(1), 0.1),
    "native_dropout": lambda: torch.native_dropout(full(1), 0.1, True)[0],
    "alpha_dropout": lambda: F.alpha_dropout(full(1), 0.2, True),
    "rrelu": lambda: F.rrelu(full(-1), training=True),
    "rrelu, in place": lambda: F.rrelu(full(-1), training=True, inplace=True),
    "multinomial": lambda: torch.multinomial(WEIGHTS, 1),
    "multinomial, with replacement": lambda: torch.multinomial(WEIGHTS, 7, True),
    "multinomial, the second of three": lambda: torch.multinomial(WEIGHTS, 3)[:, 1],
    "dirichlet": lambda: torch.distributions.Dirichlet(WEIGHTS + 0.1).sample()[:, 3],
    **{f"gamma {a}": lambda a=a: torch._standard_gamma(full(a)) for a in (0.05, 1, 40)},
    **{f"poisson {a}": lambda a=a: torch.poisson(full(a)[:, :9]) for a in (0, 0.01, 4, 1e4)},
    **{
        f"binomial {n}": lambda n=n: torch.binomial(full(n)[:, :9], full(0.3)[:, :9])
        for n in (0, 1, 6, 200)
    },
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_keyed_draw_has_torchs_distribution_and_ignores_its_generator(name):
    own = keyed(DRAWS[name])
    assert keyed(DRAWS[name], stock_seed=1).equal(own)
    stock = DRAWS[name]()
    assert (own.dtype, own.shape, own.stride()) == (stock.dtype, stock.shape, stock.stride())
    first, second = (
        np.sort((torch.view_as_real(t) if t.is_complex() else t).double().numpy(), None)
        for t in (own, stock)
    )
    # Kolmogorov and Smirnov, at a chance of 1 in 10^6.
    points = np.concatenate([first, second])
    points = points + 1e-12 * np.abs(points)
    gap = np.abs(first.searchsorted(points, "right") - second.searchsorted(points, "right")).max()
    assert gap / len(first) < 2.7 * math.sqrt(2 / len(first))


@pytest.mark.parametrize("rate", [1e-3, 0.1, 0.5, 0.9])
def test_dropout_keeps_its_share(rate):
    kept = keyed(lambda: F.dropout(torch.ones(8, 500, 500), rate)) > 0
    for share, size in [(kept.double().mean(), kept.numel()), (kept.double().mean((0, 1)), 4000)]:
        spread = math.sqrt(rate * (1 - rate) / size)
        assert (share - (1 - rate)).abs().max() < SIGMAS * spread + 1 / size


def correlation(first, second):
    both = torch.stack([first.flatten(), second.flatten()]).double()
    return abs(float(torch.corrcoef(both)[0, 1])) * math.sqrt(first.numel())


@pytest.mark.parametrize("name", ["dropout", "randn"])
def test_samples_layers_steps_and_seeds_are_independent(name):
    draw = DRAWS[name]
    first, second = keyed(lambda: [draw() for _ in range(2)])
    others = [second, keyed(draw, step=2), keyed(draw, seed=1), keyed(draw, range(8, 16))]
    assert max(correlation(first, other) for other in others) < SIGMAS
    assert max(correlation(*pair) for pair in itertools.combinations(first, 2)) < SIGMAS
    for axis, shift in itertools.product((1, 2), (1, 2, 16, 32)):
        assert correlation(first, first.roll(shift, axis)) < SIGMAS


def test_a_masks_lines_and_columns_look_like_coin_flips():
    """Any structure would show among the singular values, or in the parity of rectangles."""
    signs = keyed(lambda: F.dropout(torch.ones(8, 64, 512), 0.5)).flatten(0, 1) - 1
    assert torch.linalg.matrix_norm(signs, 2) < 2.05 * math.sqrt(512)
    rectangles = signs[::2, ::2] * signs[1::2, ::2] * signs[::2, 1::2] * signs[1::2, 1::2]
    assert rectangles.mean().abs() * math.sqrt(rectangles.numel()) < SIGMAS


def test_two_layers_of_one_model_draw_apart():
    model = nn.ModuleList([nn.Dropout(), nn.Dropout()])
    assert correlation(*keyed(lambda: [layer(full(1)) for layer in model])) < SIGMAS


def test_the_mixer_is_that_of_the_keys():
    numbers = np.arange(5)
    start = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(7)
    mixed = counters.mix(torch.from_numpy(start.view(np.int64)))
    assert mixed.numpy().view(np.uint64).tolist() == keys(7, numbers).tolist()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: full(0).bernoulli_(1.5),
        lambda: torch.bernoulli(full(1.5)),
        lambda: full(0).uniform_(2, 1),
        lambda: full(0, torch.int64).normal_(),
        lambda: torch.normal(full(0), full(-1)),
        lambda: full(0, torch.uint8).random_(0, 300),
        lambda: full(0).exponential_(-1),
        lambda: torch.multinomial(WEIGHTS - 1, 1),
        lambda: torch.multinomial(WEIGHTS * math.nan, 1),
        lambda: torch.multinomial(WEIGHTS, 6),
        lambda: torch.poisson(full(-1)),
    ],
)
def test_what_torch_refuses_is_refused(draw):
    for call in (draw, lambda: keyed(draw)):
        with pytest.raises((RuntimeError, NotImplementedError)):
            call()


def test_outside_a_pass_torch_draws_as_ever():
    kernels.install()
    torch.manual_seed(3)
    assert torch.rand(40).equal(torch.rand(40, generator=torch.Generator().manual_seed(3)))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 3, dropout=1e-30, bidirectional=True, proj_size=2),
        lambda: nn.GRU(3, 4, 2, dropout=1e-30, bias=False, batch_first=True),
        lambda: nn.RNN(3, 4, 2, dropout=1e-30, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_gives_what_it_does_in_one_call(make, is_packed):
    fused.install(torch.device("cpu"))
    layer, inputs = make().double(), torch.randn(8, 8, 3, dtype=torch.float64)
    if is_packed:
        inputs = nn.utils.rnn.pack_padded_sequence(inputs, [2, 8, 1, 5, 5, 7, 3, 4], False, False)
    (own, own_end), (stock, stock_end) = keyed(lambda: layer(inputs)), layer(inputs)
    torch.testing.assert_close((own.data, own_end), (stock.data, stock_end), rtol=0, atol=1e-14)


def test_only_the_compiler_counts_as_compiling():
    found = []

    def backend(graph, _):
        found.append(compat.is_compiling())
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (found, compat.is_compiling()) == ([True], False)


def test_the_values_that_checkpoints_resume_into():
    """Of a module's mask, and of a draw outside any, in two rows at positions 3 and 7."""
    seen = []

    def loss(batch):
        seen.append(
            (model(torch.ones(len(batch), 12)).sign(), torch.randint(1000, (len(batch), 3)))
        )
        return ss.Mean(layer(batch))

    model, layer = both = nn.ModuleList([nn.Dropout(), nn.Linear(1, 1)])
    learner = ss.Learner(both, torch.optim.SGD(both.parameters(), 0.1))
    plan = ss.Plan(8, batch_size=8, steps=2, seed=5)
    with ss.Run(plan, torch.ones(8, 1), state={"net": learner}, progress=False) as run:
        for step in run:
            step.update(learner, loss)
    assert [each[[3, 7]].int().tolist() for each in seen[-1]] == [
        [[1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 1, 0, 0, 1, 1, 1, 0, 1]],
        [[733, 58, 93], [668, 384, 568]],
    ]
