"""The `surestep` command. It imports nothing heavy until a subcommand runs."""

import os
import sys
import traceback
from collections.abc import Sequence

from surestep.cli import commands
from surestep.cli.parser import parse
from surestep.errors import SurestepError
from surestep.util.machine import one_thread_environment


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's own, and return the exit status.

    An error that surestep raises on purpose is printed without surestep's traceback, unless --debug
    is given.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    debug = "--debug" in arguments
    if "numpy" not in sys.modules:
        os.environ.update(one_thread_environment())  # saves starting threads that go unused
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # `module:callable` is found as `python -m surestep` finds it
    try:
        flags = parse(arguments)  # may run a user's algorithm file, for its flags
        flags.pop("debug", None)
        return commands.COMMANDS[flags.pop("command")](flags)
    except SurestepError as error:
        if debug:
            traceback.print_exc()
        if error.user_traceback and not (debug and error.__cause__):
            print(error.user_traceback, file=sys.stderr)
        print(f"surestep: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        print(f"surestep: {str(interrupt) or 'Interrupted.'}", file=sys.stderr)
        return commands.INTERRUPTED
