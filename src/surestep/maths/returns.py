"""Discounted sums over flat rows that are cut into segments."""

import numpy as np

from surestep.errors import InputError
from surestep.maths.arrays import Array, as_array, to_numpy


def discounted_sums(terms: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Solve x[t] = terms[t] + discounts[t] * x[t + 1], with x = 0 past the end.

    Each pass doubles the rows that a sum covers, so log2(rows) array operations replace a loop.
    """
    sums, discounts = terms.astype(np.float64), discounts.astype(np.float64)
    reach = 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] *= discounts[reach:]
        reach *= 2
    return sums


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
) -> Array:
    """Generalised advantages of arrays or tensors of one shape, [steps] or [steps, envs].

    `next_values` are of each step's own next observation, before any reset.
    """
    given = rewards, values, next_values, terminated, truncated
    arrays = [to_numpy(as_array(each)) for each in given]
    if len({array.shape for array in arrays}) > 1 or not arrays[0].ndim:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"gae takes five arrays of one shape, with steps first; got {shapes}.")
    reward, value, next_value, ends, cuts = arrays
    errors = reward + gamma * np.where(ends, 0.0, next_value) - value
    advantages = discounted_sums(errors, gamma * gae_lambda * ~np.logical_or(ends, cuts))
    return _like(values, advantages)


def retrace(
    rewards: Array,
    values: Array,
    ratios: Array,
    last_value: float = 0.0,
    gamma: float = 0.99,
    trace_lambda: float = 1.0,
    advantages: Array = None,
) -> Array:
    """The targets of one episode's steps (Munos et al. 2016, arXiv 1606.02647).

    Q[t] = r[t] + gamma (V[t+1] + lambda min(1, ratio[t+1]) (Q[t+1] - A[t+1] - V[t+1])).
    `last_value` is of the last observation: 0 if the episode terminated.
    """
    given = rewards, values, ratios, *(() if advantages is None else (advantages,))
    arrays = [to_numpy(as_array(each)).astype(np.float64) for each in given]
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"retrace takes arrays with one number for each step; got {shapes}.")
    reward, value, ratio, *advantage = arrays
    traces = np.append(trace_lambda * np.minimum(1, ratio[1:]), 0)
    next_values, next_q = (
        np.append(x[1:], float(last_value)) for x in (value, sum(advantage, value))
    )
    terms = reward + gamma * (next_values - traces * next_q)
    return _like(values, discounted_sums(terms, gamma * traces))


def _like(given: Array, result: np.ndarray) -> Array:
    if not hasattr(given, "new_tensor"):
        return result
    return (given if given.is_floating_point() else given.float()).new_tensor(result)


def standardized(advantages: np.ndarray) -> np.ndarray:
    """Mean 0 and spread 1. All 0 where they differ by rounding alone, which is no signal."""
    mean, spread = advantages.mean(), advantages.std()
    if spread <= 1e-5 * abs(mean):  # a float32 critic gives equal rows unequal last bits
        return np.zeros_like(advantages)
    return (advantages - mean) / spread


def explained_variance(values: np.ndarray, targets: np.ndarray) -> float | None:
    """1 for perfect values, 0 for constant ones; None if the targets do not vary."""
    variance = targets.var()
    return float(1 - (targets - values).var() / variance) if variance > 0 else None
