"""The NumPy MLP with Numba kernels, for learners that take a gradient step per environment step.

The equations are those of `mlp.py`. All the work between two matrix products is one compiled loop,
which leaves little but the products themselves.
The kernels take half a second to load, which would cost an on-policy run more than it gains.
"""

import numpy as np

from surestep.nets.network import InputLinearization, Inputs
from surestep.nets.numpy.mlp import NumpyAdam, NumpyLinearization, NumpyMLP
from surestep.util.compiler import compiled

TANH, SOFTSIGN, RELU = range(3)
ACTIVATIONS = {"tanh": TANH, "softsign": SOFTSIGN, "relu": RELU}
# A bare literal would make the arithmetic float64, which halves the width of SIMD instructions.
f32 = np.float32


class CompiledMLP(NumpyMLP):
    """A `NumpyMLP` with compiled kernels, and with what the `OffPolicyNetwork` protocol adds."""

    def forward(self, inputs: Inputs, weights: np.ndarray | None = None) -> np.ndarray:
        network = self if weights is None else type(self)(self.shape, weights)
        return network.linearize(inputs).outputs

    def linearize(self, inputs: Inputs) -> InputLinearization:
        return CompiledLinearization(self, inputs)

    def linearize_in_inputs(self, inputs: Inputs) -> InputLinearization:
        return self.linearize(inputs)

    def adam(self) -> "CompiledAdam":
        return CompiledAdam(self)

    def copy(self) -> "CompiledMLP":
        return type(self)(self.shape, self.get_weights())

    def polyak_update(self, source: "CompiledMLP", tau: float) -> None:
        _polyak_update(self.flat, source.flat, tau)


class CompiledLinearization(NumpyLinearization):
    """A `NumpyLinearization` whose forward and backward passes use the compiled kernels.

    The outputs are [shown, z_L, free]. `shown` holds the activations of the hidden layer
    `shape.shown_layer`, and is empty if that number is 0.
    """

    def __init__(self, network: CompiledMLP, inputs: Inputs) -> None:
        self._network, self._activation = network, ACTIVATIONS[network.shape.activation]
        self._layer_inputs, self._norms = [inputs.vectors], []
        for weight, bias in network.layers[:-1]:
            hidden = np.dot(self._layer_inputs[-1], weight.T)
            activate(hidden, bias, self._activation)
            self._layer_inputs.append(hidden)

        weight, bias = network.layers[-1]
        shown = network.shape.shown_width
        self._head = slice(shown, shown + len(bias))  # the columns of z_L in the outputs
        products = np.dot(self._layer_inputs[-1], weight.T)
        outputs = _join_outputs(products, bias, network.free, shown)
        if shown:
            outputs[:, :shown] = self._layer_inputs[network.shape.shown_layer]
        self.outputs = inputs.masked(outputs)

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.empty_like(self._network.flat)
        free_gradient, gradients = self._network.split(gradient)
        if self._network.shape.free_is_fixed:
            free_gradient[:], free_gradient = 0, free_gradient[:0]
        delta = outputs_backward(cotangent, self._head.start, gradients[-1][1], free_gradient)
        for layer in reversed(range(len(gradients))):
            np.dot(delta.T, self._layer_inputs[layer], out=gradients[layer][0])
            if layer:
                delta = self._backward(layer, delta, cotangent, gradients[layer - 1][1])
        return gradient

    def input_vjp(self, cotangent: np.ndarray, columns: slice) -> np.ndarray:
        """Return the gradient [batch, columns] with respect to those columns of the inputs."""
        delta, layers = np.ascontiguousarray(cotangent[:, self._head]), self._network.layers
        for layer in reversed(range(1, len(layers))):
            delta = self._backward(layer, delta, cotangent, np.empty_like(layers[layer - 1][1]))
        return np.dot(delta, layers[0][0][:, columns])

    def _backward(
        self, layer: int, delta: np.ndarray, cotangent: np.ndarray, bias_gradient: np.ndarray
    ) -> np.ndarray:
        """Backpropagate through one layer, and through the activation function before it.

        Given the gradient `delta` at the layer's output, return (delta W) * f'(z), the gradient at
        the previous layer's z. The sum over the batch goes into `bias_gradient`. If the previous
        layer is shown, its columns of `cotangent` are added to delta W.
        """
        weight, hidden = self._network.layers[layer][0], self._layer_inputs[layer]
        is_shown = layer == self._network.shape.shown_layer
        if len(weight) == 1 and not is_shown:
            return _one_unit_backward(delta, weight, hidden, self._activation, bias_gradient)
        delta = np.dot(delta, weight)
        if is_shown:
            delta += cotangent[:, : self._head.start]
        _activation_backward(delta, hidden, self._activation, bias_gradient)
        return delta


class CompiledAdam(NumpyAdam):
    """A `NumpyAdam` whose step is one compiled loop."""

    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        adam_step(self._network.flat, gradient, self._mean, self._square, rate, epsilon)


@compiled
def standardized(
    values: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Return clip((values - mean) * inverse_std, low, high), [batch, features]."""
    result = np.empty(values.shape, np.float32)
    for row in range(len(values)):
        for column in range(len(mean)):
            value = (values[row, column] - mean[column]) * inverse_std[column]
            result[row, column] = min(max(value, low[column]), high[column])
    return result


@compiled
def activate(values: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """Replace `values` [batch, width] by f(values + bias), in place."""
    for row in range(len(values)):
        sample = values[row]
        if activation == TANH:
            for unit in range(len(sample)):
                sample[unit] = _tanh(sample[unit] + bias[unit])
        elif activation == SOFTSIGN:
            for unit in range(len(sample)):
                x = sample[unit] + bias[unit]
                sample[unit] = x / (f32(1) + abs(x))
        else:
            for unit in range(len(sample)):
                sample[unit] = max(sample[unit] + bias[unit], f32(0))


@compiled
def _tanh(x: np.float32) -> np.float32:
    """Return tanh(x) to within 3e-7.

    Lambert's continued fraction gives tanh(x / 2) = p / q, and the doubling formula then gives
    tanh(x) = 2 p q / (p^2 + q^2).
    """
    half = min(max(f32(0.5) * x, f32(-4.6)), f32(4.6))
    square = half * half
    p = half * (f32(135135) + square * (f32(17325) + square * (f32(378) + square)))
    q = f32(135135) + square * (f32(62370) + square * (f32(3150) + square * f32(28)))
    return (p + p) * q / (p * p + q * q)


@compiled
def _join_outputs(
    products: np.ndarray, bias: np.ndarray, free: np.ndarray, first: int
) -> np.ndarray:
    """Return the outputs [unset, products + bias, free]. The caller fills the `first` columns."""
    outputs = np.empty((len(products), first + len(bias) + len(free)), np.float32)
    for column in range(len(bias)):
        for row in range(len(products)):
            outputs[row, first + column] = products[row, column] + bias[column]
    for column in range(len(free)):
        outputs[:, first + len(bias) + column] = free[column]
    return outputs


@compiled
def outputs_backward(
    cotangent: np.ndarray, first: int, bias: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """Backpropagate through `_join_outputs`, and return the gradient at `products`.

    The gradients of the bias and of the free outputs are written into `bias` and `free`.
    """
    delta = np.empty((len(cotangent), len(bias)), np.float32)
    bias[:], free[:] = 0, 0
    for row in range(len(cotangent)):
        for column in range(len(bias)):
            delta[row, column] = cotangent[row, first + column]
            bias[column] += delta[row, column]
        for column in range(len(free)):
            free[column] += cotangent[row, first + len(bias) + column]
    return delta


@compiled
def _activation_backward(
    cotangent: np.ndarray, outputs: np.ndarray, activation: int, bias_gradient: np.ndarray
) -> None:
    """Multiply `cotangent` [batch, width] by f'(z) in place, given the outputs f(z).

    The result's sum over the batch is written into `bias_gradient` [width].
    """
    bias_gradient[:] = 0
    for row in range(len(cotangent)):
        sample, hidden = cotangent[row], outputs[row]
        for unit in range(len(sample)):
            sample[unit] = value = times_slope(sample[unit], hidden[unit], activation)
            bias_gradient[unit] += value


@compiled
def _one_unit_backward(
    cotangent: np.ndarray,
    weights: np.ndarray,
    outputs: np.ndarray,
    activation: int,
    bias_gradient: np.ndarray,
) -> np.ndarray:
    """Return (cotangent W) * f'(z) [batch, width], for a layer with one unit.

    `cotangent` is [batch, 1] and W is [1, width], so their product is not worth a pass of its own.
    The result's sum over the batch is written into `bias_gradient` [width].
    """
    result = np.empty(outputs.shape, np.float32)
    bias_gradient[:] = 0
    for row in range(len(cotangent)):
        sample, hidden, delta = result[row], outputs[row], cotangent[row, 0]
        for unit in range(len(sample)):
            sample[unit] = value = times_slope(delta * weights[0, unit], hidden[unit], activation)
            bias_gradient[unit] += value
    return result


@compiled
def times_slope(cotangent: np.float32, output: np.float32, activation: int) -> np.float32:
    """Return cotangent * f'(z) for one unit, given its output f(z)."""
    if activation == TANH:
        return cotangent * (f32(1) - output * output)
    if activation == SOFTSIGN:
        return cotangent * ((f32(1) - abs(output)) * (f32(1) - abs(output)))
    return cotangent * f32(output > 0)  # a branch would become a masked store, which is slow


@compiled
def adam_step(
    weights: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
    epsilon: float,
) -> None:
    """Update Adam's two averages and the weights in place, as `NumpyAdam.step` describes."""
    for index in range(len(weights)):
        g = gradient[index]
        mean = means[index] + f32(0.1) * (g - means[index])
        square = squares[index] + f32(0.001) * (g * g - squares[index])
        # A dead unit's averages would decay to subnormal numbers, on which CPUs are slow.
        means[index] = mean = mean if abs(mean) > f32(1e-30) else f32(0)
        squares[index] = square = square if square > f32(1e-32) else f32(0)
        weights[index] -= f32(rate) * mean / (np.sqrt(square) + f32(epsilon))


@compiled
def _polyak_update(weights: np.ndarray, source: np.ndarray, share: float) -> None:
    """Move the weights towards `source` in place: weights += share * (source - weights)."""
    for index in range(len(weights)):
        weights[index] += f32(share) * (source[index] - weights[index])
