"""The wire format of protocol 1, which docs/protocol.md describes: frames, spaces and values.

All numbers are little-endian. Whatever breaks the format raises `Refused`.
"""

import json
import math
import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from surestep.errors import InputError, brief, nearest
from surestep.maths.distributions import side_by_side
from surestep.spaces import Spaces
from surestep.spaces.actions import invalid_actions
from surestep.spaces.tree import MAX_FLAT_SIZE, MAX_NESTING, Path, assemble, part_of

VERSION = 1
MAX_HELLO_BYTES, MAX_FRAME_BYTES = 4096, 2**20
TERMINATED, TRUNCATED = 1, 2  # the bits of a step's flags

HEADER = struct.Struct("<IB")  # the body's length in bytes, and the frame's kind
AGENT = struct.Struct("<II")  # a declaration's number, and an agent's number
STEP = struct.Struct("<IIBd")  # as AGENT, then the flags and the reward
REPORT = struct.Struct("<IId")  # as AGENT, then the reported value
DECLARED = struct.Struct("<IIII")  # a declaration's number, then `SpaceCodec.sizes`

MAX_PARTS, MAX_DIMENSIONS = 1024, 8
DOUBLE = np.dtype("<f8")
DTYPES = ("float32", "float64", "uint8", "int32", "int64")
# The kinds of space that a client may declare, and the optional keys of each.
_SPACE_KEYS = {
    "box": ("low", "high", "dtype"),
    "discrete": ("start",),
    "multi_discrete": (),
    "multi_binary": (),
    "dict": (),
    "tuple": (),
}
# What may stand beside a whole space, with its default.
_OPTIONS: dict[str, dict[str, Any]] = {
    "observation": {"stack": 1, "memory": False},
    "action": {"bounded": True, "learn": True, "shared_noise": False},
}


class Kind(IntEnum):
    """The kinds of frame. Clients send those below 64, and the server replies with the others."""

    HELLO = 1
    DECLARE = 2
    STEP = 3
    REPORT = 4
    LEAVE = 5
    OK = 64
    DONE = 65
    ERROR = 66


class Refused(Exception):
    """The reason why a client is dropped. In messages, its text follows "This client"."""


def frame(kind: Kind, body: bytes = b"") -> bytes:
    """Return the bytes of a frame: its header, then its body."""
    return HEADER.pack(len(body), kind) + body


class FrameReader:
    """Splits the bytes that a client sends into frames.

    Besides the bytes just received, `buffer` holds at most one frame, of at most `limit` bytes.
    """

    def __init__(self) -> None:
        self.limit = MAX_HELLO_BYTES
        self.buffer = bytearray()

    def frames(self, received: bytes) -> Iterator[tuple[int, bytearray]]:
        """Add the received bytes to the buffer, and yield each complete frame's kind and body."""
        buffer = self.buffer
        buffer += received
        while len(buffer) >= HEADER.size:
            size, kind = HEADER.unpack_from(buffer)
            if size > self.limit:
                raise Refused(
                    f"announced a frame of {size:,} bytes, where the limit is {self.limit:,}"
                )
            if len(buffer) < (end := HEADER.size + size):
                return
            body = buffer[HEADER.size : end]
            del buffer[:end]
            yield kind, body

    def like_steps(self, body: bytearray, step_frame: np.dtype) -> np.ndarray:
        """Return the whole frames that follow a step, while they have its size and declaration.

        They stay in the buffer until `drop` is called.
        """
        count = len(self.buffer) // step_frame.itemsize
        frames = np.frombuffer(self.buffer[: count * step_frame.itemsize], step_frame)
        is_like = (frames["size"] == len(body)) & (frames["kind"] == Kind.STEP)
        is_like &= frames["declaration"] == AGENT.unpack_from(body)[0]
        return frames if is_like.all() else frames[: is_like.argmin()]

    def drop(self, frames: np.ndarray) -> None:
        del self.buffer[: frames.nbytes]


def unpack_body(layout: struct.Struct, body: bytearray, what: str) -> tuple[Any, ...]:
    """Return the fixed fields at the start of a frame's body. `what` names the frame in errors."""
    if len(body) < layout.size:
        raise Refused(f"sent a {what} of {len(body)} bytes, where it takes at least {layout.size}")
    return layout.unpack_from(body)


def json_object(body: bytearray, what: str) -> dict[str, Any]:
    """Parse a body as a JSON object. Errors never quote the body, which may hold a token."""
    try:
        value = json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise Refused(f"sent a {what} that is not JSON ({error})") from None
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Refused(f"sent a {what} that is not a JSON object in UTF-8")
    return value


def refuse_unknown_keys(value: dict[str, Any], known: tuple[str, ...], what: str) -> None:
    """Raise Refused, with a hint, if a client's JSON object has a key that is not `known`."""
    for key in sorted(value.keys() - known):
        hint = nearest(key, known).rstrip("?") or f" It takes {', '.join(known)}"
        raise Refused(f"sent a {what} with the unknown key {brief(key)}.{hint}")


class SpaceCodec:
    """Converts between the doubles on the wire and the observations and actions of one client.

    It is built from the JSON descriptions of the two spaces in a declaration. `sizes` has the
    lengths of an observation, an action and an action mask on the wire. `spaces` are those of the
    policy, which the declaration's options may make differ from the client's.
    """

    def __init__(self, observation: Any, action: Any) -> None:
        observation, seen = _split_options(observation, "observation")
        action, done = _split_options(action, "action")
        self.stack, self.needs_memory = seen["stack"], seen["memory"]
        self.is_learned_from, self.shares_noise = done["learn"], done["shared_noise"]
        self.is_stateless = observation in ({"box": 0}, {"box": [0]})
        self._observation = _DeclaredSpace(
            {"box": 1} if self.is_stateless else observation, "observation"
        )
        self._action = _DeclaredSpace(action, "action")
        self._scales = _Scales.of(self._action.space, done["bounded"])
        action_space = self._scales.space if self._scales else self._action.space
        try:
            self.spaces = Spaces.of(_stacked(self._observation.space, self.stack), action_space)
            self._single = Spaces.of(self._observation.space, action_space).observations
        except InputError as error:
            raise Refused(f"declared spaces that cannot be used: {str(error)[:-1]}") from None
        sent = 0 if self.is_stateless else self._observation.size
        self.sizes = sent, self._action.size, self.spaces.actions.options
        space = self._observation.space
        self._is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        step = [("kind", "u1"), ("declaration", "<u4"), ("agent", "<u4"), ("flags", "u1")]
        # A whole step frame without a mask, by which many are read at once.
        self.step_frame = np.dtype(
            [("size", "<u4"), *step, ("reward", DOUBLE), ("observation", DOUBLE, (sent,))]
        )

    def observation_of(self, body: bytearray, offset: int) -> np.ndarray:
        """Return the encoded observation that starts at `offset` in a body, or raise BadValue."""
        if self.is_stateless:
            return np.zeros(1, np.float32)
        numbers = np.frombuffer(body, DOUBLE, self._observation.size, offset)
        if self._is_vector and np.vdot(numbers, numbers) < 1e76:  # so each fits a float32
            return numbers.astype(np.float32)
        with np.errstate(all="ignore"):
            return self._single.encode(self._observation.value_of(numbers))

    def observations_of(self, frames: np.ndarray) -> np.ndarray | None:
        """Return the observations of many `step_frame`s, or None if each needs a closer look."""
        numbers = np.zeros((len(frames), 1)) if self.is_stateless else frames["observation"]
        is_plain = self._is_vector and (abs(numbers) < 1e38).all()
        return numbers.astype(np.float32) if is_plain else None

    def stacked(self, newest: np.ndarray, before: np.ndarray | None) -> np.ndarray:
        """Return the last `stack` observations, newest first. An episode's first is repeated."""
        return (
            np.tile(newest, self.stack) if before is None else np.r_[newest, before[: -len(newest)]]
        )

    def invalid_actions(self, mask: bytearray) -> np.ndarray:
        """Return which discrete actions a client's action mask forbids, or raise BadValue."""
        codec, rest = self.spaces.actions, np.frombuffer(mask, np.uint8)
        parts: dict[Path, Any] = dict.fromkeys(self._action.leaves)
        for path in parts:
            if path in codec.discrete_leaves:
                parts[path], rest = np.split(rest, [codec.discrete_leaves[path].options])
        return invalid_actions(codec, assemble(self._action.space, parts))

    def frames_of(self, actions: Any, rows: list[int]) -> list[bytes]:
        """Return an OK frame for each of those rows of actions, as the client declared them."""
        if isinstance(actions, np.ndarray):
            numbers = actions[rows].reshape(len(rows), -1)
        else:
            parts = (
                [part_of(actions[row], x, "an action") for x in self._action.leaves] for row in rows
            )
            numbers = np.array([np.concatenate(each, axis=None) for each in parts])
        numbers = (self._scales.apply(numbers) if self._scales else numbers).astype(DOUBLE)
        content, size = numbers.tobytes(), DOUBLE.itemsize * numbers.shape[1]
        header = HEADER.pack(size, Kind.OK)
        return [header + content[first : first + size] for first in range(0, len(content), size)]


class _Scales(NamedTuple):
    """For a Box of actions whose low and high are, in some dimensions, only a scale.

    The policy then acts in `space`, which has no bounds, and where -1 and 1 stand for low and high.
    """

    space: gym.Space
    centre: np.ndarray
    half_range: np.ndarray
    is_bounded: np.ndarray

    @classmethod
    def of(cls, space: gym.Space, bounded: Any) -> "_Scales | None":
        flags = bounded if isinstance(bounded, list) else [bounded]
        if not flags or not all(type(flag) is bool for flag in flags):
            raise Refused(f"declared an action space whose bounded is {brief(bounded)}")
        if all(flags):
            return None
        is_box = (
            isinstance(space, gym.spaces.Box) and space.dtype.kind == "f" and space.is_bounded()
        )
        if not (is_box and len(flags) in (1, math.prod(space.shape or ()))):
            raise Refused(
                "declared an action space with bounded, which needs a box of real numbers with a "
                "low and a high, and one flag or one for each number"
            )
        low, high = (getattr(space, side).ravel().astype(float) for side in ("low", "high"))
        free = gym.spaces.Box(-np.inf, np.inf, space.shape or ())
        return cls(free, (low + high) / 2, (high - low) / 2, np.array(flags))

    def apply(self, actions: np.ndarray) -> np.ndarray:
        return self.centre + self.half_range * np.where(self.is_bounded, np.tanh(actions), actions)


def _split_options(given: Any, role: str) -> tuple[Any, dict[str, Any]]:
    """Return a space's description without the options beside it, and every option's value."""
    options = dict(_OPTIONS[role])
    if not isinstance(given, dict):
        return given, options
    for name in options.keys() & given.keys():
        if name != "bounded" and type(given[name]) is not type(options[name]):
            raise Refused(f"declared an {role} space whose {name} is {brief(given[name])}")
        options[name] = given[name]
    return {key: value for key, value in given.items() if key not in options}, options


def _stacked(space: gym.Space, count: int) -> gym.Space:
    """Return the space of that many observations, joined along their first axis."""
    if count == 1:
        return space
    if not (isinstance(space, gym.spaces.Box) and space.shape and space.dtype != np.uint8):
        raise Refused("declared a stack, which needs a box whose dtype is not uint8")
    if not 0 < count <= MAX_FLAT_SIZE // space.low.size:
        raise Refused(
            f"declared a stack of {count:,}, which must hold 1 to {MAX_FLAT_SIZE:,} numbers"
        )
    low, high = (np.concatenate([side] * count) for side in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype.type)


class _DeclaredSpace:
    """A Gymnasium space, parsed from a client's JSON description.

    `leaves` has the space's arrays in the order in which the client wrote them, which is their
    order on the wire. `size` is the count of numbers in all of them together.
    """

    def __init__(self, description: Any, role: str) -> None:
        self._role, self._part_count, self.size = role, 0, 0
        self.leaves: dict[Path, gym.Space] = {}
        self.space = self._parse(description, ())
        self._slices = side_by_side([math.prod(leaf.shape or ()) for leaf in self.leaves.values()])

    def value_of(self, numbers: np.ndarray) -> Any:
        """Return the element of the space that a flat array of `size` numbers stands for."""
        placed = zip(self.leaves.items(), self._slices, strict=True)
        parts = {path: numbers[part].reshape(leaf.shape or ()) for (path, leaf), part in placed}
        return assemble(self.space, parts)

    def _parse(self, given: Any, path: Path) -> gym.Space:
        """Return the space described at `path`, and add its leaves to `leaves`."""
        self._part_count += 1
        if self._part_count > MAX_PARTS or len(path) > MAX_NESTING:
            raise self._error(f"of more than {MAX_PARTS:,} parts or {MAX_NESTING} levels")
        kinds = [kind for kind in _SPACE_KEYS if kind in given] if isinstance(given, dict) else []
        if len(kinds) != 1:
            raise self._error(
                f"{brief(given)}, which needs one of the keys {', '.join(_SPACE_KEYS)}"
            )
        kind, value = kinds[0], given[kinds[0]]
        refuse_unknown_keys(given, (kind, *_SPACE_KEYS[kind]), f"{kind} space")
        if kind == "dict" and isinstance(value, dict):
            parts = [(key, self._parse(part, (*path, key))) for key, part in value.items()]
            return gym.spaces.Dict(parts)
        if kind == "tuple" and isinstance(value, list):
            return gym.spaces.Tuple([self._parse(x, (*path, i)) for i, x in enumerate(value)])
        self.leaves[path] = self._parse_leaf(kind, value, given)
        return self.leaves[path]

    def _parse_leaf(self, kind: str, value: Any, given: dict[str, Any]) -> gym.Space:
        """Return a space that has no parts, and add the count of its numbers to `size`."""
        counts = value if isinstance(value, list) else [value]
        is_scalar = kind == "box" and not counts
        are_counts = all(type(count) is int and 0 < count <= MAX_FLAT_SIZE for count in counts)
        max_length = {"box": MAX_DIMENSIONS, "multi_discrete": MAX_FLAT_SIZE}.get(kind, 1)
        has_valid_length = is_scalar or 0 < len(counts) <= max_length
        if kind in ("dict", "tuple") or not (are_counts and has_valid_length):
            raise self._error(f"whose {kind} is {brief(value)}")
        self.size += len(counts) if "discrete" in kind else math.prod(counts)
        if self.size > MAX_FLAT_SIZE:
            raise self._error(f"of more than {MAX_FLAT_SIZE:,} numbers")
        if kind == "box":
            return self._parse_box(tuple(counts), given)
        if kind == "multi_discrete":
            return gym.spaces.MultiDiscrete(counts)
        if kind == "multi_binary":
            return gym.spaces.MultiBinary(counts[0])
        if type(start := given.get("start", 0)) is not int or abs(start) > 2**31:
            raise self._error(f"whose start is {brief(start)}")
        return gym.spaces.Discrete(counts[0], start=start)

    def _parse_box(self, shape: tuple[int, ...], given: dict[str, Any]) -> gym.Space:
        """Return a Box, after checking that its dtype can hold its bounds."""
        if (name := given.get("dtype", DTYPES[0])) not in DTYPES:
            raise self._error(f"whose dtype is {brief(name)}, and not one of {', '.join(DTYPES)}")
        dtype = np.dtype(name)
        widest = -math.inf, math.inf
        if dtype.kind != "f":  # a double holds no larger whole number
            widest = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
        low, high = (
            self._parse_bounds(given.get(side), shape, default)
            for side, default in zip(("low", "high"), widest, strict=True)
        )
        with np.errstate(all="ignore"):
            cast = low.astype(dtype), high.astype(dtype)
        is_exact = dtype.kind == "f" or ((cast[0] == low) & (cast[1] == high)).all()
        if not (is_exact and ((low <= high) & (cast[0] < np.inf) & (cast[1] > -np.inf)).all()):
            raise self._error(f"whose low and high are not bounds of {name}, with low <= high")
        return gym.spaces.Box(*cast, shape, dtype.type)

    def _parse_bounds(self, given: Any, shape: tuple[int, ...], default: float) -> np.ndarray:
        """Return an array of bounds from one number or a flat list. A null stands for `default`."""
        bounds = given if isinstance(given, list) else [given]
        are_numbers = all(x is None or type(x) is float or _is_finite_int(x) for x in bounds)
        if not (are_numbers and len(bounds) in (1, math.prod(shape))):
            raise self._error(
                f"with the bound {brief(given)}; give one number, or a flat list of "
                f"{math.prod(shape):,}"
            )
        return np.resize(np.array([default if x is None else x for x in bounds], float), shape)

    def _error(self, problem: str) -> Refused:
        return Refused(f"declared an {self._role} space {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its pairs, and refuse a key that comes twice."""
    if len(value := dict(pairs)) < len(pairs):
        raise Refused("sent a JSON object that gives a key twice")
    return value


def _is_finite_int(value: Any) -> bool:
    """Return whether a value is an integer, not a bool, that converts to a finite float."""
    return type(value) is int and abs(value) < 1e300
