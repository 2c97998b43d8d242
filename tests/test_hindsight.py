"""Hindsight replay in goal environments."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import surestep as ss
from surestep.spaces.observations import ObservationCodec
from tests.helpers import WORLDS, train, weights
from tests.test_soft_learners import quick
from tests.worlds import Goal

SHORT = quick("soft-trpo", steps=300)


@pytest.mark.slow
def test_a_sparse_goal_is_learned_with_hindsight_and_not_without():
    sizes = {"hidden": (32, 32), "critic_hidden": (64, 64), "batch_size": 64, "replay_size": 9000}
    settings = quick("soft-trpo", steps=7000, gamma=0.9, **sizes)
    learned, plain = (train(Goal, "soft-trpo", hindsight=x, **settings) for x in (None, False))
    assert ss.evaluate(learned, Goal, episodes=20).mean > -8  # the best is about -3.5
    assert ss.evaluate(plain, Goal, episodes=20).mean < -13


def test_four_samples_of_five_get_a_goal_from_later_in_their_own_episode():
    learner = train(Goal, "soft-trpo", **SHORT | {"replay_size": 100}).learner
    replay, rng = learner.replay, np.random.default_rng(0)
    rows = replay.draw(rng, 4000)
    goals = learner.hindsight.draw(replay, rows, rng)
    assert len(goals.samples) / len(rows) == pytest.approx(0.8, abs=0.02)

    achieved, desired = replay.observations[:, :3], replay.observations[:, 3:6]
    seen, following = replay.observations[rows], replay.observations[replay.after(rows)]
    rewards, offsets = goals.rewards(following), set()
    goals.relabel(seen)
    for sample, reward in zip(goals.samples, rewards, strict=True):
        goal, row = seen[sample, 3:6], rows[sample]
        (source,) = np.flatnonzero((achieved == goal).all(1) & (desired == desired[row]).all(1))
        offsets.add((source - row) % 100)
        assert reward == -(1.0 * (np.linalg.norm(following[sample, :3] - goal) > 0.1))
    assert offsets == set(range(1, 16))


@pytest.mark.parametrize(
    "space",
    [
        Box(-1, 1, (2, 2), np.float64),
        Discrete(4, start=3),
        MultiDiscrete([2, 3]),
        MultiBinary(3),
        Box(0, 255, (9, 9), np.uint8),
    ],
)
def test_compute_reward_gets_goals_as_the_environment_gave_them(space):
    codec, values = ObservationCodec(space), [space.sample() for _ in range(3)]
    decoded = codec.leaves[0].decode(np.stack(list(map(codec.encode, values))))
    assert decoded.dtype == space.dtype
    assert decoded == pytest.approx(np.array(values))


@pytest.mark.slow
def test_it_is_on_where_the_environment_offers_it_for_any_workers():
    here = train(f"{WORLDS}:Goal", "soft-trpo", **SHORT)
    assert here.algorithm.hindsight
    assert weights(train(f"{WORLDS}:Goal", "soft-trpo", workers=2, **SHORT)) == weights(here)
    assert train(gym.vector.SyncVectorEnv([Goal] * 2), "soft-trpo", **SHORT).algorithm.hindsight
    assert not train(Goal, "sac", **quick("sac", steps=300, ratio_clip=4)).algorithm.hindsight
    with pytest.raises(ss.InputError, match="hindsight cannot go with ratio_clip"):
        train(Goal, "sac", ratio_clip=4, hindsight=True)


class NeedsInfo(Goal):
    def compute_reward(self, achieved, desired, info):
        return (
            super().compute_reward(achieved, desired, info)
            if achieved.ndim == 1
            else info[0]["cost"]
        )


class Unbatched(Goal):
    def compute_reward(self, achieved, desired, info):
        return -float(np.linalg.norm(achieved - desired) > 0.1)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (lambda: gym.wrappers.TransformReward(Goal(), lambda reward: reward + 1), "not those that"),
        (NeedsInfo, "KeyError"),
        (Unbatched, "for 100 pairs of goals"),
    ],
)
@pytest.mark.slow
def test_a_compute_reward_that_would_mislead_turns_it_off_with_a_warning(env, cause, caplog):
    agent, plain = (weights(train(env, "soft-trpo", hindsight=x, **SHORT)) for x in (None, False))
    assert caplog.text.count("Hindsight replay is off") == 1
    assert cause in caplog.text
    assert plain.items() < agent.items()


def test_your_own_loop_passes_compute_reward_and_is_told_if_it_forgets(caplog):
    def play(agent):
        for _ in range(20):
            (observation, _), truncated = env.reset(), False
            while not truncated:
                observation, reward, _, truncated, _ = env.step(agent.act(observation))
                agent.observe(reward, observation, False, truncated)

    env, settings = Goal(), ss.SoftTRPO(**quick("soft-trpo", warmup_steps=50))
    spaces = env.observation_space, env.action_space
    assert not ss.Agent(settings, *spaces).algorithm.hindsight
    play(agent := ss.Agent(settings, *spaces, compute_reward=env.compute_reward))
    agent.save("a.zip")
    play(again := ss.Agent.load("a.zip", compute_reward=env.compute_reward))
    assert again.learner.strategy.gradient_steps > agent.learner.strategy.gradient_steps
    with pytest.raises(ss.InputError, match="needs the environment's compute_reward"):
        play(ss.Agent.load("a.zip"))
    assert not caplog.text
    ss.Agent(ss.TRPO(), *spaces, compute_reward=env.compute_reward)
    assert "compute_reward has no effect" in caplog.text


class Arrival(Goal):
    """Pays 1 within 0.4 of the goal, and ends there. So no return is above 1."""

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.linalg.norm(achieved - desired, axis=-1) < 0.4)

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, bool(reward), truncated, info


def test_a_replayed_goal_ends_the_return_where_a_real_one_does():
    agent = train(Arrival, "soft-trpo", **SHORT | {"steps": 1200})
    values = [agent.value(Arrival().reset(seed=seed)[0]) for seed in range(10)]
    assert 0.2 < np.mean(values) < 1.2


def test_a_wrapper_that_changes_only_the_rare_reward_is_noticed(caplog):
    env = gym.wrappers.TransformReward(Arrival(), lambda reward: 100 * reward)
    train(env, "soft-trpo", **SHORT | {"steps": 1200, "warmup_steps": 1100})
    assert "not those that" in caplog.text


def test_check_recommends_hindsight_however_fast_the_steps():
    assert ss.check(Goal, steps=200).algo == "soft-trpo"


class Unscored(gym.Env):
    """Has goals, and no `compute_reward`."""

    observation_space, action_space = Goal.observation_space, Goal.action_space

    def __init__(self):
        inner = Goal()
        self.reset, self.step = inner.reset, inner.step


def test_goals_without_compute_reward_are_named(caplog):
    assert not train(Unscored, "soft-trpo", **SHORT).algorithm.hindsight
    assert "has no compute_reward" in caplog.text
    for env, algo in ((Unscored, "trpo"), (Goal, "soft-trpo")):
        checkup = ss.check(env, steps=100, envs=1)
        is_named = "no compute_reward" in [each.name for each in checkup.findings]
        assert (checkup.algo, is_named) == (algo, env is Unscored)


def test_the_policy_learns_on_replayed_goals_too():
    learner = train(Goal, "soft-trpo", **SHORT | {"policy_batch_size": 2000}).learner
    goals = learner._draw_states(np.random.default_rng(0)).sample.observations[:, 3:6]
    is_real = np.isin(goals[:, 0], learner.replay.observations[:, 3])
    assert is_real.mean() == pytest.approx(0.2, abs=0.04)
