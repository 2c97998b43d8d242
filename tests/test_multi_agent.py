"""PettingZoo's parallel environments, with a shared policy or one for each group."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from mpe2 import simple_spread_v4

import surestep as ss
from surestep.data.batch import Ending
from surestep.diagnostics.history import Histories
from surestep.rollout.collector import RolloutRequest
from surestep.storage.run_folder import RunFolder
from tests.helpers import (
    ROOT,
    TINY,
    agent_for,
    rows_in,
    sampler_for,
    train,
    train_with_rows,
    weights,
)
from tests.multi_agent import Relay, Workshop

SPREAD = "mpe2:mpe/simple_spread-v4"


def test_each_agent_has_episodes_of_its_own_and_absent_ones_take_no_steps():
    with sampler_for(Relay, envs=1) as sampler:
        rollout = sampler.collect(RolloutRequest(agent_for(sampler).actor(), 0, 8))
    batch, episodes = rollout.batch, {}
    for stream, first, length, last in zip(
        batch.streams, batch.first_rows, batch.lengths, batch.last_observations, strict=True
    ):
        assert (batch.observations[first : first + length, 0] == stream).all()
        times = batch.observations[first : first + length, 1].tolist()
        episodes[stream] = episodes.get(stream, [None])[:-1] + times + [last[1]]
    assert episodes == {0: [0, 1, 2], 1: [0, 1, 2, 3, 4], 2: [3, 4, 5]}
    ends = dict(zip(batch.streams, batch.endings, strict=True))
    assert ends == {0: Ending.TERMINATED, 1: Ending.TRUNCATED, 2: Ending.TERMINATED}
    assert (rollout.steps, sorted(rollout.episode_returns)) == (8, [2, 6, 8])


@pytest.mark.parametrize("settings", [{"batch_size": 64}, {"algo": "racer", **TINY}])
def test_a_run_meets_its_total_for_any_workers_and_resumes(settings, caplog):
    settings = {"envs": 3, "steps": 303, "log_info": "fuel", "eval_every": 200, **settings}
    alone, rows = train_with_rows(Relay, **settings)
    assert (alone.steps, rows[-1]["steps"], rows[0]["info/fuel"]) == (303, 303, 2)
    assert rows[-1]["eval_return"] == pytest.approx((2 + 8 + 6) / 3)
    assert weights(train(Relay, workers=2, out="run", **settings)) == weights(alone)
    assert ss.resume("run", Relay, steps=333, workers=1, quiet=True).steps == 333
    assert "multi-agent environment cannot be restored" in caplog.text


def test_an_instance_a_time_limit_and_a_wrapper():
    agent = train(Relay(), steps=20)
    assert ss.evaluate(agent, Relay(), episodes=1).lengths == [5]
    wrapped = []
    settings = {"max_episode_steps": 3, "wrappers": [lambda env: wrapped.append(env) or env]}
    result = ss.evaluate(agent, Relay, episodes=1, **settings)
    assert (result.returns, result.capped, type(wrapped[0])) == ([(2 + 6) / 2], 0, Relay)


@pytest.mark.parametrize(("fault", "workers"), [("nan", 1), ("dies", 2)])
def test_a_failed_environment_is_replaced_and_no_broken_episode_is_reported(fault, workers, caplog):
    settings = {"envs": 2, "steps": 30, "workers": workers, "on_env_error": "restart"}
    _, rows = train_with_rows(partial(Relay, fault), **settings)
    assert rows[0]["episode_return"] == pytest.approx((2 + 8 + 6) / 3, abs=1)
    assert "Its episode is dropped" in caplog.text


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (partial(Relay, "nan"), "returned a reward of nan"),
        (partial(Relay, "forgets"), "returned no reward for the agent 'a'"),
        ("mpe2.simple_spread_v4:env", "agents take turns"),
    ],
)
def test_what_cannot_be_learned_from_is_named(env, cause):
    with pytest.raises(ss.SurestepError, match=cause):
        train(env, envs=1, steps=100)


def test_agents_with_different_spaces_get_a_policy_for_each_group():
    def unpaid(env):
        step = env.step
        env.step = lambda actions: (setattr(env, "bonus", 0), step(actions))[1]
        return env

    agents, rows = train_with_rows(Workshop, steps=6000, batch_size=200, envs=4, wrappers=[unpaid])
    assert list(agents) == ["arm", "switch"]
    assert {row["policy"] for row in rows} == {"arm", "switch"}
    assert (agents["arm"].steps, agents["switch"].steps) == (4000, 2000)
    assert agents["switch"].predict(np.arange(3)).tolist() == [0, 1, 2]
    assert agents["arm"].predict([[-0.3], [0.3]])[:, 0] == pytest.approx([-0.3, 0.3], abs=0.15)
    assert ss.evaluate(agents, episodes=20).mean > -0.1


@pytest.mark.parametrize("settings", [{"batch_size": 60}, {"algo": "vracer", **TINY}])
def test_groups_learn_the_same_on_any_workers(settings):
    alone, shared = (train(Workshop, steps=720, envs=4, workers=n, **settings) for n in (1, 2))
    assert all(weights(alone[name]) == weights(shared[name]) for name in ("arm", "switch"))


def test_a_central_critic_sees_the_state_and_the_policy_does_not():
    settings = {"steps": 1200, "batch_size": 200, "envs": 4, "critic": "linear"}
    arm = train(Workshop, central_critic=True, **settings)["arm"]
    poor, rich = ({"own_observation": [0.2], "global_state": [bonus]} for bonus in (0, 10))
    assert arm.value(rich) - arm.value(poor) == pytest.approx(10, abs=0.5)
    assert arm.predict([0.2]).shape == (1,)
    with pytest.raises(ss.InputError, match=r"needs state\(\), which Relay lacks"):
        train(Relay, central_critic=True)


@pytest.mark.parametrize("flags", [[], ["--central-critic"]])
@pytest.mark.slow
def test_every_command_works_on_a_run_with_groups(flags, cli):
    flags = [*flags, "--batch-size", 60, "--envs", 2, "--workers", 1, "--eval-every", 120]
    name = f"{ROOT}/tests/multi_agent.py:Workshop"
    assert cli("train", name, "--steps", 240, "--out", "run", *flags)[0] == 0
    assert cli("resume", "run", "--steps", 360)[0] == 0
    assert rows_in("run")[-1]["steps"] == 360
    for arguments in ("eval", "run"), ("eval", "run/best", "--env", name), ("report", "run"):
        status, _, error = cli(*arguments)
        assert status == 0, error
    assert "switch" in Path("run/report.html").read_text()
    status, _, error = cli("export", "run", "--out", "arm.onnx")
    assert (status, "arm" in error and "switch" in error) == (2, True)
    assert cli("export", "run/policies/arm.zip", "--out", "arm.onnx")[0] == 0


def test_the_curve_and_the_report_keep_the_groups_apart(monkeypatch):
    drawn = []
    monkeypatch.setattr("surestep.reporting.curve._draw", lambda x, *_: drawn.append(x) or b"")
    train(Workshop, steps=240, batch_size=60, envs=2, out="run")
    assert list(drawn[-1]) == list(Histories.read(RunFolder("run"))) == ["arm", "switch"]


def test_agents_in_memory_go_on_together():
    agents = train(Workshop, steps=240, batch_size=60, envs=2)
    ss.resume(agents, steps=480, workers=1, quiet=True)
    assert (agents["arm"].steps, agents["switch"].steps) == (320, 160)
    with pytest.raises(ss.InputError, match="go on together, as the dict"):
        ss.resume(agents["arm"], steps=960, workers=1, quiet=True)
    again = train(Workshop, init=agents, steps=6, envs=2, max_kl=1e-12)
    assert again["arm"].predict([0.3]) == pytest.approx(agents["arm"].predict([0.3]), abs=0.01)


@pytest.mark.slow
def test_speaker_listener_is_learned():
    task = "mpe2:mpe/simple_speaker_listener-v4"
    agents = train(task, steps="1M", gamma=0.9, central_critic=True)
    assert ss.evaluate(agents, episodes=200).mean > -15


def random_returns(episodes, **arguments):
    env, random, returns = simple_spread_v4.parallel_env(**arguments), np.random.default_rng(0), []
    for seed in range(episodes):
        env.reset(seed)
        returns.append(0)
        while env.agents:
            rewards = env.step({name: random.integers(5) for name in env.agents})[1]
            returns[-1] += np.mean(list(rewards.values()))
    return np.array(returns)


@pytest.mark.slow
def test_simple_spread_is_learned_clearly_above_random_play():
    arguments = {"N": 2}
    agent = train(SPREAD, env_args=arguments, gamma=0.9, steps=60_000)
    learned = np.array(ss.evaluate(agent, episodes=100).returns)
    chance = random_returns(100, **arguments)
    error = np.sqrt((learned.var() + chance.var()) / 100)
    assert learned.mean() > chance.mean() + 5 * error, (learned.mean(), chance.mean(), error)
