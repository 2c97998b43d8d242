"""The parent's end of one worker process.

A process that takes a learner's jobs, where no worker is on the learner's machine.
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

# A fresh interpreter: a fork is unsafe once threads run, and multiprocessing's spawn would run
# the user's script again.
_BOOT = (
    "import json, sys; sys.path[:], moved = json.loads(sys.argv.pop()); "
    "from surestep.workers.worker import main; main(int(sys.argv.pop()), moved)"
)
SECONDS_TO_CLOSE = 10.0
SECONDS_TO_REACT = 1.0


class WorkerLost(Exception):
    """The process died or hung."""


class WorkerHandle:
    def __init__(self, indices: range, grid_block: SharedBlock, watched: bool) -> None:
        self.indices = indices
        self.is_busy = False
        self.heartbeat_region: Region | None = None
        self.heartbeat: Heartbeat | None = None
        self._heartbeat_block = SharedBlock()
        if watched:
            self.heartbeat_region = self._heartbeat_block.region(Heartbeat.BYTES)
            self.heartbeat = Heartbeat(self.heartbeat_region.map())
        self.channel, theirs = Pipe()
        with theirs:
            shared = [grid_block.descriptor, self._heartbeat_block.descriptor]
            self._process = _launch(theirs.fileno(), shared)

    def call(self, method: str, *arguments: Any) -> None:
        """Send a request. If the worker is dead, `reply` will say so."""
        self.send(pickled((method, arguments)))

    def send(self, request: bytes) -> None:
        self.is_busy = True
        if self.heartbeat:
            self.heartbeat.start_watch()
        with suppress(OSError):
            self.channel.send_bytes(request)

    def reply(self) -> Any:
        try:
            result, error = self.channel.recv()
        except (EOFError, OSError):
            raise WorkerLost(self._cause_of_death()) from None
        self.is_busy = False
        if error is not None:
            raise error
        return result

    def check_alive(self, step_timeout: float | None) -> None:
        # A fork of the worker keeps the channel open, so its silence proves nothing.
        if self._process.poll() is not None:
            raise WorkerLost(self._cause_of_death())
        if self.heartbeat and step_timeout and self.heartbeat.has_stopped(step_timeout):
            self.kill()
            raise WorkerLost(f"hung past the step timeout of {step_timeout:g} s")

    def ask_to_close(self) -> None:
        if self.is_busy and sys.platform != "win32":
            self._process.send_signal(signal.SIGHUP)
        else:
            self.channel.close()

    def finish_closing(self) -> None:
        """Give its environments time to close, then end it and all that it started."""
        try:
            if self._has_hung_up():
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(SECONDS_TO_CLOSE)
        finally:
            self.kill()

    def _has_hung_up(self) -> bool:
        """False for a worker that is stuck where no signal reaches it."""
        try:
            while self.channel.poll(SECONDS_TO_REACT):
                if not os.read(self.channel.fileno(), 2**16):
                    return True
        except OSError:  # closed at this end already
            return True
        return False

    def kill(self) -> None:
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
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_REACT)
        self.kill()
        return cause_of_exit(self._process.returncode)


def _launch(channel: int, shared: list[int]) -> "subprocess.Popen[bytes]":
    inheritance: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(channel, True)
        inheritance = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [channel]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        # In its own session it gets no Ctrl-C, and can be ended along with its children.
        inheritance = {"pass_fds": [channel, *shared], "start_new_session": True}
    places = json.dumps([sys.path, list(moved_folders.items())], default=str)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT, str(channel), places],
        stdin=subprocess.PIPE,
        env=one_thread_environment(),
        **inheritance,
    )


class Helper:
    def __init__(self) -> None:
        self._block = SharedBlock()
        self._process = WorkerHandle(range(0), self._block, watched=False)

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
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
