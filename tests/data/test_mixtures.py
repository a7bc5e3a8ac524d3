"""Mixtures, against shares that are added up sample by sample."""

import hashlib
import json
import tracemalloc
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep import Plan, SamestepError
from samestep.data import mixture
from samestep.data.changes import plan_changes
from samestep.data.mixer import TokenMixer, read_mix
from samestep.data.plan import StepSamples, membership, spec_of
from tests.data.test_plan import all_steps, ragged, seeded
from tests.data.test_ramps import at, stages_of

WEIGHTS = st.sampled_from([0, 1e-9, 1e-4, 0.002, 0.03, 0.3, 1 / 3, 1, 7])


def sources_of(sizes, indices):
    return np.searchsorted(np.cumsum(sizes), indices, "right")


def worst_gap(sizes, mix, steps, lengths=None):
    """The furthest that any source is from its share, after any sample."""
    indices = np.concatenate(steps)
    sources = sources_of(sizes, indices)
    amounts = np.ones(len(indices)) if lengths is None else np.asarray(lengths)[indices]
    weights = np.array([at(mix, number) for number in range(1, len(steps) + 1)], float)
    shares = weights / weights.sum(1, keepdims=True)
    numbers = np.repeat(np.arange(len(steps)), list(map(len, steps)))
    assert shares[numbers, sources].all()
    return max(
        abs(np.cumsum(amounts * (shares[numbers, source] - (sources == source)))).max()
        for source in range(len(sizes))
    )


def assert_whole_passes(sizes, steps):
    indices = np.concatenate(steps)
    sources = sources_of(sizes, indices)
    for source, size in enumerate(sizes):
        own = indices[sources == source].tolist()
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


@st.composite
def mixtures(draw):
    sizes = draw(st.lists(st.integers(1, 40), min_size=1, max_size=7))
    weights = st.lists(WEIGHTS, min_size=len(sizes), max_size=len(sizes)).filter(any)
    return {"size": sizes, "mix": draw(stages_of(weights)), "steps": 16}


@settings(seeded, max_examples=60)
@given(mixtures(), stages_of(st.sampled_from([1, 3, 32, 700])))
def test_counts_stay_within_two_samples_of_the_shares(options, ramp):
    plan, sizes = Plan(batch_size=ramp, **options), options["size"]
    steps = all_steps(plan)
    assert list(map(len, steps)) == [at(ramp, number) for number in range(1, 17)]
    assert worst_gap(sizes, options["mix"], steps) < 2
    assert_whole_passes(sizes, steps)
    fresh = Plan(batch_size=ramp, **options)
    for number in (16, 3, 9):
        assert fresh.samples(number) == steps[number - 1]
        counts = np.bincount(sources_of(sizes, np.concatenate(steps[:number])), None, len(sizes))
        assert [each["samples"] for each in spec_of(fresh).seen.sources(number)] == counts.tolist()
        assert fresh.samples_seen(number) == counts.sum()


HARD = {
    "one large, many equal": lambda n, _: np.r_[10 * n, np.ones(n - 1)],
    "half in one": lambda n, _: np.r_[n, np.ones(n - 1)],
    "classes": lambda n, random: random.choice([1, 7, 50, 300, 1e4], n),
    "eight decades": lambda n, random: 10 ** (-8 * random.rand(n)),
    "half at rest": lambda n, random: random.rand(n) * (random.rand(n) < 0.5),
}


@pytest.mark.parametrize("stages", [1, 3, 40])
@pytest.mark.parametrize("kind", HARD)
def test_many_sources(kind, stages):
    """Sorting by ideal places, or taking the most owed, is further off for some of these."""
    random, sizes = np.random.RandomState(stages), [13] * 100
    mix = {
        1 + n * (40 // stages): random.permutation(HARD[kind](100, random)) for n in range(stages)
    }
    steps = all_steps(Plan(sizes, mix=mix, batch_size=601, steps=40))
    assert worst_gap(sizes, mix, steps) < 1.6
    assert_whole_passes(sizes, steps)


def exact_gap(mix, sources):
    """As `worst_gap`, in fractions, for steps of one sample."""
    owed, worst = Counter(), 0
    for number, chosen in enumerate(sources, 1):
        weights = at(mix, number)
        assert weights[chosen]
        owed.update({n: Fraction(each, sum(weights)) for n, each in enumerate(weights) if each})
        owed[chosen] -= 1
        worst = max(worst, *map(abs, owed.values()))
    return worst


def single_samples(mix, steps):
    return Plan([1] * len(mix[1]), mix=mix, batch_size=1, steps=steps)


def contrived(keeps_those_that_gave, first=1):
    """From step `first`, each stage keeps the half that the order has left furthest off."""
    kept, mix = set(range(64)), {1: [1] * 64}
    while len(kept) > 1:
        mix[first] = [int(n in kept) for n in range(64)]
        stop = first + len(kept) // 2
        gave = set(np.concatenate(all_steps(single_samples(mix, stop - 1))[first - 1 :]))
        kept, first = kept & gave if keeps_those_that_gave else kept - gave, stop
    return mix | {first: [1 + n % 7 for n in range(64)]}


@pytest.mark.parametrize("keeps_those_that_gave", [False, True])
def test_stages_that_are_built_against_the_order(keeps_those_that_gave):
    """Each would add half a sample to the gap of an order that does not look ahead."""
    mix = contrived(keeps_those_that_gave)
    assert exact_gap(mix, np.concatenate(all_steps(single_samples(mix, 200)))) < 2


def test_pairs_of_sources_that_are_equally_far_off():
    """The carpool problem: this takes any order that does not look ahead as far as one likes."""
    mix, owed = {}, np.zeros(10, int)
    while pairs := [(a, b) for a in range(10) for b in range(a) if owed[a] == owed[b]]:
        mix[len(mix) + 1] = [int(n in pairs[0]) for n in range(10)]
        owed[list(pairs[0])] += 1, -1
    assert abs(owed).max() / 2 > 2
    assert exact_gap(mix, np.concatenate(all_steps(single_samples(mix, len(mix) + 9)))) < 2


def test_long_stages_after_ones_that_it_looks_ahead_to():
    mix, random = contrived(False), np.random.RandomState(0)
    for nth, kind in enumerate(HARD):
        mix[100 + 2500 * nth] = random.permutation(HARD[kind](64, random))
    plan = single_samples(mix, 13_000)
    assert membership(spec_of(plan))["looks_ahead"][0] < 100
    assert worst_gap([1] * 64, mix, steps := all_steps(plan)) < 2
    assert single_samples(mix, 13_000).samples(9_999) == steps[9_998]


def test_looking_ahead_leaves_no_debt_to_common_sources_that_rare_ones_could_not_settle():
    mix = {1: [1] * 200, 181: [1e-7] * 180 + [1] * 20}
    assert "looks_ahead" in membership(spec_of(plan := single_samples(mix, 1500)))
    assert worst_gap([1] * 200, mix, all_steps(plan)) < 1.2


@pytest.mark.parametrize("sources", [3, 10, 100, 300])
def test_ordinary_stages_need_no_looking_ahead(sources):
    random = np.random.RandomState(sources)
    weights = [np.ones(sources), *(kind(sources, random) + 1e-9 for kind in HARD.values())]
    mix = {1 + 777 * nth: each for nth, each in enumerate(weights * 2)}
    plan = Plan([9] * sources, mix=mix, batch_size=37, steps=10_000)
    assert "looks_ahead" not in membership(spec_of(plan))
    for first in range(2, 110, 7):  # Equal sources are always partly ahead and partly behind.
        mix = {1: [1] * sources + [0], first: [1] * sources + [1e-3]}
        assert "looks_ahead" not in membership(spec_of(single_samples(mix, 200)))


def test_a_resume_is_refused_only_if_looking_ahead_reaches_its_steps():
    mix = contrived(False, first=129)
    few = {first: mix[first] for first in sorted(mix)[:4]}
    old, new = (single_samples(each, 200) for each in (few, mix))
    first = min(membership(spec_of(plan))["looks_ahead"][0] for plan in (old, new))
    assert 128 < first < max(few)
    assert all_steps(old)[: first - 1] == all_steps(new)[: first - 1]
    assert old.samples(first) != new.samples(first)
    for before, after in [(old, new), (new, old)]:
        saved = json.loads(json.dumps(membership(spec_of(before))))
        assert not plan_changes(saved, spec_of(before), 190, "")
        assert not plan_changes(saved, spec_of(after), first - 1, "")
        [line] = plan_changes(saved, spec_of(after), first, "")
        assert f"change the order from step {first} on" in line


def test_stages_of_one_step_do_not_starve_a_small_source():
    mix = {number: [1 + number % 2, 2, 0.01] for number in range(1, 400)}
    assert worst_gap([5] * 3, mix, all_steps(Plan([5] * 3, mix=mix, batch_size=5, steps=400))) < 1


def test_a_billion_samples_of_a_thousand_sources_take_constant_memory():
    weights = 1 / np.arange(1, 1001) ** 1.5
    tracemalloc.start()
    plan = Plan([10**6] * 1000, mix=weights, batch_size=1000, steps=10**6)
    samples = plan.samples(10**6)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
    before, after = (
        np.array([each["samples"] for each in spec_of(plan).seen.sources(number)])
        for number in (10**6 - 1, 10**6)
    )
    assert abs(after - 10**9 * weights / weights.sum()).max() < 2
    assert np.array_equal(after - before, np.bincount(np.array(samples) // 10**6, None, 1000))


@settings(seeded, max_examples=30)
@given(mixtures(), stages_of(st.sampled_from([200, 333, 1000])))
def test_under_a_token_budget_shares_are_of_tokens(options, ramp):
    sizes = options["size"]
    lengths = np.concatenate([ragged(size, n) // 3**n + 1 for n, size in enumerate(sizes)]).clip(
        1, 200
    )
    options |= {"batch_tokens": ramp, "lengths": lengths}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mixture, "_BETWEEN_MARKS", 2000)
        steps = all_steps(Plan(**options))
        patch.setattr(mixture, "_BETWEEN_MARKS", 40)  # Where the marks lie changes nothing.
        plan = Plan(**options)
        for number in (16, 3, 9):
            seen = np.concatenate(steps[:number])
            assert plan.samples(number) == steps[number - 1]
            assert plan.samples_seen(number) == len(seen)
            assert plan.tokens_seen(number) == lengths[seen].sum()
            tokens = np.bincount(sources_of(sizes, seen), lengths[seen], len(sizes))
            assert [
                each["tokens"] for each in spec_of(plan).seen.sources(number)
            ] == tokens.tolist()
    for number, step in enumerate(steps, 1):
        assert 0 <= at(ramp, number) - lengths[step].sum() < lengths.max()
    assert worst_gap(sizes, options["mix"], steps, lengths) < 2 * lengths.max()
    assert_whole_passes(sizes, steps)


def test_a_token_mixer_goes_on_from_its_debts():
    shares = read_mix([5, 0, 1, 0.2], 4).at(1)
    unbroken, resumed = TokenMixer(shares), TokenMixer(shares)
    for length in [*ragged(500).tolist(), 10**9, 3, 4]:
        resumed = TokenMixer(shares, json.loads(json.dumps(resumed.debts)))
        source = unbroken.next_source()
        assert source == resumed.next_source()
        unbroken.take(source, length)
        resumed.take(source, length)


def test_each_pass_of_each_source_has_an_even_shuffle_of_its_own():
    plan = Plan([4, 4], mix=[1, 1], batch_size=8, steps=4800)
    pairs = [
        ([i for i in step if i < 4], [i - 4 for i in step if i > 3]) for step in all_steps(plan)
    ]
    orders = Counter(tuple(first) for first, _ in pairs)
    assert len(orders) == 24
    assert 150 < min(orders.values()) < max(orders.values()) < 250
    assert 150 < sum(first == second for first, second in pairs) < 250


def test_a_large_source_is_well_mixed():
    size = 40_003
    first, second = map(np.array, all_steps(Plan([size], mix=[1], batch_size=size, steps=2)))
    assert np.array_equal(np.sort(first), np.arange(size))
    for other in (np.arange(size), second, np.roll(first, 1), np.roll(first, 317)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.02


def test_unshuffled_sources_keep_their_order():
    plan = Plan([3, 2], mix=[2, 1], batch_size=3, steps=3, shuffle=False)
    assert list(map(sorted, all_steps(plan))) == [[0, 1, 3], [0, 2, 4], [1, 2, 3]]


def test_a_repeated_sample_has_new_noise():
    spec = spec_of(Plan([1, 2], mix=[1, 1], batch_size=5, steps=9))
    assert len({key for n in range(1, 10) for key in StepSamples(spec, n).sample_keys()}) == 45


def test_equal_shares_are_one_plan_however_they_are_written():
    forms = [[7, 3], (0.7, 1 - 0.7), np.float32([0.7, 0.3]), torch.tensor([0.7, 0.3])]
    forms += [{1: [0.7, 0.3], 4: [70, 30]}]
    sizes = [[9, 5], (9, 5), np.array([9, 5]), torch.tensor([9, 5]), [9.0, 5]]
    plans = [Plan(n, mix=mix, batch_size=5, steps=9) for n, mix in zip(sizes, forms, strict=True)]
    assert len({json.dumps([membership(spec_of(plan)), all_steps(plan)]) for plan in plans}) == 1


@pytest.mark.parametrize("budget", [{"batch_size": 300}, {"batch_tokens": 900}], ids=str)
@pytest.mark.parametrize("sources", [3, 20])
def test_a_later_stage_changes_no_earlier_step(budget, sources):
    options = {"size": [7] * sources, "lengths": ragged(7 * sources), "steps": 8, **budget}
    weights = list(range(1, sources + 1))
    old, new = Plan(mix=weights, **options), Plan(mix={1: weights, 6: weights[::-1]}, **options)
    assert all_steps(old)[:5] == all_steps(new)[:5]
    saved = json.loads(json.dumps(membership(spec_of(old))))
    assert not plan_changes(saved, spec_of(new), 5, "")
    [line] = plan_changes(saved, spec_of(new), 6, "")
    assert line.startswith("mix was")
    assert "differs at step 6" in line


def test_the_orders_are_pinned():
    """Checkpoints resume into these, so a change here breaks what users have stored."""
    assert Plan([6, 4], mix=[0.7, 0.3], batch_size=10, steps=1).samples(1) == [
        4,
        1,
        9,
        0,
        2,
        7,
        3,
        5,
        2,
        6,
    ]
    sizes, lengths = [30, 20, 6, 1], [1 + (index * index) % 23 for index in range(57)]
    mix = {1: [0.7, 0.2, 0.099, 0.001], 8: [0, 1, 1, 1e-3], 9: [5, 3, 1e-2, 1e-3]}
    plans = [
        Plan(sizes, mix=mix, steps=14, lengths=lengths, seed=7, shuffle=shuffle, **budget)
        for budget in ({"batch_size": {1: 8, 3: 900}}, {"batch_tokens": {1: 70, 3: 900}})
        for shuffle in (True, False)
    ]
    stored = [
        [all_steps(plan), StepSamples(spec_of(plan), 9).sample_keys().tolist()] for plan in plans
    ]
    weights = [10**7 // n**2 for n in range(1, 101)]
    stored.append(Plan([10**7] * 100, mix=weights, batch_size=5000, steps=10**6).samples(654_321))
    stored.append(all_steps(single_samples(contrived(False), 99)))
    assert hashlib.sha256(json.dumps(stored).encode()).hexdigest()[:16] == "25ef0dcaae5ba4ed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mix": None}, "also pass their weights as `mix`"),
        ({"size": 5}, "needs the size of each source"),
        ({"size": []}, "needs the size of each source"),
        ({"size": [3, 0]}, r"`size\[1\]` is 0, so the dataset is empty"),
        ({"size": [3, "a"]}, r"`size\[1\]` must be a whole number"),
        ({"mix": [1]}, "there are 2 source"),
        ({"mix": 0.5}, "one number for each"),
        ({"mix": ["a", "b"]}, "one number for each"),
        ({"mix": {"web": 0.7, "code": 0.3}}, "the key 'web', but a key is the first step"),
        ({"mix": {3: [1, 1]}}, "starts at step 3"),
        ({"mix": {1: [1, 1], 3: [1, -1]}}, r"`mix\[3\]\[1\]` is -1"),
        ({"mix": [1, float("nan")]}, "finite"),
        ({"mix": [0, 0]}, "Every weight of `mix` is 0"),
        ({"steps": None, "epochs": 2}, "Give its length with `steps`"),
        ({"sampling_weights": [1] * 5}, "Remove one"),
        ({"lengths": [1, 2, 3]}, "3 entries, but there are 5 samples"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(SamestepError, match=message):
        Plan(**{"size": [3, 2], "mix": [1, 1], "batch_size": 2, "steps": 1} | change)
