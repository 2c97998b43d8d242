"""The step of Constrained Policy Optimization (Achiam et al. 2017, arXiv 1705.10528).

With the reward surrogate's gradient g, each cost surrogate's gradient b_i, each cost's excess c_i
over its limit, and the damped Fisher matrix H, the step x solves:

    maximise    g' x
    subject to  x' H x / 2 <= max_kl,  and  c_i + b_i' x <= 0 for each limit

The solution lies in the span of H^-1 g and the H^-1 b_i. In an orthonormal basis of that span, it
is a problem of a few numbers, which is solved exactly for any number of limits.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from surestep.maths.trust_region import Rejection, Step, Surrogate, TrustRegion, conjugate_gradient

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import Tensor

ROUNDING = 1e-6  # of a cost's reach: a smaller rise cannot be told from a step along its limit
_BISECTIONS = 45
_LONGEST_PULL = 1e5  # in radii of the trust region
_LEAST_EIGENVALUE = 1e-6  # of the largest: below it, a direction is float32's rounding


class ConstrainedSurrogate(Surrogate, Protocol):
    """A `Surrogate` that also has a surrogate of each cost, in the same unit as its excess."""

    def cost_gradients(self) -> Sequence[Tensor]:
        """Return the gradient b_i of each cost's surrogate, [weights]."""

    def measure_costs(self, parameters: Tensor) -> Sequence[float]:
        """Return by how much each cost's surrogate rises at other parameters.

        Args:
            parameters: The candidate, [weights].
        """


@dataclass(frozen=True)
class ConstrainedStep(Step):
    """The result of a step under limits on costs, which has all that a `Step` has.

    Attributes:
        is_recovery: Whether no point of the trust region kept all the limits.
    """

    is_recovery: bool = False


def constrained_step(
    problem: ConstrainedSurrogate,
    start: Tensor,
    region: TrustRegion,
    excess: Sequence[float],
    *,
    margins: Sequence[float] | None = None,
    efforts: Sequence[float] | None = None,
) -> ConstrainedStep:
    """Maximise the surrogate subject to the KL limit and to a limit on each cost.

    If no step within the KL limit keeps all limits, a recovery step minimises the largest scaled
    violation, (c_i + b_i' x) / sqrt(b_i' H^-1 b_i), and may lose reward. A cost whose gradient is 0
    cannot be changed, and is left out.

    A line search shrinks the step until the measured KL is within its limit, no cost has risen by
    more than its slack, and, if all limits held before, the surrogate has improved.

    Args:
        problem: The surrogates and the KL constraint around `start`.
        start: The policy's current parameters, [weights].
        region: The KL limit, and the settings of the solver and of the line search.
        excess: For each cost, its present value less its limit. It is negative if the limit holds.
        margins: For each cost, a further fall to ask for, as a share of its reach. That is the most
            that one step could take off it, sqrt(2 max_kl b_i' H^-1 b_i).
        efforts: For each cost, the largest share of its reach by which it need fall. The rest of
            the step then goes to the reward, even far above a limit.

    Returns:
        The new parameters with their measured KL and improvement, or the reason for a rejection.
    """

    def damped_product(vector: Tensor) -> Tensor:
        return problem.fisher_product(vector) + region.damping * vector

    gradients, costs = [problem.gradient(), *problem.cost_gradients()], np.array(excess, float)
    if len(gradients) != 1 + len(costs):
        raise ValueError(f"There are {len(gradients) - 1} cost gradients for {len(costs)} limits.")
    lengths = [math.sqrt(float(each @ each)) for each in gradients]
    if not np.isfinite([*lengths, *costs]).all():
        return ConstrainedStep(start, rejection=Rejection.NOT_FINITE)
    directions = [
        conjugate_gradient(damped_product, each / length, region.cg_iterations)
        for each, length in zip(gradients, lengths, strict=True)
        if length
    ]
    if not directions:
        return ConstrainedStep(start, rejection=Rejection.NO_GRADIENT)
    # The products are measured anew, so the problem is exact although conjugate gradient is not.
    curvatures = _products(list(map(damped_product, directions)), directions)
    if not (np.isfinite(curvatures).all() and (curvatures.diagonal() > 0).all()):
        return ConstrainedStep(start, rejection=Rejection.NO_CURVATURE)
    basis = _orthonormal_basis(curvatures) * math.sqrt(2 * region.max_kl)
    slopes = _products(gradients, directions) @ basis
    reach = np.linalg.norm(slopes[1:], axis=1)
    costs = costs if margins is None else costs + np.array(margins) * reach
    asked = costs if efforts is None else np.minimum(costs, np.array(efforts) * reach)
    point, is_recovery = _solve_in_unit_ball(slopes[0], slopes[1:], asked)
    full_step = sum(x * each for x, each in zip((basis @ point).tolist(), directions, strict=True))

    gain, rises = slopes[0] @ point, slopes[1:] @ point
    rejection = Rejection.NO_IMPROVEMENT
    for backtracks in range(region.max_backtracks + 1):
        fraction = region.backtrack_ratio**backtracks
        candidate = start + fraction * full_step
        improvement, kl = problem.measure(candidate)
        # A recovery may plan to give up a little of one limit for much of another.
        allowed = np.maximum(-costs, 0) + is_recovery * 2 * fraction * np.maximum(rises, 0)
        least = max(region.accept_ratio * fraction * gain, 0.0) if (costs <= 0).all() else -math.inf
        if not (math.isfinite(improvement) and math.isfinite(kl)):
            rejection = Rejection.NOT_FINITE
        elif kl > region.max_kl:
            rejection = Rejection.KL_TOO_LARGE
        elif not (np.array(problem.measure_costs(candidate)) <= allowed + ROUNDING * reach).all():
            rejection = Rejection.COST_ROSE
        elif improvement <= least:
            rejection = Rejection.NO_IMPROVEMENT
        else:
            return ConstrainedStep(candidate, kl, improvement, backtracks, None, is_recovery)
    return ConstrainedStep(start, 0.0, 0.0, region.max_backtracks, rejection, is_recovery)


def _products(rows: Sequence[Tensor], columns: Sequence[Tensor]) -> np.ndarray:
    return np.array([[float(row @ column) for column in columns] for row in rows])


def _orthonormal_basis(curvatures: np.ndarray) -> np.ndarray:
    """Return columns of weights on the directions, for which H becomes the identity."""
    scales = curvatures.diagonal() ** -0.5
    values, vectors = np.linalg.eigh((curvatures + curvatures.T) / 2 * np.outer(scales, scales))
    kept = values > _LEAST_EIGENVALUE * values[-1]
    return scales[:, None] * vectors[:, kept] / np.sqrt(values[kept])


def _solve_in_unit_ball(
    gain: np.ndarray, slopes: np.ndarray, excess: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Maximise gain' y with |y| <= 1 and excess + slopes y <= 0. Also say if that is impossible.

    The feasible point nearest to t * gain is the best of its length, and that length grows with t.
    """
    lengths = np.linalg.norm(slopes, axis=1)
    can_change = lengths > 0
    normals, gaps = (
        slopes[can_change] / lengths[can_change, None],
        excess[can_change] / lengths[can_change],
    )
    gaps = gaps.clip(min=-2)  # no point of the ball comes near a limit that is further away
    origin, direction = np.zeros_like(gain), gain / (np.linalg.norm(gain) or 1)

    def fits(target: np.ndarray, violation: float) -> bool:
        return bool(np.linalg.norm(_nearest(target, normals, gaps - violation)) <= 1)

    if (gaps + normals @ direction <= 0).all():
        return direction, False
    if not fits(origin, 0):
        worst = gaps.max()
        violation = _last_that(lambda x: fits(origin, x), worst, max(worst - 1, 0))
        return _nearest(origin, normals, gaps - violation), True
    log_pull = _last_that(lambda x: fits(math.exp(x) * direction, 0), -30, math.log(_LONGEST_PULL))
    return _nearest(math.exp(log_pull) * direction, normals, gaps), False


def _last_that(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """Bisect for where a condition that holds at `inside` ends, on the way to `outside`."""
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def _nearest(target: np.ndarray, normals: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Return the point with gaps + normals y <= 0 that is nearest to `target`, or infinities.

    This is least distance programming (Lawson and Hanson 1974, chapter 23).
    """
    from scipy.optimize import nnls  # slow to import

    violations = gaps + normals @ target
    if (unit := violations.max()) <= 0:
        return target
    matrix, wanted = np.vstack([-normals.T, violations / unit]), np.r_[np.zeros_like(target), 1]
    residual = matrix @ nnls(matrix, wanted)[0] - wanted
    if residual[-1] > -1e-12:
        return np.full_like(target, np.inf)
    return target - unit * residual[:-1] / residual[-1]
