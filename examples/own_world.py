"""A world of your own, with a Dict observation and a mixed action.

surestep train examples/own_world.py:Delivery --max-episode-steps 40 --steps 100k
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import surestep as ss


class Delivery(gym.Env):
    """Fly to the target, and drop the parcel there."""

    observation_space = Dict(offset=Box(-np.inf, np.inf, (2,)), is_windy=Discrete(2))
    action_space = Dict(velocity=Box(-0.3, 0.3, (2,)), drop=Discrete(2))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.offset = self.np_random.uniform(-1, 1, 2)
        self.is_windy = self.np_random.integers(2)
        return {"offset": self.offset, "is_windy": self.is_windy}, {}

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        self.offset = self.offset + action["velocity"] + 0.1 * self.is_windy
        distance = float(np.linalg.norm(self.offset))
        is_delivered = bool(action["drop"]) and distance < 0.2
        reward = 10.0 if is_delivered else -distance - 0.1 * action["drop"]
        return {"offset": self.offset, "is_windy": self.is_windy}, reward, is_delivered, False, {}


if __name__ == "__main__":
    agent = ss.train(Delivery, steps=60_000, max_episode_steps=40)
    print(agent.predict({"offset": [1.0, -1.0], "is_windy": 0}))
    print("Mean return:", ss.evaluate(agent).mean)
