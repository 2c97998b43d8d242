"""Every algorithm, through every kind of observation and action."""

import copy
import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, flatten

import surestep as ss
from surestep.nets.numpy.mlp import NumpyMLP
from surestep.spaces.tree import leaves_of
from tests.helpers import (
    OFF_POLICY,
    ON_POLICY,
    agent_for,
    collect,
    sampler_for,
    train,
    train_with_rows,
    weights,
)
from tests.worlds import Bandit

VECTORS = {
    "box": Box(-1, 1, (2, 3), np.float64),
    "discrete": Discrete(3, start=-1),
    "multidiscrete": MultiDiscrete([2, 3, 3], start=[1, 0, -4]),
    "multibinary": MultiBinary(3),
    "tuple": Tuple([Box(0, 2, ()), Discrete(2), Box(-3, 3, (2,), int)]),
    "nested dict": Dict(
        [("z", Box(0, 9, (2,))), ("a", Dict({7: MultiBinary(2), 3: Tuple([Discrete(3)])}))]
    ),
}
PICTURES = {
    "channels last": Box(0, 255, (11, 13, 3), np.uint8),
    "channels first": Box(0, 255, (1, 12, 9), np.uint8),
    "grey": Box(0, 255, (9, 9), np.uint8),
    "stacked frames": Box(0, 255, (2, 8, 8, 3), np.uint8),
    "float picture": Box(0, 1, (2, 8, 8)),
    "picture in a dict": Dict(eye=Box(0, 255, (9, 9, 1), np.uint8), arm=Box(-1, 1, (3,))),
}
OBSERVATIONS = VECTORS | PICTURES


def same(space, first, second):
    return np.array_equal(flatten(space, first), flatten(space, second))


def has_only_boxes(space):
    return all(isinstance(leaf, Box) for leaf in leaves_of(space, "action").values())


# The learners share their handling of spaces. TRPO gets every pair, and the others each space once.
CASES = [
    *itertools.product(["trpo"], OBSERVATIONS, VECTORS),
    *(
        pytest.param(algo, *pair, marks=[pytest.mark.slow] * (algo not in ON_POLICY))
        for algo in [*ON_POLICY, *OFF_POLICY][1:]
        for pair in zip(
            OBSERVATIONS,
            itertools.cycle(
                n for n in VECTORS if algo not in ("ddpg", "naf") or has_only_boxes(VECTORS[n])
            ),
        )
    ),
]


@pytest.mark.parametrize(("algo", "observations", "actions"), CASES)
def test_train_save_load_predict(algo, observations, actions):
    seen, space = OBSERVATIONS[observations], VECTORS[actions]
    env = Bandit(space, lambda _, action: flatten(space, action)[0], seen)  # it checks each action
    own = {"critic_epochs": 1} if algo in ON_POLICY else {"warmup_steps": 40, "hidden": 8}
    own |= {
        "soft-trpo": {"policy_delay": 8, "policy_batch_size": 24},
        "sac": {"ratio_clip": 4, "warmup_steps": 32},
    }.get(algo, {})
    agent, rows = train_with_rows(env, algo, **{"steps": 48, "batch_size": 24, "hidden": 4, **own})
    assert all(0 < row["kl"] < 1 for row in rows)
    assert isinstance(agent.learner.policy.network, NumpyMLP) == (observations in VECTORS)
    agent.save("agent.zip")
    loaded, observation = ss.Agent.load("agent.zip"), seen.sample()
    assert (loaded.observation_space, loaded.action_space) == (seen, space)
    assert weights(loaded) == weights(agent)
    assert same(space, loaded.predict(observation), agent.predict(observation))
    assert space.contains(loaded.predict(observation, stochastic=True))
    assert loaded.value(observation) == agent.value(observation)
    policy = loaded.distribution([observation] * 2)
    assert (policy.log_prob(policy.sample()) + policy.entropy()).isfinite().tolist() == [True] * 2


MIXED = Dict(gear=Discrete(3, start=1), steer=Box(0, 10, (2,)), lamps=Tuple([MultiBinary(2)]))
BEST_MIXED = {"gear": 2, "steer": np.float32([2, 7]), "lamps": (np.int8([1, 0]),)}
OPTIMA = {
    "gaussian": (Box(-2, 6, (2,)), np.float32([-1, 4]), {}),
    "state-dependent std": (Box(-2, 6, (2,)), np.float32([-1, 4]), {"std": "state_dependent"}),
    "fixed std": (Box(-2, 6, (2,)), np.float32([-1, 4]), {"std": "fixed", "initial_std": 0.2}),
    "squashed": (Box(-2, 6, (2,)), np.float32([-1, 4]), {"distribution": "squashed"}),
    "beta": (Box(-2, 6, (2,)), np.float32([-1, 4]), {"distribution": "beta"}),
    "discrete": (Discrete(5, start=-2), 1, {}),
    "multidiscrete": (MultiDiscrete([3, 3, 4]), np.array([2, 0, 3]), {}),
    "multibinary": (MultiBinary(4), np.int8([1, 0, 0, 1]), {}),
    "tuple": (Tuple([Box(0, 1, ()), Discrete(3)]), (np.float32(0.8), 1), {}),
    "mixed dict": (MIXED, BEST_MIXED, {}),
    "mixed with beta": (MIXED, BEST_MIXED, {"distribution": "beta"}),
}
LARGE_STEPS = {
    "trpo": ss.TRPO(max_kl=0.1),
    "npg": ss.NPG(max_kl=0.1),
    "ppo": ss.PPO(learning_rate=0.01),
}


@pytest.mark.slow
@pytest.mark.parametrize(("space", "best", "settings"), OPTIMA.values(), ids=OPTIMA)
@pytest.mark.parametrize("algo", [LARGE_STEPS.get(x, x) for x in ON_POLICY], ids=ON_POLICY)
def test_a_known_optimum_is_learned(algo, space, best, settings):
    target = flatten(space, best)
    env = Bandit(
        space, lambda _, a: -abs(flatten(space, a) - target).sum(), look=lambda: np.zeros(2)
    )
    agent = train(
        env, algo, steps=4000, batch_size=160, hidden=8, **{"initial_std": 0.5, **settings}
    )
    np.testing.assert_allclose(flatten(space, agent.predict([0, 0])), target, atol=0.25)


@pytest.mark.parametrize("shape", [(12, 12, 3), (3, 12, 12)])
@pytest.mark.slow
def test_a_cnn_learns_which_channel_and_side_a_spot_is_on(shape):
    random = np.random.default_rng(0)

    def draw(channel, side):
        picture = np.zeros((3, 12, 12), np.uint8)
        picture[channel, random.integers(1, 8), 1 + 5 * side :][:4] = 255
        return picture if shape[0] == 3 else picture.transpose(1, 2, 0)

    def look():
        answers.append(random.integers(2, size=2))
        return draw(*answers[-1])

    answers, space = [], Box(0, 255, shape, np.uint8)
    env = Bandit(MultiBinary(2), lambda _, action: np.mean(action == answers[-2]), space, look)
    agent = train(env, steps=4096, batch_size=256, max_kl=0.1)
    for answer in ([0, 0], [0, 1], [1, 0], [1, 1]):
        assert agent.predict(draw(*answer)).tolist() == answer


@pytest.mark.slow
def test_images_stay_one_byte_a_pixel_and_arrive_whole():
    space = Dict(eye=Box(0, 255, (9, 9, 3), np.uint8), arm=Box(-1, 1, (2,)))
    # As float32, these bytes would be NaN.
    seen = {"eye": np.full((9, 9, 3), 255, np.uint8), "arm": np.float32([0.5, -0.5])}
    with sampler_for(
        lambda: Bandit(Discrete(2), lambda *_: 0, space, lambda: seen), workers=2
    ) as s:
        agent = agent_for(s)
        batch = collect(s, agent, 3).batch
    assert batch.observations[0].nbytes == 244 + 8
    inputs = agent.learner.policy.inputs(batch)
    assert inputs.pixels.dtype == torch.uint8
    assert (inputs.pixels[:, :243] == 255).all()
    assert inputs.vectors.tolist() == [[0.5, -0.5]] * 12


def test_channels_first_and_last_are_the_same_image():
    pictures = np.random.default_rng(0).integers(0, 256, (4, 3, 64, 70), np.uint8)
    first, last = (
        ss.Agent(ss.TRPO(), Box(0, 255, each.shape[1:], np.uint8), Discrete(3)).distribution(each)
        for each in (pictures, pictures.transpose(0, 2, 3, 1))
    )
    np.testing.assert_allclose(first.logits, last.logits, atol=1e-6)
    assert first.logits.std(0).min() > 1e-5


@pytest.mark.parametrize("fast", [True, False])
def test_each_kind_of_std_moves_as_it_says(fast):
    def stds(std):
        env = Bandit(Box(-2, 2, (1,)), lambda _, action: -abs(action[0]))
        agent = train(env, steps=1024, batch_size=256, std=std, initial_std=0.5, fast=fast)
        return agent.distribution([[-1, -1], [1, 1]]).stddev.ravel().tolist()

    fixed, learned, by_state = map(stds, ("fixed", "learned", "state_dependent"))
    assert fixed == [1, 1]
    assert learned[0] == learned[1] < 0.95
    assert by_state[0] != by_state[1]


def test_a_squashed_action_is_the_tanh_of_its_sample_within_the_bounds():
    env = Bandit(Box(2, 10, (1,)), lambda *_: 0.0)
    with sampler_for(env, envs=1) as sampler:
        agent = agent_for(sampler, distribution="squashed", initial_std=2)
        batch = collect(sampler, agent, 200).batch
    np.testing.assert_allclose(env.actions, 6 + 4 * np.tanh(batch.actions), rtol=1e-6)
    assert agent.distribution([[0, 0]]).stddev.item() == pytest.approx(2)


@pytest.mark.parametrize("distribution", ["squashed", "beta"])
def test_a_bounded_distribution_refuses_a_box_without_bounds(distribution):
    with pytest.raises(ss.InputError, match=f"A {distribution} policy needs finite bounds"):
        ss.Agent(ss.TRPO(distribution=distribution), Discrete(2), Box(0, np.inf, (1,)))


def test_a_joint_distribution_is_its_parts_in_the_order_of_the_space():
    space = Tuple([Box(0, 10, (2,)), Discrete(4)])
    policy = ss.Agent(ss.TRPO(initial_std=0.5), Box(-1, 1, (1,)), space).distribution([[0]])
    expected = torch.distributions.Normal(5, 2.5).log_prob(torch.tensor([4, 9])).sum() - np.log(4)
    assert policy.log_prob(torch.tensor([[4.0, 9, 3]])).item() == pytest.approx(expected.item())
    assert policy.parts[1].probs.tolist() == [[0.25] * 4]
    assert policy.sample((7,)).shape == (7, 1, 3)


@pytest.mark.slow
def test_the_critic_sees_keys_that_the_policy_does_not():
    space = Dict(seen=Box(-1, 1, (1,)), truth=Dict(prize=Box(0, 10, (1,)), hint=Discrete(2)))

    def pay(observation, action):
        return observation["truth"]["prize"][0] + (action == (observation["seen"][0] > 0))

    settings = {"batch_size": 200, "critic_only": "truth.prize", "learning_rate": 0.01}
    train(Bandit(Discrete(2), pay, space), steps=4000, max_kl=0.05, out="run", **settings)
    agent = ss.Agent.load("run")
    poor, rich = ({"seen": [0.5], "truth": {"prize": [prize], "hint": 0}} for prize in (1, 9))
    assert (agent.value(poor), agent.value(rich)) == pytest.approx((2, 10), abs=0.6)
    first, second = agent.distribution([poor, rich]).logits
    assert first.tolist() == second.tolist()
    assert agent.predict({"seen": [-0.5], "truth": {"hint": 0}}) == 0


@pytest.mark.parametrize(
    ("keys", "words"),
    [("sean", "no observation key. Did you mean seen"), ("seen", "nothing to see")],
)
def test_critic_only_must_name_a_key_and_leave_one(keys, words):
    with pytest.raises(ss.InputError, match=words):
        ss.Agent(ss.TRPO(critic_only=keys), Dict(seen=Discrete(2)), Discrete(2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "space", "settings"),
    [
        (PICTURES["picture in a dict"], MIXED, {"distribution": "squashed"}),
        (VECTORS["nested dict"], MIXED, {"distribution": "beta", "algo": "ppo"}),
    ],
)
def test_workers_change_no_bit_with_nested_spaces_and_images(seen, space, settings):
    def make():
        return Bandit(space, lambda _, action: action["steer"].sum(), copy.deepcopy(seen))

    one, two = (train(make, steps=96, envs=3, batch_size=48, workers=n, **settings) for n in (1, 2))
    assert weights(one) == weights(two)
