"""sb3-contrib's TRPO with the networks, frames and batch of surestep's `atari` preset."""

import itertools
from collections.abc import Callable

import ale_py
import gymnasium as gym
import torch
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack
from torch import nn

from benchmarks.peers.common import Layout, main

gym.register_envs(ale_py)
BATCH = 2048
# It subsamples the gradient and the search too, which saves it work that surestep does.
ARGUMENTS = {
    "sub_sampling_factor": 4,
    "cg_max_steps": 10,
    "n_critic_updates": 2,
    "batch_size": 128,
}
LAYOUTS = list(itertools.starmap(Layout, itertools.product((1, 2), (8, 16), (False, True))))


class SmallConvolutions(BaseFeaturesExtractor):
    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__(space, features_dim=16 * 9 * 9)
        first, second = nn.Conv2d(4, 16, 4, 2), nn.Conv2d(16, 16, 4, 2)
        self.layers = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layers(frames)


def games(task: str, seed: int, layout: Layout) -> VecEnv:
    envs = make_atari_env(
        task,
        layout.envs,
        seed,
        env_kwargs={"frameskip": 1},
        wrapper_kwargs={"screen_size": 42},
        vec_env_cls=SubprocVecEnv if layout.subprocesses else DummyVecEnv,
        vec_env_kwargs={"start_method": "fork"} if layout.subprocesses else None,
    )
    return VecFrameStack(envs, 4)


def set_up(task: str, steps: int, seed: int, layout: Layout) -> Callable[[], TRPO]:
    network = {
        "features_extractor_class": SmallConvolutions,
        "share_features_extractor": False,
        "net_arch": [20],
    }
    envs, each = games(task, seed, layout), BATCH // layout.envs
    model = TRPO("CnnPolicy", envs, n_steps=each, seed=seed, policy_kwargs=network, **ARGUMENTS)

    def train() -> TRPO:
        model.learn(steps)
        envs.close()
        return model

    return train


def mean_score(model: TRPO, task: str) -> float:
    return float(evaluate_policy(model, games(task, 1000, Layout(1, 1, False)), 10)[0])


if __name__ == "__main__":
    main(set_up, LAYOUTS, mean_score)
