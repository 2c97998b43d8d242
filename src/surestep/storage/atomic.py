"""Atomic writes: a crash or a full disk leaves the old file whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from surestep.errors import StorageError

PARTIAL_FILES = ".*.surestep-partial"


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
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError within the block into a StorageError that names the file."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
