"""The SAC of SBX or Stable-Baselines3: its gradient steps per second, or its time to a return."""

import argparse
import importlib
import json
import time
from typing import Any

import gymnasium as gym
import torch

from benchmarks.curve import mean_return

WARMUP, UNTIMED = 1000, 1000


def speed(sac: Any, args: argparse.Namespace) -> float:
    """Neither the warm-up nor the first gradient steps, which SBX compiles, are timed."""
    sizes = args.sizes
    model = sac(
        "MlpPolicy",
        gym.make(args.task),
        batch_size=sizes["batch_size"],
        learning_starts=WARMUP,
        train_freq=args.chunk,
        gradient_steps=args.chunk,
        policy_kwargs={"net_arch": {"pi": sizes["hidden"], "qf": sizes["critic_hidden"]}},
        seed=args.seed,
    )
    model.learn(WARMUP + UNTIMED)
    start = time.perf_counter()
    model.learn(args.steps, reset_num_timesteps=False)
    return args.steps / (time.perf_counter() - start)


def race(sac: Any, args: argparse.Namespace) -> dict[str, float | None]:
    """Train with the defaults, until an evaluation reaches the goal. Evaluation is not timed."""
    start = time.perf_counter()
    model = sac("MlpPolicy", gym.make(args.task), seed=args.seed)
    while model.num_timesteps < args.steps:
        model.learn(args.every, reset_num_timesteps=False)
        paused = time.perf_counter()
        reached = mean_return(lambda x: model.predict(x, deterministic=True)[0], args.task, 5)
        if reached >= args.goal:
            return {"seconds": paused - start, "steps": model.num_timesteps}
        start += time.perf_counter() - paused
    return {"seconds": time.perf_counter() - start, "steps": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=["sbx", "stable_baselines3"])
    parser.add_argument("task")
    parser.add_argument("--sizes", type=json.loads, help="measures the speed at these sizes")
    parser.add_argument("--goal", type=float, help="measures the time to this return")
    for name in ("steps", "every", "threads", "chunk", "seed"):
        parser.add_argument(f"--{name}", type=int)
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)
    sac = importlib.import_module(args.package).SAC
    print(json.dumps({"speed": speed(sac, args)} if args.sizes else race(sac, args)))


if __name__ == "__main__":
    main()
