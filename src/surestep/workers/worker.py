"""A worker process: it holds a collector, and answers its parent's calls."""

import faulthandler
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import connection
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from surestep.data.rollout_buffer import BufferLayout, RolloutBuffer
from surestep.envs.checkpoint import EnvCheckpoint
from surestep.envs.heartbeat import Heartbeat, Monitor
from surestep.envs.instances import EnvConfig
from surestep.errors import InputError, NotMade, SurestepError, summary
from surestep.rollout.collector import Collector, Description, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.spaces.actions import ActionCodec
from surestep.spelling import keep_flags
from surestep.util.machine import THREAD_VARIABLES, keep_freed_memory, one_thread
from surestep.util.notices import Notice, collected, notify
from surestep.util.stopping import take_over
from surestep.util.user_code import moved_folders, pickled
from surestep.workers.shared_memory import Region

is_worker = False
_channel: Any = None
# The signal by which the parent ends a busy worker. Schedulers send the usual ones to everybody.
DISMISSAL = getattr(signal, "SIGRTMIN", getattr(signal, "SIGINFO", signal.SIGTERM))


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


class Reply(NamedTuple):
    """A call's result or its error, and the notices that it gave."""

    result: Any
    error: Exception | None = None
    notices: Sequence[Notice] = ()

    def opened(self) -> Any:
        """Give the notices in this process, and return the result or raise the error."""
        for notice in self.notices:
            notify(*notice)
        if self.error is not None:
            raise self.error
        return self.result


def raise_if_not_made(replies: list[Any]) -> None:
    """Raise the first worker's failure to make an environment, noting if any was made."""
    failures = [reply for reply in replies if isinstance(reply, NotMade)]
    if failures:
        was_made = len(failures) < len(replies) or any(each.has_company for each in failures)
        raise failures[0].in_company() if was_made else failures[0]


class Worker:
    """The calls that a worker answers. The parent names one by its method's name."""

    def __init__(self) -> None:
        self.collector: Collector
        self._mapped: tuple[Region, BufferLayout] | None = None
        self._buffer: RolloutBuffer
        self._limits = ExitStack()

    def open(self, pickled_config: bytes, indices: range, heartbeat: Region | None) -> Description:
        """Make this worker's share of the environments."""
        monitor = Heartbeat(heartbeat.map()) if heartbeat else None
        config = received(pickled_config)
        _publish_the_scripts_code()
        description = self._open_collector(config, indices, monitor)
        if any(os.environ.get(name) != "1" for name in THREAD_VARIABLES):
            self._limits.enter_context(one_thread())  # the user's counts would change sums
        return description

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
        config: EnvConfig,
        indices: range,
        monitor: Monitor | None,
        salt: tuple[int, ...] = (),
    ) -> Description:
        self.collector = Collector(config, indices, monitor, salt)
        if self.collector.is_vector:
            self.collector.close()
            raise IsVector(f"{self.collector.config.label} makes a vector environment.")
        return self.collector.description


def infer_in_the_parent(observations: np.ndarray, states: np.ndarray, first_row: int | None) -> Any:
    """Stand in for the policy function of an actor whose network stays in the parent."""
    _channel.send(Reply(InferenceRequest(observations, states)))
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


def main(handle: int, moved: list[list[str]], arguments: list[str], script: str | None) -> None:
    """Answer calls on the pipe `handle` until the parent hangs up.

    `moved` pairs each folder of the user's code with its copy on this machine. `arguments` and
    `script` are the parent's `sys.argv` and main file.
    """
    global is_worker, _channel
    is_worker, sys.argv = True, arguments
    keep_flags()
    if script:  # a process that the simulator spawns imports this
        sys.modules["__main__"].__file__ = script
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


def _answer(worker: Worker, request: bytes) -> Reply:
    def call() -> Any:
        method, arguments = pickle.loads(request)
        return getattr(worker, method)(*arguments)

    return attempt(call)


def attempt(call: Callable[[], Any]) -> Reply:
    """Return a call's result, or else an error that can be sent to the parent."""
    with collected() as notices:
        try:
            return Reply(call(), None, notices)
        except SurestepError as error:
            return Reply(None, error, notices)
        except Exception:
            return Reply(None, RuntimeError(f"A worker failed:\n{traceback.format_exc()}"), notices)


def _publish_the_scripts_code() -> None:
    """Let pickle find what the user's script defines, so that a simulator can start a pool."""
    script = sys.modules["__main__"]
    for each in gc.get_objects():
        is_code = type(each) is FunctionType or issubclass(type(each), type)
        if is_code and getattr(each, "__module__", None) == "__main__":
            vars(script).setdefault(each.__qualname__, each)


def _follow_the_parent() -> None:
    """Leave stopping to the parent, and never outlive it."""
    faulthandler.enable()
    # A scheduler signals every process of a job, and the parent must save first. These are
    # handlers, because a simulator's own children would inherit SIG_IGN.
    take_over(lambda *_: None)
    if sys.platform != "win32":
        signal.signal(DISMISSAL, _dismiss)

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
