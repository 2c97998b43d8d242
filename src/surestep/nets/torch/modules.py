"""The built-in network as a torch module: a torso, hidden layers, a recurrent layer and a head.

The attributes that hold submodules give the weights their names in an agent file.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.network import Inputs
from surestep.nets.normalizer import STEPS_PER_STD
from surestep.nets.spec import MLPShape, NetworkSpec, orthogonal
from surestep.nets.torch.convolutions import Convolutions
from surestep.spaces.observations import Leaf, ObservationCodec, OneHot, Pixels
from surestep.spaces.tree import assemble

# Recurrent units start with time scales spread up to this many steps (Tallec and Ollivier 2018).
# With the usual zero biases, a state halves at every step, and a distant cue gives no gradient.
LONGEST_INITIAL_TIME_SCALE = 50
_ACTIVATIONS = {"tanh": torch.tanh, "softsign": nn.functional.softsign, "relu": torch.relu}


class FreeOutputs(nn.Module):
    """A module whose last outputs are weights of their own, such as a Gaussian's log-stds."""

    def __init__(self, values: np.ndarray, is_fixed: bool) -> None:
        super().__init__()
        self.free = nn.Parameter(torch.tensor(values, dtype=torch.float32))
        self.free_is_fixed = is_fixed

    def with_free(self, outputs: Tensor) -> Tensor:
        """Append the free outputs to each row."""
        if not len(self.free):
            return outputs
        free = self.free.detach() if self.free_is_fixed else self.free
        return torch.cat([outputs, free.expand(outputs.shape[0], -1)], 1)


class Net(FreeOutputs):
    """The network that a `NetworkSpec` describes. The last `extra_inputs` bypass the torso."""

    def __init__(
        self,
        shape: MLPShape,
        torso: nn.Module | None,
        memory: "RecurrentLayer | None",
        extra_inputs: int,
    ) -> None:
        super().__init__(np.zeros(shape.free), shape.free_is_fixed)
        weights = [each for each in shape.parameter_shapes().values() if len(each) == 2]
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for outputs, inputs in weights)
        self.torso, self.memory = torso, memory
        self.extra_inputs, self.shape = extra_inputs, shape

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Return the outputs [batch, outputs], and any next states [batch, state_size]."""
        features, states = inputs.vectors, None
        if self.torso is not None:
            features = self.torso(inputs).reshape(inputs.rows, -1)
            if self.extra_inputs:
                features = torch.cat([features, inputs.vectors[:, -self.extra_inputs :]], 1)
        *hidden, head = self.layers
        shown = None
        for number, layer in enumerate(hidden, 1):
            features = _ACTIVATIONS[self.shape.activation](layer(features))
            shown = features if number == self.shape.shown_layer else shown
        if self.memory is not None:
            states = self.memory(features, inputs.states, inputs.follows)
            # The head also sees the present directly, so reacting is as easy as without memory.
            features = torch.cat([features, states[:, : self.memory.size]], 1)
        outputs = self.with_free(head(features))
        return outputs if shown is None else torch.cat([shown, outputs], 1), states


class RecurrentLayer(nn.Module):
    """A GRU or an LSTM over the steps of a batch. A state is h, and for an LSTM then c.

    It loops over cells, because the whole-sequence kernels of cuDNN and oneDNN have no second
    derivative, and the Fisher product takes one.
    """

    def __init__(self, kind: str, inputs: int, size: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.size = size
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(inputs, size)
        gates = 3 if kind == "gru" else 4
        bias = np.zeros((gates, size))
        bias[1] = np.log(rng.uniform(1, LONGEST_INITIAL_TIME_SCALE, size))  # the gate that keeps
        if kind == "lstm":
            bias[0] = -bias[1]
        state = {"bias_ih": bias.ravel(), "bias_hh": 0 * bias.ravel()}
        for name, width in (("weight_ih", inputs), ("weight_hh", size)):
            state[name] = np.vstack([orthogonal(rng, (size, width)) for _ in range(gates)])
        self.cell.load_state_dict({name: torch.tensor(array) for name, array in state.items()})

    def forward(self, features: Tensor, states: Tensor, follows: np.ndarray | None) -> Tensor:
        """Return the state after each step. `states` and `follows` are as in `Inputs`."""
        if follows is None:
            return self._step(features, states)
        # Steps are ordered by their time within a run, longest run first. The runs that are still
        # going on are then always the first rows.
        starts = np.flatnonzero(~follows)
        lengths = np.diff(starts, append=len(follows))
        times = np.arange(len(follows)) - np.repeat(starts, lengths)
        order = np.lexsort((-np.repeat(lengths, lengths), times))
        # The indices are put on the device, or every derivative would wait for their copy.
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


class ImageTorso(nn.Module):
    """Convolutions for each image, whose features stand beside the rest of the observation."""

    def __init__(
        self, codec: ObservationCodec, cnn: str, rng: np.random.Generator, fast_derivatives: bool
    ) -> None:
        super().__init__()
        self.codec = codec
        images = [leaf.image for leaf in codec.leaves if leaf.image]
        # The file format has this attribute's name.
        self.pictures = nn.ModuleList(Convolutions(x, cnn, rng, fast_derivatives) for x in images)

    def forward(self, inputs: Inputs) -> Tensor:
        features, stacks = [], iter(self.pictures)
        for leaf in self.codec.leaves:
            values = _leaf_tensor(self.codec, leaf, inputs)
            if image := leaf.image:
                values = values.movedim(-1, -3) if image.channels_last else values
                values = values.reshape(inputs.rows, -1, image.height, image.width)
                values = next(stacks)(values)
            features.append(values.reshape(inputs.rows, -1))
        return torch.cat(features, 1)


def built_module(
    spec: NetworkSpec, user_torso: Any, rng: np.random.Generator, fast_derivatives: bool = False
) -> Net:
    """Build a spec's module with its first weights. `user_torso` is a `UserModule` or None."""
    shape = spec.shape(user_torso.feature_count() if user_torso else None)
    weights = shape.initial_state(rng, spec.last_gain, spec.initial_outputs)
    with torch.random.fork_rng(devices=[]):  # the caller's random state is not ours to use
        torso, memory = user_torso, None
        if user_torso is None and spec.observations.has_images:
            torso = ImageTorso(spec.observations, spec.cnn, rng, fast_derivatives)
        if spec.memory_size:
            memory = RecurrentLayer(spec.memory, shape.widths[-2], spec.memory_size, rng)
        net = Net(shape, torso, memory, spec.extra_inputs).float()  # whatever the default dtype is
    net.load_state_dict({name: torch.tensor(each) for name, each in weights.items()}, strict=False)
    return net


def shaped_like_the_space(codec: ObservationCodec, inputs: Inputs) -> Any:
    """Return the inputs as float tensors, in the dicts, tuples and shapes of their space."""
    parts = {leaf.path: _leaf_tensor(codec, leaf, inputs) for leaf in codec.leaves}
    return assemble(codec.space, parts)


def _leaf_tensor(codec: ObservationCodec, leaf: Leaf, inputs: Inputs) -> Tensor:
    if isinstance(leaf, Pixels):
        first = 4 * (leaf.columns.start - codec.numbers)
        unit = STEPS_PER_STD if inputs.pixels.dtype == torch.int8 else leaf.brightest
        values = inputs.pixels[:, first : first + leaf.count].float().mul_(1 / unit)
    else:
        values = inputs.vectors[:, leaf.columns].clone()  # a user's module may change it in place
    return values if isinstance(leaf, OneHot) else values.reshape(inputs.rows, *leaf.shape)
