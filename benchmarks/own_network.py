"""A user's torso of the peers' size."""

import gymnasium as gym
from torch import nn


def mlp(space: gym.spaces.Box) -> nn.Module:
    return nn.Sequential(nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
