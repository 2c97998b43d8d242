"""The NumPy MLP with `layer_norm`, as Soft TRPO and SAC have it. A hidden layer computes:

    z = h W' + b,    n = (z - mean(z)) / std(z),    h = f(n)

Each whole pass is one compiled call that does not hold Python's lock, so two threads can each work
on a network without waiting for the other.
"""

import numpy as np

from surestep.nets.network import Inputs
from surestep.nets.numpy.compiled import (
    ACTIVATIONS,
    RELU,
    CompiledAdam,
    CompiledMLP,
    activate,
    adam_step,
    f32,
    outputs_backward,
    times_slope,
)
from surestep.nets.numpy.matmul import aligned_empty, matmul
from surestep.nets.spec import LAYER_NORM_EPSILON, MLPShape
from surestep.util.compiler import compiled, vectorized

# A network as the kernels take it: the layers' widths, the free outputs' number, the activation.
Layout = tuple[np.ndarray, int, int]
# What a forward pass keeps: the inputs, room for each hidden layer's n and h, and its 1 / std(z).
Kept = tuple[np.ndarray, np.ndarray, np.ndarray]


class LayerNormMLP(CompiledMLP):
    """A `CompiledMLP` whose hidden layers are normalised."""

    def __init__(self, shape: MLPShape, flat: np.ndarray | None = None) -> None:
        super().__init__(shape, flat)
        self.layout: Layout = np.array(shape.widths), shape.free, ACTIVATIONS[shape.activation]

    def linearize(self, inputs: Inputs) -> "LayerNormLinearization":
        return LayerNormLinearization(self, inputs)

    def adam(self) -> "UnitLengthAdam":
        return UnitLengthAdam(self)


class LayerNormLinearization:
    """One forward pass, and products with its Jacobian. See `InputLinearization`."""

    def __init__(self, network: LayerNormMLP, inputs: Inputs) -> None:
        self._network, vectors = network, _checked(inputs.vectors, network.shape.widths[:1], 1)
        outputs, self._kept = _forward(network.flat, network.layout, vectors)
        self.outputs = inputs.masked(outputs)

    def jvp(self, vector: np.ndarray) -> np.ndarray:
        network = self._network
        vector = _checked(vector, network.flat.shape)
        tangent = _jvp(network.flat, network.layout, self._kept, vector)
        if network.shape.free_is_fixed:
            tangent[:, network.shape.widths[-1] :] = 0
        return tangent

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        network, cotangent = self._network, _checked(cotangent, self.outputs.shape)
        gradient = _vjp(network.flat, network.layout, self._kept, cotangent)
        if network.shape.free_is_fixed:
            gradient[: network.shape.free] = 0
        return gradient

    def input_vjp(self, cotangent: np.ndarray, columns: slice) -> np.ndarray:
        network, cotangent = self._network, _checked(cotangent, self.outputs.shape)
        first, end, _ = columns.indices(network.shape.widths[0])
        return _input_vjp(network.flat, network.layout, self._kept, cotangent, first, end)


class UnitLengthAdam(CompiledAdam):
    """After each step, it brings each hidden unit's incoming weights back to length 1."""

    _network: LayerNormMLP

    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        flat, layout = self._network.flat, self._network.layout
        _unit_length_step(flat, layout, gradient, self._mean, self._square, rate, epsilon)


def _checked(array: np.ndarray, shape: tuple[int, ...], first_axis: int = 0) -> np.ndarray:
    """Return the array as the kernels take it. They would read past one of another shape."""
    if array.shape[first_axis:] != shape:
        raise ValueError(f"An array of shape {array.shape} does not fit the network's {shape}.")
    return np.ascontiguousarray(array, np.float32)


# Whole passes. Their equations are those of `NumpyLinearization`, with n between z and f.


@compiled
def _forward(flat: np.ndarray, layout: Layout, vectors: np.ndarray) -> tuple[np.ndarray, Kept]:
    """Return the outputs [batch, output_size], and what the other passes need."""
    (widths, free, activation), rows, last = layout, len(vectors), len(layout[0]) - 2
    room = aligned_empty(2 * last, rows * widths[1:].max())
    kept, hidden = (vectors, room, np.empty((last, rows), np.float32)), vectors
    for layer in range(last):
        weight, bias = _layer(flat, layout, layer)
        normalized, activations, inverse_stds = _kept_of(kept, widths, layer)
        matmul(hidden, weight.T, normalized)
        _normalize_and_activate(normalized, bias, activation, activations, inverse_stds)
        hidden = activations
    weight, bias = _layer(flat, layout, last)
    return _join_outputs(_product(hidden, weight.T), bias, flat[:free]), kept


@compiled
def _jvp(flat: np.ndarray, layout: Layout, kept: Kept, vector: np.ndarray) -> np.ndarray:
    widths, free, activation = layout
    d_weight, d_bias = _layer(vector, layout, 0)
    tangent = _product(kept[0], d_weight.T)
    for layer in range(1, len(widths) - 1):
        normalized, hidden, inverse_stds = _kept_of(kept, widths, layer - 1)
        _layer_norm_tangent(tangent, d_bias, hidden, normalized, inverse_stds, activation)
        d_weight, d_bias = _layer(vector, layout, layer)
        tangent = _product(tangent, _layer(flat, layout, layer)[0].T)
        _add(tangent.ravel(), _product(hidden, d_weight.T).ravel())
    return _join_outputs(tangent, d_bias, vector[:free])


@compiled
def _vjp(flat: np.ndarray, layout: Layout, kept: Kept, cotangent: np.ndarray) -> np.ndarray:
    (widths, free, _), gradient, last = layout, np.empty_like(flat), len(layout[0]) - 2
    delta = outputs_backward(cotangent, 0, _layer(gradient, layout, last)[1], gradient[:free])
    for layer in range(last, 0, -1):
        matmul(delta.T, _kept_of(kept, widths, layer - 1)[1], _layer(gradient, layout, layer)[0])
        delta = _backward(flat, layout, kept, layer, delta, _layer(gradient, layout, layer - 1)[1])
    matmul(delta.T, kept[0], _layer(gradient, layout, 0)[0])
    return gradient


@compiled
def _input_vjp(
    flat: np.ndarray, layout: Layout, kept: Kept, cotangent: np.ndarray, first: int, end: int
) -> np.ndarray:
    widths = layout[0]
    delta = np.ascontiguousarray(cotangent[:, : widths[-1]]) if layout[1] else cotangent
    for layer in range(len(widths) - 2, 0, -1):
        delta = _backward(flat, layout, kept, layer, delta, np.empty(widths[layer], np.float32))
    return _product(delta, np.ascontiguousarray(_layer(flat, layout, 0)[0][:, first:end]))


@compiled
def _unit_length_step(
    flat: np.ndarray,
    layout: Layout,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rate: float,
    epsilon: float,
) -> None:
    adam_step(flat, gradient, means, squares, rate, epsilon)
    for layer in range(len(layout[0]) - 2):
        _to_unit_length(_layer(flat, layout, layer)[0])


# Their parts.


@compiled
def _layer(flat: np.ndarray, layout: Layout, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a layer's W [outputs, inputs] and b [outputs]. Layers count from 0."""
    widths, start, _ = layout
    for earlier in range(layer):
        start += (widths[earlier] + 1) * widths[earlier + 1]
    inputs, outputs = widths[layer], widths[layer + 1]
    end = start + outputs * inputs
    return flat[start:end].reshape(outputs, inputs), flat[end : end + outputs]


@compiled
def _kept_of(kept: Kept, widths: np.ndarray, layer: int) -> tuple[np.ndarray, ...]:
    """Return views of a hidden layer's n and h, each [batch, width], and its 1 / std(z) [batch]."""
    (vectors, room, inverse_stds), width = kept, widths[layer + 1]
    size = len(vectors) * width
    normalized, hidden = room[2 * layer][:size], room[2 * layer + 1][:size]
    return normalized.reshape(-1, width), hidden.reshape(-1, width), inverse_stds[layer]


@compiled
def _backward(
    flat: np.ndarray,
    layout: Layout,
    kept: Kept,
    layer: int,
    delta: np.ndarray,
    bias_gradient: np.ndarray,
) -> np.ndarray:
    """Turn the gradient at a layer's z into that at the previous layer's, and of its bias."""
    delta = _product(delta, _layer(flat, layout, layer)[0])
    normalized, hidden, inverse_stds = _kept_of(kept, layout[0], layer - 1)
    _layer_norm_backward(delta, hidden, normalized, inverse_stds, layout[2], bias_gradient)
    return delta


@compiled
def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    out = aligned_empty(len(a), b.shape[1])
    matmul(a, b, out)
    return out


@compiled
def _add(values: np.ndarray, others: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] += others[index]


@compiled
def _join_outputs(products: np.ndarray, bias: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return [products + bias, free], row by row, which suits a critic's many outputs."""
    outputs = np.empty((len(products), len(bias) + len(free)), np.float32)
    for row in range(len(products)):
        sample, joined = products[row], outputs[row]
        for column in range(len(bias)):
            joined[column] = sample[column] + bias[column]
        for column in range(len(free)):
            joined[len(bias) + column] = free[column]
    return outputs


@vectorized
def _normalize_and_activate(
    values: np.ndarray,
    bias: np.ndarray,
    activation: int,
    hidden: np.ndarray,
    inverse_stds: np.ndarray,
) -> None:
    """Replace `values` [batch, width] by n, where z = values + bias.

    f(n) is written to `hidden` [batch, width], and 1 / std(z) to `inverse_stds` [batch].
    """
    share, means = f32(1 / len(bias)), np.empty(len(values), np.float32)
    for row in range(len(values)):
        sample, total, squares = values[row], f32(0), f32(0)
        for unit in range(len(sample)):
            z = sample[unit] + bias[unit]
            total += z
            squares += z * z
        means[row] = mean = total * share
        variance = max(squares * share - mean * mean, f32(0))
        inverse_stds[row] = f32(1) / np.sqrt(variance + f32(LAYER_NORM_EPSILON))
    for row in range(len(values)):  # a loop of its own need not wait for each square root
        sample, outputs, mean, factor = values[row], hidden[row], means[row], inverse_stds[row]
        for unit in range(len(sample)):
            sample[unit] = n = (sample[unit] + bias[unit] - mean) * factor
            outputs[unit] = max(n, f32(0)) if activation == RELU else n
    if activation != RELU:
        activate(hidden, np.zeros_like(bias), activation)


@vectorized
def _layer_norm_backward(
    cotangent: np.ndarray,
    outputs: np.ndarray,
    normalized: np.ndarray,
    inverse_stds: np.ndarray,
    activation: int,
    bias_gradient: np.ndarray,
) -> None:
    """Turn the gradient at f(n) into the gradient at z, in place, and sum it into `bias_gradient`.

    With g for the gradient at n, that is (g - mean(g) - n mean(g n)) / std(z).
    """
    bias_gradient[:], share = 0, f32(1 / len(bias_gradient))
    for row in range(len(cotangent)):
        sample, hidden, n = cotangent[row], outputs[row], normalized[row]
        total, along_n, factor = f32(0), f32(0), inverse_stds[row]
        for unit in range(len(sample)):
            sample[unit] = g = times_slope(sample[unit], hidden[unit], activation)
            total += g
            along_n += g * n[unit]
        total, along_n = total * share, along_n * share
        for unit in range(len(sample)):
            sample[unit] = value = (sample[unit] - total - n[unit] * along_n) * factor
            bias_gradient[unit] += value


@vectorized
def _layer_norm_tangent(
    tangent: np.ndarray,
    d_bias: np.ndarray,
    outputs: np.ndarray,
    normalized: np.ndarray,
    inverse_stds: np.ndarray,
    activation: int,
) -> None:
    """Replace `tangent` by f'(n) (dz - mean(dz) - n mean(dz n)) / std(z), for dz = tangent + db."""
    share = f32(1 / len(d_bias))
    for row in range(len(tangent)):
        sample, hidden, n = tangent[row], outputs[row], normalized[row]
        total, along_n, factor = f32(0), f32(0), inverse_stds[row]
        for unit in range(len(sample)):
            sample[unit] = dz = sample[unit] + d_bias[unit]
            total += dz
            along_n += dz * n[unit]
        total, along_n = total * share, along_n * share
        for unit in range(len(sample)):
            dn = (sample[unit] - total - n[unit] * along_n) * factor
            sample[unit] = times_slope(dn, hidden[unit], activation)


@vectorized
def _to_unit_length(weights: np.ndarray) -> None:
    """Scale each row of `weights` [units, inputs] to length 1, in place."""
    for unit in range(len(weights)):
        incoming, squares = weights[unit], f32(0)
        for index in range(len(incoming)):
            squares += incoming[index] * incoming[index]
        factor = f32(1) / max(np.sqrt(squares), f32(1e-12))
        for index in range(len(incoming)):
            incoming[index] *= factor
