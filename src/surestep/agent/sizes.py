"""The sizes of a task and of its networks, worked out before anything is built."""

import numpy as np

from surestep.algorithms.on_policy.critic import critic_spec
from surestep.errors import InputError
from surestep.maths.categorical_values import ATOMS
from surestep.nets.policy import policy_spec
from surestep.nets.spec import NetworkSpec
from surestep.settings.algorithms import Algorithm
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.settings.soft import ROUND_STEPS, SoftSettings
from surestep.settings.task_defaults import Task
from surestep.spaces import Spaces
from surestep.spaces.goals import goal_leaves
from surestep.util.machine import usable_memory
from surestep.util.seeds import Purpose

# Weights, Adam's moments, conjugate gradient's vectors and their copies, all in float32.
_BYTES_PER_PARAMETER = 80


def task_of(spaces: Spaces, has_goal_reward: bool = False, has_own_network: bool = False) -> Task:
    """Return what the algorithms' defaults depend on."""
    boxes = spaces.actions.continuous_leaves.values()
    has_bounds = bool(boxes) and all(box.has_bounds for box in boxes)
    action_dimensions = sum(box.size for box in boxes)
    return Task(
        spaces.observations.size,
        spaces.actions.distribution.action_size,
        has_bounds,
        action_dimensions,
        has_goal_reward and goal_leaves(spaces.observations) is not None,
        spaces.observations.has_images,
        has_own_network,
        any(box.is_bounded.any() for box in boxes),
    )


def least_parameters(algorithm: Algorithm, spaces: Spaces) -> dict[str, int]:
    """Return the fewest weights of each built-in network that has a size of its own, by name."""
    sizes = {"policy": policy_spec(algorithm, spaces)[0].shape().size}
    if isinstance(algorithm, OnPolicyAlgorithm) and _critic_widths(algorithm):
        sizes["critic"] = critic_spec(algorithm, spaces).shape().size
    if isinstance(algorithm, SoftSettings):
        hidden, outputs = algorithm.critic_hidden, np.zeros(ATOMS)
        spec = NetworkSpec(
            spaces.observations, hidden, outputs, Purpose.CRITIC_WEIGHTS, cnn=algorithm.cnn
        )
        sizes["critic"] = sizes["second_critic"] = spec.shape().size
    return sizes


def _critic_widths(algorithm: Algorithm) -> tuple[int, ...]:
    if isinstance(algorithm, OnPolicyAlgorithm) and algorithm.critic != "linear":
        return algorithm.critic_hidden or ()
    return 2 * algorithm.critic_hidden if isinstance(algorithm, SoftSettings) else ()


def refuse_if_too_large(
    algorithm: Algorithm, spaces: Spaces, batch_size: int, envs: int = 1, device: str = "cpu"
) -> None:
    """Raise unless the networks, and an update on that many steps, fit in memory."""
    spec, codec = policy_spec(algorithm, spaces)[0], spaces.observations
    shape = spec.shape()
    # The rollout buffer, the batch and the inputs; then the activations, their slopes and products.
    # Those of convolutions are left out, because chunks bound them.
    kept = 8 * (codec.size * (3 if algorithm.see_previous else 1) + spec.state_size)
    units = sum(shape.widths[1:]) + 4 * shape.memory
    row_bytes = 4 * (kept + 5 * units + sum(_critic_widths(algorithm)) + 32)
    parameters = sum(least_parameters(algorithm, spaces).values())
    if batch_size and isinstance(algorithm, OffPolicyAlgorithm):  # a minibatch may exceed a chunk
        batch_size = max(batch_size, algorithm.batch_size)
    if batch_size and isinstance(algorithm, SoftSettings):  # a round's minibatches pass together
        batch_size = max(
            batch_size,
            ROUND_STEPS * algorithm.batch_size,
            getattr(algorithm, "policy_batch_size", 0),
        )
    if reuse := getattr(algorithm, "reuse", 0) if isinstance(algorithm, OnPolicyAlgorithm) else 0:
        row_bytes = 2 * row_bytes + 4 * reuse * codec.size
    needed = parameters * _BYTES_PER_PARAMETER + batch_size * row_bytes
    room, owner = usable_memory(), "this machine"
    if device.startswith("cuda") and not codec.has_images:  # images go there in chunks
        import torch

        room, owner = min((room, owner), (torch.cuda.mem_get_info(device)[1], device))
    if needed > room:
        what, sizes = "These settings", "batch_size"
        if envs > 1:
            what = f"Batches of {batch_size:,} steps from {envs:,} environments"
            sizes = "batch_size, steps_per_env, the number of environments"
        raise InputError(
            f"{what} need about {needed / 1e9:,.1f} GB, and {owner} has {room / 1e9:,.1f} GB of "
            f"memory. Lower {sizes} or the layers' widths."
        )
