"""One run of Soft TRPO or SAC, in a process of its own. Its last line is the result, as JSON."""

import argparse
import json
import statistics
import sys
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import surestep as ss


def play_pool(agent: ss.Agent, pool: Any, episodes: int) -> list[float]:
    """Return the returns of an EnvPool of one environment."""
    returns = []
    for _ in range(episodes):
        observations, total, ended = pool.reset()[0], 0.0, False
        while not ended:
            if isinstance(observations, dict):
                action = agent.predict({key: each[0] for key, each in observations.items()})
            else:
                action = agent.predict(observations[0])
            observations, rewards, terminated, truncated, _ = pool.step(np.array([action]))
            total, ended = total + float(rewards[0]), terminated[0] or truncated[0]
        returns.append(total)
    return returns


class SuccessInPercent(gym.Wrapper):
    """Pays 100 at the end of an episode that succeeds, so that the mean return is a percentage."""

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        observation, _, terminated, truncated, info = self.env.step(action)
        reward = 100.0 * float(info["is_success"]) * (terminated or truncated)
        return observation, reward, terminated, truncated, info


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="a Gymnasium id, or envpool/ID")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("--episodes", type=int, required=True)
    args = parser.parse_args()
    seed, in_pool = args.settings["seed"], args.task.startswith("envpool/")
    if args.task.startswith("gymnasium_robotics:"):
        sys.path.insert(0, f"{sys.prefix}/robotics")  # see the Makefile
    if in_pool:
        import envpool

        make = partial(envpool.make_gymnasium, args.task.removeprefix("envpool/"), num_envs=1)
    agent = ss.train(make(seed=seed) if in_pool else args.task, quiet=True, **args.settings)
    print("trained", flush=True)  # stops the clock: evaluation is not timed
    if in_pool:
        mean = statistics.fmean(play_pool(agent, make(seed=1000 + seed), args.episodes))
    else:
        wrappers = [SuccessInPercent] if agent.algorithm.hindsight else []
        played = {"episodes": args.episodes, "seed": 1000 + seed, "workers": 1}
        mean = ss.evaluate(agent, args.task, wrappers=wrappers, **played).mean
    print(json.dumps({"mean": mean}))


if __name__ == "__main__":
    main()
