"""The setting `bound_penalty`, which keeps a clipped Gaussian's mean near the actions' bounds.

Far beyond a bound, every sample is clipped to the same action. The policy then explores nothing,
and gets no gradient to come back by.
"""

import numpy as np

from surestep.maths.arrays import Array, beside, namespace
from surestep.maths.distributions import Gaussian
from surestep.spaces.actions import ActionCodec


class BoundPenalty:
    """weight * |mean - clip(mean)|^2, as a function of the distribution's parameters."""

    def __init__(self, weight: float, codec: ActionCodec) -> None:
        self._weight = weight
        self._means = slice(codec.options, codec.options + codec.continuous_size)
        extremes = np.outer([-1e30, 1e30], np.ones(codec.distribution.action_size))
        self._bounds = codec.within_bounds(extremes)[:, -codec.continuous_size :]

    @classmethod
    def of(cls, weight: float, codec: ActionCodec) -> "BoundPenalty | None":
        """Return the penalty, or None if it is always 0, as for any other distribution."""
        is_clipped = type(codec.continuous) is Gaussian and codec.style == "gaussian"
        return cls(weight, codec) if weight and is_clipped and codec.continuous_size else None

    def mean(self, parameters: Array) -> float:
        """Return the mean penalty of parameters [steps, parameter_size]."""
        return self._weight * float((self._excess(parameters) ** 2).sum()) / len(parameters)

    def gradient(self, parameters: Array) -> Array:
        """Return the gradient of each step's penalty, [steps, parameter_size]."""
        gradient = namespace(parameters).zeros_like(parameters)
        gradient[:, self._means] = 2 * self._weight * self._excess(parameters)
        return gradient

    def _excess(self, parameters: Array) -> Array:
        means = parameters[:, self._means]
        return means - means.clip(*beside(means, self._bounds))
