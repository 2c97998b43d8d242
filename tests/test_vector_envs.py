"""Gymnasium's real vector environments in each autoreset mode, and real EnvPool."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import surestep as ss
from surestep.data.batch import Ending
from tests import worlds
from tests.helpers import agent_for, collect, rows_in, sampler_for, stop_at, train, train_with_rows
from tests.test_every_space import MIXED, PICTURES

MODES = pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
KINDS = pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])


def vector(make, mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, copies=3, **options):
    return closing(kind([make] * copies, autoreset_mode=mode, **options))


@pytest.fixture
def envpool():
    return pytest.importorskip("envpool", reason="EnvPool is installed on Linux only")


@MODES
@KINDS
@pytest.mark.parametrize("ending", [Ending.TERMINATED, Ending.TRUNCATED])
def test_a_batch_holds_real_steps_and_true_last_observations(kind, mode, ending):
    flags = {"terminates": ending == Ending.TERMINATED, "counter": True}
    makers = [partial(worlds.Steady, length=3, **flags)] * 2
    with closing(kind(makers, copy=False, autoreset_mode=mode)) as env, sampler_for(env) as sampler:
        agent = agent_for(sampler, memory="gru")
        first, second = (collect(sampler, agent, steps) for steps in (6, 4))
    assert first.batch.observations.argmax(1).tolist() == [0, 1, 2] * 4
    assert first.batch.last_observations.argmax(1).tolist() == [3] * 4
    assert first.batch.endings.tolist() == [ending] * 4
    assert first.episode_returns.tolist() == first.episode_lengths.tolist() == [3] * 4
    assert second.batch.observations.argmax(1).tolist() == [0, 1, 2, 0, 1, 2, 0, 0]
    assert second.batch.endings.tolist() == [ending, ending, Ending.CUT, Ending.CUT]
    assert second.batch.rewards.tolist() == [1] * 8
    assert second.batch.states.any(1).tolist() == [0, 1, 1, 0, 1, 1, 0, 0]


@MODES
def test_no_filler_is_counted_and_the_total_is_exact(mode):
    with vector(worlds.Lottery, mode) as env:
        agent, rows = train_with_rows(env, steps=1001, batch_size=100, log_info="time")
        assert not env.closed
    assert agent.steps == rows[-1]["steps"] == sum(row["batch_size"] for row in rows) == 999
    assert {row["reward_per_step"] for row in rows} == {1}
    assert all(row["episode_return"] == row["info/time"] for row in rows)


@MODES
def test_a_time_limit_bootstraps_in_every_mode(mode):
    with vector(worlds.Steady, mode) as env:
        agent = train(env, steps=9000, batch_size=150, gamma=0.9, learning_rate=0.01, hidden=8)
    assert agent.value([1]) == pytest.approx(10, abs=0.2)


@MODES
def test_environments_that_reuse_their_buffer_train_like_ones_that_copy(mode):
    def learned(reuses):
        with vector(partial(worlds.Drift, reuses), mode, copy=not reuses) as env:
            return train(env, steps=900, batch_size=300).value(np.ones(3))

    assert learned(True) == learned(False)


def test_a_last_observation_that_another_process_overwrote_is_noticed(caplog):
    with vector(partial(worlds.Drift, True), AutoresetMode.SAME_STEP, AsyncVectorEnv) as env:
        train(env, steps=600)
    assert caplog.text.count("reuses its array") == 1


@MODES
@KINDS
@pytest.mark.parametrize("by", ["info", "method"])
def test_masks_hold_in_training_and_evaluation(kind, mode, by):
    with vector(partial(worlds.Doors, by), mode, kind, copies=2) as env:
        agent = train(env, steps=300, batch_size=100)
        assert ss.evaluate(agent, env, episodes=3, stochastic=True).lengths == [7] * 3


@MODES
def test_nested_spaces_are_batched_and_unbatched(mode):
    def make():
        return worlds.Bandit(MIXED, lambda _, a: a["gear"], PICTURES["picture in a dict"])

    with vector(make, mode) as env:
        agent, rows = train_with_rows(env, steps=60)
        gears = [action["gear"] for copy in env.envs for action in copy.actions]
        assert rows[0]["episode_return"] == pytest.approx(np.mean(gears))
        assert agent.distribution(env.reset()[0]).batch_shape == (3,)


@MODES
def test_evaluation_does_not_favour_short_episodes(mode):
    agent = train(worlds.Lottery(), steps=16)
    with vector(worlds.Lottery, mode, copies=8) as env:
        result = ss.evaluate(agent, env, episodes=203)
    assert len(result.returns) == 203
    assert result.mean == pytest.approx(25.5, abs=5)


def test_evaluation_of_environments_that_never_end_meets_the_cap(monkeypatch):
    monkeypatch.setattr("surestep.rollout.evaluation.EPISODE_CAP", 30)
    with vector(partial(worlds.Steady, truncates=False)) as env:
        assert ss.evaluate(train(env, steps=3), env, episodes=2).capped == 2


@pytest.mark.slow
def test_gymnasiums_own_vectorised_cartpole_is_learned_behind_a_wrapper():
    env = gym.wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("CartPole-v1", 8), buffer_length=9999
    )
    agent, rows = train_with_rows(env, steps=50_000)
    assert rows[-1]["episodes"] == pytest.approx(len(env.return_queue), abs=1)
    assert ss.evaluate(agent, env).mean >= 475


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, None])
def test_a_function_may_make_one_and_its_run_evaluates_and_resumes(workers, caplog):
    def make():
        return gym.make_vec("Pendulum-v1", 5, "async")

    settings = {"batch_size": 250, "eval_every": 500, "eval_episodes": 2}
    train(make, steps=1000, out="run", callback=stop_at(500), workers=workers, **settings)
    assert ss.resume("run", make, quiet=True).steps == 1000
    assert "A vector environment cannot be restored" in caplog.text
    assert ["eval_return" in row for row in rows_in("run")] == [False, True, False, True]
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"envs": 4}, "runs its own 3 environments. For envs = 4"),
        ({"workers": 2}, "For workers = 2"),
        ({"on_env_error": "restart"}, "For on_env_error"),
        ({"eval_every": 10}, "eval_every needs further instances"),
        ({"max_episode_steps": 5}, "cannot reach a batched simulator's environments"),
    ],
)
def test_what_a_vector_environment_cannot_do_is_refused(settings, words):
    with vector(worlds.Drift) as env, pytest.raises(ss.InputError, match=words):
        train(env, **settings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            partial(worlds.Faulty, "nan_observation"),
            "Environment 0 of .* with nan at index 0 at step",
        ),
        (partial(worlds.Faulty, "nan_reward"), "Environment 0 of .* a reward of nan"),
        (partial(worlds.Faulty, "raise"), "the mesh is tangled"),
        (partial(worlds.Faulty, "die"), "process of environment [01] died"),
        (partial(worlds.Forking, "die"), "process of environment [01] died"),
    ],
)
def test_a_failing_environment_stops_the_run_with_its_cause(make, words):
    with pytest.raises(ss.EnvError, match=words) as caught:
        train(lambda: AsyncVectorEnv([make] * 2), steps=200, batch_size=20)
    assert caught.value.agent.steps == 40
    assert not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:EnvPool seeds")
def test_envpool_episodes_are_counted_without_their_filler_steps(envpool):
    pool = envpool.make_gymnasium("CartPole-v1", num_envs=8, num_threads=1, seed=0)
    agent, rows = train_with_rows(pool, steps=50_000, log_info="elapsed_step")
    assert agent.steps == 50_000
    assert {row["reward_per_step"] for row in rows} == {1}  # a filler's reward is 0
    assert all(row["episode_return"] == row["info/elapsed_step"] for row in rows)
    assert ss.evaluate(agent, pool).mean >= 475
    assert ss.evaluate(agent, "CartPole-v1").mean >= 475


def test_envpool_takes_continuous_actions_and_keeps_last_observations(envpool):
    pool = envpool.make_gymnasium("Pendulum-v1", num_envs=2, max_episode_steps=5)
    with sampler_for(pool) as sampler:
        batch = collect(sampler, agent_for(sampler), 15).batch
    assert batch.lengths.tolist() == [5] * 6
    assert batch.endings.tolist() == [Ending.TRUNCATED] * 6
    # A pendulum's angle moves by its new speed times 0.05 s.
    before, after = batch.observations[batch.last_rows], batch.last_observations
    turned = np.angle((after[:, 0] + 1j * after[:, 1]) / (before[:, 0] + 1j * before[:, 1]))
    np.testing.assert_allclose(turned, 0.05 * after[:, 2], atol=1e-4)


def test_an_asynchronous_envpool_is_refused(envpool):
    with pytest.raises(ss.InputError, match="asynchronous EnvPool"):
        train(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))


@MODES
def test_each_episode_has_a_stream_and_returns_are_in_the_order_of_their_ends(mode):
    makers = [partial(worlds.Steady, length=length) for length in (3, 2)]
    with closing(SyncVectorEnv(makers, autoreset_mode=mode)) as env, sampler_for(env) as sampler:
        batch = collect(sampler, agent_for(sampler), 4).batch
    assert batch.episode_returns.tolist()[:2] == [2, 3]
    assert batch.streams.tolist() == list(range(len(batch.lengths)))
    assert len(batch.lengths) > 2
