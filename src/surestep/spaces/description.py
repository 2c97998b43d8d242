"""Spaces as plain arrays and JSON, for agent files."""

from typing import Any

import gymnasium as gym
import numpy as np

from surestep.spaces.tree import MAX_FLAT_SIZE


def describe(space: gym.Space) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    facts: dict[str, Any]
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        is_dict = isinstance(space.spaces, dict)
        facts = {"type": "Dict", "keys": list(space.spaces)} if is_dict else {"type": "Tuple"}
        children = space.spaces.values() if isinstance(space.spaces, dict) else space.spaces
        parts = list(map(describe, children))
        arrays = {f"{i}/{k}": array for i, (_, own) in enumerate(parts) for k, array in own.items()}
        return {**facts, "parts": [own for own, _ in parts]}, arrays
    facts = {"dtype": str(space.dtype)}
    if isinstance(space, gym.spaces.Box):
        return {**facts, "type": "Box"}, {"low": space.low, "high": space.high}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {**facts, "type": "MultiDiscrete"}, {"nvec": space.nvec, "start": space.start}
    if isinstance(space, gym.spaces.Discrete):
        return {**facts, "type": "Discrete", "n": int(space.n), "start": int(space.start)}, {}
    assert isinstance(space, gym.spaces.MultiBinary)
    return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}, {}


def rebuild(facts: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "") -> gym.Space:
    kind = facts["type"]
    if kind in ("Dict", "Tuple"):
        parts = [rebuild(own, arrays, f"{prefix}{i}/") for i, own in enumerate(facts["parts"])]
        if kind == "Tuple":
            return gym.spaces.Tuple(parts)
        return gym.spaces.Dict(list(zip(facts["keys"], parts, strict=True)))
    if kind == "MultiBinary" and np.prod(facts["n"], dtype=float) <= MAX_FLAT_SIZE:
        return gym.spaces.MultiBinary(facts["n"])
    dtype = np.dtype(facts["dtype"]).type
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
        return gym.spaces.Discrete(facts["n"], start=facts["start"], **unusual)
    raise ValueError(f"unknown space {kind}")
