"""A GRU or an LSTM over the rows of a batch.

It loops over cells, because cuDNN's and oneDNN's whole-sequence kernels have no second
derivative, and the Fisher product takes one.
"""

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.shapes import orthogonal

# Units start with time scales spread up to this many steps (Tallec and Ollivier 2018).
# With the usual zero biases, a state halves at every step, and a distant cue gives no gradient.
LONGEST_FIRST_MEMORY = 50


class Memory(nn.Module):
    """A state is the output h, and for an LSTM then the cell c."""

    def __init__(self, kind: str, inputs: int, size: int, stream: np.random.Generator) -> None:
        super().__init__()
        self.size = size
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(inputs, size)
        gates = 3 if kind == "gru" else 4
        bias = np.zeros((gates, size))
        bias[1] = np.log(stream.uniform(1, LONGEST_FIRST_MEMORY, size))  # the gate that keeps
        if kind == "lstm":
            bias[0] = -bias[1]
        state = {"bias_ih": bias.ravel(), "bias_hh": 0 * bias.ravel()}
        for name, width in (("weight_ih", inputs), ("weight_hh", size)):
            state[name] = np.vstack([orthogonal(stream, (size, width)) for _ in range(gates)])
        self.cell.load_state_dict({name: torch.tensor(array) for name, array in state.items()})

    def forward(self, features: Tensor, states: Tensor, follows: np.ndarray | None) -> Tensor:
        """The state after each row."""
        if follows is None:
            return self._step(features, states)
        # Longest first and then by time, so that the sequences still running are always the first.
        starts = np.flatnonzero(~follows)
        lengths = np.diff(starts, append=len(follows))
        times = np.arange(len(follows)) - np.repeat(starts, lengths)
        order = np.lexsort((-np.repeat(lengths, lengths), times))
        # On the device, or every derivative would wait for them to be copied there.
        there, back = torch.tensor(np.stack([order, np.argsort(order)]), device=features.device)
        state, after = states.index_select(0, there[: len(starts)]), []
        for step in features.index_select(0, there).split(np.bincount(times).tolist()):
            state = self._step(step, state if len(state) == len(step) else state[: len(step)])
            after.append(state)
        return torch.cat(after).index_select(0, back)

    def _step(self, features: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(features, state)
        return torch.cat(self.cell(features, state.chunk(2, 1)), 1)
