"""The NumPy MLP with skip connections, which smarties' networks have.

The equations are those of `mlp.py`, except that each hidden layer after the first gives

    h_l = f(z_l) + s_l * h_(l-1)        on the units that both layers have
"""

from typing import Any

import numpy as np

from surestep.nets.network import InputLinearization, Inputs
from surestep.nets.numpy.compiled import ACTIVATIONS, CompiledMLP, activate
from surestep.nets.numpy.mlp import activation_slopes, append_free


class SkipMLP(CompiledMLP):
    """A `CompiledMLP` whose shape has `skips`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return SkipMLP, (self.shape, self.flat)

    def linearize(self, inputs: Inputs) -> InputLinearization:
        return SkipLinearization(self, inputs)


class SkipLinearization:
    """One forward pass, and products with its Jacobian. The outputs are [shown, z_L, free]."""

    def __init__(self, network: SkipMLP, inputs: Inputs) -> None:
        self._network, shape = network, network.shape
        self._inputs, self._activations = [inputs.vectors], []
        for layer, (weight, bias) in enumerate(network.layers[:-1]):
            hidden = np.dot(self._inputs[-1], weight.T)
            activate(hidden, bias, ACTIVATIONS[shape.activation])
            self._activations.append(hidden)
            if layer:
                hidden = _plus(hidden.copy(), network.skips[layer - 1], self._inputs[-1])
            self._inputs.append(hidden)
        weight, bias = network.layers[-1]
        outputs = append_free(np.dot(self._inputs[-1], weight.T) + bias, network.free)
        if shape.shown_layer:
            outputs = np.hstack([self._inputs[shape.shown_layer], outputs])
        self._head = slice(shape.shown_width, shape.shown_width + len(bias))
        self.outputs = inputs.masked(outputs)

    def jvp(self, vector: np.ndarray) -> np.ndarray:
        network, before = self._network, np.zeros_like(self._inputs[0])
        (d_free, d_layers), d_skips = network.split(vector), network.skips_in(vector)
        for layer, (d_weight, d_bias) in enumerate(d_layers):
            tangent = (
                self._inputs[layer] @ d_weight.T + d_bias + before @ network.layers[layer][0].T
            )
            if layer < len(self._activations):
                tangent *= self._slopes(layer)
                if layer:
                    _plus(tangent, network.skips[layer - 1], before)
                    _plus(tangent, d_skips[layer - 1], self._inputs[layer])
            before = tangent
        return append_free(before, d_free * (not network.shape.free_is_fixed))

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        network, ones = self._network, np.ones(len(cotangent), np.float32)
        gradient = np.zeros_like(network.flat)
        (free, layers), skips = network.split(gradient), network.skips_in(gradient)
        if not network.shape.free_is_fixed:
            free[:] = np.dot(ones, cotangent[:, self._head.stop :])
        for layer, at_output, at_sums in self._backward(cotangent):
            np.dot(at_sums.T, self._inputs[layer], out=layers[layer][0])
            np.dot(ones, at_sums, out=layers[layer][1])
            if 0 < layer < len(self._activations):
                shared = slice(len(skips[layer - 1]))
                pair = at_output[:, shared], self._inputs[layer][:, shared]
                skips[layer - 1][:] = np.einsum("ij,ij->j", *pair)
        return gradient

    def input_vjp(self, cotangent: np.ndarray, columns: slice) -> np.ndarray:
        """Return the gradient [batch, columns] with respect to those columns of the inputs."""
        return np.dot(self._backward(cotangent)[-1][2], self._network.layers[0][0][:, columns])

    def _backward(self, cotangent: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Return each layer's index, and the gradients at its h and its z, from the last layer."""
        network, last = self._network, len(self._activations)
        at_output = at_sums = np.ascontiguousarray(cotangent[:, self._head])
        found = [(last, at_output, at_sums)]
        for layer in range(last, 0, -1):
            at_input = np.dot(at_sums, network.layers[layer][0])
            if layer < last:
                _plus(at_input, network.skips[layer - 1], at_output)
            if layer == network.shape.shown_layer:
                at_input += cotangent[:, : self._head.start]
            at_output, at_sums = at_input, self._slopes(layer - 1)
            at_sums *= at_input
            found.append((layer - 1, at_output, at_sums))
        return found

    def _slopes(self, layer: int) -> np.ndarray:
        return activation_slopes(self._network.shape.activation, self._activations[layer])


def _plus(values: np.ndarray, skip: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Add skip * other to the first columns of `values`, in place."""
    values[:, : len(skip)] += skip * other[:, : len(skip)]
    return values
