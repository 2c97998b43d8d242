"""The trust-region step of TRPO (Schulman et al. 2015, arXiv 1502.05477, appendix C).

The step maximises a surrogate objective subject to mean KL(old || new) <= max_kl. In this file,
"parameters" are the policy's weights as one flat vector, [weights].

This file stands alone and runs on Python 3.9. It asks only arithmetic and `@` of its vectors, so
they may be torch tensors on any device, or NumPy arrays.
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
    """The objective and the constraint of one update, around the policy's current parameters."""

    def gradient(self) -> Tensor:
        """Return the gradient g of the surrogate objective, [weights]."""

    def fisher_product(self, vector: Tensor) -> Tensor:
        """Return F v without damping, [weights].

        The Fisher matrix F is the Hessian of mean KL(old || new), at new = old.

        Args:
            vector: v, [weights].
        """

    def measure(self, parameters: Tensor) -> tuple[float, float]:
        """Return the surrogate's improvement, and mean KL(old || new), at other parameters.

        Args:
            parameters: The candidate, [weights].
        """


@dataclass(frozen=True)
class TrustRegion:
    """The settings of a trust-region step.

    Args:
        max_kl: The limit on the mean KL divergence from the old policy to the new one.
        damping: The number that is added to the diagonal of the Fisher matrix.
        cg_iterations: The number of iterations of the conjugate gradient method.
        backtrack_ratio: The factor by which the line search shrinks the step each time.
        max_backtracks: How often the line search may shrink the step before it rejects the step.
        accept_ratio: A step must improve the surrogate by more than this share of the improvement
            that the gradient predicts. At 0, any improvement is enough.
    """

    max_kl: float = 0.01
    damping: float = 0.1
    cg_iterations: int = 10
    backtrack_ratio: float = 0.8
    max_backtracks: int = 15
    accept_ratio: float = 0.0


class Rejection(str, Enum):
    """The reason why a step was rejected.

    - NOT_FINITE: the gradient, the improvement or the KL divergence was NaN or infinite.
    - NO_GRADIENT: the gradient was exactly 0.
    - NO_CURVATURE: the curvature along the search direction was not positive and finite.
    - KL_TOO_LARGE: the smallest step that the line search tried still exceeded `max_kl`.
    - NO_IMPROVEMENT: the smallest step that the line search tried did not improve the surrogate
        enough.
    - COST_ROSE: under limits on costs, the smallest step still raised a cost beyond its slack.
    - NOTHING_TO_GAIN: under `hold_when_solved`, the batch could not have gone better.
    """

    NOT_FINITE = "not_finite"
    NO_GRADIENT = "no_gradient"
    NO_CURVATURE = "no_curvature"
    KL_TOO_LARGE = "kl_too_large"
    NO_IMPROVEMENT = "no_improvement"
    COST_ROSE = "cost_rose"
    NOTHING_TO_GAIN = "nothing_to_gain"


@dataclass(frozen=True)
class Step:
    """The result of a trust-region step.

    Args:
        parameters: The policy's next parameters, [weights]. After a rejection, this is the `start`
            object itself.
        kl: The measured mean KL(old || new), or 0 after a rejection.
        improvement: The measured improvement of the surrogate, or 0 after a rejection.
        backtracks: How often the line search shrank the step.
        rejection: Why the step was rejected, or None if the step was accepted.
    """

    parameters: Tensor
    kl: float = 0.0
    improvement: float = 0.0
    backtracks: int = 0
    rejection: Rejection | None = None

    @property
    def accepted(self) -> bool:
        """Whether the step was taken."""
        return self.rejection is None


def trust_region_step(
    problem: Surrogate, start: Tensor, region: TrustRegion, *, search: bool = True
) -> Step:
    """Maximise the surrogate subject to mean KL(old || new) <= max_kl.

    With the surrogate's gradient g, the Fisher matrix F, and A = F + damping * I:

        x = A^-1 g                                  by conjugate gradient
        full_step = sqrt(2 max_kl / (x' A x)) x     the quadratic model of the KL reaches max_kl

    A line search then shrinks the full step. The function changes neither the policy nor `start`,
    so a rejected step needs no rollback.

    Args:
        problem: The surrogate objective and the KL constraint around `start`.
        start: The policy's current parameters, [weights].
        region: The KL limit, and the settings of the solver and of the line search.
        search: Whether to run the line search. Without it, the step is the natural policy gradient,
            whose KL divergence may exceed the limit.

    Returns:
        The new parameters with their measured KL and improvement, or the reason for a rejection.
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
    """Shrink a step until its measured KL is within the limit and the surrogate improves.

    Candidate k is start + backtrack_ratio^k * full_step, for k = 0, ..., max_backtracks.
    `expected_gain` is g' full_step, the improvement that the gradient predicts for the full step.
    """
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
    """Solve A x = target approximately, for a symmetric positive definite matrix A.

    The solution stops moving once the residual is small enough, or at a direction without
    curvature. Masks do that, and not branches, so a GPU never waits for the host.

    Args:
        product: The function v -> A v, on vectors [n].
        target: The right-hand side, [n].
        iterations: The number of iterations. Each one calls `product` once.
        tolerance: The residual is small enough at |A x - target| <= tolerance * |target|.

    Returns:
        The solution x, [n].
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
