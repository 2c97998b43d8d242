"""Pictures on a GPU, if there is one. With device="cuda", having none is an error."""

from typing import Any

import gymnasium as gym
import numpy as np

import surestep as ss


class Catch(gym.Env):
    """Move the paddle under the falling ball."""

    observation_space = gym.spaces.Box(0, 255, (20, 20, 1), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, self.np_random.integers(5), 2
        return self.picture(), {}

    def step(self, move: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + move, 0), 4)
        has_landed = self.row == 4
        reward = float(has_landed and self.paddle == self.column)
        return self.picture(), reward, has_landed, False, {}

    def picture(self) -> np.ndarray:
        cells = np.zeros((5, 5, 1), np.uint8)
        cells[self.row, self.column] = cells[4, self.paddle] = 255
        return cells.repeat(4, 0).repeat(4, 1)


if __name__ == "__main__":
    agent = ss.train(Catch, steps=12_000, batch_size=512, max_kl=0.05, device="auto", workers=1)
    print("Trained on", agent.device)
    agent.save("catch.zip")
    print("Mean return:", ss.evaluate(ss.Agent.load("catch.zip"), Catch, episodes=50).mean)  # CPU
