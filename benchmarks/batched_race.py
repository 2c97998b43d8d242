"""The clock and the judge of a run on a batched simulator, for surestep and its peer alike."""

import argparse
import json
import time
from collections.abc import Callable

import torch

from benchmarks.batched_tasks import BatchedTask, Pendulum, Reach

# Each task's simulator, its steps, and the return that counts as learned.
TASKS = {"pendulum": (Pendulum, 8_000_000, -200), "reach": (Reach, 4_000_000, -6)}
EPISODES = 512
Policy = Callable[[torch.Tensor], torch.Tensor]


class Race:
    """Times a run from now on, and plays its policy after each update with the clock stopped."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("task", choices=TASKS)
        parser.add_argument("settings", type=json.loads)
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--device", default="cpu")
        args = parser.parse_args()
        self.settings, self.seed, self.device = args.settings, args.seed, args.device
        self.simulator, self.steps, self._goal = TASKS[args.task]
        self._judge: BatchedTask = self.simulator(EPISODES)
        self._started = time.perf_counter(), time.process_time()
        self._reached: dict[str, float] = {}

    def after_update(self, steps: int, policy: Policy) -> None:
        """Play the policy, unless it has reached the goal. The last call prints the result."""
        now = time.perf_counter(), time.process_time()
        seconds, cpu_seconds = (end - start for start, end in zip(self._started, now, strict=True))
        is_last = steps > self.steps - self.simulator.default_envs
        if self._reached and not is_last:
            return
        mean = self._play(policy)
        if mean >= self._goal and not self._reached:
            self._reached = {"seconds_to_goal": seconds, "steps_to_goal": steps}
        if is_last:
            speeds = {"speed": steps / seconds, "cpu_speed": steps / cpu_seconds}
            print(json.dumps(self._reached | speeds | {"return": mean}))
        self._started = time.perf_counter() - seconds, time.process_time() - cpu_seconds

    @torch.no_grad()
    def _play(self, policy: Policy) -> float:
        observations, total = self._judge.reset(seed=1000 + self.seed)[0], 0.0
        for _ in range(self._judge.max_episode_length):
            observations, rewards, *_ = self._judge.step(policy(observations))
            total += float(rewards.mean())
        return total
