"""The fused MLP for learners that take a gradient step on every step of the environment.

Compiled loops leave little but the matrix products. They take half a second to load, which
would cost an on-policy run more than it gains.
"""

import numpy as np

from surestep.nets import kernels
from surestep.nets.fused import FusedAdam, FusedLinearization, FusedMLP
from surestep.nets.inputs import Inputs


class CompiledMLP(FusedMLP):
    def linearize(self, inputs: Inputs) -> "CompiledLinearization":
        return CompiledLinearization(self, inputs)

    def linearize_in_inputs(self, inputs: Inputs) -> "CompiledLinearization":
        return CompiledLinearization(self, inputs)

    def adam(self) -> "CompiledAdam":
        return CompiledAdam(self)

    def copy(self) -> "CompiledMLP":
        return CompiledMLP(self.shape, self.parameters())

    def follow(self, leader: "CompiledMLP", share: float) -> None:
        kernels.blend(self.flat, leader.flat, share)


class CompiledLinearization(FusedLinearization):
    def __init__(self, network: CompiledMLP, inputs: Inputs) -> None:
        self._network, self._activation = network, kernels.ACTIVATIONS[network.shape.activation]
        self._inputs = [inputs.vectors]
        for weight, bias in network.layers[:-1]:
            self._inputs.append(np.dot(self._inputs[-1], weight.T))
            kernels.activate(self._inputs[-1], bias, self._activation)

        weight, bias = network.layers[-1]
        shown = network.shape.shown_width
        self._last = slice(shown, shown + len(bias))
        products = np.dot(self._inputs[-1], weight.T)
        outputs = kernels.joined_outputs(products, bias, network.free, shown)
        if shown:
            outputs[:, :shown] = self._inputs[network.shape.shown_layer]
        self.outputs = inputs.masked(outputs)

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        gradient = np.empty_like(self._network.flat)
        free_gradient, gradients = self._network.split(gradient)
        if self._network.shape.free_is_fixed:
            free_gradient[:], free_gradient = 0, free_gradient[:0]
        pulled = kernels.split_cotangent(
            cotangent, self._last.start, gradients[-1][1], free_gradient
        )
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
            return kernels.pull_back_one(
                pulled, weight, self._inputs[layer], self._activation, total
            )
        pulled = np.dot(pulled, weight)
        if is_shown:
            pulled += cotangent[:, : self._last.start]
        kernels.pull_back(pulled, self._inputs[layer], self._activation, total)
        return pulled


class CompiledAdam(FusedAdam):
    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        kernels.adam(self._network.flat, gradient, self._mean, self._square, rate, epsilon)
