"""Rows of sampled numbers to the actions that an environment takes.

A row of samples or of parameters holds all the choices first, and then all the boxes.

Action masks, in Gymnasium's forms and flat, to one row of blocked options.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.arrays import Tiles
from surestep.maths.distributions import (
    ActionDistribution,
    Beta,
    Categorical,
    Gaussian,
    Product,
    Repeated,
    side_by_side,
)
from surestep.spaces.tree import (
    BadValue,
    DiscreteDimensions,
    Path,
    assemble,
    leaves_of,
    name_of,
    part_of,
)

# Spaces often write "no bound" as their dtype's largest number.
NO_BOUND = 1e18
Actions = Sequence[Any] | np.ndarray


class ContinuousActions:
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


class DiscreteActions:
    """Samples count from 0, whatever the space starts at."""

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.choices = DiscreteDimensions.of(space)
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
        self,
        space: gym.Space,
        style: str = "gaussian",
        continuous: ActionDistribution | None = None,
    ) -> None:
        """`continuous` stands in for the style's own family."""
        self.space, self.style = space, style
        self.discrete_leaves, self.continuous_leaves = {}, {}
        for path, leaf in leaves_of(space, "action").items():
            if isinstance(leaf, gym.spaces.Box):
                self.continuous_leaves[path] = ContinuousActions(leaf, style)
            else:
                self.discrete_leaves[path] = DiscreteActions(leaf)
        self.leaves: dict[Any, ContinuousActions | DiscreteActions] = (
            self.discrete_leaves | self.continuous_leaves
        )
        self.options = sum(leaf.options for leaf in self.discrete_leaves.values())
        self.continuous_size = sum(leaf.size for leaf in self.continuous_leaves.values())
        self._columns = side_by_side([leaf.size for leaf in self.leaves.values()])
        self._only_leaf = self.leaves.get(())

        counts = [int(n) for leaf in self.discrete_leaves.values() for n in leaf.choices.counts]
        parts = [_choices(count, len(list(run))) for count, run in itertools.groupby(counts)]
        self.continuous = continuous or (Beta if style == "beta" else Gaussian)(
            self.continuous_size
        )
        parts += [self.continuous] if self.continuous_size else []
        self.distribution: ActionDistribution = parts[0] if len(parts) == 1 else Product(parts)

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
            return np.r_[np.zeros(self.options), Beta(self.continuous_size).centred(std / 2)]
        return np.r_[
            np.zeros(self.options + self.continuous_size),
            np.full(self.continuous_size, np.log(std)),
        ]


def _choices(count: int, times: int) -> ActionDistribution:
    return Categorical(count) if times == 1 else Repeated(Categorical(count), times)


def invalid_actions(codec: ActionCodec, mask: Any) -> np.ndarray:
    """True for each option, of all choices side by side, that the mask rules out."""
    leaves = codec.discrete_leaves
    if not leaves:
        raise BadValue(f"an action mask, but {brief(codec.space)} has no choices to mask")
    if () in codec.leaves:
        return _blocked(leaves[()], mask, ())
    if isinstance(mask, Mapping) or _has_parts(mask):
        parts = [part_of(mask, path, "an action mask") for path in leaves]
    else:
        flat = _numbers(mask)
        if flat.size != codec.options:
            raise BadValue(f"an action mask of {flat.size} entries, for {codec.options} options")
        parts = np.split(flat, np.cumsum([leaf.options for leaf in leaves.values()])[:-1])
    return np.concatenate(list(map(_blocked, leaves.values(), parts, leaves)))


def _blocked(leaf: DiscreteActions, mask: Any, path: Path) -> np.ndarray:
    if mask is None:
        return np.zeros(leaf.options, bool)
    allowed = _numbers(mask)
    what = f"an action mask for {name_of(path)!r}" if path else "an action mask"
    if isinstance(leaf.space, gym.spaces.MultiBinary) and allowed.size == leaf.size:
        if allowed.dtype == bool or not np.isin(allowed, (0, 1, 2)).all():
            raise BadValue(f"{what} of {brief(mask)}; a bit's entry is 0 or 1 to fix it, or 2")
        allowed = np.stack([allowed != 1, allowed != 0], 1).ravel()
    if allowed.size != leaf.options:
        raise BadValue(f"{what} of {allowed.size} entries, for {leaf.options} options")
    invalid = allowed == 0
    if allowed.dtype != bool and not (invalid | (allowed == 1)).all():
        raise BadValue(f"{what} with entries other than 0 and 1: {brief(mask)}")
    if np.logical_and.reduceat(invalid, leaf.choices.offsets).any():
        raise BadValue(f"{what} that allows no action")
    return invalid


def _has_parts(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _numbers(mask: Any) -> np.ndarray:
    if _has_parts(mask):
        return np.concatenate([_numbers(part) for part in mask])
    array = np.asarray(mask if np.iterable(mask) or mask is None else [mask])
    if array.dtype.kind not in "biuf":
        raise BadValue(f"an action mask that is not an array of 0 and 1: {brief(mask)}")
    return array.ravel()
