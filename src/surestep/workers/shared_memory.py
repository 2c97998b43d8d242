"""Memory shared with worker processes that nothing outlives, not even after `kill -9`.

The standard library's SharedMemory has a name in the file system, and a further process to
remove it. This has neither.
"""

import mmap
import os
import sys
import tempfile
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    """What any process that inherited the block needs to map it."""

    handle: int | str
    size: int

    def map(self) -> mmap.mmap:
        if sys.platform == "win32":
            return mmap.mmap(-1, self.size, tagname=str(self.handle))
        return mmap.mmap(int(self.handle), self.size)


class SharedBlock:
    def __init__(self) -> None:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            self._file = open(os.memfd_create("surestep"), "r+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self._size = 0

    def region(self, size: int) -> Region:
        """That many bytes, which may hold what an earlier region left."""
        if sys.platform == "win32":
            return Region(f"surestep-{uuid.uuid4().hex}", size)
        if size > self._size:  # never shrunk: reading an older mapping past the end is a crash
            self._file.truncate(size)
            self._size = size
        return Region(self.descriptor, size)

    def close(self) -> None:
        self._file.close()
