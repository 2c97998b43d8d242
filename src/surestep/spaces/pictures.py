"""Which boxes are pictures, and which of their axes are channels."""

import math
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

MIN_SIDE = 8


@dataclass(frozen=True)
class Picture:
    channels: int  # of all stacked frames together
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, space: gym.Space) -> "Picture | None":
        """A square is height and width. Without one, the shorter outer axis is the channels."""
        shape = space.shape or ()
        fewest_axes = 2 if space.dtype == np.uint8 else 3
        if not (isinstance(space, gym.spaces.Box) and fewest_axes <= len(shape) <= 4):
            return None
        channels_last = len(shape) > 2 and shape[-1] < shape[-3]
        if len(shape) > 2 and (shape[-3] == shape[-2]) != (shape[-2] == shape[-1]):
            channels_last = shape[-3] == shape[-2]
        height, width = shape[-3:-1] if channels_last else shape[-2:]
        if min(height, width) < MIN_SIDE or 0 in shape:
            return None
        return cls(math.prod(shape) // (height * width), height, width, channels_last)
