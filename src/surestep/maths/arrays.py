"""One spelling for NumPy arrays and torch tensors, so that each formula is written once."""

import sys
from typing import Any, TypeAlias

import numpy as np

# A NumPy array or a torch tensor. The two share no type that a checker could use.
Array: TypeAlias = Any


def namespace(array: Array) -> Any:
    """The module whose functions fit the array."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.detach().cpu().numpy()


def cast(array: Array, dtype: str) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))
