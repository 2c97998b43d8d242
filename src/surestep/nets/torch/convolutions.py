"""The convolutional layers of the built-in CNN, with hand-written derivatives on the fast path.

A Fisher-vector product needs J v and J' u, where J is the Jacobian of the outputs with respect to
the weights. Autograd gets J v as the derivative of J' u, and its general second derivative of a
convolution takes several times as long as J v needs.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from surestep.nets.spec import convolutions, orthogonal
from surestep.spaces.observations import ImageShape


class Convolutions(nn.Sequential):
    """A stack of Conv2d and ReLU layers, with orthogonal initial weights.

    :param image: The shape of the input images.
    :param cnn: The setting that chooses the layers: "large", "small" or "auto".
    :param rng: The random generator for the initial weights.
    :param fast_derivatives: Whether J' u and J v are the hand-written ones, which allow no other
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
