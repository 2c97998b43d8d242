from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import surestep as ss
from surestep.spaces.observations import ImageShape
from tests.helpers import agent_for, collect, sampler_for, train, train_with_rows, weights
from tests.worlds import Bandit, Drift

SPACES = [
    Box(-1, 1, (2,), np.float64),
    Box(0.1, 0.3, (2,), np.float32),
    Box(-1, 1, (2,), np.float16),
    Box(-3, 3, (2,), np.int32),
    Box(0, 255, (2,), np.uint8),
    Box(0, 1, (2,), bool),
    Box(-2, 2, ()),
    Box(-2, 2, (2, 3)),
    Box(0, 1000, (1,)),
    Box(5, np.inf, (2,)),
    Box(-np.inf, -5, (2,)),
    Box(-np.inf, np.inf, (2,)),
    Box(np.float32([0, 7, -np.inf]), np.float32([1, 7, np.inf])),
    Discrete(3, start=-1),
    Discrete(1),
    MultiDiscrete([2, 3], start=[-1, 5]),
    MultiDiscrete([[2, 3], [4, 2]], np.int8),
    MultiBinary([2, 2]),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_each_space_works_as_observation_and_action_through_save_and_load(space):
    env = Bandit(space, lambda _, action: np.sum(action, dtype=float), observation_space=space)
    agent = train(env, steps=256, batch_size=128, initial_std=2)
    agent.save("agent.zip")
    loaded, observation = ss.Agent.load("agent.zip"), space.sample()
    assert (loaded.observation_space, loaded.action_space) == (space, space)
    np.testing.assert_array_equal(loaded.predict(observation), agent.predict(observation))
    assert len(env.actions) == 256
    for action in (*env.actions, loaded.predict(observation, stochastic=True)):
        assert (action.dtype, action.shape) == (space.dtype, space.shape)
        assert space.contains(action)
    policy = loaded.distribution([observation] * 5)
    assert (policy.batch_shape, policy.event_shape) == ((5,), space.shape)
    assert torch.isfinite(policy.log_prob(policy.sample()) + policy.entropy()).all()


@pytest.mark.parametrize(
    "space", [Discrete(3, start=-1), MultiDiscrete([2, 3], start=[-1, 5])], ids=str
)
def test_copying_the_observation_is_learned_where_spaces_have_starts(space):
    env = Bandit(space, lambda seen, action: np.mean(seen == action), observation_space=space)
    agent = train(env, steps=6000, batch_size=200, max_kl=0.05)
    space.seed(0)
    for observation in (space.sample() for _ in range(30)):
        np.testing.assert_array_equal(agent.predict(observation), observation)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "best", "tolerance"),
    [(Box(0, 1000, (1,)), 800, 20), (Box(5, np.inf, ()), 7, 0.1), (Box(-3, 3, (2,), int), 2, 0)],
)
def test_the_best_action_of_a_box_is_learned_in_its_own_units(space, best, tolerance):
    env = Bandit(space, lambda _, action: -np.abs(action - best).sum())
    agent = train(env, steps=8000, batch_size=200, max_kl=0.05)
    np.testing.assert_allclose(agent.predict([0, 0]), best, atol=tolerance)


@pytest.mark.parametrize(("unit", "offset"), [(1e-9, 0), (1e9, 0), (1, 1e4)])
def test_observations_are_standardised_whatever_their_unit(unit, offset):
    space = Box(offset - unit, offset + unit, (1,))
    env = Bandit(Discrete(2), lambda seen, action: float(action == (seen[0] > offset)), space)
    agent = train(env, steps=3000, batch_size=200, max_kl=0.05)
    assert [agent.predict([offset + sign * unit / 2]) for sign in (-1, 1)] == [0, 1]


def test_the_first_std_is_a_share_of_the_half_range():
    policy = ss.Agent(ss.TRPO(initial_std=0.5), Box(-1, 1, (2,)), Box(0, 1000, (1,))).distribution(
        [[0, 0]]
    )
    assert (policy.mean.item(), policy.stddev.item()) == pytest.approx((500, 250))


@pytest.mark.parametrize(
    "reward", [np.float32(2), np.array([2.0]), np.array([[2]]), np.uint8(2), 2, torch.tensor(2.0)]
)
def test_any_single_number_is_a_reward(reward):
    _, rows = train_with_rows(Bandit(Discrete(2), lambda *_: reward), steps=16)
    assert rows[0]["episode_return"] == 2


def test_the_environment_gets_the_clipped_action_and_the_learner_the_sampled_one():
    env = Bandit(Box(-1, 1, (1,)), lambda *_: 0.0)
    with sampler_for(env, envs=1) as sampler:
        batch = collect(sampler, agent_for(sampler, initial_std=3), 2000).batch
    assert batch.actions.std() == pytest.approx(3, rel=0.1)
    np.testing.assert_array_equal(env.actions, batch.actions.clip(-1, 1))


def test_an_environment_that_reuses_its_buffer_trains_like_one_that_environments():
    copying, reusing = (train(partial(Drift, reuses_buffer=x), steps=4096) for x in (False, True))
    assert weights(copying) == weights(reusing)


def test_an_environment_that_overwrites_its_action_changes_nothing():
    class Scribbling(Drift):
        def step(self, action):
            result = super().step(action)
            action[:] = 99
            return result

    assert weights(train(Scribbling, steps=2048)) == weights(train(Drift, steps=2048))


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (gym.spaces.Text(5), "action space is a Text"),
        (gym.spaces.Graph(Box(0, 1), None), "action space is a Graph"),
        (gym.spaces.Sequence(Discrete(2)), "action space is a Sequence"),
        (Dict(a=Tuple([Discrete(2), gym.spaces.Text(5)])), "part 'a.1' is a Text"),
        (Dict(), "0 numbers"),
        (Discrete(10**9), "1,000,000,000 numbers"),
        (Box(0, 1, (0,)), "0 numbers"),
    ],
)
def test_a_space_that_cannot_work_is_refused_by_name(space, words):
    with pytest.raises(ss.InputError, match=words):
        train(Bandit(space, None))


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (Box(0, 1, (2,)), [1, 2, 3], r"shape \(3,\), where its space has shape \(2,\)"),
        (Box(0, 1, (2,)), (np.zeros(2), {}), "not an array of numbers"),
        (Box(0, 1, (2,)), [0, np.nan], "nan at index 1"),
        (Discrete(3, start=-1), 2, "outside Discrete"),
        (Discrete(3), 0.5, "outside Discrete"),
        (MultiBinary(2), [0, 2], "outside MultiBinary"),
        (Dict(a=Discrete(2), b=Box(0, 1, (2,))), {"a": 0}, "without the part 'b'"),
        (
            Dict(a=Discrete(2), b=Box(0, 1, (2,))),
            {"a": 0, "b": [0, np.inf]},
            "'b' with inf at index 1",
        ),
        (Tuple([Discrete(2), Discrete(2)]), 1, "without the part '0'"),
        (Box(0, 255, (8, 8), np.uint8), np.full((8, 8), 0.5), "do not fit its space's uint8"),
    ],
)
def test_predict_says_what_is_wrong_with_an_observation(space, observation, words):
    with pytest.raises(ss.InputError, match=words):
        ss.Agent(ss.TRPO(), space, Discrete(2)).predict(observation)


@pytest.mark.parametrize(
    ("shape", "channels", "height", "width"),
    [((17, 9, 9), 17, 9, 9), ((8, 8, 17), 17, 8, 8), ((210, 160, 3), 3, 210, 160)],
)
def test_a_square_is_the_board_and_the_other_axis_its_planes(shape, channels, height, width):
    picture = ImageShape.of(gym.spaces.Box(0, 1, shape))
    assert (picture.channels, picture.height, picture.width) == (channels, height, width)
