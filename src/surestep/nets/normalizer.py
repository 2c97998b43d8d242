"""Turn flat observations into a network's inputs, standardised by a running mean and std.

`Normalizer` keeps the statistics. Its attribute `read` is a `FrozenNormalizer`, which applies the
statistics of the last update, and which goes to the actors with a policy's snapshot.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from surestep.maths.arrays import Array, Tiles, beside, on_host, precise_beside
from surestep.maths.statistics import RunningMeanStd
from surestep.nets.network import StateDict
from surestep.settings.algorithms import Algorithm
from surestep.spaces.observations import View

# A standardised pixel is an int8 that counts sixteenths of a std, so it still takes one byte.
STEPS_PER_STD = 16
# In grey levels. Without this floor, a pixel that never changed would be scaled up without bound.
MIN_PIXEL_STD = 4.0
# At most this many images of a batch enter the statistics: neighbouring frames are much alike.
SAMPLED_IMAGES = 128
_IMAGES_AT_ONCE = 16  # so few that their floats stay in the CPU's cache
# A faster function for (values, mean, inverse_std, low, high) -> standardised values, if any.
Standardize = Callable[..., np.ndarray] | None


class Normalizer:
    """The running statistics of the observations that one network sees.

    The statistics change only in `update`, which a learner calls between its optimisation steps. So
    a network's inputs stay fixed during a step.
    """

    _stats: RunningMeanStd

    def __init__(self, view: View, settings: Algorithm) -> None:
        self.view, self._clip = view, settings.observation_clip
        self._scaled = view.codec.continuous & settings.normalize_observations
        if settings.normalize_integers is False:
            self._scaled &= ~view.codec.integers
        pixels = 4 * (view.codec.size - view.codec.numbers) if settings.normalize_pixels else 0
        self._pixel_stats = RunningMeanStd.empty(pixels) if pixels else None
        self._mute_sparse = settings.mute_sparse
        self._zero_shares = np.zeros(view.codec.numbers)
        self._freeze(RunningMeanStd.empty(view.codec.numbers))

    def update(self, rows: Array, share: float | None = None) -> None:
        """Merge flat observations [batch, whole_size] into the statistics, and renew `read`.

        `share` is the weight of the batch in the new statistics. By default, the weight is the
        batch's share of all the observations so far.
        """
        numbers = self.view.codec.numbers
        if self._pixel_stats:
            sample = self.view.narrow(rows[:: 1 + len(rows) // SAMPLED_IMAGES])
            pixels = sample[:, numbers:].view(np.uint8)
            self._pixel_stats = self._pixel_stats.including(pixels, share)
        if self._scaled.any():
            rows = self.view.narrow(rows)[:, :numbers]
            share = self._stats.share_of(len(rows), share)
            if self._mute_sparse:
                change = on_host(precise_beside(rows, rows == 0).mean(0)) - self._zero_shares
                self._zero_shares = self._zero_shares + share * change
            self._freeze(self._stats.including(rows, share))
        elif self._pixel_stats:
            self._freeze(self._stats)

    def count_at_least(self, steps: float) -> None:
        """Give the statistics so far the weight of that many steps, so that they move slowly."""
        if self._stats.count:
            self._stats = replace(self._stats, count=max(self._stats.count, steps))
        if self._pixel_stats:
            count = max(self._pixel_stats.count, steps)
            self._pixel_stats = replace(self._pixel_stats, count=count)

    def state_dict(self) -> StateDict:
        state = self._stats.state_dict()
        if self._mute_sparse:
            state["zeros"] = self._zero_shares
        pixels = self._pixel_stats.state_dict() if self._pixel_stats else {}
        return state | {f"pixels/{name}": each for name, each in pixels.items()}

    def load_state_dict(self, state: StateDict) -> None:
        if self._pixel_stats:
            pixels = {name: state[f"pixels/{name}"] for name in self._pixel_stats.state_dict()}
            self._pixel_stats = RunningMeanStd.from_state_dict(pixels)
        if self._mute_sparse:
            self._zero_shares = state["zeros"]
        self._freeze(RunningMeanStd.from_state_dict(state))

    def _freeze(self, stats: RunningMeanStd) -> None:
        """Keep these statistics, and build `read` from them.

        A feature's gain is (1 - zero_share)^mute_sparse, where zero_share is the fraction of
        observations in which the feature was exactly 0.
        """
        self._stats = stats
        pixels = PixelScale(self._pixel_stats) if self._pixel_stats else None
        gains = (1 - self._zero_shares.clip(0, 1)) ** (self._mute_sparse or 0)
        self.read = FrozenNormalizer(self.view, stats, self._scaled, self._clip, pixels, gains)


class PixelScale:
    """Standardises each pixel with fixed statistics, from uint8 to int8.

        round(clip((pixel - mean) * STEPS_PER_STD / std, -127, 127))

    Here std = sqrt(variance + MIN_PIXEL_STD^2). Until the statistics have seen an image, 255 takes
    the place of MIN_PIXEL_STD.
    """

    def __init__(self, stats: RunningMeanStd) -> None:
        std = np.hypot(np.sqrt(stats.variance), MIN_PIXEL_STD if stats.count else 255.0)
        self.mean, self.scale = stats.mean.astype(np.float32), np.float32(STEPS_PER_STD / std)

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        scaled = np.empty(pixels.shape, np.int8)
        for first in range(0, len(pixels), _IMAGES_AT_ONCE):
            chunk = slice(first, first + _IMAGES_AT_ONCE)
            values = pixels[chunk] - self.mean
            values *= self.scale
            scaled[chunk] = np.rint(values.clip(-127, 127, values), values)
        return scaled


class FrozenNormalizer:
    """Standardises observations with fixed statistics. For each feature x, the result is:

        clip((x - mean) * gain / std, -limit, limit), with limit = max(clip * gain, min(clip, 1))

    Args:
        view: Selects the columns that the network sees.
        stats: The mean and the variance of each feature, [numbers].
        scaled: True for the features to standardise, [numbers]. The others pass unchanged.
        clip: The setting `observation_clip`.
        pixels: Standardises the pixels. With None, pixels stay uint8.
        gains: Each feature's gain, [numbers], which is below 1 if the feature is often 0.
    """

    def __init__(
        self,
        view: View,
        stats: RunningMeanStd,
        scaled: np.ndarray,
        clip: float,
        pixels: PixelScale | None,
        gains: np.ndarray,
    ) -> None:
        self._view, self.pixel_scale = view, pixels
        self._numbers = view.codec.numbers if view.codec.numbers < view.codec.size else None
        # The floor follows the feature's own size, since its unit may be a micrometre.
        std = np.sqrt(stats.variance + (1e-6 * stats.mean) ** 2 + 1e-24)
        # However small its gain, a rare event may still be as large as the 1 of a one-hot code.
        limit = np.where(scaled, np.maximum(min(clip, 1e38) * gains, min(clip, 1)), 1e38)
        factor = np.where(scaled, gains / std, 1)
        constants = np.where(scaled, stats.mean, 0), factor, -limit, limit
        self.constants = [constant.astype(np.float32) for constant in constants]
        self._tiles = Tiles(*self.constants) if scaled.any() else None
        self._on_device: list[Array] = []

    def __call__(
        self, rows: np.ndarray, standardize: Standardize = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the standardised numbers and the pixels of flat observations [batch, whole_size].

        The numbers are float32 [batch, numbers]. The pixels are bytes [batch, pixels], or None if
        the view has no uint8 image.
        """
        if not isinstance(rows, np.ndarray):
            return self._of_tensor(rows), None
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

    def _of_tensor(self, rows: Array) -> Array:
        """Standardise observations without images on their device, which keeps the constants."""
        if not self._on_device:
            columns = self._view.narrow(np.arange(rows.shape[1])[None])[0]
            self._on_device = [beside(rows, each) for each in (columns, *self.constants)]
        columns, mean, inverse_std, low, high = self._on_device
        return ((rows[:, columns] - mean) * inverse_std).clamp(low, high)
