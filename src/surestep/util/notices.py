"""Notices: warnings about an environment or a setting, which `check` and `train` both give.

Any code may call `notify`, as often as it sees the cause. A run says each notice once, a worker
sends its notices to its parent, and `check` lists them among its findings.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from surestep.errors import log


class Notice(NamedTuple):
    """A warning. `name` is that of the finding which `check` makes of it."""

    name: str
    text: str


def _log(notice: Notice) -> None:
    log.warning(notice.text)


_listener: ContextVar[Callable[[Notice], None]] = ContextVar("listener", default=_log)


def notify(name: str, text: str) -> None:
    """Give a notice. By default, it is logged as a warning."""
    _listener.get()(Notice(name, text))


@contextmanager
def said_once() -> Iterator[None]:
    """Drop each notice within the block that repeats an earlier one."""
    outer, said = _listener.get(), set()

    def listen(notice: Notice) -> None:
        if notice not in said:
            said.add(notice)
            outer(notice)

    with _listening(listen):
        yield


@contextmanager
def collected() -> Iterator[list[Notice]]:
    """Yield a list that gets the block's notices, in place of the log."""
    notices: list[Notice] = []
    with _listening(notices.append), said_once():
        yield notices


@contextmanager
def _listening(listener: Callable[[Notice], None]) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
