"""The lock that gives a folder one writer.

Where the file system has `flock`, the system frees the lock when its holder dies. Some cluster file
systems lack it. The holder then shows that it lives by renewing a file, which goes stale by itself.
"""

import errno
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from surestep.errors import InputError, log

LOCK, HOLDER = ".lock", ".holder"
RENEW_SECONDS, STALE_SECONDS = 2.0, 30.0
_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL


class Holder(NamedTuple):
    """The process that holds a lock, as its file names it."""

    host: str
    process: int

    @classmethod
    def this_process(cls) -> "Holder":
        return cls(socket.gethostname(), os.getpid())

    @classmethod
    def read(cls, path: Path) -> "Holder | None":
        try:
            host, process = json.loads(path.read_bytes())
            return cls(str(host), int(process))
        except (OSError, ValueError, TypeError):
            return None


@contextmanager
def locked(folder: Callable[[], Path], name: Path) -> Iterator[None]:
    """Hold the lock of a folder that may be renamed meanwhile. Messages call it `name`."""
    with ExitStack() as stack:
        record = folder() / HOLDER
        has_flock = _take_flock(folder() / LOCK, name, stack)
        if not has_flock and record.exists():
            _wait_until_stale(record, name)
            record.unlink(missing_ok=True)
        try:
            with record.open("w" if has_flock else "x") as file:
                json.dump(Holder.this_process(), file)
        except FileExistsError:
            raise _refusal(record, name) from None
        except OSError:
            if not has_flock:  # otherwise it serves only a message
                raise
        released = threading.Event()
        if not has_flock:
            threading.Thread(target=_renew, args=(folder, released), daemon=True).start()
        try:
            yield
        finally:
            released.set()
            with suppress(OSError):
                (folder() / HOLDER).unlink()


def is_held_here(folder: Path) -> bool:
    """Return whether this process is the one that a folder names as its writer."""
    return Holder.read(folder / HOLDER) == Holder.this_process()


def _take_flock(path: Path, name: Path, stack: ExitStack) -> bool:
    """Take the system's lock, or return False if this file system has none."""
    file = stack.enter_context(path.open("ab"))
    try:
        if os.name == "nt":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)  # type: ignore[attr-defined]
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a fork may keep the file open
    except (BlockingIOError, PermissionError):
        raise _refusal(path, name) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def _wait_until_stale(record: Path, name: Path) -> None:
    """Return once the holder is known to be dead, or raise once it is known to live."""
    import psutil

    holder = Holder.read(record)
    if holder and holder.host == socket.gethostname() and not psutil.pid_exists(holder.process):
        return
    with suppress(FileNotFoundError):
        renewed, deadline = record.stat().st_mtime, time.monotonic() + STALE_SECONDS
        # Two machines' clocks may differ, so only a far older file is trusted without a wait.
        if time.time() - renewed < 10 * STALE_SECONDS:
            log.warning(f"Waiting up to {STALE_SECONDS:g} s to see if {_who(record)} still runs.")
            while time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                if record.stat().st_mtime != renewed:
                    raise _refusal(record, name)
        log.warning(f"Taking over {name / HOLDER} from {_who(record)}, which has stopped.")


def _renew(folder: Callable[[], Path], released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS):
        with suppress(OSError):
            os.utime(folder() / HOLDER)


def _who(path: Path) -> str:
    holder = Holder.read(path.with_name(HOLDER))
    return f"process {holder.process} on {holder.host}" if holder else "an unknown process"


def _refusal(path: Path, name: Path) -> InputError:
    return InputError(
        f"Another process is already training in {name}: {_who(path)} holds {name / path.name}."
    )
