"""Families of action distributions, as formulas over rows of parameters.

Parameters are [rows, parameter_size] and actions [rows, action_size], both floating point.
Every quantity is summed over the dimensions of an action.

Beta distributions, for actions between two bounds (Chou, Maturana and Scherer 2017).

Independent distributions side by side, in parameters, noise and actions.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from surestep.maths.arrays import Array, cast, namespace, special

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The logit of a masked option. Its probability is exactly 0, and unlike -inf it makes no NaN.
MASKED = -1e30


class ActionDistribution(Protocol):
    @property
    def parameter_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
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

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.standard_normal((rows, self.action_size), np.float32)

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

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.gumbel(size=(rows, self.parameter_size)).astype(np.float32)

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

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return rng.random((rows, self.action_size), np.float32)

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


def side_by_side(widths: Sequence[int]) -> list[slice]:
    edges = itertools.accumulate(widths, initial=0)
    return [slice(left, right) for left, right in itertools.pairwise(edges)]


class Product:
    def __init__(self, parts: Sequence[ActionDistribution]) -> None:
        self.parts = tuple(parts)
        self.parameter_size = sum(part.parameter_size for part in parts)
        self.action_size = sum(part.action_size for part in parts)
        self._parameter_columns = side_by_side([part.parameter_size for part in parts])
        self._action_columns = side_by_side([part.action_size for part in parts])
        unused = np.random.default_rng(0)
        self._noise_columns = side_by_side([part.noise(unused, 1).shape[1] for part in parts])

    def _each(
        self, *parameters: Array, actions: Array = None
    ) -> Iterator[tuple[ActionDistribution, list]]:
        """Each part, with its own columns of the arrays."""
        columns = zip(self.parts, self._parameter_columns, self._action_columns, strict=True)
        for part, parameter_columns, action_columns in columns:
            own = [array[:, parameter_columns] for array in parameters]
            yield part, own if actions is None else [*own, actions[:, action_columns]]

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return np.hstack([part.noise(rng, rows) for part in self.parts])

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        parts = zip(self._each(parameters), self._noise_columns, strict=True)
        samples = [part.sample(own, noise[:, columns]) for (part, (own,)), columns in parts]
        return np.hstack(samples, dtype=parameters.dtype)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        modes = [part.mode(*own) for part, own in self._each(parameters)]
        return np.hstack(modes, dtype=parameters.dtype)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return sum(part.log_prob(*own) for part, own in self._each(parameters, actions=actions))

    def score(self, parameters: Array, actions: Array) -> Array:
        scores = [part.score(*own) for part, own in self._each(parameters, actions=actions)]
        return namespace(parameters).hstack(scores)

    def entropy(self, parameters: Array) -> Array:
        return sum(part.entropy(*own) for part, own in self._each(parameters))

    def entropy_gradient(self, parameters: Array) -> Array:
        gradients = [part.entropy_gradient(*own) for part, own in self._each(parameters)]
        return namespace(parameters).hstack(gradients)

    def kl(self, old: Array, new: Array) -> Array:
        return sum(part.kl(*own) for part, own in self._each(old, new))

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        gradients = [part.kl_gradient(a, b, of_new) for part, (a, b) in self._each(old, new)]
        return namespace(old).hstack(gradients)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        products = [part.fisher(*own) for part, own in self._each(parameters)]
        blocks = list(zip(products, self._parameter_columns, strict=True))
        xp = namespace(parameters)
        return lambda tangent: xp.hstack([product(tangent[:, own]) for product, own in blocks])


class Repeated:
    """A product of like parts. Each becomes a row of its own, so one call serves them all."""

    def __init__(self, part: ActionDistribution, times: int) -> None:
        self.part, self.times = part, times
        self.parameter_size = times * part.parameter_size
        self.action_size = times * part.action_size

    def _across(self, formula: Callable[..., Array], *arrays: Array) -> Array:
        rows = len(arrays[0])
        result = formula(*(array.reshape(rows * self.times, -1) for array in arrays))
        return result.reshape(rows, -1)

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        return self.part.noise(rng, rows * self.times).reshape(rows, -1)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self._across(self.part.sample, parameters, noise)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return self._across(self.part.mode, parameters)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return self._across(self.part.log_prob, parameters, actions).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        return self._across(self.part.score, parameters, actions)

    def entropy(self, parameters: Array) -> Array:
        return self._across(self.part.entropy, parameters).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        return self._across(self.part.entropy_gradient, parameters)

    def kl(self, old: Array, new: Array) -> Array:
        return self._across(self.part.kl, old, new).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        return self._across(lambda a, b: self.part.kl_gradient(a, b, of_new), old, new)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        product = self.part.fisher(parameters.reshape(len(parameters) * self.times, -1))
        return lambda tangent: self._across(product, tangent)
