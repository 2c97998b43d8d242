"""A frozen torch module as an actor's way to think."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from surestep.maths.arrays import to_numpy
from surestep.nets.network import Inputs, Read

if TYPE_CHECKING:
    from surestep.nets.torch.network import TorchNetwork


class CPUInference:
    """Inference on a CPU. Kernels depend on a batch's shape and on a row's place in it.

    So copy number i is always row i % tile of a whole tile, whichever worker it is in.
    """

    def __init__(self, module: nn.Module, read: Read, tile: int) -> None:
        self._module, self._read, self._tile = module, read, tile

    @torch.no_grad()
    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        vectors, pixels = self._read(observations)
        tile, start = (len(states), 0) if first is None else (self._tile, first % self._tile)
        own = slice(start, start + len(states))

        def padded(rows: np.ndarray) -> np.ndarray:
            tiles = np.zeros((-(-own.stop // tile) * tile, rows.shape[1]), rows.dtype)
            tiles[own] = rows
            return tiles

        inputs = Inputs(vectors, pixels, states if states.size else None).converted(padded)
        results = [
            # Fresh tensors, because alignment may also change the last bits.
            self._module(inputs[row : row + tile].converted(torch.tensor))
            for row in range(0, len(inputs), tile)
        ]
        outputs, next_states = zip(*results, strict=True)
        if states.size:
            states = torch.cat(next_states).numpy()[own]
        return torch.cat(outputs).numpy()[own], states


class DeviceInference:
    """Inference for all rows in one pass."""

    def __init__(self, module: nn.Module, read: Read, network: "TorchNetwork") -> None:
        self._module, self._read, self._network = module, read, network

    @torch.no_grad()
    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        inputs = Inputs(*self._read(observations), states if states.size else None)
        with self._network.exact_kernels():
            outputs, next_states = self._module(inputs.converted(self._network.array))
        return to_numpy(outputs), to_numpy(next_states) if states.size else states
