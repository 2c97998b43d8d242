"""The seam between algorithms and networks: `forward`, `jvp` and `vjp` over flat parameters.

A loss is written once, as its gradient at a network's outputs. Whether the network is fused
NumPy or autograd, and so whether its arrays are NumPy's or torch's, is hidden behind this.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from surestep.maths.arrays import Array
from surestep.rollout.actor import RowFunction

State = dict[str, np.ndarray]


class Linearization(Protocol):
    """A network's outputs for fixed inputs, and their Jacobian J in the parameters."""

    @property
    def outputs(self) -> Array: ...

    def jvp(self, vector: Array) -> Array:
        """J v: how the outputs move along a direction in the parameters."""

    def vjp(self, cotangent: Array) -> Array:
        """J' u: the flat gradient of a loss whose gradient at the outputs is u."""


class Optimizer(Protocol):
    def step(self, gradient: Array, learning_rate: float) -> None:
        """Move the network's parameters against a flat gradient."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class Network(Protocol):
    # Whether a job on this network is cheap to hand to a worker, which has no torch.
    is_portable: bool

    def array(self, values: np.ndarray) -> Array:
        """The values as float32, of the kind of array that this network takes."""

    def parameters(self) -> Array:
        """A flat copy."""

    def set_parameters(self, parameters: Array) -> None: ...

    def forward(self, inputs: Array, parameters: Array = None) -> Array:
        """The outputs, at other parameters if they are given. Changes nothing."""

    def linearize(self, inputs: Array) -> Linearization: ...

    def adam(self) -> Optimizer: ...

    def snapshot(self) -> RowFunction:
        """A picklable copy for an actor."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


@dataclass(frozen=True)
class MLPShape:
    """Tanh layers, a linear layer, and then `free` outputs that ignore the input."""

    widths: tuple[int, ...]
    free: int = 0

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Names, shapes and order as torch has them, so that both paths share one layout."""
        shapes: dict[str, tuple[int, ...]] = {"free": (self.free,)}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            shapes[f"layers.{layer}.weight"] = (outputs, inputs)
            shapes[f"layers.{layer}.bias"] = (outputs,)
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    def initial_state(self, stream: np.random.Generator, last_gain: float, free: float) -> State:
        """Orthogonal weights and zero biases."""
        state = {
            name: np.zeros(shape, np.float32) for name, shape in self.parameter_shapes().items()
        }
        weights = [array for name, array in state.items() if name.endswith("weight")]
        for weight in weights:
            q, r = np.linalg.qr(stream.standard_normal((max(weight.shape), min(weight.shape))))
            q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
            gain = last_gain if weight is weights[-1] else math.sqrt(2)
            weight[:] = gain * (q if q.shape == weight.shape else q.T)
        state["free"][:] = free
        return state


def build_mlp(shape: MLPShape, state: State, fast: bool) -> Network:
    network: Network
    if fast:
        from surestep.nets.fused import FusedMLP

        network = FusedMLP(shape)
    else:
        from surestep.nets.autograd import AutogradNetwork, TorchMLP

        network = AutogradNetwork(TorchMLP(shape))
    network.load_state(state)
    return network
