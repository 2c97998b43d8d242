"""Discrete, MultiDiscrete and MultiBinary as one thing: an array of choices."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

CHOICE_SPACES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


@dataclass(frozen=True)
class Choices:
    counts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, space: gym.Space) -> "Choices":
        if isinstance(space, gym.spaces.Discrete):
            return cls(np.array([space.n], np.int64), np.array([space.start], np.int64))
        if isinstance(space, gym.spaces.MultiDiscrete):
            return cls(space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64))
        size = int(np.prod(space.shape or ()))
        return cls(np.full(size, 2), np.zeros(size, np.int64))

    @property
    def pairs(self) -> np.ndarray:
        """A row for each choice: its first option, and how many it has."""
        return np.c_[self.starts, self.counts]

    @property
    def offsets(self) -> np.ndarray:
        """Where each choice's options begin, among all the options side by side."""
        return np.cumsum(self.counts) - self.counts
