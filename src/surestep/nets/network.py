"""The interface between learners and networks, which the NumPy and the torch back end both offer.

A network is a function of `Inputs` and of one flat vector of weights. A learner needs its outputs,
and products with their Jacobian J in the weights: J v (`jvp`) and J' u (`vjp`). Whether the
arrays are NumPy's or torch's is hidden behind this interface.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol, Self

import numpy as np

from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import MASKED
from surestep.nets.actor import PolicyFunction

# For a recurrent policy, shuffling keeps this many consecutive steps together.
SHUFFLED_RUN = 128

StateDict = dict[str, np.ndarray]
# Maps flat observations to their standardised numbers and their pixels. See `FrozenNormalizer`.
Read = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]
# Where work on a network may run beside other work: in another process, which may have no torch;
# in another thread; or nowhere.
Concurrency = Literal["process", "thread", "none"]


class Inputs:
    """Steps as a network takes them. Any selection of them is a valid minibatch.

    Attributes:
        vectors: [batch, numbers], the standardised numbers of the observations.
        pixels: [batch, bytes], those of any images.
        states: [batch, state_size], for a recurrent policy.
        invalid: [batch, outputs], True at the logits that an action mask rules out.
        follows: [batch], True where a step takes its recurrent state from the step before it.
            The other steps start from their entry of `states`.
    """

    def __init__(
        self,
        vectors: Array,
        pixels: Array = None,
        states: Array = None,
        invalid: Array = None,
        follows: np.ndarray | None = None,
    ) -> None:
        self.vectors, self.pixels, self.invalid = vectors, pixels, invalid
        self.states, self.follows = states, follows

    @property
    def rows(self) -> int:
        """The batch size. Unlike `len`, it stays a free dimension in an exported graph."""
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
        """Return the inputs with a function applied to each array that a network reads."""
        return Inputs(
            convert(self.vectors),
            None if self.pixels is None else convert(self.pixels),
            None if self.states is None else convert(self.states),
            None if self.invalid is None else convert(self.invalid),
            self.follows,
        )

    def extended(self, columns: Array) -> "Inputs":
        """Return a critic's inputs: the observation with further numbers, such as an action."""
        return Inputs(namespace(columns).concatenate([self.vectors, columns], 1), self.pixels)

    def masked(self, outputs: Array) -> Array:
        """Apply the action masks. No derivative needs them, as a masked probability stays 0."""
        if self.invalid is None:
            return outputs
        return namespace(outputs).where(self.invalid, MASKED, outputs)

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Return the steps' indices in a random order, in runs if the policy is recurrent."""
        if self.follows is None:
            return rng.permutation(len(self))
        rows = np.arange(len(self))
        runs = np.split(rows, np.flatnonzero(~self.follows | (rows % SHUFFLED_RUN == 0))[1:])
        return np.concatenate([runs[index] for index in rng.permutation(len(runs))])


class Linearization(Protocol):
    """A network's outputs [batch, outputs] at fixed inputs, and their Jacobian J in the weights."""

    @property
    def outputs(self) -> Array: ...

    def jvp(self, vector: Array) -> Array:
        """Return J v [batch, outputs]: how the outputs move along a direction v [weights]."""

    def vjp(self, cotangent: Array) -> Array:
        """Return J' u [weights]: the gradient of a loss whose gradient at the outputs is u."""


class InputLinearization(Linearization, Protocol):
    """A linearization in the inputs too, for a critic that takes actions."""

    def input_vjp(self, cotangent: Array, columns: slice) -> Array:
        """Return the same loss's gradient in those columns of the input vectors."""


class Optimizer(Protocol):
    """Adam, on one network's flat weights."""

    def step(self, gradient: Array, learning_rate: float, weight_decay: float = 0.0) -> None:
        """Move the weights against a gradient. The decay is AdamW's, and spares the log-stds."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class Network(Protocol):
    """A function of `Inputs` and of flat weights.

    `acts_on_device` says that its snapshots stay on a GPU, which only this process uses.
    """

    concurrency: Concurrency
    acts_on_device: bool

    def array(self, values: np.ndarray) -> Array:
        """Return the values as this network's kind of array, with floats as float32."""

    def get_weights(self) -> Array:
        """Return a flat copy of the weights."""

    def set_weights(self, weights: Array) -> None: ...

    def forward(self, inputs: Inputs, weights: Array = None) -> Array:
        """Return the outputs, at other weights if they are given. Changes nothing."""

    def linearize(self, inputs: Inputs) -> Linearization: ...

    def adam(self) -> Optimizer: ...

    def snapshot(self, read: Read, on_cpu: bool = False) -> PolicyFunction:
        """Return a frozen copy for an actor. With `on_cpu`, it can be sent to another machine."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class OffPolicyNetwork(Network, Protocol):
    """A network with what target networks and a critic of actions need."""

    def linearize_in_inputs(self, inputs: Inputs) -> InputLinearization: ...

    def copy(self) -> Self: ...

    def polyak_update(self, source: Self, tau: float) -> None:
        """Set weights = (1 - tau) weights + tau source's weights."""


def minibatches(
    inputs: Inputs, arrays: Sequence[Array], epochs: int, size: int, rng: np.random.Generator
) -> Iterator[list[Any]]:
    """Yield the same shuffled steps of the inputs and of each array, for some passes over them."""
    for _ in range(epochs):
        order = inputs.shuffled(rng)
        shuffled = [each[order] for each in (inputs, *arrays)]
        for first in range(0, len(order), size):
            yield [each[first : first + size] for each in shuffled]


def in_float32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values


def with_autograd() -> AbstractContextManager[object]:
    """Return a context that leaves torch.inference_mode(), which a user's loop may run under."""
    torch = sys.modules.get("torch")
    is_off = torch is not None and torch.is_inference_mode_enabled()
    return sys.modules["torch"].inference_mode(False) if is_off else nullcontext()
