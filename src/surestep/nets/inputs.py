"""Rows of a batch as networks take them, and minibatches of those rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import MASKED

# Shuffling keeps this many consecutive steps together for a policy with memory.
SHUFFLED_RUN = 128


class Inputs:
    def __init__(
        self,
        vectors: Array,
        pixels: Array = None,
        states: Array = None,
        blocked: Array = None,
        follows: np.ndarray | None = None,
    ) -> None:
        self.vectors, self.pixels = vectors, pixels  # standardised numbers, and bytes
        self.blocked = blocked  # True at the outputs that a mask rules out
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
            None if self.blocked is None else convert(self.blocked),
            self.follows,
        )

    def extended(self, columns: Array) -> "Inputs":
        """For a critic: the observation with further numbers after it."""
        return Inputs(namespace(columns).concatenate([self.vectors, columns], 1), self.pixels)

    def masked(self, outputs: Array) -> Array:
        """No derivative needs a mask: a masked option's probability is 0, and stays 0."""
        if self.blocked is None:
            return outputs
        return namespace(outputs).where(self.blocked, MASKED, outputs)

    def shuffled(self, stream: np.random.Generator) -> np.ndarray:
        if self.follows is None:
            return stream.permutation(len(self))
        rows = np.arange(len(self))
        runs = np.split(rows, np.flatnonzero(~self.follows | (rows % SHUFFLED_RUN == 0))[1:])
        return np.concatenate([runs[index] for index in stream.permutation(len(runs))])


def minibatches(
    inputs: Inputs, arrays: Sequence[Array], epochs: int, size: int, stream: np.random.Generator
) -> Iterator[list[Any]]:
    """The same rows of the inputs and of each array."""
    for _ in range(epochs):
        order = inputs.shuffled(stream)
        shuffled = [each[order] for each in (inputs, *arrays)]
        for first in range(0, len(order), size):
            yield [each[first : first + size] for each in shuffled]
