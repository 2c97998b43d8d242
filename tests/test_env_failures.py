import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import surestep as ss
from tests.helpers import (
    WORLDS,
    rows_in,
    run,
    start,
    stop_at,
    train,
    train_with_rows,
    wait_until,
    weights,
)
from tests.worlds import Faulty, Steady

TWO_COPIES = {"envs": 2, "batch_size": 32, "steps": 320}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("fault", "at", "words"),
    [
        ("nan_reward", 25, "returned a reward of nan"),
        ("inf_reward", 25, "returned a reward of -inf"),
        ("two_rewards", 25, "returned a reward that is not one number"),
        ("nan_observation", 25, "returned an observation with nan at index 0"),
        ("inf_observation", 30, "returned an observation with inf at index 0"),  # an episode's last
        ("wide_observation", 25, r"returned an observation of shape \(2,\)"),
        ("scalar_observation", 25, r"returned an observation of shape \(\)"),
        ("no_observation", 25, "returned an observation that is not an array"),
        ("old_step", 25, "returned 4 values from step"),
        ("raise", 25, "raised RuntimeError: the mesh is tangled"),
        ("exit", 25, "raised SystemExit"),
    ],
)
def test_a_bad_step_is_named_and_the_last_good_agent_is_kept(fault, at, words, workers):
    settings = {**TWO_COPIES, "env_args": {"fault": fault, "at": at}}
    message = rf"Environment (0 of Faulty {words}.* step {2 * at - 1}|1 .* step {2 * at})\b"
    with pytest.raises(ss.EnvError, match=message) as caught:
        train(Faulty, workers=workers, out="run", **settings)
    assert "is in run" in str(caught.value)
    healthy = train(Steady, callback=stop_at(32), **TWO_COPIES)
    assert weights(ss.Agent.load("run")) == weights(caught.value.agent) == weights(healthy)
    assert not psutil.Process().children()


@pytest.mark.parametrize(
    ("fault", "words"),
    [("old_reset", r"not \(observation, info\)"), ("nan_reset", "nan .* reset after step 10")],
)
def test_a_bad_reset_is_named(fault, words):
    with pytest.raises(ss.EnvError, match=words):
        train(Faulty(fault))


def test_the_old_step_is_recognised_behind_a_wrapper():
    with pytest.raises(ss.EnvError, match="4 values from step"):
        train(gym.wrappers.TimeLimit(Faulty("old_step"), 100))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers", "words"),
    [("die", 2, "was killed by SIGKILL"), ("hang", 2, "hung past"), ("hang", 1, "hung past")],
)
def test_a_dead_or_hung_worker_stops_the_run_with_the_cause(fault, workers, words):
    env, timeout = partial(Faulty, fault, once="failed"), 1 if fault == "hang" else None
    with pytest.raises(ss.EnvError, match=f"{words}.* step (49|50)"):
        train(env, workers=workers, step_timeout=timeout, out="run", **TWO_COPIES)
    assert ss.Agent.load("run").steps == 32
    assert not psutil.Process().children()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "workers"), [("raise", 1), ("nan_observation", 2), ("die", 2), ("hang", 2)]
)
def test_restart_drops_that_episode_and_goes_on(fault, workers, caplog):
    env, timeout = partial(Faulty, fault, once="failed"), 1 if fault == "hang" else None
    _, rows = train_with_rows(
        env, workers=workers, on_env_error="restart", step_timeout=timeout, **TWO_COPIES
    )
    # The fault is on the fifth step of an episode that began in the second batch.
    assert [row["batch_size"] for row in rows] == [32, 27, *[32] * 8]
    assert {row["episode_return"] for row in rows} == {10}
    assert (rows[-1]["steps"], rows[-1]["episodes"]) == (320, 16 + 2 + 13)
    assert caplog.text.count("is dropped") == 1
    assert not psutil.Process().children()


def test_restarts_do_not_depend_on_the_workers():
    settings = {"on_env_error": "restart", **TWO_COPIES}
    one, two = (train(partial(Faulty, "raise"), workers=count, **settings) for count in (1, 2))
    assert weights(one) == weights(two)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "at", "workers", "limit", "restarts"),
    [
        ("raise", 25, 1, 4, 4),
        ("raise", 25, 2, 4, 4),
        ("die", 25, 2, 2, 2),
        ("raise", 1, 1, 100, 0),  # six in a row end the batch, before its notices are shown
        ("die", 1, 2, 100, 0),
    ],
)
def test_restarts_are_bounded(fault, at, workers, limit, restarts, caplog):
    settings = {"on_env_error": "restart", "max_env_restarts": limit, **TWO_COPIES}
    with pytest.raises(ss.EnvError, match="Restarting did not help"):
        train(partial(Faulty, fault, at), workers=workers, **settings)
    assert caplog.text.count("is dropped") == restarts


@pytest.mark.parametrize("workers", [1, 2])
def test_the_restart_limit_is_for_all_workers_together(workers):
    settings = {"envs": 4, "steps": 128, "on_env_error": "restart", "workers": workers}
    assert train(partial(Faulty, "raise"), max_env_restarts=4, **settings).steps == 108
    with pytest.raises(ss.EnvError):
        train(partial(Faulty, "raise"), max_env_restarts=3, **settings)


@pytest.mark.parametrize(("fault", "workers"), [("raise", 1), ("die", 2)])
def test_restart_tries_again_if_an_environment_cannot_be_made_at_once(fault, workers, caplog):
    def make():
        if Path("failed").exists() and not Path("refused").exists():
            Path("refused").touch()
            raise RuntimeError("the licence is busy")
        return Faulty(fault, once="failed")

    assert train(make, workers=workers, on_env_error="restart", **TWO_COPIES).steps == 315
    assert "the licence is busy" in caplog.text


def test_a_run_whose_every_episode_failed_is_no_success():
    with pytest.raises(ss.EnvError, match="nothing was learned"):
        train(partial(Faulty, "raise", at=2), envs=2, steps=8, on_env_error="restart")


def test_the_old_reset_is_recognised():
    class Old(Steady):
        def reset(self):
            return 0

    with pytest.raises(ss.EnvError, match="old Gym's reset"):
        train(Old)


@pytest.mark.slow
def test_a_busy_worker_gets_time_to_close_its_environments(tmp_path):
    class SlowToClose(Faulty):
        def close(self):
            time.sleep(0.7)
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    train(partial(SlowToClose, "hang"), envs=4, workers=2, max_time=4)
    assert (tmp_path / "closed").read_text() == "xxxx"


def test_a_worker_lost_between_batches_is_replaced():
    def kill_one(row, _):
        if row["steps"] == 64:
            psutil.Process().children()[0].kill()

    agent = train(Steady, workers=2, on_env_error="restart", callback=kill_one, **TWO_COPIES)
    assert agent.steps == 319


def test_a_slow_simulator_is_not_a_hung_one():
    slow = {"env_args": {"pause": 0.2}, "envs": 2, "steps": 12, "step_timeout": 1}
    assert train(f"{WORLDS}:Drift", **slow).steps == 12


def test_the_users_exception_shows_its_traceback_and_a_bad_value_does_not():
    raised, bad = (
        run("train", f"{WORLDS}:Faulty", "--env-arg", f"fault={fault}", "--workers", 2)
        for fault in ("raise", "nan_reward")
    )
    assert (raised.returncode, bad.returncode) == (1, 1)
    assert 'worlds.py", line' in raised.stderr
    assert "Traceback" not in bad.stderr
    assert "--on-env-error restart" in bad.stderr


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_the_trainer_even_if_a_simulator_holds_the_gil(ending):
    arguments = ["--env-arg", "fault=hang_with_gil", "--env-arg", "once=hung", "--out", "run"]
    with start("train", f"{WORLDS}:WithChild", *arguments, "--envs", 2, "--workers", 2) as trainer:
        wait_until(lambda: Path("hung").exists() and Path("hung").read_text())
        family = psutil.Process(trainer.pid).children(recursive=True)
        os.kill(trainer.pid, ending)
        trainer.wait(30)
    assert len(family) == 4
    wait_until(lambda: all(map(is_gone, family)), seconds=10)
    assert rows_in("run") == []
