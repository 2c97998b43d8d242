"""Ctrl-C, SIGTERM and the time limit: they cut a rollout short, but never an update or a save."""

import _thread
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, Self

# A repeated Ctrl-C this long after the first one no longer waits.
PATIENCE_SECONDS = 5.0


class Reason(Enum):
    FINISHED = "finished"
    CALLBACK = "the callback"
    TIME_LIMIT = "the time limit"
    SIGINT = "Ctrl-C"
    SIGTERM = "SIGTERM"


SIGNALS = (Reason.SIGINT, Reason.SIGTERM)


class Stop(BaseException):
    """Not an Exception, so that a simulator's own `except Exception` lets it through."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Stopper:
    def __init__(self, max_time: float | None) -> None:
        self.reason: Reason | None = None
        self._timer_has_signalled = False
        self._asked_at: float | None = None
        self._interrupts: set[Reason] = set()
        self._previous: dict[signal.Signals, Any] = {}
        self._timer: threading.Timer | None = None
        if max_time is not None:
            time_to_save = min(max(0.02 * max_time, 2.5), 60.0, max_time / 2)
            wait = min(max_time - time_to_save, threading.TIMEOUT_MAX)
            self._timer = threading.Timer(wait, self._on_time_limit)
            self._timer.daemon = True

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._on_signal)
        if self._timer:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def signal_or(self, reason: Reason) -> Reason:
        """A signal that came during the last update is not swallowed."""
        return self.reason if self.reason in SIGNALS else reason

    def check(self) -> None:
        """For work that is dropped only where it says so."""
        if self.reason is not None:
            raise Stop(self.reason)

    @contextmanager
    def interruptible(self, *, by_time_limit: bool = True) -> Iterator[None]:
        """Work that may be dropped at any point, by raising Stop."""
        try:
            self._interrupts = set(Reason) - (set() if by_time_limit else {Reason.TIME_LIMIT})
            self._interrupt()
            yield
        finally:
            self._interrupts = set()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Work within interruptible work that has to be finished."""
        interrupts, self._interrupts = self._interrupts, set()
        yield
        self._interrupts = interrupts
        self._interrupt()

    def _interrupt(self) -> None:
        if self.reason is not None and self.reason in self._interrupts:
            self._interrupts = set()  # once: cleaning up must not be cut short in turn
            raise Stop(self.reason)

    def _on_signal(self, number: int, _: object) -> None:
        if self._timer_has_signalled and number == signal.SIGINT:
            self._timer_has_signalled = False
            return self._interrupt()
        now = time.monotonic()
        self._asked_at = self._asked_at or now
        if number == signal.SIGINT and now - self._asked_at > PATIENCE_SECONDS:
            raise KeyboardInterrupt
        self.reason = Reason.SIGINT if number == signal.SIGINT else Reason.SIGTERM
        self._interrupt()

    def _on_time_limit(self) -> None:
        if self.reason is not None:
            return
        self.reason, self._timer_has_signalled = Reason.TIME_LIMIT, True
        if self._previous and hasattr(signal, "pthread_kill"):
            # A real signal also wakes a step that is asleep or waiting on a socket.
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        elif self._previous:
            _thread.interrupt_main()
