"""Discrete, MultiDiscrete and MultiBinary as one thing: an array of choices.

Dict and Tuple spaces as trees, whose leaves are arrays of numbers or of choices.

Spaces as plain arrays and JSON, for agent files.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief

DISCRETE_SPACES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


@dataclass(frozen=True)
class DiscreteDimensions:
    counts: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, space: gym.Space) -> "DiscreteDimensions":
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


Path = tuple[str | int, ...]
MAX_FLAT_SIZE = 1_000_000
MAX_NESTING = 16


class BadValue(Exception):
    """A value that cannot be learned from. Its text completes "returned ..." or "got ..."."""


def name_of(path: Path) -> str:
    return ".".join(map(str, path))


def leaves_of(space: object, role: str) -> dict[Path, gym.Space]:
    """In an order that equal spaces share. Refuses a space that cannot work."""
    leaves = _leaves(space, role, ())
    size = sum(map(_flat_size, leaves.values()))
    if not 1 <= size <= MAX_FLAT_SIZE:
        raise InputError(
            f"The {role} space {brief(space)} flattens to {size:,.0f} numbers. "
            f"surestep takes 1 to {MAX_FLAT_SIZE:,}."
        )
    return leaves


def _leaves(space: object, role: str, path: Path) -> dict[Path, gym.Space]:
    if isinstance(space, (gym.spaces.Box, *DISCRETE_SPACES)):
        return {path: space}
    whole = f"The {role} space" + (f"'s part {name_of(path)!r}" if path else "")
    if len(path) == MAX_NESTING:
        raise InputError(f"{whole} is nested more than {MAX_NESTING} levels deep.")
    children: list[tuple[Any, gym.Space]]
    if isinstance(space, gym.spaces.Tuple):
        children = list(enumerate(space.spaces))
    elif isinstance(space, gym.spaces.Dict):
        children = sorted(space.spaces.items(), key=lambda item: str(item[0]))
    else:
        raise InputError(
            f"{whole} is a {type(space).__name__}: {brief(space)}. surestep takes Gymnasium's Box, "
            "Discrete, MultiDiscrete and MultiBinary, and any Dict or Tuple of these."
        )
    leaves = {}
    for key, child in children:
        if not isinstance(key, str | int):
            raise InputError(f"{whole} has the key {brief(key)}. Keys must be text or integers.")
        leaves.update(_leaves(child, role, (*path, key)))
    return leaves


def _flat_size(space: gym.Space) -> float:
    size = float(np.prod(space.shape or (), dtype=float))
    if size > MAX_FLAT_SIZE or isinstance(space, gym.spaces.Box):
        return size
    return float(DiscreteDimensions.of(space).counts.sum(dtype=float))


def part_of(value: Any, path: Path, what: str) -> Any:
    try:
        for key in path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise BadValue(f"{what} without the part {name_of(path)!r}") from None
    return value


def assemble(space: gym.Space, parts: Mapping[Path, Any], path: Path = ()) -> Any:
    """The dicts and tuples of a space, around a value for each leaf."""
    if isinstance(space, gym.spaces.Dict):
        return {key: assemble(child, parts, (*path, key)) for key, child in space.spaces.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(assemble(child, parts, (*path, i)) for i, child in enumerate(space.spaces))
    return parts[path]


def key_names(space: gym.Space, path: Path = ()) -> list[str]:
    """The dotted names of the keys of a Dict, and of the Dicts in it."""
    if not isinstance(space, gym.spaces.Dict):
        return []
    return [
        name
        for key, child in space.spaces.items()
        for name in (name_of((*path, key)), *key_names(child, (*path, key)))
    ]


def without(space: gym.Space, names: Collection[str], path: Path = ()) -> gym.Space:
    if not isinstance(space, gym.spaces.Dict):
        return space
    kept = [key for key in space.spaces if name_of((*path, key)) not in names]
    return gym.spaces.Dict([(key, without(space[key], names, (*path, key))) for key in kept])


def describe(space: gym.Space) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    metadata: dict[str, Any]
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        is_dict = isinstance(space.spaces, dict)
        metadata = {"type": "Dict", "keys": list(space.spaces)} if is_dict else {"type": "Tuple"}
        children = space.spaces.values() if isinstance(space.spaces, dict) else space.spaces
        parts = list(map(describe, children))
        arrays = {f"{i}/{k}": array for i, (_, own) in enumerate(parts) for k, array in own.items()}
        return {**metadata, "parts": [own for own, _ in parts]}, arrays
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
    kind = metadata["type"]
    if kind in ("Dict", "Tuple"):
        parts = [rebuild(own, arrays, f"{prefix}{i}/") for i, own in enumerate(metadata["parts"])]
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
        unusual = {} if dtype is np.int64 else {"dtype": dtype}
        return gym.spaces.Discrete(metadata["n"], start=metadata["start"], **unusual)
    raise ValueError(f"unknown space {kind}")
