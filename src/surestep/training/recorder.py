"""Keeping a run folder up to date."""

import time

from surestep.agent import Agent
from surestep.storage.metrics import MetricsLog, Row
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState, write_checkpoint


class Recorder:
    def __init__(self, folder: RunFolder, state: RunState, checkpoint_every: float) -> None:
        self.folder = folder
        self._metrics = MetricsLog(folder.metrics, state.metrics_bytes)
        self._every = checkpoint_every
        self._saved_at = time.monotonic()

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._every

    def log(self, row: Row) -> None:
        self._metrics.append(row)

    def save(self, agent: Agent, state: RunState) -> None:
        """Rows first, then the checkpoint that counts them. `resume` reads no other file."""
        self._metrics.sync()
        state.metrics_bytes = self._metrics.size
        write_checkpoint(self.folder.checkpoint, agent, state)
        agent.save(self.folder.agent)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self._metrics.close()
