"""KL(old || new) of MARO's policies. A continuous one shows only samples and log-densities."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress

import torch
from maro.rl.model import PolicyNet
from torch import Tensor

SAMPLES = 32
STANDARD_ERRORS = 3
LEAST_USABLE = 0.99
GAUSSIAN_TOLERANCE = 1e-3
TINY = 1e-30


class Divergence(ABC):
    @abstractmethod
    def compare(self, net: PolicyNet) -> tuple[Tensor, Tensor]:
        """The taken actions' log-ratios, new over old; and terms whose mean is the KL."""

    def bound(self, terms: Tensor) -> float:
        """What is held against the limit."""
        return float(terms.mean())


class Categorical(Divergence):
    def __init__(self, net: PolicyNet, states: Tensor, actions: Tensor) -> None:
        self._states, self._actions = states, actions.long()
        self._old = self._log_probabilities(net)

    def compare(self, net: PolicyNet) -> tuple[Tensor, Tensor]:
        changes = self._log_probabilities(net) - self._old
        return changes.gather(1, self._actions)[:, 0], -(self._old.exp() * changes).sum(1)

    def _log_probabilities(self, net: PolicyNet) -> Tensor:
        return net.get_action_probs(self._states).double().clamp_min(TINY).log().log_softmax(1)


class AtPoints(Divergence):
    """Log-densities are compared at some actions for each state: [points, states, dimensions]."""

    def __init__(self, net: PolicyNet, states: Tensor, actions: Tensor, points: Tensor) -> None:
        self._states, self._points = states, torch.cat([actions[None], points])
        self._old = log_densities(net, states, self._points)

    def compare(self, net: PolicyNet) -> tuple[Tensor, Tensor]:
        changes = log_densities(net, self._states, self._points) - self._old
        return changes[0], -changes[1:]


class Sampled(AtPoints):
    """The points are samples, so the KL is an estimate: the mean of r - 1 - log r."""

    def __init__(self, net: PolicyNet, states: Tensor, actions: Tensor, points: Tensor) -> None:
        # A tanh or a clip piles samples up on one value, where the density says nothing of them.
        is_piled = (points[:, None] == points).sum(1).gt(1).any(2)
        is_usable = log_densities(net, states, points).isfinite() & ~is_piled
        if is_usable.double().mean() < LEAST_USABLE:
            warnings.warn(
                "Many of a policy's actions lie on their bounds, so its KL cannot be measured and "
                "may pass the limit. Let the network give the Gaussian sample, and squash it in "
                "_translate_to_env_action.",
                stacklevel=1,
            )
        self._weights = is_usable / is_usable.sum(0).clamp_min(1) * len(points)
        super().__init__(net, states, actions, points.where(is_usable[..., None], actions))

    def compare(self, net: PolicyNet) -> tuple[Tensor, Tensor]:
        log_ratios, drops = super().compare(net)
        return log_ratios, self._weights * (torch.expm1(-drops) + drops)

    def bound(self, terms: Tensor) -> float:
        variance_of_mean = terms.var(0).mean() / terms.numel()
        return float(terms.mean() + STANDARD_ERRORS * variance_of_mean.sqrt())


def continuous_divergence(net: PolicyNet, states: Tensor, actions: Tensor) -> Divergence:
    """Between diagonal Gaussians a log-ratio is quadratic, so 2d points give its mean exactly."""
    size = actions.shape[1]
    samples = net.get_actions(states.repeat(SAMPLES, 1), True).reshape(SAMPLES, -1, size)
    with suppress(ValueError):  # a probe lay outside the distribution's support
        if gaussian := _as_gaussian(net, states, samples):
            mean, std = gaussian
            return AtPoints(net, states, actions, _around(mean, math.sqrt(size) * std))
    return Sampled(net, states, actions, samples)


def log_densities(net: PolicyNet, states: Tensor, points: Tensor) -> Tensor:
    repeated, flat = states.repeat(len(points), 1), points.flatten(0, 1).to(states.dtype)
    return net.get_states_actions_logps(repeated, flat).reshape(len(points), -1).double()


def _around(centre: Tensor, reach: Tensor) -> Tensor:
    """A step up along each axis, and then a step down along each."""
    steps = torch.eye(centre.shape[1], device=centre.device)[:, None] * reach
    return torch.cat([centre + steps, centre - steps])


def _as_gaussian(net: PolicyNet, states: Tensor, samples: Tensor) -> tuple[Tensor, Tensor] | None:
    """The means and stds, from a parabola along each axis, if they explain the other densities."""
    centre, reach = samples.mean(0), samples.std(0)
    reach = torch.where(reach > 0, reach, 1)
    middle = log_densities(net, states, centre[None])
    up, down = (
        each.T for each in (log_densities(net, states, _around(centre, reach)) - middle).chunk(2)
    )
    std = reach / (-(up + down)).sqrt()
    mean = centre + (up - down) / (2 * reach) * std**2
    squares = (((samples - mean) / std) ** 2).sum(2)
    expected = -0.5 * squares - (std * math.sqrt(2 * math.pi)).log().sum(1)
    misses = (log_densities(net, states, samples) - expected).abs()
    is_gaussian = bool((misses < GAUSSIAN_TOLERANCE * (1 + squares)).all())
    return (mean.to(samples.dtype), std.to(samples.dtype)) if is_gaussian else None
