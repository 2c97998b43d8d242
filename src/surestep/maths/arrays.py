"""Helpers that take NumPy arrays and torch tensors alike, so that each formula is written once.

This module never imports torch: whoever passes a tensor has imported it already.
"""

import importlib
import sys
from typing import Any, TypeAlias

import numpy as np

# A NumPy array or a torch tensor. The two share no type that a checker could use.
Array: TypeAlias = Any


def namespace(array: Array) -> Any:
    """Return `numpy` for an array, and `torch` for a tensor. Callers name the result `xp`."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def special(array: Array) -> Any:
    """Return `scipy.special` for an array, and `torch.special` for a tensor."""
    if isinstance(array, np.ndarray):
        return importlib.import_module("scipy.special")  # slow to import, and seldom needed
    return sys.modules["torch"].special


def as_array(values: Any) -> Array:
    """Return a tensor unchanged, and anything else as a NumPy array."""
    return values if hasattr(values, "detach") else np.asarray(values)


def to_numpy(array: Array) -> np.ndarray:
    """Return the values as a NumPy array, which shares its memory with a tensor on the CPU."""
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def on_host(array: Array) -> np.ndarray:
    """Return a NumPy copy in float64, a precision that not every device has."""
    return to_numpy(array).astype(np.float64)


def cast(array: Array, dtype: str) -> Array:
    """Convert to the dtype of that name, such as "int64", copying only if the dtype differs."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))


class Tiles(dict[int, list[np.ndarray]]):
    """A cache of constant arrays that are repeated along a new batch axis.

    `tiles[batch_size]` gives each constant with the shape [batch_size, *shape]. On the small batch
    of one rollout step, broadcasting costs three times as much as the arithmetic, and repeated
    constants avoid it. A batch above MAX_ROWS gets the constants as they are, and broadcasts them.
    """

    MAX_ROWS = 32

    def __init__(self, *constants: np.ndarray) -> None:
        self.constants = list(constants)

    def __missing__(self, batch_size: int) -> list[np.ndarray]:
        if batch_size > self.MAX_ROWS:
            return self.constants
        self[batch_size] = [np.repeat(each[None], batch_size, axis=0) for each in self.constants]
        return self[batch_size]


def softplus(values: Array) -> tuple[Array, Array]:
    """Return log(1 + exp(x)) and its derivative, the sigmoid of x, without overflow."""
    xp = namespace(values)
    result = values.clip(0, None) + xp.log1p(xp.exp(-abs(values)))
    return result, xp.exp(values - result)
