"""Rows of sampled numbers to the actions that an environment takes.

A row of samples or of parameters holds all the choices first, and then all the boxes.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.arrays import Tiles
from surestep.maths.beta import Beta
from surestep.maths.distributions import Categorical, Family, Gaussian
from surestep.maths.products import Product, Repeated, side_by_side
from surestep.spaces.choices import Choices
from surestep.spaces.tree import assemble, leaves_of

# Spaces often write "no bound" as their dtype's largest number.
NO_BOUND = 1e18
Actions = Sequence[Any] | np.ndarray


class BoxActions:
    """`style` says which samples are the bounds.

    gaussian: -1 and 1. squashed: the same after tanh. beta: 0 and 1. raw: the bounds themselves.
    Without two bounds, samples keep the space's units.
    """

    def __init__(self, space: gym.spaces.Box, style: str) -> None:
        self.space, self.style, self.size = space, style, space.low.size
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        has_low, has_high = low > -NO_BOUND, high < NO_BOUND
        self.has_bounds = bool((has_low & has_high).all())
        if style in ("squashed", "beta") and not self.has_bounds:
            raise InputError(
                f"A {style} policy needs finite bounds, and the action space is {brief(space)}. "
                "Give it bounds, or use the gaussian distribution."
            )
        left = np.where(has_low, low, np.where(has_high, high - 2, -1))
        right = np.where(has_high, high, left + 2)
        self.rounds = space.dtype.kind != "f"
        # For whole numbers, the half step gives the outermost as wide a share as the others.
        centre, scale = (left + right) / 2, (right - left + self.rounds) / 2
        if style == "beta":
            centre, scale = centre - scale, 2 * scale
        elif style == "raw":
            centre, scale = 0 * centre, 0 * scale
        work = np.float32 if space.dtype == np.float32 else np.float64
        self.centre, self.scale = centre.astype(work), np.where(scale > 0, scale, 1).astype(work)
        self._tiles = Tiles(self.centre, self.scale, low.astype(work), high.astype(work))
        self._is_unit = bool((self.centre == 0).all() and (self.scale == 1).all())
        self._is_flat = len(space.shape) == 1 and space.dtype == work

    def decode(self, samples: np.ndarray) -> Actions:
        centre, scale, low, high = self._tiles[len(samples)]
        if self.style == "squashed":
            samples = np.tanh(samples.copy())
        actions = samples if self._is_unit else samples * scale + centre
        actions = np.minimum(np.maximum(actions, low), high)
        if self._is_flat:
            return actions
        actions = (np.rint(actions) if self.rounds else actions).astype(self.space.dtype)
        return [action.reshape(self.space.shape) for action in actions]


class ChoiceActions:
    """Samples count from 0, whatever the space starts at."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.choices = Choices.of(space)
        self.size, self.options = len(self.choices.counts), int(self.choices.counts.sum())
        self._start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None

    def decode(self, samples: np.ndarray) -> Actions:
        if self._start is not None:
            actions = samples[:, 0].astype(self.space.dtype)
            return actions + self._start if self._start else actions
        actions = (samples.astype(np.int64) + self.choices.starts).astype(self.space.dtype)
        return actions.reshape(len(samples), *(self.space.shape or ()))


class ActionCodec:
    def __init__(
        self, space: gym.Space, style: str = "gaussian", continuous: Family | None = None
    ) -> None:
        """`continuous` stands in for the style's own family."""
        self.space, self.style = space, style
        self.choice_leaves, self.box_leaves = {}, {}
        for path, leaf in leaves_of(space, "action").items():
            if isinstance(leaf, gym.spaces.Box):
                self.box_leaves[path] = BoxActions(leaf, style)
            else:
                self.choice_leaves[path] = ChoiceActions(leaf)
        self.leaves: dict[Any, BoxActions | ChoiceActions] = self.choice_leaves | self.box_leaves
        self.options = sum(leaf.options for leaf in self.choice_leaves.values())
        self.box_size = sum(leaf.size for leaf in self.box_leaves.values())
        self._columns = side_by_side([leaf.size for leaf in self.leaves.values()])
        self._only_leaf = self.leaves.get(())

        counts = [int(n) for leaf in self.choice_leaves.values() for n in leaf.choices.counts]
        parts = [_choices(count, len(list(run))) for count, run in itertools.groupby(counts)]
        self.continuous = continuous or (Beta if style == "beta" else Gaussian)(self.box_size)
        parts += [self.continuous] if self.box_size else []
        self.family: Family = parts[0] if len(parts) == 1 else Product(parts)

    def decode(self, samples: np.ndarray) -> Actions:
        """One action per row, each within the space and in memory of its own."""
        if self._only_leaf:
            return self._only_leaf.decode(samples)
        placed = zip(self.leaves.values(), self._columns, strict=True)
        decoded = [leaf.decode(samples[:, columns]) for leaf, columns in placed]
        return [
            assemble(self.space, dict(zip(self.leaves, parts, strict=True)))
            for parts in zip(*decoded, strict=True)
        ]

    def first_parameters(self, std: float) -> np.ndarray:
        """Even choices, and boxes around their centres with a spread of `std` half-ranges."""
        if self.style == "beta":
            return np.r_[np.zeros(self.options), Beta(self.box_size).centred(std / 2)]
        return np.r_[np.zeros(self.options + self.box_size), np.full(self.box_size, np.log(std))]


def _choices(count: int, times: int) -> Family:
    return Categorical(count) if times == 1 else Repeated(Categorical(count), times)
