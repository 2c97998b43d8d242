"""What the defaults add to textbook TRPO and PPO, one setting after another."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch

import surestep as ss
from surestep.algorithms.on_policy.bound_penalty import BoundPenalty
from surestep.algorithms.on_policy.reuse import Reuse
from surestep.algorithms.reward_scaling import RewardCentering
from surestep.nets.network import Inputs
from tests import worlds
from tests.helpers import SMALL, agent_for, collect, random_rows, sampler_for, train, weights


def batches(count, steps=16):
    with sampler_for(worlds.Drift) as sampler:
        agent = agent_for(sampler)
        for _ in range(count):
            yield collect(sampler, agent, steps).batch
            agent.steps += 4 * steps


def test_every_step_is_reused_once_within_the_span():
    reuse, first_seen, reused = Reuse(4), {}, []
    for update, batch in enumerate(batches(9)):
        first_seen |= dict.fromkeys(batch.actions[:, 0].tolist(), update)
        earlier = reuse.joined(batch, update).actions[len(batch) :, 0].tolist()
        assert all(1 <= update - first_seen[each] <= 4 for each in earlier)
        reused += earlier
    assert len(reused) == len(set(reused))
    assert {each for each in first_seen if first_seen[each] < 5} <= set(reused)


def test_traces_give_the_targets_of_v_trace():
    batch = next(batches(1))[:16]
    values, traces = random_rows(17), np.random.default_rng(0).uniform(size=16)
    expected = [values[16]]
    for t in reversed(range(16)):  # equation 1 of Espeholt et al. 2018, with c = lambda * rho
        error = batch.rewards[t] + 0.9 * values[t + 1] - values[t]
        expected.append(values[t] + traces[t] * (error + 0.72 * (expected[-1] - values[t + 1])))
    found = values[:16] + traces * batch.advantages(values[:16], values[16:], 0.9, 0.8, traces)
    assert found == pytest.approx(expected[:0:-1], rel=1e-5)


def test_centred_rewards_give_the_advantages_of_values_that_include_the_offset():
    batch = next(batches(1, steps=64))
    batch = replace(batch, duration=np.random.default_rng(0).uniform(0.5, 2, len(batch)))
    assert batch.terminated.any()
    values, last = random_rows(len(batch)), random_rows(len(batch.lengths))
    centering = RewardCentering()
    centering.fit(batch, batch.advantages(values, last, 0.9, 0), 0.9, np.ones(len(batch)))
    whole = values + centering.offset, last + centering.offset
    assert batch.advantages(*whole, 0.9, 0).mean() == pytest.approx(0, abs=1e-4)
    found = centering.centered(batch, 0.9).advantages(values, last, 0.9, 0.8)
    assert found == pytest.approx(batch.advantages(*whole, 0.9, 0.8), abs=1e-3)
    first = centering.offset
    centering.follows(batch)  # it sees the termination
    centering.fit(batch, np.full(len(batch), 100 * first), 0.9, np.ones(len(batch)))
    assert centering.offset == first


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_with_centring_one_update_finds_the_value_of_an_endless_reward(algo, tmp_path):
    def paying_one():
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda _: 1.0)

    def value(**settings):
        agent = train(paying_one, algo, steps=256, gamma=0.999, **SMALL, **settings)
        agent.save(tmp_path / "agent.zip")
        return ss.Agent.load(tmp_path / "agent.zip").value(np.float32([1, 0, 0]))

    assert value() == pytest.approx(1 / (1 - 0.999), rel=0.1)
    assert value(center_rewards=False) < 100


def test_with_centring_a_constant_added_to_endless_rewards_changes_no_step():
    def means(constant):
        def make_env():
            return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda x: x + constant)

        agent = train(make_env, steps=768, normalize_rewards=False, **SMALL)
        return agent.distribution(random_rows(20, 3)).mean.numpy()

    assert means(100) == pytest.approx(means(0), abs=0.01)


def test_the_bound_penalty_and_its_gradient_are_those_of_the_squared_excess():
    space = gym.spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf]))
    penalty = BoundPenalty.of(0.5, ss.Agent(ss.TRPO(), space, space).learner.policy.actions)
    parameters = np.array([[3.0, 9, 0, 0], [-0.5, -9, 0, 0]])  # means in half-ranges, and log-stds
    assert penalty.mean(parameters) == 0.5 * 2**2 / 2
    assert penalty.gradient(parameters).tolist() == [[2, 0, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_the_bound_penalty_keeps_the_mean_near_the_bound(algo):
    def mean(bound_penalty):
        env = lambda: worlds.Bandit(gym.spaces.Box(-1, 1, (1,)), lambda _, a: a[0])  # noqa: E731
        agent = train(env, algo, steps=10_000, bound_penalty=bound_penalty, **SMALL)
        observations = np.random.default_rng(0).uniform(-1, 1, (100, 2))
        return float(agent.distribution(observations).mean.mean())

    assert 0.9 < mean(50) < 1.05 < 1.15 < mean(0)


def test_the_normalised_critic_has_the_derivatives_and_the_adam_steps_of_torchs():
    spaces = worlds.Drift.observation_space, worlds.Drift.action_space
    results = []
    for fast in (True, False):
        critic = ss.Agent(ss.TRPO(hidden=(8, 8)), *spaces, fast=fast).learner.critic
        network = critic.network
        linear = network.linearize(Inputs(network.array(random_rows(20, 3))))
        gradient = linear.vjp(network.array(random_rows(20, 1)))
        results.append([linear.outputs, gradient, linear.jvp(gradient)])
        critic.optimizer.step(gradient, 0.01)
        results[-1].append(network.get_weights())
    for ours, autograds in zip(*results, strict=True):
        assert isinstance(autograds, torch.Tensor)
        np.testing.assert_allclose(ours, autograds.detach(), atol=2e-4)


def test_a_default_that_is_passed_on_changes_nothing():
    run = {"steps": 4096, "envs": 4}
    plain = weights(train("Pendulum-v1", **run))
    assert weights(train("Pendulum-v1", gamma="auto", reuse="auto", **run)) == plain
    assert weights(train("Pendulum-v1", ss.TRPO(**dict(ss.TRPO())), **run)) == plain


@pytest.mark.parametrize("preset", ["pytorch-trpo", "parallel-trpo", "tianshou"])
def test_the_presets_of_other_programs_have_no_additions(preset):
    used = train("Pendulum-v1", preset=preset, dry_run=True).algorithm
    assert not any((used.reuse, used.bound_penalty, used.critic_layer_norm, used.seek_novelty))
    assert not any((used.center_rewards, used.hold_when_solved))


def test_a_trained_policy_is_not_sent_searching():
    origin = train("CartPole-v1", steps=256, **SMALL)
    assert origin.learner.critic.search.is_over
    assert not train("CartPole-v1", init=origin, dry_run=True).algorithm.seek_novelty


@pytest.mark.slow
def test_seeking_novelty_finds_the_flag_that_a_cost_of_effort_hides():
    assert ss.evaluate(train("MountainCarContinuous-v0", steps=80_000)).mean > 85
    assert ss.evaluate(train("MountainCarContinuous-v0", steps=80_000, seek_novelty=False)).mean < 1


class Scripted(gym.Env):
    """Pays `reward`, except that the steps in `falls` terminate and those in `slips` pay less."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, falls=(), slips=(), length=20):
        self.length = length
        self.reward, self.falls, self.slips, self.steps = reward, falls, slips, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = self.reward - (self.steps in self.slips)
        return self.reset()[0], reward, self.steps in self.falls, self.steps % self.length == 0, {}

    def get_state(self):
        return self.steps, self.np_random.bit_generator.state

    def set_state(self, state):
        self.steps, self.np_random.bit_generator.state = state


def held_updates(algo, script, **settings):
    """Return the numbers, from 1, of the updates on 32 steps each that left the policy as it is."""
    rows = []
    run = {"steps": 16 * 32, "batch_size": 32, "envs": 1, "seek_novelty": False} | settings
    train(lambda: Scripted(**script), algo, callback=lambda row, _: rows.append(row), **run)
    held = [x for x, row in enumerate(rows, 1) if row.get("rejection") == "nothing_to_gain"]
    assert all(rows[x - 1]["kl"] < 1e-10 for x in held)
    return held


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
@pytest.mark.parametrize(
    ("script", "settings", "held"),
    [
        ({"falls": [5]}, {}, [12, 13, 14, 15, 16]),
        ({"slips": [40]}, {}, [13, 14, 15, 16]),
        ({"slips": [40], "reward": 0.0}, {}, []),
        ({"slips": [5], "length": 14 * 32}, {}, [14, 15, 16]),
        ({"slips": [5, 14 * 32], "length": 14 * 32}, {}, []),
        ({"slips": range(33)}, {}, [12, 13, 14, 15, 16]),
        ({"falls": [5, 14 * 32]}, {}, [12, 13]),
        ({"falls": [5], "reward": -1.0}, {}, []),
        ({}, {}, []),
        ({"falls": [5]}, {"hold_when_solved": False}, []),
        ({"falls": [5]}, {"entropy_bonus": 0.01}, []),
    ],
)
def test_the_policy_is_held_after_ten_batches_that_could_not_go_better(
    algo, script, settings, held
):
    assert held_updates(algo, script, **settings) == held


def test_a_resumed_run_remembers_how_long_it_has_been_solved():
    run = {"steps": 16 * 32, "batch_size": 32, "envs": 1, "env_args": {"falls": [5]}}
    train(Scripted, out="run", callback=lambda row, _: row["steps"] < 8 * 32, **run)
    resumed = weights(ss.resume("run", env=Scripted, quiet=True))
    assert resumed == weights(train(Scripted, **run))
    unheld = weights(train(Scripted, hold_when_solved=False, **run))
    assert resumed["policy/layers.0.weight"] != unheld["policy/layers.0.weight"]


@pytest.mark.parametrize("algo", ["trpo", "ppo"])
def test_a_held_policy_is_no_fault_and_stays_held_in_a_new_run(algo):
    run = {"steps": 60 * 32, "batch_size": 32, "envs": 1, "env_args": {"falls": [5]}}
    train(Scripted, algo, out="run", **run)
    assert not {"kl_near_zero", "rejected_steps"} & {each.name for each in ss.diagnose("run")}
    assert held_updates(algo, {}, init="run") == list(range(1, 17))


def test_a_late_first_termination_takes_back_the_value_of_an_endless_reward():
    script = {"falls": range(48, 2000, 48), "length": 2000}
    agent = train(lambda: Scripted(**script), steps=320, batch_size=32, envs=1, gamma=0.9999)
    assert 0 < agent.value(np.zeros(2)) < 48  # the first batch alone suggests 10,000


def test_the_first_lines_give_the_horizon_that_a_short_time_limit_chose(capsys):
    ss.train("Reacher-v5", steps=2048, workers=1)
    assert "from the first batch: gamma 0.98," in capsys.readouterr().err  # 1 - 1 / 50 steps
