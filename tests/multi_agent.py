"""A PettingZoo environment whose answers are known."""

import os

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """a terminates after 2 steps, and b is truncated after 4. c appears after 3 and takes 2.

    Each sees its number and the time, and earns its number plus 1. Only that action is allowed.
    """

    possible_agents = ["a", "b", "c"]
    metadata = {"render_modes": []}
    _seen = gym.spaces.Box(0, 9, (2,))

    def __init__(self, fault=None):
        self.fault, self.total = fault, 0

    def observation_space(self, agent):
        return gym.spaces.Discrete(2) if (self.fault, agent) == ("unlike", "c") else self._seen

    def action_space(self, agent):
        return gym.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["a", "b"]
        return self._observations(self.agents), self._infos(self.agents)

    def step(self, actions):
        assert actions == {name: "abc".index(name) for name in self.agents}
        self.time, self.total = self.time + 1, self.total + 1
        if (self.fault, self.total) == ("dies", 7):
            os._exit(3)
        names = self.agents + ["c"] * (self.time == 3)
        terminated = {name: (name, self.time) in (("a", 2), ("c", 5)) for name in names}
        truncated = {name: (name, self.time) == ("b", 4) for name in names}
        self.agents = [name for name in names if not (terminated[name] or truncated[name])]
        rewards = {name: "abc".index(name) + 1 for name in names}
        if (self.fault, self.total) == ("nan", 7):
            rewards["b"] = np.nan
        if self.fault == "forgets":
            del rewards["a"]
        return self._observations(names), rewards, terminated, truncated, self._infos(names)

    def _observations(self, names):
        return {name: np.float32(["abc".index(name), self.time]) for name in names}

    def _infos(self, names):
        return {name: {"action_mask": np.eye(3)["abc".index(name)], "fuel": 2} for name in names}
