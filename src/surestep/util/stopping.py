"""Stopping on Ctrl-C, on a signal from a scheduler or a closed terminal, or at the time limit.

A stop may cut a rollout short, but never an update or a save.
"""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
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
    SIGHUP = "SIGHUP"
    SIGUSR1 = "SIGUSR1"
    SIGUSR2 = "SIGUSR2"
    SIGXCPU = "SIGXCPU"


# The signals that ask for a stop, as far as this system has them.
STOP_SIGNALS = {getattr(signal, each.name): each for each in Reason if hasattr(signal, each.name)}
SIGNALS = tuple(STOP_SIGNALS.values())
# Each handler of ours that is in force -> what a plain script would have in its place.
_replaced: dict[Callable[..., Any], dict[signal.Signals, Any]] = {}
_blocked = threading.local()


def take_over(handler: Callable[..., Any]) -> dict[signal.Signals, Any]:
    """Give the stop signals to a handler, and return the handlers that they had.

    Apart from SIGINT and SIGTERM, a signal is left alone if the user ignores it, as nohup does, or
    has another use for it. A forked child gets the earlier handlers back.
    """
    taken = [
        number
        for number in STOP_SIGNALS
        if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL
    ]
    _replaced[handler] = {x: signal.signal(x, handler) or signal.SIG_DFL for x in taken}
    return _replaced[handler]


def give_back(handler: Callable[..., Any]) -> None:
    """Undo `take_over`, except where a simulator has set a handler of its own since."""
    for number, previous in _replaced.pop(handler, {}).items():
        if signal.getsignal(number) == handler:
            signal.signal(number, previous)


def _before_fork() -> None:
    """Hold the signals back, since one that reaches a new child too early would be lost."""
    _blocked.before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if _replaced else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _blocked.before)


def _in_the_child() -> None:
    for handler in reversed(list(_replaced)):
        give_back(handler)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_the_child
    )


class Stop(BaseException):
    """The signal to abandon the present work, raised by a `Stopper`.

    It is not an Exception, so that a simulator's own `except Exception` lets it through.
    """

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


class Stopper:
    """A context manager that turns the stop signals and a time limit into a request to stop.

    A request sets `reason`. It raises `Stop` only in `check` or inside `interruptible`. The time
    limit fires somewhat before `max_time` seconds have passed, to leave time for a save. If the
    user has a handler for the signal that came, it is called as the block ends.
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
            self._previous_handlers = take_over(self._on_signal)
        if self._timer:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        give_back(self._on_signal)
        for number, handler in self._previous_handlers.items():
            is_users = callable(handler) and handler is not signal.default_int_handler
            if is_users and STOP_SIGNALS[number] is self.reason:
                handler(number, None)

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
        """Handle a stop signal. The time limit also arrives here, as a SIGINT."""
        if self._timer_has_signalled and number == signal.SIGINT:
            self._timer_has_signalled = False
            return self._raise_if_interruptible()
        now = time.monotonic()
        self._first_signal_at = self._first_signal_at or now
        if number == signal.SIGINT and now - self._first_signal_at > PATIENCE_SECONDS:
            raise KeyboardInterrupt
        self.reason = STOP_SIGNALS[number]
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
