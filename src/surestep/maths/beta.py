"""Beta distributions, for actions between two bounds (Chou, Maturana and Scherer 2017)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from surestep.maths.arrays import Array, namespace, special

# Samples keep this far from 0 and 1, where the log-density is infinite.
MARGIN = 1e-6


@dataclass(frozen=True)
class Beta:
    """Independent Betas on [0, 1]. A row holds log(a - 1), then log(b - 1): each has one mode."""

    action_size: int

    @property
    def parameter_size(self) -> int:
        return 2 * self.action_size

    def centred(self, std: float) -> np.ndarray:
        """The row with its modes at 1/2 and this std, or a nearly flat one if that is too wide."""
        return np.full(self.parameter_size, np.log(max(1 / (8 * std**2) - 1.5, 0.1)))

    def shapes(self, parameters: Array) -> tuple[Array, Array]:
        return self._halves(1 + namespace(parameters).exp(parameters))

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        return stream.random((rows, self.action_size), np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        quantiles = special(noise).betaincinv(*self.shapes(parameters.astype(np.float64)), noise)
        return quantiles.clip(MARGIN, 1 - MARGIN).astype(parameters.dtype)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        """(a - 1) / (a + b - 2)."""
        return 0.5 + 0.5 * np.tanh(0.5 * np.subtract(*self._halves(parameters)))

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        xp, (a, b) = namespace(parameters), self.shapes(parameters)
        return ((a - 1) * xp.log(actions) + (b - 1) * xp.log1p(-actions) - _log_beta(a, b)).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        xp, (a, b) = namespace(parameters), self.shapes(parameters)
        mean_log, mean_log_rest = _mean_logs(a, b)
        in_shapes = xp.hstack([xp.log(actions) - mean_log, xp.log1p(-actions) - mean_log_rest])
        return in_shapes * xp.exp(parameters)

    def entropy(self, parameters: Array) -> Array:
        a, b = self.shapes(parameters)
        mean_log, mean_log_rest = _mean_logs(a, b)
        return (_log_beta(a, b) - (a - 1) * mean_log - (b - 1) * mean_log_rest).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        """In an exponential family, it is minus the Fisher matrix times the natural parameters."""
        return -self.fisher(parameters)(namespace(parameters).ones_like(parameters))

    def kl(self, old: Array, new: Array) -> Array:
        (a, b), (new_a, new_b) = self.shapes(old), self.shapes(new)
        mean_log, mean_log_rest = _mean_logs(a, b)
        normalisers = _log_beta(new_a, new_b) - _log_beta(a, b)
        return (normalisers + (a - new_a) * mean_log + (b - new_b) * mean_log_rest).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        xp = namespace(old)
        if not of_new:
            return self.fisher(old)(-xp.expm1(new - old))
        before, after = (xp.hstack(_mean_logs(*self.shapes(each))) for each in (old, new))
        return (after - before) * xp.exp(new)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """In (a, b), with t the trigamma function: diag(t(a), t(b)) - t(a + b) in every entry."""
        xp, trigamma = namespace(parameters), special(parameters).polygamma
        slopes = xp.exp(parameters)
        diagonal, common = (trigamma(1, x) for x in (1 + slopes, sum(self.shapes(parameters))))
        if xp is np:  # SciPy answers in float64
            diagonal, common = diagonal.astype(slopes.dtype), common.astype(slopes.dtype)

        def product(tangent: Array) -> Array:
            moved = slopes * tangent
            shared = common * sum(self._halves(moved))
            return slopes * (diagonal * moved - xp.hstack([shared, shared]))

        return product

    def _halves(self, rows: Array) -> tuple[Array, Array]:
        return rows[:, : self.action_size], rows[:, self.action_size :]


def _log_beta(a: Array, b: Array) -> Array:
    log_gamma = special(a).gammaln
    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


def _mean_logs(a: Array, b: Array) -> tuple[Array, Array]:
    """The expectations of log x and log(1 - x)."""
    digamma = special(a).digamma
    total = digamma(a + b)
    return digamma(a) - total, digamma(b) - total
