"""`predict(observation)` gives the most likely action. This file needs only NumPy."""

from __future__ import annotations

import base64
from functools import lru_cache
from typing import Any

import numpy as np

_ACTIVATIONS = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
}


def predict(observation: Any, mask: Any = None) -> Any:
    """Return the most likely action for one raw observation.

    `mask` is flat, with a true entry for each allowed option of the discrete actions.
    """
    policy = _policy()
    return policy.action(policy.outputs(policy.inputs(observation)), mask)


@lru_cache(None)
def _policy() -> _Policy:
    return _Policy(_NUMBERS)


class _Policy:
    """The network, with the encoding of its observations and the decoding of its actions."""

    def __init__(self, numbers: dict[str, Any]) -> None:
        self.numbers = numbers
        self.statistics = list(map(_unpacked, numbers["statistics"]))
        self.layers = [tuple(map(_unpacked, layer)) for layer in numbers["layers"]]
        self.skips = [np.zeros(0), *map(_unpacked, numbers["skips"])] if numbers["skips"] else []
        self.continuous = np.array(numbers["continuous"])

    def inputs(self, observation: Any) -> np.ndarray:
        """Check an observation, and return it flat, one-hot encoded and normalised."""
        columns = []
        for path, shape, ranges in self.numbers["observations"]:
            part = observation
            for key in path:
                part = part[key]
            values = np.asarray(part, np.float32)
            if values.shape != shape or not np.isfinite(values).all():
                raise ValueError(f"The observation {path or ''} must be finite, of shape {shape}.")
            if ranges is None:
                columns.append(values.ravel())
            for index, (start, count) in enumerate(ranges or ()):
                columns.append(np.arange(start, start + count) == np.ravel(part)[index])
                if not columns[-1].any():
                    raise ValueError(f"The observation {path or ''} is outside its space: {part}.")
        mean, inverse_std, low, high = self.statistics
        return np.clip((np.concatenate(columns).astype(np.float32) - mean) * inverse_std, low, high)

    def outputs(self, values: np.ndarray) -> np.ndarray:
        """Return the network's outputs: the logits, and then the continuous values."""
        activation: Any = _ACTIVATIONS[self.numbers["activation"]]
        for layer, (weight, bias) in enumerate(self.layers[:-1]):
            sums = weight @ values + bias
            if epsilon := self.numbers["layer_norm_epsilon"]:
                sums = (sums - sums.mean()) / np.sqrt(sums.var() + epsilon)
            before, values = values, activation(sums)
            if self.skips:
                shared = len(self.skips[layer])
                values[:shared] += self.skips[layer] * before[:shared]
        return self.layers[-1][0] @ values + self.layers[-1][1]

    def action(self, outputs: np.ndarray, mask: Any) -> Any:
        """Return the most likely action that the mask allows, in the action space's own form."""
        options, chosen, first = sum(count for _, count in self.numbers["discrete"]), [], 0
        allowed = np.ones(options, bool) if mask is None else np.ravel(mask).astype(bool)
        for start, count in self.numbers["discrete"]:
            span, first = slice(first, first + count), first + count
            if len(allowed) != options or not allowed[span].any():
                raise ValueError(f"The mask must have {options} entries, and allow an action.")
            chosen.append(start + np.where(allowed[span], outputs[span], -np.inf).argmax())
        centre, scale, low, high, is_integer = self.continuous
        values = np.tanh(outputs[options:]) if self.numbers["squashes"] else outputs[options:]
        values = np.clip(centre + scale * values, low, high)
        rest, parts = np.r_[chosen, np.where(is_integer, np.rint(values), values)], []
        for shape, dtype in self.numbers["parts"]:
            part, rest = np.split(rest, [int(np.prod(shape))])
            parts.append(part.astype(dtype).reshape(shape)[()])
        return _nested(self.numbers["nesting"], parts)


def _nested(nesting: Any, parts: list[Any]) -> Any:
    """Arrange the parts of an action in the dicts and tuples of its space."""
    if isinstance(nesting, dict):
        return {key: _nested(item, parts) for key, item in nesting.items()}
    return (
        tuple(_nested(x, parts) for x in nesting) if isinstance(nesting, tuple) else parts[nesting]
    )


def _unpacked(packed: tuple[tuple[int, ...], bytes]) -> np.ndarray:
    """Return the float32 array that a shape and base-64 bytes describe."""
    return np.frombuffer(base64.b64decode(packed[1]), "<f4").reshape(packed[0])


_NUMBERS: dict[str, Any] = {}
