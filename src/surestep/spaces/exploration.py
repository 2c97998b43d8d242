"""How widely a policy explored, from the samples and distributions of a batch."""

import numpy as np

from surestep.maths.beta import Beta
from surestep.maths.distributions import Gaussian
from surestep.spaces.actions import ActionCodec

# Where a sample counts as on a bound that it can only approach: 1% of the half-range from it.
_EDGES = {"squashed": (-np.arctanh(0.99), np.arctanh(0.99)), "beta": (0.005, 0.995)}


def exploration(
    codec: ActionCodec, samples: np.ndarray, parameters: np.ndarray
) -> dict[str, float]:
    """Means over the rows, under the names that they have in a metrics row."""
    gauges = {}
    if codec.options:
        gauges["certainty"] = _certainty(codec, parameters[:, : codec.options])
    if codec.box_size:
        if (std := _std(codec, parameters[:, codec.options :].astype(np.float64))) is not None:
            gauges["action_std"] = std
        gauges["at_bounds"] = _share_at_bounds(codec, samples[:, -codec.box_size :])
    return gauges


def _certainty(codec: ActionCodec, logits: np.ndarray) -> float:
    """The probability of each choice's likeliest option."""
    counts = np.concatenate([leaf.choices.counts for leaf in codec.choice_leaves.values()])
    starts = np.cumsum(counts) - counts
    shifted = logits - np.repeat(np.maximum.reduceat(logits, starts, 1), counts, 1)
    return float((1 / np.add.reduceat(np.exp(shifted), starts, 1)).mean(dtype=np.float64))


def _std(codec: ActionCodec, parameters: np.ndarray) -> float | None:
    """In half-ranges. None for a user's own distribution, whose units are unknown."""
    if isinstance(codec.continuous, Beta):
        a, b = codec.continuous.shapes(parameters)
        return float(2 * np.sqrt(a * b / ((a + b) ** 2 * (a + b + 1))).mean())
    if isinstance(codec.continuous, Gaussian) and codec.style != "raw":
        return float(np.exp(codec.continuous.split(parameters)[1]).mean())
    return None


def _share_at_bounds(codec: ActionCodec, samples: np.ndarray) -> float:
    if codec.style in _EDGES:
        low, high = _EDGES[codec.style]
    else:
        leaves = codec.box_leaves.values()
        low = np.concatenate([(x.space.low.ravel() - x.centre) / x.scale for x in leaves])
        high = np.concatenate([(x.space.high.ravel() - x.centre) / x.scale for x in leaves])
    return float(((samples <= low) | (samples >= high)).mean())
