"""Discrete, MultiDiscrete and MultiBinary as one thing: an array of choices."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief

CHOICE_SPACES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
MAX_FLAT_SIZE = 1_000_000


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


def check_supported(space: object, role: str) -> None:
    if not isinstance(space, (gym.spaces.Box, *CHOICE_SPACES)):
        raise InputError(
            f"The {role} space is a {type(space).__name__}: {brief(space)}. "
            "surestep takes Gymnasium's Box, Discrete, MultiDiscrete and MultiBinary."
        )
    size = np.prod(space.shape or (), dtype=float)
    if size <= MAX_FLAT_SIZE and not isinstance(space, gym.spaces.Box):
        size = Choices.of(space).counts.sum(dtype=float)
    if not 1 <= size <= MAX_FLAT_SIZE:
        raise InputError(
            f"The {role} space {brief(space)} flattens to {size:,.0f} numbers. "
            f"surestep takes 1 to {MAX_FLAT_SIZE:,}."
        )
