"""How far a policy has moved from the behaviour on stored steps."""

import math
from typing import NamedTuple

import numpy as np

from surestep.maths.arrays import Array
from surestep.maths.distributions import ActionDistribution, Gaussian
from surestep.maths.refer import ReFER, ratios_of
from surestep.util.compiler import compiled


class ImportanceStatistics(NamedTuple):
    """One row per step. The gradients are in the policy's parameters."""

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
    """The KL is KL(behaviour || policy), or if `is_reverse`, KL(policy || behaviour)."""
    if type(distribution) is Gaussian and isinstance(policy, np.ndarray):
        log_ratios, *rest = _gaussian(np.ascontiguousarray(policy), behaviour, actions, is_reverse)
    else:
        log_ratios = distribution.log_prob(policy, actions) - distribution.log_prob(
            behaviour, actions
        )
        pair = (policy, behaviour) if is_reverse else (behaviour, policy)
        kl_gradient = distribution.kl_gradient(*pair, of_new=not is_reverse)
        rest = [distribution.kl(*pair), distribution.score(policy, actions), kl_gradient]
    ratios = ratios_of(log_ratios)
    return ImportanceStatistics(ratios, rules.near(ratios), *rest)


@compiled
def _gaussian(
    policy: np.ndarray, behaviour: np.ndarray, actions: np.ndarray, is_reverse: bool
) -> tuple[np.ndarray, ...]:
    """The same in one pass. As array operations on so few columns, it costs a quarter of a step."""
    rows, size = actions.shape
    log_ratios, kl = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
    score, kl_gradient = np.empty_like(policy), np.empty_like(policy)
    for mean in range(size):
        spread, log_std, precision = size + mean, math.nan, math.nan
        for row in range(rows):
            if policy[row, spread] != log_std:
                log_std = policy[row, spread]
                precision = math.exp(-2 * log_std)
            growth = policy[row, spread] - behaviour[row, spread]
            variance_ratio = math.exp(growth + growth) if growth else 1.0
            old_precision = precision * variance_ratio
            miss = actions[row, mean] - policy[row, mean]
            old_miss = actions[row, mean] - behaviour[row, mean]
            shift = policy[row, mean] - behaviour[row, mean]
            square = miss * miss * precision
            log_ratios[row] += 0.5 * (old_miss * old_miss * old_precision - square) - growth
            score[row, mean], score[row, spread] = miss * precision, square - 1
            if is_reverse:
                pull, stretch = shift * old_precision, variance_ratio - 1
                kl[row] += 0.5 * (stretch + shift * pull) - growth
            else:
                pull = shift * precision
                stretch = 1 - 1 / variance_ratio - shift * pull
                kl[row] += growth - 0.5 * stretch
            kl_gradient[row, mean], kl_gradient[row, spread] = pull, stretch
    return log_ratios, kl, score, kl_gradient
