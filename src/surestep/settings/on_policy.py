"""The settings of the on-policy algorithms: TRPO, NPG and PPO."""

from typing import Annotated, Any, ClassVar, Literal, Self

from surestep.errors import log
from surestep.settings import task_defaults
from surestep.settings.algorithms import Activation, Algorithm
from surestep.settings.base import (
    AnyCase,
    Count,
    Fraction,
    Number,
    PositiveCount,
    PositiveFraction,
    PositiveNumber,
    Settings,
    Widths,
    auto,
    setting,
    within,
)
from surestep.settings.help import documented
from surestep.settings.limits import LimitSettings, limits_of
from surestep.settings.task_defaults import REUSE, USUAL_BATCH, Task

Epochs = Annotated[Count, within(0, 1000)]
CRITIC_SETTINGS = "critic_hidden", "critic_activation", "critic_layer_norm"
MANY_ENVS = "with more than 256 environments"
LAYER_NORM_RATE = 3e-3


def _described(name: str) -> str:
    return Algorithm.model_fields[name].description or ""


class OnPolicyAlgorithm(Algorithm):
    """The settings that the on-policy algorithms share: of the advantages and the critic."""

    gamma: Fraction = auto(0.995, _described("gamma"), "fit_horizon may lower it")
    batch_size: PositiveCount = auto(
        USUAL_BATCH, _described("batch_size"), f"larger {MANY_ENVS}", "N"
    )
    gae_lambda: Fraction = auto(
        0.95, "Lambda of generalised advantage estimation (GAE).", "fit_horizon may lower it"
    )
    fit_horizon: bool | None = setting(
        None,
        "Lower gamma and gae_lambda from their defaults if observations change much in one step, "
        "if actions have many dimensions, or if a time limit keeps episodes short. Default: auto, "
        "which is on without a recurrent layer, unless you set gamma, gae_lambda or duration_key.",
    )
    value_target: Annotated[Literal["lambda", "monte_carlo", "one_step"], AnyCase] = setting(
        "lambda",
        "Targets of the critic: lambda-returns, Monte Carlo returns, or one-step TD targets.",
        "lambda|monte_carlo|one_step",
    )
    normalize_rewards: bool = setting(
        True, "Divide rewards by the running standard deviation of the discounted return."
    )
    center_rewards: bool | None = setting(
        None,
        "Solve in each batch for the constant that all values share, so that the critic has to "
        "learn only their differences. Once an episode has terminated, that constant can only "
        f"shrink. Default: auto, which is on, but off {MANY_ENVS}.",
    )
    reward_clip: PositiveNumber | None = setting(
        None,
        "Clip rewards to plus or minus this value for learning. Reported returns are not clipped. "
        "Default: no clipping.",
    )
    entropy_bonus: Annotated[Number, within(0)] = setting(
        0.0, "Coefficient of the policy's entropy in the policy's objective."
    )
    entropy_until: PositiveFraction | None = setting(
        None, "Fraction of the run after which the entropy bonus ends. Default: it never ends."
    )
    bound_penalty: Annotated[Number, within(0)] = auto(
        task_defaults.BOUND_PENALTY,
        "Coefficient of the squared distance by which a clipped Gaussian's mean lies beyond the "
        "actions' bounds, where the policy would get no gradient to come back by.",
        "less above eight action dimensions, and 0 with demonstrations",
    )
    seek_novelty: bool | None = setting(
        None,
        "Lead the policy to unusual observations until an episode terminates or a reward differs, "
        "other than by the size of the actions; at most for 40 updates or a quarter of the run. "
        "Default: auto, which is on, but off with init, demonstrations or your own network.",
    )
    hold_when_solved: bool | None = setting(
        None,
        "Take no policy steps once, for over ten batches, no episode has terminated and every step "
        "has paid the highest reward so far, which is above 0. Default: auto, which is on, but "
        "off with limits or an entropy_bonus.",
    )
    final_learning_rate_fraction: Fraction = setting(
        0.1, "The learning rate falls linearly over the run, to this fraction of learning_rate."
    )
    critic: Annotated[Literal["adam", "lbfgs", "linear"], AnyCase] = setting(
        "adam",
        "Type of the critic: a network fitted by Adam, a network fitted by L-BFGS, or a linear "
        "ridge regression.",
        "adam|lbfgs|linear",
    )
    critic_hidden: Widths | None = setting(
        None, "Widths of the critic's hidden layers. Default: the same as hidden.", "N,N"
    )
    critic_activation: Activation | None = setting(
        None,
        "Activation function of the critic's hidden layers. Default: auto, which is relu with "
        "critic_layer_norm, and otherwise the same as activation.",
        "tanh|softsign|relu",
    )
    critic_layer_norm: bool | None = setting(
        None,
        "Normalise the critic's hidden layers, and keep each unit's weights at length 1. Default: "
        "auto, which is on for the adam critic, but off with images, your own network or "
        "demonstrations.",
    )
    critic_epochs: Epochs = auto(
        5,
        "Passes of the adam critic over each batch.",
        f"fewer {MANY_ENVS}, and 20 with demonstrations",
        "N",
    )
    critic_warmup: Epochs | None = setting(
        None,
        "Further fits of the critic to the first batch, and to any demonstrations, before the "
        "policy first moves. Default: none, or 20 with demonstrations.",
        "N",
    )
    critic_minibatch: PositiveCount = auto(
        128,
        "Samples in each minibatch of the adam critic.",
        f"twice that with reuse, and larger {MANY_ENVS}",
        "N",
    )
    critic_iterations: Annotated[Count, within(1, 1000)] = setting(
        25, "Iterations of the lbfgs critic on each batch.", "N"
    )
    critic_l2: Annotated[Number, within(0)] = setting(
        1e-3, "Coefficient of the L2 penalty on the weights of the lbfgs critic."
    )

    def entropy_bonus_at(self, progress: float) -> float:
        """Return the entropy's weight once that share of the run is done."""
        return self.entropy_bonus if progress < (self.entropy_until or 1) else 0.0

    def after_cloning(self) -> dict[str, Any]:
        # Near a good policy the advantages are small, so the critic's errors would steer it.
        critic = {"critic_warmup": 20, "critic_epochs": 20, "critic_layer_norm": False}
        # A teacher may well keep to a bound, and may hold the reward constant.
        return critic | {"bound_penalty": 0.0, "seek_novelty": False}

    def for_envs(self, envs: int, steps_per_env: int | None) -> Self:
        length = task_defaults.steps_per_env(envs)
        is_unset = steps_per_env is None and "batch_size" not in self.model_fields_set
        if is_unset and envs * length > self.batch_size:
            steps_per_env = length
        settings = super().for_envs(envs, steps_per_env)
        growth = min(settings.batch_size, envs * length) / USUAL_BATCH
        sizes = settings.sizes_for_larger_batch(growth) if growth > 1 else {}
        sizes |= {} if task_defaults.center_rewards(envs) else {"center_rewards": False}
        return settings.replace(**{x: sizes[x] for x in sizes.keys() - self.model_fields_set})

    def sizes_for_larger_batch(self, growth: float) -> dict[str, Any]:
        """Return the defaults for batches that the environments make this many times larger."""
        minibatch, epochs = task_defaults.for_larger_batch(
            self.critic_minibatch, self.critic_epochs, growth
        )
        return {"critic_minibatch": minibatch, "critic_epochs": epochs}

    def resolved(self, task: Task) -> Self:
        horizon, fields = {"gamma", "gae_lambda"}, type(self).model_fields
        fits, mute_sparse = self.fit_horizon, 0.5 if self.mute_sparse is None else self.mute_sparse
        if fits is None:
            is_chosen = horizon & self.model_fields_set or self.duration_key
            fits = self.memory == "none" and not is_chosen
        # A run's recorded settings may have fit_horizon on. A new gamma beside them must win.
        if fits and any(getattr(self, name) != fields[name].default for name in horizon):
            log.warning("fit_horizon has no effect unless gamma and gae_lambda are the defaults.")
            fits = False
        has_layer_norm = self.critic_layer_norm
        if has_layer_norm is None:
            has_layer_norm = self.critic == "adam" and task_defaults.critic_layer_norm(task)
        seeks = task_defaults.seek_novelty(task) if self.seek_novelty is None else self.seek_novelty
        changes = {"fit_horizon": fits, "critic_layer_norm": has_layer_norm, "seek_novelty": seeks}
        changes["center_rewards"] = self.center_rewards is not False
        if self.hold_when_solved is None:
            changes["hold_when_solved"] = not (self.entropy_bonus or limits_of(self))
        penalty = self.bound_penalty
        if "bound_penalty" not in self.model_fields_set:
            penalty = task_defaults.bound_penalty(task)
        return (
            super()
            .resolved(task)
            .replace(**changes, bound_penalty=penalty, mute_sparse=mute_sparse)
        )


class TrustRegionSettings(Settings):
    """The settings of the natural gradient step, which TRPO and NPG share."""

    max_kl: PositiveNumber | None = setting(
        None,
        "Limit on the mean KL divergence of one policy update, summed over action dimensions, at "
        "the start of the run. Default: auto, which is 0.01 for each continuous dimension after "
        "the first, within 0.01 to 0.05; at least 0.005 for each dimension; with fisher_history, "
        "at least 0.01 times the fourth root of batch_size / 2048; with demonstrations, 0.006.",
    )
    final_kl_fraction: PositiveFraction = setting(
        0.1,
        "The KL limit falls linearly over the run, to this fraction of max_kl. 1 keeps it "
        "constant.",
    )
    damping: Annotated[Number, within(0)] | None = setting(
        None,
        "Constant added to the diagonal of the Fisher matrix. Default: auto, which is 0.1 for "
        "each continuous dimension after the first, within 0.1 to 0.5; with demonstrations, 1.",
    )
    learning_rate: Fraction = auto(
        1e-3,
        "The learning rate of the critic's Adam at the start of the run.",
        f"{LAYER_NORM_RATE} with critic_layer_norm",
    )
    reuse: Annotated[Count, within(0, 64)] | None = setting(
        None,
        "Learn from each step a second time, in one of this many later updates. 0 uses each step "
        f"once, as the TRPO paper does. Default: auto, which is {REUSE}, and falls to 0 as "
        "max_kl goes from 0.05 to 0.08; 0 without continuous actions, or with images, memory, "
        "a step_rule, fisher_history, demonstrations, or a batched simulator beside a GPU.",
        "N",
    )
    cg_iterations: Annotated[Count, within(1, 1000)] = setting(
        10, "Conjugate gradient iterations that solve for the natural gradient.", "N"
    )
    fisher_fraction: PositiveFraction = auto(
        0.25,
        "Fraction of the batch, but at least 512 samples, from which the Fisher matrix is "
        "estimated. The gradient and the measured KL use the whole batch.",
        f"smaller {MANY_ENVS}",
    )
    fisher_history: Annotated[Number, within(0, 1, exclusive="high")] = auto(
        0.0,
        "Share of the Fisher matrix that is estimated from the states of earlier batches, so that "
        "a step spares those that a short batch does not show.",
        f"0.5 {MANY_ENVS}",
    )
    step_rule: (
        Annotated[Literal["none", "adaptive", "adaptive_margin", "noise"], AnyCase] | None
    ) = setting(
        None,
        "Rule that adapts batch_size and max_kl during the run. The adaptive rules follow the "
        "returns, as parallel-trpo does; noise follows the noise of the policy gradient. Default: "
        "adaptive if batch_increment or kl_increment is given, else none.",
        "none|adaptive|adaptive-margin|noise",
    )
    batch_increment: Annotated[Count, within(0)] | None = setting(
        None,
        "Amount by which the adaptive step rules change batch_size at a time. Default: 300, or 0 "
        "if only kl_increment is given.",
        "N",
    )
    kl_increment: Annotated[Number, within(0)] | None = setting(
        None,
        "Amount by which the adaptive step rules change max_kl at a time. Default: 0.0005, or 0 "
        "if only batch_increment is given.",
    )

    def sizes_for_larger_batch(self, growth: float) -> dict[str, Any]:
        sizes: dict[str, Any] = super().sizes_for_larger_batch(growth)  # type: ignore[misc]
        fraction, history = task_defaults.fisher_for_larger_batch(self.fisher_fraction, growth)
        return sizes | {"fisher_fraction": fraction, "fisher_history": history}

    def after_cloning(self) -> dict[str, Any]:
        # There is much to lose, above all in states that a batch does not show.
        return super().after_cloning() | {"max_kl": 0.006, "damping": 1.0, "reuse": 0}  # type: ignore[misc]

    def trust_region_defaults(self, task: Task, general: OnPolicyAlgorithm) -> Any:
        """Return `general`, whose other defaults are resolved, with those of this group too."""
        steps, kl = self.batch_increment, self.kl_increment
        rule = self.step_rule or ("adaptive" if steps or kl else "none")
        if rule.startswith("adaptive"):
            steps, kl = (300, 0.0005) if steps is None and kl is None else (steps or 0, kl or 0.0)
        growth = general.batch_size / USUAL_BATCH if self.fisher_history else 1
        # Stored recurrent states go stale, and the other two have their own uses for a batch.
        may_reuse = general.memory == "none" and rule == "none" and not self.fisher_history
        max_kl = self.max_kl or task_defaults.max_kl(task, growth)
        reuse = task_defaults.reuse(task, max_kl) * may_reuse if self.reuse is None else self.reuse
        implied: dict[str, float] = (
            {"critic_minibatch": 2 * general.critic_minibatch} if reuse else {}
        )
        implied |= {"learning_rate": LAYER_NORM_RATE} if general.critic_layer_norm else {}
        return general.replace(
            **{name: implied[name] for name in implied.keys() - self.model_fields_set},
            max_kl=max_kl,
            damping=task_defaults.damping(task) if self.damping is None else self.damping,
            reuse=reuse,
            step_rule=rule,
            batch_increment=steps,
            kl_increment=kl,
        )


@documented
class TRPO(LimitSettings, TrustRegionSettings, OnPolicyAlgorithm):
    """Trust Region Policy Optimization (Schulman et al. 2015), the default algorithm.

    It is on-policy: it collects a batch of steps, and then moves the policy as far as a limit on
    the KL divergence allows. Choose it when environment steps are cheap. This object holds only
    the hyperparameters. Train with `ss.train(env, ss.TRPO(max_kl=0.02), steps=...)`.
    """

    name: ClassVar[str] = "trpo"

    backtrack_ratio: Annotated[Number, within(0, 1, exclusive="low high")] = setting(
        0.8, "Factor by which the line search shrinks the step at each backtrack."
    )
    max_backtracks: Annotated[Count, within(0, 1000)] = setting(
        15, "Backtracks that the line search may take before it rejects the update.", "N"
    )
    accept_ratio: Fraction = setting(
        0.0,
        "The line search accepts a step only if the surrogate objective gains more than this "
        "fraction of the expected improvement.",
    )

    def resolved(self, task: Task) -> Self:
        return self.trust_region_defaults(task, super().resolved(task))


@documented
class NPG(TrustRegionSettings, OnPolicyAlgorithm):
    """The natural policy gradient (Kakade 2001): TRPO's full step, with no line search.

    The KL divergence of an update is aimed at `max_kl`, and may pass it. This object holds only the
    hyperparameters. Train with `ss.train(env, ss.NPG(), steps=...)`.
    """

    name: ClassVar[str] = "npg"

    def resolved(self, task: Task) -> Self:
        return self.trust_region_defaults(task, super().resolved(task))


@documented
class PPO(LimitSettings, OnPolicyAlgorithm):
    """Proximal Policy Optimization (Schulman et al. 2017).

    It is on-policy, and takes Adam steps on a clipped objective in place of TRPO's step. This
    object holds only the hyperparameters. Train with `ss.train(env, ss.PPO(), steps=...)`.
    """

    name: ClassVar[str] = "ppo"

    clip_range: PositiveNumber = setting(
        0.2,
        "Epsilon of the clipped objective, which gains nothing from a probability ratio further "
        "than this from 1.",
    )
    epochs: Epochs = auto(
        10, "Passes of the policy's optimiser over each batch.", f"fewer {MANY_ENVS}", "N"
    )
    minibatch: PositiveCount = auto(
        256, "Samples in each minibatch of the policy's optimiser.", f"larger {MANY_ENVS}", "N"
    )
    max_gradient_norm: PositiveNumber = setting(
        0.5, "A policy gradient with a larger norm is scaled down to this norm."
    )
    target_kl: PositiveNumber | None = setting(
        None,
        "End an update's epochs once a minibatch's KL divergence is over 1.5 times this value. "
        "Default: no early stop.",
    )

    def sizes_for_larger_batch(self, growth: float) -> dict[str, Any]:
        minibatch, epochs = task_defaults.for_larger_batch(self.minibatch, self.epochs, growth)
        return super().sizes_for_larger_batch(growth) | {"minibatch": minibatch, "epochs": epochs}
