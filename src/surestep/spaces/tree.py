"""Dict and Tuple spaces as trees, whose leaves are arrays of numbers or of choices."""

from collections.abc import Collection, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.spaces.choices import CHOICE_SPACES, Choices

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
    if isinstance(space, (gym.spaces.Box, *CHOICE_SPACES)):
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
    return float(Choices.of(space).counts.sum(dtype=float))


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
