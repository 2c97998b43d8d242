"""Stable-Baselines3's PPO at its defaults, with observations and rewards normalised."""

from functools import partial

from stable_baselines3 import PPO

from benchmarks.peers.common import main
from benchmarks.peers.sb3 import set_up_with

if __name__ == "__main__":
    main(partial(set_up_with, PPO, (2048, True, {})))
