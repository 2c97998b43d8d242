"""`surestep.maths`, as someone with training code of their own uses it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as td

import surestep as ss
from surestep import maths


@given(
    seed=st.integers(0, 99), gamma=st.floats(0, 1), lam=st.floats(0, 1), as_tensors=st.booleans()
)
def test_gae_equals_a_backward_loop(seed, gamma, lam, as_tensors):
    random = np.random.default_rng(seed)
    rewards, values, next_values = random.normal(size=(3, 9, 2))
    terminated, truncated = random.random((2, 9, 2)) < 0.2
    expected = np.zeros((10, 2))
    for t in reversed(range(9)):
        error = rewards[t] + gamma * next_values[t] * ~terminated[t] - values[t]
        expected[t] = error + gamma * lam * expected[t + 1] * ~(terminated[t] | truncated[t])
    given = [rewards, values, next_values, terminated.astype(float), truncated]
    found = maths.gae(*map(torch.tensor if as_tensors else np.array, given), gamma, lam)
    assert isinstance(found, torch.Tensor) == as_tensors
    np.testing.assert_allclose(found, expected[:9], atol=1e-10)


def test_gae_refuses_shapes_that_would_broadcast():
    with pytest.raises(ss.InputError, match=r"got \(3,\), \(3, 1\)"):
        maths.gae(np.ones(3), np.ones((3, 1)), *np.zeros((3, 3)))


def test_the_fisher_product_of_a_linear_gaussian_is_its_closed_form():
    states = torch.tensor([[1.0, 2], [3, -1], [0, 1]])
    weight, log_std, unused = (torch.nn.Parameter(torch.full((n,), 0.5)) for n in (2, 1, 1))
    product = maths.fisher_product(
        lambda: td.Normal(states @ weight, log_std.exp()), [weight, log_std, unused]
    )
    expected = torch.block_diag(states.T @ states / 3 / np.e, torch.tensor(2.0), torch.tensor(0.0))
    np.testing.assert_allclose(torch.stack(list(map(product, torch.eye(4)))), expected, atol=1e-6)
    solution = maths.conjugate_gradient(product, torch.tensor([1.0, 1, 1, 0]), 10)
    np.testing.assert_allclose(expected @ solution, [1, 1, 1, 0], atol=1e-5)


@pytest.fixture
def problem():
    """Its std is a bare parameter, which a long step makes negative."""
    generator = torch.Generator().manual_seed(0)
    mean, std = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.ones(2))
    actions = torch.randn(200, 2, generator=generator)
    advantages = -(actions - 1).square().sum(1)
    return (
        lambda: td.Normal(mean.expand(200, 2), std),
        [mean, std],
        actions,
        advantages - advantages.mean(),
    )


@pytest.mark.parametrize("max_kl", [0.01, 20])
def test_an_update_moves_the_parameters_within_the_limit(problem, max_kl):
    step = maths.trpo_update(*problem, maths.TrustRegion(max_kl))
    mean, std = problem[1]
    kl = td.kl_divergence(td.Normal(0, 1), td.Normal(mean, std)).sum().item()
    assert step.accepted
    assert 0.005 < kl == pytest.approx(step.kl, rel=1e-3)
    assert kl <= max_kl
    assert (mean > 0).all()
    assert (std < 1).all()


def test_a_rejected_update_changes_no_bit(problem):
    step = maths.trpo_update(*problem, maths.TrustRegion(50, max_backtracks=1))
    assert step.rejection is maths.Rejection.NOT_FINITE
    assert [each.tolist() for each in problem[1]] == [[0, 0], [1, 1]]


def test_mistakes_that_would_pass_silently_are_named(problem):
    policy, parameters, actions, advantages = problem
    for arguments, words in (
        ((policy, parameters, actions, advantages[:, None]), r"advantages of shape \(200,\)"),
        ((policy, parameters, actions[:, :1], advantages), r"actions of shape \(200, 2\)"),
        ((policy, iter([]), actions, advantages), "parameters is empty"),
        ((lambda: actions, parameters, actions, advantages), "must return a Distribution"),
        ((lambda: td.Normal(policy().rsample(), 1), parameters, actions, advantages), "dropout"),
    ):
        with pytest.raises(ss.InputError, match=words):
            maths.trpo_update(*arguments)


def test_whole_number_values_give_fractional_advantages():
    zeros = torch.tensor([0, 0])
    assert maths.gae(torch.tensor([0.5, 0.5]), zeros, zeros, zeros, zeros, 1, 1).tolist() == [
        1,
        0.5,
    ]


def test_an_update_takes_arrays_and_checks_its_region():
    logits = torch.zeros(2, requires_grad=True)
    arguments = lambda: torch.distributions.Categorical(logits=logits.expand(2, 2)), [logits]
    data = np.array([0, 1]), np.array([1.0, -1.0])
    assert maths.trpo_update(*arguments, *data).accepted
    for region in (0.01, maths.TrustRegion(max_kl=-1)):
        with pytest.raises(ss.InputError, match="max_kl"):
            maths.trpo_update(*arguments, *data, region)
