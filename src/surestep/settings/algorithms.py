"""Each algorithm's settings."""

from typing import Annotated, ClassVar, Literal, Self

from surestep.errors import InputError, brief, nearest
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


class Algorithm(Settings):
    """The settings that every algorithm has."""

    name: ClassVar[str]

    gamma: Fraction = setting(0.995, "Discount per step.")
    batch_size: PositiveCount = setting(
        2048, "Steps per update, rounded down to a multiple of envs and at least envs.", "N"
    )
    hidden: Widths = setting((64, 64), "Widths of the tanh layers of each network.", "N,N")
    initial_std: Annotated[Number, within(1e-6, 100)] = setting(
        0.5, "A continuous action's first std, as a share of half its range."
    )
    normalize_observations: bool = setting(
        True, "Standardise Box observations by their running mean and std."
    )
    observation_clip: PositiveNumber = setting(10.0, "Clip standardised observations here.")

    def resolved(self, action_size: int) -> Self:
        """These settings, with the defaults that depend on the spaces filled in."""
        return self


class TRPO(Algorithm):
    """Trust Region Policy Optimization (Schulman et al. 2015)."""

    name: ClassVar[str] = "trpo"

    max_kl: PositiveNumber | None = setting(
        None,
        "Limit on a step's mean KL, summed over action dimensions, at the start of the run. "
        "Default: 0.005 per dimension, and at least 0.01.",
    )
    final_kl_fraction: PositiveFraction = setting(
        0.1, "The limit falls linearly to this share of max_kl. 1 keeps it constant."
    )
    damping: Annotated[Number, within(0)] = setting(0.1, "Added to the Fisher matrix's diagonal.")
    cg_iterations: Annotated[Count, within(1, 1000)] = setting(
        10, "Conjugate gradient iterations.", "N"
    )
    fisher_fraction: PositiveFraction = setting(
        0.25,
        "Share of the batch, but at least 512 steps, that estimates the Fisher matrix. "
        "The gradient and the measured KL use all of it.",
    )
    backtrack_ratio: Annotated[Number, within(0, 1, exclusive="low high")] = setting(
        0.8, "The line search shrinks the step by this factor."
    )
    max_backtracks: Annotated[Count, within(0, 1000)] = setting(
        15, "How often it may shrink before the step is rejected.", "N"
    )
    accept_ratio: Fraction = setting(
        0.0, "A step must gain more than this share of its expected improvement."
    )
    gae_lambda: Fraction = setting(0.95, "Lambda of generalised advantage estimation.")
    value_target: Annotated[Literal["lambda", "monte_carlo", "one_step"], AnyCase] = setting(
        "lambda", "The returns that the critic fits.", "lambda|monte_carlo|one_step"
    )
    normalize_rewards: bool = setting(True, "Divide rewards by the spread of discounted returns.")
    learning_rate: Fraction = setting(1e-3, "The critic's Adam rate at the start of the run.")
    final_learning_rate_fraction: Fraction = setting(
        0.1, "The rate falls linearly to this share of learning_rate."
    )
    critic_epochs: Annotated[Count, within(0, 1000)] = setting(
        5, "The critic's passes over each batch.", "N"
    )
    critic_minibatch: PositiveCount = setting(128, "Steps in each of its minibatches.", "N")

    def resolved(self, action_size: int) -> Self:
        return self.replace(max_kl=self.max_kl or max(0.01, action_size / 200))


ALGORITHMS: dict[str, type[Algorithm]] = {algorithm.name: algorithm for algorithm in (TRPO,)}


def algorithm_named(name: object) -> type[Algorithm]:
    key = str(name).strip().lower()
    if key not in ALGORITHMS:
        hint = nearest(key, ALGORITHMS) or f" Choose from: {', '.join(ALGORITHMS)}."
        raise InputError(f"There is no algorithm {brief(name)}.{hint}")
    return ALGORITHMS[key]
