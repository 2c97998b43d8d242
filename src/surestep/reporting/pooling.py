"""The interquartile mean of seeds, and its bootstrap interval (Agarwal et al. 2021)."""

import math
from typing import NamedTuple

import numpy as np

RESAMPLES, CONFIDENCE = 1000, 0.95
POINTS = 150


class Estimate(NamedTuple):
    """Of one seed, the interval is NaN."""

    mean: float
    low: float
    high: float


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without its lowest and highest quarters, each rounded down."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def estimate(values: np.ndarray, with_interval: bool = True) -> Estimate:
    """From the seeds that have a value."""
    values = values[~np.isnan(values)]
    if len(values) < 2 or not with_interval:
        mean = float(interquartile_mean(values)) if len(values) else math.nan
        return Estimate(mean, math.nan, math.nan)
    picks = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(interquartile_mean(np.sort(values)[picks]), [tail, 1 - tail])
    return Estimate(float(interquartile_mean(values)), float(low), float(high))


def on_one_grid(
    curves: list[tuple[np.ndarray, np.ndarray]], largest: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Shared x values, and a column for each curve: the mean, or the largest, of its nearest y.

    A curve is NaN beyond its own ends.
    """
    known = [~(np.isnan(x) | np.isnan(y)) for x, y in curves]
    curves = [(x[each], y[each]) for (x, y), each in zip(curves, known, strict=True) if each.any()]
    if not curves:
        return np.zeros(0), np.zeros((0, 0))
    everywhere = np.concatenate([x for x, _ in curves])
    count = min(POINTS, max(len(x) for x, _ in curves))
    grid = np.linspace(everywhere.min(), everywhere.max(), count)
    columns = []
    for x, y in curves:
        cells = np.searchsorted((grid[1:] + grid[:-1]) / 2, x)
        filled, members, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        values = np.bincount(members, y) / sizes
        if largest:
            np.maximum.at(values, members, y)
        columns.append(np.interp(np.arange(count), filled, values, np.nan, np.nan))
    return grid, np.stack(columns, 1)
