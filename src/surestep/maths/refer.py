"""Remember and Forget Experience Replay (Novati and Koumoutsakos 2019, arXiv 1807.05827).

The rules take NumPy arrays or torch tensors, and know nothing of any learner.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.arrays import Array, as_array, namespace, to_numpy

MAX_LOG_RATIO = 7.0


@dataclass
class ReFER:
    """The two rules, and their state: beta, and the gradient steps so far.

    `ratio_clip`, `far_tolerance` and `anneal_rate` are the paper's C, D and A.
    With C = 0 this is plain replay.
    """

    batch_size: int
    replay_size: int
    ratio_clip: float = 4.0
    far_tolerance: float = 0.1
    anneal_rate: float = 5e-7
    beta: float = 1e-4
    steps: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            low = int(name.endswith("size"))
            high = 1 if name in ("far_tolerance", "beta") else math.inf
            if not (isinstance(value, int | float | np.number) and low <= value <= high):
                wanted = f"at least {low}" if high > 1 else "from 0 to 1"
                raise InputError(f"{name} must be a number, {wanted}; got {brief(value)}.")
        if not self.ratio_clip:
            self.beta = 1.0

    @property
    def annealing(self) -> float:
        """1 / (1 + A k), by which C and the learning rate shrink."""
        return 1 / (1 + self.anneal_rate * self.steps)

    @property
    def c_max(self) -> float:
        return 1 + self.ratio_clip * self.annealing if self.ratio_clip else math.inf

    @staticmethod
    def ratios(log_prob: Array, behaviour_log_prob: Array) -> Array:
        """pi(a|s) / mu(a|s), from log-densities of [steps], or of [steps, dimensions] to sum."""
        log_prob, behaviour_log_prob = as_array(log_prob), as_array(behaviour_log_prob)
        _check_alike(log_prob=log_prob, behaviour_log_prob=behaviour_log_prob)
        return ratios_of(_per_step(log_prob - behaviour_log_prob))

    def near(self, ratios: Array) -> Array:
        """Rule 1: only these steps give a learning gradient."""
        c_max, ratios = self.c_max, as_array(ratios)
        if not self.ratio_clip:
            return namespace(ratios).ones_like(ratios, dtype=bool)
        return (ratios > 1 / c_max) & (ratios < c_max)

    def loss(self, losses: Array, kl: Array, ratios: Array) -> Array:
        """Rule 2: the mean of beta * near * loss + (1 - beta) * KL, over all steps."""
        losses, kl, ratios = as_array(losses), _per_step(as_array(kl)), as_array(ratios)
        _check_alike(losses=losses, kl=kl, ratios=ratios)
        kept = namespace(losses).where(self.near(ratios), losses, 0)
        return (self.beta * kept + (1 - self.beta) * kl).mean()

    def update(self, far_fraction: float) -> None:
        """After each gradient step, with the far share of the whole memory."""
        self.steps += 1
        if self.ratio_clip:
            rate = min(1.0, 0.1 * self.batch_size / self.replay_size)
            self.beta = (1 - rate) * self.beta + rate * bool(far_fraction <= self.far_tolerance)


class FarCount:
    """Which rows of a memory are far, and how many, without a scan."""

    def __init__(self, rows: int) -> None:
        self.is_far: np.ndarray = np.zeros(rows, bool)
        self.count = 0

    def record(self, rows: Any, is_far: Any) -> None:
        """For sampled rows, or with False for evicted ones. A row may come twice."""
        rows, is_far, flags = to_numpy(as_array(rows)), to_numpy(as_array(is_far)), self.is_far
        changed = list(set(rows[flags[rows] != is_far].tolist()))
        if changed:
            before = np.count_nonzero(flags[changed])
            flags[rows] = is_far
            self.count += int(np.count_nonzero(flags[changed]) - before)

    def recount(self, is_far: Any) -> None:
        """From every row's flag. Do it now and then, since c_max shrinks."""
        self.is_far[:] = to_numpy(as_array(is_far))
        self.count = int(np.count_nonzero(self.is_far))


def ratios_of(log_ratios: Array) -> Array:
    return namespace(log_ratios).exp(log_ratios.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))


def _per_step(values: Array) -> Array:
    return values.reshape(len(values), -1).sum(1) if values.ndim > 1 else values


def _check_alike(**arrays: Array) -> None:
    """They would broadcast, silently."""
    if len({tuple(array.shape) for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
        raise InputError(f"These must have one shape, with steps first: {shapes}.")
