"""Inputs as tensors in the shape of their space, and the built-in torso for pictures."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.inputs import Inputs
from surestep.nets.shapes import convolutions, orthogonal
from surestep.spaces.observations import Leaf, ObservationCodec, OneHot, Pixels
from surestep.spaces.pictures import Picture
from surestep.spaces.tree import assemble


def leaf_tensor(codec: ObservationCodec, leaf: Leaf, inputs: Inputs) -> Tensor:
    if isinstance(leaf, Pixels):
        first = 4 * (leaf.columns.start - codec.numbers)
        values = inputs.pixels[:, first : first + leaf.count].float().mul_(1 / leaf.brightest)
    else:
        # A copy, since a user's module may change it in place.
        values = inputs.vectors[:, leaf.columns].clone()
    return values if isinstance(leaf, OneHot) else values.reshape(len(inputs), *leaf.shape)


def shaped_like_the_space(codec: ObservationCodec, inputs: Inputs) -> Any:
    parts = {leaf.path: leaf_tensor(codec, leaf, inputs) for leaf in codec.leaves}
    return assemble(codec.space, parts)


class PictureTorso(nn.Module):
    """Convolutions for each picture, beside whatever else the observation holds."""

    def __init__(self, codec: ObservationCodec, stream: np.random.Generator) -> None:
        super().__init__()
        self.codec = codec
        pictures = [leaf.picture for leaf in codec.leaves if leaf.picture]
        self.pictures = nn.ModuleList(_convolutions(picture, stream) for picture in pictures)

    def forward(self, inputs: Inputs) -> Tensor:
        features, stacks = [], iter(self.pictures)
        for leaf in self.codec.leaves:
            values = leaf_tensor(self.codec, leaf, inputs)
            if picture := leaf.picture:
                values = values.movedim(-1, -3) if picture.channels_last else values
                values = next(stacks)(
                    values.reshape(len(inputs), -1, picture.height, picture.width)
                )
            features.append(values.reshape(len(inputs), -1))
        return torch.cat(features, 1)


def _convolutions(picture: Picture, stream: np.random.Generator) -> nn.Sequential:
    stack, channels = nn.Sequential(), picture.channels
    for filters, kernel, stride in convolutions(picture)[0]:
        layer = nn.Conv2d(channels, filters, kernel, stride)
        weight = math.sqrt(2) * orthogonal(stream, tuple(layer.weight.shape))
        layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.zeros(filters)})
        stack, channels = stack.append(layer).append(nn.ReLU()), filters
    return stack
