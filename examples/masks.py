"""An environment that says which actions are legal. surestep never takes another."""

from typing import Any

import gymnasium as gym
import numpy as np

import surestep as ss


class Knapsack(gym.Env):
    """Pack items, each at most once, while any still fits. The best packing is worth 15."""

    weights, values = np.array([5, 4, 3, 3, 2, 6]), np.array([7, 6, 3, 4, 2, 9])
    observation_space = gym.spaces.MultiBinary(6)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.packed = np.zeros(6, np.int8)
        return self.packed, {"action_mask": self.legal()}

    def step(self, item: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        assert self.legal()[item]
        self.packed[item] = 1
        legal = self.legal()
        return self.packed, float(self.values[item]), not legal.any(), False, {"action_mask": legal}

    def legal(self) -> np.ndarray:
        return (self.packed == 0) & (self.weights <= 10 - self.packed @ self.weights)


if __name__ == "__main__":
    agent = ss.train(Knapsack, steps=30_000)
    print("With only items 2 and 4 legal:", agent.predict([0] * 6, mask=[0, 0, 1, 0, 1, 0]))
    print("Mean return:", ss.evaluate(agent).mean)
