"""What can be evaluated or imitated: agents, a run, a controller, or random play."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from surestep.agent import Agent, Agents, saving
from surestep.config import merge, pick, read_config
from surestep.envs.groups import Groups
from surestep.envs.record import EnvRecord
from surestep.errors import InputError, brief
from surestep.nets.actor import Actor
from surestep.rollout.controller import controller_actor, is_controller, random_actor
from surestep.rollout.grouped_actor import actor_for
from surestep.settings.files import lost_object, refuse_if_lost
from surestep.settings.run import EnvSettings, EvalSettings
from surestep.storage.run_folder import SHARED_POLICY, RunFolder
from surestep.util.user_code import load_object, names_an_object

RANDOM = "random"


@dataclass(frozen=True)
class Player:
    """A policy of any kind, and its short name. With no agents or controller, it is random."""

    name: str
    agents: Agents = field(default_factory=dict)
    controller: Any = None

    @classmethod
    def of(cls, policy: Any, options: EvalSettings) -> Self:
        """Open what the user gave. `options` say where a saved agent's own code is."""
        refuse_if_lost("policy", policy)
        if isinstance(policy, str) and not os.path.exists(policy):
            if policy.strip().lower() == RANDOM:
                return cls(RANDOM)
            if names_an_object(policy):
                name, found = policy.rpartition(":")[2], load_object(policy)
                if not isinstance(found, Agent) and not is_controller(found):
                    raise InputError(f"{policy} must be a function, or have a method predict.")
                return replace(cls.of(found, options), name=name)
        if not isinstance(policy, Agent) and is_controller(policy):
            function = getattr(policy, "func", policy)
            return cls(getattr(function, "__name__", type(policy).__name__), controller=policy)
        if isinstance(policy, dict) and any(map(callable, policy.values())):
            raise InputError("A dict as a policy holds agents. Give several baselines as a list.")
        name = Path(policy).name if isinstance(policy, str | os.PathLike) else ""
        return cls(name or "agent", opened_agents(policy, options))

    @property
    def is_random(self) -> bool:
        return not self.agents and self.controller is None

    @property
    def first_agent(self) -> Agent | None:
        return next(iter(self.agents.values()), None)

    def notify_if_unlike(self, record: EnvRecord, is_named: bool = True) -> None:
        """Say how an environment differs from the one that this policy was trained on, if any."""
        if agent := self.first_agent:
            who = f"the policy {self.name!r}" if is_named else "the agent"
            record.notify_if_unlike(agent.env_record, who)

    def actor(self, groups: Groups, label: str, on_cpu: bool = False) -> Actor:
        """Return the actor for an environment's groups, each of which must fit the policy."""
        if self.agents:
            agents = _agents_for(self.agents, groups, label)
            actors = {name: agents[name].actor(on_cpu or len(groups) > 1) for name in groups}
        elif self.is_random:
            actors = {name: random_actor(group.spaces) for name, group in groups.items()}
        else:
            parts = self.controller, self.name
            actors = {name: controller_actor(*parts, x.spaces) for name, x in groups.items()}
        return actor_for(groups, actors)


def with_distinct_names(players: list[Player], taken: str = "") -> list[Player]:
    """Number those players whose name an earlier one has."""
    names, renamed = [taken], []
    for player in players:
        count = names.count(player.name)
        names.append(player.name)
        renamed.append(replace(player, name=f"{player.name} ({count + 1})") if count else player)
    return renamed


def opened_agents(run: Any, options: EvalSettings) -> Agents:
    """Return the agents by their policies' names. A single agent or file has the shared one's."""
    if isinstance(run, dict) and run:
        return {name: opened_agent(agent, options) for name, agent in run.items()}
    is_folder = isinstance(run, str | os.PathLike) and os.path.isdir(run)
    names = RunFolder(run).saved_policies() if is_folder else []
    return {name: opened_agent(run, options, name) for name in names or [SHARED_POLICY]}


def opened_agent(run: Any, options: EvalSettings, policy: str = SHARED_POLICY) -> Agent:
    """Return an agent as it is, or load one from a file or from a run folder's `policy`."""
    if isinstance(run, Agent):
        return run
    if not isinstance(run, str | os.PathLike):
        raise InputError(
            "A policy must be an Agent, an agent file, a run folder, a function, an object with "
            f"predict, or 'random'; got {brief(run)}."
        )
    folder, code = RunFolder(run), {"network": options.network, "algo": options.algo}
    file = saving.agent_file(run, policy)
    if not folder.settings.is_file():
        return Agent.load(file, device=options.device, **code)
    # The user's own record, as `train --config` would take it: the code that it names may run.
    recorded = read_config(folder.settings, options.algo)
    named = {name: recorded.get(name) for name in code if not lost_object(recorded.get(name))}
    agent = Agent.load(file, device=options.device, **merge(named, code))
    agent.env_settings, agent.env_is_trusted = pick(EnvSettings, recorded), True
    return agent


def _agents_for(agents: Agents, groups: Groups, label: str) -> Agents:
    """Return an agent for each of an environment's groups, or raise if one does not fit."""
    if len(groups) == 1 and (len(agents) == 1 or SHARED_POLICY in agents):
        agents = {SHARED_POLICY: agents.get(SHARED_POLICY) or next(iter(agents.values()))}
    if len(groups) == 1 and len(agents) > 1:
        raise InputError(
            f"{label} has one policy, and the run has {', '.join(agents)}: name one, such as "
            f"policies/{min(agents)}.zip."
        )
    if agents.keys() != groups.keys():
        raise InputError(
            f"{label} needs an agent for each of {', '.join(groups)}. Pass their run folder, or a "
            "dict with those keys."
        )
    for name, agent in agents.items():
        if mismatch := agent.spaces.mismatch(groups[name].spaces):
            raise InputError(f"The agent does not fit {label}, whose {mismatch}.")
    return agents
