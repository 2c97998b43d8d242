"""Encode the observations of any supported space as flat float32 vectors.

A flat observation starts with its numbers: the values of Box leaves, and the one-hot codes or bits
of discrete leaves. The bytes of any uint8 images follow, packed four to a float32 column. So images
stay small, and all code that stores or moves observations handles one plain array, in which each
observation is a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief, nearest
from surestep.maths.arrays import as_numbers
from surestep.spaces.tree import (
    BadValue,
    DiscreteDimensions,
    Path,
    assemble,
    key_names,
    leaves_of,
    name_of,
    part_of,
    without,
)

# An array whose height or width is smaller than this is not taken for an image.
MIN_SIDE = 8
# With `central_critic`, an observation is a dict of the agent's own and of the global state.
OWN_KEY, STATE_KEY = "own_observation", "global_state"


class ObservationCodec:
    """Encodes the observations of one space as flat float32 vectors.

    `size` is the length of a flat observation. Its first `numbers` columns are ordinary floats, and
    the other columns hold the packed bytes of images.
    """

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        leaves = [_make_leaf(*each) for each in leaves_of(space, "observation").items()]
        self.leaves = sorted(leaves, key=lambda leaf: isinstance(leaf, Pixels))
        self.size = 0
        for leaf in self.leaves:
            leaf.columns = slice(self.size, self.size + leaf.width)
            self.size += leaf.width
        self.numbers = sum(leaf.width for leaf in leaves if not isinstance(leaf, Pixels))
        self.has_images = any(leaf.image for leaf in leaves)
        # True at the columns of Box leaves. One-hot codes and bits are not worth standardising.
        self.continuous = np.zeros(self.numbers, bool)
        self.integers = np.zeros(self.numbers, bool)  # those of them that hold whole numbers
        for leaf in leaves:
            self.continuous[leaf.columns] = type(leaf) is Leaf
            self.integers[leaf.columns] = (
                type(leaf) is Leaf and np.dtype(leaf.space.dtype).kind in "iu"
            )
        is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._vector_shape = space.shape if is_vector else None

    def write(self, observation: Any, row: np.ndarray) -> None:
        """Encode an observation into `row` [size], in place.

        The values are not checked to be finite: the caller checks many observations at once.
        """
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            row[...] = observation
        else:
            for leaf in self.leaves:
                leaf.write(part_of(observation, leaf.path, "an observation"), row)

    def write_batch(self, observations: Any, rows: np.ndarray) -> None:
        """Encode observations whose arrays have a leading batch axis into `rows` [batch, size]."""
        for leaf in self.leaves:
            leaf.write(part_of(observations, leaf.path, "an observation"), rows)

    def encode(self, observation: Any) -> np.ndarray:
        """Return a new flat observation [size]. Raise BadValue if the observation is malformed."""
        row = np.zeros(self.size, np.float32)
        self.write(observation, row)
        self.check_finite(row)
        return row

    def decode_batch(self, rows: np.ndarray) -> Any:
        """Return flat observations [batch, size] in the space's form, with a leading batch axis."""
        return assemble(self.space, {x.path: x.decode(rows[:, x.columns]) for x in self.leaves})

    def decode(self, row: np.ndarray) -> Any:
        """Return the observation that `encode` turned into `row` [size], as far as float32 goes."""
        parts = {leaf.path: leaf.decode(row[None, leaf.columns])[0] for leaf in self.leaves}
        return assemble(self.space, parts)

    def check_finite(self, row: np.ndarray) -> None:
        """Raise BadValue, naming the leaf and the index, if a flat observation has NaN or inf."""
        finite = np.isfinite(row[: self.numbers])
        if not finite.all():
            index = int(np.argmin(finite))
            leaf = next(leaf for leaf in self.leaves if index < leaf.columns.stop)
            raise leaf.error(f"with {row[index]} at index {index - leaf.columns.start}")

    def fits(self, other: "ObservationCodec") -> bool:
        """Return whether each column of a flat observation means the same under both codecs."""
        pairs = zip(self.leaves, other.leaves, strict=False)
        same_count = len(self.leaves) == len(other.leaves)
        return same_count and all(a.path == b.path and a.fits(b) for a, b in pairs)


class View:
    """The part of an observation that one network sees.

    The setting `critic_only` hides keys of a Dict observation from the policy. Rollouts store the
    whole observation, and a view selects the visible columns. `codec` describes those columns.
    If STATE_KEY is hidden beside OWN_KEY, the view is that of the agent's own observation space.

    Args:
        whole: The codec of the whole observation.
        hidden_keys: The dotted names of the keys to leave out.
    """

    def __init__(self, whole: ObservationCodec, hidden_keys: Sequence[str] = ()) -> None:
        space = whole.space
        root: Path = ()
        if STATE_KEY in hidden_keys and has_global_state(space):
            space, root = cast(gym.spaces.Dict, space)[OWN_KEY], (OWN_KEY,)
            hidden_keys = [key for key in hidden_keys if key != STATE_KEY]
        known = key_names(space)
        key = next((key for key in hidden_keys if key not in known), None)
        if key is not None:
            hint = nearest(key, known) or f" The space is {brief(space, 200)}."
            raise InputError(f"critic_only names {brief(key)}, which is no observation key.{hint}")
        self.codec, self.whole_size = whole, whole.size
        self.columns: np.ndarray | None = None
        if hidden_keys or root:
            space = without(space, hidden_keys)
            if hidden_keys and not any(key_names(space)):
                raise InputError("critic_only leaves the policy nothing to see.")
            self.codec = ObservationCodec(space)
            columns = {leaf.path: leaf.columns for leaf in whole.leaves}
            self.columns = np.r_[*(columns[*root, *leaf.path] for leaf in self.codec.leaves)]

    def narrow(self, rows: np.ndarray) -> np.ndarray:
        """Return the visible columns [batch, codec.size] of `rows` [batch, whole_size]."""
        if self.columns is None:
            return rows
        return rows.take(self.columns, 1) if isinstance(rows, np.ndarray) else rows[:, self.columns]

    def encode(self, observation: Any) -> np.ndarray:
        """Return a whole flat observation [whole_size], with 0 in the hidden columns.

        The observation does not need to have the hidden keys.
        """
        return self.widen(self.codec.encode(observation))

    def widen(self, visible: np.ndarray) -> np.ndarray:
        """Return flat observations [..., whole_size] of the visible columns, with 0 elsewhere."""
        if self.columns is None:
            return visible
        rows = np.zeros((*visible.shape[:-1], self.whole_size), np.float32)
        rows[..., self.columns] = visible
        return rows


@dataclass(frozen=True)
class ImageShape:
    """The channels, height and width of a Box that holds an image or a stack of frames."""

    channels: int  # of all stacked frames together
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, space: gym.Space) -> "ImageShape | None":
        """Return the image shape of a space, or None if the space is not an image.

        An image is a Box with three or four axes, or a uint8 Box with two. If exactly one adjacent
        pair among the last three axes is equal in length, that pair is the height and the width.
        Otherwise the channels are the shorter of the outer two of those axes.
        """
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
    """One array of an observation, and its columns in the flat observation.

    This class copies the values of a Box as they are, and its subclasses encode the other kinds of
    leaf. `count` is the number of values in the array, and `width` is the number of columns.
    """

    def __init__(self, path: Path, space: gym.Space) -> None:
        self.path, self.space, self.shape = path, space, space.shape or ()
        self.image = ImageShape.of(space)
        self.width = self.count = math.prod(self.shape)
        self.columns = slice(0)  # the codec assigns the real columns

    def write(self, value: Any, row: np.ndarray) -> None:
        """Check the leaf's value, and write it into the leaf's columns of a flat observation.

        The value and `row` may both have a leading batch axis.
        """
        row[..., self.columns] = self._flattened(value, row)

    def decode(self, columns: np.ndarray) -> np.ndarray:
        """Return the values [batch, *shape] that `write` turned into columns [batch, width]."""
        return columns.astype(self.space.dtype).reshape(-1, *self.shape)

    def fits(self, other: "Leaf") -> bool:
        """Return whether two leaves' columns mean the same. Bounds and dtypes may differ."""
        return type(other) is type(self) and other.shape == self.shape

    def check_shape(self, shape: tuple[int, ...], batch: tuple[int, ...]) -> None:
        """Raise BadValue unless `shape` is the leaf's, after any batch axis."""
        if tuple(shape) != (expected := (*batch, *self.shape)):
            cure = f": {batch[0]:,} environments must give {expected}" if batch else ""
            raise self.error(
                f"of shape {tuple(shape)}, where its space has shape {self.shape}{cure}"
            )

    def _flattened(self, value: Any, row: np.ndarray) -> np.ndarray:
        """Return a value as a flat array. Raise BadValue if its type or its shape is wrong."""
        if (array := as_numbers(value)) is None:
            raise self.error(f"that is not an array of numbers: {brief(value)}")
        self.check_shape(array.shape, row.shape[:-1])
        return array.reshape(*row.shape[:-1], self.count)

    def error(self, problem: str) -> BadValue:
        """Return the error for a bad value of this leaf. `problem` completes "an observation"."""
        part = f"'s part {name_of(self.path)!r}" if self.path else ""
        return BadValue(f"an observation{part} {problem}")

    def _outside_space(self, value: Any) -> BadValue:
        return self.error(f"of {brief(value)}, outside {brief(self.space)}")


class Bits(Leaf):
    """A MultiBinary leaf, with one column of 0 or 1 for each bit."""

    def write(self, value: Any, row: np.ndarray) -> None:
        bits = self._flattened(value, row)
        if not ((bits == 0) | (bits == 1)).all():
            raise self._outside_space(value)
        row[..., self.columns] = bits


class OneHot(Leaf):
    """A Discrete or MultiDiscrete leaf, with a one-hot code for each dimension."""

    def __init__(self, path: Path, space: gym.Space) -> None:
        super().__init__(path, space)
        self._dimensions = DiscreteDimensions.of(space)
        self._offsets = self._dimensions.offsets
        self.width = int(self._dimensions.counts.sum())

    def write(self, value: Any, row: np.ndarray) -> None:
        indices = self._flattened(value, row) - self._dimensions.starts
        if not ((indices >= 0) & (indices < self._dimensions.counts) & (indices % 1 == 0)).all():
            raise self._outside_space(value)
        one_hot = row[..., self.columns]
        one_hot[...] = 0
        np.put_along_axis(one_hot, self._offsets + indices.astype(np.int64), 1, -1)

    def decode(self, columns: np.ndarray) -> np.ndarray:
        indices = np.nonzero(columns)[1].reshape(len(columns), -1) - self._offsets
        return super().decode(indices + self._dimensions.starts)

    def fits(self, other: Leaf) -> bool:
        return bool(other.space == self.space)


class Pixels(Leaf):
    """A uint8 image, whose bytes are packed four to a float32 column.

    `brightest` is the space's highest value, by which networks divide the raw pixels.
    """

    def __init__(self, path: Path, space: gym.spaces.Box) -> None:
        super().__init__(path, space)
        self.width = -(-self.count // 4)  # rounded up
        self.brightest = max(1, int(space.high.max()))

    def write(self, value: Any, row: np.ndarray) -> None:
        pixels = self._flattened(value, row)
        if pixels.dtype != np.uint8:
            with np.errstate(invalid="ignore"):
                given, pixels = pixels, pixels.astype(np.uint8)
            if (given != pixels).any():
                raise self.error(f"of {given.dtype} values that do not fit its space's uint8")
        row[..., self.columns].view(np.uint8)[..., : self.count] = pixels

    def decode(self, columns: np.ndarray) -> np.ndarray:
        return super().decode(np.ascontiguousarray(columns).view(np.uint8)[:, : self.count])


def has_global_state(space: gym.Space) -> bool:
    """Return whether a space is one that `central_critic` makes."""
    return isinstance(space, gym.spaces.Dict) and set(space) == {OWN_KEY, STATE_KEY}


def _make_leaf(path: Path, space: gym.Space) -> Leaf:
    """Return the kind of leaf that encodes a space."""
    if isinstance(space, gym.spaces.Box):
        is_uint8_image = space.dtype == np.uint8 and ImageShape.of(space)
        return Pixels(path, space) if is_uint8_image else Leaf(path, space)
    return Bits(path, space) if isinstance(space, gym.spaces.MultiBinary) else OneHot(path, space)
