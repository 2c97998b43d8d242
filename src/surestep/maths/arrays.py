"""One spelling for NumPy arrays and torch tensors, so that each formula is written once."""

import importlib
import sys
from typing import Any, TypeAlias

import numpy as np

# A NumPy array or a torch tensor. The two share no type that a checker could use.
Array: TypeAlias = Any


def namespace(array: Array) -> Any:
    """The module whose functions fit the array."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def special(array: Array) -> Any:
    """The module of special functions that fits the array."""
    if isinstance(array, np.ndarray):
        return importlib.import_module("scipy.special")  # slow to import, and seldom needed
    return sys.modules["torch"].special


def as_array(values: Any) -> Array:
    """A tensor stays one."""
    return values if hasattr(values, "detach") else np.asarray(values)


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def on_host(array: Array) -> np.ndarray:
    """In float64, which not every device has."""
    return to_numpy(array).astype(np.float64)


def cast(array: Array, dtype: str) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))


class Tiles(dict[int, list[np.ndarray]]):
    """Constants repeated for a number of rows: `tiles[rows]`.

    On the few rows of a rollout's step, broadcasting costs three times the arithmetic.
    """

    MAX_ROWS = 32

    def __init__(self, *constants: np.ndarray) -> None:
        self.constants = list(constants)

    def __missing__(self, rows: int) -> list[np.ndarray]:
        if rows > self.MAX_ROWS:
            return self.constants
        self[rows] = [np.repeat(constant[None], rows, axis=0) for constant in self.constants]
        return self[rows]
