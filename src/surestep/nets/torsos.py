"""Inputs as tensors in the shape of their space, and the built-in torso for pictures."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep.nets.convolutions import Convolutions
from surestep.nets.inputs import Inputs
from surestep.nets.pixels import STEPS_PER_STD
from surestep.spaces.observations import Leaf, ObservationCodec, OneHot, Pixels
from surestep.spaces.tree import assemble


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


class PictureTorso(nn.Module):
    """Convolutions for each picture, beside whatever else the observation holds."""

    def __init__(self, codec: ObservationCodec, cnn: str, stream: np.random.Generator) -> None:
        super().__init__()
        self.codec = codec
        pictures = [leaf.picture for leaf in codec.leaves if leaf.picture]
        self.pictures = nn.ModuleList(Convolutions(picture, cnn, stream) for picture in pictures)

    def forward(self, inputs: Inputs) -> Tensor:
        features, stacks = [], iter(self.pictures)
        for leaf in self.codec.leaves:
            values = leaf_tensor(self.codec, leaf, inputs)
            if picture := leaf.picture:
                values = values.movedim(-1, -3) if picture.channels_last else values
                values = values.reshape(inputs.rows, -1, picture.height, picture.width)
                values = next(stacks)(values)
            features.append(values.reshape(inputs.rows, -1))
        return torch.cat(features, 1)
