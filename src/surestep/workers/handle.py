"""The parent's side of a worker process: start it, call it, watch it and end it.

`worker.py` holds the worker's side.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from surestep.envs.heartbeat import Heartbeat
from surestep.rollout.sampler import Result
from surestep.util.machine import cause_of_exit, one_thread_environment
from surestep.util.user_code import moved_folders, pickled
from surestep.workers.shared_memory import Region, SharedBlock
from surestep.workers.worker import DISMISSAL

# A fresh interpreter: a fork is unsafe once threads run, and multiprocessing's spawn would run
# the user's script again.
_BOOTSTRAP = (
    "import json, sys; sys.path[:], *rest = json.loads(sys.argv.pop()); "
    "from surestep.workers.worker import main; main(int(sys.argv.pop()), *rest)"
)
# How long a worker's environments may take to close.
SECONDS_TO_CLOSE = 10.0
# How long a worker may take to show that it is closing, or to exit once its channel has closed.
SECONDS_TO_REACT = 1.0


class WorkerLost(Exception):
    """A worker process died or hung. The message says how."""


def call_of(method: str, *arguments: Any) -> bytes:
    """Return the message that asks a worker to run one of its methods."""
    return pickled((method, arguments))


class WorkerHandle:
    """Starts one worker process, and sends it requests over a pipe.

    Args:
        indices: The indices of the environments that the worker runs.
        rollout_block: The shared memory of the rollout buffer, which the worker inherits.
        watched: Whether the worker gets a heartbeat, by which `check_alive` detects a hang.
    """

    def __init__(self, indices: range, rollout_block: SharedBlock, watched: bool) -> None:
        self.indices = indices
        self.is_busy = False
        self.heartbeat_region: Region | None = None
        self.heartbeat: Heartbeat | None = None
        self._heartbeat_block = SharedBlock()
        if watched:
            self.heartbeat_region = self._heartbeat_block.region(Heartbeat.BYTES)
            self.heartbeat = Heartbeat(self.heartbeat_region.map())
        self.channel, worker_end = Pipe()
        with worker_end:
            shared = [rollout_block.descriptor, self._heartbeat_block.descriptor]
            self._process = _launch(worker_end.fileno(), shared)

    def call(self, method: str, *arguments: Any) -> None:
        """Ask the worker to run one of its methods, without waiting. `reply` gives the result."""
        self.send(call_of(method, *arguments))

    def send(self, request: bytes) -> None:
        """Send a pickled request. If the worker is dead, the error comes later, from `reply`."""
        self.is_busy = True
        if self.heartbeat:
            self.heartbeat.start_watch()
        with suppress(OSError):
            self.channel.send_bytes(request)

    def reply(self) -> Any:
        """Wait for the worker's next message, and return its result or raise its error.

        Raise WorkerLost if the worker has died.
        """
        try:
            reply = self.channel.recv()
        except (EOFError, OSError):
            raise WorkerLost(self._cause_of_death()) from None
        self.is_busy = False
        return reply.opened()

    def check_alive(self, step_timeout: float | None) -> None:
        """Raise WorkerLost if the worker has died, or has hung past the timeout and is killed."""
        # A fork of the worker keeps the channel open, so an open channel proves nothing.
        if self._process.poll() is not None:
            raise WorkerLost(self._cause_of_death())
        if self.heartbeat and step_timeout and self.heartbeat.has_stopped(step_timeout):
            self.kill()
            raise WorkerLost(f"hung past the step timeout of {step_timeout:g} s")

    def ask_to_close(self) -> None:
        """Tell the worker to close, without waiting. A busy worker is interrupted by a signal."""
        if self.is_busy and sys.platform != "win32":
            self._process.send_signal(DISMISSAL)
        else:
            self.channel.close()

    def finish_closing(self) -> None:
        """Give the worker's environments time to close, and then kill whatever is left."""
        try:
            if self._has_hung_up():
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(SECONDS_TO_CLOSE)
        finally:
            self.kill()

    def _has_hung_up(self) -> bool:
        """Wait for the worker to close its end of the channel, and discard what it still sends.

        Return False for a worker that is stuck where no signal reaches it.
        """
        try:
            while self.channel.poll(SECONDS_TO_REACT):
                if not os.read(self.channel.fileno(), 2**16):
                    return True
        except OSError:  # closed at this end already
            return True
        return False

    def kill(self) -> None:
        """End the worker and every process that it started. A second call does nothing."""
        assert self._process.stdin is not None
        if self._process.stdin.closed:
            return
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self.channel.close()
        self._heartbeat_block.close()

    def _cause_of_death(self) -> str:
        """Clean up after a worker that has died, and return a phrase that says how it died."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_REACT)
        self.kill()
        return cause_of_exit(self._process.returncode)


class JobWorker:
    """A worker without environments, which runs a learner's jobs on another core.

    It is used when none of the rollout workers is on the learner's machine.
    """

    def __init__(self) -> None:
        self._block = SharedBlock()
        self._process = WorkerHandle(range(0), self._block, watched=False)

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Start a job, and return a function that waits for the job's result.

        If the helper fails, that function runs the job in this process instead.
        """
        self._process.call("run", job)

        def wait() -> Result:
            try:
                return self._process.reply()
            except Exception:  # the job is pure, so it can be done again
                return job()

        return wait

    def close(self) -> None:
        self._process.kill()
        self._block.close()


def _launch(channel: int, shared: list[int]) -> "subprocess.Popen[bytes]":
    """Start a worker that inherits its end of the channel and the `shared` file descriptors.

    The worker's standard input is a pipe that is never written. The pipe closes when the parent
    ends, which tells the worker to end too.
    """
    inheritance: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(channel, True)
        inheritance = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [channel]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        # In a session of its own, the worker gets no Ctrl-C and can be ended with its children.
        inheritance = {"pass_fds": [channel, *shared], "start_new_session": True}
    script = getattr(sys.modules["__main__"], "__file__", None)
    is_users = script and not getattr(sys.modules["__main__"], "__spec__", None)
    context = sys.path, list(moved_folders.items()), sys.argv, script if is_users else None
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, str(channel), json.dumps(context, default=str)],
        stdin=subprocess.PIPE,
        env=one_thread_environment(),
        **inheritance,
    )
