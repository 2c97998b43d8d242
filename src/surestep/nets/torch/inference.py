"""Frozen torch modules as the policy functions of actors, on the CPU or on a device."""

from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from torch import nn

from surestep.maths.arrays import to_numpy
from surestep.nets.network import Inputs, Read


class DeviceNetwork(Protocol):
    """What `DeviceInference` needs of the network whose module it runs."""

    def array(self, values: np.ndarray) -> torch.Tensor:
        """Return the values as a tensor on the network's device."""

    def exact_kernels(self) -> AbstractContextManager[None]:
        """Return a context in which torch uses the same kernels as it does in training."""


class CPUInference:
    """Runs a frozen module on the CPU, with results that do not depend on the number of workers.

    The last bits of a kernel's result depend on the batch's shape, and on a sample's position in
    the batch. So the module always gets whole tiles of `tile` samples, padded with zeros, and
    environment number i always has position i % tile, whichever worker holds that environment.
    """

    def __init__(self, module: nn.Module, read: Read, tile: int) -> None:
        self._module, self._read, self._tile = module, read, tile

    @torch.no_grad()
    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs [batch, output_size] and the next states [batch, state_size].

        `first` is the index of the batch's first environment among all environments. It is None for
        a batch that is not split among workers, which then runs as a single tile.
        """
        vectors, pixels = self._read(observations)
        tile, start = (len(states), 0) if first is None else (self._tile, first % self._tile)
        used = slice(start, start + len(states))

        def padded(rows: np.ndarray) -> np.ndarray:
            tiles = np.zeros((-(-used.stop // tile) * tile, rows.shape[1]), rows.dtype)
            tiles[used] = rows
            return tiles

        inputs = Inputs(vectors, pixels, states if states.size else None).converted(padded)
        results = [
            # Fresh tensors, because alignment may also change the last bits.
            self._module(inputs[row : row + tile].converted(torch.tensor))
            for row in range(0, len(inputs), tile)
        ]
        outputs, next_states = zip(*results, strict=True)
        if states.size:
            states = torch.cat(next_states).numpy()[used]
        return torch.cat(outputs).numpy()[used], states


class DeviceInference:
    """Runs a frozen module on the learner's device, on all environments in one pass."""

    def __init__(self, module: nn.Module, read: Read, network: DeviceNetwork) -> None:
        self._module, self._read, self._network = module, read, network

    @torch.no_grad()
    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs [batch, output_size] and the next states [batch, state_size]."""
        inputs = Inputs(*self._read(observations), states if states.size else None)
        with self._network.exact_kernels():
            outputs, next_states = self._module(inputs.converted(self._network.array))
        return to_numpy(outputs), to_numpy(next_states) if states.size else states
