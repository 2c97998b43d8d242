"""The settings of the on-policy algorithms: TRPO, NPG and PPO."""

from typing import Annotated, Any, ClassVar, Literal, Self

from surestep.errors import log
from surestep.settings.algorithms import Activation, Algorithm, Task
from surestep.settings.base import Settings, setting
from surestep.settings.values import (
    AnyCase,
    Count,
    Fraction,
    Number,
    PositiveCount,
    PositiveFraction,
    PositiveNumber,
    Widths,
    within,
)

Epochs = Annotated[Count, within(0, 1000)]
CRITIC_SETTINGS = "critic_hidden", "critic_activation"


class OnPolicyAlgorithm(Algorithm):
    gae_lambda: Fraction = setting(0.95, "Lambda of generalised advantage estimation.")
    fit_horizon: bool | None = setting(
        None,
        "Look less far ahead than the default gamma and gae_lambda, if observations change much "
        "in a step or actions have many dimensions. Default: on for bounded Box actions without "
        "memory, unless you set either.",
    )
    value_target: Annotated[Literal["lambda", "monte_carlo", "one_step"], AnyCase] = setting(
        "lambda", "The returns that the critic fits.", "lambda|monte_carlo|one_step"
    )
    normalize_rewards: bool = setting(True, "Divide rewards by the spread of discounted returns.")
    reward_clip: PositiveNumber | None = setting(
        None, "Learn from rewards clipped to this size. Reported returns stay raw. Default: none."
    )
    entropy_bonus: Annotated[Number, within(0)] = setting(
        0.0, "The weight of the policy's entropy in its objective."
    )
    entropy_until: PositiveFraction | None = setting(
        None, "The bonus ends after this share of the run. Default: it never does."
    )
    final_learning_rate_fraction: Fraction = setting(
        0.1, "The rate falls linearly to this share of learning_rate."
    )
    critic: Annotated[Literal["adam", "lbfgs", "linear"], AnyCase] = setting(
        "adam",
        "A network fitted by Adam or by L-BFGS, or a ridge regression.",
        "adam|lbfgs|linear",
    )
    critic_hidden: Widths | None = setting(
        None, "Widths of the critic's hidden layers. Default: as hidden.", "N,N"
    )
    critic_activation: Activation | None = setting(
        None, "Of those layers. Default: as activation.", "tanh|softsign|relu"
    )
    critic_epochs: Epochs = setting(5, "Adam: the critic's passes over each batch.", "N")
    critic_minibatch: PositiveCount = setting(128, "Adam: steps in each minibatch.", "N")
    critic_iterations: Annotated[Count, within(1, 1000)] = setting(
        25, "L-BFGS: iterations on each batch.", "N"
    )
    critic_l2: Annotated[Number, within(0)] = setting(
        1e-3, "L-BFGS: the weight of the critic's squared parameters in its loss."
    )

    def resolved(self, task: Task) -> Self:
        horizon, fields = {"gamma", "gae_lambda"}, type(self).model_fields
        fits = self.fit_horizon
        if fits is None:
            fits = task.has_bounds and self.memory == "none" and not horizon & self.model_fields_set
        # A run's recorded settings, with another gamma, mean that gamma.
        if fits and any(getattr(self, name) != fields[name].default for name in horizon):
            log.warning("fit_horizon has no effect unless gamma and gae_lambda are the defaults.")
            fits = False
        muting = 0.5 * task.has_bounds if self.mute_sparse is None else self.mute_sparse
        return super().resolved(task).replace(fit_horizon=fits, mute_sparse=muting)


class TrustRegionSettings(Settings):
    """The settings of the natural gradient step, which TRPO and NPG share."""

    max_kl: PositiveNumber | None = setting(
        None,
        "Limit on a step's mean KL, summed over action dimensions, at the start of the run. "
        "Default: 0.005 per dimension, and at least 0.01; for bounded Box actions, at least 0.04 "
        "at four dimensions and 0.05 from five.",
    )
    final_kl_fraction: PositiveFraction = setting(
        0.1, "The limit falls linearly to this share of max_kl. 1 keeps it constant."
    )
    damping: Annotated[Number, within(0)] | None = setting(
        None,
        "Added to the Fisher matrix's diagonal. Default: 0.1; for bounded Box actions, 0.4 at four "
        "dimensions and 0.5 from five.",
    )
    cg_iterations: Annotated[Count, within(1, 1000)] = setting(
        10, "Conjugate gradient iterations.", "N"
    )
    fisher_fraction: PositiveFraction = setting(
        0.25,
        "Share of the batch, but at least 512 steps, that estimates the Fisher matrix. "
        "The gradient and the measured KL use all of it.",
    )
    step_rule: (
        Annotated[Literal["none", "adaptive", "adaptive_margin", "noise"], AnyCase] | None
    ) = setting(
        None,
        "Adapts batch_size and max_kl: by the returns, as parallel-trpo does, or by the gradient's "
        "noise. Default: adaptive if an increment is given, else none.",
        "none|adaptive|adaptive-margin|noise",
    )
    batch_increment: Annotated[Count, within(0)] | None = setting(
        None, "The adaptive rules' change of the batch. Default: 300; 0 beside kl_increment.", "N"
    )
    kl_increment: Annotated[Number, within(0)] | None = setting(
        None, "Their change of the KL limit. Default: 0.0005; 0 beside batch_increment."
    )

    def trust_region_defaults(self, task: Task) -> dict[str, Any]:
        """Return the settings of this group whose defaults depend on the task or on each other."""
        steps, kl = self.batch_increment, self.kl_increment
        rule = self.step_rule or ("adaptive" if steps or kl else "none")
        if rule.startswith("adaptive"):
            steps, kl = (300, 0.0005) if steps is None and kl is None else (steps or 0, kl or 0.0)
        # Past three joints the first std narrows, and with it the move that a given KL allows.
        widening = (
            min(task.action_dimensions, 5) if task.has_bounds and task.action_dimensions > 3 else 1
        )
        max_kl = self.max_kl or max(widening / 100, task.action_size / 200)
        damping = widening / 10 if self.damping is None else self.damping
        return {
            "max_kl": max_kl,
            "damping": damping,
            "step_rule": rule,
            "batch_increment": steps,
            "kl_increment": kl,
        }


class TRPO(TrustRegionSettings, OnPolicyAlgorithm):
    """Trust Region Policy Optimization (Schulman et al. 2015)."""

    name: ClassVar[str] = "trpo"

    backtrack_ratio: Annotated[Number, within(0, 1, exclusive="low high")] = setting(
        0.8, "The line search shrinks the step by this factor."
    )
    max_backtracks: Annotated[Count, within(0, 1000)] = setting(
        15, "How often it may shrink before the step is rejected.", "N"
    )
    accept_ratio: Fraction = setting(
        0.0, "A step must gain more than this share of its expected improvement."
    )

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.trust_region_defaults(task))


class NPG(TrustRegionSettings, OnPolicyAlgorithm):
    """The natural policy gradient (Kakade 2001): TRPO's full step, with no line search."""

    name: ClassVar[str] = "npg"

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.trust_region_defaults(task))


class PPO(OnPolicyAlgorithm):
    """Proximal Policy Optimization (Schulman et al. 2017)."""

    name: ClassVar[str] = "ppo"

    clip_range: PositiveNumber = setting(0.2, "No gain is sought from a ratio further from 1.")
    epochs: Epochs = setting(10, "The policy's passes over each batch.", "N")
    minibatch: PositiveCount = setting(256, "Steps in each of its minibatches.", "N")
    max_gradient_norm: PositiveNumber = setting(0.5, "A longer policy gradient is scaled to this.")
    target_kl: PositiveNumber | None = setting(
        None, "The passes end once a minibatch's KL is over 1.5 times this. Default: they do not."
    )
