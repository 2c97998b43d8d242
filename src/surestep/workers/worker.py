"""A worker process: it holds a collector, and answers its parent's calls."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from surestep.data.rollout_buffer import BufferLayout, RolloutBuffer
from surestep.envs.checkpoint import EnvCheckpoint
from surestep.envs.groups import Groups
from surestep.envs.heartbeat import Heartbeat, Monitor
from surestep.errors import InputError, SurestepError, summary
from surestep.rollout.collector import Collector, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.spaces.actions import ActionCodec
from surestep.util.machine import keep_freed_memory
from surestep.util.user_code import moved_folders, pickled
from surestep.workers.shared_memory import Region

is_worker = False
_channel: Any = None


class Unsendable(InputError):
    """The environment cannot be made in another process."""


class IsVector(InputError):
    """The user's function makes a vector environment, which belongs in the calling process."""


class _Dismissed(BaseException):
    """The parent ends a worker that is busy."""


class InferenceRequest(NamedTuple):
    """A worker's rows for a network that stays in the parent."""

    observations: np.ndarray
    states: np.ndarray


class Worker:
    """The calls that a worker answers. The parent names one by its method's name."""

    def __init__(self) -> None:
        self.collector: Collector
        self._mapped: tuple[Region, BufferLayout] | None = None
        self._buffer: RolloutBuffer

    def open(self, pickled_config: bytes, indices: range, heartbeat: Region | None) -> Groups:
        """Make this worker's share of the environments."""
        monitor = Heartbeat(heartbeat.map()) if heartbeat else None
        return self._open_collector(pickled_config, indices, monitor)

    def collect(
        self, region: Region, layout: BufferLayout, request: RolloutRequest
    ) -> RolloutResult:
        """Fill this worker's rows of the buffer in shared memory."""
        if self._mapped != (region, layout):
            self._mapped, rows_per_env = (region, layout), self.collector.env.rows_per_env
            self._buffer = layout.allocate(region.map()).of_envs(
                self.collector.indices, rows_per_env
            )
        return self.collector.collect(self._buffer, request)

    def restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        return self.collector.restore(checkpoints, codec)

    def play(self, request: EvaluationRequest) -> list[Episode]:
        return self.collector.play(request)

    def run(self, job: Callable[[], Any]) -> Any:
        """Do a job of the learner's, such as the critic's fit."""
        return job()

    def close(self) -> None:
        if hasattr(self, "collector"):
            self.collector.close()

    def _open_collector(
        self,
        pickled_config: bytes,
        indices: range,
        monitor: Monitor | None,
        salt: tuple[int, ...] = (),
    ) -> Groups:
        self.collector = Collector(received(pickled_config), indices, monitor, salt)
        if self.collector.is_vector:
            self.collector.close()
            raise IsVector(f"{self.collector.config.label} makes a vector environment.")
        return self.collector.env.groups


def infer_in_the_parent(observations: np.ndarray, states: np.ndarray, first_row: int | None) -> Any:
    """Stand in for the policy function of an actor whose network stays in the parent."""
    _channel.send((InferenceRequest(observations, states), None))
    return _channel.recv()


def refuse_inside_a_worker() -> None:
    """Raise if a user's module, as a worker imports it, tries to start workers of its own."""
    if is_worker:
        raise Unsendable("its module starts a run as it is imported")


def sendable(value: Any) -> bytes:
    """Pickle a value for a worker, or raise `Unsendable`."""
    try:
        return pickled(value)
    except Exception as error:
        raise Unsendable(summary(error)) from None


def received(content: bytes) -> Any:
    """Unpickle what `sendable` made, or raise `Unsendable`."""
    try:
        return pickle.loads(content)
    except Exception as error:
        raise Unsendable(summary(error)) from None


def main(handle: int, moved: list[list[str]]) -> None:
    """Answer calls on the pipe `handle` until the parent hangs up.

    `moved` pairs each folder of the user's code with its copy on this machine.
    """
    global is_worker, _channel
    is_worker = True
    moved_folders.update({Path(folder): Path(copy) for folder, copy in moved})
    _follow_the_parent()
    keep_freed_memory()
    gc.freeze()  # no collection, that at the exit included, then goes through what is imported
    if sys.platform == "linux":
        # Waking must not push the parent off its core before it has woken the other workers.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if sys.platform == "win32":
        channel = connection.PipeConnection(handle)
    else:
        os.set_inheritable(handle, False)  # a simulator's child would hide this worker's death
        channel = connection.Connection(handle)
    _channel, worker = channel, Worker()
    try:
        while True:
            request = channel.recv_bytes()
            channel.send(_answer(worker, request))
    except (EOFError, OSError, _Dismissed):
        pass  # the parent has hung up
    finally:
        channel.close()  # tells the parent that this worker is closing, and not stuck
        worker.close()


def _answer(worker: Worker, request: bytes) -> tuple[Any, Exception | None]:
    def call() -> Any:
        method, arguments = pickle.loads(request)
        return getattr(worker, method)(*arguments)

    return attempt(call)


def attempt(call: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Return a call's result, or else an error that can be sent to the parent."""
    try:
        return call(), None
    except SurestepError as error:
        return None, error
    except Exception:
        return None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}")


def _follow_the_parent() -> None:
    """Leave stopping to the parent, and never outlive it."""
    faulthandler.enable()
    # A scheduler signals every process of a job, and the parent must save first. These are
    # handlers, because a simulator's own children would inherit SIG_IGN.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, _dismiss)

    # Standard input is a pipe that the parent never writes to: it ends when the parent does.
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        import fcntl

        # The kernel then ends the process group by SIGIO, even if hung code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def exit_with_the_parent() -> None:
        os.read(lifeline, 1)
        if sys.platform != "win32":
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    threading.Thread(target=exit_with_the_parent, daemon=True).start()


def _dismiss(*_: object) -> None:
    raise _Dismissed
