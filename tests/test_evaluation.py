import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest

import surestep as ss
from tests import worlds
from tests.helpers import WORLDS, run, train


@pytest.fixture(scope="module")
def agent():
    return train(worlds.Steady, steps=64)


def test_short_episodes_are_not_favoured_by_parallel_environments(agent):
    alone, shared = (ss.evaluate(agent, worlds.Lottery, 400, workers=count) for count in (1, 3))
    assert shared == alone
    assert alone.lengths.count(50) == pytest.approx(200, abs=30)  # three standard deviations
    assert (alone.mean, alone.std) == pytest.approx((np.mean(alone.returns), np.std(alone.returns)))


def test_an_environment_that_never_ends_meets_the_cap(agent, caplog):
    endless = partial(worlds.Steady, truncates=False)
    result = ss.evaluate(agent, endless, episodes=1)
    assert (result.lengths, result.capped) == ([10_000], 1)
    assert "cut at 10,000 steps" in caplog.text
    longer = ss.evaluate(agent, endless, episodes=1, max_episode_steps=10_500)
    assert (longer.lengths, longer.capped) == ([10_500], 0)


def test_returns_are_the_raw_ones_that_gymnasium_counts():
    agent = train("Pendulum-v1", steps=4096)
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1"))
    assert ss.evaluate(agent, env, episodes=3).returns == pytest.approx(list(env.return_queue))


def test_actions_are_the_most_likely_unless_sampling_is_asked_for():
    env = worlds.Bandit(gym.spaces.Box(-1, 1, ()), lambda _, action: action, look=lambda: [0, 0])
    agent = ss.Agent(ss.TRPO(initial_std=0.1), env.observation_space, env.action_space)
    assert ss.evaluate(agent, env).returns == [0] * 10
    sampled = ss.evaluate(agent, env, episodes=400, stochastic=True)
    assert sampled.std == pytest.approx(0.1, rel=0.15)
    assert sampled == ss.evaluate(agent, env, episodes=400, stochastic=True)
    assert not set(sampled.returns) & set(ss.evaluate(agent, env, seed=1, stochastic=True).returns)


def test_the_runs_environment_is_recorded_and_reused(cli):
    settings = {
        "env_args": {"reward": 3},
        "wrappers": [f"{WORLDS}:doubled"],
        "max_episode_steps": 4,
    }
    train(f"{WORLDS}:Steady", steps=64, out="run", **settings)
    status, output, _ = cli("eval", "run", "--json", "--episodes", 2)
    expected = {
        "mean": 24,
        "std": 0,
        "returns": [24, 24],
        "lengths": [4, 4],
        "capped": 0,
        "level": None,
    }
    assert (status, json.loads(output)) == (0, expected)
    assert "Mean return 8," in cli("eval", "run", "--env-arg", "reward=1")[1]


def test_a_python_environment_passed_again_gets_its_recorded_arguments():
    train(worlds.Steady, steps=64, out="run", env_args={"reward": 3}, max_episode_steps=4)
    assert [ss.evaluate(path, worlds.Steady).mean for path in ("run", "run/agent.zip")] == [12, 12]


@pytest.mark.parametrize("workers", [1, 2])
def test_what_a_simulator_prints_stays_out_of_the_json(agent, workers):
    agent.save("a.zip")
    result = run("eval", "a.zip", "--env", f"{WORLDS}:Chatty", "--json", "--workers", workers)
    assert json.loads(result.stdout)["mean"] == 10
    assert result.stderr.count("from C") == result.stderr.count("from Python") == 10


def test_another_environment_starts_clean_and_must_fit(caplog):
    train(f"{WORLDS}:Steady", steps=64, out="run", env_args={"reward": 3})
    assert ss.evaluate("run", f"{WORLDS}:Drawn").mean == 10
    assert "env_args are not used" in caplog.text
    with pytest.raises(ss.InputError, match="does not fit CartPole-v1, whose observation space"):
        ss.evaluate("run", "CartPole-v1")


def test_code_named_by_an_agent_file_runs_only_if_the_user_names_it_too(cli):
    source = "open('ran', 'w').close()\nimport gymnasium\n"
    Path("theirs.py").write_text(f"{source}make = lambda: gymnasium.make('CartPole-v1')\nwrap = id")
    agent = train("CartPole-v1", steps=64)
    for recorded, words in [
        ({"env": "theirs.py:make"}, "--env 'theirs.py:make'"),
        ({"env": "theirs:CartPole-v1"}, "--env 'theirs:CartPole-v1'"),
        ({"env": "CartPole-v1", "wrappers": ["theirs.py:wrap"]}, "--wrapper 'theirs.py:wrap'"),
    ]:
        agent.env_settings = agent.env_settings.replace(**recorded)
        agent.save("gift/agent.zip")
        for path in ("gift/agent.zip", "gift"):
            status, _, errors = cli("eval", path)
            assert (status, words in errors) == (2, True), errors
    assert cli("eval", "gift/agent.zip", "--env", "CartPole-v1")[0] == 2
    assert not Path("ran").exists()
    assert cli("eval", "gift/agent.zip", "--env", "theirs.py:make")[0] == 0
    assert Path("ran").exists()


def test_an_agent_file_of_a_plain_id_needs_no_env():
    train("CartPole-v1", steps=64, max_episode_steps=3).save("agent.zip")
    assert ss.evaluate("agent.zip").mean == 3


def test_a_fault_in_evaluation_is_named(agent):
    with pytest.raises(ss.EnvError, match="reward of nan at step 5 of evaluation episode 2"):
        ss.evaluate(agent, worlds.Faulty("nan_reward"))


def test_a_video_has_a_frame_per_step_and_text_goes_to_stderr(agent, capsys):
    ss.evaluate(agent, worlds.Drawn, episodes=2, video="films/a.mp4")
    with imageio.get_reader("films/a.mp4") as film:
        brightness = [frame.mean() for frame in film.iter_data()]
    assert brightness == pytest.approx(list(range(20, 201, 20)) * 2, abs=4)
    ss.evaluate(agent, worlds.Drawn, episodes=1, render=True)
    assert capsys.readouterr().err.splitlines() == [f"tick {time}" for time in range(11)]
    with pytest.raises(ss.InputError, match="must have render_mode rgb_array"):
        ss.evaluate(agent, worlds.Steady, video="b.mp4")


def test_a_callback_cannot_evaluate_on_the_instance_that_trains():
    env = worlds.Steady()
    with pytest.raises(ss.InputError, match="in the middle of training"):
        train(env, steps=64, callback=lambda _, agent: ss.evaluate(agent))
    assert ss.evaluate(train(env, steps=64)).mean == 10
