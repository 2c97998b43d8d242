"""Conversions between surestep's action distributions and those of `torch.distributions`.

`TorchDistribution` lets a user's network return any torch distribution that has a closed-form KL
divergence. `torch_distribution` goes the other way: it shows a policy's outputs as a torch
distribution over the environment's own actions.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Independent, kl_divergence, register_kl

from surestep.errors import InputError
from surestep.maths.arrays import Array, to_numpy
from surestep.maths.distributions import MASKED, Beta
from surestep.maths.torch_policy import hessian_product
from surestep.spaces.actions import ActionCodec, ContinuousActions, DiscreteActions
from surestep.spaces.tree import BadValue, assemble

# Where a constructor has alternative arguments, these stay valid after any step of the weights.
_PREFERRED = ("scale_tril", "logits")
# Noise is float32, which holds integers below this exactly. Two such integers make one seed.
_SEED_PART = 2**24


class TorchDistribution:
    """An `ActionDistribution` that is computed by a class of `torch.distributions`.

    The parameters [batch, parameter_size] are the tensors that the class's constructor takes,
    flattened and concatenated. Derivatives come from autograd, so this class is slower than the
    distributions in `surestep.maths.distributions`.

    Args:
        example: A distribution that the user's network returned.
        rows: The batch size of the example.
        action_size: The number of action dimensions that the example must have.
    """

    def __init__(self, example: Distribution, rows: int, action_size: int) -> None:
        base = base_of(example)
        self._class, self.action_size = type(base), action_size
        self._event_shape = (base.batch_shape + base.event_shape)[1:]
        if base.batch_shape[:1] != (rows,) or math.prod(self._event_shape) != action_size:
            shape = tuple(base.batch_shape + base.event_shape)
            raise BadValue(f"a distribution of shape {shape}, and not ({rows}, {action_size})")
        arguments = inspect.signature(self._class).parameters.values()
        names = [a.name for a in arguments if a.default is a.empty or a.name in _PREFERRED]
        try:
            self._shapes = {name: getattr(base, name).shape[1:] for name in names}
            self.parameter_size = sum(map(math.prod, self._shapes.values()))
            rebuilt = self.distribution(self.parameters_of(example, rows))
            kl_divergence(rebuilt, rebuilt), rebuilt.entropy(), rebuilt.mean  # each may raise
        except (AttributeError, TypeError, NotImplementedError):
            raise BadValue(
                f"a {self._class.__name__}, for which torch has no closed-form KL, entropy or mean"
            ) from None

    def parameters_of(self, distribution: Distribution, rows: int) -> Tensor:
        """Return the parameters [rows, parameter_size] of a distribution like the example."""
        base = base_of(distribution)
        return torch.cat([getattr(base, name).reshape(rows, -1) for name in self._shapes], 1)

    def distribution(self, parameters: Array) -> Distribution:
        """Return the torch distribution of these parameters, with the batch shape [batch]."""
        parts = torch.as_tensor(parameters).split(list(map(math.prod, self._shapes.values())), 1)
        shaped = zip(self._shapes.items(), parts, strict=True)
        arguments = {name: part.reshape(-1, *shape) for (name, shape), part in shaped}
        base = self._class(**arguments, validate_args=False)
        return Independent(base, len(base.batch_shape) - 1, validate_args=False)

    def noise(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """Return a seed for each sample, in two parts, [batch, 2]."""
        return rng.integers(_SEED_PART, size=(batch_size, 2)).astype(np.float32)

    def sample(self, parameters: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Draw each action from its own seed, and leave torch's global generator as it was."""
        samples = []
        with torch.random.fork_rng(devices=[]):
            for row, (high, low) in zip(parameters, noise.astype(int).tolist(), strict=True):
                torch.default_generator.manual_seed(high * _SEED_PART + low)
                samples.append(self.distribution(row[None]).sample().reshape(-1))
        return torch.stack(samples).numpy()

    def mode(self, parameters: np.ndarray) -> np.ndarray:
        """Return the mode, or the mean where the distribution has no single mode."""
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
        events = torch.as_tensor(actions).reshape(-1, *self._event_shape)
        return _like(parameters, self.distribution(parameters).log_prob(events))

    def score(self, parameters: Array, actions: Array) -> Array:
        return _gradient(lambda each: self.log_prob(each, actions), parameters)

    def entropy(self, parameters: Array) -> Array:
        return _like(parameters, self.distribution(parameters).entropy())

    def entropy_gradient(self, parameters: Array) -> Array:
        return _gradient(self.entropy, parameters)

    def kl(self, old: Array, new: Array) -> Array:
        return _like(old, kl_divergence(self.distribution(old), self.distribution(new)))

    def kl_gradient(self, old: Array, new: Array, of_new: bool) -> Array:
        if of_new:
            return _gradient(lambda each: self.kl(torch.as_tensor(old), each), new)
        return _gradient(lambda each: self.kl(each, new), old)

    @torch.enable_grad()
    def fisher(self, parameters: Array) -> Callable[[Array], Array]:
        fixed = torch.as_tensor(parameters).detach()
        free = fixed.clone().requires_grad_()
        product = hessian_product(self.kl(fixed, free).sum(), [free])
        return lambda tangent: _like(
            tangent, product(torch.as_tensor(tangent).ravel()).view_as(free)
        )


def base_of(distribution: Any) -> Any:
    """Return the distribution inside any `Independent` wrappers."""
    return base_of(distribution.base_dist) if type(distribution) is Independent else distribution


def _like(given: Array, result: Tensor) -> Array:
    """Return `result` as a NumPy array if `given` is one, and otherwise as a tensor."""
    return to_numpy(result) if isinstance(given, np.ndarray) else result


@torch.enable_grad()
def _gradient(function: Callable[[Tensor], Tensor], parameters: Array) -> Array:
    """Return each sample's gradient of a function from parameters [batch, n] to values [batch]."""
    variable = torch.as_tensor(parameters).detach().requires_grad_()
    (gradient,) = torch.autograd.grad(function(variable).sum(), variable, materialize_grads=True)
    return _like(parameters, gradient)


def torch_distribution(parameters: Tensor, codec: ActionCodec) -> Distribution:
    """Return the torch distribution that a policy's parameters [batch, parameter_size] describe.

    A Dict or Tuple action space gives a `Joint`.
    """
    if isinstance(codec.continuous, TorchDistribution):
        return codec.continuous.distribution(parameters)
    discrete, continuous = codec.discrete_leaves.values(), codec.continuous_leaves.values()
    widths = [leaf.options for leaf in discrete] + 2 * [leaf.size for leaf in continuous]
    columns = parameters.split(widths, 1)
    firsts, seconds = columns[len(discrete) :], columns[len(discrete) + len(continuous) :]
    parts = list(map(_discrete_part, discrete, columns))
    parts += map(_continuous_part, continuous, firsts, seconds)
    if () in codec.leaves:
        return parts[0]
    return Joint(assemble(codec.space, dict(zip(codec.leaves, parts, strict=True))))


def _discrete_part(leaf: DiscreteActions, logits: Tensor) -> Distribution:
    """Return the Categorical of a discrete leaf, from its logits [batch, leaf.options].

    Invalid actions get a logit of -inf, and so does the padding of dimensions with fewer options.
    """
    event = leaf.space.shape or ()
    groups = logits.masked_fill(logits <= MASKED, -math.inf).T.split(
        leaf.dimensions.counts.tolist()
    )
    padded = torch.nn.utils.rnn.pad_sequence(list(groups), padding_value=-math.inf)
    shaped = padded.permute(2, 1, 0).reshape(len(logits), *event, -1)
    categorical = distributions.Categorical(logits=shaped)
    return Independent(categorical, len(event)) if event else categorical


def _continuous_part(leaf: ContinuousActions, first: Tensor, second: Tensor) -> Distribution:
    """Return the distribution of a Box leaf, from the two halves of its parameters [batch, size].

    The result is a Beta on [0, 1] for the style "beta", and the Normal before the tanh for the
    style "squashed". Otherwise it is a Normal in the units of the action space.
    """
    kind: Any = distributions.Normal
    if leaf.style == "beta":
        kind = distributions.Beta
        first, second = Beta(leaf.size).shapes(torch.hstack([first, second]))
    elif leaf.style == "partly_squashed":
        raise InputError("torch has no distribution that is squashed in only some dimensions.")
    elif leaf.style == "squashed":
        second = second.exp()
    else:
        centre, scale = (torch.tensor(each).to(first) for each in (leaf.centre, leaf.scale))
        first, second = centre + scale * first, scale * second.exp()
    event = leaf.space.shape
    return Independent(kind(first.reshape(-1, *event), second.reshape(-1, *event)), len(event))


class Joint(Distribution):
    """The joint distribution of the independent parts of a Dict or Tuple action.

    An event is all the parts' numbers in one vector, in the space's order. The attribute `parts`
    holds each part's own distribution, in the dicts and tuples of the space.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, parts: Any) -> None:
        self.parts, self.leaves = parts, _leaves(parts)
        self._widths = [leaf.event_shape.numel() for leaf in self.leaves]
        event = torch.Size([sum(self._widths)])
        super().__init__(self.leaves[0].batch_shape, event, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._concatenate([leaf.sample(torch.Size(sample_shape)) for leaf in self.leaves])

    @property
    def mode(self) -> Tensor:
        return self._concatenate([leaf.mode for leaf in self.leaves])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.leaves, value.split(self._widths, -1), strict=True)
        leading = value.shape[:-1]
        each = [leaf.log_prob(part.reshape(leading + leaf.event_shape)) for leaf, part in pairs]
        return torch.stack(each).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([leaf.entropy() for leaf in self.leaves]).sum(0)

    def _concatenate(self, values: list[Tensor]) -> Tensor:
        """Join one value for each part into events [..., event_size]."""
        leading = values[0].shape[: values[0].ndim - len(self.leaves[0].event_shape)]
        return torch.cat([value.reshape(*leading, -1).float() for value in values], -1)


@register_kl(Joint, Joint)
def _joint_kl(old: Joint, new: Joint) -> Tensor:
    """Return KL(old || new), which is the sum over the independent parts."""
    return torch.stack(list(map(kl_divergence, old.leaves, new.leaves))).sum(0)


def _leaves(parts: Any) -> list[Distribution]:
    """Return the distributions inside nested dicts and tuples, in order."""
    if isinstance(parts, Distribution):
        return [parts]
    children = parts.values() if isinstance(parts, dict) else parts
    return [leaf for child in children for leaf in _leaves(child)]
