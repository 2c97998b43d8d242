"""Stopping on Ctrl-C, SIGTERM or the time limit.

A stop may cut a rollout short, but never an update or a save.
"""

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, Self

# A further Ctrl-C, this long after the first signal, raises KeyboardInterrupt at once.
PATIENCE_SECONDS = 5.0


class Reason(Enum):
    """Why a run ended. The values of the early ends follow "Stopped by" in messages."""

    FINISHED = "finished"
    CALLBACK = "the callback"
    TIME_LIMIT = "the time limit"
    SIGINT = "Ctrl-C"
    SIGTERM = "SIGTERM"


SIGNALS = (Reason.SIGINT, Reason.SIGTERM)


class Stop(BaseException):
    """The signal to abandon the present work, raised by a `Stopper`.

    It is not an Exception, so that a simulator's own `except Exception` lets it through.
    """

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Stopper:
    """A context manager that turns Ctrl-C, SIGTERM and a time limit into a request to stop.

    A request sets `reason`. It raises `Stop` only in `check` or inside `interruptible`. The time
    limit fires somewhat before `max_time` seconds have passed, to leave time for a save.
    """

    def __init__(self, max_time: float | None) -> None:
        self.reason: Reason | None = None
        self._timer_has_signalled = False
        self._first_signal_at: float | None = None
        self._raises_on: set[Reason] = set()
        self._previous_handlers: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None
        if max_time is not None:
            time_to_save = min(max(0.02 * max_time, 2.5), 60.0, max_time / 2)
            wait = min(max_time - time_to_save, threading.TIMEOUT_MAX)
            self._timer = threading.Timer(wait, self._on_time_limit)
            self._timer.daemon = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)
        if self._timer:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def signal_or(self, reason: Reason) -> Reason:
        """Return the signal that came, or else `reason`, so that a late signal is not lost.

        A signal may arrive during the last update, after which nothing checks for one.
        """
        return self.reason if self.reason in SIGNALS else reason

    def check(self) -> None:
        """Raise Stop if a stop was requested. This is for work that may end only at set points."""
        if self.reason is not None:
            raise Stop(self.reason)

    @contextmanager
    def interruptible(self, *, by_time_limit: bool = True) -> Iterator[None]:
        """Let a request to stop raise Stop at any point within the block."""
        try:
            self._raises_on = set(Reason) if by_time_limit else set(Reason) - {Reason.TIME_LIMIT}
            self._raise_if_interruptible()
            yield
        finally:
            self._raises_on = set()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Within an `interruptible` block, delay any Stop until this inner block has finished."""
        reasons, self._raises_on = self._raises_on, set()
        yield
        self._raises_on = reasons
        self._raise_if_interruptible()

    def _raise_if_interruptible(self) -> None:
        if self.reason is not None and self.reason in self._raises_on:
            self._raises_on = set()  # only once, so that clean-up is not cut short
            raise Stop(self.reason)

    def _on_signal(self, number: int, _: object) -> None:
        """Handle SIGINT or SIGTERM. The time limit also arrives here, as a SIGINT."""
        if self._timer_has_signalled and number == signal.SIGINT:
            self._timer_has_signalled = False
            return self._raise_if_interruptible()
        now = time.monotonic()
        self._first_signal_at = self._first_signal_at or now
        if number == signal.SIGINT and now - self._first_signal_at > PATIENCE_SECONDS:
            raise KeyboardInterrupt
        self.reason = Reason.SIGINT if number == signal.SIGINT else Reason.SIGTERM
        self._raise_if_interruptible()

    def _on_time_limit(self) -> None:
        """Request a stop from the timer's thread, and wake the main thread."""
        if self.reason is not None:
            return
        self.reason, self._timer_has_signalled = Reason.TIME_LIMIT, True
        if self._previous_handlers and hasattr(signal, "pthread_kill"):
            # A real signal also wakes a step that is asleep or waiting on a socket.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif self._previous_handlers:
            _thread.interrupt_main()
