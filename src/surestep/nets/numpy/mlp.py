"""The tuned path: an MLP in NumPy with its derivatives written out, over one flat buffer.

At these sizes time goes to dispatch and not to arithmetic, so each pass makes few calls.

The activations in NumPy, which may work in place, and their slopes from their outputs.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from surestep.maths.arrays import Tiles
from surestep.nets.network import Inputs, Read, StateDict, in_float32
from surestep.nets.spec import MLPShape

Layers = list[tuple[np.ndarray, np.ndarray]]


class NumpyMLP:
    is_portable = True
    acts_on_device = suits_threads = False

    def __init__(self, shape: MLPShape, flat: np.ndarray | None = None) -> None:
        self.shape = shape
        self.flat = np.zeros(shape.size, np.float32) if flat is None else flat
        self._places = []
        start = 0
        for dimensions in shape.parameter_shapes().values():
            self._places.append((slice(start, start := start + math.prod(dimensions)), dimensions))
        self.free, self.layers = self.split(self.flat)

    def __reduce__(self) -> tuple[Any, ...]:
        return NumpyMLP, (self.shape, self.flat)  # pickled views would no longer be views

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, Layers]:
        """Views of a flat vector: the free outputs, and each layer's weight and bias."""
        free, *rest = [flat[place].reshape(dimensions) for place, dimensions in self._places]
        return free, list(zip(rest[::2], rest[1::2], strict=True))

    def array(self, values: np.ndarray) -> np.ndarray:
        return in_float32(values)

    def get_weights(self) -> np.ndarray:
        return self.flat.copy()

    def set_weights(self, parameters: np.ndarray) -> None:
        self.flat[:] = parameters

    def forward(self, inputs: Inputs, parameters: np.ndarray | None = None) -> np.ndarray:
        network = self if parameters is None else NumpyMLP(self.shape, parameters)
        return network.linearize(inputs).outputs

    def linearize(self, inputs: Inputs) -> "NumpyLinearization":
        return NumpyLinearization(self, inputs)

    def adam(self) -> "NumpyAdam":
        return NumpyAdam(self)

    def snapshot(self, read: Read) -> "NumpyInference":
        return NumpyInference(self, read)

    def state_dict(self) -> StateDict:
        places = zip(self.shape.parameter_shapes(), self._places, strict=True)
        return {name: self.flat[place].reshape(shape).copy() for name, (place, shape) in places}

    def load_state_dict(self, state: StateDict) -> None:
        self.flat[:] = np.concatenate(
            [state[name].ravel() for name in self.shape.parameter_shapes()]
        )


class NumpyLinearization:
    """Keeps one forward pass's activations, which every later product reuses."""

    def __init__(self, network: NumpyMLP, inputs: Inputs) -> None:
        self._network = network
        self._inputs = [inputs.vectors]  # of each layer
        for weight, bias in network.layers[:-1]:
            hidden = np.dot(self._inputs[-1], weight.T)
            hidden += bias
            self._inputs.append(activated(network.shape.activation, hidden))
        weight, bias = network.layers[-1]
        outputs = _with_free(np.dot(self._inputs[-1], weight.T) + bias, network.free)
        self.outputs = inputs.masked(outputs)

    @cached_property
    def _slopes(self) -> list[np.ndarray]:
        return [slopes(self._network.shape.activation, hidden) for hidden in self._inputs[1:]]

    def jvp(self, vector: np.ndarray) -> np.ndarray:
        free_change, changes = self._network.split(vector)
        tangent = None
        for layer, (weight_change, bias_change) in enumerate(changes):
            moved = np.dot(self._inputs[layer], weight_change.T)
            moved += bias_change
            if tangent is not None:
                tangent *= self._slopes[layer - 1]
                moved += np.dot(tangent, self._network.layers[layer][0].T)
            tangent = moved
        return _with_free(moved, free_change * (not self._network.shape.free_is_fixed))

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.empty_like(self._network.flat)
        free_gradient, gradients = self._network.split(gradient)
        ones = np.ones(len(cotangent), np.float32)  # BLAS sums rows faster than `sum` does
        if len(free_gradient):
            np.dot(ones, cotangent[:, -len(free_gradient) :], out=free_gradient)
            if self._network.shape.free_is_fixed:
                free_gradient[:] = 0
            cotangent = np.ascontiguousarray(cotangent[:, : -len(free_gradient)])
        for layer in reversed(range(len(gradients))):
            np.dot(cotangent.T, self._inputs[layer], out=gradients[layer][0])
            np.dot(ones, cotangent, out=gradients[layer][1])
            if layer:
                cotangent = np.dot(cotangent, self._network.layers[layer][0])
                cotangent *= self._slopes[layer - 1]
        return gradient


def _with_free(outputs: np.ndarray, free: np.ndarray) -> np.ndarray:
    if not len(free):
        return outputs
    joined = np.empty((len(outputs), outputs.shape[1] + len(free)), np.float32)
    joined[:, : -len(free)], joined[:, -len(free) :] = outputs, free
    return joined


class NumpyInference:
    """Inference for an actor. BLAS picks its kernel by shape, so each row is a product alone."""

    def __init__(self, network: NumpyMLP, read: Read) -> None:
        self._read, self._activation = read, network.shape.activation
        *hidden, (weight, bias) = network.layers
        # A free output is a bias with no weights, which saves a call on every step.
        weight = np.vstack([weight, np.zeros((len(network.free), weight.shape[1]), np.float32)])
        layers = [*hidden, (weight, np.concatenate([bias, network.free]))]
        *self._hidden_weights, self._last_weight = (weight.T.copy() for weight, _ in layers)
        self._biases = Tiles(*(bias[None].copy() for _, bias in layers))

    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        stack, biases = self._read(observations)[0][:, None], self._biases[len(states)]
        for weight, bias in zip(self._hidden_weights, biases):  # noqa: B905
            stack = activated(self._activation, stack @ weight + bias)
        return (stack @ self._last_weight + biases[-1])[:, 0], states


class NumpyAdam:
    """Adam (Kingma and Ba 2015) with torch's constants, on all parameters at once."""

    def __init__(self, network: NumpyMLP) -> None:
        self._network = network
        self._steps = 0
        self._mean, self._square = np.zeros_like(network.flat), np.zeros_like(network.flat)

    def step(self, gradient: np.ndarray, learning_rate: float, weight_decay: float = 0.0) -> None:
        self._steps += 1
        if weight_decay:
            self._network.flat[self._network.shape.free :] *= 1 - learning_rate * weight_decay
        correction = math.sqrt(1 - 0.999**self._steps)
        self._move(gradient, learning_rate * correction / (1 - 0.9**self._steps), 1e-8 * correction)

    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient * gradient - self._square)
        self._network.flat -= rate * self._mean / (np.sqrt(self._square) + epsilon)

    def state_dict(self) -> StateDict:
        steps = np.array(self._steps, np.int64)
        return {"steps": steps, "mean": self._mean.copy(), "square": self._square.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._steps = int(state["steps"])
        self._mean[:], self._square[:] = state["mean"], state["square"]


def activated(name: str, values: np.ndarray) -> np.ndarray:
    if name == "tanh":
        return np.tanh(values, out=values)
    return np.maximum(values, 0, out=values) if name == "relu" else values / (1 + abs(values))


def slopes(name: str, outputs: np.ndarray) -> np.ndarray:
    if name == "tanh":
        squares = np.square(outputs)
        return np.subtract(1, squares, out=squares)
    return np.sign(outputs) if name == "relu" else np.square(1 - abs(outputs))
