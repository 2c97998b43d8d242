"""Keeping stdout for results."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Whatever a simulator prints meanwhile: from Python, from native code, or in a worker."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        os.dup2(results, 1)
        os.close(results)
