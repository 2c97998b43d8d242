"""Any other torch distribution with a closed-form KL, as a family. It is slower than ours."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, kl_divergence

from surestep.maths.arrays import Array, to_numpy
from surestep.spaces.tree import BadValue

# Of a constructor's alternative arguments, the ones that take any value a step can give.
_PREFERRED = ("scale_tril", "logits")
_SEED_PART = 2**24  # what a float32 holds exactly


def base_of(distribution: Any) -> Any:
    return base_of(distribution.base_dist) if type(distribution) is Independent else distribution


class TorchFamily:
    """A row of parameters is the constructor's tensors, side by side."""

    def __init__(self, example: Distribution, rows: int, action_size: int) -> None:
        base = base_of(example)
        self._kind, self.action_size = type(base), action_size
        self._event = (base.batch_shape + base.event_shape)[1:]
        if base.batch_shape[:1] != (rows,) or math.prod(self._event) != action_size:
            shape = tuple(base.batch_shape + base.event_shape)
            raise BadValue(f"a distribution of shape {shape}, and not ({rows}, {action_size})")
        arguments = inspect.signature(self._kind).parameters.values()
        names = [a.name for a in arguments if a.default is a.empty or a.name in _PREFERRED]
        try:
            self._shapes = {name: getattr(base, name).shape[1:] for name in names}
            self.parameter_size = sum(map(math.prod, self._shapes.values()))
            rebuilt = self.distribution(self.parameters_of(example, rows))
            kl_divergence(rebuilt, rebuilt), rebuilt.entropy(), rebuilt.mean
        except (AttributeError, TypeError, NotImplementedError):
            raise BadValue(
                f"a {self._kind.__name__}, for which torch has no closed-form KL, entropy or mean"
            ) from None

    def parameters_of(self, distribution: Distribution, rows: int) -> Tensor:
        base = base_of(distribution)
        return torch.cat([getattr(base, name).reshape(rows, -1) for name in self._shapes], 1)

    def distribution(self, parameters: Array) -> Distribution:
        parts = torch.as_tensor(parameters).split(list(map(math.prod, self._shapes.values())), 1)
        shaped = zip(self._shapes.items(), parts, strict=True)
        arguments = {name: part.reshape(-1, *shape) for (name, shape), part in shaped}
        base = self._kind(**arguments, validate_args=False)
        return Independent(base, len(base.batch_shape) - 1, validate_args=False)

    def noise(self, stream: np.random.Generator, rows: int) -> np.ndarray:
        """A seed for each row."""
        return stream.integers(_SEED_PART, size=(rows, 2)).astype(np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        samples = []
        with torch.random.fork_rng(devices=[]):
            for row, (high, low) in zip(parameters, noise.astype(int).tolist(), strict=True):
                torch.default_generator.manual_seed(high * _SEED_PART + low)
                samples.append(self.distribution(row[None]).sample().reshape(-1))
        return torch.stack(samples).numpy()

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        """The mean stands in where there is no single mode."""
        distribution = self.distribution(parameters)
        try:
            mode = distribution.mode.where(distribution.mode.isfinite(), distribution.mean)
        except NotImplementedError:
            mode = distribution.mean
        if isinstance(base := base_of(distribution), torch.distributions.Beta):
            peaks_at_both_ends = (base.concentration0 <= 1) & (base.concentration1 <= 1)
            mode = base.mean.where(peaks_at_both_ends, mode)
        return mode.reshape(len(parameters), -1).numpy()

    def log_prob(self, parameters: Array, actions: Array) -> Array:
        events = torch.as_tensor(actions).reshape(-1, *self._event)
        return _like(parameters, self.distribution(parameters).log_prob(events))

    def score(self, parameters: Array, actions: Array) -> Array:
        return _gradient(lambda free: self.log_prob(free, actions), parameters)

    def entropy(self, parameters: Array) -> Array:
        return _like(parameters, self.distribution(parameters).entropy())

    def entropy_gradient(self, parameters: Array) -> Array:
        return _gradient(self.entropy, parameters)

    def kl(self, old: Array, new: Array) -> Array:
        return _like(old, kl_divergence(self.distribution(old), self.distribution(new)))

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        if of_new:
            return _gradient(lambda free: self.kl(torch.as_tensor(old), free), new)
        return _gradient(lambda free: self.kl(free, new), old)

    @torch.enable_grad()
    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        fixed = torch.as_tensor(parameters).detach()
        free = fixed.clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.kl(fixed, free).sum(), free, create_graph=True)

        def product(tangent: Array) -> Array:
            (image,) = torch.autograd.grad(slope, free, torch.as_tensor(tangent), retain_graph=True)
            return _like(tangent, image)

        return product


def _like(given: Array, result: Tensor) -> Array:
    return to_numpy(result) if isinstance(given, np.ndarray) else result


@torch.enable_grad()
def _gradient(of_rows: Callable[[Tensor], Tensor], parameters: Array) -> Array:
    free = torch.as_tensor(parameters).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(of_rows(free).sum(), free, materialize_grads=True)
    return _like(parameters, gradient)
