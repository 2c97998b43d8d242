"""Estimates of returns and advantages: GAE (on-policy) and Retrace (off-policy)."""

from typing import NamedTuple

import numpy as np

from surestep.errors import InputError
from surestep.maths.arrays import Array, as_array, beside, namespace, precise_beside, to_numpy
from surestep.util.compiler import compiled

# Retrace works on a table [rows, 5] with these columns, so a step's numbers share a cache line.
REWARD, VALUE, ADVANTAGE, RATIO, TARGET = range(5)
# Two bits of each row's flags. A row that is no step holds a truncated episode's last observation.
ENDS_RETURN, IS_STEP = 4, 8


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float = 0.99,
    gae_lambda: float = 0.95,
    durations: Array = None,
) -> Array:
    """Return generalised advantage estimates (Schulman et al. 2016, arXiv 1506.02438, eq. 16).

        delta[t] = r[t] + gamma (1 - terminated[t]) V(s[t+1]) - V(s[t])
        A[t] = delta[t] + gamma lambda A[t+1], where the sum stops at an episode's end

    The five arrays or tensors have one shape, [steps] or [steps, envs], and so has the result.
    If `values` is a tensor, the sums are taken on its device, and nothing is read from there.

    Args:
        rewards: r[t].
        values: V(s[t]).
        next_values: V(s[t+1]), of each step's own next observation, before any reset.
        terminated: Whether the episode terminated at the step, so that nothing is bootstrapped.
        truncated: Whether the episode was cut at the step, so that `next_values` stands in for
            the rest.
        gamma: The discount factor.
        gae_lambda: 0 gives the one-step TD error, and 1 the Monte Carlo advantage.
        durations: How long each step lasts. Its gamma is then gamma to that power.
    """
    given = rewards, values, next_values, terminated, truncated
    arrays = list(map(as_array, given if durations is None else (*given, durations)))
    if len({tuple(array.shape) for array in arrays}) > 1 or not arrays[0].ndim:
        shapes = ", ".join(str(tuple(array.shape)) for array in arrays)
        raise InputError(f"gae takes five arrays of one shape, with steps first; got {shapes}.")
    model, xp = arrays[1], namespace(arrays[1])
    reward, value, next_value, ends, cuts = (beside(model, each) for each in arrays[:5])
    discounts = gamma if durations is None else gamma ** precise_beside(model, durations)
    deltas = reward + discounts * xp.where(ends != 0, 0.0, next_value) - value
    goes_on = precise_beside(model, (ends == 0) & (cuts == 0))
    return _like(values, discounted_sums(deltas, discounts * gae_lambda * goes_on))


def discounted_sums(terms: Array, discounts: Array) -> Array:
    """Solve x[t] = terms[t] + discounts[t] x[t+1] along the first axis, with x = 0 past the end.

    Each pass doubles the steps that a sum covers, so log2(steps) array operations replace a loop.
    """
    sums, discounts = precise_beside(terms, terms), precise_beside(terms, discounts)
    reach, can_look = 1, isinstance(sums, np.ndarray)  # a look at a device would wait for it
    while reach < len(sums) and not (can_look and not discounts[:-reach].any()):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


def retrace(
    rewards: Array,
    values: Array,
    ratios: Array,
    last_value: float = 0.0,
    gamma: float = 0.99,
    trace_lambda: float = 1.0,
    advantages: Array = None,
) -> Array:
    """Return the Retrace targets of one episode (Munos et al. 2016, arXiv 1606.02647), [steps].

        Q[t] = r[t] + gamma (V[t+1] + lambda min(1, ratio[t+1]) (Q[t+1] - A[t+1] - V[t+1]))

    Args:
        rewards: r, [steps].
        values: V(s), [steps].
        ratios: pi(a|s) / mu(a|s), [steps], where mu is the policy that chose the action.
        last_value: The value of the last observation, or 0 if the episode terminated.
        gamma: The discount factor.
        trace_lambda: 0 gives one-step targets.
        advantages: A(s, a), [steps]. The default is 0, as in V-RACER.
    """
    given = rewards, values, ratios, *(() if advantages is None else (advantages,))
    arrays = [to_numpy(as_array(each)) for each in given]
    if len({array.shape for array in arrays}) > 1 or arrays[0].ndim != 1:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise InputError(f"retrace takes arrays with one number for each step; got {shapes}.")
    steps = len(arrays[0])
    table, flags = np.zeros((steps + 1, 5)), np.zeros(steps + 1, np.uint8)
    for column, array in zip((REWARD, VALUE, RATIO, ADVANTAGE), arrays, strict=False):
        table[:steps, column] = array
    table[steps, VALUE], flags[:steps] = float(last_value), IS_STEP
    rule = RetraceRule(1.0, float(gamma), float(trace_lambda), True, np.zeros(0, np.float32))
    retrace_backwards(table, flags, steps, steps, tuple(rule))
    return _like(values, table[:steps, TARGET].copy())


class RetraceRule(NamedTuple):
    """The constants of `retrace`. Without `uses_ratios`, the targets are those of TD(lambda).

    `durations` [rows] are the powers of gamma. It is empty if every step lasts one unit.
    """

    reward_scale: float
    gamma: float
    trace_lambda: float
    uses_ratios: bool
    durations: np.ndarray


@compiled
def retrace_backwards(
    table: np.ndarray, flags: np.ndarray, end: int, count: int, rule: tuple
) -> None:
    """Renew the targets of the `count` rows before `end`, last first. The rows form a ring."""
    row = end
    for _ in range(count):
        row = (row if row else len(flags)) - 1
        _retrace_step(table, flags, row, *rule)


@compiled
def retrace_rows(table: np.ndarray, flags: np.ndarray, rows: np.ndarray, rule: tuple) -> np.ndarray:
    """Renew the targets of some rows, each from the row after it, and return them."""
    targets = np.empty(len(rows), np.float32)
    for index in range(len(rows)):
        targets[index] = _retrace_step(table, flags, rows[index], *rule)
    return targets


@compiled
def _retrace_step(
    table: np.ndarray,
    flags: np.ndarray,
    row: int,
    reward_scale: float,
    gamma: float,
    trace_lambda: float,
    uses_ratios: bool,
    durations: np.ndarray,
) -> float:
    """Apply the recursion of `retrace` to one row."""
    after = row + 1 if row + 1 < len(flags) else 0
    target = reward_scale * table[row, REWARD]
    if not flags[row] & ENDS_RETURN:
        future = table[after, VALUE]
        if flags[after] & IS_STEP:
            error = table[after, TARGET] - future
            if uses_ratios:
                error = min(1.0, table[after, RATIO]) * (error - table[after, ADVANTAGE])
            future += trace_lambda * error
        target += (gamma ** durations[row] if len(durations) else gamma) * future
    table[row, TARGET] = target
    return target


def _like(given: Array, result: Array) -> Array:
    """Return the result as a tensor of the same type and device, if a tensor was given."""
    if not hasattr(given, "new_tensor"):
        return result
    return beside(given, result).to((given if given.is_floating_point() else given.float()).dtype)
