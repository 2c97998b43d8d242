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
from surestep.data.rollout_buffer import BufferLayout
from surestep.envs.heartbeat import Alarm
from surestep.errors import InputError
from surestep.rollout.collector import Description, RolloutRequest, RolloutResult
from surestep.spelling import keep_flags
from surestep.util.machine import keep_freed_memory, one_thread_environment
from surestep.util.user_code import CodeBundle
from surestep.workers import worker

BOARD_SECONDS = 2.0


class Setup(NamedTuple):
    """What every worker needs before its first call. `board` names the `ProgressBoard`."""

    version: str
    code_bundle: CodeBundle
    pickled_config: bytes
    step_timeout: float | None
    board: str


class RayWorker(worker.Worker):
    """A worker that makes its environments at its first call, so that Ray can retry any call."""

    def __init__(self, indices: range) -> None:
        super().__init__()
        self._indices, self._incarnation = indices, uuid.uuid4().hex
        self._description: Description | None = None
        self._layout: BufferLayout | None = None
        self._under_way: tuple[int, float] | None = (
            None  # the steps before that batch, and its start
        )
        self._scratch = tempfile.TemporaryDirectory(prefix="surestep-")

    def call(self, setup: list[Any], method: str, arguments: bytes) -> tuple[str, worker.Reply]:
        """Call a method, and return its reply after a name that changes if Ray starts us anew.

        The `Setup` comes in a list, so that Ray fetches it only if needed.
        """

        def opened_and_called() -> Any:
            self._description = self._description or self._open(ray.get(setup[0]))
            return getattr(self, method)(*worker.received(arguments))

        return self._incarnation, worker.attempt(opened_and_called)

    def describe(self) -> Description | None:
        return self._description

    def collect_packed(
        self, time_steps: int, request: RolloutRequest
    ) -> tuple[dict[str, np.ndarray], RolloutResult]:
        """Fill a buffer of this worker's own, and return its arrays."""
        env = self.collector.env
        sizes = self.collector.config.step_sizes(request.actor, env.groups.observation_size)
        if (layout := BufferLayout(len(env.observations), time_steps, sizes)) != self._layout:
            self._layout, self._buffer = layout, layout.allocate()
        self._buffer.clear()
        self._under_way = request.steps_before, time.monotonic()
        try:
            result = self.collector.collect(self._buffer, request)
        finally:
            self._under_way = None
        return self._buffer.pack(), result

    def close(self) -> None:
        super().close()
        self._scratch.cleanup()

    def _open(self, setup: Setup) -> Description:
        if setup.version != __version__:
            raise InputError(f"A node has surestep {__version__}, and not {setup.version}.")
        worker.is_worker = True
        keep_flags()
        os.environ.update(one_thread_environment())
        threadpool_limits(1, user_api="blas")
        keep_freed_memory()
        setup.code_bundle.unpack(Path(self._scratch.name))
        threading.Thread(target=self._post_progress, args=[setup.board], daemon=True).start()
        alarm = Alarm(setup.step_timeout) if setup.step_timeout else None
        # A successor needs other random numbers, or the retried call would take the very steps
        # that crashed the simulator.
        is_successor = ray.get_runtime_context().was_current_actor_reconstructed
        salt = (int(self._incarnation[:8], 16),) if is_successor else ()
        return self._open_collector(
            worker.received(setup.pickled_config), self._indices, alarm, salt
        )

    def _post_progress(self, board: str) -> None:
        """Post the steps of a slow batch every few seconds, for the progress display."""
        while True:
            time.sleep(BOARD_SECONDS)
            if (batch := self._under_way) and time.monotonic() - batch[1] > BOARD_SECONDS:
                steps = int(self._buffer.progress.sum())
                with suppress(ValueError):  # there is no board until a display asks for one
                    ray.get_actor(board).post.remote(batch[0], self._indices.start, steps)


class ProgressBoard:
    """Adds up the steps that workers post while a slow batch is under way."""

    def __init__(self) -> None:
        self._posts: dict[int, tuple[int, int]] = {}

    def post(self, batch: int, worker: int, steps: int) -> None:
        self._posts[worker] = batch, steps

    def total(self, batch: int) -> int:
        return sum(steps for own, steps in self._posts.values() if own == batch)
