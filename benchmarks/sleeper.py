"""Simulators that only sleep. As a script, the one of 10 ms a step is a client of `serve`."""

import random
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

from surestep.serving.clients import surestep_client

STEP_SECONDS = 0.01


def make() -> gym.Env:
    def slowly(action: int) -> int:
        time.sleep(STEP_SECONDS)
        return action

    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformAction(env, slowly, env.action_space)


class Uneven(gym.Wrapper):
    """Pendulum-v1, whose steps take 1 to 100 ms, and whose reset after 200 steps takes 2 s.

    Each environment appends the start and the end of each sleep to its file in `folder`.
    """

    def __init__(self, folder: str, env_index: int) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._log, self._rng = Path(folder, str(env_index)), random.Random()
        self._is_new = True

    def step(self, action: Any) -> Any:
        self._sleep(self._rng.uniform(0.001, 0.1))
        return super().step(action)

    def reset(self, **keywords: Any) -> Any:
        self._sleep(0 if self._is_new else 2)
        self._is_new = False
        return super().reset(**keywords)

    def _sleep(self, seconds: float) -> None:
        start = time.monotonic()
        time.sleep(seconds)
        with self._log.open("a") as log:
            print(start, start + seconds, file=log)


def main() -> None:
    env = make()
    with surestep_client.connect() as server:
        policy = server.declare({"box": 4}, {"discrete": 2})
        while True:
            observation, ends = env.reset()[0], [False, False]
            while not any(ends):
                observation, _, *ends, _ = env.step(policy.act(observation, 1))
            policy.end(observation, 1, truncated=not ends[0])


if __name__ == "__main__":
    main()
