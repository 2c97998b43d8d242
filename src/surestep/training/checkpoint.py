"""checkpoint.zip: the agents, and everything else that a run needs to go on bit for bit."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from surestep.agent import Agent, Agents
from surestep.envs.checkpoint import EnvCheckpoint, EnvState
from surestep.rollout.statistics import EpisodeStatistics
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.metrics import Spent
from surestep.storage.run_folder import SHARED

_SNAPSHOTS = ("before_reset", "now")


@dataclass
class RunState:
    """A run at the boundary between two updates."""

    positions: tuple[EnvCheckpoint | None, ...]
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    evaluated_at: int = 0
    best_return: float | None = None
    # The last update's row, if a stop came before its evaluation was done.
    unfinished_row: dict[str, Any] | None = None
    episode_statistics: dict[str, EpisodeStatistics] = field(default_factory=dict)  # by policy
    spent: Spent = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        """Return everything but the environments' checkpoints, which hold arrays, as JSON data."""
        return {
            "steps": self.steps,
            "episodes": self.episodes,
            "seconds": self.seconds,
            "metrics_bytes": self.metrics_bytes,
            "evaluated_at": self.evaluated_at,
            "best_return": self.best_return,
            "unfinished_row": self.unfinished_row,
            "tallies": {
                policy: statistics.state_dict()
                for policy, statistics in self.episode_statistics.items()
            },
            "spent": self.spent,
        }

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], positions: tuple[EnvCheckpoint | None, ...]
    ) -> Self:
        # Format 1 lets a run with one policy store its statistics without the policy's name.
        stored = state["tallies"] if "tallies" in state else {SHARED: state.get("tally", {})}
        return cls(
            positions,
            steps=state["steps"],
            episodes=state["episodes"],
            seconds=state["seconds"],
            metrics_bytes=state["metrics_bytes"],
            evaluated_at=state.get("evaluated_at", 0),
            best_return=state.get("best_return"),
            unfinished_row=state.get("unfinished_row"),
            episode_statistics={
                policy: EpisodeStatistics.from_state_dict(each) for policy, each in stored.items()
            },
            spent=state.get("spent", {}),
        )


def write_checkpoint(path: Path, agents: Agents, state: RunState) -> None:
    named = {name: agent.to_archive(replay=True) for name, agent in agents.items()}
    archive = named.pop(SHARED, Archive({}, {}))
    for name, each in named.items():
        archive.nest(name, each)
    positions = [
        position and _store_position(position, archive, f"run/{index}")
        for index, position in enumerate(state.positions)
    ]
    archive.metadata["run"] = {"positions": positions, **state.state_dict()}
    archive.write(path)


def read_checkpoint(path: Path, network: Any, algo: Any, device: str) -> tuple[Agents, RunState]:
    archive = Archive.read(path)
    with damaged_if_unusable(path):
        run = archive.metadata["run"]
        positions = tuple(
            metadata and _load_position(metadata, archive.under(f"run/{index}"))
            for index, metadata in enumerate(run["positions"])
        )
        parts = archive.nested()
        if "algo" in archive.metadata or not parts:
            parts = {SHARED: archive, **parts}
        agents = {key: Agent.from_archive(parts[key], network, algo, device) for key in parts}
        for agent in agents.values() if len(agents) == 1 else ():
            agent.episodes = run["episodes"]  # format 1 lets an agent leave it out
        return agents, RunState.from_state_dict(run, positions)


def _store_position(position: EnvCheckpoint, archive: Archive, prefix: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "seed": position.seed,
        "length": position.length,
        "reward": position.reward,
    }
    arrays = {"observation": position.observation, "state": position.policy_state}
    if position.invalid is not None:
        arrays["blocked"] = position.invalid
    if position.actions is not None:
        arrays["actions"] = position.actions
    for name in _SNAPSHOTS:
        if snapshot := getattr(position, name):
            metadata[name] = snapshot.random_state
            if snapshot.own_state is not None:
                arrays[name] = np.frombuffer(snapshot.own_state, np.uint8)
    archive.add(prefix, arrays)
    return metadata


def _load_position(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> EnvCheckpoint:
    before_reset, now = (
        EnvState(metadata[name], arrays[name].tobytes() if name in arrays else None)
        if name in metadata
        else None
        for name in _SNAPSHOTS
    )
    seen = arrays["observation"], arrays.get("state", np.zeros(0, np.float32))
    episode = arrays.get("actions"), metadata["length"], metadata["reward"]
    observation, state = seen
    return EnvCheckpoint(
        metadata["seed"], before_reset, now, observation, state, arrays.get("blocked"), *episode
    )
