"""`Doors` fails if a masked action ever reaches it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten
from torch.distributions import kl_divergence

import surestep as ss
from surestep.maths.distributions import MASKED
from tests.helpers import ON_POLICY, SMALL, agent_for, collect, sampler_for, stop_at, train, weights
from tests.worlds import Doors, SavedDoors


@pytest.mark.parametrize("by", ["info", "method"])
@pytest.mark.parametrize("algo", ON_POLICY)
def test_the_best_open_door_is_learned_and_no_closed_one_is_tried(algo, by):
    env = partial(Doors, by)
    agent = train(env, algo, steps=4096, max_episode_steps=99, learning_rate=0.01, **SMALL)
    assert ss.evaluate(agent, episodes=20).mean == 7
    untrained = ss.Agent(agent.algorithm, agent.observation_space, agent.action_space)
    assert ss.evaluate(untrained, env, 20, stochastic=True, max_episode_steps=99).mean < 7


@pytest.mark.parametrize("settings", [{"workers": 2}, {"fast": False}, {"memory": "gru"}], ids=str)
def test_masks_hold_in_workers_on_the_plain_path_and_with_memory(settings):
    assert train(Doors, steps=1024, eval_every=512, **SMALL, **settings).steps == 1024


@pytest.mark.parametrize("env", [Doors, SavedDoors, partial(SavedDoors, "method")])
def test_a_resumed_run_has_its_masks(env):
    whole = train(env, steps=1024, **SMALL)
    train(env, steps=1024, out="run", callback=stop_at(512), **SMALL)
    assert weights(ss.resume("run", env, quiet=True)) == weights(whole)


@pytest.mark.parametrize("fast", [True, False])
def test_the_kl_of_a_step_is_that_of_the_masked_policies(fast):
    with sampler_for(Doors) as sampler:
        agent = agent_for(sampler, fast, normalize_observations=False)
        batch = collect(sampler, agent, 64).batch
    masks = batch.behaviour > MASKED
    assert masks.sum(1).tolist() == [2] * 256
    before = agent.distribution(batch.observations, masks)
    metrics = agent.learn(batch)
    kl = kl_divergence(before, agent.distribution(batch.observations, masks)).mean()
    assert 0.005 < metrics["kl"] == pytest.approx(kl.item(), rel=1e-3)
    assert metrics["entropy"] == pytest.approx(np.log(2), abs=1e-3)


def bits(*values):
    return np.int8(values)


NESTED = Dict(a=Discrete(3, start=4), b=Tuple([Box(0, 0, (1,), int), MultiBinary(2)]))


@pytest.mark.parametrize(
    ("space", "mask", "flat"),
    [
        (Discrete(4, start=-1), bits(0, 1, 0, 1), None),
        (MultiDiscrete([2, 3]), (bits(0, 1), bits(1, 0, 1)), [0, 1, 1, 0, 1]),
        (MultiBinary(3), bits(0, 1, 2), [1, 0, 0, 1, 1, 1]),
        (NESTED, {"a": bits(1, 1, 0), "b": (None, bits(2, 1))}, [1, 1, 0, 1, 1, 0, 1]),
        (Tuple([Discrete(2), Discrete(2)]), (None, bits(1, 0)), [True, True, True, False]),
    ],
)
def test_a_mask_allows_what_gymnasiums_own_sampling_does(space, mask, flat):
    def met(draw):
        return {tuple(flatten(space, draw())) for _ in range(200)}

    agent, expected = ss.Agent(ss.TRPO(), Discrete(1), space), met(lambda: space.sample(mask))
    for form in (mask, flat or list(mask)):
        assert met(partial(agent.predict, 0, form, stochastic=True)) == expected
        assert met(partial(agent.predict, 0, form)) <= expected


@pytest.mark.parametrize(
    ("space", "mask", "words"),
    [
        (Discrete(3), [0, 0, 0], "allows no action"),
        (Discrete(3), [1, 1], "2 entries, for 3 options"),
        (Discrete(3), [0, 1, 2], "other than 0 and 1"),
        (Discrete(3), "abc", "not an array"),
        (Discrete(3), [], "0 entries"),
        (MultiDiscrete([2, 2]), [1, 1, 0, 0], "allows no action"),
        (MultiBinary(2), [True, False], "0 or 1 to fix it, or 2"),
        (NESTED, {"a": [0, 0, 0], "b": (None, None)}, "for 'a' that allows no action"),
        (NESTED, {"a": None}, "without the part 'b.1'"),
        (NESTED, [], "0 entries"),
        (Box(0, 1, (2,)), [1, 1], "no discrete actions to mask"),
    ],
)
def test_a_mask_that_cannot_work_is_named(space, mask, words):
    with pytest.raises(ss.InputError, match=words):
        ss.Agent(ss.TRPO(), Discrete(1), space).act(0, mask)


def test_an_environment_that_allows_nothing_is_named():
    class Stuck(Doors):
        def look(self, over=False):
            return super().look(over or self.time == 3)

    with pytest.raises(ss.EnvError, match=r"Environment 0 of Stuck .* allows no action at step 3"):
        train(Stuck, envs=1)


def test_a_mask_lasts_one_step():
    class Sometimes(Doors):
        def step(self, action):
            taken.append((self.time, int(action)))
            self.time += 1
            info = {"action_mask": bits(0, 0, 0, 0, 1)} if self.time % 2 else {}
            return np.zeros(1), 0.0, False, False, info

    taken = []
    train(Sometimes("none"), steps=200)
    assert {action for time, action in taken if time % 2} == {4}
    assert {action for time, action in taken[2:] if not time % 2} == {0, 1, 2, 3, 4}


def test_taxi_is_never_driven_into_a_wall():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    agent = train("Taxi", steps=2048, wrappers=[Strict], envs=2)
    assert ss.evaluate(agent, episodes=2).mean >= -200  # a wrong pick-up would cost 10


class Middle(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(3)
    info = {}

    def reset(self, *, seed=None, options=None):
        return 0, dict(self.info)

    def step(self, action):
        assert action == 1
        return 0, 0.0, False, False, dict(self.info)


class MaskedAround(gym.vector.VectorWrapper):
    def action_masks(self):
        return np.tile([False, True, False], (self.num_envs, 1))


ByPluralKey = type("ByPluralKey", (Middle,), {"info": {"action_masks": np.array([0, 1, 0])}})
ByAttribute = type("ByAttribute", (Middle,), {"action_masks": np.array([0, 1, 0])})


@pytest.mark.parametrize(
    "make",
    [
        ByPluralKey,
        ByAttribute,
        lambda: gym.vector.SyncVectorEnv([ByPluralKey] * 2),
        lambda: gym.vector.SyncVectorEnv([ByAttribute] * 2),
        lambda: gym.vector.VectorWrapper(MaskedAround(gym.vector.SyncVectorEnv([Middle] * 2))),
    ],
)
def test_a_mask_is_found_wherever_it_is_offered(make):
    assert train(make, steps=64, envs=2).steps == 64


def test_a_vector_of_which_some_environments_have_masks_is_refused():
    with pytest.raises(ss.EnvError, match="some environments only"):
        train(gym.vector.SyncVectorEnv([Middle, ByAttribute]), steps=64)
