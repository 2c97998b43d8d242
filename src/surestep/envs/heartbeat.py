"""Detect an environment that hangs, for the setting `step_timeout`.

`HeartbeatWrapper` tells a `Monitor` when each step or reset begins and ends. The monitor is a
`Heartbeat` in a worker whose parent watches it, and an `Alarm` in a worker that has no such parent.
"""

import signal
import time
from typing import Any, Protocol

import gymnasium as gym

# Starting Python and making environments is slower than any step.
MIN_START_SECONDS = 60.0


class Monitor(Protocol):
    """Receives the signs of life of a worker's environments."""

    def beat(self, inside: bool) -> None:
        """Note that a step or a reset begins (`inside` is True) or has ended (False)."""


class HeartbeatWrapper(gym.Wrapper):
    """Reports the start and the end of every step and reset to a monitor."""

    def __init__(self, env: gym.Env, heartbeat: Monitor) -> None:
        super().__init__(env)
        self._heartbeat = heartbeat

    def step(self, action: Any) -> Any:
        return self._monitored(self.env.step, action)

    def reset(self, **arguments: Any) -> Any:
        return self._monitored(self.env.reset, **arguments)

    def _monitored(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        self._heartbeat.beat(inside=True)
        try:
            return method(*arguments, **keywords)
        finally:
            self._heartbeat.beat(inside=False)


class Heartbeat:
    """A monitor in shared memory, which the worker writes and its parent reads.

    The memory holds two int64 values: the count of beats, and whether a step or a reset is under
    way.
    """

    BYTES = 16

    def __init__(self, memory: Any) -> None:
        self._shared = memoryview(memory).cast("q")
        self.start_watch()

    def beat(self, inside: bool) -> None:
        self._shared[1] = inside
        self._shared[0] += 1

    def start_watch(self) -> None:
        """Note the current count of beats, and measure the time without a beat from now on."""
        self._last_beat = self._shared[0], time.monotonic()

    def has_stopped(self, timeout: float) -> bool:
        """Return whether the worker has given no beat for more than `timeout` seconds.

        Outside a step or a reset, the worker may be starting up, and so gets ten times as long, and
        at least MIN_START_SECONDS.
        """
        if self._shared[0] != self._last_beat[0]:
            self.start_watch()
        if not self._shared[1]:
            timeout = max(MIN_START_SECONDS, 10 * timeout)
        return time.monotonic() - self._last_beat[1] > timeout


class Alarm:
    """A monitor that ends its own process when a step or a reset exceeds `timeout` seconds.

    The kernel ends the process by SIGALRM, whatever the process's code is doing.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = min(timeout, 1e8)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def beat(self, inside: bool) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._timeout if inside else 0)
