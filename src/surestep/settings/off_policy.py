"""The settings of the off-policy algorithms: V-RACER, RACER, DDPG, NAF, DQN and ACER."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from surestep.errors import InputError
from surestep.settings import task_defaults
from surestep.settings.algorithms import Activation, Algorithm, Distribution, InitialStd, Std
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
    redefault,
    setting,
    within,
)
from surestep.settings.help import documented
from surestep.settings.task_defaults import LEAST_REPLAY_SIZE, Task

NonNegative = Annotated[Number, within(0)]
UpdatesPerStep = Annotated[Number, within(0, 1000, exclusive="low")]
Returns = Annotated[Literal["retrace", "gae", "one_step"], AnyCase]
DEFAULT_REPLAY_STEPS, DEFAULT_WARMUP = 2**17, 2000


class OffPolicyAlgorithm(Algorithm):
    """The settings of an algorithm that learns from a replay buffer."""

    default_envs: ClassVar[int] = 1
    chunks_follow_envs: ClassVar[bool] = True

    batch_size: PositiveCount = setting(
        256, "Samples in each minibatch from the replay buffer.", "N"
    )
    learning_rate: Fraction = setting(3e-4, "Adam's learning rate, before annealing.")
    hidden: Widths = redefault(Algorithm, "hidden", (128, 128))
    distribution: Distribution | None = setting(  # type: ignore[assignment]
        None,
        f"{Algorithm.model_fields['distribution'].description} "
        "Default: auto, which is squashed if the actions have bounds, else gaussian.",
    )
    initial_std: InitialStd | None = redefault(Algorithm, "initial_std", 0.447)

    replay_size: Annotated[Count, within(LEAST_REPLAY_SIZE)] | None = setting(
        None,
        f"Capacity of the replay buffer, in environment steps. Default: auto, which is "
        f"{DEFAULT_REPLAY_STEPS:,}, or fewer if their observations would not fit in 2 GiB.",
        "N",
    )
    replay_share: PositiveFraction = setting(
        0.25,
        "Until the replay buffer is full, its size is limited to warmup_steps plus this fraction "
        "of the steps taken since the warm-up. 1 evicts nothing until it is full.",
    )
    warmup_steps: PositiveCount | None = setting(
        None,
        f"Environment steps collected before learning starts. Default: {DEFAULT_WARMUP:,}.",
        "N",
    )
    updates_per_step: UpdatesPerStep = setting(
        1.0, "Gradient steps per environment step, after the warm-up."
    )
    chunk_steps: PositiveCount = auto(
        100,
        "Environment steps that one snapshot of the policy collects. They are rounded to a "
        "multiple of envs, and limited to the steps that lead to 500 gradient steps, or 1,000 if "
        "this is 1,000 or more.",
        "except in soft-trpo and sac, at least 4 times the square of envs",
        "N",
    )
    normalize_rewards: bool = setting(True, "Divide rewards by their root mean square.")
    statistics_rate: NonNegative = setting(
        10.0,
        "Every 1,000 gradient steps, the statistics that normalise observations and rewards move "
        "towards those of the replay buffer, by this value times the learning rate.",
    )
    weight_decay: Fraction = setting(
        0.0, "Each gradient step shrinks the weights by this value times the learning rate."
    )
    output_gain: NonNegative = setting(
        1e-3,
        "Scale of the output layer's initial weights for value estimates. The weights for the "
        "policy's outputs start at 0.",
    )

    def after_cloning(self) -> dict[str, Any]:
        return {"replay_share": 1.0}  # or the demonstrations, which are the oldest, would go first

    def for_envs(self, envs: int, steps_per_env: int | None) -> Self:
        if steps_per_env is not None:
            raise InputError(
                f"{self.name} collects chunks, not batches, so it takes chunk_steps in place of "
                "steps_per_env."
            )
        if "chunk_steps" in self.model_fields_set or not self.chunks_follow_envs:
            return self
        return self.replace(chunk_steps=max(int(self.chunk_steps), task_defaults.chunk_steps(envs)))

    def resolved(self, task: Task) -> Self:
        style = "squashed" if task.has_bounds else "gaussian"
        if task.has_some_bounds and not task.has_bounds and getattr(self, "smarties_rules", None):
            style = "partly_squashed"
        return self.replace(
            replay_size=self.replay_size or task_defaults.replay_size(DEFAULT_REPLAY_STEPS, task),
            warmup_steps=self.warmup_steps or DEFAULT_WARMUP,
            distribution=self.distribution
            or (style if self.network_output == "features" else "gaussian"),
            initial_std=self.initial_std or type(self).model_fields["initial_std"].default,
            mute_sparse=self.mute_sparse or 0.0,
        )


class ReFERSettings(Settings):
    """The settings of Remember and Forget Experience Replay (ReF-ER), and of its value targets."""

    ratio_clip: NonNegative | None = setting(
        None,
        "ReF-ER's C. A sample is far from the policy, and ReF-ER ignores it, if its importance "
        "ratio is above 1 + ratio_clip or below the inverse of that. 0 turns ReF-ER off. Default: "
        "4.",
    )
    far_tolerance: Fraction = setting(
        0.1,
        "ReF-ER's D: the target fraction of far samples in the replay buffer. Above it, the KL "
        "penalty towards the behaviour policies grows.",
    )
    anneal_rate: Fraction = setting(
        5e-7,
        "ReF-ER's A. At gradient step k, ratio_clip and the learning rate are divided by 1 + A k.",
    )
    kl_direction: Annotated[Literal["forward", "reverse"], AnyCase] = setting(
        "forward",
        "Direction of ReF-ER's KL penalty: forward is KL(behaviour || policy), as in the paper, "
        "and reverse is the opposite, as in smarties.",
        "forward|reverse",
    )
    returns: Returns = setting(
        "retrace",
        "Targets of the value estimates: Retrace, lambda-returns that ignore the importance "
        "ratios (gae), or one-step TD targets.",
        "retrace|gae|one_step",
    )
    trace_lambda: Fraction = setting(1.0, "Lambda of the retrace and gae targets.")
    sizing: Annotated[Literal["surestep", "smarties"], AnyCase] = setting(
        "surestep",
        "Source of the defaults of replay_size, warmup_steps and ratio_clip. smarties derives "
        "them from the sizes of the observation and the action.",
        "surestep|smarties",
    )
    smarties_rules: bool | None = setting(
        None,
        "Follow smarties where it differs from the papers. With ReF-ER off, V-RACER and RACER cap "
        "importance ratios at 1, and DDPG does not anneal. Each bounded dimension of an action is "
        "squashed, even beside unbounded ones. Default: off, but on with a settings file of "
        "smarties.",
    )

    def refer_defaults(self, task: Task, algorithm: OffPolicyAlgorithm) -> dict[str, Any]:
        """Return the defaults that `sizing` chooses. `algorithm` has the given sizes."""
        if self.sizing != "smarties":
            return {"ratio_clip": 4.0 if self.ratio_clip is None else self.ratio_clip}
        size = algorithm.replay_size or int(
            2**14 * math.sqrt(task.observation_size + task.action_size)
        )
        clip = math.sqrt(task.action_size / 2) if self.ratio_clip is None else self.ratio_clip
        return {
            "replay_size": size,
            "warmup_steps": algorithm.warmup_steps or size,
            "ratio_clip": clip,
        }


@documented
class VRACER(ReFERSettings, OffPolicyAlgorithm):
    """V-RACER (Novati and Koumoutsakos 2019): an off-policy actor-critic with one network.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.VRACER(), steps=...)`.
    """

    name: ClassVar[str] = "vracer"

    unroll: Annotated[Count, within(1, 10_000)] = setting(
        16, "With a recurrent layer, a minibatch consists of sequences of this many steps.", "N"
    )

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


@documented
class RACER(ReFERSettings, OffPolicyAlgorithm):
    """RACER: V-RACER with a learned advantage function that has a closed form.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.RACER(), steps=...)`.
    """

    name: ClassVar[str] = "racer"

    unroll: Annotated[Count, within(1, 10_000)] = redefault(VRACER, "unroll", 16)

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


class DeterministicSettings(ReFERSettings):
    """The settings of DDPG and NAF, which learn one best action and explore with fixed noise."""

    gamma: Fraction = redefault(Algorithm, "gamma", 0.99)
    activation: Activation = redefault(Algorithm, "activation", "relu")
    std: Std = redefault(Algorithm, "std", "fixed")
    initial_std: InitialStd | None = redefault(Algorithm, "initial_std", 0.2)
    returns: Returns = redefault(ReFERSettings, "returns", "one_step")
    target_delay: NonNegative = setting(
        0.005,
        "Update of the target networks, for one_step returns. A value below 1 is the Polyak "
        "averaging rate, 1 or more is the number of gradient steps between hard updates, and 0 "
        "means no target networks.",
    )

    @property
    def noise_decay(self) -> float:
        """The decay of Ornstein-Uhlenbeck exploration noise, as in the DDPG paper, or 0 for none.

        ReF-ER needs each action's own density, which correlated noise does not give.
        """
        return 0.0 if self.ratio_clip else 0.85

    def refer_defaults(self, task: Task, algorithm: OffPolicyAlgorithm) -> dict[str, Any]:
        """Refuse a recurrent layer or a learned std, and return ReF-ER's defaults."""
        for name, needed in (("memory", "none"), ("std", "fixed")):
            if getattr(algorithm, name) != needed:
                raise InputError(
                    f"{algorithm.name} does not take {name} = {getattr(algorithm, name)!r}. "
                    "vracer and racer do."
                )
        return super().refer_defaults(task, algorithm)


@documented
class DDPG(DeterministicSettings, OffPolicyAlgorithm):
    """Deep Deterministic Policy Gradient (Lillicrap et al. 2016) under ReF-ER.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.DDPG(), steps=...)`.
    """

    name: ClassVar[str] = "ddpg"

    learning_rate: Fraction = redefault(OffPolicyAlgorithm, "learning_rate", 1e-4)
    encoder: Widths = setting(
        (),
        "Widths of the layers that the actor and the critic share, before their own hidden layers.",
        "N,N",
    )
    critic_rate_factor: NonNegative = setting(
        10.0, "The critic's learning rate, as a multiple of the actor's."
    )
    critic_weight_decay: Fraction = setting(
        1e-4,
        "Each gradient step shrinks the critic's weights by this value times the critic's "
        "learning rate.",
    )

    @property
    def policy_layers(self) -> tuple[int, ...]:
        return self.encoder + self.hidden

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


@documented
class NAF(DeterministicSettings, OffPolicyAlgorithm):
    """Normalised Advantage Functions (Gu et al. 2016) under ReF-ER.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.NAF(), steps=...)`.
    """

    name: ClassVar[str] = "naf"

    learning_rate: Fraction = redefault(OffPolicyAlgorithm, "learning_rate", 1e-3)

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


@documented
class DQN(ReFERSettings, OffPolicyAlgorithm):
    """Deep Q-learning (Mnih et al. 2015) as smarties has it: the policy is the softmax of Q.

    This object holds only the hyperparameters. Train with `ss.train(env, ss.DQN(), steps=...)`.
    """

    name: ClassVar[str] = "dqn"

    gamma: Fraction = redefault(Algorithm, "gamma", 0.99)
    activation: Activation = redefault(Algorithm, "activation", "relu")
    batch_size: PositiveCount = redefault(OffPolicyAlgorithm, "batch_size", 128)
    updates_per_step: UpdatesPerStep = redefault(OffPolicyAlgorithm, "updates_per_step", 0.25)
    anneal_rate: Fraction = redefault(ReFERSettings, "anneal_rate", 1e-4)
    ratio_clip: NonNegative | None = redefault(ReFERSettings, "ratio_clip", 0.0)
    target_delay: NonNegative = redefault(DeterministicSettings, "target_delay", 0.005)
    unroll: Annotated[Count, within(1, 10_000)] = redefault(VRACER, "unroll", 16)

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


@documented
class ACER(ReFERSettings, OffPolicyAlgorithm):
    """Actor-Critic with Experience Replay (Wang et al. 2017).

    This object holds only the hyperparameters. Train with `ss.train(env, ss.ACER(), steps=...)`.
    """

    name: ClassVar[str] = "acer"

    gamma: Fraction = redefault(Algorithm, "gamma", 0.99)
    hidden: Widths = redefault(Algorithm, "hidden", (64, 64))
    learning_rate: Fraction = redefault(OffPolicyAlgorithm, "learning_rate", 1e-3)
    batch_size: PositiveCount = redefault(OffPolicyAlgorithm, "batch_size", 64)
    updates_per_step: UpdatesPerStep = redefault(OffPolicyAlgorithm, "updates_per_step", 0.5)
    anneal_rate: Fraction = redefault(ReFERSettings, "anneal_rate", 1e-4)
    ratio_clip: NonNegative | None = redefault(ReFERSettings, "ratio_clip", 0.0)
    truncation: PositiveNumber = setting(
        5.0, "ACER's c: a larger importance ratio counts as this, and a correction makes up for it."
    )
    max_kl: PositiveNumber = setting(
        1.0,
        "ACER's delta: the limit on how fast a step may raise the KL from the averaged policy, to "
        "first order.",
    )
    target_delay: PositiveFraction = setting(
        0.01, "The rate at which the averaged policy follows the policy."
    )

    def resolved(self, task: Task) -> Self:
        if self.memory != "none":
            raise InputError(f"acer does not take memory = {self.memory!r}. vracer and racer do.")
        return super().resolved(task).replace(**self.refer_defaults(task, self))
