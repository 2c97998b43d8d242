"""How a worker shows that its simulators are still moving, for `step_timeout`."""

import signal
import time
from typing import Any, Protocol

import gymnasium as gym

# Starting Python and making environments is slower than any step.
MIN_START_SECONDS = 60.0


class Monitor(Protocol):
    def beat(self, inside: bool) -> None:
        """Told before and after each step or reset."""


class Alarm:
    """For a process that no parent watches. The kernel ends it, whatever its code is doing."""

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, 1e8)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def beat(self, inside: bool) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._timeout if inside else 0)


class Heartbeat:
    """Two shared numbers: a count of beats, and whether a step or reset is under way."""

    BYTES = 16

    def __init__(self, memory: Any) -> None:
        self._numbers = memoryview(memory).cast("q")
        self.start_watch()

    def beat(self, inside: bool) -> None:
        self._numbers[1] = inside
        self._numbers[0] += 1

    def start_watch(self) -> None:
        self._seen = self._numbers[0], time.monotonic()

    def has_stopped(self, timeout: float) -> bool:
        if self._numbers[0] != self._seen[0]:
            self.start_watch()
        if not self._numbers[1]:
            timeout = max(MIN_START_SECONDS, 10 * timeout)
        return time.monotonic() - self._seen[1] > timeout


class HeartbeatWrapper(gym.Wrapper):
    def __init__(self, env: gym.Env, heartbeat: Monitor) -> None:
        super().__init__(env)
        self._heartbeat = heartbeat

    def step(self, action: Any) -> Any:
        return self._timed(self.env.step, action)

    def reset(self, **arguments: Any) -> Any:
        return self._timed(self.env.reset, **arguments)

    def _timed(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        self._heartbeat.beat(inside=True)
        try:
            return method(*arguments, **keywords)
        finally:
            self._heartbeat.beat(inside=False)
