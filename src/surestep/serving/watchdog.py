"""Ends the launched simulators when the server has gone, even by `kill -9`.

It runs as a script, with the standard library alone. Each line of its input is the id of a
process group to watch, or negated, to forget. That input ends when the server does.
"""

import os
import shutil
import signal
import sys
import time

SECONDS_TO_END = 5.0


def signalled(group: int, number: int) -> bool:
    """Whether any process was left to get the signal."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def main() -> None:
    # A scheduler signals every process of a job, and this one has to be the last.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        groups = groups | {int(line)} if int(line) > 0 else groups - {-int(line)}
    # SIGTERM first, so that mpirun or srun can end what they started elsewhere.
    groups = {group for group in groups if signalled(group, signal.SIGTERM)}
    deadline = time.monotonic() + SECONDS_TO_END
    while groups and time.monotonic() < deadline:
        time.sleep(0.02)
        groups = {group for group in groups if signalled(group, 0)}
    for group in groups:
        signalled(group, signal.SIGKILL)
    for scratch in sys.argv[1:]:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
