"""Standardised pixels that still take one byte each: int8, in sixteenths of a std."""

import numpy as np

from surestep.maths.moments import Moments

STEPS_PER_STD = 16
# In grey levels. A pixel that never changed would otherwise be blown up without bound.
LEAST_STD = 4.0
# Of each batch, for the statistics. Neighbouring frames are much alike.
SAMPLED_ROWS = 128
_ROWS_AT_ONCE = 16  # their floats stay in the cache


class PixelScale:
    def __init__(self, moments: Moments) -> None:
        std = np.hypot(np.sqrt(moments.variance), LEAST_STD if moments.count else 255.0)
        self.mean, self.scale = moments.mean.astype(np.float32), np.float32(STEPS_PER_STD / std)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        scaled = np.empty(pixels.shape, np.int8)
        for first in range(0, len(pixels), _ROWS_AT_ONCE):
            values = pixels[first : first + _ROWS_AT_ONCE] - self.mean
            values *= self.scale
            scaled[first : first + _ROWS_AT_ONCE] = np.rint(values.clip(-127, 127, values), values)
        return scaled
