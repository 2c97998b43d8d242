"""Rows of a batch as networks take them, and minibatches of those rows.

The seam between algorithms and networks: `forward`, `jvp` and `vjp` over flat parameters.

A loss is written once, as its gradient at a network's outputs. Whether the network is fused
NumPy or autograd, and so whether its arrays are NumPy's or torch's, is hidden behind this.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np

from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import MASKED
from surestep.nets.actor import PolicyFunction

# Shuffling keeps this many consecutive steps together for a policy with memory.
SHUFFLED_RUN = 128


class Inputs:
    def __init__(
        self,
        vectors: Array,
        pixels: Array = None,
        states: Array = None,
        invalid: Array = None,
        follows: np.ndarray | None = None,
    ) -> None:
        self.vectors, self.pixels = vectors, pixels  # standardised numbers, and bytes
        self.invalid = invalid  # True at the outputs that a mask rules out
        # A row that follows the row before gets its state from there. The others start from theirs.
        self.states, self.follows = states, follows

    @property
    def rows(self) -> int:
        """Unlike `len`, it leaves the number free in an exported graph."""
        return self.vectors.shape[0]

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: np.ndarray | slice) -> "Inputs":
        taken = self.converted(lambda array: array[rows])
        if self.follows is not None:
            indices = np.arange(len(self))[rows]
            taken.follows = self.follows[rows] & (np.diff(indices, prepend=indices[0]) == 1)
        return taken

    def converted(self, convert: Callable[[Array], Array]) -> "Inputs":
        return Inputs(
            convert(self.vectors),
            None if self.pixels is None else convert(self.pixels),
            None if self.states is None else convert(self.states),
            None if self.invalid is None else convert(self.invalid),
            self.follows,
        )

    def extended(self, columns: Array) -> "Inputs":
        """For a critic: the observation with further numbers after it."""
        return Inputs(namespace(columns).concatenate([self.vectors, columns], 1), self.pixels)

    def masked(self, outputs: Array) -> Array:
        """No derivative needs a mask: a masked option's probability is 0, and stays 0."""
        if self.invalid is None:
            return outputs
        return namespace(outputs).where(self.invalid, MASKED, outputs)

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        if self.follows is None:
            return rng.permutation(len(self))
        rows = np.arange(len(self))
        runs = np.split(rows, np.flatnonzero(~self.follows | (rows % SHUFFLED_RUN == 0))[1:])
        return np.concatenate([runs[index] for index in rng.permutation(len(runs))])


def minibatches(
    inputs: Inputs, arrays: Sequence[Array], epochs: int, size: int, rng: np.random.Generator
) -> Iterator[list[Any]]:
    """The same rows of the inputs and of each array."""
    for _ in range(epochs):
        order = inputs.shuffled(rng)
        shuffled = [each[order] for each in (inputs, *arrays)]
        for first in range(0, len(order), size):
            yield [each[first : first + size] for each in shuffled]


StateDict = dict[str, np.ndarray]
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

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Network(Protocol):
    # Whether a job on this network is cheap to hand to a worker, which may have no torch.
    is_portable: bool
    # Whether a job on it may run in a thread, beside work on another network.
    suits_threads: bool
    # Whether its snapshots stay on a device, which only this process uses.
    acts_on_device: bool

    def array(self, values: np.ndarray) -> Array:
        """The values as the kind of array that this network takes, with floats as float32."""

    def get_weights(self) -> Array:
        """A flat copy."""

    def set_weights(self, parameters: Array) -> None: ...

    def forward(self, inputs: Inputs, parameters: Array = None) -> Array:
        """The outputs, at other parameters if they are given. Changes nothing."""

    def linearize(self, inputs: Inputs) -> Linearization: ...

    def adam(self) -> Optimizer: ...

    def snapshot(self, read: Read) -> PolicyFunction:
        """A frozen copy for an actor."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class ReplayNetwork(Network, Protocol):
    """With what target networks and a critic of actions need."""

    def linearize_in_inputs(self, inputs: Inputs) -> InputLinearization: ...

    def copy(self) -> Self: ...

    def follow(self, leader: Self, share: float) -> None:
        """Move the parameters that share of the way to the leader's."""


def in_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values
