"""Families of action distributions, as formulas over rows of parameters.

Parameters are [rows, parameter_size] and actions [rows, action_size], both floating point.
Every quantity is summed over the dimensions of an action.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from surestep.maths.arrays import Array, cast, namespace

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The logit of a masked option. Its probability is exactly 0, and unlike -inf it makes no NaN.
MASKED = -1e30


class Family(Protocol):
    @property
    def parameter_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        """All the randomness of that many actions, so that it can be drawn in advance."""

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray: ...

    def mode(self, parameters: np.ndarray) -> np.ndarray: ...

    def log_prob(self, parameters: Array, actions: Array) -> Array: ...

    def score(self, parameters: Array, actions: Array) -> Array:
        """The gradient of each row's log-probability in its parameters."""

    def entropy(self, parameters: Array) -> Array: ...

    def entropy_gradient(self, parameters: Array) -> Array: ...

    def kl(self, old: Array, new: Array) -> Array:
        """KL(old || new) of each row."""

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        """In the new parameters, or in the old ones."""

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """The product with each row's Fisher matrix, in the distribution's own parameters."""


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. A row holds the means, then the logarithms of the stds."""

    action_size: int

    @property
    def parameter_size(self) -> int:
        return 2 * self.action_size

    def split(self, parameters: Array) -> tuple[Array, Array]:
        return parameters[:, : self.action_size], parameters[:, self.action_size :]

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        return stream.standard_normal((rows, self.action_size), np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        mean, log_std = self.split(parameters)
        # The copies are faster than strided arithmetic, where NumPy may also round differently.
        return mean.copy() + np.exp(log_std.copy()) * noise

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return parameters[:, : self.action_size]

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        mean, log_std = self.split(parameters)
        deviation = (actions - mean) * namespace(mean).exp(-log_std)
        return -(0.5 * deviation**2 + log_std + HALF_LOG_TWO_PI).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        xp = namespace(parameters)
        mean, log_std = self.split(parameters)
        inverse_std = xp.exp(-log_std)
        deviation = (actions - mean) * inverse_std
        return xp.hstack([deviation * inverse_std, deviation**2 - 1])

    def entropy(self, parameters: Array) -> Array:
        return (self.split(parameters)[1] + 0.5 + HALF_LOG_TWO_PI).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        gradient = namespace(parameters).zeros_like(parameters)
        gradient[:, self.action_size :] = 1
        return gradient

    def kl(self, old: Array, new: Array) -> Array:
        xp = namespace(old)
        shift, log_ratio = self.split(old - new)
        deviation = shift * xp.exp(-self.split(new)[1])
        return (0.5 * (xp.expm1(2 * log_ratio) + deviation**2) - log_ratio).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        xp = namespace(old)
        shift, log_ratio = self.split(old - new)
        pull, stretch = shift * xp.exp(-2 * self.split(new)[1]), xp.expm1(2 * log_ratio)
        return -xp.hstack([pull, stretch + shift * pull]) if of_new else xp.hstack([pull, stretch])

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """The matrix is diagonal: 1 / std^2 for each mean and 2 for each log-std."""
        xp = namespace(parameters)
        log_std = self.split(parameters)[1]
        diagonal = xp.hstack([xp.exp(-2 * log_std), xp.full_like(log_std, 2)])
        return lambda tangent: diagonal * tangent


@dataclass(frozen=True)
class Categorical:
    """One choice among several. A row holds logits, and an action is an index."""

    parameter_size: int
    action_size = 1

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        return stream.gumbel(size=(rows, self.parameter_size)).astype(np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self.mode(parameters + noise)  # the Gumbel-max trick

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return parameters.argmax(axis=1, keepdims=True)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return _log_softmax(parameters)[_chosen(actions)]

    def score(self, parameters: Array, actions: Array) -> Array:
        score = -namespace(parameters).exp(_log_softmax(parameters))
        score[_chosen(actions)] += 1
        return score

    def entropy(self, parameters: Array) -> Array:
        log_p = _log_softmax(parameters)
        return -(namespace(log_p).exp(log_p) * log_p).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        log_p = _log_softmax(parameters)
        return -namespace(log_p).exp(log_p) * (log_p + self.entropy(parameters)[:, None])

    def kl(self, old: Array, new: Array) -> Array:
        log_p = _log_softmax(old)
        return (namespace(log_p).exp(log_p) * (log_p - _log_softmax(new))).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        xp, log_p, log_q = namespace(old), _log_softmax(old), _log_softmax(new)
        return xp.exp(log_q) - xp.exp(log_p) if of_new else self.fisher(old)(log_p - log_q)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """The matrix is diag(p) - p p'."""
        p = namespace(parameters).exp(_log_softmax(parameters))
        return lambda tangent: p * (tangent - (p * tangent).sum(1)[:, None])


def _log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - xp.amax(logits, 1)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(1))[:, None]


def _chosen(actions: Array) -> tuple[Array, Array]:
    rows = namespace(actions).arange(len(actions), device=actions.device)
    return rows, cast(actions[:, 0], "int64")
