"""Independent distributions side by side, in parameters, noise and actions."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from surestep.maths.arrays import Array, namespace
from surestep.maths.distributions import Family


def side_by_side(widths: Sequence[int]) -> list[slice]:
    edges = itertools.accumulate(widths, initial=0)
    return [slice(left, right) for left, right in itertools.pairwise(edges)]


class Product:
    def __init__(self, parts: Sequence[Family]) -> None:
        self.parts = tuple(parts)
        self.parameter_size = sum(part.parameter_size for part in parts)
        self.action_size = sum(part.action_size for part in parts)
        self._parameter_columns = side_by_side([part.parameter_size for part in parts])
        self._action_columns = side_by_side([part.action_size for part in parts])
        unused = np.random.default_rng(0)
        self._noise_columns = side_by_side([part.noise(unused, 1).shape[1] for part in parts])

    def _each(self, *parameters: Array, actions: Array = None) -> Iterator[tuple[Family, list]]:
        """Each part, with its own columns of the arrays."""
        columns = zip(self.parts, self._parameter_columns, self._action_columns, strict=True)
        for part, parameter_columns, action_columns in columns:
            own = [array[:, parameter_columns] for array in parameters]
            yield part, own if actions is None else [*own, actions[:, action_columns]]

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        return np.hstack([part.noise(stream, rows) for part in self.parts])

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

    def __init__(self, part: Family, times: int) -> None:
        self.part, self.times = part, times
        self.parameter_size = times * part.parameter_size
        self.action_size = times * part.action_size

    def _across(self, formula: Callable[..., Array], *arrays: Array) -> Array:
        rows = len(arrays[0])
        result = formula(*(array.reshape(rows * self.times, -1) for array in arrays))
        return result.reshape(rows, -1)

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        return self.part.noise(stream, rows * self.times).reshape(rows, -1)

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
