"""Action distributions, with their derivatives and Fisher matrices in closed form.

A distribution object holds only sizes. Its methods are pure functions of the distribution's
parameters, which are a policy network's outputs. All methods share these shapes:

    parameters, old, new    [batch, parameter_size]
    actions                 [batch, action_size], floating point even for discrete actions
    log_prob, entropy, kl   [batch], summed over the action dimensions
    gradients               [batch, parameter_size]

Sampling takes NumPy arrays. The other methods take NumPy arrays or torch tensors.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from surestep.maths.arrays import Array, cast, namespace, special

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# The logit of an invalid action. Its probability is exactly 0, and unlike -inf it makes no NaN.
MASKED = -1e30
# Beta samples keep this far from 0 and 1, where the log-density is infinite.
MARGIN = 1e-6


class ActionDistribution(Protocol):
    """The interface that rollouts and learners need of a distribution over actions."""

    @property
    def parameter_size(self) -> int: ...

    @property
    def action_size(self) -> int: ...

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """Draw all the randomness that `batch_size` actions need, [batch, noise_size].

        Noise does not depend on the parameters, so it can be drawn in advance.
        """

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the random actions [batch, action_size] that the given noise determines."""

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        """Return the most likely actions, [batch, action_size]."""

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        """Return the log-probability, or the log-density, of each action, [batch]."""

    def score(self, parameters: Array, actions: Array) -> Array:
        """Return the gradient of `log_prob` with respect to the parameters."""

    def entropy(self, parameters: Array) -> Array:
        """Return the entropy H = -E[log p], [batch]."""

    def entropy_gradient(self, parameters: Array) -> Array:
        """Return the gradient of `entropy` with respect to the parameters."""

    def kl(self, old: Array, new: Array) -> Array:
        """Return KL(old || new) = E_old[log p_old - log p_new], [batch]."""

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        """Return the gradient of KL(old || new) with respect to `new` if `of_new`, else `old`."""

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """Return the function v -> F v, where v and the result are [batch, parameter_size].

        Each sample has its own Fisher matrix F = E[score score'], in the distribution's parameters.
        F is also the Hessian of KL(old || new) with respect to `new`, at new = old.
        """


@dataclass(frozen=True)
class Gaussian:
    """A diagonal Gaussian. The parameters are all the means, and then all the log-stds."""

    action_size: int

    @property
    def parameter_size(self) -> int:
        return 2 * self.action_size

    def split(self, parameters: Array) -> tuple[Array, Array]:
        """Return the means and the log-stds, each [batch, action_size]."""
        return parameters[:, : self.action_size], parameters[:, self.action_size :]

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return rng.standard_normal((batch_size, self.action_size), np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return mean + std * noise, for standard normal noise."""
        mean, log_std = self.split(parameters)
        # The copies are faster than strided arithmetic, where NumPy may also round differently.
        return mean.copy() + np.exp(log_std.copy()) * noise

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return parameters[:, : self.action_size]

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        """Return -sum(z^2 / 2 + log std + log(2 pi) / 2), where z = (action - mean) / std."""
        mean, log_std = self.split(parameters)
        z = (actions - mean) * namespace(mean).exp(-log_std)
        return -(0.5 * z**2 + log_std + HALF_LOG_TWO_PI).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        """Return z / std for the means and z^2 - 1 for the log-stds, with z as in `log_prob`."""
        xp = namespace(parameters)
        mean, log_std = self.split(parameters)
        inverse_std = xp.exp(-log_std)
        z = (actions - mean) * inverse_std
        return xp.hstack([z * inverse_std, z**2 - 1])

    def entropy(self, parameters: Array) -> Array:
        """Return sum(log std + 1 / 2 + log(2 pi) / 2)."""
        return (self.split(parameters)[1] + 0.5 + HALF_LOG_TWO_PI).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        """Return 0 for the means and 1 for the log-stds."""
        gradient = namespace(parameters).zeros_like(parameters)
        gradient[:, self.action_size :] = 1
        return gradient

    def kl(self, old: Array, new: Array) -> Array:
        """Return KL(old || new) = sum((r^2 - 1 + z^2) / 2 - log r).

        Here r = std_old / std_new, and z = (mean_old - mean_new) / std_new.
        """
        xp = namespace(old)
        shift, log_ratio = self.split(old - new)
        z = shift * xp.exp(-self.split(new)[1])
        return (0.5 * (xp.expm1(2 * log_ratio) + z**2) - log_ratio).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        """Return the gradient of KL(old || new), for the means and then for the log-stds.

        With shift = mean_old - mean_new, u = shift / std_new^2 and v = (std_old / std_new)^2 - 1:

            dKL / d old = [u, v]
            dKL / d new = -[u, v + shift * u]
        """
        xp = namespace(old)
        shift, log_ratio = self.split(old - new)
        u, v = shift * xp.exp(-2 * self.split(new)[1]), xp.expm1(2 * log_ratio)
        return -xp.hstack([u, v + shift * u]) if of_new else xp.hstack([u, v])

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """Return v -> F v, where F is diagonal: 1 / std^2 for a mean, and 2 for a log-std."""
        xp = namespace(parameters)
        log_std = self.split(parameters)[1]
        diagonal = xp.hstack([xp.exp(-2 * log_std), xp.full_like(log_std, 2)])
        return lambda tangent: diagonal * tangent


@dataclass(frozen=True)
class Categorical:
    """One discrete dimension, with probabilities p = softmax(parameters).

    The parameters are one logit for each option. An action is an option's index, [batch, 1].
    """

    parameter_size: int
    action_size = 1

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return rng.gumbel(size=(batch_size, self.parameter_size)).astype(np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return argmax(logits + noise), which for Gumbel noise is a sample from p."""
        return self.mode(parameters + noise)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return parameters.argmax(axis=1, keepdims=True)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return log_softmax(parameters)[_action_indices(actions)]

    def score(self, parameters: Array, actions: Array) -> Array:
        """Return one_hot(action) - p."""
        score = -namespace(parameters).exp(log_softmax(parameters))
        score[_action_indices(actions)] += 1
        return score

    def entropy(self, parameters: Array) -> Array:
        """Return H = -sum(p * log p)."""
        log_p = log_softmax(parameters)
        return -(namespace(log_p).exp(log_p) * log_p).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        """Return -p * (log p + H), where H is the entropy."""
        log_p = log_softmax(parameters)
        return -namespace(log_p).exp(log_p) * (log_p + self.entropy(parameters)[:, None])

    def kl(self, old: Array, new: Array) -> Array:
        """Return sum(p * (log p - log q)), for the old probabilities p and the new ones q."""
        log_p = log_softmax(old)
        return (namespace(log_p).exp(log_p) * (log_p - log_softmax(new))).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        """Return q - p for the new logits, or F_old (log p - log q) for the old logits."""
        xp, log_p, log_q = namespace(old), log_softmax(old), log_softmax(new)
        return xp.exp(log_q) - xp.exp(log_p) if of_new else self.fisher(old)(log_p - log_q)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """Return v -> F v, where F = diag(p) - p p'."""
        p = namespace(parameters).exp(log_softmax(parameters))
        return lambda tangent: p * (tangent - (p * tangent).sum(1)[:, None])


def log_softmax(logits: Array) -> Array:
    """Return the log-probabilities [batch, options] of logits."""
    xp = namespace(logits)
    # NumPy finds the maxima of short rows ten times faster if it can go through whole columns.
    columns = np.ascontiguousarray(logits.T) if xp is np else logits.T
    shifted = logits - xp.amax(columns, 0)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(1))[:, None]


def _action_indices(actions: Array) -> tuple[Array, Array]:
    """Return the index that picks each sample's action from an array [batch, options]."""
    rows = namespace(actions).arange(len(actions), device=actions.device)
    return rows, cast(actions[:, 0], "int64")


@dataclass(frozen=True)
class Beta:
    """Independent Beta(a, b) distributions on [0, 1], for actions between two bounds.

    The parameters are all the log(a - 1), and then all the log(b - 1). So a and b exceed 1, and
    each dimension has a single mode (Chou, Maturana and Scherer 2017). In the equations, B is the
    beta function, and x is an action.
    """

    action_size: int

    @property
    def parameter_size(self) -> int:
        return 2 * self.action_size

    def centred(self, std: float) -> np.ndarray:
        """Return the parameters [parameter_size] with every mode at 1/2 and the given std.

        Beta(a, a) has the variance 1 / (8 a + 4), so a - 1 = 1 / (8 std^2) - 3 / 2. If the std is
        too wide for that, the result is the nearly flat Beta(1.1, 1.1).
        """
        return np.full(self.parameter_size, np.log(max(1 / (8 * std**2) - 1.5, 0.1)))

    def shapes(self, parameters: Array) -> tuple[Array, Array]:
        """Return the shape parameters a and b, each [batch, action_size]."""
        return self._split(1 + namespace(parameters).exp(parameters))

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return rng.random((batch_size, self.action_size), np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the inverse of the cumulative distribution function at uniform noise."""
        quantiles = special(noise).betaincinv(*self.shapes(parameters.astype(np.float64)), noise)
        return quantiles.clip(MARGIN, 1 - MARGIN).astype(parameters.dtype)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        """Return (a - 1) / (a + b - 2), computed as sigmoid(log(a - 1) - log(b - 1))."""
        return 0.5 + 0.5 * np.tanh(0.5 * np.subtract(*self._split(parameters)))

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        """Return sum((a - 1) log x + (b - 1) log(1 - x) - log B(a, b))."""
        xp, (a, b) = namespace(parameters), self.shapes(parameters)
        return ((a - 1) * xp.log(actions) + (b - 1) * xp.log1p(-actions) - _log_beta(a, b)).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        """Return [(a - 1) (log x - E[log x]), (b - 1) (log(1 - x) - E[log(1 - x)])]."""
        xp, (a, b) = namespace(parameters), self.shapes(parameters)
        log_x, log_1mx = _mean_logs(a, b)
        shape_score = xp.hstack([xp.log(actions) - log_x, xp.log1p(-actions) - log_1mx])
        return shape_score * xp.exp(parameters)

    def entropy(self, parameters: Array) -> Array:
        """Return sum(log B(a, b) - (a - 1) E[log x] - (b - 1) E[log(1 - x)])."""
        a, b = self.shapes(parameters)
        log_x, log_1mx = _mean_logs(a, b)
        return (_log_beta(a, b) - (a - 1) * log_x - (b - 1) * log_1mx).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        """Return -F 1, where F is the Fisher matrix and 1 is a vector of ones.

        In an exponential family with a constant base measure, the entropy's gradient is minus the
        Fisher matrix times the natural parameters. Those are (a - 1, b - 1) here, and the chain
        rule to their logarithms turns them into ones.
        """
        return -self.fisher(parameters)(namespace(parameters).ones_like(parameters))

    def kl(self, old: Array, new: Array) -> Array:
        """Return KL(old || new), with the expectations taken under the old distribution.

        KL = sum(log B(a_new, b_new) - log B(a, b)
                 + (a - a_new) E[log x] + (b - b_new) E[log(1 - x)])
        """
        (a, b), (new_a, new_b) = self.shapes(old), self.shapes(new)
        log_x, log_1mx = _mean_logs(a, b)
        normalisers = _log_beta(new_a, new_b) - _log_beta(a, b)
        return (normalisers + (a - new_a) * log_x + (b - new_b) * log_1mx).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        """Return the gradient of KL(old || new). With T = [log x, log(1 - x)], it is:

        dKL / d old = F_old (1 - exp(new - old))
        dKL / d new = (E_new[T] - E_old[T]) * exp(new)
        """
        xp = namespace(old)
        if not of_new:
            return self.fisher(old)(-xp.expm1(new - old))
        old_logs, new_logs = (xp.hstack(_mean_logs(*self.shapes(each))) for each in (old, new))
        return (new_logs - old_logs) * xp.exp(new)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        """Return v -> F v, where F = J G J has one 2 x 2 block for each action dimension.

        G is the Fisher matrix in (a, b), and J is the Jacobian of (a, b) in the parameters. With t
        for the trigamma function:

            G = [[t(a) - t(a + b), -t(a + b)], [-t(a + b), t(b) - t(a + b)]]
            J = diag(a - 1, b - 1)
        """
        xp, polygamma = namespace(parameters), special(parameters).polygamma
        jacobian = xp.exp(parameters)
        diagonal, common = (polygamma(1, x) for x in (1 + jacobian, sum(self.shapes(parameters))))
        if xp is np:  # SciPy answers in float64
            diagonal, common = diagonal.astype(jacobian.dtype), common.astype(jacobian.dtype)

        def product(tangent: Array) -> Array:
            shape_tangent = jacobian * tangent
            shared = common * sum(self._split(shape_tangent))
            return jacobian * (diagonal * shape_tangent - xp.hstack([shared, shared]))

        return product

    def _split(self, values: Array) -> tuple[Array, Array]:
        """Return the columns that belong to a, and the columns that belong to b."""
        return values[:, : self.action_size], values[:, self.action_size :]


def _log_beta(a: Array, b: Array) -> Array:
    """Return log B(a, b) = log Gamma(a) + log Gamma(b) - log Gamma(a + b)."""
    log_gamma = special(a).gammaln
    return log_gamma(a) + log_gamma(b) - log_gamma(a + b)


def _mean_logs(a: Array, b: Array) -> tuple[Array, Array]:
    """Return E[log x] and E[log(1 - x)] for x ~ Beta(a, b).

    With psi for the digamma function, they are psi(a) - psi(a + b) and psi(b) - psi(a + b).
    """
    digamma = special(a).digamma
    total = digamma(a + b)
    return digamma(a) - total, digamma(b) - total


class Product:
    """The joint distribution of independent parts, such as a Categorical and a Gaussian.

    The parts' parameters, noise and actions are concatenated along the last axis.
    Log-probabilities, entropies and KL divergences add up, and the Fisher matrix is block diagonal.
    """

    def __init__(self, parts: Sequence[ActionDistribution]) -> None:
        self.parts = tuple(parts)
        self.parameter_size = sum(part.parameter_size for part in parts)
        self.action_size = sum(part.action_size for part in parts)
        self._parameter_columns = side_by_side([part.parameter_size for part in parts])
        self._action_columns = side_by_side([part.action_size for part in parts])
        rng = np.random.default_rng(0)
        self._noise_columns = side_by_side([part.noise(rng, 1).shape[1] for part in parts])

    def _split(
        self, *parameters: Array, actions: Array = None
    ) -> Iterator[tuple[ActionDistribution, list]]:
        """Yield each part, with its columns of the parameter arrays and then of `actions`."""
        columns = zip(self.parts, self._parameter_columns, self._action_columns, strict=True)
        for part, parameter_columns, action_columns in columns:
            args = [array[:, parameter_columns] for array in parameters]
            yield part, args if actions is None else [*args, actions[:, action_columns]]

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return np.hstack([part.noise(rng, batch_size) for part in self.parts])

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        parts = zip(self._split(parameters), self._noise_columns, strict=True)
        samples = [part.sample(args[0], noise[:, columns]) for (part, args), columns in parts]
        return np.hstack(samples, dtype=parameters.dtype)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        modes = [part.mode(*args) for part, args in self._split(parameters)]
        return np.hstack(modes, dtype=parameters.dtype)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return sum(part.log_prob(*args) for part, args in self._split(parameters, actions=actions))

    def score(self, parameters: Array, actions: Array) -> Array:
        scores = [part.score(*args) for part, args in self._split(parameters, actions=actions)]
        return namespace(parameters).hstack(scores)

    def entropy(self, parameters: Array) -> Array:
        return sum(part.entropy(*args) for part, args in self._split(parameters))

    def entropy_gradient(self, parameters: Array) -> Array:
        gradients = [part.entropy_gradient(*args) for part, args in self._split(parameters)]
        return namespace(parameters).hstack(gradients)

    def kl(self, old: Array, new: Array) -> Array:
        return sum(part.kl(*args) for part, args in self._split(old, new))

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        gradients = [part.kl_gradient(a, b, of_new) for part, (a, b) in self._split(old, new)]
        return namespace(old).hstack(gradients)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        products = [part.fisher(*args) for part, args in self._split(parameters)]
        blocks = list(zip(products, self._parameter_columns, strict=True))
        xp = namespace(parameters)
        return lambda tangent: xp.hstack([product(tangent[:, cols]) for product, cols in blocks])


class Repeated:
    """The product of `times` independent distributions of one kind and size.

    The results are those of `Product`, but one call computes all the parts: each array is reshaped
    from [batch, times * size] to [batch * times, size].
    """

    def __init__(self, part: ActionDistribution, times: int) -> None:
        self.part, self.times = part, times
        self.parameter_size = times * part.parameter_size
        self.action_size = times * part.action_size

    def _apply(self, method: Callable[..., Array], *arrays: Array) -> Array:
        """Call a method of the part on all repetitions at once, and return [batch, times * n]."""
        batch_size = len(arrays[0])
        result = method(*(array.reshape(batch_size * self.times, -1) for array in arrays))
        return result.reshape(batch_size, -1)

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return self.part.noise(rng, batch_size * self.times).reshape(batch_size, -1)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self._apply(self.part.sample, parameters, noise)

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        return self._apply(self.part.mode, parameters)

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        return self._apply(self.part.log_prob, parameters, actions).sum(1)

    def score(self, parameters: Array, actions: Array) -> Array:
        return self._apply(self.part.score, parameters, actions)

    def entropy(self, parameters: Array) -> Array:
        return self._apply(self.part.entropy, parameters).sum(1)

    def entropy_gradient(self, parameters: Array) -> Array:
        return self._apply(self.part.entropy_gradient, parameters)

    def kl(self, old: Array, new: Array) -> Array:
        return self._apply(self.part.kl, old, new).sum(1)

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        return self._apply(lambda a, b: self.part.kl_gradient(a, b, of_new), old, new)

    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        product = self.part.fisher(parameters.reshape(len(parameters) * self.times, -1))
        return lambda tangent: self._apply(product, tangent)


def side_by_side(widths: Sequence[int]) -> list[slice]:
    """Return the slice that each block has when blocks of these widths are concatenated."""
    edges = itertools.accumulate(widths, initial=0)
    return [slice(left, right) for left, right in itertools.pairwise(edges)]
