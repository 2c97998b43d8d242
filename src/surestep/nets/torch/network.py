"""The plain path: any torch module on any device, differentiated by autograd.

Passes over pictures in chunks of rows, so that their activations take bounded memory.

Chunks depend on the rows alone and are summed in order, so threads do not change any bit.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from surestep.errors import InputError, summary
from surestep.maths.arrays import to_numpy
from surestep.maths.torch_policy import assign, flat_gradient, flatten, pieces
from surestep.nets.actor import PolicyFunction
from surestep.nets.network import Inputs, Linearization, Read, StateDict, in_float32
from surestep.nets.numpy.mlp import NumpyMLP
from surestep.nets.spec import MLPShape
from surestep.nets.torch.inference import CPUInference, DeviceInference
from surestep.util.machine import on_all_cores

# From this many parameters on, a device acts faster than the workers' own cores.
LARGE_NETWORK = 250_000
TILE = 8


class TorchNetwork:
    """`module` maps Inputs to outputs and next states. `twin` is the fused MLP that equals it."""

    is_portable = False

    def __init__(
        self,
        module: nn.Module,
        device: str,
        sees_images: bool,
        twin: MLPShape | None = None,
        is_tuned_cnn: bool = False,
    ) -> None:
        try:
            # Copied now: once a module has kept a tensor of a graph, it can no longer be copied.
            self._blank = copy.deepcopy(module)
        except Exception as error:
            raise InputError(f"The network cannot be copied for acting: {summary(error)}") from None
        self.module, self.device = module.to(device), torch.device(device)
        self.tensors: list[Tensor] = [each for each in module.parameters() if each.requires_grad]
        is_large = sees_images or sum(map(Tensor.numel, module.parameters())) >= LARGE_NETWORK
        self.acts_on_device = is_large and device != "cpu"
        self._twin, self._tile = twin, 1 if sees_images and not is_tuned_cnn else TILE
        self._is_chunked, self.suits_threads = sees_images, is_tuned_cnn and device == "cpu"
        self._has_own_recurrence = any(isinstance(each, nn.RNNBase) for each in module.modules())

    def array(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(in_float32(values))).to(self.device)

    def get_weights(self) -> Tensor:
        return flatten(self.tensors).detach()

    def set_weights(self, parameters: Tensor) -> None:
        assign(self.tensors, parameters)

    def outputs(self, inputs: Inputs) -> Tensor:
        """With their graph."""
        with self.exact_kernels():
            return inputs.masked(self.module(inputs)[0])

    def forward(self, inputs: Inputs, parameters: Tensor | None = None) -> Tensor:
        if parameters is None:
            without_graph = torch.no_grad()(lambda rows: self.outputs(inputs[rows]))
            if chunks := self._chunks(inputs):
                return torch.cat(self._each(without_graph, chunks))
            with torch.no_grad():
                return self.outputs(inputs)
        # Swapping the storage and not the values keeps earlier linearizations valid.
        originals = [tensor.data for tensor in self.tensors]
        try:
            for tensor, piece in zip(self.tensors, pieces(parameters, self.tensors), strict=True):
                tensor.data = piece.clone()
            return self.forward(inputs)
        finally:
            for tensor, original in zip(self.tensors, originals, strict=True):
                tensor.data = original

    def linearize(self, inputs: Inputs) -> Linearization:
        if chunks := self._chunks(inputs):
            whole = partial(TorchLinearization, self)
            return ChunkedLinearization(whole, inputs, chunks, self._each)
        return TorchLinearization(self, inputs)

    def linearize_in_inputs(self, inputs: Inputs) -> "TorchLinearization":
        """In one pass, so it suits a minibatch."""
        inputs = inputs.converted(Tensor.detach)
        inputs.vectors.requires_grad_()
        return TorchLinearization(self, inputs)

    def copy(self) -> "TorchNetwork":
        module = copy.deepcopy(self._blank)
        twin = TorchNetwork(module, str(self.device), self._is_chunked, None, self.suits_threads)
        twin.module.load_state_dict(self.module.state_dict())
        return twin

    @torch.no_grad()
    def follow(self, leader: "TorchNetwork", share: float) -> None:
        for own, other in zip(self.tensors, leader.tensors, strict=True):
            own.lerp_(other, share)

    def adam(self) -> "TorchAdam":
        return TorchAdam(self)

    def frozen_module(self, device: torch.device | str) -> nn.Module:
        module = copy.deepcopy(self._blank).to(device)
        module.load_state_dict(self.module.state_dict())
        return module

    def snapshot(self, read: Read) -> PolicyFunction:
        if self._twin and not self.acts_on_device:
            return NumpyMLP(self._twin, to_numpy(self.get_weights())).snapshot(read)
        module = self.frozen_module(self.device if self.acts_on_device else "cpu")
        if self.acts_on_device:
            return DeviceInference(module, read, self)
        return CPUInference(module, read, self._tile)

    def state_dict(self) -> StateDict:
        entries = self.module.state_dict().items()
        return {name: to_numpy(each).copy() for name, each in entries if isinstance(each, Tensor)}

    def load_state_dict(self, state: StateDict) -> None:
        tensors = {name: torch.tensor(value) for name, value in state.items()}
        self.module.load_state_dict(tensors, strict=False)

    def _chunks(self, inputs: Inputs) -> list[slice]:
        """None where one pass will do."""
        chunks = chunks_of(inputs, self.device.type == "cpu") if self._is_chunked else []
        return chunks if len(chunks) > 1 else []

    def _each(self, job: Callable[[slice], Any], chunks: list[slice]) -> list[Any]:
        if self.suits_threads and torch.get_num_threads() == 1:
            return on_all_cores(job, chunks)
        return list(map(job, chunks))

    @contextmanager
    def exact_kernels(self) -> Iterator[None]:
        """Only kernels that have a second derivative, and that compute in full float32."""
        with ExitStack() as stack:
            if not self.suits_threads:  # the switch is global, and a CNN has no attention
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.device.type == "cuda":
                usable = not self._has_own_recurrence
                stack.enter_context(torch.backends.cudnn.flags(enabled=usable, allow_tf32=False))
            elif self._has_own_recurrence:
                onednn: Any = torch.backends.mkldnn
                stack.callback(setattr, onednn, "enabled", onednn.enabled)
                onednn.enabled = False
            yield


class TorchLinearization:
    @torch.enable_grad()
    def __init__(self, network: TorchNetwork, inputs: Inputs) -> None:
        self._tensors, self._outputs = network.tensors, network.outputs(inputs)
        self.outputs, self._vectors = self._outputs.detach(), inputs.vectors

    def vjp(self, cotangent: Tensor) -> Tensor:
        return flat_gradient(self._outputs, self._tensors, cotangent)

    def input_vjp(self, cotangent: Tensor, columns: slice) -> Tensor:
        (gradient,) = torch.autograd.grad(self._outputs, self._vectors, cotangent, True)
        return gradient[:, columns]

    def jvp(self, vector: Tensor) -> Tensor:
        # J'u is linear in u, so its own gradient along v is J v.
        cotangent, pulled_back = self._transposed
        return torch.autograd.grad(pulled_back, cotangent, vector, retain_graph=True)[0]

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        with torch.enable_grad():
            return cotangent, flat_gradient(self._outputs, self._tensors, cotangent, again=True)


class TorchAdam:
    """Its state has the layout of the tuned path's, so that a checkpoint opens on either."""

    def __init__(self, network: TorchNetwork) -> None:
        self._network = network
        self._flat = network.get_weights()
        self._adam = torch.optim.Adam([self._flat])
        zeros = np.zeros(len(self._flat), np.float32)
        self.load_state_dict({"steps": np.array(0), "mean": zeros, "square": zeros})

    def step(self, gradient: Tensor, learning_rate: float, weight_decay: float = 0.0) -> None:
        self._flat.copy_(self._network.get_weights())
        if weight_decay:
            # The free outputs come first.
            self._flat[self._network.tensors[0].numel() :] *= 1 - learning_rate * weight_decay
        self._flat.grad, self._adam.param_groups[0]["lr"] = gradient, learning_rate
        self._adam.step()
        self._network.set_weights(self._flat)

    def state_dict(self) -> StateDict:
        entry = self._adam.state[self._flat]
        return {
            "steps": np.array(int(entry["step"]), np.int64),
            "mean": to_numpy(entry["exp_avg"]).copy(),
            "square": to_numpy(entry["exp_avg_sq"]).copy(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        self._adam.state[self._flat].update(
            step=torch.tensor(float(state["steps"])),
            exp_avg=self._network.array(state["mean"].copy()),
            exp_avg_sq=self._network.array(state["square"].copy()),
        )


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
