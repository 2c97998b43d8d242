"""TRPO as a trainer of MARO's RL toolkit."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from maro.rl.model import VNet
from maro.rl.policy import RLPolicy
from maro.rl.training.algorithms.base import ACBasedOps, ACBasedParams, ACBasedTrainer
from maro.rl.utils import TransitionBatch, ndarray_to_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from surestep_maro.surrogate import PolicySurrogate
from surestep_maro.trust_region import Rejection, Step, TrustRegion, trust_region_step


@dataclass
class TRPOParams(ACBasedParams):
    """`grad_iters` counts the critic's steps. `clip_ratio` and `min_logp` have no effect."""

    max_kl: float = 0.1  # ten times the usual, since MARO's workflow takes one step an episode
    damping: float = TrustRegion.damping
    cg_iterations: int = TrustRegion.cg_iterations
    backtrack_ratio: float = TrustRegion.backtrack_ratio
    max_backtracks: int = TrustRegion.max_backtracks
    accept_ratio: float = TrustRegion.accept_ratio
    standardize_returns: bool = True

    def __post_init__(self) -> None:
        for name, kind, is_allowed, wanted in (
            ("max_kl", Real, lambda x: 0 < x < math.inf, "a number above 0"),
            ("damping", Real, lambda x: 0 <= x < math.inf, "a number, at least 0"),
            ("cg_iterations", Integral, lambda x: x >= 1, "a whole number, at least 1"),
            ("backtrack_ratio", Real, lambda x: 0 < x < 1, "a number above 0 and below 1"),
            ("max_backtracks", Integral, lambda x: x >= 0, "a whole number, at least 0"),
            ("accept_ratio", Real, lambda x: 0 <= x < 1, "a number, at least 0 and below 1"),
        ):
            value = getattr(self, name)
            if not (isinstance(value, kind) and is_allowed(value)):
                raise ValueError(f"{name} must be {wanted}; got {value!r}.")

    @property
    def region(self) -> TrustRegion:
        return TrustRegion(**{each.name: getattr(self, each.name) for each in fields(TrustRegion)})


class _InUnitsOfReward:
    """A critic that has learned standardised returns, as `preprocess_batch` needs it."""

    def __init__(self, critic: VNet, mean: float, std: float) -> None:
        self._critic, self._mean, self._std, self.eval = critic, mean, std, critic.eval

    def v_values(self, states: torch.Tensor) -> torch.Tensor:
        return self._mean + self._std * self._critic.v_values(states)


class TRPOOps(ACBasedOps):
    _v_critic_net: Any

    def __init__(
        self,
        name: str,
        policy: RLPolicy,
        params: TRPOParams,
        reward_discount: float = 0.9,
        parallelism: int = 1,
    ) -> None:
        super().__init__(name, policy, params, reward_discount, parallelism)
        self._region = params.region
        self.last_step: Step | None = None
        self._standardizes = params.standardize_returns
        # These are the statistics of the returns that the critic last learned.
        self._mean_and_std = (0.0, 0.0 if self._standardizes else 1.0)
        critics = set(map(id, self._v_critic_net.parameters()))
        if any(
            id(each) in critics and each.requires_grad for each in policy.policy_net.parameters()
        ):
            raise ValueError(
                f"The critic of {name} shares parameters with its actor, so its updates would move "
                "the policy out of the trust region. Give it a network of its own."
            )

    def preprocess_batch(self, batch: TransitionBatch) -> TransitionBatch:
        """Returns and advantages, as MARO computes them."""
        critic = self._v_critic_net
        self._v_critic_net = _InUnitsOfReward(critic, *self._mean_and_std)
        try:
            return super().preprocess_batch(batch)
        finally:
            self._v_critic_net = critic

    def for_the_critic(self, batch: TransitionBatch) -> TransitionBatch:
        """A critic cannot reach returns of 10,000 in a few steps, and is then no baseline.

        Returns that are all equal make it exact, so an agent without rewards takes no steps.
        """
        if self._standardizes:
            batch.returns, self._mean_and_std = _standardized(batch.returns)
        else:
            self._mean_and_std = 0.0, 1.0  # a checkpoint may have brought others
        return batch

    def get_non_policy_state(self) -> dict:
        return {**super().get_non_policy_state(), "return_moments": self._mean_and_std}

    def set_non_policy_state(self, state: dict) -> None:
        super().set_non_policy_state(state)
        # MARO's own trainers save no mean and std.
        self._mean_and_std = state.get("return_moments", (0.0, 1.0))

    def update_actor(self, batch: TransitionBatch) -> tuple[float, bool]:
        """One step. Returns minus the surrogate's gain, and that there is to be no other."""
        states = ndarray_to_tensor(batch.states, device=self._device)
        actions = ndarray_to_tensor(batch.actions, device=self._device)
        advantages = ndarray_to_tensor(batch.advantages, device=self._device)
        # MARO acts in eval mode, so that is the policy whose KL counts: no dropout, fixed norms.
        self._policy.eval()
        # The fused kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            problem = PolicySurrogate(self._policy.policy_net, states, actions, advantages)
            self.last_step = step = trust_region_step(problem, problem.start, self._region)
        if step.rejection is Rejection.NOT_FINITE:
            warnings.warn(
                f"{self.name} cannot learn: its log-densities are not finite.", stacklevel=1
            )
        self._policy.train()
        with torch.no_grad():
            for name, value in problem.shaped(step.parameters).items():
                problem.parameters[name].copy_(value)
        return -step.improvement, True


class TRPOTrainer(ACBasedTrainer):
    """For a DiscretePolicyGradient or a ContinuousRLPolicy. It takes what PPOTrainer takes."""

    _has_new_steps = False

    @property
    def last_step(self) -> Step | None:
        """The latest update's `kl`, `improvement`, `backtracks`, `accepted` and `rejection`."""
        return self._ops.last_step

    def get_local_ops(self) -> TRPOOps:
        if not isinstance(self._params, TRPOParams):
            raise TypeError(f"TRPOTrainer takes TRPOParams; got {type(self._params).__name__}.")
        sizes = self._reward_discount, self._data_parallelism
        return TRPOOps(self._policy.name, self._policy, self._params, *sizes)

    def train_step(self) -> None:
        if batch := self._update_actor():
            for _ in range(self._params.grad_iters):
                self._ops.update_critic(batch)

    async def train_step_as_task(self) -> None:
        """The search needs the whole batch, so only the critic's gradients go to the workers."""
        if batch := self._update_actor():
            for _ in range(self._params.grad_iters):
                self._ops.update_critic_with_grad(await self._ops.get_critic_grad(batch))

    def _preprocess_batch(self, transition_batch: TransitionBatch) -> TransitionBatch:
        batch = super()._preprocess_batch(transition_batch)
        if not np.isfinite(batch.advantages).all():
            raise ValueError(f"{self.name} got a state or a reward that is NaN or infinite.")
        self._has_new_steps = True
        return batch

    def _get_batch(self) -> TransitionBatch:
        batch = self._replay_memory.sample(-1)
        batch.advantages = _standardized(batch.advantages)[0]
        return batch

    def _update_actor(self) -> TransitionBatch | None:
        """Update only after new steps: MARO's empty replay buffer would return its unused slots."""
        if not self._has_new_steps:
            return None
        self._has_new_steps, batch = False, self._get_batch()
        self._ops.update_actor(batch)
        if self._logger and (step := self.last_step):
            outcome = f"rejected ({step.rejection.value})" if step.rejection else "accepted"
            self._logger.info(
                f"{self.name}: {outcome}, KL {step.kl:.4g}, {step.backtracks} backtracks"
            )
        return self._ops.for_the_critic(batch)


def _standardized(values: np.ndarray) -> tuple[np.ndarray, tuple[float, float]]:
    mean, std = float(values.mean(dtype=np.float64)), float(values.std(dtype=np.float64))
    return ((values - mean) / (std or 1)).astype(np.float32), (mean, std)
