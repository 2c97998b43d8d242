"""The fast path for MLPs: a NumPy network whose derivatives are written out by hand.

With h_0 for the inputs and f for the activation function, a network of L layers computes:

    z_l = h_(l-1) W_l' + b_l    [batch, width_l], for l = 1, ..., L
    h_l = f(z_l)                for the hidden layers, l < L
    outputs = [z_L, free]       [batch, output_size]

With `layer_norm`, f takes n_l = (z_l - mean(z_l)) / std(z_l), over each sample's units.

The free outputs are weights that do not depend on the input, such as a Gaussian's log-stds.

All weights live in one flat float32 vector. At these sizes the time goes to NumPy's dispatch and
not to arithmetic, so each pass makes as few calls as it can.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np

from surestep.maths.arrays import Tiles
from surestep.nets.network import Concurrency, Inputs, Linearization, Read, StateDict, in_float32
from surestep.nets.spec import LAYER_NORM_EPSILON, MLPShape

ROWS_IN_CACHE = 1024
# Each layer's weight matrix [outputs, inputs] and bias [outputs].
Layers = list[tuple[np.ndarray, np.ndarray]]


class NumpyMLP:
    """An MLP that implements the `Network` protocol in NumPy.

    `free` and `layers` are views of the flat weight vector `flat`, so they follow its changes.

    Args:
        shape: The widths of the layers, the activation function and the number of free outputs.
        flat: The weights [shape.size], which are used without a copy. The default is zeros.
    """

    concurrency: Concurrency = "process"
    acts_on_device = False

    def __init__(self, shape: MLPShape, flat: np.ndarray | None = None) -> None:
        self.shape = shape
        self.flat = np.zeros(shape.size, np.float32) if flat is None else flat
        self._layout = []  # the slice of `flat` and the shape of each array
        start = 0
        for dimensions in shape.parameter_shapes().values():
            self._layout.append((slice(start, start + math.prod(dimensions)), dimensions))
            start += math.prod(dimensions)
        self.free, self.layers = self.split(self.flat)
        self.skips = self.skips_in(self.flat)

    def __reduce__(self) -> tuple[Any, ...]:
        return NumpyMLP, (self.shape, self.flat)  # pickled views would no longer be views

    def split(self, flat: np.ndarray) -> tuple[np.ndarray, Layers]:
        """Return views of a flat vector [weights]: the free outputs, and each layer's (W, b)."""
        layout = self._layout[: 2 * len(self.shape.widths) - 1]
        free, *rest = [flat[span].reshape(dimensions) for span, dimensions in layout]
        return free, list(zip(rest[::2], rest[1::2], strict=True))

    def skips_in(self, flat: np.ndarray) -> list[np.ndarray]:
        """Return views of a flat vector's skip connections, from the second hidden layer on."""
        return [flat[span] for span, _ in self._layout[2 * len(self.shape.widths) - 1 :]]

    def array(self, values: np.ndarray) -> np.ndarray:
        return in_float32(values)

    def get_weights(self) -> np.ndarray:
        return self.flat.copy()

    def set_weights(self, weights: np.ndarray) -> None:
        self.flat[:] = weights

    def forward(self, inputs: Inputs, weights: np.ndarray | None = None) -> np.ndarray:
        network = self if weights is None else NumpyMLP(self.shape, weights)
        return network.linearize(inputs).outputs

    def linearize(self, inputs: Inputs) -> Linearization:
        return NumpyLinearization(self, inputs)

    def adam(self) -> "NumpyAdam":
        return NumpyAdam(self)

    def snapshot(self, read: Read, on_cpu: bool = False) -> "NumpyInference":
        return NumpyInference(self, read)

    def state_dict(self) -> StateDict:
        layout = zip(self.shape.parameter_shapes(), self._layout, strict=True)
        return {name: self.flat[span].reshape(shape).copy() for name, (span, shape) in layout}

    def load_state_dict(self, state: StateDict) -> None:
        arrays = [state[name].ravel() for name in self.shape.parameter_shapes()]
        self.flat[:] = np.concatenate(arrays)


class NumpyLinearization:
    """The outputs of one forward pass, and products with their Jacobian J in the weights.

    The activations of the forward pass are kept, so that every later product reuses them.
    """

    def __init__(self, network: NumpyMLP, inputs: Inputs) -> None:
        self._network = network
        self._layer_inputs = [inputs.vectors]
        self._norms: list[LayerNorm] = []
        for weight, bias in network.layers[:-1]:
            hidden = np.dot(self._layer_inputs[-1], weight.T)
            hidden += bias
            if network.shape.layer_norm:
                self._norms.append(LayerNorm(hidden))
                hidden = hidden.copy()
            self._layer_inputs.append(_activate(network.shape.activation, hidden))
        weight, bias = network.layers[-1]
        outputs = append_free(np.dot(self._layer_inputs[-1], weight.T) + bias, network.free)
        self.outputs = inputs.masked(outputs)

    @cached_property
    def _slopes(self) -> list[np.ndarray]:
        """Return f'(z_l) for each hidden layer, [batch, width_l]."""
        activation = self._network.shape.activation
        return [activation_slopes(activation, hidden) for hidden in self._layer_inputs[1:]]

    def jvp(self, vector: np.ndarray) -> np.ndarray:
        """Return J v [batch, output_size] for a direction v [weights], by forward mode.

        With dW and db for a layer's part of v, and dh_0 = 0:

            dz_l = h_(l-1) dW_l' + db_l + dh_(l-1) W_l'
            dh_l = f'(z_l) * dz_l
        """
        d_free, d_layers = self._network.split(vector)
        tangent = None
        for layer, (d_weight, d_bias) in enumerate(d_layers):
            dz = np.dot(self._layer_inputs[layer], d_weight.T)
            dz += d_bias
            if tangent is not None:
                if self._norms:
                    self._norms[layer - 1].times_jacobian(tangent)
                tangent *= self._slopes[layer - 1]
                dz += np.dot(tangent, self._network.layers[layer][0].T)
            tangent = dz
        return append_free(dz, d_free * (not self._network.shape.free_is_fixed))

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        """Return J' u [weights] for a gradient u [batch, output_size], by backpropagation.

        With g_l for the gradient at z_l, so that u = [g_L, the free outputs' gradient]:

            gradient of W_l = g_l' h_(l-1)
            gradient of b_l = the sum of g_l over the batch
            g_(l-1) = (g_l W_l) * f'(z_(l-1))
        """
        gradient = np.empty_like(self._network.flat)
        free_gradient, gradients = self._network.split(gradient)
        ones = np.ones(len(cotangent), np.float32)  # BLAS sums rows faster than `sum` does
        if len(free_gradient):
            np.dot(ones, cotangent[:, -len(free_gradient) :], out=free_gradient)
            if self._network.shape.free_is_fixed:
                free_gradient[:] = 0
            cotangent = np.ascontiguousarray(cotangent[:, : -len(free_gradient)])
        for layer in reversed(range(len(gradients))):
            np.dot(cotangent.T, self._layer_inputs[layer], out=gradients[layer][0])
            np.dot(ones, cotangent, out=gradients[layer][1])
            if layer:
                cotangent = np.dot(cotangent, self._network.layers[layer][0])
                cotangent *= self._slopes[layer - 1]
                if self._norms:
                    self._norms[layer - 1].times_jacobian(cotangent)
        return gradient


class LayerNorm:
    """Brings each sample of `values` [batch, width] to mean 0 and variance 1, in place."""

    def __init__(self, values: np.ndarray) -> None:
        self._shares = np.full(values.shape[1], 1 / values.shape[1], np.float32)
        values -= np.dot(values, self._shares)[:, None]
        self._inverse_stds = (self._mean_products(values, values) + LAYER_NORM_EPSILON) ** -0.5
        values *= self._inverse_stds
        self._normalized = values

    def times_jacobian(self, vectors: np.ndarray) -> None:
        """Set v = (v - mean(v) - n mean(v n)) / std(z). The Jacobian is its own transpose."""
        along = self._normalized * self._mean_products(vectors, self._normalized)
        along += np.dot(vectors, self._shares)[:, None]
        vectors -= along
        vectors *= self._inverse_stds

    def _mean_products(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b)[:, None] * self._shares[0]


class NumpyInference:
    """A frozen copy of a `NumpyMLP`, as the policy function of an actor.

    BLAS picks its kernel by the shapes, so a sample's last bits could depend on the batch's size,
    and with it on the number of workers. Each sample is therefore a matrix product of its own: the
    activations have the shape [batch, 1, width]. A large batch that is never divided among workers
    takes whole products instead, in parts that stay in the CPU's cache.
    """

    def __init__(self, network: NumpyMLP, read: Read) -> None:
        self._read, self._activation = read, network.shape.activation
        self._has_layer_norm = network.shape.layer_norm
        self._skips = [None, *(x.copy() for x in network.skips)] if network.skips else None
        *hidden, (weight, bias) = network.layers
        # A free output is a bias with no weights, which saves a call on every step.
        weight = np.vstack([weight, np.zeros((len(network.free), weight.shape[1]), np.float32)])
        layers = [*hidden, (weight, np.concatenate([bias, network.free]))]
        *self._hidden_weights, self._last_weight = (weight.T.copy() for weight, _ in layers)
        self._biases = Tiles(*(bias[None].copy() for _, bias in layers))

    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs [batch, output_size], and the states unchanged."""
        inputs = self._read(observations)[0]
        if first is not None or len(inputs) <= Tiles.MAX_ROWS:
            return self._outputs(inputs[:, None], self._biases[len(inputs)])[:, 0], states
        biases, starts = self._biases.constants, range(0, len(inputs), ROWS_IN_CACHE)
        return np.vstack(
            [self._outputs(inputs[x : x + ROWS_IN_CACHE], biases) for x in starts]
        ), states

    def _outputs(self, hidden: np.ndarray, biases: list[np.ndarray]) -> np.ndarray:
        for layer, (weight, bias) in enumerate(zip(self._hidden_weights, biases)):  # noqa: B905
            before, hidden = hidden, hidden @ weight
            hidden += bias
            if self._has_layer_norm:
                hidden -= hidden.mean(-1, keepdims=True)
                hidden /= np.sqrt((hidden * hidden).mean(-1, keepdims=True) + LAYER_NORM_EPSILON)
            hidden = _activate(self._activation, hidden)
            if self._skips and (skip := self._skips[layer]) is not None:
                hidden[..., : len(skip)] += skip * before[..., : len(skip)]
        return hidden @ self._last_weight + biases[-1]


class NumpyAdam:
    """Adam (Kingma and Ba 2015) with torch's default constants, on the flat weight vector."""

    def __init__(self, network: NumpyMLP) -> None:
        self._network = network
        self._steps = 0
        self._mean, self._square = np.zeros_like(network.flat), np.zeros_like(network.flat)

    def step(self, gradient: np.ndarray, learning_rate: float, weight_decay: float = 0.0) -> None:
        """Move the weights w against a flat gradient g. At step number t:

        w *= 1 - learning_rate * weight_decay    as in AdamW, sparing the free outputs
        m += 0.1 (g - m)
        v += 0.001 (g^2 - v)
        w -= learning_rate (m / (1 - 0.9^t)) / (sqrt(v / (1 - 0.999^t)) + 1e-8)
        """
        self._steps += 1
        if weight_decay:
            self._network.flat[self._network.shape.free :] *= 1 - learning_rate * weight_decay
        correction = math.sqrt(1 - 0.999**self._steps)
        self._move(gradient, learning_rate * correction / (1 - 0.9**self._steps), 1e-8 * correction)

    def _move(self, gradient: np.ndarray, rate: float, epsilon: float) -> None:
        """Update m, v and the weights. `rate` and `epsilon` include the bias corrections."""
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient * gradient - self._square)
        self._network.flat -= rate * self._mean / (np.sqrt(self._square) + epsilon)
        for weight, _ in self._network.layers[:-1] if self._network.shape.layer_norm else ():
            weight *= np.einsum("ij,ij->i", weight, weight)[:, None] ** -0.5

    def state_dict(self) -> StateDict:
        steps = np.array(self._steps, np.int64)
        return {"steps": steps, "mean": self._mean.copy(), "square": self._square.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self._steps = int(state["steps"])
        self._mean[:], self._square[:] = state["mean"], state["square"]


def append_free(outputs: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return `outputs` [batch, n] with the free outputs appended to every sample."""
    if not len(free):
        return outputs
    joined = np.empty((len(outputs), outputs.shape[1] + len(free)), np.float32)
    joined[:, : -len(free)], joined[:, -len(free) :] = outputs, free
    return joined


def _activate(name: str, values: np.ndarray) -> np.ndarray:
    """Return tanh, relu or softsign of the values. The input array may be overwritten."""
    if name == "tanh":
        return np.tanh(values, out=values)
    return np.maximum(values, 0, out=values) if name == "relu" else values / (1 + abs(values))


def activation_slopes(name: str, outputs: np.ndarray) -> np.ndarray:
    """Return the activation's derivative f'(z), given its outputs h = f(z).

    The derivative is 1 - h^2 for tanh, [h > 0] for relu, and (1 - |h|)^2 for softsign.
    """
    if name == "tanh":
        squares = np.square(outputs)
        return np.subtract(1, squares, out=squares)
    return (outputs > 0).astype(np.float32) if name == "relu" else np.square(1 - abs(outputs))
