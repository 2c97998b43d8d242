"""DQN, ACER and CMA, and the rules and networks that a settings file of smarties brings."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import surestep as ss
from surestep.maths.arrays import to_numpy
from surestep.nets.network import Inputs
from tests import worlds
from tests.helpers import ROOT, TINY, WORLDS, random_rows, stop_at, train, weights

MIXED = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))])
FILE = ROOT / "examples" / "smarties" / "vracer.json"


@pytest.mark.parametrize("ratio_clip", [0, 0.05])
@pytest.mark.parametrize(
    ("algo", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {}),
        ("acer", "Pendulum-v1", {"truncation": 0.9, "max_kl": 1e-4}),
        ("acer", lambda: worlds.Bandit(MIXED, lambda _, a: a[0] + a[1].sum()), {}),
    ],
)
def test_the_written_gradient_is_autograds(algo, env, settings, ratio_clip):
    run = {"steps": 400, "fast": False, "ratio_clip": ratio_clip, "learning_rate": 0.01}
    learner = train(env, algo, **TINY | run | settings).learner
    learner.refer.rules.beta = 0.7 if ratio_clip else 1
    sample = learner.replay.read(learner.replay.draw(np.random.default_rng(0), 32))
    targets = learner.array(random_rows(32))
    expected = learner.networks.gradients_of(lambda: learner.loss(sample, targets))
    for name, gradient in learner.gradients(sample, targets)[0].items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-4 * expected[name].abs().max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "settings"),
    [("dqn", {}), ("dqn", {"returns": "one_step", "target_delay": 0.05}), ("acer", {})],
)
def test_the_values_are_those_of_a_steady_reward(algo, settings):
    run = {"steps": 6000, "gamma": 0.8, "learning_rate": 0.01, "updates_per_step": 0.5, **TINY}
    env = type("Steady", (worlds.Steady,), {"action_space": gym.spaces.Discrete(2)})
    assert train(env, algo, **run, **settings).value([1.0]) == pytest.approx(5, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env"), [("dqn", "CartPole-v1"), ("acer", f"{WORLDS}:Drift"), ("cma", "CartPole-v1")]
)
def test_a_resumed_run_with_workers_is_the_uninterrupted_one(algo, env):
    run = {"steps": 2600, "envs": 2} | ({} if algo == "cma" else TINY | {"updates_per_step": 1})
    whole = train(env, algo, **run)
    assert train(env, algo, out="run", callback=stop_at(500), **run).steps < 2600
    assert weights(ss.resume("run", workers=2, quiet=True)) == weights(whole)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "steps"), [("dqn", 25_000), ("acer", 25_000), ("cma", 40_000)])
def test_the_defaults_learn_cartpole(algo, steps):
    assert ss.evaluate(train("CartPole-v1", algo, steps=steps)).mean > 200  # random play gets 22


@pytest.mark.parametrize(
    ("algo", "settings", "words"),
    [
        ("dqn", {}, "one Discrete action"),
        ("acer", {"memory": "gru"}, "acer does not take memory"),
        ("cma", {"see_previous": True}, "cma does not take see_previous"),
    ],
)
def test_what_a_learner_cannot_take_is_refused(algo, settings, words):
    with pytest.raises(ss.InputError, match=words):
        train("Pendulum-v1", algo, **settings)


def test_skip_connections_follow_their_equation_and_have_torchs_derivatives():
    spaces, results = (worlds.Drift.observation_space, worlds.Drift.action_space), []
    for fast in (True, False):
        settings = ss.TRPO(hidden=(6, 4, 5), skip_connections=True)
        network = ss.Agent(settings, *spaces, fast=fast).learner.policy.network
        assert (network.state_dict()["skips.1"] == [1] * 4).all()
        network.set_weights(network.array(0.5 * random_rows(len(network.get_weights()))))
        linear = network.linearize(Inputs(network.array(random_rows(7, 3))))
        gradient = linear.vjp(network.array(random_rows(*linear.outputs.shape)))
        results.append([to_numpy(x) for x in (linear.outputs, gradient, linear.jvp(gradient))])
    for ours, torchs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, torchs, atol=1e-3)
    state, hidden = network.state_dict(), random_rows(7, 3)
    for layer in range(4):
        before, hidden = (
            hidden,
            hidden @ state[f"layers.{layer}.weight"].T + state[f"layers.{layer}.bias"],
        )
        hidden = np.tanh(hidden) if layer < 3 else hidden
        if layer in (1, 2):
            hidden[:, :4] += state[f"skips.{layer - 1}"] * before[:, :4]
    np.testing.assert_allclose(results[0][0][:, : hidden.shape[1]], hidden, atol=1e-5)


@pytest.mark.slow
def test_ddpg_with_skip_connections_and_an_encoder_trains_as_torch_does():
    run = TINY | {"steps": 220, "encoder": (8, 8), "hidden": (8, 6), "skip_connections": True}
    fast, plain = (train("Pendulum-v1", "ddpg", fast=x, **run).to_archive() for x in (True, False))
    for name in ("policy/skips.0", "policy/skips.2", "policy/layers.0.weight", "critic/skips.0"):
        np.testing.assert_allclose(fast.arrays[name], plain.arrays[name], atol=2e-5)
    assert (fast.arrays["critic/skips.0"] != 1).any()


def test_with_refer_off_smarties_caps_ratios_at_one_and_does_not_anneal_ddpg():
    run = {"config": FILE, "ratio_clip": 0, "steps": 400, "anneal_rate": 0.01, **TINY}
    assert train("Pendulum-v1", "ddpg", **run).learner.strategy.annealing == 1
    learner = train("Pendulum-v1", fast=False, **run).learner
    sample = learner.replay.read(np.arange(8))
    sample.behaviour[:, 0] = sample.actions[:, 0] + 2  # so that every ratio is far above 1
    farther = sample._replace(behaviour=sample.behaviour + np.float32([1, 0]))
    first, second = (learner.gradients(x, torch.ones(8))[0]["policy"] for x in (sample, farther))
    assert first.abs().max() > 0
    assert torch.equal(first, second)


def test_smarties_squashes_each_bounded_dimension():
    space = gym.spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf]))
    agent = train(lambda: worlds.Bandit(space, lambda *_: 0), config=FILE, dry_run=True)
    decoded = agent.learner.policy.actions.decode(np.float32([[0.5, 3]]))
    assert decoded[0] == pytest.approx([2 + 2 * np.tanh(0.5), 3])
    assert agent.algorithm.skip_connections
