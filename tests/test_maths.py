import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, Normal, kl_divergence

from surestep.maths import distributions
from surestep.maths.moments import Moments
from surestep.maths.returns import explained_variance, generalized_advantages, standardized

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
    found = generalized_advantages(rewards, values, stops - 1, bootstraps, gamma, lam)
    np.testing.assert_allclose(found, expected, atol=1e-10)


@given(lengths=LENGTHS)
def test_running_moments_equal_those_of_all_the_rows(lengths):
    rows = 1e6 + np.random.default_rng(0).normal(size=(sum(lengths), 2))
    moments = Moments.empty(2)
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


def torch_parts(family, parameters):
    """The same distribution from torch: each independent part, and its columns of an action."""
    if isinstance(family, distributions.Gaussian):
        mean, log_std = parameters.chunk(2, dim=-1)
        return [(Independent(Normal(mean, log_std.exp()), 1), slice(None))]
    counts = [part.parameter_size for part in getattr(family, "parts", [family])]
    groups = parameters.split(counts, dim=-1)
    return [(Categorical(logits=logits), column) for column, logits in enumerate(groups)]


def torch_kl(family, old, new):
    pairs = zip(torch_parts(family, old), torch_parts(family, new), strict=True)
    return sum(kl_divergence(before, after) for (before, _), (after, _) in pairs)


def torch_log_prob(family, parameters, actions):
    return sum(part.log_prob(actions[:, own]) for part, own in torch_parts(family, parameters))


FAMILIES = {
    "gaussian 1": distributions.Gaussian(1),
    "gaussian 17": distributions.Gaussian(17),
    "categorical": distributions.Categorical(4),
    "product": distributions.Product([distributions.Categorical(n) for n in (3, 1, 2)]),
}


@pytest.mark.parametrize("kind", [np.array, torch.tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_formula_matches_torch_distributions(family, kind):
    random = np.random.default_rng(0)
    old, new, tangent = random.normal(size=(3, 5, family.parameter_size))
    actions = family.sample(old, family.noise(random, 5)).astype(float)
    fixed, free = torch.tensor(old), torch.tensor(old, requires_grad=True)
    log_prob = torch_log_prob(family, free, torch.tensor(actions))
    hessian = torch.autograd.functional.hessian(lambda p: torch_kl(family, fixed, p).sum(), fixed)
    pairs = [
        (family.log_prob(kind(old), kind(actions)), log_prob.detach()),
        (family.score(kind(old), kind(actions)), torch.autograd.grad(log_prob.sum(), free)[0]),
        (family.kl(kind(old), kind(new)), torch_kl(family, fixed, torch.tensor(new))),
        (family.entropy(kind(old)), sum(part.entropy() for part, _ in torch_parts(family, fixed))),
        (family.fisher(kind(old))(kind(tangent)), np.tensordot(hessian, tangent)),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_samples_follow_their_distributions():
    random, rows = np.random.default_rng(0), 40_000
    choice, normal = distributions.Categorical(3), distributions.Gaussian(1)
    picks = choice.sample(np.log(np.tile([0.1, 0.2, 0.7], (rows, 1))), choice.noise(random, rows))
    np.testing.assert_allclose(np.bincount(picks[:, 0]) / rows, [0.1, 0.2, 0.7], atol=0.01)
    draws = normal.sample(np.tile([3, np.log(0.5)], (rows, 1)), normal.noise(random, rows))
    assert (draws.mean(), draws.std()) == pytest.approx((3, 0.5), abs=0.01)
