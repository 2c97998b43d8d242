"""Starting, restarting and ending the simulators of `serve --launch`."""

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
from surestep.serving.watchdog import SECONDS_TO_END, signal_group
from surestep.settings.run import Operation
from surestep.settings.serving import Serving
from surestep.storage.atomic import writing
from surestep.util.machine import cause_of_exit

SECONDS_TO_EXIT = 1.0  # for a simulator to exit by itself, once it is dropped or the run is over
FIRST_PAUSE_SECONDS = 0.05
LOG_LINES_SHOWN = 10
_VARIABLE = re.compile(r"\$(SURESTEP_(?:ADDRESS|COPY|SEED))\b")


def check_launch(settings: Serving) -> None:
    """Raise an InputError if the settings name simulators that cannot be launched."""
    if settings.launch is None:
        if settings.copies:
            raise InputError("copies counts the simulators that launch starts. Pass --launch too.")
        return
    if sys.platform == "win32":
        raise InputError("launch needs Linux or macOS. Start the simulators yourself.")
    if not shutil.which(program := shlex.split(settings.launch)[0]):
        problem = "is not executable" if os.path.exists(program) else "was not found"
        raise InputError(f"The program to launch, {program}, {problem}.")


@dataclass
class _Simulator:
    """One launched simulator, across all its restarts. Times are those of `time.monotonic`."""

    number: int
    folder: Path
    process: "subprocess.Popen[bytes] | None" = None
    starts: int = 0
    start_at: float = 0.0  # when to start it next; infinite once it has finished
    end_at: float = math.inf  # when to terminate it, once its client has been dropped
    last_connected: float = 0.0
    progress_at_start: int = 0  # its steps or episodes when it last started
    failures_in_a_row: int = 0
    refusal: str = ""  # why its client was dropped

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"


class Launcher:
    """Keeps the launched simulators running, each in its own folder and process group.

    Args:
        settings: The command to launch, and how many simulators to start with it.
        operation: The step timeout, and the rules for restarting after a failure.
        listener: Gives the address and the token that the simulators connect with.
        server: Tells which simulators are connected, and what each has done.
        folder: Holds a working folder and a log for each simulator. With None, none are kept.
        seed_of: Returns a seed, given a simulator's number and how often it has been started.
        needs: "steps" or "episodes": a simulator that completes some of these and exits with
            status 0 runs again. With None, one that takes steps and exits so has finished.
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
        self._command, self._label = shlex.split(settings.launch or ""), settings.label
        self._operation, self._listener, self._server = operation, listener, server
        self._seed_of, self._needs, self._failures = seed_of, needs, 0
        scratch = [] if folder else [tempfile.mkdtemp(prefix="surestep-")]
        self._keeps_logs, root = bool(folder), folder or Path(scratch[0])
        self._simulators = [_Simulator(i, root / str(i)) for i in range(settings.copies or 1)]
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
        """Whether every simulator has exited, and none is to be started again."""
        return all(simulator.start_at == math.inf for simulator in self._simulators)

    def yet_to_step(self) -> list[int]:
        """Return the numbers of the simulators that have not completed a step."""
        numbers = range(len(self._simulators))
        return [number for number in numbers if not self._server.count_for(number, "steps")]

    def supervise(self) -> None:
        """Start the simulators that are due, handle exits, and end those that were dropped.

        One that does not connect in time is ended too. This raises an EnvError once a failed
        simulator may not be restarted.
        """
        now, timeout = time.monotonic(), self._operation.step_timeout
        connected = {client.session.simulator for client in self._server.clients}
        connect_timeout = max(MIN_START_SECONDS, 10 * timeout) if timeout else math.inf
        for simulator in self._simulators:
            if simulator.process is None:
                if now >= simulator.start_at:
                    self._start(simulator)
            elif simulator.process.poll() is not None:
                self._after_exit(simulator)
            elif now > simulator.end_at:
                is_overdue = now > simulator.end_at + SECONDS_TO_END
                number = signal.SIGKILL if is_overdue else signal.SIGTERM
                signal_group(simulator.process.pid, number)
            elif connected & {simulator.number, None}:
                simulator.last_connected = now
            elif now - simulator.last_connected > connect_timeout:
                refusal = f"It had not connected after {connect_timeout:g} s."
                self._on_refusal(simulator.number, refusal)

    def close(self) -> None:
        """Give the simulators a moment to exit, then have the watchdog end any that are left."""
        running = [simulator.process for simulator in self._simulators if simulator.process]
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
                process.poll()  # the watchdog takes a process for alive until it is reaped
            time.sleep(0.005)
        for process in running:
            if process.poll() is None:  # it has only just been killed, or the watchdog was killed
                signal_group(process.pid, signal.SIGKILL)
                process.wait()

    def _start(self, simulator: _Simulator) -> None:
        """Start a simulator's process, with the SURESTEP_ variables set and its output logged."""
        variables = {
            "SURESTEP_ADDRESS": self._listener.address,
            TOKEN_VARIABLE: self._listener.token or "",
            "SURESTEP_COPY": str(simulator.number),
            "SURESTEP_SEED": str(self._seed_of(simulator.number, simulator.starts)),
            "SURESTEP_TRAINING": str(int(self._needs == "steps")),
            "PWD": str(simulator.folder),
        }
        words = [_VARIABLE.sub(lambda name: variables[name[1]], word) for word in self._command]
        with writing(simulator.log):
            simulator.folder.mkdir(parents=True, exist_ok=True)
            output = simulator.log.open("ab")
        try:
            with output:
                simulator.process = subprocess.Popen(
                    words,
                    cwd=simulator.folder,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError as error:
            raise EnvError(f"{words[0]} cannot be started: {error.strerror}.") from None
        self._send_to_watchdog(simulator.process.pid)
        simulator.starts, simulator.end_at, simulator.refusal = simulator.starts + 1, math.inf, ""
        simulator.progress_at_start = self._progress(simulator)
        simulator.last_connected = time.monotonic()

    def _after_exit(self, simulator: _Simulator) -> None:
        """Schedule the next start of a simulator that has exited, or raise an EnvError."""
        assert simulator.process is not None
        signal_group(simulator.process.pid, signal.SIGKILL)  # any children that it left
        self._send_to_watchdog(-simulator.process.pid)
        status, simulator.process = simulator.process.returncode, None
        made_progress = self._progress(simulator) > simulator.progress_at_start
        simulator.failures_in_a_row = 0 if made_progress else simulator.failures_in_a_row + 1
        if made_progress and not (status or simulator.refusal):
            simulator.start_at = 0 if self._needs else math.inf
            return
        self._failures += 1
        failure = f"Simulator {simulator.number} of {self._label} {cause_of_exit(status)}"
        if not made_progress:
            missing = "episode's end" if self._needs == "episodes" else "step"
            failure += f" before its first {missing}"
        failure += f". {simulator.refusal}"
        if reason := self._reason_not_to_restart(simulator):
            raise EnvError(f"{failure.strip()}\n{reason}{self._log_tail(simulator)}")
        where = f" Its log is {simulator.log}." if self._keeps_logs else ""
        log.warning(f"{failure.removesuffix(simulator.refusal).strip()} It starts anew.{where}")
        pause = FIRST_PAUSE_SECONDS * (2**simulator.failures_in_a_row - 1)
        simulator.start_at = time.monotonic() + pause

    def _reason_not_to_restart(self, simulator: _Simulator) -> str | None:
        """Return why a failed simulator may not be restarted, or None if it may."""
        allowed = self._operation.max_env_restarts
        if self._operation.on_env_error == "stop":
            return "With --on-env-error restart, it would start anew."
        if simulator.failures_in_a_row > MAX_FAILURES_IN_A_ROW:
            return f"It failed {simulator.failures_in_a_row} times in a row."
        if self._failures > allowed:
            return f"There were more failures than --max-env-restarts ({allowed})."
        return None

    def _log_tail(self, simulator: _Simulator) -> str:
        """Return the last lines of a simulator's log, worded for an error message."""
        lines: list[str] = []
        with suppress(OSError), simulator.log.open("rb") as file:
            file.seek(max(simulator.log.stat().st_size - 2000, 0))
            lines = file.read().decode(errors="replace").splitlines()[-LOG_LINES_SHOWN:]
        plain = ["".join(filter(str.isprintable, line)) for line in lines]
        name = f"Its log, {simulator.log}," if self._keeps_logs else "Its output"
        return "\n    ".join([f" {name} {'ends:' if lines else 'is empty.'}", *plain])

    def _progress(self, simulator: _Simulator) -> int:
        """Return how many of the steps or episodes that the server needs a simulator has done."""
        return self._server.count_for(simulator.number, self._needs or "steps")

    def _on_refusal(self, number: int | None, refusal: str) -> None:
        """Schedule the end of a simulator whose client was dropped, and keep the reason."""
        if number is not None and number < len(self._simulators):
            simulator = self._simulators[number]
            simulator.end_at = min(simulator.end_at, time.monotonic() + SECONDS_TO_EXIT)
            simulator.refusal = refusal

    def _send_to_watchdog(self, group: int) -> None:
        """Tell the watchdog to watch a process group, or with a negated id to forget it."""
        assert self._watchdog.stdin is not None
        with suppress(OSError):
            self._watchdog.stdin.write(b"%d\n" % group)
