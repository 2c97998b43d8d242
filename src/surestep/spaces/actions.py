"""Convert a policy's samples to the actions of an environment, and read action masks.

A sample is a flat vector drawn from the policy's distribution. It holds all the discrete dimensions
first, as indices, and then all the continuous dimensions. The distribution's parameters have the
same order: all the logits, and then the parameters of the continuous dimensions.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.arrays import Tiles, as_numbers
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
ROUNDING = 1e-5  # by which a logged action may pass its bound
NEAR_BOUND = 0.005  # of half the range
# One action for each environment, in the form that its `step` takes.
Actions = Sequence[Any] | np.ndarray


class ActionCodec:
    """The distribution that a policy uses for an action space, and the decoding of its samples.

    `options` is the total number of options of all discrete dimensions, which is the number of
    logits. `continuous_size` is the number of continuous dimensions.

    Args:
        space: The action space, which may be a Dict or a Tuple.
        style: How continuous samples map to the bounds; see `ContinuousActions`.
        continuous: A distribution for the continuous dimensions, in place of the style's Gaussian
            or Beta.
    """

    def __init__(
        self,
        space: gym.Space,
        style: str = "gaussian",
        continuous: ActionDistribution | None = None,
    ) -> None:
        self.space, self.style = space, style
        self.discrete_leaves, self.continuous_leaves = {}, {}
        for path, leaf in leaves_of(space, "action").items():
            if isinstance(leaf, gym.spaces.Box):
                self.continuous_leaves[path] = ContinuousActions(leaf, style)
            else:
                self.discrete_leaves[path] = DiscreteActions(leaf)
        self.leaves: dict[Any, ContinuousActions | DiscreteActions]
        self.leaves = self.discrete_leaves | self.continuous_leaves
        self.options = sum(leaf.options for leaf in self.discrete_leaves.values())
        self.continuous_size = sum(leaf.size for leaf in self.continuous_leaves.values())
        self._columns = side_by_side([leaf.size for leaf in self.leaves.values()])
        self._only_leaf = self.leaves.get(())

        counts = [int(n) for leaf in self.discrete_leaves.values() for n in leaf.dimensions.counts]
        self.option_columns = side_by_side(counts)  # those of each discrete dimension
        parts = [_categoricals(count, len(list(run))) for count, run in itertools.groupby(counts)]
        default = Beta if style == "beta" else Gaussian
        self.continuous = continuous or default(self.continuous_size)
        if self.continuous_size:
            parts.append(self.continuous)
        self.distribution: ActionDistribution = parts[0] if len(parts) == 1 else Product(parts)

    def decode(self, samples: np.ndarray) -> Actions:
        """Return one action for each row of `samples` [batch, action_size].

        Every action lies within the space, and shares no memory with `samples`.
        """
        if self._only_leaf:
            return self._only_leaf.decode(samples)
        decoded = self._decoded_leaves(samples)
        return [
            assemble(self.space, dict(zip(decoded, parts, strict=True)))
            for parts in zip(*decoded.values(), strict=True)
        ]

    def decode_batch(self, samples: np.ndarray) -> Any:
        """Return the actions as a vector environment takes them: each leaf is one array."""
        return assemble(
            self.space,
            {path: np.asarray(each) for path, each in self._decoded_leaves(samples).items()},
        )

    def values_of(self, actions: Any, count: int | None = None) -> np.ndarray:
        """Return an action, or a batch of `count`, as flat numbers [batch, action_size].

        Raise BadValue unless they are finite, and as many as the space has.
        """
        parts = []
        for path, leaf in self.leaves.items():
            given = part_of(actions, path, "an action")
            values, name = as_numbers(given), f" for {name_of(path)!r}" if path else ""
            if values is None or values.size != (count or 1) * leaf.size:
                got = brief(given) if values is None or not count else f"shape {values.shape}"
                raise BadValue(f"an action{name} of {got}, for the space {brief(leaf.space)}")
            if not np.isfinite(values).all():
                raise BadValue(f"an action{name} that is not finite")
            parts.append(values.reshape(-1, leaf.size))
        return np.hstack(parts, dtype=np.float64)

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Return True where flat numbers [batch, action_size] are not within the space."""
        leaf_columns = zip(self.leaves.values(), self._columns, strict=True)
        return np.hstack([leaf.outside(values[:, columns]) for leaf, columns in leaf_columns])

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the samples that `decode` turns into these flat numbers, [batch, action_size]."""
        leaf_columns = zip(self.leaves.values(), self._columns, strict=True)
        return np.hstack([leaf.encode(values[:, columns]) for leaf, columns in leaf_columns])

    def within_bounds(self, samples: np.ndarray) -> np.ndarray:
        """Return samples [batch, action_size], with those beyond a bound moved onto it."""
        low, high = self._sample_bounds
        return samples.clip(low, high)

    def one_hot(self, values: np.ndarray) -> np.ndarray:
        """Return [batch, options], True at the options that flat numbers choose."""
        chosen, indices = np.zeros((len(values), self.options), bool), self.encode(values)
        for dimension, columns in enumerate(self.option_columns):
            chosen[np.arange(len(values)), columns.start + indices[:, dimension].astype(int)] = True
        return chosen

    @cached_property
    def _sample_bounds(self) -> np.ndarray:
        return self.encode(np.outer([-np.inf, np.inf], np.ones(self.distribution.action_size)))

    def _decoded_leaves(self, samples: np.ndarray) -> dict[Path, Actions]:
        leaf_columns = zip(self.leaves.items(), self._columns, strict=True)
        return {path: leaf.decode(samples[:, columns]) for (path, leaf), columns in leaf_columns}

    def invalid_under(self, masks: np.ndarray, given: np.ndarray | None) -> np.ndarray:
        """Return the invalid options [batch, options] for masks that are part of observations.

        A 0 rules an option out, except in a row with negative entries, which is a mask to be added
        to logits. A row of `given` that rules anything out wins. A dimension with no allowed
        option, as after an episode's end, is left free.
        """
        counts = np.concatenate([leaf.dimensions.counts for leaf in self.discrete_leaves.values()])
        invalid = np.where((masks < 0).any(1, keepdims=True), masks < 0, masks == 0)
        invalid &= ~np.logical_and.reduceat(invalid, np.cumsum(counts) - counts, 1).repeat(
            counts, 1
        )
        return invalid if given is None else np.where(given.any(1, keepdims=True), given, invalid)

    def initial_parameters(self, std: float) -> np.ndarray:
        """Return the distribution parameters of an untrained policy, [parameter_size].

        Discrete dimensions are uniform. Continuous dimensions are centred between their bounds,
        with a standard deviation of `std` times half the range.
        """
        if self.style == "beta":
            return np.r_[np.zeros(self.options), Beta(self.continuous_size).centred(std / 2)]
        return np.r_[
            np.zeros(self.options + self.continuous_size),
            np.full(self.continuous_size, np.log(std)),
        ]


class ContinuousActions:
    """Decodes the samples of one Box leaf: action = clip(centre + scale * sample, low, high).

    `style` says which samples map to the lower and the upper bound:

    - "gaussian": -1 and 1.
    - "squashed": -1 and 1, after tanh has been applied to the sample.
    - "partly_squashed": as "squashed" in each dimension with two bounds, and else as "gaussian".
    - "beta": 0 and 1.
    - "raw": the bounds themselves, so a sample is already in the space's units.

    A dimension that lacks a bound has a scale of 1, so its samples keep the space's units. The
    actions of an integer Box are rounded.
    """

    def __init__(self, space: gym.spaces.Box, style: str) -> None:
        self.space, self.style, self.size = space, style, space.low.size
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        has_low, has_high = low > -NO_BOUND, high < NO_BOUND
        self._low, self._high = low.clip(-1e300), high.clip(max=1e300)
        self.is_bounded = has_low & has_high
        self.has_bounds = bool(self.is_bounded.all())
        if style in ("squashed", "beta") and not self.has_bounds:
            raise InputError(
                f"A {style} policy needs finite bounds, and the action space is {brief(space)}. "
                "Give it bounds, or use the gaussian distribution."
            )
        # A missing bound is put 2 away from the other one, which makes the scale 1.
        left = np.where(has_low, low, np.where(has_high, high - 2, -1))
        right = np.where(has_high, high, left + 2)
        self.rounds = space.dtype.kind != "f"
        # For integers, an extra half step gives the outermost values as wide a share as the others.
        centre, scale = (left + right) / 2, (right - left + self.rounds) / 2
        if style == "beta":
            centre, scale = centre - scale, 2 * scale
        elif style == "raw":
            centre, scale = 0 * centre, 0 * scale
        dtype = np.float32 if space.dtype == np.float32 else np.float64
        self.centre, self.scale = centre.astype(dtype), np.where(scale > 0, scale, 1).astype(dtype)
        self._tiles = Tiles(self.centre, self.scale, low.astype(dtype), high.astype(dtype))
        self._is_unit = bool((self.centre == 0).all() and (self.scale == 1).all())
        self._is_flat = len(space.shape) == 1 and space.dtype == dtype

    def decode(self, samples: np.ndarray) -> Actions:
        """Return one action, in the Box's shape and dtype, for each of `samples` [batch, size]."""
        centre, scale, low, high = self._tiles[len(samples)]
        if self.style == "squashed":
            samples = np.tanh(samples.copy())
        elif self.style == "partly_squashed":
            samples = np.where(self.is_bounded, np.tanh(samples.copy()), samples)
        actions = samples if self._is_unit else samples * scale + centre
        actions = np.minimum(np.maximum(actions, low), high)
        if self._is_flat:
            return actions.astype(self.space.dtype, copy=False)
        actions = (np.rint(actions) if self.rounds else actions).astype(self.space.dtype)
        actions = actions.reshape(len(actions), *self.space.shape)
        # An item of a flat array would be a scalar, which a Box does not contain.
        return actions if self.space.shape else [actions[row, ...] for row in range(len(actions))]

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Return True where values [batch, size] pass a bound by more than a log's rounding."""
        slack = ROUNDING * np.minimum(self._high - self._low, 1 + abs(values))
        return (values < self._low - slack) | (values > self._high + slack)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the samples of actions [batch, size]. A bound that none reaches is approached."""
        samples = (values.clip(self._low, self._high) - self.centre) / self.scale
        if self.style.endswith("squashed"):
            unsquashed = np.arctanh(samples.clip(NEAR_BOUND - 1, 1 - NEAR_BOUND))
            return np.where(self.is_bounded, unsquashed, samples)
        return samples.clip(NEAR_BOUND / 2, 1 - NEAR_BOUND / 2) if self.style == "beta" else samples


class DiscreteActions:
    """Decodes the samples of one Discrete, MultiDiscrete or MultiBinary leaf.

    A sample is an index that counts from 0, whatever value the space starts at.
    """

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.dimensions = DiscreteDimensions.of(space)
        self.size, self.options = len(self.dimensions.counts), int(self.dimensions.counts.sum())
        self._start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None

    def decode(self, samples: np.ndarray) -> Actions:
        """Return the actions [batch, *space.shape] for the indices `samples` [batch, size]."""
        if self._start is not None:
            actions = samples[:, 0].astype(self.space.dtype)
            return actions + self._start if self._start else actions
        actions = (samples.astype(np.int64) + self.dimensions.starts).astype(self.space.dtype)
        return actions.reshape(len(samples), *(self.space.shape or ()))

    def outside(self, values: np.ndarray) -> np.ndarray:
        """Return True where values [batch, size] are none of the options."""
        indices = self.encode(values)
        return (indices < 0) | (indices >= self.dimensions.counts) | (indices % 1 != 0)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values - self.dimensions.starts


def _categoricals(count: int, times: int) -> ActionDistribution:
    """Return the distribution of `times` discrete dimensions that each have `count` options."""
    return Categorical(count) if times == 1 else Repeated(Categorical(count), times)


def invalid_actions(codec: ActionCodec, mask: Any) -> np.ndarray:
    """Return a boolean array [codec.options] that is True for each option that a mask rules out.

    The mask has 1 for an allowed option and 0 for an invalid one. It may be nested like the action
    space, as Gymnasium's `sample` takes it, or be one flat array over all the discrete dimensions.
    Raise BadValue if the mask is malformed, or leaves a dimension without an allowed option.
    """
    leaves = codec.discrete_leaves
    if not leaves:
        raise BadValue(f"an action mask, but {brief(codec.space)} has no discrete actions to mask")
    if () in codec.leaves:
        return _invalid_in_leaf(leaves[()], mask, ())
    if isinstance(mask, Mapping) or _is_nested(mask):
        parts = [part_of(mask, path, "an action mask") for path in leaves]
    else:
        flat = _flat_mask(mask)
        if flat.size != codec.options:
            raise BadValue(f"an action mask of {flat.size} entries, for {codec.options} options")
        parts = np.split(flat, np.cumsum([leaf.options for leaf in leaves.values()])[:-1])
    return np.concatenate(list(map(_invalid_in_leaf, leaves.values(), parts, leaves)))


def invalid_actions_of_batch(codec: ActionCodec, masks: Any) -> np.ndarray | None:
    """Return [batch, options] at once for a plain array of masks, or None if it is anything else.

    `invalid_actions` then reads each mask, and says what is wrong with any.
    """
    if not (isinstance(masks, np.ndarray) and masks.shape[1:] == (codec.options,)):
        return None
    invalid = masks == 0
    counts = np.concatenate([leaf.dimensions.counts for leaf in codec.discrete_leaves.values()])
    allows_none = np.logical_and.reduceat(invalid, np.cumsum(counts) - counts, 1).any()
    return invalid if (invalid | (masks == 1)).all() and not allows_none else None


def _invalid_in_leaf(leaf: DiscreteActions, mask: Any, path: Path) -> np.ndarray:
    """Return the invalid options of one leaf, [leaf.options]. A mask of None allows them all."""
    if mask is None:
        return np.zeros(leaf.options, bool)
    allowed = _flat_mask(mask)
    what = f"an action mask for {name_of(path)!r}" if path else "an action mask"
    if isinstance(leaf.space, gym.spaces.MultiBinary) and allowed.size == leaf.size:
        # Gymnasium's form has one entry for each bit, and not one for each option.
        if allowed.dtype == bool or not np.isin(allowed, (0, 1, 2)).all():
            raise BadValue(f"{what} of {brief(mask)}; a bit's entry is 0 or 1 to fix it, or 2")
        allowed = np.stack([allowed != 1, allowed != 0], 1).ravel()
    if allowed.size != leaf.options:
        raise BadValue(f"{what} of {allowed.size} entries, for {leaf.options} options")
    invalid = allowed == 0
    if allowed.dtype != bool and not (invalid | (allowed == 1)).all():
        raise BadValue(f"{what} with entries other than 0 and 1: {brief(mask)}")
    if np.logical_and.reduceat(invalid, leaf.dimensions.offsets).any():
        raise BadValue(f"{what} that allows no action")
    return invalid


def _is_nested(mask: Any) -> bool:
    """Return whether a mask is a sequence of smaller masks, and not a sequence of numbers."""
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _flat_mask(mask: Any) -> np.ndarray:
    """Return the entries of a possibly nested mask as one flat array."""
    if _is_nested(mask):
        return np.concatenate([_flat_mask(part) for part in mask])
    if (array := as_numbers(mask)) is None:
        raise BadValue(f"an action mask that is not an array of 0 and 1: {brief(mask)}")
    return array.ravel()
