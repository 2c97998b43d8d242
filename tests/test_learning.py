"""It learns, with the defaults. The long tasks are in benchmarks/returns.py."""

import statistics
from functools import partial

import pytest

import surestep as ss
from tests.helpers import train
from tests.worlds import Steady


@pytest.mark.parametrize(
    ("task", "steps", "mark"), [("CartPole-v1", 50_000, 475), ("Pendulum-v1", 200_000, -200)]
)
@pytest.mark.slow
def test_the_defaults_pass_the_mark_in_the_mean_of_three_seeds(task, steps, mark):
    agents = [train(task, steps=steps, seed=seed, workers=None) for seed in range(3)]
    assert statistics.fmean(ss.evaluate(agent, episodes=30).mean for agent in agents) >= mark


@pytest.mark.slow
def test_the_plain_path_learns_too():
    assert ss.evaluate(train("CartPole-v1", steps=30_000, fast=False)).mean > 200


@pytest.mark.parametrize("reward", [1.0, 1000.0])
def test_time_limit_bootstraps_from_the_last_observation(reward):
    agent = train(partial(Steady, reward=reward), gamma=0.9, steps=40_000, batch_size=512)
    assert agent.value([1.0]) == pytest.approx(reward / (1 - 0.9), rel=0.02)


@pytest.mark.parametrize("also_truncates", [False, True])
@pytest.mark.slow
def test_termination_bootstraps_from_zero_even_with_both_flags(also_truncates):
    env = partial(Steady, terminates=True, truncates=also_truncates, counter=True)
    agent = train(env, gamma=0.9, steps=40_000, batch_size=512)
    assert agent.value(0) == pytest.approx((1 - 0.9**10) / (1 - 0.9), rel=0.02)  # 6.51
    assert agent.value(9) == pytest.approx(1, abs=0.05)


def test_the_edge_of_a_batch_bootstraps():
    endless = partial(Steady, truncates=False)
    agent = train(endless, gamma=0.9, steps=16_000, batch_size=32, envs=8)
    assert agent.value([1.0]) == pytest.approx(10, rel=0.02)


@pytest.mark.slow
def test_mujoco_returns_have_not_fallen_by_a_third():
    """Seeds from 100 get about 4,300 on HalfCheetah after 200k steps."""
    agents = [train("HalfCheetah-v5", steps=200_000, seed=seed) for seed in range(2)]
    assert statistics.fmean(ss.evaluate(agent, episodes=5).mean for agent in agents) > 2870


@pytest.mark.slow
def test_under_refer_sacs_policy_moves_as_far_as_the_rules_allow():
    """A policy that the KL penalty holds still has no far steps."""
    rows = []
    settings = {"steps": 9000, "replay_size": 50_000, "ratio_clip": 4}
    train("HalfCheetah-v5", "sac", callback=lambda row, _: rows.append(row), **settings)
    assert rows[-1]["far_fraction"] == pytest.approx(0.1, abs=0.04)
