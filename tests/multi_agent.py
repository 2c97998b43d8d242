"""PettingZoo environments whose answers are known."""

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
        return self._seen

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


class Workshop(ParallelEnv):
    """One step. Two arms earn most by steering to what they see, and a switch by saying its number.

    Everyone also earns a bonus of 0 or 10, which only `state` shows.
    """

    possible_agents = ["arm_0", "switch", "arm_1"]
    metadata = {"render_modes": []}

    def observation_space(self, agent):
        return gym.spaces.Discrete(3) if agent == "switch" else gym.spaces.Box(-1, 1, (1,))

    action_space = observation_space

    def state(self):
        return np.float32([self.bonus])

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        self.agents, self.bonus = list(self.possible_agents), 10 * self.random.integers(2)
        arms = np.float32(self.random.uniform(-0.5, 0.5, (2, 1)))
        self.seen = {"arm_0": arms[0], "switch": self.random.integers(3), "arm_1": arms[1]}
        return self.seen, {}

    def step(self, actions):
        assert all(self.action_space(name).contains(actions[name]) for name in self.agents)
        rewards = {x: self.bonus - float(np.sum(abs(actions[x] - self.seen[x]))) for x in actions}
        self.agents = []
        return self.seen, rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}
