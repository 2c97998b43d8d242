"""The public parts, against the formulas of the paper."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence

import surestep as ss
from surestep.maths import FarCount, ReFER, retrace
from surestep.nets.numpy import compiled as kernels
from tests.helpers import random_rows


def brute_force_retrace(rewards, values, advantages, ratios, last_value, gamma, trace_lambda):
    """Munos et al.'s sum of weighted errors, with no recursion."""
    next_values, targets = [*values[1:], last_value], []
    for start in range(len(rewards)):
        total = values[start] + advantages[start]
        for t in range(start, len(rewards)):
            traces = [gamma * trace_lambda * min(1, ratio) for ratio in ratios[start + 1 : t + 1]]
            error = rewards[t] + gamma * next_values[t] - values[t] - advantages[t]
            total += math.prod(traces) * error
        targets.append(total)
    return targets


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor, np.ndarray.tolist])
@pytest.mark.parametrize("length", [1, 30])
def test_retrace_is_the_sum_of_weighted_errors(kind, length):
    rewards, values, advantages, logs = random_rows(4, length).astype(float)
    expected = brute_force_retrace(rewards, values, advantages, np.exp(logs), 2.0, 0.9, 0.8)
    found = retrace(*map(kind, (rewards, values, np.exp(logs))), 2.0, 0.9, 0.8, kind(advantages))
    assert isinstance(found, torch.Tensor) == (kind is torch.tensor)
    assert found.tolist() == pytest.approx(expected)


def test_the_ratio_is_the_product_over_dimensions_and_is_clamped():
    ratios = ReFER.ratios(np.log([[2, 3], [1e9, 1], [1e-9, 1]]), np.zeros((3, 2)))
    assert ratios == pytest.approx([6, math.exp(7), math.exp(-7)])


def test_near_lies_strictly_between_the_annealed_bounds():
    rules = ReFER(256, 2**18)
    assert rules.near([0.2, 0.21, 4.9, 5, np.nan]).tolist() == [False, True, True, False, False]
    rules.steps = 2_000_000
    assert (rules.c_max, rules.annealing) == pytest.approx((3, 0.5))


def test_beta_rises_within_the_tolerance_and_falls_beyond_it():
    rules = ReFER(batch_size=100, replay_size=1000)
    for _ in range(50):
        rules.update(0.1)
    risen = 1 - (1 - 1e-4) * 0.99**50
    assert rules.beta == pytest.approx(risen)
    rules.update(0.1001)
    assert (rules.beta, rules.steps) == (pytest.approx(0.99 * risen), 51)


def test_without_a_clip_it_is_plain_replay():
    rules = ReFER(1, 1, ratio_clip=0)
    rules.update(1.0)
    assert (rules.beta, rules.c_max) == (1, math.inf)
    assert rules.loss([1.0, 3.0], [9.0, 9.0], [1e-9, 1e9]) == 2


def test_a_far_samples_only_gradient_in_the_public_loss_is_the_kls():
    rules, means = ReFER(2, 100, beta=0.75), torch.tensor([[0.1], [3.0]], requires_grad=True)
    policy, behaviour, actions = Normal(means, 1), Normal(torch.zeros(2, 1), 1), torch.zeros(2, 1)
    ratios = rules.ratios(policy.log_prob(actions), behaviour.log_prob(actions))
    rules.loss(10 * means[:, 0], kl_divergence(behaviour, policy), ratios).backward()
    assert means.grad[:, 0].tolist() == pytest.approx([(7.5 + 0.025) / 2, 0.75 / 2])


@given(st.lists(st.lists(st.tuples(st.integers(0, 7), st.booleans()), min_size=1)))
def test_the_far_count_follows_rows_that_come_twice(minibatches):
    counter, latest = FarCount(8), {}
    for minibatch in minibatches:
        counter.record(*zip(*minibatch, strict=True))
        latest |= dict(minibatch)
        assert counter.count == sum(latest.values())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ReFER(256, 0), "replay_size must be a number, at least 1"),
        (lambda: ReFER(1, 1, far_tolerance=10), "far_tolerance must be a number, from 0 to 1"),
        (lambda: ReFER(1, 1).loss(np.ones((3, 1)), np.ones(3), np.ones(3)), r"losses \(3, 1\)"),
        (lambda: ReFER.ratios(np.ones((3, 1)), np.ones(3)), "one shape"),
        (lambda: retrace(np.ones(3), np.ones(4), np.ones(3)), "one number for each step"),
    ],
)
def test_mistakes_are_named(mistake, words):
    with pytest.raises(ss.InputError, match=words):
        mistake()


def test_the_compiled_tanh_is_as_exact_as_float32():
    values = np.r_[np.linspace(-12, 12, 100_001), 1e30, -np.inf].astype(np.float32)[None]
    expected = np.tanh(values.astype(float))
    kernels.activate(values, np.zeros(values.size, np.float32), kernels.TANH)
    assert abs(values - expected).max() < 3e-7
