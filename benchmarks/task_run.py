"""One run in a process of its own, or random play if steps is 0. The last line is JSON."""

import argparse
import json
import sys
from typing import Any

import gymnasium as gym

import surestep as ss
from surestep.settings.algorithms import built_in_algorithm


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
    settings, task = args.settings, args.task
    if task.startswith("gymnasium_robotics:"):
        sys.path.insert(0, f"{sys.prefix}/robotics")  # see the Makefile

    def env_of(count: int, seed: int) -> Any:
        if not task.startswith("envpool/"):
            return task
        import envpool

        return envpool.make_gymnasium(task.removeprefix("envpool/"), num_envs=count, seed=seed)

    policy, wrappers, seed = "random", [], settings["seed"]
    if settings["steps"]:
        count = settings.get("envs") or built_in_algorithm(settings["algo"]).default_envs
        policy = ss.train(env_of(count, seed), quiet=True, **settings)
        wrappers = [SuccessInPercent] if getattr(policy.algorithm, "hindsight", False) else []
    print("trained", flush=True)  # stops the clock: evaluation is not timed
    played = {"episodes": args.episodes, "seed": 1000 + seed, "wrappers": wrappers}
    mean = ss.evaluate(policy, env_of(1, 1000 + seed), **played).mean
    print(json.dumps({"mean": mean}))


if __name__ == "__main__":
    main()
