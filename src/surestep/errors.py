"""The errors that surestep raises on purpose, its logger, and helpers that word error messages."""

import difflib
import errno
import logging
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from surestep.spelling import spelled


def _respell(record: logging.LogRecord) -> bool:
    record.msg, record.args = spelled(record.getMessage()), ()
    return True


log = logging.getLogger("surestep")
log.addFilter(_respell)
# A simulator that calls sys.exit() has failed; it does not get to end the run as a success.
USER_ERRORS = (Exception, SystemExit)


class SurestepError(Exception):
    """The base of every error that surestep raises on purpose.

    Attributes:
        user_traceback: The traceback of your own code as text, if that code raised the cause. It is
            there for an error in a worker process too.
    """

    exit_status = 1
    # Text, because a traceback object cannot leave a worker process.
    user_traceback: str | None = None

    def __str__(self) -> str:
        return spelled(super().__str__(), self.user_traceback or "")

    def caused_by(self, error: BaseException) -> Self:
        """Record the exception that the user's own code raised, with its traceback; return self."""
        self.__cause__ = error
        self.user_traceback = "".join(traceback.format_exception(error))
        return self


class InputError(SurestepError, ValueError):
    """A setting, a name or a file that the user gave cannot be used."""

    exit_status = 2


class EnvError(SurestepError):
    """An environment raised, hung, died, or returned something unusable.

    Attributes:
        agent: The agent after its last update, if the error ended a training run.
    """

    agent: Any = None


class NotMade(EnvError):
    """Making an environment raised. `has_company` says that another one was made before it."""

    has_company = False

    def in_company(self) -> Self:
        """Add that another instance was made, and what to do if only so many can exist."""
        if not self.has_company:
            self.has_company = True
            self.args = (
                f"{self.args[0]}\nAnother instance could be made. If only one can exist at a time, "
                "pass --envs 1. If each needs a port or a folder of its own, a parameter env_index "
                "of your class receives its number.",
            )
        return self


class StorageError(SurestepError):
    """A file could not be written."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or another signal ended training, after the run was saved.

    It is a `KeyboardInterrupt`, so a loop over several runs stops too.

    Args:
        message: What stopped the run.
        agent: The agent after its last update, or None if there was none yet. It is an attribute.
    """

    def __init__(self, message: str, agent: Any = None) -> None:
        super().__init__(message)
        self.agent = agent


def nearest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known name, or "" if no name is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower()[:200], by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def missing_extra(purpose: str, extra: str) -> InputError:
    """Return the error that tells the user which extra to install for `purpose`."""
    return InputError(f'{purpose} needs the {extra} extra: pip install "surestep[{extra}]"')


def refusal_of(error: BaseException) -> SurestepError:
    """Return the error for a resource that the system refused, with the limit to raise."""
    limit = {errno.EMFILE: "ulimit -n", errno.EAGAIN: "ulimit -u"}.get(getattr(error, "errno", 0))
    cure = f" Raise `{limit}`, or lower --workers." if limit else ""
    return SurestepError(f"The system refused: {summary(error).rstrip(': .')}.{cure}")


def as_path(value: object, name: str) -> Path:
    """Return `value` as a path with ~ expanded, or raise an InputError that calls it `name`."""
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a path; got {brief(value)}.")
    return Path(value).expanduser()


def brief(value: object, limit: int = 80) -> str:
    """Return a value's repr on one line, cut to `limit` characters for use in a message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def printable(value: object) -> str:
    """Return `value` as text that can be printed, even a file name with undecodable bytes."""
    return str(value).encode(errors="replace").decode()


def summary(error: BaseException) -> str:
    """Return an exception's type and message, as in the last line of a traceback."""
    return f"{type(error).__name__}: {error}"
