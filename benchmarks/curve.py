"""A learning curve that is measured in the same way for every program. It imports none of them."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Predictor = Callable[[np.ndarray], Any]
POINTS, EPISODES = 20, 3


def mean_return(predict: Predictor, task: str, episodes: int = 10) -> float:
    env, total = gym.make(task), 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=10_000 + episode)
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(predict(observation))
            total += float(reward)
            ended = terminated or truncated
    return total / episodes


class Curve:
    """Evaluates a policy at even intervals of its training, with the clock stopped.

    Attributes:
        points: The steps, the seconds since the time `started`, and the mean return.
    """

    def __init__(self, task: str, steps: int, started: float) -> None:
        self._task, self._steps, self._started = task, steps, started
        self.points: list[tuple[int, float, int]] = []

    def watch(self, steps: int, predict: Predictor) -> None:
        """Add a point if one is due. Call it after each update."""
        if len(self.points) < min(steps * POINTS // self._steps, POINTS):
            now = time.time()
            mean = mean_return(predict, self._task, EPISODES)
            self.points.append((steps, round(now - self._started, 2), round(mean)))
            self._started += time.time() - now
