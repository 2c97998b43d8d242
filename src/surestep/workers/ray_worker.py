"""The Ray actors: a worker, and a board for the progress of slow batches."""

import os
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray
from threadpoolctl import threadpool_limits

from surestep import __version__
from surestep.data.rollout_buffer import GridLayout
from surestep.envs.heartbeat import Alarm
from surestep.errors import InputError
from surestep.rollout.copies import Report
from surestep.rollout.grid_sampler import Opening
from surestep.rollout.sampler import RolloutRequest
from surestep.util.machine import keep_freed_memory, one_thread_environment
from surestep.util.user_code import CodeBundle
from surestep.workers import worker

BOARD_SECONDS = 2.0


class Setup(NamedTuple):
    version: str
    code_bundle: CodeBundle
    pickled_world: bytes
    step_timeout: float | None
    board: str


class Reply(NamedTuple):
    life: str  # another one each time that Ray starts the worker anew
    result: Any
    error: Exception | None


class RayWorker(worker.Host):
    """It makes its copies at its first call, so Ray can retry any call on a successor."""

    def __init__(self, indices: range) -> None:
        super().__init__()
        self._indices, self._life = indices, uuid.uuid4().hex
        self._opening: Opening | None = None
        self._layout: GridLayout | None = None
        self._filling: tuple[int, float] | None = None  # the steps before that batch, and its start
        self._scratch = tempfile.TemporaryDirectory(prefix="surestep-")

    def call(self, setup: list[Any], method: str, arguments: bytes) -> Reply:
        """In its list, the reference to the Setup is not fetched until it is needed."""

        def opened_and_called() -> Any:
            self._opening = self._opening or self._open(ray.get(setup[0]))
            return getattr(self, method)(*worker.received(arguments))

        return Reply(self._life, *worker.attempt(opened_and_called))

    def opening(self) -> Opening | None:
        return self._opening

    def collect(self, columns: int, order: RolloutRequest) -> tuple[list[np.ndarray], Report]:
        copies = self.group.copies
        lines = len(self._indices) * copies.width
        if (layout := GridLayout.of(copies.spaces, order.actor, lines, columns)) != self._layout:
            self._layout, self._grid = layout, layout.zeros()
        grid = self._grid
        grid.clear()
        self._filling = order.steps_before, time.monotonic()
        try:
            report = self.group.fill(grid, order)
        finally:
            self._filling = None
        return grid.packed(), report

    def close(self) -> None:
        super().close()
        self._scratch.cleanup()

    def _open(self, setup: Setup) -> Opening:
        if setup.version != __version__:
            raise InputError(f"A node has surestep {__version__}, and not {setup.version}.")
        worker.is_worker = True
        os.environ.update(one_thread_environment())
        threadpool_limits(1, user_api="blas")
        keep_freed_memory()
        setup.code_bundle.unpack(Path(self._scratch.name))
        threading.Thread(target=self._post_progress, args=[setup.board], daemon=True).start()
        alarm = Alarm(setup.step_timeout) if setup.step_timeout else None
        opening = self.open_with(setup.pickled_world, self._indices, alarm)
        if ray.get_runtime_context().was_current_actor_reconstructed:
            # Or the retried call would take the very steps that crashed the simulator.
            self.group.copies.salt = (int(self._life[:8], 16),)
        return opening

    def _post_progress(self, board: str) -> None:
        while True:
            time.sleep(BOARD_SECONDS)
            if (filling := self._filling) and time.monotonic() - filling[1] > BOARD_SECONDS:
                steps = int(self._grid.filled[:, 0].sum())
                with suppress(ValueError):  # there is no board until a display asks for one
                    ray.get_actor(board).post.remote(filling[0], self._indices.start, steps)


class Board:
    def __init__(self) -> None:
        self._posts: dict[int, tuple[int, int]] = {}

    def post(self, batch: int, worker: int, steps: int) -> None:
        self._posts[worker] = batch, steps

    def total(self, batch: int) -> int:
        return sum(steps for own, steps in self._posts.values() if own == batch)
