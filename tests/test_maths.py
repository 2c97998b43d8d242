import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from surestep.maths.returns import gae
from surestep.maths.statistics import RunningMeanStd, explained_variance, standardized

LENGTHS = st.lists(st.integers(1, 20), min_size=1, max_size=6)


@given(lengths=LENGTHS, gamma=st.floats(0, 1), lam=st.floats(0, 1), seed=st.integers(0, 99))
def test_advantages_equal_a_brute_force_sum(lengths, gamma, lam, seed):
    random = np.random.default_rng(seed)
    rewards, values = random.normal(size=(2, sum(lengths)))
    bootstraps, stops = random.normal(size=len(lengths)), np.cumsum(lengths)
    expected = []
    for stop, length, bootstrap in zip(stops, lengths, bootstraps, strict=True):
        r, v = rewards[stop - length : stop], [*values[stop - length : stop], bootstrap]
        errors = [r[t] + gamma * v[t + 1] - v[t] for t in range(length)]
        for t in range(length):
            expected.append(sum((gamma * lam) ** k * errors[t + k] for k in range(length - t)))
    next_values, is_last = np.roll(values, -1), np.isin(np.arange(len(values)), stops - 1)
    next_values[is_last] = bootstraps
    found = gae(rewards, values, next_values, np.zeros_like(is_last), is_last, gamma, lam)
    np.testing.assert_allclose(found, expected, atol=1e-10)


@given(lengths=LENGTHS)
def test_running_moments_equal_those_of_all_the_rows(lengths):
    rows = 1e6 + np.random.default_rng(0).normal(size=(sum(lengths), 2))
    moments = RunningMeanStd.empty(2)
    for chunk in np.split(rows, np.cumsum(lengths)[:-1]):
        moments = moments.including(chunk)
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, rows.var(0), atol=1e-8)


def test_advantages_are_standardised_at_any_scale_but_rounding_is_no_signal():
    np.testing.assert_allclose(standardized(np.array([1e-20, 3e-20])), [-1, 1])
    assert standardized(np.array([0.1 + 0.2, 0.3, 0.3])).tolist() == [0, 0, 0]
    assert standardized(1 + np.finfo(np.float32).eps * np.arange(8)).tolist() == [0] * 8


def test_explained_variance_runs_from_constant_to_perfect():
    targets = np.array([0.0, 2.0])
    assert [explained_variance(share * targets, targets) for share in (0, 0.5, 1)] == [0, 0.75, 1]
    assert explained_variance(targets, np.ones(2)) is None
