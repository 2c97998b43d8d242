"""Atomic writes: a crash or a full disk leaves the old file whole."""

import errno
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from surestep.errors import StorageError

PARTIAL_FILES = ".*.surestep-partial"
# Windows refuses to replace a file while a viewer or a virus scanner has it open.
RETRY_SECONDS = 0.01, 0.05, 0.2, 0.5, 1.0


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file's content in one step, creating its folder if necessary."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block ends without an error."""
    partial = path.parent / PARTIAL_FILES.replace("*", uuid.uuid4().hex)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                sync(file)
            _replace(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def _replace(partial: Path, path: Path) -> None:
    for seconds in RETRY_SECONDS:
        with suppress(PermissionError):
            return os.replace(partial, path)
        time.sleep(seconds)
    os.replace(partial, path)


def sync(file: BinaryIO) -> None:
    """Wait until a file is on the disk, if its file system can tell."""
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError within the block into a StorageError that names the file."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
