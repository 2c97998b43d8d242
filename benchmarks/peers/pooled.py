"""EnvPool's tasks as plain Gymnasium environments, for peers that take nothing else."""

from typing import Any

import gymnasium as gym
import numpy as np

PREFIX = "envpool/"


class Pooled(gym.Env):
    """A pool of one environment, whose observation is flattened."""

    def __init__(self, task: str) -> None:
        self._task = task
        self._make_pool(0)
        self.observation_space = gym.spaces.flatten_space(self._pool.observation_space)
        self.action_space = self._pool.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        if seed is not None:  # a pool takes its seed only when it is made
            self._make_pool(seed)
        return self._flat(self._pool.reset()[0]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        observations, rewards, terminated, truncated, _ = self._pool.step(np.array([action]))
        return self._flat(observations), rewards[0], terminated[0], truncated[0], {}

    def _make_pool(self, seed: int) -> None:
        import envpool

        self._pool = envpool.make_gymnasium(self._task, num_envs=1, seed=seed)

    def _flat(self, observations: Any) -> np.ndarray:
        return gym.spaces.flatten(self._pool.observation_space, observations)


def register_if_pooled(task: str) -> None:
    if task.startswith(PREFIX):
        gym.register(task, lambda **_: Pooled(task.removeprefix(PREFIX)), disable_env_checker=True)
