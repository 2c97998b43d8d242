"""The settings of Soft TRPO and SAC, which learn from the fewest environment steps."""

import math
from typing import Annotated, Any, ClassVar, Self

from surestep.errors import InputError
from surestep.settings import task_defaults
from surestep.settings.algorithms import Activation, Algorithm, InitialStd, Std
from surestep.settings.base import (
    Count,
    Fraction,
    Number,
    PositiveCount,
    PositiveFraction,
    Settings,
    Widths,
    redefault,
    setting,
    within,
)
from surestep.settings.help import documented
from surestep.settings.limits import LimitSettings
from surestep.settings.off_policy import (
    NonNegative,
    OffPolicyAlgorithm,
    ReFERSettings,
)
from surestep.settings.on_policy import TRPO
from surestep.settings.task_defaults import (
    LEAST_REPLAY_SIZE,
    LEAST_WARMUP,
    MOST_WARMUP,
    SOFT_KL_PER_DIMENSION,
    WARMUP_PER_DIMENSION,
    Task,
)

REPLAY_STEPS = 1_000_000
ROUND_STEPS = 8  # the gradient steps whose targets are computed together


class SoftSettings(Settings):
    """The settings that Soft TRPO and SAC share: those of the critic, the entropy and exploring."""

    # These are no settings here: the critic needs its reward scale, and the observation statistics
    # are those of all steps so far.
    normalize_rewards: ClassVar[bool] = True
    statistics_rate: ClassVar[float] = 0.0
    chunks_follow_envs: ClassVar[bool] = False  # a stale policy would waste costly steps

    gamma: Fraction = redefault(Algorithm, "gamma", 0.99)
    batch_size: PositiveCount = redefault(OffPolicyAlgorithm, "batch_size", 128)
    learning_rate: Fraction = setting(1e-3, "The critics' learning rate at the start of the run.")
    final_learning_rate_fraction: Fraction = redefault(TRPO, "final_learning_rate_fraction", 0.4)
    hidden: Widths = setting((128, 128), "Widths of the policy's hidden layers.", "N,N")
    critic_hidden: Widths = setting((192, 192), "Widths of the two critics' hidden layers.", "N,N")
    activation: Activation = redefault(Algorithm, "activation", "relu")
    std: Std | None = setting(
        None,
        f"{Algorithm.model_fields['std'].description} Default: state_dependent, or learned if "
        "network_output is actions.",
        "learned|state_dependent|fixed",
    )
    initial_std: InitialStd | None = redefault(Algorithm, "initial_std", 0.5)
    replay_size: Annotated[Count, within(LEAST_REPLAY_SIZE)] | None = setting(
        None,
        f"Capacity of the replay buffer, in environment steps. Default: auto, which is "
        f"{REPLAY_STEPS:,}, or fewer if their observations would not fit in 2 GiB.",
        "N",
    )
    warmup_steps: PositiveCount | None = setting(
        None,
        f"Environment steps collected before learning starts. Default: auto, which is "
        f"{WARMUP_PER_DIMENSION} for each action dimension, within {LEAST_WARMUP:,} to "
        f"{MOST_WARMUP:,}.",
        "N",
    )
    replay_share: PositiveFraction = redefault(OffPolicyAlgorithm, "replay_share", 1.0)
    output_gain: NonNegative = redefault(OffPolicyAlgorithm, "output_gain", 0.01)

    n_step: Annotated[Count, within(1, 100)] = setting(
        1, "Rewards that a critic's target sums before it bootstraps.", "N"
    )
    recent_steps: Annotated[Count, within(LEAST_REPLAY_SIZE)] = setting(
        10_000,
        "This many of the newest steps are drawn equally often, and older steps less and less. A "
        "value of replay_size or more draws all steps uniformly.",
        "N",
    )
    target_delay: NonNegative = setting(
        0.08,
        "Update of the critics' target networks. A value below 1 is the Polyak averaging rate, 1 "
        "or more is the number of gradient steps between hard updates, and 0 means no target "
        "networks.",
    )
    policy_delay: PositiveCount = setting(
        32, "Gradient steps of the critics for each step of the policy.", "N"
    )
    critic_warmup: Annotated[Count, within(0)] | None = setting(
        None,
        "Gradient steps of the critics before the policy first moves. Default: none, or 2,000 "
        "with demonstrations.",
        "N",
    )
    behaviour_penalty: NonNegative | None = setting(
        None,
        "Weight of the KL divergence from the policies that took the replayed steps, in the "
        "temperature's unit. Default: none, or 0.02 with demonstrations.",
    )
    initial_temperature: Annotated[Number, within(1e-6, 1)] = setting(
        0.01,
        "First weight of the entropy, in rewards that are scaled to a largest return of 4. "
        "With demonstrations, the default is 0.0001.",
    )
    target_entropy: Annotated[Number, within(-10, 10)] = setting(
        -0.48,
        "Entropy that the temperature aims at, for each continuous action dimension. That of a "
        "narrow Gaussian is 1.42 + log(std), with the std as a fraction of half the action's "
        "range. That of uniform actions, 0.69, is the most that bounded ones can have. "
        "With demonstrations, the default is -10.",
    )
    entropy_share: Annotated[Number, within(0, 1, exclusive="high")] = setting(
        0.3,
        "Entropy that the temperature of discrete actions aims at, as a share of that of a "
        "uniform choice among the legal actions. With demonstrations, the default is 0.15.",
    )
    hold_noise: bool = setting(
        True, "Hold the exploration noise for many steps until a first reward is found."
    )
    hindsight: bool | None = setting(
        None,
        "Replay steps as if a goal that was reached later had been the desired one. Default: on if "
        "the observation has achieved_goal and desired_goal, and the environment has "
        "compute_reward.",
    )

    def after_cloning(self) -> dict[str, Any]:
        # The penalty keeps the clone's noise. An entropy bonus would widen it, and would pull its
        # actions off their bounds.
        narrow = {"target_entropy": -10, "entropy_share": 0.15, "initial_temperature": 1e-4}
        return {"critic_warmup": 2000, "behaviour_penalty": 0.02, **narrow}

    def soft_defaults(self, task: Task, algorithm: Algorithm) -> dict[str, Any]:
        """Refuse what these learners cannot do, and return the defaults that depend on the task."""
        for name, value in (("memory", "gru"), ("memory", "lstm"), ("distribution", "beta")):
            if getattr(algorithm, name) == value:
                raise InputError(f"{algorithm.name} does not take {name} = {value!r}. vracer does.")
        if (
            task.has_bounds
            and algorithm.distribution != "gaussian"
            and self.target_entropy >= math.log(2)
        ):
            raise InputError(
                "target_entropy must be below 0.69, which is that of uniform actions within their "
                f"bounds; got {self.target_entropy}."
            )
        if not self.critic_hidden:
            raise InputError("critic_hidden needs a layer, to mix the action and the observation.")
        if self.hindsight and not task.has_goals:
            raise InputError(
                "hindsight needs a Dict observation with an achieved_goal and a desired_goal of "
                "the same shape, and the environment's compute_reward."
            )
        gives_actions = algorithm.network_output == "actions"
        return {
            "std": self.std or ("learned" if gives_actions else "state_dependent"),
            "hindsight": task.has_goals if self.hindsight is None else self.hindsight,
            "replay_size": self.replay_size or task_defaults.replay_size(REPLAY_STEPS, task),
            "warmup_steps": self.warmup_steps or task_defaults.soft_warmup(task),
        }


@documented
class SoftTRPO(LimitSettings, SoftSettings, OffPolicyAlgorithm):  # type: ignore[misc]
    """Soft TRPO: a soft actor-critic whose every policy step stays inside a KL limit.

    It is off-policy, and needs the fewest environment steps of surestep's algorithms. Choose it for
    a slow simulator. This object holds only the hyperparameters. Train with
    `ss.train(env, ss.SoftTRPO(), steps=...)`.
    """

    name: ClassVar[str] = "soft-trpo"

    max_kl: Annotated[Number, within(0, 10, exclusive="low")] | None = setting(
        None,
        "Limit on the mean KL divergence of a policy step, at the start of the run. Default: "
        f"auto, which is {SOFT_KL_PER_DIMENSION:.3g} for each action dimension.",
    )
    final_kl_fraction: PositiveFraction = redefault(TRPO, "final_kl_fraction", 0.1)
    damping: NonNegative = redefault(TRPO, "damping", 0.1)
    cg_iterations: Annotated[Count, within(1, 1000)] = redefault(TRPO, "cg_iterations", 6)
    policy_batch_size: PositiveCount = setting(
        1024, "Replayed states on which each policy step is chosen and measured.", "N"
    )

    def resolved(self, task: Task) -> Self:
        max_kl = self.max_kl or task_defaults.soft_max_kl(task)
        return super().resolved(task).replace(**self.soft_defaults(task, self), max_kl=max_kl)


@documented
class SAC(SoftSettings, ReFERSettings, OffPolicyAlgorithm):  # type: ignore[misc]
    """Soft Actor-Critic (Haarnoja et al. 2018), with Soft TRPO's critic.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.SAC(), steps=...)`.
    """

    name: ClassVar[str] = "sac"
    # Only ReF-ER's two rules apply. The critic has its own targets.
    returns: ClassVar[str] = "one_step"  # type: ignore[misc, assignment]
    trace_lambda: ClassVar[float] = 0.0  # type: ignore[misc]
    sizing: ClassVar[str] = "surestep"  # type: ignore[misc, assignment]

    policy_delay: PositiveCount = redefault(SoftSettings, "policy_delay", 2)
    policy_learning_rate: Fraction = setting(
        5e-4, "The policy's learning rate at the start of the run."
    )
    ratio_clip: NonNegative | None = redefault(ReFERSettings, "ratio_clip", 0.0)

    def resolved(self, task: Task) -> Self:
        changes = self.soft_defaults(task, self) | {"ratio_clip": self.ratio_clip or 0.0}
        if self.ratio_clip:
            if self.hindsight:
                raise InputError(
                    "hindsight cannot go with ratio_clip: ReF-ER needs the true goals."
                )
            changes["hindsight"] = False
        return super().resolved(task).replace(**changes)
