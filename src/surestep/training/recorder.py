"""Keeping a run folder up to date."""

import time
from contextlib import suppress

from surestep.agent import Agent, Agents
from surestep.errors import InputError
from surestep.storage.archive import Archive
from surestep.storage.metrics import MetricsLog, Row, write_timing
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState, write_checkpoint


def save_agents(folder: RunFolder, agents: Agents) -> None:
    for name, agent in agents.items():
        agent.save(folder.agent_of(name))


class Recorder:
    def __init__(self, folder: RunFolder, state: RunState, checkpoint_every: float) -> None:
        self.folder = folder
        self._metrics = MetricsLog(folder.metrics, state.metrics_bytes)
        self._every = checkpoint_every
        self._saved_at = time.monotonic()
        if folder.best.exists():  # after a kill, it may be newer than the checkpoint
            with suppress(InputError):
                state.best_return = Archive.read(folder.best).metadata.get("eval_return")

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every

    def log(self, row: Row) -> None:
        self._metrics.append(row)

    def save_best(self, agent: Agent, eval_return: float) -> None:
        archive = agent.to_archive()
        archive.metadata["eval_return"] = eval_return
        archive.write(self.folder.best)

    def save(self, agents: Agents, state: RunState) -> None:
        """Rows first, then the checkpoint that counts them. `resume` reads no other file."""
        self._metrics.sync()
        state.metrics_bytes = self._metrics.size
        if agents:  # there is none until a client has declared its spaces
            write_checkpoint(self.folder.checkpoint, agents, state)
        save_agents(self.folder, agents)
        write_timing(self.folder.timing, state.spent)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._metrics.close()
