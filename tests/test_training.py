import random
import threading
import tomllib
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

import surestep as ss
from tests import worlds
from tests.helpers import SMALL, WORLDS, contents, rows_in, train, train_with_rows, weights


@pytest.mark.parametrize(
    ("steps", "envs", "batch_size", "sizes"),
    [
        (1000, 4, 256, [256, 256, 256, 232]),
        (1003, 4, 256, [256, 256, 256, 232]),
        (100, 4, 2048, [100]),
        (21, 3, 10, [9, 9, 3]),
        (3, 1, 1, [1, 1, 1]),
        (8, 4, 1, [4, 4]),
    ],
)
def test_the_step_budget_is_never_exceeded(steps, envs, batch_size, sizes):
    taken = []

    class Counting(worlds.Drift):
        def step(self, action):
            taken.append(None)
            return super().step(action)

    agent, rows = train_with_rows(Counting, steps=steps, envs=envs, batch_size=batch_size)
    assert [row["batch_size"] for row in rows] == sizes
    assert len(taken) == agent.steps == rows[-1]["steps"] == sum(sizes)


def test_a_seed_gives_one_run_whatever_its_type():
    plain, numpy, other = (train(worlds.Drift, steps=512, seed=s) for s in (7, np.int64(7), 8))
    assert weights(plain) == weights(numpy)
    assert weights(plain)["policy/layers.0.weight"] != weights(other)["policy/layers.0.weight"]


@pytest.mark.parametrize("fast", [True, False])
def test_global_random_states_and_thread_counts_are_left_alone_and_change_nothing(fast):
    def world():
        threads = [pool["num_threads"] for pool in threadpool_info()], torch.get_num_threads()
        numpy_state = np.random.get_state()
        states = random.getstate(), numpy_state[1].tobytes(), numpy_state[2]
        return threads, states, torch.get_rng_state().tolist()

    on_one = train(worlds.Drift, steps=4096, fast=fast)
    inside = []
    with threadpool_limits(2):
        torch.set_num_threads(2)
        before = world()
        on_two = train(
            worlds.Drift, steps=4096, fast=fast, callback=lambda *_: inside.append(world())
        )
        ss.evaluate(on_two, episodes=1, stochastic=True)
        after = world()
        torch.set_num_threads(1)
    assert after == before
    assert (set(inside[0][0][0]), inside[0][0][1]) == ({1}, 1)
    assert weights(on_one) == weights(on_two)


def test_rows_report_raw_returns_of_whole_episodes_across_batches():
    env = partial(worlds.Steady, length=100, reward=7.0)
    _, rows = train_with_rows(env, steps=768, log_info=["time"], **SMALL)
    assert [row["episode_return"] for row in rows] == [None, 700, None]
    assert [row["episodes"] for row in rows] == [0, 4, 4]
    assert [row["info/time"] for row in rows] == [None, 100, None]
    assert [row["reward_per_step"] for row in rows] == [7, 7, 7]


def test_an_info_key_that_never_comes_gets_one_notice(caplog):
    train(worlds.Steady, steps=768, log_info="success", **SMALL)
    assert caplog.text.count("without 'success'") == 1


@pytest.mark.draws
def test_a_run_folder_holds_the_documented_files_and_keys():
    train("CartPole-v1", steps=512, out="a/run", **SMALL)
    files = contents("a/run")
    assert {"settings.toml", "metrics.jsonl", "agent.zip", "checkpoint.zip"} < set(files)
    assert files["curve.png"].startswith(b"\x89PNG")
    common = {"steps", "seconds", "episodes", "reward_per_step", "episode_return"}
    step = {"kl", "max_kl", "accepted", "backtracks", "improvement"}
    fit = {"entropy", "explained_variance", "batch_size"}
    assert set(rows_in("a/run")[0]) >= common | step | fit
    settings = tomllib.loads(files["settings.toml"].decode())
    assert (settings["max_kl"], settings["versions"]["gymnasium"]) == (0.01, gym.__version__)


def test_without_out_nothing_is_written():
    train("HalfCheetah-v5", steps=64, eval_every=64, eval_episodes=1, max_episode_steps=5)
    assert not list(Path().iterdir())


def test_a_callback_adds_keys_as_strict_json_and_can_stop_the_run():
    def callback(row, agent):
        row.update(value=np.float32(agent.value([1.0])), odd=np.array([np.nan, 1]), path=Path("a"))
        return np.int64(row["steps"]) < 512

    agent = train(worlds.Steady, out="run", callback=callback, **SMALL)
    last = rows_in("run")[-1]
    assert (last["steps"], last["odd"], last["path"]) == (512, [None, 1], "a")
    assert last["value"] == pytest.approx(agent.value([1.0]))


def test_a_callback_that_raises_loses_nothing():
    with pytest.raises(ZeroDivisionError):
        train(worlds.Steady, out="run", callback=lambda row, _: 1 / (512 - row["steps"]), **SMALL)
    assert ss.Agent.load("run").steps == rows_in("run")[-1]["steps"] == 512


def test_predicting_and_evaluating_do_not_change_training():
    def meddle(_, agent):
        agent.predict(np.zeros(4), stochastic=True)

    plain = train("CartPole-v1", steps=2048, **SMALL)
    watched = train("CartPole-v1", steps=2048, eval_every=500, callback=meddle, workers=2, **SMALL)
    assert weights(watched) == weights(plain)


def test_periodic_evaluation_keeps_the_best_agent():
    # Steps this wild make the return go down as well as up.
    train(f"{WORLDS}:Drift", steps=2600, max_kl=20, eval_every=500, seed=3, out="run", **SMALL)
    scores = {row["steps"]: row["eval_return"] for row in rows_in("run") if "eval_return" in row}
    assert list(scores) == [512, 1024, 1536, 2048, 2560, 2600]
    best = ss.Agent.load("run/best.zip")
    assert best.steps == max(scores, key=scores.get)
    assert ss.evaluate(best, worlds.Drift, seed=3).mean == max(scores.values())


def test_the_best_agent_is_not_simply_the_last():
    class Fading(worlds.Steady):
        def reset(self, **arguments):
            self.reward -= 1
            return super().reset(**arguments)

    train(Fading, steps=1024, eval_every=256, out="run", **SMALL)
    assert ss.Agent.load("run/best.zip").steps == 256


def test_a_ready_made_environment_is_used_alone_and_left_open():
    env = worlds.Drift()
    env.close = lambda: pytest.fail("it is the user's")
    assert train(env, steps=100, workers=None).steps == 100
    for name in ("envs", "workers", "eval_every", "step_timeout"):
        with pytest.raises(ss.InputError, match=f"{name} needs further instances"):
            train(env, **{name: 2})


def test_training_works_outside_the_main_thread():
    agents = []
    job = partial(train, worlds.Drift, steps=64, workers=2, max_time=600)
    thread = threading.Thread(target=lambda: agents.append(job()))
    thread.start()
    thread.join()
    assert agents[0].steps == 64


def test_an_object_where_a_path_belongs_is_bad_input():
    for call in (ss.resume, ss.Agent.load, lambda value: train("CartPole-v1", config=value)):
        with pytest.raises(ss.InputError, match="must be a path"):
            call({})


def test_every_public_name_loads():
    assert [getattr(ss, name).__name__ for name in ss.__all__] == ss.__all__
