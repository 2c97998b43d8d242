"""The trust-region step for any torch policy, with derivatives by autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from surestep.errors import InputError, brief
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.settings.on_policy import TRPO

# Returns the action distributions of a fixed batch of states, from the present weights.
BatchPolicy = Callable[[], Distribution]


def trpo_update(
    policy: BatchPolicy,
    parameters: Iterable[Tensor],
    actions: Tensor,
    advantages: Tensor,
    region: TrustRegion | None = None,
) -> Step:
    """Move a policy's weights in place by one TRPO step, or leave every bit of them as it was.

    Keep dropout and batch norm in `eval()` mode. The KL is summed over every axis but the first.

    Args:
        policy: A function that returns the action distributions of your batch's states.
        parameters: The tensors that hold the policy's weights.
        actions: [steps, ...], which the policy as it is now must have chosen.
        advantages: [steps].
        region: The KL limit and the settings of the step. The default is `TrustRegion()`.
    """
    tensors = _trainable(parameters)
    start = flatten(tensors).detach()
    region = checked_region(region)
    actions, advantages = (torch.as_tensor(x, device=start.device) for x in (actions, advantages))
    problem = _TorchSurrogate(policy, tensors, actions, advantages.to(start.dtype))
    step = Step(start)
    try:
        step = trust_region_step(problem, start, region)
    finally:
        assign(tensors, step.parameters)
    return step


def checked_region(region: TrustRegion | None) -> TrustRegion:
    """Return a user's trust region, or the default one. Refuses values out of range."""
    if not isinstance(region, TrustRegion | None):
        raise InputError(f"region must be such as TrustRegion(max_kl=0.01); got {brief(region)}.")
    TRPO(**vars(region := region or TrustRegion()))  # it has the same settings, and their ranges
    return region


class _TorchSurrogate:
    """TRPO's objective and constraint for a torch policy. `measure` leaves the weights moved."""

    @torch.enable_grad()
    def __init__(
        self, policy: BatchPolicy, tensors: list[Tensor], actions: Tensor, advantages: Tensor
    ) -> None:
        self._policy, self._tensors, self._old = policy, tensors, _frozen(policy)
        rows = self._old.batch_shape[:1]
        whole = self._old.batch_shape + self._old.event_shape
        if advantages.shape != rows or actions.shape != whole:  # they would broadcast, silently
            raise InputError(
                f"This policy needs actions of shape {tuple(whole)} and advantages of shape "
                f"{tuple(rows)}; got {tuple(actions.shape)} and {tuple(advantages.shape)}."
            )
        self._actions, self._advantages = actions.detach(), advantages.detach()
        self._old_log_prob = self._log_prob(self._old)
        now = policy()
        if not torch.allclose(self._log_prob(now), self._old_log_prob, atol=1e-4, equal_nan=True):
            raise InputError("The policy differs between two calls. Put dropout in eval() mode.")
        self._gradient = flat_gradient(self._improvement(now), tensors)
        self.fisher_product = kl_hessian_product(policy, tensors)

    def gradient(self) -> Tensor:
        return self._gradient

    @torch.no_grad()
    def measure(self, parameters: Tensor) -> tuple[float, float]:
        assign(self._tensors, parameters)
        try:
            new = self._policy()
        except ValueError:  # torch refuses a negative std, or NaN: the step is too long
            return float("nan"), float("nan")
        return float(self._improvement(new)), float(_mean_kl(self._old, new))

    def _log_prob(self, distribution: Distribution) -> Tensor:
        return _per_row(distribution.log_prob(self._actions))

    def _improvement(self, new: Distribution) -> Tensor:
        return ((self._log_prob(new) - self._old_log_prob).expm1() * self._advantages).mean()


def kl_hessian_product(
    policy: BatchPolicy, parameters: Iterable[Tensor]
) -> Callable[[Tensor], Tensor]:
    """Return v -> F v, by differentiating the mean KL twice. See `fisher_product`."""
    tensors = _trainable(parameters)
    with torch.enable_grad():
        return hessian_product(_mean_kl(_frozen(policy), policy()), tensors)


def hessian_product(scalar: Tensor, tensors: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return v -> H v for the Hessian H of a scalar in some tensors, on flat vectors."""
    gradient = flat_gradient(scalar, tensors, again=True)
    return lambda vector: flat_gradient(gradient, tensors, vector)


def flat_gradient(
    outputs: Tensor, tensors: list[Tensor], cotangent: Tensor | None = None, *, again: bool = False
) -> Tensor:
    """Return the gradient of sum(cotangent * outputs) as one vector, with 0 for unused tensors.

    With `again`, the result can be differentiated in turn.
    """
    return flatten(
        torch.autograd.grad(
            outputs, tensors, cotangent, True, again, allow_unused=True, materialize_grads=True
        )
    )


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def pieces(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Return views of a flat vector, in the shapes of the tensors."""
    return list(map(Tensor.view_as, flat.split([tensor.numel() for tensor in tensors]), tensors))


@torch.no_grad()
def assign(tensors: list[Tensor], flat: Tensor) -> None:
    """Copy a flat vector into the tensors."""
    for tensor, values in zip(tensors, pieces(flat, tensors), strict=True):
        tensor.copy_(values)


def _trainable(parameters: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(dict.fromkeys(tensor for tensor in parameters if tensor.requires_grad))
    if not tensors:
        raise InputError("parameters is empty: no tensor in it requires a gradient.")
    return tensors


def _frozen(policy: BatchPolicy) -> Distribution:
    """Return a copy of the distribution, which may hold views of weights that will move."""
    with torch.no_grad():
        distribution = policy()
    if not isinstance(distribution, Distribution):
        raise InputError(f"policy must return a Distribution; got a {type(distribution).__name__}.")
    return _detached(distribution)


def _detached(distribution: Distribution) -> Distribution:
    twin = object.__new__(type(distribution))
    for name, value in vars(distribution).items():
        if isinstance(value, Tensor):
            value = value.detach().clone()
        vars(twin)[name] = _detached(value) if isinstance(value, Distribution) else value
    return twin


def _per_row(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def _mean_kl(old: Distribution, new: Distribution) -> Tensor:
    return _per_row(kl_divergence(old, new)).mean()
