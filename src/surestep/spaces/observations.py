"""Which boxes are pictures, and which of their axes are channels.

Observations to flat rows.

A row is float32: first all the numbers, then the bytes of any uint8 pictures, four to a column.
So pictures stay small, and whatever stores or moves observations handles one plain array.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief, nearest
from surestep.maths.arrays import to_numpy
from surestep.spaces.tree import (
    BadValue,
    DiscreteDimensions,
    Path,
    key_names,
    leaves_of,
    name_of,
    part_of,
    without,
)

MIN_SIDE = 8


@dataclass(frozen=True)
class ImageShape:
    channels: int  # of all stacked frames together
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, space: gym.Space) -> "ImageShape | None":
        """A square is height and width. Without one, the shorter outer axis is the channels."""
        shape = space.shape or ()
        fewest_axes = 2 if space.dtype == np.uint8 else 3
        if not (isinstance(space, gym.spaces.Box) and fewest_axes <= len(shape) <= 4):
            return None
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        if len(shape) > 2 and (shape[-3] == shape[-2]) != (shape[-2] == shape[-1]):
            channels_last = shape[-3] == shape[-2]
        height, width = shape[-3:-1] if channels_last else shape[-2:]
        if min(height, width) < MIN_SIDE or 0 in shape:
            return None
        return cls(math.prod(shape) // (height * width), height, width, channels_last)


class Leaf:
    """One array of an observation, and its columns in a row."""

    def __init__(self, path: Path, space: gym.Space) -> None:
        self.path, self.space, self.shape = path, space, space.shape or ()
        self.image = ImageShape.of(space)
        self.width = self.count = math.prod(self.shape)
        self.columns = slice(0)  # until the codec has placed it

    def write(self, value: Any, row: np.ndarray) -> None:
        row[self.columns] = self._flat(value)

    def fits(self, other: "Leaf") -> bool:
        """Bounds and dtype may differ, since the columns mean the same."""
        return type(other) is type(self) and other.shape == self.shape

    def _flat(self, value: Any) -> np.ndarray:
        try:
            array = to_numpy(value) if hasattr(value, "detach") else np.asarray(value)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise self.bad(f"that is not an array of numbers: {brief(value)}")
        if array.shape != self.shape:
            raise self.bad(f"of shape {array.shape}, where its space has shape {self.shape}")
        return array.ravel()

    def bad(self, problem: str) -> BadValue:
        part = f"'s part {name_of(self.path)!r}" if self.path else ""
        return BadValue(f"an observation{part} {problem}")

    def _outside(self, value: Any) -> BadValue:
        return self.bad(f"of {brief(value)}, outside {brief(self.space)}")


class Bits(Leaf):
    def write(self, value: Any, row: np.ndarray) -> None:
        bits = self._flat(value)
        if not ((bits == 0) | (bits == 1)).all():
            raise self._outside(value)
        row[self.columns] = bits


class OneHot(Leaf):
    def __init__(self, path: Path, space: gym.Space) -> None:
        super().__init__(path, space)
        self._choices = DiscreteDimensions.of(space)
        self._offsets = self._choices.offsets
        self.width = int(self._choices.counts.sum())

    def write(self, value: Any, row: np.ndarray) -> None:
        indices = self._flat(value) - self._choices.starts
        if not ((indices >= 0) & (indices < self._choices.counts) & (indices % 1 == 0)).all():
            raise self._outside(value)
        own = row[self.columns]
        own[...] = 0
        own[self._offsets + indices.astype(np.int64)] = 1

    def fits(self, other: Leaf) -> bool:
        return bool(other.space == self.space)


class Pixels(Leaf):
    def __init__(self, path: Path, space: gym.spaces.Box) -> None:
        super().__init__(path, space)
        self.width = -(-self.count // 4)
        self.brightest = max(1, int(space.high.max()))

    def write(self, value: Any, row: np.ndarray) -> None:
        pixels = self._flat(value)
        if pixels.dtype != np.uint8:
            with np.errstate(invalid="ignore"):
                given, pixels = pixels, pixels.astype(np.uint8)
            if (given != pixels).any():
                raise self.bad(f"of {given.dtype} values that do not fit its space's uint8")
        row[self.columns].view(np.uint8)[: self.count] = pixels


def _leaf(path: Path, space: gym.Space) -> Leaf:
    if isinstance(space, gym.spaces.Box):
        return (Pixels if space.dtype == np.uint8 and ImageShape.of(space) else Leaf)(path, space)
    return (Bits if isinstance(space, gym.spaces.MultiBinary) else OneHot)(path, space)


class ObservationCodec:
    def __init__(self, space: gym.Space) -> None:
        self.space = space
        leaves = [_leaf(*each) for each in leaves_of(space, "observation").items()]
        self.leaves = sorted(leaves, key=lambda leaf: isinstance(leaf, Pixels))
        self.size = 0
        for leaf in self.leaves:
            leaf.columns = slice(self.size, self.size + leaf.width)
            self.size += leaf.width
        self.numbers = sum(leaf.width for leaf in leaves if not isinstance(leaf, Pixels))
        self.has_images = any(leaf.image for leaf in leaves)
        # The columns that are measurements, worth standardising, and not codes.
        self.continuous = np.zeros(self.numbers, bool)
        for leaf in leaves:
            self.continuous[leaf.columns] = type(leaf) is Leaf
        is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._vector_shape = space.shape if is_vector else None

    def write(self, observation: Any, row: np.ndarray) -> None:
        """Copy an observation into a row. The caller checks that rows are finite, many at once."""
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            row[...] = observation
        else:
            for leaf in self.leaves:
                leaf.write(part_of(observation, leaf.path, "an observation"), row)

    def encode(self, observation: Any) -> np.ndarray:
        row = np.zeros(self.size, np.float32)
        self.write(observation, row)
        self.check_finite(row)
        return row

    def check_finite(self, row: np.ndarray) -> None:
        finite = np.isfinite(row[: self.numbers])
        if not finite.all():
            index = int(np.argmin(finite))
            leaf = next(leaf for leaf in self.leaves if index < leaf.columns.stop)
            raise leaf.bad(f"with {row[index]} at index {index - leaf.columns.start}")

    def fits(self, other: "ObservationCodec") -> bool:
        """Whether rows mean the same for another space."""
        pairs = zip(self.leaves, other.leaves, strict=False)
        same_count = len(self.leaves) == len(other.leaves)
        return same_count and all(a.path == b.path and a.fits(b) for a, b in pairs)


class View:
    """Observations without some of their keys."""

    def __init__(self, whole: ObservationCodec, hidden_keys: Sequence[str] = ()) -> None:
        known = key_names(whole.space)
        for key in set(hidden_keys) - set(known):
            hint = nearest(key, known) or f" The space is {brief(whole.space, 200)}."
            raise InputError(f"critic_only names {brief(key)}, which is no observation key.{hint}")
        self.codec, self.whole_size = whole, whole.size
        self._columns: np.ndarray | None = None
        if hidden_keys:
            space = without(whole.space, hidden_keys)
            if not any(key_names(space)):
                raise InputError("critic_only leaves the policy nothing to see.")
            self.codec = ObservationCodec(space)
            places = {leaf.path: leaf.columns for leaf in whole.leaves}
            self._columns = np.r_[*(places[leaf.path] for leaf in self.codec.leaves)]

    def narrow(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._columns is None else rows.take(self._columns, axis=1)

    def encode(self, observation: Any) -> np.ndarray:
        """A whole row, with 0 for the hidden keys: the observation need not have them."""
        if self._columns is None:
            return self.codec.encode(observation)
        row = np.zeros(self.whole_size, np.float32)
        row[self._columns] = self.codec.encode(observation)
        return row
