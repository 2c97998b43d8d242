"""One contract, wherever the environments run. test_ray.py runs it again, on a cluster."""

from functools import partial

import numpy as np
import pytest

import surestep as ss
from surestep.data.batch import Ending
from tests import worlds
from tests.helpers import SMALL, agent_for, collect, rows_in, sampler_for, stop_at, train, weights


@pytest.mark.parametrize("ending", [Ending.TERMINATED, Ending.TRUNCATED])
def test_segments_say_why_they_end_and_keep_their_last_observation(placed, ending):
    env = partial(worlds.Steady, length=5, counter=True, terminates=ending == Ending.TERMINATED)
    with sampler_for(env, envs=2, **placed) as sampler:
        agent = agent_for(sampler)
        first, second, third = (collect(sampler, agent, steps) for steps in (7, 3, 20))
    assert first.batch.observations.argmax(1).tolist() == [0, 1, 2, 3, 4, 0, 1] * 2
    assert first.batch.lengths.tolist() == [5, 2] * 2
    assert first.batch.endings.tolist() == [ending, Ending.CUT] * 2
    assert first.batch.last_observations.argmax(1).tolist() == [5, 2] * 2
    assert first.batch.streams.tolist() == [0, 0, 1, 1]
    assert second.batch.observations.argmax(1).tolist() == [2, 3, 4] * 2
    assert second.batch.endings.tolist() == [ending] * 2
    assert second.batch.starts_episode.tolist() == [False] * 2
    assert second.episode_returns.tolist() == second.episode_lengths.tolist() == [5, 5]
    assert third.batch.starts_episode.tolist() == [True] * 8


def test_environments_that_are_one_object_are_refused(placed):
    env = worlds.Drift()
    with pytest.raises(ss.InputError, match="same environment every time"):
        train(lambda: env, **placed)


def test_every_environment_is_closed(placed, tmp_path):
    class Tidy(worlds.Drift):
        def close(self):
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    train(Tidy, steps=256, **placed, **SMALL)
    assert (tmp_path / "closed").read_text() == "xxxx"


def test_a_run_that_is_stopped_and_resumed_here_is_the_run_of_one_process(placed):
    settings = {"steps": 1024, "eval_every": 512, "eval_episodes": 3, **SMALL}
    alone = train("Pendulum-v1", out="alone", **settings)
    train("Pendulum-v1", out="run", callback=stop_at(512), **settings, **placed)
    assert weights(ss.resume("run", quiet=True)) == weights(alone)
    assert rows_in("run", ["seconds"]) == rows_in("alone", ["seconds"])


def test_masks_and_memory_arrive_as_from_one_process(placed):
    rollouts = []
    for where in ({}, placed):
        with sampler_for(worlds.Doors, envs=3, **where) as sampler:
            agent = agent_for(sampler, see_previous=True)
            rollouts.append([collect(sampler, agent, steps) for steps in (9, 4)][-1])
    for name, array in vars(rollouts[0].batch).items():
        assert np.array_equal(array, getattr(rollouts[1].batch, name)), name


def test_a_failure_names_the_environment_and_keeps_the_users_traceback(placed):
    class Leaky(worlds.Drift):
        def step(self, action):
            raise OSError("the pump leaks")

    with pytest.raises(ss.EnvError, match=r"Environment \d of Leaky raised OSError") as caught:
        train(Leaky, steps=64, envs=2, **placed)
    assert "in step" in caught.value.user_traceback
