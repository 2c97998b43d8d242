"""The errors that surestep raises on purpose, and the words that they share."""

import difflib
import logging
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

log = logging.getLogger("surestep")
# A simulator that calls sys.exit() has failed; it does not get to end the run as a success.
USER_ERRORS = (Exception, SystemExit)


class SurestepError(Exception):
    """The base of every error that surestep raises on purpose."""

    exit_status = 1
    # Text, because a traceback object cannot leave a worker process.
    user_traceback: str | None = None

    def caused_by(self, error: BaseException) -> Self:
        """Keep the traceback of an exception in the user's own code."""
        self.__cause__ = error
        self.user_traceback = "".join(traceback.format_exception(error))
        return self


class InputError(SurestepError, ValueError):
    """A setting, a name or a file that cannot be used."""

    exit_status = 2


class EnvError(SurestepError):
    """An environment raised, hung, died, or returned something unusable."""

    # If it ended a training run: the agent after its last update.
    agent: Any = None


class StorageError(SurestepError):
    """A file could not be written."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended training. `agent` is the agent after its last update."""

    def __init__(self, message: str, agent: Any = None) -> None:
        super().__init__(message)
        self.agent = agent


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or nothing if none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def missing_extra(purpose: str, extra: str) -> InputError:
    return InputError(f'{purpose} needs the {extra} extra: pip install "surestep[{extra}]"')


def as_path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a path; got {brief(value)}.")
    return Path(value).expanduser()


def brief(value: object, limit: int = 80) -> str:
    """A value's repr, short enough for a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def printable(value: object) -> str:
    """A file's name may be in no encoding."""
    return str(value).encode(errors="replace").decode()


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
