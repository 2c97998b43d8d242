"""checkpoint.zip: the agent, and everything else that a run needs to go on bit for bit."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from surestep.agent import Agent
from surestep.rollout.position import Bookmark, Position, Snapshot
from surestep.rollout.tally import Tally
from surestep.storage.archive import Archive, damaged_if_unusable

_SNAPSHOTS = ("before_reset", "now")


@dataclass
class RunState:
    """A run at the boundary between two updates."""

    positions: tuple[Position | None, ...]
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    evaluated_at: int = 0
    best_return: float | None = None
    # The last update's row, if a stop came before its evaluation was done.
    unfinished_row: dict[str, Any] | None = None
    tally: Tally = field(default_factory=Tally)


def write_checkpoint(path: Path, agent: Agent, state: RunState) -> None:
    archive = agent.to_archive(replay=True)
    positions = [
        position and _store_position(position, archive, f"run/{index}")
        for index, position in enumerate(state.positions)
    ]
    archive.facts["run"] = {**vars(state), "positions": positions, "tally": vars(state.tally)}
    archive.write(path)


def read_checkpoint(path: Path, network: Any, algo: Any, device: str) -> tuple[Agent, RunState]:
    archive = Archive.read(path)
    with damaged_if_unusable(path):
        run = archive.facts["run"]
        positions = tuple(
            facts and _load_position(facts, archive.under(f"run/{index}"))
            for index, facts in enumerate(run["positions"])
        )
        agent = Agent.from_archive(archive, network, algo, device)
        tally = Tally(**run.get("tally", {}))
        return agent, RunState(**{**run, "positions": positions, "tally": tally})


def _store_position(position: Position, archive: Archive, prefix: str) -> dict[str, Any]:
    bookmark = position.bookmark
    facts: dict[str, Any] = {
        "seed": bookmark.seed,
        "length": position.length,
        "reward": position.reward,
    }
    arrays = {"observation": bookmark.observation, "state": bookmark.state}
    if bookmark.blocked is not None:
        arrays["blocked"] = bookmark.blocked
    if position.actions is not None:
        arrays["actions"] = position.actions
    for name in _SNAPSHOTS:
        if snapshot := getattr(bookmark, name):
            facts[name] = snapshot.random_state
            if snapshot.own_state is not None:
                arrays[name] = np.frombuffer(snapshot.own_state, np.uint8)
    archive.add(prefix, arrays)
    return facts


def _load_position(facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> Position:
    before_reset, now = (
        Snapshot(facts[name], arrays[name].tobytes() if name in arrays else None)
        if name in facts
        else None
        for name in _SNAPSHOTS
    )
    seen = arrays["observation"], arrays.get("state", np.zeros(0, np.float32))
    bookmark = Bookmark(facts["seed"], before_reset, now, *seen, arrays.get("blocked"))
    return Position(bookmark, arrays.get("actions"), facts["length"], facts["reward"])
