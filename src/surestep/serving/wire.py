"""A client's spaces: from their JSON, and to and from the doubles that it sends and reads."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.distributions import side_by_side
from surestep.serving.protocol import Refused, refuse_unknown_keys
from surestep.spaces import Spaces
from surestep.spaces.actions import invalid_actions
from surestep.spaces.tree import MAX_FLAT_SIZE, MAX_NESTING, Path, assemble, part_of

MAX_PARTS, MAX_DIMENSIONS = 1024, 8
DOUBLE = np.dtype("<f8")
DTYPES = ("float32", "float64", "uint8", "int32", "int64")
_OPTIONS = {
    "box": ("low", "high", "dtype"),
    "discrete": ("start",),
    "multi_discrete": (),
    "multi_binary": (),
    "dict": (),
    "tuple": (),
}


class Declared:
    """One space, with its arrays in the order in which the client wrote them."""

    def __init__(self, description: Any, role: str) -> None:
        self._role, self._parts, self.size = role, 0, 0
        self.leaves: dict[Path, gym.Space] = {}
        self.space = self._read(description, ())
        self._columns = side_by_side([math.prod(each.shape or ()) for each in self.leaves.values()])

    def value_of(self, numbers: np.ndarray) -> Any:
        placed = zip(self.leaves.items(), self._columns, strict=True)
        parts = {path: numbers[own].reshape(leaf.shape or ()) for (path, leaf), own in placed}
        return assemble(self.space, parts)

    def _read(self, given: Any, path: Path) -> gym.Space:
        self._parts += 1
        if self._parts > MAX_PARTS or len(path) > MAX_NESTING:
            raise self._bad(f"of more than {MAX_PARTS:,} parts or {MAX_NESTING} levels")
        kinds = [kind for kind in _OPTIONS if kind in given] if isinstance(given, dict) else []
        if len(kinds) != 1:
            raise self._bad(f"{brief(given)}, which needs one of the keys {', '.join(_OPTIONS)}")
        kind, value = kinds[0], given[kinds[0]]
        refuse_unknown_keys(given, (kind, *_OPTIONS[kind]), f"{kind} space")
        if kind == "dict" and isinstance(value, dict):
            parts = [(key, self._read(each, (*path, key))) for key, each in value.items()]
            return gym.spaces.Dict(parts)
        if kind == "tuple" and isinstance(value, list):
            return gym.spaces.Tuple([self._read(x, (*path, i)) for i, x in enumerate(value)])
        self.leaves[path] = self._leaf(kind, value, given)
        return self.leaves[path]

    def _leaf(self, kind: str, value: Any, given: dict[str, Any]) -> gym.Space:
        counts = value if isinstance(value, list) else [value]
        is_scalar = kind == "box" and not counts
        are_counts = all(type(each) is int and 0 < each <= MAX_FLAT_SIZE for each in counts)
        most = {"box": MAX_DIMENSIONS, "multi_discrete": MAX_FLAT_SIZE}.get(kind, 1)
        if kind in ("dict", "tuple") or not (are_counts and (is_scalar or 0 < len(counts) <= most)):
            raise self._bad(f"whose {kind} is {brief(value)}")
        self.size += len(counts) if "discrete" in kind else math.prod(counts)
        if self.size > MAX_FLAT_SIZE:
            raise self._bad(f"of more than {MAX_FLAT_SIZE:,} numbers")
        if kind == "box":
            return self._box(tuple(counts), given)
        if kind == "multi_discrete":
            return gym.spaces.MultiDiscrete(counts)
        if kind == "multi_binary":
            return gym.spaces.MultiBinary(counts[0])
        if type(start := given.get("start", 0)) is not int or abs(start) > 2**31:
            raise self._bad(f"whose start is {brief(start)}")
        return gym.spaces.Discrete(counts[0], start=start)

    def _box(self, shape: tuple[int, ...], given: dict[str, Any]) -> gym.Space:
        if (name := given.get("dtype", DTYPES[0])) not in DTYPES:
            raise self._bad(f"whose dtype is {brief(name)}, and not one of {', '.join(DTYPES)}")
        dtype = np.dtype(name)
        widest = -math.inf, math.inf
        if dtype.kind != "f":  # a double holds no larger whole number
            widest = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
        low, high = (
            self._bounds(given.get(side), shape, none)
            for side, none in zip(("low", "high"), widest, strict=True)
        )
        with np.errstate(all="ignore"):
            cast = low.astype(dtype), high.astype(dtype)
        is_exact = dtype.kind == "f" or ((cast[0] == low) & (cast[1] == high)).all()
        if not (is_exact and ((low <= high) & (cast[0] < np.inf) & (cast[1] > -np.inf)).all()):
            raise self._bad(f"whose low and high are not bounds of {name}, with low <= high")
        return gym.spaces.Box(*cast, shape, dtype.type)

    def _bounds(self, given: Any, shape: tuple[int, ...], none: float) -> np.ndarray:
        each = given if isinstance(given, list) else [given]
        are_numbers = all(x is None or type(x) is float or _is_small_int(x) for x in each)
        if not (are_numbers and len(each) in (1, math.prod(shape))):
            raise self._bad(
                f"with the bound {brief(given)}; give one number, or a flat list of "
                f"{math.prod(shape):,}"
            )
        return np.resize(np.array([none if x is None else x for x in each], float), shape)

    def _bad(self, problem: str) -> Refused:
        return Refused(f"declared an {self._role} space {problem}")


def _is_small_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 1e300


class Wire:
    def __init__(self, observation: Any, action: Any) -> None:
        self._observation = Declared(observation, "observation")
        self._action = Declared(action, "action")
        try:
            self.spaces = Spaces.of(self._observation.space, self._action.space)
        except InputError as error:
            raise Refused(f"declared spaces that cannot be used: {str(error)[:-1]}") from None
        self.sizes = self._observation.size, self._action.size, self.spaces.actions.options
        self._is_vector = len(self._observation.space.shape or ()) == 1 and isinstance(
            self._observation.space, gym.spaces.Box
        )

    def row_of(self, body: bytearray, offset: int) -> np.ndarray:
        """Raises BadValue."""
        numbers = np.frombuffer(body, DOUBLE, self._observation.size, offset)
        if self._is_vector and np.vdot(numbers, numbers) < 1e76:  # so each fits a float32
            return numbers.astype(np.float32)
        with np.errstate(all="ignore"):
            return self.spaces.observations.encode(self._observation.value_of(numbers))

    def invalid_actions(self, mask: bytearray) -> np.ndarray:
        """Raises BadValue."""
        codec, rest = self.spaces.actions, np.frombuffer(mask, np.uint8)
        parts: dict[Path, Any] = dict.fromkeys(self._action.leaves)
        for path in filter(codec.discrete_leaves.__contains__, parts):
            parts[path], rest = np.split(rest, [codec.discrete_leaves[path].options])
        return invalid_actions(codec, assemble(self._action.space, parts))

    def bytes_of(self, action: Any) -> bytes:
        return b"".join(
            np.asarray(part_of(action, path, "an action"), DOUBLE).tobytes()
            for path in self._action.leaves
        )
