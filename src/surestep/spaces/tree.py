"""Helpers that treat a Gymnasium space as a tree.

Dict and Tuple spaces are the branches. The leaves are Box spaces, which are continuous, and
Discrete, MultiDiscrete and MultiBinary spaces, which are discrete. A path is the sequence of keys
from the root to a leaf. `describe` and `rebuild` store a space in an agent file without pickle.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.util.notices import notify

DISCRETE_SPACES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)
# The keys that lead from the root of a space to one part. The root's own path is ().
Path = tuple[str | int, ...]
MAX_FLAT_SIZE = 1_000_000
MAX_NESTING = 16


class BadValue(Exception):
    """An observation, reward, mask or network output that cannot be learned from.

    The message is a noun phrase, which the caller puts after "returned" or "got".
    """


@dataclass(frozen=True)
class DiscreteDimensions:
    """A Discrete, MultiDiscrete or MultiBinary space as a flat list of discrete dimensions.

    The values that one dimension can take are called its options.

    Args:
        counts: The number of options of each dimension, [dimensions].
        starts: The value of each dimension's first option, [dimensions].
    """

    counts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, space: gym.Space) -> "DiscreteDimensions":
        """Return the dimensions of a discrete space. A MultiBinary bit has two options."""
        if isinstance(space, gym.spaces.Discrete):
            return cls(np.array([space.n], np.int64), np.array([space.start], np.int64))
        if isinstance(space, gym.spaces.MultiDiscrete):
            return cls(space.nvec.ravel().astype(np.int64), space.start.ravel().astype(np.int64))
        size = int(np.prod(space.shape or ()))
        return cls(np.full(size, 2), np.zeros(size, np.int64))

    @property
    def pairs(self) -> np.ndarray:
        """Return (start, count) for each dimension, [dimensions, 2]."""
        return np.c_[self.starts, self.counts]

    @property
    def offsets(self) -> np.ndarray:
        """Return where each dimension begins in the concatenation of all dimensions' options."""
        return np.cumsum(self.counts) - self.counts


def leaves_of(space: object, role: str) -> dict[Path, gym.Space]:
    """Return the leaves of a space by path, in an order that equal spaces share.

    Raise InputError for a space that is unsupported, empty or too large. `role` is "observation" or
    "action", for the message.
    """
    leaves = _leaves(space, role, ())
    size = sum(map(_flat_size, leaves.values()))
    if not 1 <= size <= MAX_FLAT_SIZE:
        raise InputError(
            f"The {role} space {brief(space)} flattens to {size:,.0f} numbers. "
            f"surestep takes 1 to {MAX_FLAT_SIZE:,}."
        )
    return leaves


def _leaves(space: object, role: str, path: Path) -> dict[Path, gym.Space]:
    """Collect the leaves below `path`, visiting the keys of a Dict in sorted order."""
    if isinstance(space, (gym.spaces.Box, *DISCRETE_SPACES)):
        return {path: space}
    what = f"The {role} space" + (f"'s part {name_of(path)!r}" if path else "")
    if len(path) == MAX_NESTING:
        raise InputError(f"{what} is nested more than {MAX_NESTING} levels deep.")
    children: list[tuple[Any, gym.Space]]
    if isinstance(space, gym.spaces.Tuple):
        children = list(enumerate(space.spaces))
    elif isinstance(space, gym.spaces.Dict):
        children = sorted(space.spaces.items(), key=lambda item: str(item[0]))
    elif is_from(space, "gym"):
        raise InputError(
            f"{what} is from old Gym's gym.spaces: {brief(space)}. Take it from gymnasium.spaces."
        )
    else:
        raise InputError(
            f"{what} is a {type(space).__name__}: {brief(space)}. surestep takes Gymnasium's Box, "
            "Discrete, MultiDiscrete and MultiBinary, and any Dict or Tuple of these."
        )
    leaves = {}
    for key, child in children:
        if not isinstance(key, str | int):
            raise InputError(f"{what} has the key {brief(key)}. Keys must be text or integers.")
        leaves.update(_leaves(child, role, (*path, key)))
    return leaves


def is_from(value: object, package: str) -> bool:
    """Return whether a value's class, or one of its bases, is defined in a package."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def without_text(space: Any) -> Any:
    """Return an observation space without the Dict keys that hold text, which no network reads."""
    keys = key_names(space)
    texts = [name for name, part in zip(keys, _parts(space), strict=True) if _is_text(part)]
    if not texts or len(texts) == len(keys):
        return space
    notify("unused text", f"The policy does not see the observation's text {brief(texts)[1:-1]}.")
    return without(space, texts)


def _parts(space: Any) -> list[gym.Space]:
    children = space.spaces.values() if isinstance(space, gym.spaces.Dict) else ()
    return [part for child in children for part in (child, *_parts(child))]


def _is_text(space: gym.Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _flat_size(space: gym.Space) -> float:
    """Return a leaf's size with discrete values one-hot, as a float, which cannot overflow."""
    size = float(np.prod(space.shape or (), dtype=float))
    if size > MAX_FLAT_SIZE or isinstance(space, gym.spaces.Box):
        return size
    return float(DiscreteDimensions.of(space).counts.sum(dtype=float))


def name_of(path: Path) -> str:
    """Return a path as a dotted name, such as "arm.angles"."""
    return ".".join(map(str, path))


def part_of(value: Any, path: Path, what: str) -> Any:
    """Return the part of a nested value at `path`.

    Raise BadValue if the part is missing. `what` names the value in the message.
    """
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise BadValue(f"{what} without the part {name_of(path)!r}") from None
    return value


def assemble(space: gym.Space, parts: Mapping[Path, Any], path: Path = ()) -> Any:
    """Return a value of the space's nested dicts and tuples, given each leaf's value by path."""
    if isinstance(space, gym.spaces.Dict):
        return {key: assemble(child, parts, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(assemble(child, parts, (*path, i)) for i, child in enumerate(space.spaces))
    return parts[path]


def key_names(space: gym.Space, path: Path = ()) -> list[str]:
    """Return the dotted names of the keys of a Dict space and of the Dict spaces inside it."""
    if not isinstance(space, gym.spaces.Dict):
        return []
    return [
        name
        for key, child in space.spaces.items()
        for name in (name_of((*path, key)), *key_names(child, (*path, key)))
    ]


def without(space: gym.Space, names: Collection[str], path: Path = ()) -> gym.Space:
    """Return a space without the Dict keys whose dotted names are in `names`."""
    if not isinstance(space, gym.spaces.Dict):
        return space
    kept = [key for key in space.spaces if name_of((*path, key)) not in names]
    return gym.spaces.Dict([(key, without(space[key], names, (*path, key))) for key in kept])


def describe(space: gym.Space) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a space as JSON-compatible metadata and named arrays, for an agent file.

    The names of the arrays of child number i have the prefix "i/".
    """
    metadata: dict[str, Any]
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        is_dict = isinstance(space.spaces, dict)
        metadata = {"type": "Dict", "keys": list(space.spaces)} if is_dict else {"type": "Tuple"}
        children = space.spaces.values() if isinstance(space.spaces, dict) else space.spaces
        described = list(map(describe, children))
        parts, part_arrays = [part for part, _ in described], [each for _, each in described]
        arrays = {f"{i}/{key}": each[key] for i, each in enumerate(part_arrays) for key in each}
        return {**metadata, "parts": parts}, arrays
    metadata = {"dtype": str(space.dtype)}
    if isinstance(space, gym.spaces.Box):
        return {**metadata, "type": "Box"}, {"low": space.low, "high": space.high}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {**metadata, "type": "MultiDiscrete"}, {"nvec": space.nvec, "start": space.start}
    if isinstance(space, gym.spaces.Discrete):
        return {**metadata, "type": "Discrete", "n": int(space.n), "start": int(space.start)}, {}
    assert isinstance(space, gym.spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}, {}


def rebuild(metadata: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "") -> gym.Space:
    """Return the space that `describe` turned into this metadata and these arrays."""
    kind = metadata["type"]
    if kind in ("Dict", "Tuple"):
        parts = [rebuild(each, arrays, f"{prefix}{i}/") for i, each in enumerate(metadata["parts"])]
        if kind == "Tuple":
            return gym.spaces.Tuple(parts)
        return gym.spaces.Dict(list(zip(metadata["keys"], parts, strict=True)))
    if kind == "MultiBinary" and np.prod(metadata["n"], dtype=float) <= MAX_FLAT_SIZE:
        return gym.spaces.MultiBinary(metadata["n"])
    dtype = np.dtype(metadata["dtype"]).type
    if kind == "Box":
        low, high = arrays[f"{prefix}low"], arrays[f"{prefix}high"]
        return gym.spaces.Box(low, high, low.shape, dtype)
    if kind == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(
            arrays[f"{prefix}nvec"], dtype, start=arrays[f"{prefix}start"]
        )
    if kind == "Discrete":
        # Older Gymnasium has no dtype argument.
        keywords = {} if dtype is np.int64 else {"dtype": dtype}
        return gym.spaces.Discrete(metadata["n"], start=metadata["start"], **keywords)
    raise ValueError(f"unknown space {kind}")
