"""Rows of sampled numbers to the actions that an environment takes."""

from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from surestep.maths.arrays import Tiles
from surestep.maths.distributions import Categorical, Family, Gaussian, Product
from surestep.spaces.choices import Choices, check_supported

# Spaces often write "no bound" as their dtype's largest number.
NO_BOUND = 1e18


class ActionCodec(Protocol):
    @property
    def space(self) -> gym.Space: ...

    @property
    def family(self) -> Family: ...

    def decode(self, samples: np.ndarray) -> Sequence[Any] | np.ndarray:
        """One action per row, each within the space and in memory of its own."""


class BoxActions:
    """Samples -1 and 1 are the bounds. Without two bounds, samples keep the space's units."""

    def __init__(self, space: gym.spaces.Box) -> None:
        self.space = space
        self.family = Gaussian(space.low.size)
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        has_low, has_high = low > -NO_BOUND, high < NO_BOUND
        left = np.where(has_low, low, np.where(has_high, high - 2, -1))
        right = np.where(has_high, high, left + 2)
        self._rounds = space.dtype.kind != "f"
        # For whole numbers, the half step gives the outermost as wide a share as the others.
        half_range = (right - left + self._rounds) / 2
        work = np.float32 if space.dtype == np.float32 else np.float64
        self.centre = ((left + right) / 2).astype(work)
        self.scale = np.where(half_range > 0, half_range, 1).astype(work)
        self._tiles = Tiles(self.centre, self.scale, low.astype(work), high.astype(work))
        self._is_unit = bool((self.centre == 0).all() and (self.scale == 1).all())
        self._is_flat = len(space.shape) == 1 and space.dtype == work

    def decode(self, samples: np.ndarray) -> Sequence[Any] | np.ndarray:
        centre, scale, low, high = self._tiles[len(samples)]
        actions = samples if self._is_unit else samples * scale + centre
        actions = np.minimum(np.maximum(actions, low), high)
        if self._is_flat:
            return actions
        actions = (np.rint(actions) if self._rounds else actions).astype(self.space.dtype)
        return [action.reshape(self.space.shape) for action in actions]


class ChoiceActions:
    """Samples count from 0, whatever the space starts at."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.choices = Choices.of(space)
        parts = [Categorical(int(count)) for count in self.choices.counts]
        self.family: Family = parts[0] if len(parts) == 1 else Product(parts)
        self._start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None

    def decode(self, samples: np.ndarray) -> Sequence[Any] | np.ndarray:
        if self._start is not None:
            actions = samples[:, 0].astype(self.space.dtype)
            return actions + self._start if self._start else actions
        actions = (samples + self.choices.starts).astype(self.space.dtype)
        return actions.reshape(len(samples), *(self.space.shape or ()))


def action_codec(space: gym.Space) -> ActionCodec:
    check_supported(space, "action")
    return BoxActions(space) if isinstance(space, gym.spaces.Box) else ChoiceActions(space)
