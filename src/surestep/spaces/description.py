"""Spaces as plain arrays and JSON, for agent files."""

from typing import Any

import gymnasium as gym
import numpy as np

from surestep.spaces.choices import MAX_FLAT_SIZE


def describe(space: gym.Space) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    facts: dict[str, Any] = {"dtype": str(space.dtype)}
    if isinstance(space, gym.spaces.Box):
        return {**facts, "type": "Box"}, {"low": space.low, "high": space.high}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {**facts, "type": "MultiDiscrete"}, {"nvec": space.nvec, "start": space.start}
    if isinstance(space, gym.spaces.Discrete):
        return {**facts, "type": "Discrete", "n": int(space.n), "start": int(space.start)}, {}
    assert isinstance(space, gym.spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}, {}


def rebuild(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> gym.Space:
    kind = facts["type"]
    if kind == "MultiBinary" and np.prod(facts["n"], dtype=float) <= MAX_FLAT_SIZE:
        return gym.spaces.MultiBinary(facts["n"])
    dtype = np.dtype(facts["dtype"]).type
    if kind == "Box":
        return gym.spaces.Box(arrays["low"], arrays["high"], arrays["low"].shape, dtype)
    if kind == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(arrays["nvec"], dtype, start=arrays["start"])
    if kind == "Discrete":
        # Older Gymnasium has no dtype argument.
        unusual = {} if dtype is np.int64 else {"dtype": dtype}
        return gym.spaces.Discrete(facts["n"], start=facts["start"], **unusual)
    raise ValueError(f"unknown space {kind}")
