"""The plain path: any torch module, differentiated by autograd."""

import copy
import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from surestep.maths.arrays import to_numpy
from surestep.nets.network import MLPShape, State


class TorchMLP(nn.Module):
    def __init__(self, shape: MLPShape) -> None:
        super().__init__()
        self.free = nn.Parameter(torch.zeros(shape.free))
        with torch.random.fork_rng(devices=[]):  # the caller's random state is not ours to use
            self.layers = nn.ModuleList(
                itertools.starmap(nn.Linear, itertools.pairwise(shape.widths))
            )

    def forward(self, inputs: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            inputs = torch.tanh(layer(inputs))
        return torch.cat([last(inputs), self.free.expand(len(inputs), -1)], dim=1)


class AutogradNetwork:
    is_portable = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module.float()
        self.tensors = dict(module.named_parameters())

    def split(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([tensor.numel() for tensor in self.tensors.values()])
        return list(map(Tensor.view_as, pieces, self.tensors.values()))

    def array(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32)

    def parameters(self) -> Tensor:
        return _flatten(list(self.tensors.values())).detach()

    @torch.no_grad()
    def set_parameters(self, parameters: Tensor) -> None:
        for tensor, values in zip(self.tensors.values(), self.split(parameters), strict=True):
            tensor.copy_(values)

    @torch.no_grad()
    def forward(self, inputs: Tensor, parameters: Tensor | None = None) -> Tensor:
        if parameters is None:
            return self.module(inputs)
        others = dict(zip(self.tensors, self.split(parameters.clone()), strict=True))
        return torch.func.functional_call(self.module, others, inputs)

    def linearize(self, inputs: Tensor) -> "AutogradLinearization":
        return AutogradLinearization(self, inputs)

    def adam(self) -> "TorchAdam":
        return TorchAdam(self)

    def snapshot(self) -> "TorchRows":
        return TorchRows(copy.deepcopy(self.module))

    def state(self) -> State:
        return {name: to_numpy(value).copy() for name, value in self.module.state_dict().items()}

    def load_state(self, state: State) -> None:
        self.module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})


class AutogradLinearization:
    @torch.enable_grad()
    def __init__(self, network: AutogradNetwork, inputs: Tensor) -> None:
        self._tensors = list(network.tensors.values())
        self._outputs = network.module(inputs)
        self.outputs = self._outputs.detach()

    def vjp(self, cotangent: Tensor) -> Tensor:
        return self._pull_back(cotangent, create_graph=False)

    def jvp(self, vector: Tensor) -> Tensor:
        # J'u is linear in u, so its own gradient along v is J v.
        cotangent, pulled_back = self._transposed
        return torch.autograd.grad(pulled_back, cotangent, vector, retain_graph=True)[0]

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        with torch.enable_grad():
            return cotangent, self._pull_back(cotangent, create_graph=True)

    def _pull_back(self, cotangent: Tensor, create_graph: bool) -> Tensor:
        gradients = torch.autograd.grad(
            self._outputs, self._tensors, cotangent, retain_graph=True, create_graph=create_graph
        )
        return _flatten(gradients)


class TorchRows:
    """Inference for an actor, a row at a time: a batch's size would change the last bits."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @torch.no_grad()
    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return torch.cat([self._module(torch.tensor(row[None])) for row in rows]).numpy()


class TorchAdam:
    _MOMENTS = (("mean", "exp_avg"), ("square", "exp_avg_sq"))

    def __init__(self, network: AutogradNetwork) -> None:
        self._network = network
        self._tensors = list(network.tensors.values())
        self._adam = torch.optim.Adam(self._tensors)
        zeros = np.zeros(len(network.parameters()), np.float32)
        self.load_state({"steps": np.array(0), "mean": zeros, "square": zeros})

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        for tensor, piece in zip(self._tensors, self._network.split(gradient), strict=True):
            tensor.grad = piece
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()

    def state(self) -> State:
        entries = [self._adam.state[tensor] for tensor in self._tensors]
        state = {"steps": np.array(int(entries[0]["step"]), np.int64)}
        for ours, theirs in self._MOMENTS:
            state[ours] = to_numpy(_flatten([entry[theirs] for entry in entries]))
        return state

    def load_state(self, state: State) -> None:
        for tensor in self._tensors:
            self._adam.state[tensor]["step"] = torch.tensor(float(state["steps"]))
        for ours, theirs in self._MOMENTS:
            pieces = self._network.split(self._network.array(state[ours]))
            for tensor, piece in zip(self._tensors, pieces, strict=True):
                self._adam.state[tensor][theirs] = piece


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
