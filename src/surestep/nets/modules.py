"""The built-in network as a torch module: a torso, hidden layers, a memory and a linear head."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.inputs import Inputs
from surestep.nets.memory import Memory
from surestep.nets.shapes import MLPShape
from surestep.nets.torsos import PictureTorso

if TYPE_CHECKING:
    from surestep.nets.own_networks import OwnModule
    from surestep.nets.workshop import Design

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
    def __init__(self, shape: MLPShape, torso: nn.Module | None, memory: Memory | None) -> None:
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


def built_module(design: "Design", own: "OwnModule | None", stream: np.random.Generator) -> Net:
    shape = design.shape(own.feature_count() if own else None)
    weights = shape.initial_state(stream, design.last_gain, design.first_outputs)
    with torch.random.fork_rng(devices=[]):  # the caller's random state is not ours to use
        torso: nn.Module | None = own
        if own is None and design.observations.has_pictures:
            torso = PictureTorso(design.observations, design.cnn, stream)
        memory = None
        if design.memory_size:
            memory = Memory(design.memory, shape.widths[-2], design.memory_size, stream)
        net = Net(shape, torso, memory)
    net.float().extra_inputs = design.extra_inputs  # whatever torch's default dtype is
    net.is_built_in = own is None
    net.load_state_dict({name: torch.tensor(each) for name, each in weights.items()}, strict=False)
    return net
