"""Remember and Forget Experience Replay (Novati and Koumoutsakos 2019, arXiv 1807.05827).

A replayed step has the importance ratio rho = pi(a|s) / mu(a|s), where mu is the behaviour policy
that chose the action. The step is "near" while 1 / c_max < rho < c_max, and otherwise "far".

- Rule 1: a far step gives no learning gradient.
- Rule 2: the loss of every step is mixed with KL(mu || pi), by a weight beta that is steered so
  that a share D of the replay buffer is far.

Everything here takes NumPy arrays or torch tensors, and knows nothing of any learner.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from surestep.errors import InputError, brief
from surestep.maths.arrays import Array, as_array, namespace, to_numpy
from surestep.maths.distributions import ActionDistribution, Gaussian
from surestep.util.compiler import compiled

MAX_LOG_RATIO = 7.0


@dataclass
class ReFER:
    """The two rules of ReF-ER, and their state.

    Attributes:
        batch_size: The steps in a minibatch.
        replay_size: The steps in the replay buffer. Beta moves at the rate
            0.1 batch_size / replay_size.
        ratio_clip: The paper's C, which makes c_max = 1 + C at first. 0 gives plain replay.
        far_tolerance: The paper's D, the share of far steps that beta aims at.
        anneal_rate: The paper's A. See `annealing`.
        beta: The weight of the learner's loss, against 1 - beta for the KL.
        steps: The gradient steps so far, k.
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
        """The factor 1 / (1 + A k), by which C and the learning rate shrink."""
        return 1 / (1 + self.anneal_rate * self.steps)

    @property
    def c_max(self) -> float:
        """The largest ratio of a near step: 1 + C / (1 + A k)."""
        return 1 + self.ratio_clip * self.annealing if self.ratio_clip else math.inf

    @staticmethod
    def ratios(log_prob: Array, behaviour_log_prob: Array) -> Array:
        """Return the importance ratios rho = pi(a|s) / mu(a|s), [steps].

        Args:
            log_prob: log pi(a|s), [steps], or [steps, dimensions] to be summed.
            behaviour_log_prob: log mu(a|s) of the policy that chose each action, in that shape.
        """
        log_prob, behaviour_log_prob = as_array(log_prob), as_array(behaviour_log_prob)
        _check_alike(log_prob=log_prob, behaviour_log_prob=behaviour_log_prob)
        return _clipped_exp(_per_step(log_prob - behaviour_log_prob))

    def near(self, ratios: Array) -> Array:
        """Return whether each step is near, [steps].

        Args:
            ratios: rho, [steps].
        """
        c_max, ratios = self.c_max, as_array(ratios)
        if not self.ratio_clip:
            return namespace(ratios).ones_like(ratios, dtype=bool)
        return (ratios > 1 / c_max) & (ratios < c_max)

    def loss(self, losses: Array, kl: Array, ratios: Array) -> Array:
        """Return the scalar mean(beta * near * losses + (1 - beta) * kl), over all steps.

        Args:
            losses: The learner's own loss for each step, [steps].
            kl: The KL between the behaviour and the policy, [steps] or [steps, dimensions].
            ratios: rho, [steps].
        """
        losses, kl, ratios = as_array(losses), _per_step(as_array(kl)), as_array(ratios)
        _check_alike(losses=losses, kl=kl, ratios=ratios)
        kept = namespace(losses).where(self.near(ratios), losses, 0)
        return (self.beta * kept + (1 - self.beta) * kl).mean()

    # The next two are the derivative of `loss`, for the learners' fast gradients.

    @staticmethod
    def drop_far(slopes: Array, near: Array) -> Array:
        """Apply rule 1 to derivatives [steps]: return near * slopes / steps."""
        return namespace(slopes).where(near, slopes, 0) * (1 / len(slopes))

    def add_penalty(self, gradient: Array, kl_gradient: Array) -> Array:
        """Apply rule 2: return beta * gradient + (1 - beta) * kl_gradient / steps.

        Both are [steps, parameter_size], and `gradient` has been through `drop_far`.
        """
        return self.beta * gradient + (1 - self.beta) / len(gradient) * kl_gradient

    def update(self, far_fraction: float) -> None:
        """Count a gradient step, and move beta by the far share of the whole replay buffer.

        beta' = (1 - rate) beta + rate if that share is at most D, and (1 - rate) beta otherwise.

        Args:
            far_fraction: The share of the whole replay buffer that is far.
        """
        self.steps += 1
        if self.ratio_clip:
            rate = min(1.0, 0.1 * self.batch_size / self.replay_size)
            self.beta = (1 - rate) * self.beta + rate * bool(far_fraction <= self.far_tolerance)


class FarCount:
    """Keeps which rows of a replay buffer are far, and their `count`, without scanning them.

    Args:
        rows: The number of steps that the replay buffer can hold.
    """

    def __init__(self, rows: int) -> None:
        self.is_far: np.ndarray = np.zeros(rows, bool)
        self.count = 0

    def record(self, rows: Any, is_far: Any) -> None:
        """Set the flags of sampled rows, or of evicted ones.

        Args:
            rows: Indices into the replay buffer. One may come twice.
            is_far: A flag for each of those rows, or False for rows that are evicted.
        """
        rows, is_far, flags = to_numpy(as_array(rows)), to_numpy(as_array(is_far)), self.is_far
        changed = list(set(rows[flags[rows] != is_far].tolist()))
        if changed:
            before = np.count_nonzero(flags[changed])
            flags[rows] = is_far
            self.count += int(np.count_nonzero(flags[changed]) - before)

    def recount(self, is_far: Any) -> None:
        """Set every row's flag. Do it now and then, since c_max shrinks.

        Args:
            is_far: A flag for each row of the replay buffer.
        """
        self.is_far[:] = to_numpy(as_array(is_far))
        self.count = int(np.count_nonzero(self.is_far))


class ImportanceStatistics(NamedTuple):
    """How far the policy is from the behaviour, at each replayed step.

    Attributes:
        ratios: rho, [steps].
        near: [steps], whether rho is within ReF-ER's bounds.
        kl: [steps].
        score: [steps, parameter_size], the gradient of log pi(a|s) in the policy's parameters.
        kl_gradient: [steps, parameter_size], that of the KL.
    """

    ratios: Array
    near: Array
    kl: Array
    score: Array
    kl_gradient: Array


def importance_statistics(
    distribution: ActionDistribution,
    policy: Array,
    behaviour: Array,
    actions: Array,
    rules: ReFER,
    is_reverse: bool,
) -> ImportanceStatistics:
    """Compare the parameters of the policy and of the behaviour, both [steps, parameter_size].

    The KL is KL(behaviour || policy), or if `is_reverse`, KL(policy || behaviour).
    """
    if type(distribution) is Gaussian and isinstance(policy, np.ndarray):
        policy = np.ascontiguousarray(policy)
        log_ratios, *rest = _gaussian_statistics(policy, behaviour, actions, is_reverse)
    else:
        log_prob = distribution.log_prob
        log_ratios = log_prob(policy, actions) - log_prob(behaviour, actions)
        pair = (policy, behaviour) if is_reverse else (behaviour, policy)
        kl_gradient = distribution.kl_gradient(*pair, of_new=not is_reverse)
        rest = [distribution.kl(*pair), distribution.score(policy, actions), kl_gradient]
    ratios = _clipped_exp(log_ratios)
    return ImportanceStatistics(ratios, rules.near(ratios), *rest)


@compiled
def _gaussian_statistics(
    policy: np.ndarray, behaviour: np.ndarray, actions: np.ndarray, is_reverse: bool
) -> tuple[np.ndarray, ...]:
    """Return the log-ratios, the KL, the score and the KL's gradient of Gaussians, in one pass.

    As array operations on so few columns, these would cost a quarter of a gradient step.
    """
    rows, size = actions.shape
    log_ratios, kl = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
    score, kl_gradient = np.empty_like(policy), np.empty_like(policy)
    for mean in range(size):  # the column of a mean; `std` is that of its log-std
        std, log_std, precision = size + mean, math.nan, math.nan
        for row in range(rows):
            if policy[row, std] != log_std:
                log_std = policy[row, std]
                precision = math.exp(-2 * log_std)
            log_std_change = policy[row, std] - behaviour[row, std]
            variance_ratio = math.exp(log_std_change + log_std_change) if log_std_change else 1.0
            old_precision = precision * variance_ratio
            error = actions[row, mean] - policy[row, mean]
            old_error = actions[row, mean] - behaviour[row, mean]
            shift = policy[row, mean] - behaviour[row, mean]
            square = error * error * precision
            log_ratios[row] += (
                0.5 * (old_error * old_error * old_precision - square) - log_std_change
            )
            score[row, mean], score[row, std] = error * precision, square - 1
            if is_reverse:
                d_mean, d_log_std = shift * old_precision, variance_ratio - 1
                kl[row] += 0.5 * (d_log_std + shift * d_mean) - log_std_change
            else:
                d_mean = shift * precision
                d_log_std = 1 - 1 / variance_ratio - shift * d_mean
                kl[row] += log_std_change - 0.5 * d_log_std
            kl_gradient[row, mean], kl_gradient[row, std] = d_mean, d_log_std
    return log_ratios, kl, score, kl_gradient


def _clipped_exp(log_ratios: Array) -> Array:
    return namespace(log_ratios).exp(log_ratios.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))


def _per_step(values: Array) -> Array:
    return values.reshape(len(values), -1).sum(1) if values.ndim > 1 else values


def _check_alike(**arrays: Array) -> None:
    """Refuse arrays of different shapes, which would silently broadcast."""
    if len({tuple(array.shape) for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {tuple(array.shape)}" for name, array in arrays.items())
        raise InputError(f"These must have one shape, with steps first: {shapes}.")
