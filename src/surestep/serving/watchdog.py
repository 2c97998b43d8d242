"""A process that ends the launched simulators when the server has gone, even by `kill -9`.

It runs as a script, with the standard library alone. Each line of its input is the id of a process
group to watch, or that id negated, to forget the group. The input ends when the server does. Its
arguments are temporary folders to remove at the end.
"""

import os
import shutil
import signal
import sys
import time

SECONDS_TO_END = 5.0


def main() -> None:
    """Track the groups until the input ends, then send them SIGTERM and, if need be, SIGKILL."""
    # A scheduler signals every process of a job, and this one has to be the last.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    groups: set[int] = set()
    for line in sys.stdin:
        groups = groups | {int(line)} if int(line) > 0 else groups - {-int(line)}
    # SIGTERM first, so that mpirun or srun can end what they started elsewhere.
    groups = {group for group in groups if signal_group(group, signal.SIGTERM)}
    deadline = time.monotonic() + SECONDS_TO_END
    while groups and time.monotonic() < deadline:
        time.sleep(0.02)
        groups = {group for group in groups if signal_group(group, 0)}
    for group in groups:
        signal_group(group, signal.SIGKILL)
    for scratch in sys.argv[1:]:
        shutil.rmtree(scratch, ignore_errors=True)


def signal_group(group: int, number: int) -> bool:
    """Send a signal to a process group, and return whether any process was left to get it."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main()
