"""The settings that every algorithm has, and those of the on-policy ones."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from surestep.errors import log
from surestep.settings.base import Settings, setting
from surestep.settings.values import (
    MAX_LAYER_WIDTH,
    AnyCase,
    Count,
    Fraction,
    Number,
    OneOrMany,
    PositiveCount,
    PositiveFraction,
    PositiveNumber,
    Widths,
    within,
)

Epochs = Annotated[Count, within(0, 1000)]
Activation = Annotated[Literal["tanh", "softsign", "relu"], AnyCase]
Distribution = Annotated[Literal["gaussian", "squashed", "beta"], AnyCase]
Std = Annotated[Literal["learned", "state_dependent", "fixed"], AnyCase]
Spread = Annotated[Number, within(1e-6, 100)]
# What saved weights mean depends on these.
NETWORK_SETTINGS = (
    "hidden",
    "activation",
    "cnn",
    "memory",
    "memory_size",
    "see_previous",
    "distribution",
    "std",
    "network_output",
    "critic_only",
    "normalize_observations",
    "observation_clip",
    "mute_sparse",
    "normalize_pixels",
)
CRITIC_SETTINGS = "critic_hidden", "critic_activation"
# An agent or a run whose record lacks one of these was trained so, whatever the default is.
IF_NOT_STORED = {"mute_sparse": 0.0}


class Task(NamedTuple):
    """What some defaults depend on."""

    observation_size: int = 1
    action_size: int = 1
    has_bounds: bool = False  # whether there are Box actions, and all have two finite bounds
    joints: int = 1  # the action's Box dimensions


class Algorithm(Settings):
    """The settings that every algorithm has. A subclass of your own names its `learner`."""

    name: ClassVar[str]
    learner: ClassVar[Any] = None
    default_envs: ClassVar[int] = 16

    gamma: Fraction = setting(0.995, "Discount per step.")
    batch_size: PositiveCount = setting(
        2048, "Steps per update, rounded down to a multiple of envs and at least envs.", "N"
    )
    learning_rate: Fraction = setting(
        1e-3, "Adam's rate at the start of the run. TRPO and NPG use it for the critic alone."
    )
    hidden: Widths = setting((64, 64), "Widths of the networks' hidden layers.", "N,N")
    activation: Activation = setting("tanh", "Of those layers.", "tanh|softsign|relu")
    cnn: Annotated[Literal["auto", "small", "large"], AnyCase] = setting(
        "auto",
        "The convolutions for images: the TRPO paper's, DQN's, or by the image's size.",
        "auto|small|large",
    )
    memory: Annotated[Literal["none", "gru", "lstm"], AnyCase] = setting(
        "none", "A recurrent layer, so that the policy remembers its episode.", "none|gru|lstm"
    )
    memory_size: Annotated[Count, within(1, MAX_LAYER_WIDTH)] = setting(
        64, "The width of that layer.", "N"
    )
    see_previous: bool = setting(
        False, "The networks also see the previous observation and the previous action."
    )
    distribution: Distribution = setting(
        "gaussian",
        "Of Box actions: a clipped Gaussian, one squashed by tanh, or a Beta.",
        "gaussian|squashed|beta",
    )
    std: Std = setting(
        "learned",
        "A Gaussian's std: one parameter per dimension, an output of the network, or constant.",
        "learned|state_dependent|fixed",
    )
    initial_std: Spread | None = setting(
        None,
        "A continuous action's first std, as a share of half its range. Default: for gaussian, "
        "1 up to three dimensions, falling to 0.3 at eight; otherwise 0.5.",
    )
    network_output: Annotated[Literal["features", "actions"], AnyCase] = setting(
        "features",
        "What your own network returns, unless that is a distribution.",
        "features|actions",
    )
    critic_only: Annotated[tuple[str, ...], OneOrMany] = setting(
        (), "A key of a Dict observation that the policy does not see. Repeatable.", "KEY"
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations by their running mean and std."
    )
    observation_clip: PositiveNumber = setting(10.0, "Clip standardised observations here.")
    mute_sparse: Annotated[Number, within(0, 10)] | None = setting(
        None,
        "Scale down observed numbers that are often exactly 0, such as contact forces: by the "
        "share of steps in which they are not, to this power. Default: 0.5 for TRPO, NPG and PPO "
        "with bounded Box actions, else 0.",
    )
    normalize_pixels: bool = setting(
        False, "Standardise each pixel of uint8 images too, so that what moves stands out."
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "learner" in vars(cls) and "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    @property
    def policy_layers(self) -> tuple[int, ...]:
        return self.hidden

    def resolved(self, task: Task) -> Self:
        """These settings, with the defaults that depend on the spaces filled in."""
        # Wide noise gets few joints out of a local optimum, and only makes many of them flail.
        std = round(min(max((3 / max(task.joints, 1)) ** 1.4, 0.3), 1.0), 2)
        std = self.initial_std or (std if self.distribution == "gaussian" else 0.5)
        return self.replace(initial_std=std, mute_sparse=self.mute_sparse or 0.0)


class ActorCritic(Algorithm):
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


class NaturalGradient(ActorCritic):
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

    def resolved(self, task: Task) -> Self:
        steps, kl = self.batch_increment, self.kl_increment
        rule = self.step_rule or ("adaptive" if steps or kl else "none")
        if rule.startswith("adaptive"):
            steps, kl = (300, 0.0005) if steps is None and kl is None else (steps or 0, kl or 0.0)
        # Past three joints the first std narrows, and with it the move that a given KL allows.
        widening = min(task.joints, 5) if task.has_bounds and task.joints > 3 else 1
        max_kl = self.max_kl or max(widening / 100, task.action_size / 200)
        damping = widening / 10 if self.damping is None else self.damping
        general = super().resolved(task)
        return general.replace(
            max_kl=max_kl, damping=damping, step_rule=rule, batch_increment=steps, kl_increment=kl
        )


class TRPO(NaturalGradient):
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


class NPG(NaturalGradient):
    """The natural policy gradient (Kakade 2001): TRPO's full step, with no line search."""

    name: ClassVar[str] = "npg"


class PPO(ActorCritic):
    """Proximal Policy Optimization (Schulman et al. 2017)."""

    name: ClassVar[str] = "ppo"

    clip_range: PositiveNumber = setting(0.2, "No gain is sought from a ratio further from 1.")
    epochs: Epochs = setting(10, "The policy's passes over each batch.", "N")
    minibatch: PositiveCount = setting(256, "Steps in each of its minibatches.", "N")
    max_gradient_norm: PositiveNumber = setting(0.5, "A longer policy gradient is scaled to this.")
    target_kl: PositiveNumber | None = setting(
        None, "The passes end once a minibatch's KL is over 1.5 times this. Default: they do not."
    )
