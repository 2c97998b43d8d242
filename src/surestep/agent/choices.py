"""Telling the user what was chosen for an agent, and which of the given settings it cannot use."""

from collections.abc import Collection
from typing import Any, Protocol

from surestep.algorithms.learner import BaseLearner
from surestep.errors import brief
from surestep.settings.algorithms import Algorithm
from surestep.settings.evolution import CMA
from surestep.settings.off_policy import DDPG
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.settings.soft import SoftSettings
from surestep.settings.unused import notify_of_unused
from surestep.spaces import Spaces
from surestep.spaces.observations import Leaf, OneHot, Pixels
from surestep.spaces.tree import name_of
from surestep.util.formatting import as_text, figure
from surestep.util.notices import notify


class Built(Protocol):
    """What this module reads of an `Agent`."""

    spaces: Spaces
    learner: BaseLearner

    @property
    def algorithm(self) -> Algorithm: ...

    @property
    def network(self) -> Any: ...


def notify_of_choices(agent: Built, given: Algorithm, chosen: Collection[str]) -> None:
    """Give the notices of a new agent. `chosen` names what the user set of `given`."""
    notify_of_unused([given], chosen, **_facts(agent))
    observations = agent.spaces.observations
    for leaf in observations.leaves:
        if leaf.image and not isinstance(leaf, Pixels) and agent.network is None:
            if "cnn" not in chosen:
                notify(
                    "guess",
                    f"{_part(leaf.path)} of shape {leaf.shape} is taken for an image of "
                    f"{leaf.image.height} by {leaf.image.width}, and gets a CNN. If it is a table, "
                    "flatten it: --wrapper gymnasium.wrappers:FlattenObservation.",
                )
        elif agent.network is not None and observations.integers[leaf.columns].any():
            _notify_of_integers(agent.algorithm, given, _part(leaf.path))
    if agent.network is not None and has_embedding(agent.network):
        _notify_of_changed_ids(agent, chosen)


def has_embedding(network: Any) -> bool:
    """Return whether a user's module has a layer that looks up ids."""
    from torch import nn

    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in network.modules())


def _notify_of_changed_ids(agent: Built, chosen: Collection[str]) -> None:
    """Name what may be meant for an embedding, if no part of the observation is plainly ids."""
    leaves = agent.spaces.observations.leaves
    if agent.spaces.observations.integers.any() or any(isinstance(x, OneHot) for x in leaves):
        return
    is_standardised = agent.algorithm.normalize_observations
    for leaf in leaves:
        if isinstance(leaf, Pixels):
            change = "is taken for an image, and scaled to 0 to 1"
        elif type(leaf) is Leaf and is_standardised and "normalize_observations" not in chosen:
            change = "is standardised"
        else:
            continue
        return notify(
            "guess",
            f"{_part(leaf.path)} {change}, though your network has an nn.Embedding. If it holds "
            "ids, give its space the dtype int64.",
        )


def _notify_of_integers(algorithm: Algorithm, given: Algorithm, part: str) -> None:
    if given.normalize_integers is not None or not algorithm.normalize_observations:
        return
    if algorithm.normalize_integers is False:
        text = "reach your network as they are, since it has an nn.Embedding. If they are counts, "
        text += "pass --normalize-integers."
    else:
        text = "are standardised before your network gets them, by normalize_observations. If "
        text += "they are ids, pass --no-normalize-integers."
    notify("guess", f"{part} holds whole numbers, which {text}")


def _part(path: tuple[Any, ...]) -> str:
    return f"The observation's part {brief(name_of(path))}" if path else "The observation"


def _facts(agent: Built) -> dict[str, Any]:
    """Return what `notify_of_unused` asks about an agent's spaces and networks."""
    algorithm, observations = agent.algorithm, agent.spaces.observations
    facts = {
        "is_evolution": isinstance(algorithm, CMA),
        "has_numbers": observations.continuous.any(),
        "has_integers": observations.integers.any(),
        "has_images": observations.has_images,
        "has_pixels": observations.numbers < observations.size,
        "has_continuous_actions": agent.spaces.actions.continuous_size,
        "has_discrete_actions": agent.spaces.actions.options,
    }
    if algorithm.learner is None and agent.network is not None:  # a user's learner may use any
        is_policy = agent.learner.policy.is_user_policy
        facts |= {
            "name": algorithm.name,
            "has_q_critic": isinstance(algorithm, SoftSettings | DDPG),
            "has_torso": not is_policy,
            "has_own_policy": is_policy,
            "has_own_distribution": is_policy and algorithm.network_output == "features",
        }
    return facts


def describe(agent: Built, given: Algorithm, policy_name: str, imitates: bool) -> str:
    """Return the policy's network, and the settings that the task decided, for a run's start."""
    algorithm, policy = agent.algorithm, agent.learner.policy
    layers = as_text(algorithm.policy_layers)
    network = f"layers of {layers}" if layers else "linear"
    network = f"a CNN, then {network}" if policy.view.codec.has_images else network
    network = "your network" if agent.network is not None else network
    network += "" if algorithm.memory == "none" else f", then a {algorithm.memory.upper()}"
    skipped: tuple[str, ...] = (
        () if policy.actions.continuous_size else ("initial_std", "distribution", "std")
    )
    skipped += ("initial_std",) * imitates  # the clone's error decides the std
    decided = [
        f"{name} {figure(value) if isinstance(value, float) else as_text(value)}".removesuffix(
            " True"
        )
        for name, value in algorithm
        if value and value not in (getattr(given, name), "none") and name not in skipped
    ]
    text = f"Policy {policy_name}".strip() + f": {network}."
    if agent.spaces.mask_columns:
        text += " It obeys the action mask in the observation."
    return f"{text} Chosen for this task: {', '.join(decided)}." if decided else text


def describe_horizon(agent: Built) -> list[str]:
    """Return a line on what `fit_horizon` has made of the first batch, if it changed anything."""
    given, critic = agent.algorithm, getattr(agent.learner, "critic", None)
    if not (isinstance(given, OnPolicyAlgorithm) and given.fit_horizon and critic):
        return []
    gamma, gae_lambda = round(critic.gamma, 4), round(critic.gae_lambda, 3)
    is_new = (gamma, gae_lambda) != (given.gamma, given.gae_lambda)
    return [f"Chosen from the first batch: gamma {gamma}, gae_lambda {gae_lambda}."] * is_new
