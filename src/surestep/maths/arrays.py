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


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach")


def as_array(values: Any) -> Array:
    """Return a tensor unchanged, and anything else as a NumPy array."""
    return values if is_tensor(values) else np.asarray(values)


def to_numpy(array: Array) -> np.ndarray:
    """Return the values as a NumPy array, which shares its memory with a tensor on the CPU."""
    if isinstance(array, np.ndarray):
        return array
    if not is_tensor(array):
        return np.asarray(array)
    is_unknown_to_numpy = array.dtype == namespace(array).bfloat16
    return (array.float() if is_unknown_to_numpy else array).detach().cpu().numpy()


def as_numbers(value: Any) -> np.ndarray | None:
    """Return whatever an environment gave as an array of real numbers, or None if it holds others.

    Beside arrays and tensors, this takes lists of them, pandas' types, and Decimal or Fraction.
    """
    try:
        if isinstance(value, list | tuple) and any(is_tensor(x) or np.iterable(x) for x in value):
            parts = list(map(as_numbers, value))
            if any(part is None for part in parts):
                return None
            if all(part.size == 1 for part in parts) and len({x.shape for x in parts}) > 1:  # type: ignore[union-attr]
                parts = [part.reshape(()) for part in parts]  # type: ignore[union-attr]
            value = parts
        array = to_numpy(value)
        if array.dtype == object and all(hasattr(x, "__float__") for x in array.flat):
            array = np.array(list(map(float, array.flat))).reshape(array.shape)
        elif array.dtype.kind == "V" and not array.dtype.names:  # such as JAX's bfloat16
            array = array.astype(np.float32)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" else None


def on_host(array: Array) -> np.ndarray:
    """Return a NumPy copy in float64, a precision that not every device has."""
    return to_numpy(array).astype(np.float64)


def beside(model: Array, values: Array) -> Array:
    """Return the values as the same kind of array as `model`, and on its device."""
    if isinstance(model, np.ndarray):
        return to_numpy(values)
    torch = namespace(model)
    if not is_tensor(values):
        values = np.require(values, requirements=["C", "W"])  # as torch needs it
    values = torch.as_tensor(values).detach()
    is_too_precise = model.device.type == "mps" and values.dtype == torch.float64
    return (values.float() if is_too_precise else values).to(model.device)


def precise_beside(model: Array, values: Array) -> Array:
    """Return a copy `beside` the model, in float64 if its device has that."""
    values = beside(model, values)
    if isinstance(values, np.ndarray):
        return values.astype(np.float64)
    torch = namespace(values)
    return values.to(torch.float32 if values.device.type == "mps" else torch.float64, copy=True)


def cast(array: Array, dtype: str) -> Array:
    """Convert to the dtype of that name, such as "int64", copying only if the dtype differs."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(namespace(array), dtype))


def write_where(target: Array, values: Any, condition: Array) -> None:
    """Copy the values where the condition holds, without waiting for a device."""
    if isinstance(target, np.ndarray):
        np.copyto(target, values, where=condition)
    else:
        target[...] = namespace(target).where(condition, values, target)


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
