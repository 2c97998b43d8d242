"""Passes over pictures in chunks of rows, so that their activations take bounded memory.

Chunks depend on the rows alone and are summed in order, so threads do not change any bit.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.nets.inputs import Inputs
from surestep.nets.network import Linearization

# In pixels. A chunk is about 128 stacks of four 84x84 frames, and at most MAX_ROWS rows.
CHUNK_PIXELS, MAX_ROWS = 3_700_000, 128
GPU_FACTOR = 4
# Graphs cost some 16 bytes a pixel. Those of further chunks are built anew for each product.
KEPT_PIXELS = 16_000_000

Map = Callable[..., list[Any]]


def chunks_of(inputs: Inputs, on_cpu: bool) -> list[slice]:
    """A policy with memory is cut only between its sequences."""
    rows = max(1, min(MAX_ROWS, CHUNK_PIXELS // _width(inputs))) * (1 if on_cpu else GPU_FACTOR)
    edges = np.arange(0, len(inputs), rows)
    if inputs.follows is not None:
        starts = np.flatnonzero(~inputs.follows)
        edges = np.unique(starts[np.searchsorted(starts, edges, "right") - 1])
    return list(itertools.starmap(slice, itertools.pairwise([*edges.tolist(), len(inputs)])))


def _width(inputs: Inputs) -> int:
    return inputs.vectors.shape[1] + (0 if inputs.pixels is None else inputs.pixels.shape[1])


class ChunkedLinearization:
    """It is valid while the network's parameters stay as they are."""

    def __init__(
        self,
        linearize: Callable[[Inputs], Linearization],
        inputs: Inputs,
        chunks: list[slice],
        each: Map,
    ) -> None:
        self._linearize, self._inputs, self._each = linearize, inputs, each
        self._chunks = chunks
        self._kept: dict[int, Linearization] = {}
        self.outputs = torch.cat(each(lambda rows: self._part(rows).outputs, self._chunks))

    def jvp(self, vector: Tensor) -> Tensor:
        return torch.cat(self._each(lambda rows: self._part(rows).jvp(vector), self._chunks))

    def vjp(self, cotangent: Tensor) -> Tensor:
        return self._sum(lambda rows: self._part(rows).vjp(cotangent[rows]))

    def _sum(self, term: Callable[[slice], Tensor]) -> Tensor:
        total: Any = 0
        for first in range(0, len(self._chunks), 16):  # each term is as large as the network
            total = sum(self._each(term, self._chunks[first : first + 16]), total)
        return total

    def _part(self, rows: slice) -> Linearization:
        part = self._kept.get(rows.start) or self._linearize(self._inputs[rows])
        if rows.stop * _width(self._inputs) <= KEPT_PIXELS:
            self._kept[rows.start] = part
        return part
