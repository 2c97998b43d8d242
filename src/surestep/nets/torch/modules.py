"""A GRU or an LSTM over the rows of a batch.

It loops over cells, because cuDNN's and oneDNN's whole-sequence kernels have no second
derivative, and the Fisher product takes one.

Inputs as tensors in the shape of their space, and the built-in torso for pictures.

The built-in network as a torch module: a torso, hidden layers, a memory and a linear head.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.network import Inputs
from surestep.nets.normalizer import STEPS_PER_STD
from surestep.nets.spec import MLPShape, orthogonal
from surestep.nets.torch.convolutions import Convolutions
from surestep.spaces.observations import Leaf, ObservationCodec, OneHot, Pixels
from surestep.spaces.tree import assemble

if TYPE_CHECKING:
    from surestep.nets.factory import NetworkSpec
    from surestep.nets.torch.user_modules import UserModule

# Units start with time scales spread up to this many steps (Tallec and Ollivier 2018).
# With the usual zero biases, a state halves at every step, and a distant cue gives no gradient.
LONGEST_FIRST_MEMORY = 50


class RecurrentLayer(nn.Module):
    """A state is the output h, and for an LSTM then the cell c."""

    def __init__(self, kind: str, inputs: int, size: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.size = size
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(inputs, size)
        gates = 3 if kind == "gru" else 4
        bias = np.zeros((gates, size))
        bias[1] = np.log(rng.uniform(1, LONGEST_FIRST_MEMORY, size))  # the gate that keeps
        if kind == "lstm":
            bias[0] = -bias[1]
        state = {"bias_ih": bias.ravel(), "bias_hh": 0 * bias.ravel()}
        for name, width in (("weight_ih", inputs), ("weight_hh", size)):
            state[name] = np.vstack([orthogonal(rng, (size, width)) for _ in range(gates)])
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


def leaf_tensor(codec: ObservationCodec, leaf: Leaf, inputs: Inputs) -> Tensor:
    if isinstance(leaf, Pixels):
        first = 4 * (leaf.columns.start - codec.numbers)
        unit = STEPS_PER_STD if inputs.pixels.dtype == torch.int8 else leaf.brightest
        values = inputs.pixels[:, first : first + leaf.count].float().mul_(1 / unit)
    else:
        # A copy, since a user's module may change it in place.
        values = inputs.vectors[:, leaf.columns].clone()
    return values if isinstance(leaf, OneHot) else values.reshape(inputs.rows, *leaf.shape)


def shaped_like_the_space(codec: ObservationCodec, inputs: Inputs) -> Any:
    parts = {leaf.path: leaf_tensor(codec, leaf, inputs) for leaf in codec.leaves}
    return assemble(codec.space, parts)


class ImageTorso(nn.Module):
    """Convolutions for each picture, beside whatever else the observation holds."""

    def __init__(self, codec: ObservationCodec, cnn: str, rng: np.random.Generator) -> None:
        super().__init__()
        self.codec = codec
        pictures = [leaf.image for leaf in codec.leaves if leaf.image]
        self.pictures = nn.ModuleList(Convolutions(image, cnn, rng) for image in pictures)

    def forward(self, inputs: Inputs) -> Tensor:
        features, stacks = [], iter(self.pictures)
        for leaf in self.codec.leaves:
            values = leaf_tensor(self.codec, leaf, inputs)
            if image := leaf.image:
                values = values.movedim(-1, -3) if image.channels_last else values
                values = values.reshape(inputs.rows, -1, image.height, image.width)
                values = next(stacks)(values)
            features.append(values.reshape(inputs.rows, -1))
        return torch.cat(features, 1)


_ACTIVATIONS = {"tanh": torch.tanh, "softsign": nn.functional.softsign, "relu": torch.relu}


class FreeOutputs(nn.Module):
    """A module whose last outputs are parameters. `forward` gives outputs and next states."""

    is_built_in = False

    def __init__(self, values: np.ndarray, is_fixed: bool) -> None:
        super().__init__()
        self.free = nn.Parameter(torch.tensor(values, dtype=torch.float32))
        self.free_is_fixed = is_fixed

    def with_free(self, outputs: Tensor) -> Tensor:
        if not len(self.free):
            return outputs
        free = self.free.detach() if self.free_is_fixed else self.free
        return torch.cat([outputs, free.expand(outputs.shape[0], -1)], 1)


class Net(FreeOutputs):
    def __init__(
        self, shape: MLPShape, torso: nn.Module | None, memory: RecurrentLayer | None
    ) -> None:
        super().__init__(np.zeros(shape.free), shape.free_is_fixed)
        weights = [each for each in shape.parameter_shapes().values() if len(each) == 2]
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for outputs, inputs in weights)
        self.torso, self.memory = torso, memory
        self.extra_inputs, self.shape = 0, shape

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        features, states = inputs.vectors, None
        if self.torso is not None:
            features = self.torso(inputs).reshape(inputs.rows, -1)
            if self.extra_inputs:
                features = torch.cat([features, inputs.vectors[:, -self.extra_inputs :]], 1)
        *hidden, last = self.layers
        shown = None
        for number, layer in enumerate(hidden, 1):
            features = _ACTIVATIONS[self.shape.activation](layer(features))
            shown = features if number == self.shape.shown_layer else shown
        if self.memory is not None:
            states = self.memory(features, inputs.states, inputs.follows)
            # The head also sees the present directly, so reacting is as easy as without memory.
            features = torch.cat([features, states[:, : self.memory.size]], 1)
        outputs = self.with_free(last(features))
        return outputs if shown is None else torch.cat([shown, outputs], 1), states


def built_module(spec: "NetworkSpec", own: "UserModule | None", rng: np.random.Generator) -> Net:
    shape = spec.shape(own.feature_count() if own else None)
    weights = shape.initial_state(rng, spec.last_gain, spec.first_outputs)
    with torch.random.fork_rng(devices=[]):  # the caller's random state is not ours to use
        torso: nn.Module | None = own
        if own is None and spec.observations.has_images:
            torso = ImageTorso(spec.observations, spec.cnn, rng)
        memory = None
        if spec.memory_size:
            memory = RecurrentLayer(spec.memory, shape.widths[-2], spec.memory_size, rng)
        net = Net(shape, torso, memory)
    net.float().extra_inputs = spec.extra_inputs  # whatever torch's default dtype is
    net.is_built_in = own is None
    net.load_state_dict({name: torch.tensor(each) for name, each in weights.items()}, strict=False)
    return net
