"""Every default that follows from the task, each with its reason. `--help` shows them as auto.

A rule reads the spaces or the number of environments, and its number changes smoothly with their
sizes. Batches that many environments make short also switch some of the method's parts. The one
default that is measured, the horizon, is in `algorithms/on_policy/horizon.py`.
"""

import math
from typing import NamedTuple

USUAL_BATCH = 2048
# Many environments make a batch larger, up to the first size, but each takes at least the second.
LARGE_BATCH, LEAST_STEPS_PER_ENV = 2**17, 8
# Eight batches of the usual 128 steps of each environment span an episode of 1,000 steps.
REUSE = 8
BOUND_PENALTY = 0.05
SOFT_KL_PER_DIMENSION = 0.1 / 6
WARMUP_PER_DIMENSION, LEAST_WARMUP, MOST_WARMUP = 500, 1000, 5000
REPLAY_BYTES, LEAST_REPLAY_SIZE = 2**31, 16


class Task(NamedTuple):
    """The properties of an environment's spaces, and of the network, on which defaults depend."""

    observation_size: int = 1
    action_size: int = 1
    has_bounds: bool = False  # whether there are Box actions, and all have two finite bounds
    action_dimensions: int = 1  # the number of continuous action dimensions
    has_goals: bool = False  # whether there are goals, and a function that gives their rewards
    has_images: bool = False
    has_own_network: bool = False
    has_some_bounds: bool = False  # whether any continuous action dimension has two


def initial_std(task: Task) -> float:
    """With few action dimensions, wide noise escapes local optima. With many, it only flails."""
    return round(min(max((3 / max(task.action_dimensions, 1)) ** 1.4, 0.3), 1.0), 2)


def max_kl(task: Task, batch_growth: float) -> float:
    """The KL is a sum over dimensions, and a batch with less noise can bear a longer step."""
    return max(_widening(task) / 100, task.action_size / 200, batch_growth**0.25 / 100)


def damping(task: Task) -> float:
    """The Fisher matrix grows as the noise narrows, and the damping has to keep up with it."""
    return _widening(task) / 10


def _widening(task: Task) -> int:
    """As dimensions are added the std narrows, and with it the move that a given KL allows."""
    return min(max(task.action_dimensions - 1, 1), 5)


def reuse(task: Task, max_kl: float) -> int:
    """A second look at each step costs little, unless it is a pass through convolutions.

    It fades out as steps get longer, since the older steps' importance ratios then say little.
    With discrete actions alone it slowed early learning.
    """
    if task.has_images or not task.action_dimensions:
        return 0
    return round(REUSE * min(max((0.08 - max_kl) / 0.03, 0), 1))


def critic_layer_norm(task: Task) -> bool:
    """It lets a small MLP learn at a higher rate, which a CNN or a user's torso may not bear."""
    return not (task.has_images or task.has_own_network)


def bound_penalty(task: Task) -> float:
    """It is a sum over dimensions, and would outweigh each one's small share of the reward."""
    return round(BOUND_PENALTY * min(8 / max(task.action_dimensions, 1), 1) ** 3, 4)


def seek_novelty(task: Task) -> bool:
    """A user's network may come trained, and hold the reward constant because it does well."""
    return not task.has_own_network


def steps_per_env(envs: int) -> int:
    """More environments make a batch larger, but each needs some steps for its advantages."""
    return max(LEAST_STEPS_PER_ENV, min(round(envs**0.5 / 2), LARGE_BATCH // envs))


def for_larger_batch(minibatch: int, epochs: int, growth: float) -> tuple[int, int]:
    """Larger minibatches and fewer passes, which still add up to more gradient steps."""
    return round(minibatch * growth ** (1 / 3)), math.ceil(epochs / growth**0.25)


def fisher_for_larger_batch(fraction: float, growth: float) -> tuple[float, float]:
    """A smaller share of the batch, and half from earlier states, as a short batch shows few.

    That history takes the place of `reuse`, which would double the cost of so large a batch.
    """
    return round(fraction / growth**0.5, 4), 0.5


def center_rewards(envs: int) -> bool:
    """Many environments make a batch one moment of all episodes. Its mean error must then stay."""
    return envs * LEAST_STEPS_PER_ENV <= USUAL_BATCH


def chunk_steps(envs: int) -> int:
    """A chunk waits for its slowest environment, and more of them take more steps to even out.

    This many lose about an eighth of the time, if steps vary by half their mean.
    """
    return 4 * envs**2


def replay_size(steps: int, task: Task) -> int:
    """That many steps, or fewer if their observations would take more than 2 GiB."""
    return max(min(steps, REPLAY_BYTES // (4 * task.observation_size)), LEAST_REPLAY_SIZE)


def soft_warmup(task: Task) -> int:
    """The critic of actions needs more random steps to tell more dimensions apart."""
    return min(max(WARMUP_PER_DIMENSION * task.action_size, LEAST_WARMUP), MOST_WARMUP)


def soft_max_kl(task: Task) -> float:
    """The KL is a sum over dimensions."""
    return round(SOFT_KL_PER_DIMENSION * task.action_size, 4)
