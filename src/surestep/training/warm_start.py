"""The setting `init`: starting a run from another agent's weights."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surestep.agent import Agent, saving
from surestep.config import merge, pick
from surestep.envs.atari import is_game
from surestep.envs.factory import EnvFactory
from surestep.errors import InputError, brief
from surestep.registry import BUILT_IN
from surestep.settings.algorithms import (
    NETWORK_SETTINGS,
    Algorithm,
    algorithm_class,
    built_in_algorithm,
)
from surestep.settings.files import lost_object, read_settings_file, refuse_if_lost
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.on_policy import CRITIC_SETTINGS, OnPolicyAlgorithm
from surestep.settings.run import ATARI_STANDARD, EnvSettings
from surestep.settings.soft import SoftSettings
from surestep.spaces import Spaces
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from surestep.util.notices import notify

# What a warm start copies. The reward scale is the unit of the critic's values.
_KEPT_MODULES = (
    "policy",
    "normalizer",
    "critic",
    "second_critic",
    "advantage",
    "temperature",
    "linear_critic",
    "critic_normalizer",
    "reward_scale",
    "centering",
    "perfect_batches",
)
# A trained policy may show no reward that differs and no termination, though it once did.
_KEPT_IF_SOFT = "search", "soft"


@dataclass(frozen=True)
class WarmStart:
    """The agent that a run starts from, and its `path` for messages."""

    archive: Archive
    path: Path

    @classmethod
    def of(cls, init: Any, policy: str | None = None) -> "WarmStart":
        """Read an agent, an agent file or a run folder. Without `policy`, any of a run's."""
        refuse_if_lost("init", init)
        if isinstance(init, dict) and init:  # the agents of a run with several policies
            if policy is not None and policy not in init:
                raise InputError(f"init has no agent for the policy {brief(policy)}.")
            init = next(iter(init.values())) if policy is None else init[policy]
        if isinstance(init, Agent):
            return cls(init.to_archive(), Path("init"))
        if not isinstance(init, str | os.PathLike):
            raise InputError(
                f"init must be a run folder, an agent file or an Agent; got {brief(init)}."
            )
        path = saving.agent_file(init, _first_policy(init) if policy is None else policy)
        return cls(Archive.read(path), path)

    @property
    def off_policy_algorithm(self) -> str | None:
        """The name of its algorithm if that is off-policy, since its networks fit no other."""
        name = str(self.archive.metadata.get("algo"))
        return (
            name
            if name in BUILT_IN and issubclass(built_in_algorithm(name), OffPolicyAlgorithm)
            else None
        )

    def network_settings(self, algorithm: type[Algorithm]) -> dict[str, Any]:
        """Return the stored settings that its weights depend on, as far as `algorithm` has them."""
        names = [*NETWORK_SETTINGS, "initial_std", "encoder"]
        kind = (
            built_in_algorithm(self.off_policy_algorithm)
            if self.off_policy_algorithm
            else OnPolicyAlgorithm
        )
        names += ["critic_hidden"] if issubclass(kind, SoftSettings) else []
        with damaged_if_unusable(self.path):
            stored = saving.stored_settings(self.archive)
            # In a user's own algorithm, which has no value_target, these names may mean anything.
            if issubclass(algorithm, OnPolicyAlgorithm) and "value_target" in stored:
                names += CRITIC_SETTINGS if self.archive.under("critic") else ()
            kept = dict(pick(kind, {name: stored[name] for name in names if name in stored}))
        return {
            name: kept[name] for name in names if name in kept and name in algorithm.model_fields
        }

    def with_stored_defaults(self, algorithm: Algorithm) -> Algorithm:
        """Fill in the network settings whose defaults depend on the spaces, from this policy's."""
        stored = self.network_settings(type(algorithm))
        return algorithm.replace(**{x: stored[x] for x in stored if getattr(algorithm, x) is None})

    def check_algorithm(self, algo: Any) -> None:
        """Refuse an algorithm whose networks have other outputs than the stored ones."""
        kind = algorithm_class(algo)
        stored = self.off_policy_algorithm
        if (
            stored
            and issubclass(kind, SoftSettings)
            and issubclass(built_in_algorithm(stored), SoftSettings)
        ):
            return  # Soft TRPO and SAC have the same networks
        if stored != (kind.name if issubclass(kind, OffPolicyAlgorithm) else None):
            raise InputError(
                f"{self.path} was trained by {brief(self.archive.metadata.get('algo'))}, so it "
                f"cannot start a run of {kind.name}, whose networks have other outputs."
            )

    def preprocessing(self, env: Any) -> dict[str, Any]:
        """Return its Atari preprocessing settings, if the new run plays an Atari game too."""
        with damaged_if_unusable(self.path):
            stored = dict(self.archive.metadata["environment"])
        kept = {name: stored[name] for name in ATARI_STANDARD if name in stored}
        return kept if kept and is_game(EnvFactory.of(EnvSettings(env=env)).spec) else {}

    def copy_weights_to(self, agent: Agent) -> None:
        """Load the networks and their statistics into a new agent.

        Another `initial_std` than the stored one sets the stds anew, where they are weights.
        Likewise, another `initial_temperature` sets the temperature anew.
        """
        kept_settings = self.network_settings(type(agent.algorithm))
        policy = agent.learner.policy.network
        fresh_stds = policy.state_dict()["free"]
        resets_stds = (
            len(fresh_stds) and kept_settings.pop("initial_std") != agent.algorithm.initial_std
        )
        renews_critic = _asks_for_earlier_critic(kept_settings, dict(agent.algorithm))
        if renews_critic:
            notify("setting", f"The critic of {self.path} has relu, so this run's starts anew.")
            del kept_settings["critic_activation"]
        self._refuse_changes(kept_settings, dict(agent.algorithm))
        with damaged_if_unusable(self.path):
            saving.refuse_unlike_network(self.archive, agent.network)
            modules = agent.learner.stateful_modules()
            is_soft = isinstance(agent.algorithm, SoftSettings)
            kept = {
                name: modules[name]
                for name in _KEPT_MODULES + _KEPT_IF_SOFT * is_soft
                if name in modules and self.archive.under(name)
            }
            if renews_critic:
                del kept["critic"]
            stored = saving.stored_settings(self.archive).get("initial_temperature")
            if stored != getattr(agent.algorithm, "initial_temperature", None):
                kept.pop("temperature", None)
            saving.load_modules(kept, self.archive, is_users=agent.network is not None)
        if resets_stds:
            policy.load_state_dict({**policy.state_dict(), "free": fresh_stds})

    def _refuse_changes(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        """Refuse network settings that differ from those that the weights were trained with."""
        changed = [
            name
            for name in stored
            if _in_force(name, stored) != _in_force(name, wanted)
            and not (stored[name] is None and wanted[name] is None)  # it only follows another
        ]
        if changed:
            had = " and ".join(f"{name} = {_in_force(name, stored)!r}" for name in changed)
            asked = " and ".join(repr(_in_force(name, wanted)) for name in changed)
            raise InputError(
                f"{self.path} has {had}, so it cannot start a run with {asked}. "
                "If that comes from a preset, set the stored values yourself: they win over it."
            )

    def check_spaces(self, spaces: Spaces, label: str) -> None:
        with damaged_if_unusable(self.path):
            mismatch = Spaces.of(*saving.stored_spaces(self.archive)).mismatch(spaces)
        if mismatch:
            raise InputError(f"{self.path} does not fit {label}, whose {mismatch}.")


def _in_force(name: str, settings: dict[str, Any]) -> Any:
    """Return a setting's value. Unless the critic has its own layers, it has the policy's."""
    if name == "normalize_integers":
        return settings[name] is not False
    if name == "critic_activation" and settings["critic_layer_norm"]:
        return settings[name] or "relu"
    return settings[name.removeprefix("critic_") if settings[name] is None else name]


def _asks_for_earlier_critic(stored: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Return whether a program counts on a default critic having the policy's activation."""
    is_default = stored.get("critic_layer_norm") and stored["critic_activation"] is None
    return bool(is_default) and wanted["critic_activation"] == stored["activation"] != "relu"


def _first_policy(run: str | os.PathLike[str]) -> str:
    return next(iter(RunFolder(run).saved_policies()), SHARED_POLICY)


def with_inherited_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Return the given settings, with the network settings of `init` as their defaults."""
    init = values.get("init")
    if init is None:
        return values
    warm_start = WarmStart.of(init)
    algo = values.get("algo") or warm_start.off_policy_algorithm or "trpo"
    warm_start.check_algorithm(algo)
    kind = algorithm_class(algo)
    stored = warm_start.network_settings(kind)
    inherited = {
        "algo": algo,
        **{name: stored[name] for name in stored if kind.model_fields[name].default is not None},
        **warm_start.preprocessing(values.get("env")),
    }
    if issubclass(kind, OnPolicyAlgorithm):  # a trained policy may hold the reward constant
        inherited["seek_novelty"] = False
    if not isinstance(init, Agent | dict):
        folder = RunFolder(init)
        values = {**values, "init": str(folder.path.resolve())}
        if folder.settings.is_file():  # the user's own record, so the code that it names may run
            network = read_settings_file(folder.settings).get("network")
            inherited["network"] = None if lost_object(network) else network
    return merge(inherited, values)
