"""The seam between algorithms and networks: `forward`, `jvp` and `vjp` over flat parameters.

A loss is written once, as its gradient at a network's outputs. Whether the network is fused
NumPy or autograd, and so whether its arrays are NumPy's or torch's, is hidden behind this.
"""

from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

from surestep.maths.arrays import Array
from surestep.nets.inputs import Inputs
from surestep.rollout.actor import Think

State = dict[str, np.ndarray]
# Rows of observations to their standardised numbers and their pixels.
Read = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]


class Linearization(Protocol):
    """A network's outputs for fixed inputs, and their Jacobian J in the parameters."""

    @property
    def outputs(self) -> Array: ...

    def jvp(self, vector: Array) -> Array:
        """J v: how the outputs move along a direction in the parameters."""

    def vjp(self, cotangent: Array) -> Array:
        """J' u: the flat gradient of a loss whose gradient at the outputs is u."""


class InputLinearization(Linearization, Protocol):
    def input_vjp(self, cotangent: Array, columns: slice) -> Array:
        """The same loss's gradient in those columns of the input vectors."""


class Optimizer(Protocol):
    def step(self, gradient: Array, learning_rate: float, weight_decay: float = 0.0) -> None:
        """Move the parameters against a flat gradient. The decay is AdamW's, and spares stds."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class Network(Protocol):
    # Whether a job on this network is cheap to hand to a worker, which may have no torch.
    is_portable: bool
    # Whether a job on it may run in a thread, beside work on another network.
    suits_threads: bool
    # Whether its snapshots stay on a device, which only this process uses.
    acts_on_device: bool

    def array(self, values: np.ndarray) -> Array:
        """The values as the kind of array that this network takes, with floats as float32."""

    def parameters(self) -> Array:
        """A flat copy."""

    def set_parameters(self, parameters: Array) -> None: ...

    def forward(self, inputs: Inputs, parameters: Array = None) -> Array:
        """The outputs, at other parameters if they are given. Changes nothing."""

    def linearize(self, inputs: Inputs) -> Linearization: ...

    def adam(self) -> Optimizer: ...

    def snapshot(self, read: Read) -> Think:
        """A frozen copy for an actor."""

    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class ReplayNetwork(Network, Protocol):
    """With what target networks and a critic of actions need."""

    def linearize_in_inputs(self, inputs: Inputs) -> InputLinearization: ...

    def copy(self) -> Self: ...

    def follow(self, leader: Self, share: float) -> None:
        """Move the parameters that share of the way to the leader's."""


def in_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values
