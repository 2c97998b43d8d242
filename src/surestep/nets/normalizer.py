"""Standardised pixels that still take one byte each: int8, in sixteenths of a std.

Rows of observations to the inputs of a network: picked, split and standardised.
"""

from collections.abc import Callable

import numpy as np

from surestep.maths.arrays import Tiles
from surestep.maths.statistics import RunningMeanStd
from surestep.nets.network import StateDict
from surestep.settings.algorithms import Algorithm
from surestep.spaces.observations import View

STEPS_PER_STD = 16
# In grey levels. A pixel that never changed would otherwise be blown up without bound.
LEAST_STD = 4.0
# Of each batch, for the statistics. Neighbouring frames are much alike.
SAMPLED_ROWS = 128
_ROWS_AT_ONCE = 16  # their floats stay in the cache


class PixelScale:
    def __init__(self, moments: RunningMeanStd) -> None:
        std = np.hypot(np.sqrt(moments.variance), LEAST_STD if moments.count else 255.0)
        self.mean, self.scale = moments.mean.astype(np.float32), np.float32(STEPS_PER_STD / std)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        scaled = np.empty(pixels.shape, np.int8)
        for first in range(0, len(pixels), _ROWS_AT_ONCE):
            values = pixels[first : first + _ROWS_AT_ONCE] - self.mean
            values *= self.scale
            scaled[first : first + _ROWS_AT_ONCE] = np.rint(values.clip(-127, 127, values), values)
        return scaled


# Rows, the means, the inverse stds, and the low and high limits, to the standardised rows.
Standardize = Callable[..., np.ndarray] | None


class Reader:
    """The statistics of one moment. Columns outside `scaled` pass unchanged."""

    def __init__(
        self,
        view: View,
        moments: RunningMeanStd,
        scaled: np.ndarray,
        clip: float,
        pixels: PixelScale | None,
        gains: np.ndarray,
    ) -> None:
        self._view, self.pixel_scale = view, pixels
        self._numbers = view.codec.numbers if view.codec.numbers < view.codec.size else None
        # The floor follows the feature's own size, since its unit may be a micrometre.
        std = np.sqrt(moments.variance + (1e-6 * moments.mean) ** 2 + 1e-24)
        # The rarest event may still be as large as a one-hot's 1.
        limit = np.where(scaled, np.maximum(min(clip, 1e38) * gains, min(clip, 1)), 1e38)
        factor = np.where(scaled, gains / std, 1)
        constants = np.where(scaled, moments.mean, 0), factor, -limit, limit
        self.constants = [constant.astype(np.float32) for constant in constants]
        self._tiles = Tiles(*self.constants) if scaled.any() else None

    def __call__(
        self, rows: np.ndarray, standardize: Standardize = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The numbers, and the pixels if there are any."""
        rows, pixels = self._view.narrow(rows), None
        if self._numbers is not None:
            rows, pixels = rows[:, : self._numbers], rows[:, self._numbers :].view(np.uint8)
            if self.pixel_scale:
                pixels = self.pixel_scale(pixels)
        if self._tiles is None:
            return rows, pixels
        if standardize:
            return standardize(rows, *self.constants), pixels
        mean, inverse_std, low, high = self._tiles[len(rows)]
        return np.minimum(np.maximum((rows - mean) * inverse_std, low), high), pixels


class Normalizer:
    """Running statistics. They move only in `update`, which a learner calls between steps."""

    def __init__(self, view: View, settings: Algorithm) -> None:
        self.view, self._clip = view, settings.observation_clip
        self._scaled = view.codec.continuous & settings.normalize_observations
        pixels = 4 * (view.codec.size - view.codec.numbers) * settings.normalize_pixels
        self._pixel_moments = RunningMeanStd.empty(pixels) if pixels else None
        self._muting = settings.mute_sparse
        self._zero_shares = np.zeros(view.codec.numbers)
        self._adopt(RunningMeanStd.empty(view.codec.numbers))

    def update(self, rows: np.ndarray, share: float | None = None) -> None:
        """The rows weigh by their number, or by `share`."""
        numbers = self.view.codec.numbers
        if self._pixel_moments:
            sample = self.view.narrow(rows[:: 1 + len(rows) // SAMPLED_ROWS])
            pixels = sample[:, numbers:].view(np.uint8)
            self._pixel_moments = self._pixel_moments.including(pixels, share)
        if self._scaled.any():
            rows = self.view.narrow(rows)[:, :numbers]
            share = self._moments.share_of(len(rows), share)
            if self._muting:
                change = (rows == 0).mean(axis=0) - self._zero_shares
                self._zero_shares = self._zero_shares + share * change
            self._adopt(self._moments.including(rows, share))
        elif self._pixel_moments:
            self._adopt(self._moments)

    def state_dict(self) -> StateDict:
        pixels = self._pixel_moments.state_dict() if self._pixel_moments else {}
        numbers = self._moments.state_dict() | (
            {"zeros": self._zero_shares} if self._muting else {}
        )
        return numbers | {f"pixels/{name}": each for name, each in pixels.items()}

    def load_state_dict(self, state: StateDict) -> None:
        if self._pixel_moments:
            names = self._pixel_moments.state_dict()
            self._pixel_moments = RunningMeanStd.from_state_dict(
                {name: state[f"pixels/{name}"] for name in names}
            )
        if self._muting:
            self._zero_shares = state["zeros"]
        self._adopt(RunningMeanStd.from_state_dict(state))

    def _adopt(self, moments: RunningMeanStd) -> None:
        self._moments = moments
        pixels = PixelScale(self._pixel_moments) if self._pixel_moments else None
        gains = (1 - self._zero_shares.clip(0, 1)) ** (self._muting or 0)
        self.read = Reader(self.view, moments, self._scaled, self._clip, pixels, gains)
