"""Chunks, threads and standardised pixels."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

import surestep as ss
from surestep.nets.network import Inputs
from surestep.nets.torch import network as chunks
from surestep.nets.torch.network import TorchLinearization
from surestep.util import machine
from tests.helpers import agent_for, collect, sampler_for, train, train_with_rows, weights


class Speck(gym.Env):
    """A faint speck on a bright, fixed background. Pays for naming the half that it is in."""

    observation_space = gym.spaces.Box(0, 255, (2, 12, 12), np.uint8)
    action_space = gym.spaces.Discrete(2)
    background = np.random.default_rng(0).integers(200, size=(2, 12, 12), dtype=np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.side, picture = self.np_random.integers(2), self.background.copy()
        picture[0, 5, 2 + 6 * self.side] += 40
        return picture

    def step(self, action):
        reward, self.time = float(action == self.side), self.time + 1
        return self.look(), reward, self.time == 7, False, {}


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("kept", [0, 30 * 288, 10**9])
def test_chunks_give_the_products_of_one_pass(monkeypatch, memory, kept):
    monkeypatch.setattr(chunks, "MAX_ROWS", 5)
    monkeypatch.setattr(chunks, "KEPT_PIXELS", kept)
    with sampler_for(Speck) as sampler:
        agent = agent_for(sampler, memory=memory)
        policy = agent.learner.policy
        inputs = policy.inputs(collect(sampler, agent, 25).batch)
    network, random = policy.network, torch.Generator().manual_seed(0)
    vector = torch.randn(len(network.get_weights()), generator=random)
    cotangent, moved = torch.randn(100, 2, generator=random), network.get_weights() + 0.1 * vector
    forward = network.forward(inputs, moved)
    network.set_weights(moved)
    chunked, whole = network.linearize(inputs), TorchLinearization(network, inputs)
    assert isinstance(chunked, chunks.ChunkedLinearization)
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(forward, whole.outputs, **close)
    torch.testing.assert_close(chunked.jvp(vector), whole.jvp(vector), **close)
    torch.testing.assert_close(chunked.vjp(cotangent), whole.vjp(cotangent), **close)


@pytest.mark.parametrize(("cnn", "shape"), [("small", (13, 15, 3)), ("large", (2, 40, 44))])
def test_the_written_out_convolutions_equal_autograd(cnn, shape):
    spaces = gym.spaces.Box(0, 255, shape, np.uint8), gym.spaces.Discrete(3)
    random, products = torch.Generator().manual_seed(0), []
    pixels = torch.randint(256, (7, 4 * -(-np.prod(shape) // 4)), generator=random).byte()
    for fast in (True, False):
        network = ss.Agent(ss.TRPO(cnn=cnn), *spaces, fast=fast).learner.policy.network
        linear = network.linearize(Inputs(torch.zeros(7, 0), pixels))
        tangent = linear.jvp(
            torch.randn(len(network.get_weights()), generator=random.manual_seed(1))
        )
        products.append((linear.outputs, tangent, linear.vjp(tangent)))
    torch.testing.assert_close(*products, atol=1e-3, rtol=1e-3)


def test_new_threads_compute_on_one_core_from_their_first_product():
    def counts(*_):
        return {each["num_threads"] for each in threadpool_info() if "torch" in each["filepath"]}

    with machine.one_thread():
        assert machine.in_a_thread(counts)() == machine.on_all_cores(counts, [0])[0] == {1}


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    several = train(Speck, steps=1200, batch_size=600, envs=4)
    monkeypatch.setattr(machine, "MAX_THREADS", 1)
    assert weights(train(Speck, steps=1200, batch_size=600, envs=4)) == weights(several)


@pytest.mark.slow
def test_standardised_pixels_are_z_scores_that_are_saved_and_learned_from():
    settings = {"normalize_pixels": True, "steps": 2560, "batch_size": 256, "gamma": 0}
    train(Speck, max_kl=0.1, **settings).save("agent.zip")
    agent = ss.Agent.load("agent.zip")
    assert ss.evaluate(agent, Speck).mean == 7
    picture = Speck.background.copy()
    picture[0, 5, 2] += 40
    expected = np.zeros(picture.shape)
    expected[0, 5, [2, 8]] = np.array([20, -20]) / np.hypot(20, 4)
    row = agent.spaces.observations.encode(picture)[None]
    np.testing.assert_allclose(agent.learner.policy.shaped(row)[0], expected, atol=0.12)
    _, rows = train_with_rows(Speck, "ppo", epochs=0, **settings)
    assert max(row["kl"] for row in rows) < 1e-9
