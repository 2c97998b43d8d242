"""ReLU convolutions, and on the tuned path their derivatives written out.

Autograd's own second derivative of a convolution takes several times as long as J v needs.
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
    # If so, it gives J'u and J v, and no other derivative.
    is_tuned = False

    def __init__(self, image: ImageShape, cnn: str, rng: np.random.Generator) -> None:
        super().__init__()
        channels, self._strides = image.channels, []
        for filters, kernel, stride in convolutions(image, cnn)[0]:
            layer = nn.Conv2d(channels, filters, kernel, stride)
            weight = math.sqrt(2) * orthogonal(rng, tuple(layer.weight.shape))
            layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(filters)})
            self.append(layer).append(nn.ReLU(inplace=True))
            channels = filters
            self._strides.append(stride)

    def forward(self, pictures: Tensor) -> Tensor:
        # In this layout the kernels need not reorder their inputs and outputs.
        pictures = pictures.contiguous(memory_format=torch.channels_last)
        if self.is_tuned and torch.is_grad_enabled():
            return _Forward.apply(self._strides, pictures, *self.parameters())
        return super().forward(pictures)


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strides: list[int], pictures: Tensor, *parameters: Tensor) -> Tensor:
        maps = [pictures]
        for weight, bias, stride in zip(parameters[::2], parameters[1::2], strides, strict=True):
            maps.append(conv2d(maps[-1], weight, bias, stride).relu_())
        ctx.strides = strides
        ctx.save_for_backward(*maps, *parameters[::2])
        return maps[-1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        saved, depth = [each.detach() for each in ctx.saved_tensors], len(ctx.strides)
        inputs, outputs, weights = saved[:depth], saved[1 : depth + 1], saved[depth + 1 :]
        layers = list(zip(inputs, outputs, weights, ctx.strides, strict=True))
        return None, None, *_PullBack.apply(layers, cotangent)


class _PullBack(torch.autograd.Function):
    """u to J'u. That is linear, so its own backward pass is v to J v."""

    @staticmethod
    def forward(ctx: Any, layers: list[Any], cotangent: Tensor) -> tuple[Tensor, ...]:
        ctx.layers = layers
        gradients: list[Tensor] = []
        for depth, (inputs, outputs, weight, stride) in reversed(list(enumerate(layers))):
            geometry = [stride] * 2, [0, 0], [1, 1], False, [0, 0], 1
            wanted = [depth > 0, True, True]  # the pictures need no gradient
            cotangent, *gradients[:0] = torch.ops.aten.convolution_backward(
                _where_active(cotangent, outputs), inputs, weight, [len(weight)], *geometry, wanted
            )
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *changes: Tensor) -> tuple[None, Tensor | None]:
        tangent = None
        for depth, (inputs, outputs, weight, stride) in enumerate(ctx.layers):
            moved = conv2d(inputs, changes[2 * depth], changes[2 * depth + 1], stride)
            if tangent is not None:
                moved += conv2d(tangent, weight, None, stride)
            tangent = _where_active(moved, outputs)
        return None, tangent


def _where_active(values: Tensor, outputs: Tensor) -> Tensor:
    values = values.contiguous(memory_format=torch.channels_last)
    return torch.ops.aten.threshold_backward(values, outputs, 0)
