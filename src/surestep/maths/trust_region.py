"""The trust-region step of TRPO (Schulman et al. 2015, arXiv 1502.05477, appendix C).

This file stands alone and runs on Python 3.9. It asks only arithmetic and `@` of its vectors,
so they may be torch tensors on any device, or NumPy arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor


class Surrogate(Protocol):
    """The objective and the constraint around the policy's present parameters."""

    def gradient(self) -> Tensor:
        """The surrogate's gradient."""

    def fisher_product(self, vector: Tensor) -> Tensor:
        """The Hessian of mean KL(old || new) at new = old, times a vector. No damping."""

    def measure(self, parameters: Tensor) -> tuple[float, float]:
        """The surrogate's improvement and mean KL(old || new) at other parameters."""


@dataclass(frozen=True)
class TrustRegion:
    max_kl: float = 0.01
    damping: float = 0.1
    cg_iterations: int = 10
    backtrack_ratio: float = 0.8
    max_backtracks: int = 15
    accept_ratio: float = 0.0


class Rejection(str, Enum):
    NOT_FINITE = "not_finite"
    NO_GRADIENT = "no_gradient"
    NO_CURVATURE = "no_curvature"
    KL_TOO_LARGE = "kl_too_large"
    NO_IMPROVEMENT = "no_improvement"


@dataclass(frozen=True)
class Step:
    """Where the policy goes next. After a rejection, `parameters` is the start itself."""

    parameters: Tensor
    kl: float = 0.0
    improvement: float = 0.0
    backtracks: int = 0
    rejection: Rejection | None = None

    @property
    def accepted(self) -> bool:
        return self.rejection is None


def trust_region_step(
    problem: Surrogate, start: Tensor, region: TrustRegion, *, search: bool = True
) -> Step:
    """Maximise the surrogate subject to mean KL(old || new) <= max_kl.

    Returns new parameters and changes nothing, so a rejected step needs no rollback.
    Without the `search`, this is the natural policy gradient, whose KL may pass the limit.
    """

    def damped_product(vector: Tensor) -> Tensor:
        return problem.fisher_product(vector) + region.damping * vector

    gradient = problem.gradient()
    squared_length = float(gradient @ gradient)
    if not math.isfinite(squared_length):
        return Step(start, rejection=Rejection.NOT_FINITE)
    if squared_length == 0:
        return Step(start, rejection=Rejection.NO_GRADIENT)
    # The step does not depend on the gradient's length, and length 1 keeps float32 in range.
    unit_gradient = gradient / math.sqrt(squared_length)
    direction = conjugate_gradient(damped_product, unit_gradient, region.cg_iterations)
    curvature = float(direction @ damped_product(direction))
    if not 0 < curvature < math.inf:  # also true for NaN
        return Step(start, rejection=Rejection.NO_CURVATURE)
    full_step = direction * math.sqrt(2 * region.max_kl / curvature)
    if search:
        return line_search(problem, start, full_step, float(gradient @ full_step), region)
    improvement, kl = problem.measure(start + full_step)
    if not (math.isfinite(improvement) and math.isfinite(kl)):
        return Step(start, rejection=Rejection.NOT_FINITE)
    return Step(start + full_step, kl, improvement)


def line_search(
    problem: Surrogate, start: Tensor, full_step: Tensor, expected_gain: float, region: TrustRegion
) -> Step:
    """Shrink a step until its measured KL is within the limit and the surrogate improves."""
    rejection = Rejection.NO_IMPROVEMENT
    for backtracks in range(region.max_backtracks + 1):
        fraction = region.backtrack_ratio**backtracks
        candidate = start + fraction * full_step
        improvement, kl = problem.measure(candidate)
        if not (math.isfinite(improvement) and math.isfinite(kl)):
            rejection = Rejection.NOT_FINITE
        elif kl > region.max_kl:
            rejection = Rejection.KL_TOO_LARGE
        elif improvement <= max(region.accept_ratio * fraction * expected_gain, 0.0):
            rejection = Rejection.NO_IMPROVEMENT
        else:
            return Step(candidate, kl, improvement, backtracks)
    return Step(start, backtracks=region.max_backtracks, rejection=rejection)


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], target: Tensor, iterations: int, tolerance: float = 1e-10
) -> Tensor:
    """Solve A x = target, given the products of a symmetric positive definite A.

    The solution stops moving once the residual is `tolerance` of the target, or at a direction
    without curvature. That is done by masks, not branches, so a GPU never waits for the host.
    """
    solution = target * 0
    residual = direction = target
    squared_residual = residual @ residual
    small_enough = squared_residual * tolerance**2
    for _ in range(iterations):
        image = product(direction)
        curvature = direction @ image
        moving = (squared_residual > small_enough) & (curvature > 0)
        length = moving * squared_residual / (moving * curvature + ~moving)
        solution = solution + length * direction
        residual = residual - length * image
        previous, squared_residual = squared_residual, residual @ residual
        direction = residual + moving * squared_residual / (previous + ~moving) * direction
    return solution
