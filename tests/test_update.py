"""The update against references built from torch alone, on the fast and the plain path."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence

import surestep as ss
from surestep.algorithms.on_policy.critic import AdamFit
from surestep.algorithms.on_policy.trpo import PolicySurrogate
from surestep.algorithms.reward_scaling import ReturnScale
from surestep.data.batch import Ending
from surestep.maths.arrays import to_numpy
from surestep.nets.network import Inputs
from tests import worlds
from tests.helpers import agent_for, collect, random_rows, sampler_for, train, train_with_rows
from tests.test_distributions import torch_kl, torch_log_prob

PATHS = pytest.mark.parametrize("fast", [True, False], ids=["fast", "autograd"])
ENVS = {
    "box": worlds.Drift,
    "discrete": "CartPole-v1",
    "multidiscrete": lambda: worlds.Bandit(gym.spaces.MultiDiscrete([2, 3]), lambda _, a: a.sum()),
}
EACH_ENV = pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)


def reference_outputs(state, flat, inputs):
    """The MLP in float64, from its flat parameters."""
    pieces = flat.split([array.size for array in state.values()])
    free, *rest = (p.reshape(array.shape) for p, array in zip(pieces, state.values(), strict=True))
    for layer, (weight, bias) in enumerate(zip(rest[::2], rest[1::2], strict=True)):
        inputs = (inputs.tanh() if layer else inputs) @ weight.T + bias
    return torch.cat([inputs, free.expand(len(inputs), -1)], 1)


def policy_bits(agent):
    return to_numpy(agent.learner.policy.network.get_weights()).tobytes()


@PATHS
@EACH_ENV
@pytest.mark.parametrize("hidden", [(), (4, 3)])
@pytest.mark.parametrize("fisher_rows", [None, np.arange(0, 32, 3)], ids=["all", "subsample"])
def test_gradient_and_fisher_product_equal_autograd_and_an_explicit_hessian(
    env, fast, hidden, fisher_rows
):
    with sampler_for(env) as sampler:
        agent = agent_for(sampler, fast, hidden=hidden)
        batch = collect(sampler, agent, 8).batch
    policy, advantages = agent.learner.policy, random_rows(32)
    network, family = policy.network, policy.distribution
    start = 0.5 * random_rows(len(network.get_weights()))  # away from the behaviour, too
    network.set_weights(network.array(start))
    inputs = policy.inputs(batch)
    surrogate = PolicySurrogate(policy, inputs, batch, advantages, fisher_rows)

    double = partial(torch.tensor, dtype=torch.float64)
    outputs = partial(
        reference_outputs, network.state_dict(), inputs=double(to_numpy(inputs.vectors))
    )
    flat, actions = double(start), double(batch.actions)
    behaviour = torch_log_prob(family, double(batch.behaviour), actions)

    def objective(parameters):
        ratios = (torch_log_prob(family, outputs(parameters), actions) - behaviour).exp()
        return (ratios * double(advantages)).mean()

    def mean_kl(parameters, rows=None):
        each = torch_kl(family, outputs(flat), outputs(parameters))
        return (each if rows is None else each[rows]).mean()

    hessian = torch.autograd.functional.hessian(partial(mean_kl, rows=fisher_rows), flat)
    products = [surrogate.fisher_product(network.array(unit)) for unit in np.eye(len(start))]
    np.testing.assert_allclose(np.stack(products), hessian, atol=2e-5 * hessian.abs().max())
    gradient = torch.autograd.functional.jacobian(objective, flat)
    np.testing.assert_allclose(surrogate.gradient(), gradient, atol=2e-5 * gradient.abs().max())
    other = start + 0.05 * random_rows(len(start), seed=1)
    expected = objective(double(other)) - objective(flat), mean_kl(double(other))
    np.testing.assert_allclose(surrogate.measure(network.array(other)), expected, rtol=1e-3)


@PATHS
def test_the_critic_fit_equals_torch_adam_on_the_mean_squared_error(fast):
    spaces = worlds.Drift.observation_space, worlds.Drift.action_space
    critic = ss.Agent(
        ss.TRPO(hidden=(8, 8), critic_layer_norm=False), *spaces, fast=fast
    ).learner.critic
    inputs, targets = random_rows(50, 3), random_rows(50, seed=1)
    state = critic.network.state_dict()
    flat = torch.tensor(to_numpy(critic.network.get_weights())).double().requires_grad_()
    adam, order = torch.optim.Adam([flat], lr=0.01), np.random.default_rng(5)
    for _ in range(4):
        for rows in np.split(order.permutation(50), [16, 32, 48]):
            adam.zero_grad()
            values = reference_outputs(state, flat, torch.tensor(inputs[rows]).double())[:, 0]
            ((values - torch.tensor(targets[rows])) ** 2).mean().backward()
            adam.step()
    network, stream = critic.network, np.random.default_rng(5)
    for _ in range(2):  # Adam's state has to carry over
        fit = AdamFit(
            network, critic.optimizer, Inputs(network.array(inputs)), targets, 2, 16, 0.01, stream
        )
        fit()
    np.testing.assert_allclose(critic.network.get_weights(), flat.detach(), atol=1e-5)


@EACH_ENV
def test_the_fast_path_trains_as_autograd_does(env):
    # Few iterations: conjugate gradient magnifies float32 rounding with each one.
    settings = {"steps": 3072, "batch_size": 1024, "cg_iterations": 4}
    (tuned, tuned_rows), (plain, plain_rows) = (
        train_with_rows(env, fast=fast, **settings) for fast in (True, False)
    )
    assert all(row["accepted"] for row in tuned_rows)
    for key in ("kl", "improvement", "entropy", "reward_per_step"):
        expected = [row[key] for row in plain_rows]
        assert [row[key] for row in tuned_rows] == pytest.approx(expected, rel=2e-3)
    for name, array in plain.to_archive().arrays.items():
        np.testing.assert_allclose(tuned.to_archive().arrays[name], array, atol=1e-3, err_msg=name)


@PATHS
@EACH_ENV
@pytest.mark.parametrize("max_kl", [1e-4, 0.02, 2.0])
def test_no_accepted_step_exceeds_the_limit_by_torchs_own_kl(env, fast, max_kl):
    accepted = 0
    with sampler_for(env) as sampler:
        agent = agent_for(sampler, fast, max_kl=max_kl, damping=1e-3, normalize_observations=False)
        for _ in range(4):
            batch = collect(sampler, agent, 160).batch
            before = agent.distribution(batch.observations)
            metrics = agent.learn(batch)
            kl = kl_divergence(before, agent.distribution(batch.observations)).double().mean()
            assert kl <= max_kl + 1e-7
            assert metrics["kl"] == pytest.approx(float(kl), rel=1e-3, abs=1e-7)
            accepted += metrics["accepted"]
    assert accepted


@PATHS
def test_a_search_that_finds_nothing_changes_no_bit_of_the_policy(fast):
    with sampler_for(worlds.Drift) as sampler:
        # No step this long gains all that the linear model promises.
        agent = agent_for(sampler, fast, max_kl=50, accept_ratio=1, max_backtracks=2)
        before = policy_bits(agent)
        metrics = agent.learn(collect(sampler, agent, 64).batch)
    assert (metrics["accepted"], metrics["kl"], metrics["backtracks"]) == (False, 0, 2)
    assert metrics["rejection"] in ("kl_too_large", "no_improvement")
    assert policy_bits(agent) == before


@PATHS
@pytest.mark.parametrize("case", ["zero advantages", "batch of one", "saturated softmax"])
def test_degenerate_batches_are_rejected_and_make_no_nan(case, fast):
    env = "CartPole-v1"
    if case == "zero advantages":
        env = partial(worlds.Steady, length=1, terminates=True, reward=0.0)
    with sampler_for(env, envs=1) as sampler:
        agent = agent_for(sampler, fast)
        if case == "saturated softmax":
            network = agent.learner.policy.network
            network.load_state_dict(
                {**network.state_dict(), "layers.2.bias": np.float32([500, -500])}
            )
        before = policy_bits(agent)
        metrics = agent.learn(collect(sampler, agent, 1 if case == "batch of one" else 64).batch)
    assert (metrics["accepted"], metrics["rejection"]) == (False, "no_gradient")
    assert policy_bits(agent) == before
    assert np.isfinite([value for value in metrics.values() if isinstance(value, float)]).all()
    assert not any(np.isnan(array).any() for array in agent.to_archive().arrays.values())


@PATHS
def test_the_ratio_is_one_before_each_step_although_the_statistics_move(fast, monkeypatch):
    ratios, gradient = [], PolicySurrogate.gradient

    def spy(self):
        ratios.append(to_numpy(self.ratios)[:512])  # the reused steps follow
        return gradient(self)

    monkeypatch.setattr(PolicySurrogate, "gradient", spy)
    agent = train(partial(worlds.Drift, offset=5), steps=2560, batch_size=512, fast=fast)
    assert agent.learner.policy.normalizer.state_dict()["mean"] == pytest.approx([5, 5, 5], abs=0.5)
    assert len(ratios) == 5
    np.testing.assert_allclose(ratios, 1, atol=1e-4)


def test_advantages_come_from_the_critic_before_its_fit():
    slow, quick = (train(worlds.Drift, steps=2048, learning_rate=rate) for rate in (0, 0.1))
    assert slow.value(np.ones(3)) != quick.value(np.ones(3))
    assert policy_bits(slow) == policy_bits(quick)


def test_the_reward_unit_is_the_spread_of_discounted_returns_across_batches():
    scale, running, returns = ReturnScale(enabled=True), {}, []
    with sampler_for(worlds.Drift) as sampler:
        agent = agent_for(sampler)
        for _ in range(6):
            batch = collect(sampler, agent, 17).batch
            scale.update(batch, 0.9)
            segments = np.split(batch.rewards, batch.first_rows[1:])
            for rewards, stream, ending in zip(segments, batch.streams, batch.endings, strict=True):
                for reward in rewards:
                    running[stream] = 0.9 * running.get(stream, 0) + reward
                    returns.append(running[stream])
                running[stream] *= ending == Ending.CUT
    assert scale.scale == pytest.approx(np.std(returns))


@pytest.mark.parametrize(
    ("target", "expected"), [("one_step", 1.0), ("lambda", 1.45), ("monte_carlo", 1.9)]
)
def test_value_targets_weigh_later_rewards_by_lambda(target, expected):
    env = partial(worlds.Steady, length=2, terminates=True, counter=True)
    settings = {"gamma": 0.9, "gae_lambda": 0.5, "normalize_rewards": False, "hidden": ()}
    with sampler_for(env) as sampler:
        agent = agent_for(
            sampler, value_target=target, critic_epochs=500, learning_rate=0.02, **settings
        )
        network = agent.learner.critic.network
        network.set_weights(0 * network.get_weights())
        agent.learn(collect(sampler, agent, 2).batch)
    assert agent.value(0) == pytest.approx(expected, abs=1e-3)


def test_the_limit_depends_on_the_action_size_and_falls_linearly():
    for size, limit in ((1, 0.01), (2, 0.01), (6, 0.05), (17, 0.085)):
        spaces = gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(-1, 1, (size,))
        assert ss.Agent(ss.TRPO(), *spaces).algorithm.max_kl == limit
    _, rows = train_with_rows(worlds.Drift, ss.TRPO(max_kl=0.04, batch_size=256), steps=1024)
    assert [row["max_kl"] for row in rows] == pytest.approx([0.04, 0.031, 0.022, 0.013])
