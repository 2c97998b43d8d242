"""The `surestep` command. It imports nothing heavy until a subcommand runs."""

import faulthandler
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from surestep.cli import commands
from surestep.cli.parser import parse
from surestep.errors import SurestepError, refusal_of
from surestep.spelling import on_the_command_line
from surestep.util.machine import environ_defaults, one_thread_environment
from surestep.util.native_exit import failing_on_exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return the exit status.

    An error that surestep raises on purpose is printed without surestep's traceback, unless --debug
    is given.
    """
    if arguments is None:
        with suppress(OSError, ValueError, RuntimeError):  # there may be no stderr
            faulthandler.enable()  # a simulator that crashes then says where
    with on_the_command_line(), failing_on_exit():
        status = _status_of(sys.argv[1:] if arguments is None else arguments)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # a closed terminal would otherwise change the status as Python exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status


def _status_of(arguments: Sequence[str]) -> int:
    debug = "--debug" in arguments
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `module:callable` is found as `python -m surestep` finds it
    try:
        flags = parse(arguments)  # may run a user's algorithm file, for its flags
        flags.pop("debug", None)
        with _explaining_refusals():
            with environ_defaults(one_thread_environment()):
                importlib.import_module("numpy")  # saves starting threads that go unused
            return commands.COMMANDS[flags.pop("command")](flags)
    except SurestepError as error:
        if debug:
            traceback.print_exc()
        if error.user_traceback and not (debug and error.__cause__):
            _say(error.user_traceback)
        _say(f"surestep: {error}")
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        _say(f"surestep: {str(interrupt) or 'Interrupted.'}")
        return commands.INTERRUPTED


@contextmanager
def _explaining_refusals() -> Iterator[None]:
    """Turn what the system refuses, and an exit by the user's own code, into a message."""
    try:
        yield
    except SystemExit as error:
        raise SurestepError(f"Your code called sys.exit({error.code!r}).").caused_by(
            error
        ) from error
    except (OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "start new thread" not in str(error):
            raise
        raise refusal_of(error) from error


def _say(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr)
