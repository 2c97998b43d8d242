import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from torch import nn

import surestep as ss
from tests import worlds
from tests.helpers import SMALL, stop_at, train, train_with_rows, weights


class Echo(gym.Env):
    """Pays for the sum, modulo 3, of the previous observation and the previous action."""

    observation_space = action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.wanted, self.seen = 0, None, int(self.np_random.integers(3))
        return self.seen, {}

    def step(self, action):
        reward, self.wanted = float(action == self.wanted), (self.seen + action) % 3
        self.time, self.seen = self.time + 1, int(self.np_random.integers(3))
        return self.seen, reward, self.time == 11, False, {}


class DoubleEcho(Echo):
    """A second action must repeat the last observation, which only chance can do without it."""

    action_space = gym.spaces.MultiDiscrete([3, 3])

    def reset(self, seed=None, options=None):
        self.last_seen = None
        return super().reset(seed=seed)

    def step(self, action):
        repeats, self.last_seen = action[1] == self.last_seen, self.seen
        seen, reward, *rest = super().step(action[0])
        return seen, reward * repeats, *rest


@pytest.mark.slow
def test_it_solves_a_task_that_needs_both_and_falls_short_without():
    settings = {"steps": 40_000, "batch_size": 1024, "gamma": 0.5, "max_kl": 0.05}
    assert ss.evaluate(train(DoubleEcho, see_previous=True, **settings)).mean > 8
    assert ss.evaluate(train(DoubleEcho, **settings), episodes=100).mean < 4.5


def test_a_network_gets_the_previous_step_of_its_own_stream_and_episode():
    seen = []

    class Spy(nn.Module):
        def forward(self, observations):
            seen.append(observations)
            return observations["observation"]["x"]

    space = Dict(x=Box(-9, 9, (1,)), picture=Box(0, 255, (8, 8), np.uint8), secret=Discrete(2))
    settings = ss.TRPO(see_previous=True, normalize_observations=False, critic_only="secret")
    agent = ss.Agent(settings, space, Tuple([Box(-1, 1, (1,)), Discrete(3)]), network=Spy())

    def predict(x, **options):
        picture = np.full((8, 8), 51 * x, np.uint8)
        action = agent.predict({"x": [x], "picture": picture}, stochastic=True, **options)
        before, taken = seen[-1]["previous_observation"], seen[-1]["previous_action"]
        assert before.keys() == {"x", "picture"}
        torch.testing.assert_close(before["picture"].mean(), before["x"][0, 0] / 5)
        return action, before["x"].item(), taken["choices"][0].tolist(), taken["boxes"].item()

    (box, choice), *first = predict(1)
    assert first == [1, [0, 0, 0], 0]
    assert predict(2, stream="other")[1:] == (2, [0, 0, 0], 0)
    _, x, choices, sample = predict(3)
    assert (x, choices, np.clip(sample, -1, 1)) == (1, np.eye(3)[choice].tolist(), box[0])
    agent.reset()
    assert predict(4)[1:] == (4, [0, 0, 0], 0)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_update_sees_what_the_rollout_saw_and_resumes_exactly(memory):
    settings = {"see_previous": True, "memory": memory, "steps": 768, **SMALL}
    _, rows = train_with_rows(worlds.Drift, "ppo", epochs=0, **settings)
    assert max(row["kl"] for row in rows) < 1e-9
    train(worlds.Drift, out="run", callback=stop_at(256), workers=2, **settings)
    resumed = ss.resume("run", worlds.Drift, quiet=True)
    assert weights(resumed) == weights(train(worlds.Drift, **settings))


def test_distribution_follows_the_episode_that_predict_does():
    agent = train(Echo, see_previous=True, steps=2048, batch_size=256)
    episode = [0, 2, 2, 1, 0, 1, 1, 2]
    assert agent.distribution(episode).mode.tolist() == list(map(agent.predict, episode))
    assert np.isfinite(agent.value(1))
