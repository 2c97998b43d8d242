"""Starting a run from another agent's weights."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surestep.agent import Agent, saving
from surestep.envs.atari import is_game
from surestep.envs.recipe import EnvRecipe
from surestep.errors import InputError, brief
from surestep.settings.algorithms import CRITIC_SETTINGS, NETWORK_SETTINGS, ActorCritic, Algorithm
from surestep.settings.catalogue import ALGORITHMS, algorithm_class
from surestep.settings.files import read_settings_file
from surestep.settings.objects import lost_object, refuse_if_lost
from surestep.settings.plan import merge, pick
from surestep.settings.replay import Replay
from surestep.settings.run import ATARI_STANDARD, EnvSettings
from surestep.spaces import Spaces
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.run_folder import SHARED, RunFolder

# The reward scale is the unit of the critic's values.
_KEPT_PARTS = (
    "policy",
    "normalizer",
    "critic",
    "linear_critic",
    "critic_normalizer",
    "reward_scale",
)


@dataclass(frozen=True)
class Origin:
    archive: Archive
    path: Path

    @classmethod
    def of(cls, init: Any, policy: str | None = None) -> "Origin":
        """Without a `policy`, any of the run's."""
        refuse_if_lost("init", init)
        if isinstance(init, Agent):
            return cls(init.to_archive(), Path("init"))
        if not isinstance(init, str | os.PathLike):
            raise InputError(
                f"init must be a run folder, an agent file or an Agent; got {brief(init)}."
            )
        path = saving.agent_file(init, _first_policy(init) if policy is None else policy)
        return cls(Archive.read(path), path)

    @property
    def replay_algorithm(self) -> str | None:
        """Each has networks of its own kind. All other algorithms share theirs."""
        name = str(self.archive.facts.get("algo"))
        return name if issubclass(ALGORITHMS.get(name, Algorithm), Replay) else None

    def network_settings(self, heir: type[Algorithm]) -> dict[str, Any]:
        """Those that the new run's algorithm has too."""
        names = [*NETWORK_SETTINGS, "initial_std", "encoder"]
        kind = ALGORITHMS.get(self.replay_algorithm or "", ActorCritic)
        with damaged_if_unusable(self.path):
            stored = saving.stored_settings(self.archive)
            # In a user's own algorithm, which has no value_target, these names may mean anything.
            if issubclass(heir, ActorCritic) and "value_target" in stored:
                names += CRITIC_SETTINGS if self.archive.under("critic") else ()
            kept = dict(pick(kind, {name: stored[name] for name in names if name in stored}))
        return {name: kept[name] for name in names if name in kept and name in heir.model_fields}

    def beneath(self, algorithm: Algorithm) -> Algorithm:
        """Defaults that depend on the spaces are each policy's own, so each inherits its own."""
        stored = self.network_settings(type(algorithm))
        return algorithm.replace(**{x: stored[x] for x in stored if getattr(algorithm, x) is None})

    def check_algorithm(self, algo: Any) -> None:
        kind = algorithm_class(algo)
        if self.replay_algorithm != (kind.name if issubclass(kind, Replay) else None):
            raise InputError(
                f"{self.path} was trained by {brief(self.archive.facts.get('algo'))}, so it cannot "
                f"start a run of {kind.name}, whose networks have other outputs."
            )

    def preprocessing(self, env: Any) -> dict[str, Any]:
        """How it saw its Atari game, if the new run plays one too."""
        with damaged_if_unusable(self.path):
            stored = dict(self.archive.facts["environment"])
        kept = {name: stored[name] for name in ATARI_STANDARD if name in stored}
        return kept if kept and is_game(EnvRecipe.of(EnvSettings(env=env)).spec) else {}

    def hand_over(self, agent: Agent) -> None:
        """Another initial_std than the origin's sets the stds anew, where they are parameters."""
        kept_settings = self.network_settings(type(agent.algorithm))
        policy = agent.learner.policy.network
        fresh_stds = policy.state()["free"]
        resets_stds = (
            len(fresh_stds) and kept_settings.pop("initial_std") != agent.algorithm.initial_std
        )
        self._refuse_changes(kept_settings, dict(agent.algorithm))
        with damaged_if_unusable(self.path):
            saving.refuse_unlike_network(self.archive, agent.network)
            parts = agent.learner.parts()
            kept = {
                name: parts[name]
                for name in _KEPT_PARTS
                if name in parts and self.archive.under(name)
            }
            saving.load_parts(kept, self.archive, is_users=agent.network is not None)
        if resets_stds:
            policy.load_state({**policy.state(), "free": fresh_stds})

    def _refuse_changes(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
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
    """Unless it has its own, the critic's layers are as the policy's."""
    return settings[name.removeprefix("critic_") if settings[name] is None else name]


def _first_policy(run: str | os.PathLike[str]) -> str:
    return next(iter(RunFolder(run).saved_policies()), SHARED)


def with_inherited_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The origin's network settings, beneath the given ones."""
    init = values.get("init")
    if init is None:
        return values
    origin = Origin.of(init)
    algo = values.get("algo") or origin.replay_algorithm or "trpo"
    origin.check_algorithm(algo)
    kind = algorithm_class(algo)
    stored = origin.network_settings(kind)
    inherited = {
        "algo": algo,
        **{name: stored[name] for name in stored if kind.model_fields[name].default is not None},
        **origin.preprocessing(values.get("env")),
    }
    if not isinstance(init, Agent):
        folder = RunFolder(init)
        values = {**values, "init": str(folder.path.resolve())}
        if folder.settings.is_file():  # the user's own record, so the code that it names may run
            network = read_settings_file(folder.settings).get("network")
            inherited["network"] = None if lost_object(network) else network
    return merge(inherited, values)
