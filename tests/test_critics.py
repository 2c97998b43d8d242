"""The L-BFGS critic, the linear baseline, and what changes the rewards that are learned from."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.optimize import fmin_l_bfgs_b
from torch import nn

import surestep as ss
from surestep.algorithms.on_policy.critic import LBFGSFit
from surestep.nets.network import Inputs
from tests import worlds
from tests.helpers import SMALL, random_rows, stop_at, train, train_with_rows, weights


@pytest.mark.parametrize("fast", [True, False])
def test_the_lbfgs_fit_equals_scipys_on_an_autograd_loss(fast):
    spaces = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2)
    critic = ss.Agent(ss.TRPO(hidden=8, critic="lbfgs"), *spaces, fast=fast).learner.critic
    inputs, targets = random_rows(50, 3), random_rows(50, seed=1)
    twin = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def loss(flat):
        nn.utils.vector_to_parameters(torch.tensor(flat), twin.parameters())
        error = (twin(torch.tensor(inputs).double())[:, 0] - torch.tensor(targets)).square().mean()
        value = error + 0.01 * sum(each.square().sum() for each in twin.parameters())
        gradient = torch.autograd.grad(value, list(twin.parameters()))
        return value.item(), nn.utils.parameters_to_vector(gradient).numpy()

    network = critic.network
    expected = fmin_l_bfgs_b(loss, np.asarray(network.get_weights(), np.float64), maxiter=6)[0]
    LBFGSFit(network, critic.optimizer, Inputs(network.array(inputs)), targets, 6, 0.01)()
    np.testing.assert_allclose(network.get_weights(), expected, atol=1e-4)


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.slow
def test_the_linear_baseline_reads_the_time_step_across_batch_edges(as_vector):
    """The observation is constant, and the return from step t is 100 - t."""

    def make():
        return worlds.Steady(length=100, terminates=True)

    env = gym.vector.SyncVectorEnv([make]) if as_vector else make()
    settings = {"gamma": 1, "value_target": "monte_carlo", "batch_size": 3030, "steps": 15_150}
    agent, rows = train_with_rows(env, critic="linear", **settings)
    assert rows[-1]["explained_variance"] > 0.995
    assert agent.value(make().reset()[0]) == pytest.approx(100, abs=4)


@pytest.mark.slow
@pytest.mark.parametrize("critic", ["lbfgs", "linear"])
def test_workers_and_resuming_change_no_bit(critic):
    settings = {"critic": critic, "steps": 768, **SMALL}
    train("Pendulum-v1", out="run", callback=stop_at(256), workers=2, **settings)
    assert weights(ss.resume("run", quiet=True)) == weights(train("Pendulum-v1", **settings))


def test_a_linear_critic_refuses_images():
    spaces = gym.spaces.Box(0, 255, (8, 8), np.uint8), gym.spaces.Discrete(2)
    with pytest.raises(ss.InputError, match="takes no images"):
        ss.Agent(ss.TRPO(critic="linear"), *spaces)


class Lives(gym.Wrapper):
    """Every second step loses a life."""

    def step(self, action):
        observation, *outcome, info = self.env.step(action)
        return observation, *outcome, {**info, "life_lost": observation % 2 == 0}


@pytest.mark.parametrize("as_vector", [False, True])
def test_lives_and_clipping_shape_the_values_and_not_the_reported_returns(as_vector):
    def make():
        return Lives(worlds.Steady(counter=True, terminates=True, reward=7.0))

    env = gym.vector.SyncVectorEnv([make] * 4) if as_vector else make
    settings = {"gamma": 0.9, "batch_size": 256, "steps": 8192, "envs": 4, "learning_rate": 0.01}
    agent, rows = train_with_rows(env, reward_clip=1, **settings)
    assert {(row["episode_return"], row["episode_length"]) for row in rows} == {(70, 10)}
    assert [agent.value(time) for time in range(4)] == pytest.approx([1.9, 1, 1.9, 1], abs=0.05)


@pytest.mark.slow
def test_an_entropy_bonus_that_ends_lets_the_policy_settle():
    env = worlds.Bandit(gym.spaces.Discrete(2), lambda _, action: float(action))
    settings = {"steps": 10_000, "batch_size": 256, "hidden": [], "max_kl": 0.1}
    _, rows = train_with_rows(env, entropy_bonus=3, entropy_until=0.5, **settings)
    assert rows[5]["entropy"] > 0.5 > 0.2 > rows[-1]["entropy"]


def test_an_entropy_bonus_leads_trpo_to_the_softmax_of_the_advantages():
    """With rewards 0 and 1, standardised advantages differ by 1 / sqrt(p (1 - p))."""

    def env():
        return worlds.Bandit(
            gym.spaces.Discrete(2), lambda _, a: float(a), look=lambda: np.zeros(2)
        )

    agent = train(env, entropy_bonus=3, steps=30_000, batch_size=1024, hidden=[])
    p = agent.distribution([[0, 0]]).probs[0, 1].item()
    assert np.log(p / (1 - p)) == pytest.approx(1 / (3 * np.sqrt(p * (1 - p))), abs=0.05)
