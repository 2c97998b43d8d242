"""Memory that is shared with worker processes, and that never outlives them, even after `kill -9`.

The standard library's SharedMemory has a name in the file system, and needs a further process to
remove that name. The memory here needs neither.
"""

import mmap
import os
import sys
import tempfile
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class Region:
    """A picklable reference to shared memory, for any process that inherited the block.

    `handle` is a file descriptor, or on Windows the name of a mapping. `size` is in bytes.
    """

    handle: int | str
    size: int

    def map(self) -> mmap.mmap:
        """Map the region into this process."""
        if sys.platform == "win32":
            return mmap.mmap(-1, self.size, tagname=str(self.handle))
        return mmap.mmap(int(self.handle), self.size)


class SharedBlock:
    """Shared memory that can grow, in an unnamed file whose `descriptor` the workers inherit."""

    def __init__(self) -> None:
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            self._file = open(os.memfd_create("surestep"), "r+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self._size = 0

    def region(self, size: int) -> Region:
        """Return a region of `size` bytes, which may hold what an earlier region left there."""
        if sys.platform == "win32":
            return Region(f"surestep-{uuid.uuid4().hex}", size)
        if size > self._size:  # never shrunk: reading an older mapping past the end is a crash
            self._file.truncate(size)
            self._size = size
        return Region(self.descriptor, size)

    def close(self) -> None:
        self._file.close()
