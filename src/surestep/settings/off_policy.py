"""The settings of the learners that replay their experience under ReF-ER."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from surestep.errors import InputError
from surestep.settings.algorithms import Activation, Algorithm, Distribution, Spread, Std, Task
from surestep.settings.base import Settings, redefault, setting
from surestep.settings.values import (
    AnyCase,
    Count,
    Fraction,
    Number,
    PositiveCount,
    PositiveFraction,
    Widths,
    within,
)

NotNegative = Annotated[Number, within(0)]
DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES, DEFAULT_WARMUP = 2**17, 2**31, 2000
LEAST_REPLAY_SIZE = 16


class OffPolicyAlgorithm(Algorithm):
    default_envs: ClassVar[int] = 1

    batch_size: PositiveCount = setting(256, "Steps in each minibatch.", "N")
    learning_rate: Fraction = setting(3e-4, "The rate of Adam, until it is annealed.")
    hidden: Widths = redefault(Algorithm, "hidden", (128, 128))
    distribution: Distribution | None = setting(  # type: ignore[assignment]
        None,
        f"{Algorithm.model_fields['distribution'].description} "
        "Default: squashed if the actions have bounds, else gaussian.",
    )
    initial_std: Spread | None = redefault(Algorithm, "initial_std", 0.447)

    replay_size: Annotated[Count, within(LEAST_REPLAY_SIZE)] | None = setting(
        None,
        f"Steps that the memory holds. Default: {DEFAULT_REPLAY_STEPS:,}, or as many "
        "observations as fit in 2 GiB.",
        "N",
    )
    replay_share: PositiveFraction = setting(
        0.25,
        "Until it is full, the memory keeps only the warm-up's length and this share of the steps "
        "since. 1 evicts nothing before that.",
    )
    warmup_steps: PositiveCount | None = setting(
        None, f"Steps before learning starts. Default: {DEFAULT_WARMUP:,}.", "N"
    )
    updates_per_step: Annotated[Number, within(0, 1000, exclusive="low")] = setting(
        1.0, "Gradient steps for each step after the warm-up."
    )
    chunk_steps: PositiveCount = setting(
        100,
        "Steps that one copy of the policy collects, rounded like a batch, and for at most "
        "500 gradient steps.",
        "N",
    )
    normalize_rewards: bool = setting(True, "Divide rewards by their root mean square.")
    statistics_rate: NotNegative = setting(
        10.0,
        "Every 1,000 gradient steps, the observation and reward scales move to the memory's by "
        "this times the learning rate.",
    )
    weight_decay: Fraction = setting(
        0.0, "Each gradient step shrinks the weights by this times the learning rate."
    )
    output_gain: NotNegative = setting(
        1e-3, "The scale of the last layer's first weights, for values. Those for the policy are 0."
    )

    def resolved(self, task: Task) -> Self:
        size = min(DEFAULT_REPLAY_STEPS, DEFAULT_REPLAY_BYTES // (4 * task.observation_size))
        squashes = task.has_bounds and self.network_output == "features"
        return self.replace(
            replay_size=self.replay_size or max(size, LEAST_REPLAY_SIZE),
            warmup_steps=self.warmup_steps or DEFAULT_WARMUP,
            distribution=self.distribution or ("squashed" if squashes else "gaussian"),
            initial_std=self.initial_std or type(self).model_fields["initial_std"].default,
            mute_sparse=self.mute_sparse or 0.0,
        )


class ReFERSettings(Settings):
    """The settings of Remember and Forget Experience Replay, and of its value targets."""

    ratio_clip: NotNegative | None = setting(
        None, "ReF-ER's C: a step is far beyond a ratio of 1 + C. 0 turns ReF-ER off. Default: 4."
    )
    far_tolerance: Fraction = setting(0.1, "ReF-ER's D: the share of far steps that beta aims at.")
    anneal_rate: Fraction = setting(
        5e-7, "ReF-ER's A: at gradient step k, C and the learning rate are divided by 1 + A k."
    )
    kl_direction: Annotated[Literal["forward", "reverse"], AnyCase] = setting(
        "forward",
        "The penalty: KL(behaviour || policy) as in the paper, or the reverse as in smarties.",
        "forward|reverse",
    )
    returns: Annotated[Literal["retrace", "gae", "one_step"], AnyCase] = setting(
        "retrace", "What values are fitted to. gae ignores the ratios.", "retrace|gae|one_step"
    )
    trace_lambda: Fraction = setting(1.0, "Lambda of retrace and gae.")
    sizing: Annotated[Literal["surestep", "smarties"], AnyCase] = setting(
        "surestep",
        "Whose defaults replay_size, warmup_steps and ratio_clip take.",
        "surestep|smarties",
    )

    def refer_defaults(self, task: Task, general: OffPolicyAlgorithm) -> dict[str, Any]:
        """Return the defaults that `sizing` chooses. `general` has the sizes that the user gave."""
        if self.sizing != "smarties":
            return {"ratio_clip": 4.0 if self.ratio_clip is None else self.ratio_clip}
        size = general.replay_size or int(
            2**14 * math.sqrt(task.observation_size + task.action_size)
        )
        clip = math.sqrt(task.action_size / 2) if self.ratio_clip is None else self.ratio_clip
        return {
            "replay_size": size,
            "warmup_steps": general.warmup_steps or size,
            "ratio_clip": clip,
        }


class VRACER(ReFERSettings, OffPolicyAlgorithm):
    """V-RACER (Novati and Koumoutsakos 2019): an off-policy actor-critic with one network."""

    name: ClassVar[str] = "vracer"

    unroll: Annotated[Count, within(1, 10_000)] = setting(
        16, "With memory, a minibatch is made of runs of this many steps.", "N"
    )

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


class RACER(ReFERSettings, OffPolicyAlgorithm):
    """V-RACER with an advantage in closed form."""

    name: ClassVar[str] = "racer"

    unroll: Annotated[Count, within(1, 10_000)] = redefault(VRACER, "unroll", 16)

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


class DeterministicSettings(ReFERSettings):
    """They learn a best action, and explore around it with fixed noise."""

    gamma: Fraction = redefault(Algorithm, "gamma", 0.99)
    activation: Activation = redefault(Algorithm, "activation", "relu")
    std: Std = redefault(Algorithm, "std", "fixed")
    initial_std: Spread | None = redefault(Algorithm, "initial_std", 0.2)
    returns: Annotated[Literal["retrace", "gae", "one_step"], AnyCase] = redefault(
        ReFERSettings, "returns", "one_step"
    )
    target_delay: NotNegative = setting(
        0.005,
        "For one_step. Below 1, the target networks' Polyak rate; from 1 on, gradient steps "
        "between copies; 0, no target networks.",
    )

    def refer_defaults(self, task: Task, general: OffPolicyAlgorithm) -> dict[str, Any]:
        for name, needed in (("memory", "none"), ("std", "fixed")):
            if getattr(general, name) != needed:
                raise InputError(
                    f"{general.name} does not take {name} = {getattr(general, name)!r}. "
                    "vracer and racer do."
                )
        return super().refer_defaults(task, general)


class DDPG(DeterministicSettings, OffPolicyAlgorithm):
    """Deep Deterministic Policy Gradient (Lillicrap et al. 2016) under ReF-ER."""

    name: ClassVar[str] = "ddpg"

    learning_rate: Fraction = redefault(OffPolicyAlgorithm, "learning_rate", 1e-4)
    encoder: Widths = setting(
        (), "Widths of layers that the actor and the critic share, before their own.", "N,N"
    )
    critic_rate_factor: NotNegative = setting(10.0, "The critic's learning rate over the actor's.")
    critic_weight_decay: Fraction = setting(1e-4, "weight_decay, for the critic.")

    @property
    def policy_layers(self) -> tuple[int, ...]:
        return self.encoder + self.hidden

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))


class NAF(DeterministicSettings, OffPolicyAlgorithm):
    """Normalised Advantage Functions (Gu et al. 2016) under ReF-ER."""

    name: ClassVar[str] = "naf"

    learning_rate: Fraction = redefault(OffPolicyAlgorithm, "learning_rate", 1e-3)

    def resolved(self, task: Task) -> Self:
        return super().resolved(task).replace(**self.refer_defaults(task, self))
