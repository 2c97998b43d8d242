"""The built-in network as a torch module: a torso, hidden layers, a recurrent layer and a head.

The attributes that hold submodules give the weights their names in an agent file.

On the fast path the convolutions have hand-written derivatives. A Fisher product needs J v and J'
u, where J is the Jacobian of the outputs with respect to the weights. Autograd gets J v as the
derivative of J' u, and its general second derivative of a convolution takes several times as long
as J v needs.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, layer_norm

from surestep.nets.network import Inputs
from surestep.nets.normalizer import STEPS_PER_STD
from surestep.nets.spec import LAYER_NORM_EPSILON, MLPShape, NetworkSpec, convolutions, orthogonal
from surestep.spaces.observations import ImageShape, Leaf, ObservationCodec, OneHot, Pixels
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
        self.skips = nn.ParameterList(torch.ones(width) for width in shape.skip_widths)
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
            before, features = features, layer(features)
            if self.shape.layer_norm:
                features = layer_norm(features, features.shape[1:], eps=LAYER_NORM_EPSILON)
            features = _ACTIVATIONS[self.shape.activation](features)
            if number > 1 and self.shape.skips:
                skip = self.skips[number - 2]
                padding = 0, features.shape[1] - len(skip)
                features = features + nn.functional.pad(skip * before[:, : len(skip)], padding)
            shown = features if number == self.shape.shown_layer else shown
        if self.memory is not None:
            states = self.memory(features, inputs.states, inputs.follows)
            # The head also sees the present directly, so reacting is as easy as without memory.
            features = torch.cat([features, states[:, : self.memory.size]], 1)
        outputs = self.with_free(head(features))
        return outputs if shown is None else torch.cat([shown, outputs], 1), states

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """With `layer_norm`, bring each hidden unit's incoming weights to length 1."""
        for layer in self.layers[:-1] if self.shape.layer_norm else ():
            weight = layer.get_parameter("weight")
            weight.copy_(nn.functional.normalize(weight))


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


class Convolutions(nn.Sequential):
    """A stack of Conv2d and ReLU layers, with orthogonal initial weights.

    Args:
        image: The shape of the input images.
        cnn: The setting that chooses the layers: "large", "small" or "auto".
        rng: The random generator for the initial weights.
        fast_derivatives: Whether J' u and J v are the hand-written ones, which allow no other
            derivative.
    """

    def __init__(
        self, image: ImageShape, cnn: str, rng: np.random.Generator, fast_derivatives: bool
    ) -> None:
        super().__init__()
        self._fast_derivatives = fast_derivatives
        channels, self._strides = image.channels, []
        for filters, kernel, stride in convolutions(image, cnn)[0]:
            layer = nn.Conv2d(channels, filters, kernel, stride)
            weight = math.sqrt(2) * orthogonal(rng, tuple(layer.weight.shape))
            layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(filters)})
            self.append(layer).append(nn.ReLU(inplace=True))
            channels = filters
            self._strides.append(stride)

    def forward(self, images: Tensor) -> Tensor:
        """Map images [batch, channels, height, width] to the last layer's feature maps."""
        # In this layout the kernels need not reorder their inputs and outputs.
        images = images.contiguous(memory_format=torch.channels_last)
        if self._fast_derivatives and torch.is_grad_enabled():
            return _ConvForward.apply(self._strides, images, *self.parameters())
        return super().forward(images)


class _ConvForward(torch.autograd.Function):
    """The forward pass of all layers as one autograd node: h_l = relu(conv(h_(l-1), W_l) + b_l).

    The weights are given as W_1, b_1, W_2, b_2 and so on.
    """

    @staticmethod
    def forward(ctx: Any, strides: list[int], images: Tensor, *weights: Tensor) -> Tensor:
        maps = [images]
        for weight, bias, stride in zip(weights[::2], weights[1::2], strides, strict=True):
            maps.append(conv2d(maps[-1], weight, bias, stride).relu_())
        ctx.strides = strides
        ctx.save_for_backward(*maps, *weights[::2])
        return maps[-1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved, depth = [each.detach() for each in ctx.saved_tensors], len(ctx.strides)
        inputs, outputs, weights = saved[:depth], saved[1 : depth + 1], saved[depth + 1 :]
        layers = list(zip(inputs, outputs, weights, ctx.strides, strict=True))
        return None, None, *_ConvBackward.apply(layers, cotangent)


class _ConvBackward(torch.autograd.Function):
    """The backward pass u -> J' u as one autograd node.

    That map is linear in u, so its own backward pass is v -> J v.
    """

    @staticmethod
    def forward(ctx: Any, layers: list[Any], cotangent: Tensor) -> tuple[Tensor, ...]:
        """Return J' u, as the gradients of W_1, b_1, W_2, b_2 and so on.

        `layers` holds each layer's input, output, kernel and stride.
        """
        ctx.layers = layers
        gradients: list[Tensor] = []
        for depth, (inputs, outputs, weight, stride) in reversed(list(enumerate(layers))):
            # Stride, padding, dilation, transposed, output padding and groups.
            geometry = [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1
            wanted = [depth > 0, True, True]  # the images need no gradient
            cotangent, *layer_gradients = torch.ops.aten.convolution_backward(
                _relu_backward(cotangent, outputs), inputs, weight, [len(weight)], *geometry, wanted
            )
            gradients = layer_gradients + gradients
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *direction: Tensor) -> tuple[None, Tensor | None]:
        """Return J v by forward mode, for the direction v = (dW_1, db_1, dW_2, db_2, ...).

        dh_l = (h_l > 0) * (conv(h_(l-1), dW_l) + db_l + conv(dh_(l-1), W_l)), with dh_0 = 0
        """
        tangent = None
        for depth, (inputs, outputs, weight, stride) in enumerate(ctx.layers):
            dz = conv2d(inputs, direction[2 * depth], direction[2 * depth + 1], stride)
            if tangent is not None:
                dz += conv2d(tangent, weight, None, stride)
            tangent = _relu_backward(dz, outputs)
        return None, tangent


def _relu_backward(values: Tensor, outputs: Tensor) -> Tensor:
    """Return `values` where a ReLU's `outputs` are positive, and 0 elsewhere."""
    values = values.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.threshold_backward(values, outputs, 0)
