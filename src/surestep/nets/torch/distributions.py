"""Any other torch distribution with a closed-form KL, as a family. It is slower than ours.

A policy's outputs as a torch distribution over the environment's own actions.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Independent, kl_divergence, register_kl

from surestep.maths.arrays import Array, to_numpy
from surestep.maths.distributions import MASKED, Beta
from surestep.spaces.actions import ActionCodec, ContinuousActions, DiscreteActions
from surestep.spaces.tree import BadValue, assemble

# Of a constructor's alternative arguments, the ones that take any value a step can give.
_PREFERRED = ("scale_tril", "logits")
_SEED_PART = 2**24  # what a float32 holds exactly


def base_of(distribution: Any) -> Any:
    return base_of(distribution.base_dist) if type(distribution) is Independent else distribution


class TorchDistribution:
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

    def noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        """A seed for each row."""
        return rng.integers(_SEED_PART, size=(rows, 2)).astype(np.float32)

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


def torch_distribution(parameters: Tensor, codec: ActionCodec) -> Distribution:
    if isinstance(codec.continuous, TorchDistribution):
        return codec.continuous.distribution(parameters)
    choices, boxes = codec.discrete_leaves.values(), codec.continuous_leaves.values()
    widths = [leaf.options for leaf in choices] + 2 * [leaf.size for leaf in boxes]
    columns = parameters.split(widths, 1)
    firsts, seconds = columns[len(choices) :], columns[len(choices) + len(boxes) :]
    parts = [*map(_choices, choices, columns), *map(_box, boxes, firsts, seconds)]
    if () in codec.leaves:
        return parts[0]
    return Joint(assemble(codec.space, dict(zip(codec.leaves, parts, strict=True))))


def _choices(leaf: DiscreteActions, logits: Tensor) -> Distribution:
    event = leaf.space.shape or ()
    groups = logits.masked_fill(logits <= MASKED, -math.inf).T.split(leaf.choices.counts.tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(groups), padding_value=-math.inf)
    choice = distributions.Categorical(
        logits=padded.permute(2, 1, 0).reshape(len(logits), *event, -1)
    )
    return Independent(choice, len(event)) if event else choice


def _box(leaf: ContinuousActions, first: Tensor, second: Tensor) -> Distribution:
    kind: Any = distributions.Normal
    if leaf.style == "beta":
        kind, (first, second) = (
            distributions.Beta,
            Beta(leaf.size).shapes(torch.hstack([first, second])),
        )
    elif leaf.style == "squashed":
        second = second.exp()
    else:
        centre, scale = (torch.tensor(each).to(first) for each in (leaf.centre, leaf.scale))
        first, second = centre + scale * first, scale * second.exp()
    event = leaf.space.shape
    return Independent(kind(first.reshape(-1, *event), second.reshape(-1, *event)), len(event))


class Joint(Distribution):
    """Independent parts. An event is all their numbers in one vector, in the space's order.

    `parts` holds the distributions in the dicts and tuples of the space.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, parts: Any) -> None:
        self.parts, self.leaves = parts, _leaves(parts)
        self._widths = [leaf.event_shape.numel() for leaf in self.leaves]
        event = torch.Size([sum(self._widths)])
        super().__init__(self.leaves[0].batch_shape, event, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._joined([leaf.sample(torch.Size(sample_shape)) for leaf in self.leaves])

    @property
    def mode(self) -> Tensor:
        return self._joined([leaf.mode for leaf in self.leaves])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.leaves, value.split(self._widths, -1), strict=True)
        leading = value.shape[:-1]
        each = [leaf.log_prob(own.reshape(leading + leaf.event_shape)) for leaf, own in pairs]
        return torch.stack(each).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([leaf.entropy() for leaf in self.leaves]).sum(0)

    def _joined(self, values: list[Tensor]) -> Tensor:
        leading = values[0].shape[: values[0].ndim - len(self.leaves[0].event_shape)]
        return torch.cat([value.reshape(*leading, -1).float() for value in values], -1)


@register_kl(Joint, Joint)
def _joint_kl(old: Joint, new: Joint) -> Tensor:
    return torch.stack(list(map(kl_divergence, old.leaves, new.leaves))).sum(0)


def _leaves(parts: Any) -> list[Distribution]:
    if isinstance(parts, Distribution):
        return [parts]
    children = parts.values() if isinstance(parts, dict) else parts
    return [leaf for child in children for leaf in _leaves(child)]
