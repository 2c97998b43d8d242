"""Starting copies of a simulator, starting them again, and ending them."""

import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from surestep.envs.heartbeat import MIN_START_SECONDS
from surestep.errors import EnvError, InputError, log
from surestep.rollout.collector import MAX_FAILURES_IN_A_ROW
from surestep.serving import watchdog
from surestep.serving.server import TOKEN_VARIABLE, Listener, Server
from surestep.serving.watchdog import SECONDS_TO_END, signalled
from surestep.settings.run import Operation
from surestep.settings.serving import Serving
from surestep.storage.atomic import writing
from surestep.util.machine import cause_of_exit

SECONDS_TO_EXIT = 1.0  # by itself, once it has been told that the run is over or it is dropped
FIRST_PAUSE_SECONDS = 0.05
LOG_LINES_SHOWN = 10
_VARIABLE = re.compile(r"\$(SURESTEP_(?:ADDRESS|COPY|SEED))\b")


@dataclass
class _Copy:
    number: int
    folder: Path
    process: "subprocess.Popen[bytes] | None" = None
    starts: int = 0
    start_at: float = 0.0
    end_at: float = math.inf
    last_connected: float = 0.0
    done_at_start: int = 0
    failures_in_a_row: int = 0
    complaint: str = ""

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"


def check_launch(settings: Serving) -> None:
    if settings.launch is None:
        if settings.copies:
            raise InputError("copies counts the simulators that launch starts. Pass --launch too.")
        return
    if sys.platform == "win32":
        raise InputError("launch needs Linux or macOS. Start the simulators yourself.")
    if not shutil.which(program := shlex.split(settings.launch)[0]):
        problem = "is not executable" if os.path.exists(program) else "was not found"
        raise InputError(f"The program to launch, {program}, {problem}.")


class Launcher:
    """`seed_of` takes a copy's number and its starts so far. Without `folder`, logs are not kept.

    A copy that exits with status 0, and has done some of what the server `needs`, runs again.
    That is "steps" or "episodes"; if it needs nothing, the copy has finished.
    """

    def __init__(
        self,
        settings: Serving,
        operation: Operation,
        listener: Listener,
        server: Server,
        folder: Path | None,
        seed_of: Callable[[int, int], int],
        needs: str | None,
    ) -> None:
        self._words, self._label = shlex.split(settings.launch or ""), settings.label
        self._operation, self._listener, self._server = operation, listener, server
        self._seed_of, self._needs, self._failures = seed_of, needs, 0
        scratch = [] if folder else [tempfile.mkdtemp(prefix="surestep-")]
        self._keeps_logs, root = bool(folder), folder or Path(scratch[0])
        self._copies = [_Copy(each, root / str(each)) for each in range(settings.copies or 1)]
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        server.on_refusal = self._on_refusal

    @property
    def is_finished(self) -> bool:
        return all(copy.start_at == math.inf for copy in self._copies)

    def yet_to_step(self) -> list[int]:
        return [x.number for x in self._copies if not self._server.done_by(x.number, "steps")]

    def tend(self) -> None:
        """Raises EnvError once restarting is no longer allowed."""
        now, timeout = time.monotonic(), self._operation.step_timeout
        connected = {client.session.copy for client in self._server.clients}
        patience = max(MIN_START_SECONDS, 10 * timeout) if timeout else math.inf
        for copy in self._copies:
            if copy.process is None:
                if now >= copy.start_at:
                    self._start(copy)
            elif copy.process.poll() is not None:
                self._after_exit(copy)
            elif now > copy.end_at:
                is_overdue = now > copy.end_at + SECONDS_TO_END
                signalled(copy.process.pid, signal.SIGKILL if is_overdue else signal.SIGTERM)
            elif connected & {copy.number, None}:
                copy.last_connected = now
            elif now - copy.last_connected > patience:
                self._on_refusal(copy.number, f"It had not connected after {patience:g} s.")

    def close(self) -> None:
        running = [copy.process for copy in self._copies if copy.process]
        assert self._watchdog.stdin is not None
        try:
            deadline = time.monotonic() + SECONDS_TO_EXIT
            for process in running:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            self._watchdog.stdin.close()
        while self._watchdog.poll() is None:
            for process in running:
                process.poll()  # until then, the watchdog would take it for alive
            time.sleep(0.005)
        for process in running:
            if process.poll() is None:  # it has just been killed, or the watchdog had been
                signalled(process.pid, signal.SIGKILL)
                process.wait()

    def _start(self, copy: _Copy) -> None:
        variables = {
            "SURESTEP_ADDRESS": self._listener.address,
            TOKEN_VARIABLE: self._listener.token or "",
            "SURESTEP_COPY": str(copy.number),
            "SURESTEP_SEED": str(self._seed_of(copy.number, copy.starts)),
            "PWD": str(copy.folder),
        }
        words = [_VARIABLE.sub(lambda name: variables[name[1]], word) for word in self._words]
        with writing(copy.log):
            copy.folder.mkdir(parents=True, exist_ok=True)
            output = copy.log.open("ab")
        try:
            with output:
                copy.process = subprocess.Popen(
                    words,
                    cwd=copy.folder,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise EnvError(f"{words[0]} cannot be started: {error.strerror}.") from None
        self._tell_the_watchdog(copy.process.pid)
        copy.starts, copy.end_at, copy.complaint = copy.starts + 1, math.inf, ""
        copy.done_at_start, copy.last_connected = self._done_by(copy), time.monotonic()

    def _after_exit(self, copy: _Copy) -> None:
        assert copy.process is not None
        signalled(copy.process.pid, signal.SIGKILL)  # whatever it started
        self._tell_the_watchdog(-copy.process.pid)
        status, copy.process = copy.process.returncode, None
        has_helped = self._done_by(copy) > copy.done_at_start
        copy.failures_in_a_row = 0 if has_helped else copy.failures_in_a_row + 1
        if has_helped and not (status or copy.complaint):
            copy.start_at = 0 if self._needs else math.inf
            return
        self._failures += 1
        failure = f"Simulator {copy.number} of {self._label} {cause_of_exit(status)}"
        if not has_helped:
            failure += " before its first " + (
                "episode's end" if self._needs == "episodes" else "step"
            )
        failure += f". {copy.complaint}"
        if reason := self._why_not_again(copy):
            raise EnvError(f"{failure.strip()}\n{reason}{self._end_of_log(copy)}")
        where = f" Its log is {copy.log}." if self._keeps_logs else ""
        log.warning(f"{failure.removesuffix(copy.complaint).strip()} It starts anew.{where}")
        copy.start_at = time.monotonic() + FIRST_PAUSE_SECONDS * (2**copy.failures_in_a_row - 1)

    def _why_not_again(self, copy: _Copy) -> str | None:
        allowed = self._operation.max_env_restarts
        if self._operation.on_env_error == "stop":
            return "With --on-env-error restart, it would start anew."
        if copy.failures_in_a_row > MAX_FAILURES_IN_A_ROW:
            return f"It failed {copy.failures_in_a_row} times in a row."
        if self._failures > allowed:
            return f"There were more failures than --max-env-restarts ({allowed})."
        return None

    def _end_of_log(self, copy: _Copy) -> str:
        lines: list[str] = []
        with suppress(OSError), copy.log.open("rb") as file:
            file.seek(max(copy.log.stat().st_size - 2000, 0))
            lines = file.read().decode(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        plain = ["".join(filter(str.isprintable, line)) for line in lines]
        name = f"Its log, {copy.log}," if self._keeps_logs else "Its output"
        return "\n    ".join([f" {name} {'ends:' if lines else 'is empty.'}", *plain])

    def _done_by(self, copy: _Copy) -> int:
        return self._server.done_by(copy.number, self._needs or "steps")

    def _on_refusal(self, number: int | None, complaint: str) -> None:
        if number is not None and number < len(self._copies):
            copy = self._copies[number]
            copy.end_at = min(copy.end_at, time.monotonic() + SECONDS_TO_EXIT)
            copy.complaint = complaint

    def _tell_the_watchdog(self, group: int) -> None:
        assert self._watchdog.stdin is not None
        with suppress(OSError):
            self._watchdog.stdin.write(b"%d\n" % group)
