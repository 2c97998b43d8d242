"""Stable-Baselines3's DDPG with surestep's sizes: steps per second after the warm-up."""

import argparse
import json
import time

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DDPG
from stable_baselines3.common.noise import NormalActionNoise


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("task")
    for name in ("warmup", "steps", "threads", "chunk", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    env = gym.make(args.task)
    ones = np.ones(env.action_space.shape)
    model = DDPG(
        "MlpPolicy",
        env,
        batch_size=256,
        learning_starts=args.warmup,
        train_freq=args.chunk,
        gradient_steps=-1,
        action_noise=NormalActionNoise(0 * ones, 0.2 * ones),
        policy_kwargs={"net_arch": [128, 128]},
        seed=args.seed,
    )
    model.learn(args.warmup + 1000)
    start = time.perf_counter()
    model.learn(args.steps, reset_num_timesteps=False)
    print(json.dumps({"speed": args.steps / (time.perf_counter() - start)}))


if __name__ == "__main__":
    main()
