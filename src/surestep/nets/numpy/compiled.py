"""The fused MLP for learners that take a gradient step on every step of the environment.

Compiled loops leave little but the matrix products. They take half a second to load, which
would cost an on-policy run more than it gains.

What lies between an MLP's matrix products, each as one compiled pass.
"""

import numpy as np

from surestep.nets.network import Inputs
from surestep.nets.numpy.mlp import NumpyAdam, NumpyLinearization, NumpyMLP
from surestep.util.compiler import compiled


class CompiledMLP(NumpyMLP):
    def linearize(self, inputs: Inputs) -> "CompiledLinearization":
        return CompiledLinearization(self, inputs)

    def linearize_in_inputs(self, inputs: Inputs) -> "CompiledLinearization":
        return CompiledLinearization(self, inputs)

    def adam(self) -> "CompiledAdam":
        return CompiledAdam(self)

    def copy(self) -> "CompiledMLP":
        return CompiledMLP(self.shape, self.get_weights())

    def follow(self, leader: "CompiledMLP", share: float) -> None:
        blend(self.flat, leader.flat, share)


class CompiledLinearization(NumpyLinearization):
    def __init__(self, network: CompiledMLP, inputs: Inputs) -> None:
        self._network, self._activation = network, ACTIVATIONS[network.shape.activation]
        self._inputs = [inputs.vectors]
        for weight, bias in network.layers[:-1]:
            self._inputs.append(np.dot(self._inputs[-1], weight.T))
            activate(self._inputs[-1], bias, self._activation)

        weight, bias = network.layers[-1]
        shown = network.shape.shown_width
        self._last = slice(shown, shown + len(bias))
        products = np.dot(self._inputs[-1], weight.T)
        outputs = joined_outputs(products, bias, network.free, shown)
        if shown:
            outputs[:, :shown] = self._inputs[network.shape.shown_layer]
        self.outputs = inputs.masked(outputs)

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.empty_like(self._network.flat)
        free_gradient, gradients = self._network.split(gradient)
        if self._network.shape.free_is_fixed:
            free_gradient[:], free_gradient = 0, free_gradient[:0]
        pulled = split_cotangent(cotangent, self._last.start, gradients[-1][1], free_gradient)
        for layer in reversed(range(len(gradients))):
            np.dot(pulled.T, self._inputs[layer], out=gradients[layer][0])
            if layer:
                pulled = self._below(layer, pulled, cotangent, gradients[layer - 1][1])
        return gradient

    def input_vjp(self, cotangent: np.ndarray, columns: slice) -> np.ndarray:
        pulled, layers = np.ascontiguousarray(cotangent[:, self._last]), self._network.layers
        for layer in reversed(range(1, len(layers))):
            pulled = self._below(layer, pulled, cotangent, np.empty_like(layers[layer - 1][1]))
        return np.dot(pulled, layers[0][0][:, columns])

    def _below(
        self, layer: int, pulled: np.ndarray, cotangent: np.ndarray, total: np.ndarray
    ) -> np.ndarray:
        """The gradient before the previous layer's activation. `total` gets its sum over rows."""
        weight, is_shown = self._network.layers[layer][0], layer == self._network.shape.shown_layer
        if len(weight) == 1 and not is_shown:
            return pull_back_one(pulled, weight, self._inputs[layer], self._activation, total)
        pulled = np.dot(pulled, weight)
        if is_shown:
            pulled += cotangent[:, : self._last.start]
        pull_back(pulled, self._inputs[layer], self._activation, total)
        return pulled


class CompiledAdam(NumpyAdam):
    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        adam(self._network.flat, gradient, self._mean, self._square, rate, epsilon)


TANH, SOFTSIGN, RELU = range(3)
ACTIVATIONS = {"tanh": TANH, "softsign": SOFTSIGN, "relu": RELU}
# A bare literal would make the arithmetic float64, and half as wide.
f32 = np.float32


@compiled
def _tanh(x: np.float32) -> np.float32:
    """Within 3e-7: Lambert's continued fraction p / q for x / 2, then the doubling formula."""
    half = min(max(f32(0.5) * x, f32(-4.6)), f32(4.6))
    square = half * half
    p = half * (f32(135135) + square * (f32(17325) + square * (f32(378) + square)))
    q = f32(135135) + square * (f32(62370) + square * (f32(3150) + square * f32(28)))
    return (p + p) * q / (p * p + q * q)


@compiled
def standardized(
    rows: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    result = np.empty(rows.shape, np.float32)
    for row in range(len(rows)):
        for column in range(len(mean)):
            value = (rows[row, column] - mean[column]) * inverse_std[column]
            result[row, column] = min(max(value, low[column]), high[column])
    return result


@compiled
def joined_outputs(
    products: np.ndarray, bias: np.ndarray, free: np.ndarray, first: int
) -> np.ndarray:
    """The last layer's outputs from column `first` on, and then the free ones."""
    outputs = np.empty((len(products), first + len(bias) + len(free)), np.float32)
    for column in range(len(bias)):
        for row in range(len(products)):
            outputs[row, first + column] = products[row, column] + bias[column]
    for column in range(len(free)):
        outputs[:, first + len(bias) + column] = free[column]
    return outputs


@compiled
def activate(values: np.ndarray, bias: np.ndarray, activation: int) -> None:
    for row in range(len(values)):
        line = values[row]
        if activation == TANH:
            for unit in range(len(line)):
                line[unit] = _tanh(line[unit] + bias[unit])
        elif activation == SOFTSIGN:
            for unit in range(len(line)):
                x = line[unit] + bias[unit]
                line[unit] = x / (f32(1) + abs(x))
        else:
            for unit in range(len(line)):
                line[unit] = max(line[unit] + bias[unit], f32(0))


@compiled
def _pulled(cotangent: np.float32, output: np.float32, activation: int) -> np.float32:
    if activation == TANH:
        return cotangent * (f32(1) - output * output)
    if activation == SOFTSIGN:
        return cotangent * ((f32(1) - abs(output)) * (f32(1) - abs(output)))
    return cotangent * f32(output > 0)  # a branch would become a masked store, which is slow


@compiled
def pull_back(
    cotangent: np.ndarray, outputs: np.ndarray, activation: int, total: np.ndarray
) -> None:
    """Multiply by the activation's slopes. `total` gets the sum over rows: the bias's gradient."""
    total[:] = 0
    for row in range(len(cotangent)):
        line, own = cotangent[row], outputs[row]
        for unit in range(len(line)):
            line[unit] = value = _pulled(line[unit], own[unit], activation)
            total[unit] += value


@compiled
def pull_back_one(
    cotangent: np.ndarray,
    weights: np.ndarray,
    outputs: np.ndarray,
    activation: int,
    total: np.ndarray,
) -> np.ndarray:
    """The same from a layer with one unit, whose product is not worth a pass of its own."""
    result = np.empty(outputs.shape, np.float32)
    total[:] = 0
    for row in range(len(cotangent)):
        line, own, above = result[row], outputs[row], cotangent[row, 0]
        for unit in range(len(line)):
            line[unit] = value = _pulled(above * weights[0, unit], own[unit], activation)
            total[unit] += value
    return result


@compiled
def split_cotangent(
    cotangent: np.ndarray, first: int, bias: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The reverse of `joined_outputs`. `bias` and `free` get their gradients."""
    pulled = np.empty((len(cotangent), len(bias)), np.float32)
    bias[:], free[:] = 0, 0
    for row in range(len(cotangent)):
        for column in range(len(bias)):
            pulled[row, column] = cotangent[row, first + column]
            bias[column] += pulled[row, column]
        for column in range(len(free)):
            free[column] += cotangent[row, first + len(bias) + column]
    return pulled


@compiled
def adam(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
    epsilon: float,
) -> None:
    for index in range(len(weights)):
        slope = gradient[index]
        mean = means[index] + f32(0.1) * (slope - means[index])
        square = squares[index] + f32(0.001) * (slope * slope - squares[index])
        # A dead unit's moments would decay to subnormal numbers, on which CPUs are slow.
        means[index] = mean = mean if abs(mean) > f32(1e-30) else f32(0)
        squares[index] = square = square if square > f32(1e-32) else f32(0)
        weights[index] -= f32(rate) * mean / (np.sqrt(square) + f32(epsilon))


@compiled
def blend(weights: np.ndarray, others: np.ndarray, share: float) -> None:
    for index in range(len(weights)):
        weights[index] += f32(share) * (others[index] - weights[index])
