"""checkpoint.zip: the agents, and everything else that a run needs to go on bit for bit.

The keys in this file are part of the file format. Replay buffers are kept in files beside it: see
`storage/replay_files.py`.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from surestep.agent import Agent, Agents
from surestep.envs.attributes import Attributes
from surestep.envs.checkpoint import EnvCheckpoint, EnvState
from surestep.rollout.statistics import EpisodeStatistics
from surestep.storage.archive import Archive, damaged_if_unusable
from surestep.storage.replay_files import FOLDER, Listing, delete_unlisted
from surestep.storage.run_folder import SHARED_POLICY, MetricsRow, SecondsByActivity


@dataclass
class RunState:
    """A run at the boundary between two updates.

    Attributes:
        env_checkpoints: One for each environment, or None where it cannot be restored.
        metrics_bytes: How much of metrics.jsonl belongs to this state.
        evaluated_at: The step of the last evaluation.
        best_overshoot: By how much the best agent broke its limits. best.zip keeps this.
        unfinished_row: The last update's row, if a stop came before its evaluation was done.
        episode_statistics: Those since each policy's last row.
        spent: The seconds of each activity.
        env_attributes: What callbacks have set on the environments.
        replay_files: What the last checkpoint has of each replay buffer.
    """

    env_checkpoints: tuple[EnvCheckpoint | None, ...] = ()
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    evaluated_at: int = 0
    best_return: float | None = None
    best_overshoot: float = 0.0
    unfinished_row: MetricsRow | None = None
    episode_statistics: dict[str, EpisodeStatistics] = field(default_factory=dict)
    spent: SecondsByActivity = field(default_factory=dict)
    env_attributes: Attributes = field(default_factory=dict)
    replay_files: dict[str, Listing] = field(default_factory=dict)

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
            "tallies": {name: each.state_dict() for name, each in self.episode_statistics.items()},
            "spent": self.spent,
            "env_attributes": self.env_attributes,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any], envs: tuple[EnvCheckpoint | None, ...]) -> Self:
        # Format 1 lets a run with one policy store its statistics without the policy's name.
        stored = state["tallies"] if "tallies" in state else {SHARED_POLICY: state.get("tally", {})}
        return cls(
            envs,
            steps=state["steps"],
            episodes=state["episodes"],
            seconds=state["seconds"],
            metrics_bytes=state["metrics_bytes"],
            evaluated_at=state["evaluated_at"],
            best_return=state["best_return"],
            unfinished_row=state.get("unfinished_row"),
            episode_statistics={k: EpisodeStatistics.from_state_dict(v) for k, v in stored.items()},
            spent=state.get("spent", {}),
            env_attributes=state.get("env_attributes", {}),
        )


def write_checkpoint(path: Path, agents: Agents, state: RunState) -> None:
    """Write the shared policy's agent as an agent file, with the other agents and the run in it."""
    named = {name: agent.to_archive(replay=True) for name, agent in agents.items()}
    archive = named.pop(SHARED_POLICY, Archive({}, {}))
    for name, nested in named.items():
        archive.nest(name, nested)
    envs = [
        checkpoint and _store_env(checkpoint, archive, f"run/{index}")
        for index, checkpoint in enumerate(state.env_checkpoints)
    ]
    archive.metadata["run"] = {"positions": envs, **state.state_dict()}
    archive.move_rings_out(path.parent / FOLDER, state.replay_files)
    archive.write(path)
    state.replay_files = archive.listings
    delete_unlisted(path.parent / FOLDER, archive.listings.values())


def read_checkpoint(path: Path, network: Any, algo: Any, device: str) -> tuple[Agents, RunState]:
    """Read what `write_checkpoint` wrote. The other arguments are those of `Agent.load`."""
    archive = Archive.read(path)
    with damaged_if_unusable(path):
        run = archive.metadata["run"]
        envs = tuple(
            metadata and _load_env(metadata, archive.under(f"run/{index}"))
            for index, metadata in enumerate(run["positions"])
        )
        stored = archive.nested()
        if "algo" in archive.metadata or not stored:
            stored = {SHARED_POLICY: archive, **stored}
        agents = {name: Agent.from_archive(stored[name], network, algo, device) for name in stored}
        if len(agents) == 1:  # format 1 lets a run's only agent leave out its episodes
            next(iter(agents.values())).episodes = run["episodes"]
        return agents, replace(RunState.from_state_dict(run, envs), replay_files=archive.listings)


def _store_env(checkpoint: EnvCheckpoint, archive: Archive, prefix: str) -> dict[str, Any]:
    """Add an environment's arrays to the archive, and return the rest of it as JSON data."""
    metadata: dict[str, Any] = {
        "seed": checkpoint.seed,
        "length": checkpoint.length,
        "reward": checkpoint.reward,
        "attributes": list(checkpoint.attributes.items()),
    }
    arrays = {
        "observation": checkpoint.observation,
        "state": checkpoint.policy_state,
        "blocked": checkpoint.invalid,
        "actions": checkpoint.actions,
        "info_totals": checkpoint.info_totals,
    }
    for key, env_state in (("before_reset", checkpoint.before_reset), ("now", checkpoint.now)):
        if env_state:
            metadata[key] = env_state.random_state
            if env_state.own_state is not None:
                arrays[key] = np.frombuffer(env_state.own_state, np.uint8)
    archive.add(prefix, {key: array for key, array in arrays.items() if array is not None})
    return metadata


def _load_env(metadata: dict[str, Any], arrays: dict[str, np.ndarray]) -> EnvCheckpoint:
    def env_state(key: str) -> EnvState | None:
        own_state = arrays[key].tobytes() if key in arrays else None
        return EnvState(metadata[key], own_state) if key in metadata else None

    return EnvCheckpoint(
        seed=metadata["seed"],
        before_reset=env_state("before_reset"),
        now=env_state("now"),
        observation=arrays["observation"],
        policy_state=arrays.get("state", np.zeros(0, np.float32)),
        invalid=arrays.get("blocked"),
        actions=arrays.get("actions"),
        length=metadata["length"],
        reward=metadata["reward"],
        attributes=dict(metadata.get("attributes", ())),
        info_totals=arrays.get("info_totals"),
    )
