from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import surestep as ss
from surestep.data.batch import Ending
from tests import worlds
from tests.helpers import ON_POLICY, agent_for, collect, sampler_for, train_with_rows, weights


def agent_of(env, algo):
    return ss.Agent(algo, env.observation_space, env.action_space)


def drive(agent, envs, steps, between=lambda: None):
    """All streams act, and then all observe, so updates come while actions are pending."""
    seen, rows = [env.reset(seed=seed) for seed, env in enumerate(envs)], []
    for _ in range(steps // len(envs)):
        actions = [agent.act(o, info.get("action_mask"), i) for i, (o, info) in enumerate(seen)]
        between()
        for i, env in reversed(list(enumerate(envs))):
            observation, reward, terminated, truncated, info = env.step(actions[i])
            rows.append(agent.observe(reward, observation, terminated, truncated, i))
            seen[i] = env.reset() if terminated or truncated else (observation, info)
    return list(filter(None, rows))


@pytest.fixture
def batches(monkeypatch):
    learned, learn = [], ss.Agent.learn
    monkeypatch.setattr(ss.Agent, "learn", lambda *a: learned.append(a[1]) or learn(*a))
    return learned


@pytest.mark.slow
def test_a_short_loop_solves_cartpole():
    env = gym.make("CartPole-v1")
    agent = ss.Agent(ss.TRPO(), env.observation_space, env.action_space)
    observation, _ = env.reset(seed=0)
    for _ in range(60_000):
        observation, reward, terminated, truncated, _ = env.step(agent.act(observation))
        agent.observe(reward, observation, terminated, truncated)
        if terminated or truncated:
            observation, _ = env.reset()
    assert ss.evaluate(agent, "CartPole-v1", episodes=20).mean >= 475


@pytest.mark.parametrize(
    ("algo", "memory"),
    [
        *((algo, memory) for algo in ON_POLICY.values() for memory in ("none", "gru")),
        (partial(ss.RACER, chunk_steps=150, warmup_steps=100, updates_per_step=0.1), "gru"),
        (partial(ss.DDPG, chunk_steps=150, warmup_steps=100, updates_per_step=0.1), "none"),
    ],
)
def test_it_learns_from_the_same_steps_what_train_does(algo, memory, monkeypatch):
    with sampler_for(worlds.Drift, envs=1) as sampler:
        sampled = agent_for(sampler, algo=algo, batch_size=150, memory=memory)
        noise = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
        feed = iter(noise)
        family = type(sampled.actor().codec.distribution)
        monkeypatch.setattr(
            family, "noise", lambda _, __, n: np.array([next(feed) for _ in range(n)])
        )
        env, seed = worlds.Drift(), None
        for _ in range(2):
            rollout = collect(sampler, sampled, 150)
            sampled.learn(rollout.batch)
            seed = rollout.checkpoints[0].seed
    feed, looped = iter(noise), agent_of(env, algo(batch_size=150, memory=memory))
    observation, _ = env.reset(seed=seed)
    for _ in range(300):
        observation, reward, *ends, _ = env.step(looped.act(observation))
        looped.observe(reward, observation, *ends)
        observation = env.reset()[0] if any(ends) else observation
    found, expected = weights(looped), weights(sampled)
    assert found | {"reward_scale/streams": 0} == expected | {"reward_scale/streams": 0}


def test_rows_have_the_keys_of_a_run_and_constant_schedules():
    envs = [worlds.Steady(length=5) for _ in range(3)]
    rows = drive(agent_of(envs[0], ss.TRPO(batch_size=50)), envs, 150)
    assert list(rows[0]) == list(train_with_rows(worlds.Steady(), steps=10)[1][0])
    assert [(row["steps"], row["episodes"]) for row in rows] == [(50, 9), (100, 18), (150, 30)]
    assert {(row["max_kl"], row["episode_return"]) for row in rows} == {(0.01, 5)}


def test_interleaved_streams_keep_their_episodes_apart(batches):
    envs = [worlds.Steady(length=4, counter=True, terminates=bool(i)) for i in range(2)]
    envs[1].length = 3
    drive(agent_of(envs[0], ss.TRPO(batch_size=9)), envs, 18)
    first, second = batches
    assert first.observations.argmax(1).tolist() == [0, 1, 2, 0, 1, 2, 3, 0, 1]
    assert first.last_observations.argmax(1).tolist() == [3, 4, 2]
    assert first.endings.tolist() == [Ending.TERMINATED, Ending.TRUNCATED, Ending.CUT]
    assert second.observations.argmax(1).tolist() == [0, 1, 2, 3, 2, 0, 1, 2, 0]
    assert second.starts_episode.tolist() == [True, False, True, True]


def test_an_action_that_is_pending_over_an_update_keeps_its_behaviour(batches):
    agent = ss.Agent(
        ss.TRPO(batch_size=20, max_kl=0.2), gym.spaces.Discrete(1), gym.spaces.Discrete(2)
    )
    before = agent.distribution([0]).probs[0]
    agent.act(0, stream="slow")
    for step in range(39):
        agent.observe(agent.act(0), 0, True, False)
        if step == 19:
            agent.observe(0, 0, True, False, stream="slow")
    probabilities = np.exp(batches[1].behaviour) / np.exp(batches[1].behaviour).sum(1)[:, None]
    np.testing.assert_allclose(probabilities[0], before, atol=1e-6)
    assert probabilities[1, 1] > 0.7


@pytest.mark.slow
def test_several_streams_learn_with_masks_and_with_memory():
    for make, algo, steps, best in (
        (worlds.Doors, ss.TRPO(batch_size=250), 3000, 7),
        (partial(worlds.Cue, 3), ss.TRPO(batch_size=250, memory="gru", memory_size=16), 4000, 1),
    ):
        agent = agent_of(make(), algo)
        drive(agent, [make() for _ in range(3)], steps)
        assert ss.evaluate(agent, make, episodes=30).mean == best


@pytest.mark.parametrize("memory", ["none", "lstm"])
def test_predicting_and_a_reused_buffer_change_nothing(memory):
    def learned(meddles):
        env = worlds.Drift(reuses_buffer=meddles)
        agent = agent_of(env, ss.TRPO(batch_size=64, memory=memory))
        drive(agent, [env], 128, lambda: meddles and agent.predict(np.ones(3), stochastic=True))
        return weights(agent)

    assert learned(True) == learned(False)


@pytest.fixture
def agent():
    return agent_of(worlds.Steady(counter=True), ss.TRPO(batch_size=3))


def test_calls_in_the_wrong_order_are_named_and_lose_nothing(agent):
    with pytest.raises(ss.InputError, match="observe was called for stream 0, which has no action"):
        agent.observe(1, 1, False, False)
    agent.act(0, stream="a")
    with pytest.raises(ss.InputError, match="act was called twice for stream 'a'"):
        agent.act(0, stream="a")
    with pytest.raises(ss.InputError, match="stream 'b', which has no action"):
        agent.observe(1, 1, False, False, stream="b")
    assert agent.observe(1, 1, False, False, stream="a") is None
    with pytest.raises(ss.InputError, match="no action pending"):
        agent.observe(1, 1, False, False, stream="a")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((np.nan, 1, False, False), "a reward of nan"),
        (([1, 2], 1, False, False), "not one number"),
        ((1, 99, False, False), "outside Discrete"),
        ((1, 1, False, {}), "truncated must be True or False"),
        ((1, 1, [True, False], False), "terminated must be True or False"),
        ((1, 1, False, False, []), "stream must be"),
    ],
)
def test_a_bad_outcome_is_refused_and_can_be_given_again(agent, batches, arguments, words):
    for step in range(3):
        agent.act(step)
        with pytest.raises(ss.InputError, match=words):
            agent.observe(*arguments)
        agent.observe(step, step + 1, np.False_, 0)
    assert batches[0].rewards.tolist() == [0, 1, 2]


def test_reset_drops_a_pending_action_and_truncates_an_abandoned_episode(agent, batches, caplog):
    agent.act(0), agent.observe(1, 1, False, False), agent.act(1)
    agent.reset()
    agent.act(5), agent.observe(1, 6, False, False)
    agent.reset()  # the episode goes on from the same observation, so nothing is cut
    agent.act(6)
    assert agent.observe(1, 7, False, False)["episodes"] == 0
    assert batches[0].observations.argmax(1).tolist() == [0, 5, 6]
    assert batches[0].endings.tolist() == [Ending.TRUNCATED, Ending.CUT]
    assert not caplog.text


def test_an_observation_that_does_not_follow_gets_one_notice(agent, caplog):
    for _ in range(4):
        agent.act(0), agent.observe(1, 1, False, False)
    assert caplog.text.count("another observation than the last observe") == 1


def test_a_loaded_agent_goes_on_learning():
    env = worlds.Drift()
    first = agent_of(env, ss.PPO(batch_size=64))
    drive(first, [env], 64)
    first.save("agent.zip")
    second = ss.Agent.load("agent.zip")
    assert drive(second, [env], 64)[0]["steps"] == 128
    assert weights(second)["policy/free"] != weights(first)["policy/free"]
