"""The activations in NumPy, which may work in place, and their slopes from their outputs."""

import numpy as np


def activated(name: str, values: np.ndarray) -> np.ndarray:
    if name == "tanh":
        return np.tanh(values, out=values)
    return np.maximum(values, 0, out=values) if name == "relu" else values / (1 + abs(values))


def slopes(name: str, outputs: np.ndarray) -> np.ndarray:
    if name == "tanh":
        squares = np.square(outputs)
        return np.subtract(1, squares, out=squares)
    return np.sign(outputs) if name == "relu" else np.square(1 - abs(outputs))
