"""The `Network` interface for any torch module on any device, with derivatives by autograd.

Images are passed in chunks of rows, so that their activations take bounded memory. The chunks
depend on the rows alone and are summed in order, so threads do not change any bit.

`CPUInference` and `DeviceInference` are the snapshots that actors run.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from surestep.errors import InputError, summary
from surestep.maths.arrays import beside, to_numpy
from surestep.maths.torch_policy import assign, flat_gradient, flatten, pieces
from surestep.nets.actor import PolicyFunction
from surestep.nets.network import Concurrency, Inputs, Linearization, Read, StateDict, in_float32
from surestep.nets.numpy.mlp import NumpyMLP
from surestep.nets.spec import MLPShape
from surestep.nets.torch.modules import Net
from surestep.util.machine import on_all_cores

# From this many weights on, a device acts faster than the workers' own cores.
LARGE_NETWORK = 250_000
TILE = 8  # the rows of one pass of `CPUInference`
# A chunk is about 128 stacks of four 84x84 frames, and at most MAX_ROWS rows. A GPU takes more.
CHUNK_PIXELS, MAX_ROWS, GPU_FACTOR = 3_700_000, 128, 4
# A graph costs some 16 bytes a pixel. Those of further chunks are built anew for each product.
KEPT_PIXELS = 16_000_000


class TorchNetwork:
    """A torch module as a `Network`.

    Args:
        module: Maps `Inputs` to the outputs and the next recurrent states.
        device: Where the module learns.
        sees_images: Whether its inputs have images.
        twin: The shape of a `NumpyMLP` that equals the module, and can act in its place.
        is_fast_cnn: Whether it is the built-in CNN, which several threads may run at once.
    """

    def __init__(
        self,
        module: nn.Module,
        device: str,
        sees_images: bool,
        twin: MLPShape | None = None,
        is_fast_cnn: bool = False,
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
        self.concurrency: Concurrency = "thread" if is_fast_cnn and device == "cpu" else "none"
        self._twin, self._sees_images, self._is_fast_cnn = twin, sees_images, is_fast_cnn
        self._has_torch_rnn = any(isinstance(each, nn.RNNBase) for each in module.modules())

    def array(self, values: np.ndarray | Tensor) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self.device, torch.float32 if values.is_floating_point() else None)
        return torch.from_numpy(np.ascontiguousarray(in_float32(values))).to(self.device)

    def get_weights(self) -> Tensor:
        return flatten(self.tensors).detach()

    def set_weights(self, weights: Tensor) -> None:
        assign(self.tensors, weights)

    def outputs(self, inputs: Inputs, hold_weights: bool = False) -> Tensor:
        """Return the outputs with their graph. With `hold_weights`, it reaches only the inputs."""
        held = self.tensors if hold_weights else []
        try:
            for tensor in held:
                tensor.requires_grad_(False)
            with self.exact_kernels():
                return inputs.masked(self.module(inputs)[0])
        finally:
            for tensor in held:
                tensor.requires_grad_(True)

    def gradient_of(self, loss: Tensor) -> Tensor:
        """Return the flat gradient of a scalar that was computed from `outputs`."""
        return flat_gradient(loss, self.tensors)

    def forward(self, inputs: Inputs, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            # As a decorator, no_grad also holds in the threads that take the chunks.
            without_graph = torch.no_grad()(self.outputs)
            if chunks := self._chunks(inputs):
                return torch.cat(self.map_chunks(lambda rows: without_graph(inputs[rows]), chunks))
            return without_graph(inputs)
        # Swapping the storage, and not the values, keeps earlier linearizations valid.
        originals = [tensor.data for tensor in self.tensors]
        try:
            for tensor, piece in zip(self.tensors, pieces(weights, self.tensors), strict=True):
                tensor.data = piece.clone()
            return self.forward(inputs)
        finally:
            for tensor, original in zip(self.tensors, originals, strict=True):
                tensor.data = original

    def linearize(self, inputs: Inputs) -> Linearization:
        if chunks := self._chunks(inputs):
            return ChunkedLinearization(self, inputs, chunks)
        return TorchLinearization(self, inputs)

    def linearize_in_inputs(self, inputs: Inputs) -> "TorchLinearization":
        """Linearize in the inputs too. This takes one pass, so it suits only a minibatch."""
        inputs = inputs.converted(Tensor.detach)
        inputs.vectors.requires_grad_()
        return TorchLinearization(self, inputs)

    def copy(self) -> "TorchNetwork":
        module = self.frozen_module("cpu")
        return TorchNetwork(module, str(self.device), self._sees_images, None, self._is_fast_cnn)

    def polyak_update(self, source: "TorchNetwork", tau: float) -> None:
        polyak_update(self.tensors, source.tensors, tau)

    def adam(self) -> "TorchAdam":
        return TorchAdam(self)

    def frozen_module(self, device: torch.device | str) -> nn.Module:
        """Return a copy of the module with its present weights."""
        module = copy.deepcopy(self._blank).to(device)
        module.load_state_dict(self.module.state_dict())
        return module

    def snapshot(self, read: Read, on_cpu: bool = False) -> PolicyFunction:
        if self.acts_on_device and not on_cpu:
            return DeviceInference(self.frozen_module(self.device), read, self)
        if self._twin:
            return NumpyMLP(self._twin, to_numpy(self.get_weights())).snapshot(read)
        tile = 1 if self._sees_images and not self._is_fast_cnn else TILE
        return CPUInference(self.frozen_module("cpu"), read, tile)

    def snapshot_on_device(self, read: Read) -> PolicyFunction:
        """Return a frozen copy that takes and gives tensors on this network's device."""
        return DeviceInference(self.frozen_module(self.device), read, self)

    def state_dict(self) -> StateDict:
        entries = self.module.state_dict().items()
        return {name: to_numpy(each).copy() for name, each in entries if isinstance(each, Tensor)}

    def load_state_dict(self, state: StateDict) -> None:
        tensors = {name: torch.tensor(value) for name, value in state.items()}
        self.module.load_state_dict(tensors, strict=False)

    def map_chunks(self, job: Callable[[slice], Any], chunks: list[slice]) -> list[Any]:
        """Return the job's result for each chunk, from several threads if the module bears that."""
        if self.concurrency == "thread" and torch.get_num_threads() == 1:
            return on_all_cores(job, chunks)
        return list(map(job, chunks))

    @contextmanager
    def exact_kernels(self) -> Iterator[None]:
        """Allow only kernels that have a second derivative, and that compute in full float32."""
        with ExitStack() as stack:
            if self.concurrency != "thread":  # the switch is global, and the CNN has no attention
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self.device.type == "cuda":
                stack.enter_context(without_tf32())
            if self._has_torch_rnn:
                library = "cudnn" if self.device.type == "cuda" else "mkldnn"
                stack.enter_context(_switched(getattr(torch.backends, library), "enabled", False))
            yield

    def _chunks(self, inputs: Inputs) -> list[slice]:
        """Return the chunks of a pass, or none if one pass will do.

        The inputs of a recurrent policy are cut only between its runs of steps.
        """
        if not self._sees_images:
            return []
        rows = max(1, min(MAX_ROWS, CHUNK_PIXELS // _width(inputs)))
        edges = np.arange(0, len(inputs), rows if self.device.type == "cpu" else rows * GPU_FACTOR)
        if inputs.follows is not None:
            starts = np.flatnonzero(~inputs.follows)
            edges = np.unique(starts[np.searchsorted(starts, edges, "right") - 1])
        pairs = itertools.pairwise([*edges.tolist(), len(inputs)])
        return list(itertools.starmap(slice, pairs)) if len(edges) > 1 else []


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have cuDNN convolve in full float32, and leave all the user's other switches as they are."""
    cudnn: Any = torch.backends.cudnn
    # From torch 2.9, the older switch raises once the user has set the newer one.
    has_precision = hasattr(cudnn, "conv")
    switch = (
        (cudnn.conv, "fp32_precision", "ieee") if has_precision else (cudnn, "allow_tf32", False)
    )
    with _switched(*switch):
        yield


@contextmanager
def _switched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class TorchLinearization:
    """One forward pass, whose graph is kept for the products with its Jacobian."""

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
        """Return J v. J' u is linear in u, so its own gradient in u, along v, is J v."""
        cotangent, transposed_product = self._transposed
        return torch.autograd.grad(transposed_product, cotangent, vector, retain_graph=True)[0]

    @cached_property
    def _transposed(self) -> tuple[Tensor, Tensor]:
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        with torch.enable_grad():
            return cotangent, flat_gradient(self._outputs, self._tensors, cotangent, again=True)


class ChunkedLinearization:
    """A linearization in chunks of rows. It is valid only while the weights stay as they are."""

    def __init__(self, network: TorchNetwork, inputs: Inputs, chunks: list[slice]) -> None:
        self._network, self._inputs, self._chunks = network, inputs, chunks
        self._kept: dict[int, Linearization] = {}
        self.outputs = torch.cat(network.map_chunks(lambda rows: self._part(rows).outputs, chunks))

    def jvp(self, vector: Tensor) -> Tensor:
        parts = self._network.map_chunks(lambda rows: self._part(rows).jvp(vector), self._chunks)
        return torch.cat(parts)

    def vjp(self, cotangent: Tensor) -> Tensor:
        total: Any = 0
        for first in range(0, len(self._chunks), 16):  # each term is as large as the network
            some = self._chunks[first : first + 16]
            terms = self._network.map_chunks(
                lambda rows: self._part(rows).vjp(cotangent[rows]), some
            )
            total = sum(terms, total)
        return total

    def _part(self, rows: slice) -> Linearization:
        part = self._kept.get(rows.start) or TorchLinearization(self._network, self._inputs[rows])
        if rows.stop * _width(self._inputs) <= KEPT_PIXELS:
            self._kept[rows.start] = part
        return part


class TorchAdam:
    """torch's Adam. Its state is laid out as `NumpyAdam`'s, so either back end can load it."""

    def __init__(self, network: TorchNetwork) -> None:
        self._network = network
        self._flat = network.get_weights()
        self._adam = torch.optim.Adam([self._flat])
        zeros = np.zeros(len(self._flat), np.float32)
        self.load_state_dict({"steps": np.array(0), "mean": zeros, "square": zeros})

    def step(self, gradient: Tensor, learning_rate: float, weight_decay: float = 0.0) -> None:
        self._flat.copy_(self._network.get_weights())
        if weight_decay:  # it spares the first tensor, which holds the log-stds
            self._flat[self._network.tensors[0].numel() :] *= 1 - learning_rate * weight_decay
        self._flat.grad, self._adam.param_groups[0]["lr"] = gradient, learning_rate
        self._adam.step()
        self._network.set_weights(self._flat)
        if isinstance(self._network.module, Net):
            self._network.module.normalize_weights()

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


@torch.no_grad()
def polyak_update(targets: Iterable[Tensor], sources: Iterable[Tensor], tau: float) -> None:
    """Set target = (1 - tau) target + tau source, for each pair of tensors."""
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, tau)


def _width(inputs: Inputs) -> int:
    return inputs.vectors.shape[1] + (0 if inputs.pixels is None else inputs.pixels.shape[1])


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

    def __init__(self, module: nn.Module, read: Read, network: TorchNetwork) -> None:
        self._module, self._read, self._network = module, read, network

    @torch.no_grad()
    def __call__(
        self, observations: np.ndarray, states: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the outputs and the next states, as the same kind of array as was given."""
        inputs = Inputs(*self._read(observations), states if states.shape[1] else None)
        with self._network.exact_kernels():
            outputs, next_states = self._module(inputs.converted(self._network.array))
        return beside(states, outputs), beside(states, next_states) if states.shape[1] else states
