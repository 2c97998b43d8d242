"""A worker process: it answers its parent's calls, one message per batch."""

import faulthandler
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

from surestep.data.rollout_buffer import GridLayout, RolloutBuffer
from surestep.envs.checkpoint import Position
from surestep.envs.heartbeat import Heartbeat, Monitor
from surestep.errors import InputError, SurestepError, summary
from surestep.rollout.copies import Report
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.rollout.grid_sampler import Opening
from surestep.rollout.group import EnvGroup, Group, open_group
from surestep.rollout.sampler import RolloutRequest
from surestep.spaces.actions import ActionCodec
from surestep.util.machine import keep_freed_memory
from surestep.util.user_code import moved_folders, pickled
from surestep.workers.shared_memory import Region

is_worker = False
_channel: Any = None


class Question(NamedTuple):
    observations: np.ndarray
    states: np.ndarray


def ask_the_parent(observations: np.ndarray, states: np.ndarray, first: int | None) -> Any:
    """Thinks for an actor whose network stays in the learner's process."""
    _channel.send((Question(observations, states), None))
    return _channel.recv()


class Unsendable(InputError):
    """The environment cannot be made in another process."""


def refuse_inside_a_worker() -> None:
    if is_worker:
        raise Unsendable("its module starts a run as it is imported")


def sendable(value: Any) -> bytes:
    try:
        return pickled(value)
    except Exception as error:
        raise Unsendable(summary(error)) from None


def received(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:
        raise Unsendable(summary(error)) from None


class _Dismissed(BaseException):
    """The parent ends a worker that is busy."""


def _dismiss(*_: object) -> None:
    raise _Dismissed


class Host:
    """The calls that a worker answers."""

    def __init__(self) -> None:
        self.group: Group
        self._mapped: tuple[Region, GridLayout] | None = None
        self._grid: RolloutBuffer

    def open(self, pickled_world: bytes, indices: range, heartbeat: Region | None) -> Opening:
        return self.open_with(
            pickled_world, indices, Heartbeat(heartbeat.map()) if heartbeat else None
        )

    def open_with(self, pickled_world: bytes, indices: range, heartbeat: Monitor | None) -> Opening:
        self.group = open_group(received(pickled_world), indices, heartbeat)
        return self.group.copies.spaces, self.group.copies.agent_count

    def fill(self, region: Region, layout: GridLayout, order: RolloutRequest) -> Report:
        if self._mapped != (region, layout):
            self._mapped = region, layout
            copies = self.group.copies
            self._grid = layout.over(region.map()).lines(copies.indices, copies.width)
        return self.group.fill(self._grid, order)

    def restore(self, positions: list[Position | None], codec: ActionCodec) -> list[str | None]:
        assert isinstance(self.group, EnvGroup)
        return self.group.restore(positions, codec)

    def play(self, match: EvaluationRequest) -> list[Episode]:
        return self.group.copies.play(match)

    def run(self, job: Callable[[], Any]) -> Any:
        return job()

    def close(self) -> None:
        if hasattr(self, "group"):
            self.group.copies.close()


def main(handle: int, moved: list[list[str]]) -> None:
    global is_worker, _channel
    is_worker = True
    moved_folders.update({Path(folder): Path(copy) for folder, copy in moved})
    _follow_the_parent()
    keep_freed_memory()
    if sys.platform == "linux":
        # Waking must not push the parent off its core before it has woken the other workers.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if sys.platform == "win32":
        channel = connection.PipeConnection(handle)
    else:
        os.set_inheritable(handle, False)  # a simulator's child would hide this worker's death
        channel = connection.Connection(handle)
    _channel, host = channel, Host()
    try:
        while True:
            request = channel.recv_bytes()
            channel.send(_answer(host, request))
    except (EOFError, OSError, _Dismissed):
        pass  # the parent has hung up
    finally:
        channel.close()  # tells the parent that this worker is closing, and not stuck
        host.close()


def _answer(host: Host, request: bytes) -> tuple[Any, Exception | None]:
    def call() -> Any:
        method, arguments = pickle.loads(request)
        return getattr(host, method)(*arguments)

    return attempt(call)


def attempt(call: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """Its result, or an error that can be sent."""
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
