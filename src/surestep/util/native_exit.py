"""Catching a simulator that ends the whole process, as C's `exit` and Fortran's `STOP` do.

No exception is raised then, so the process would end in silence, and often with status 0.
"""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from surestep.util.intercepting import intercepting

FAILURE = 1
CAUSE = "The simulator ended the process, as C's exit() or Fortran's STOP does."
_real_exit = os._exit
_has_explained = False  # blocks may be nested, and the innermost knows most


@contextmanager
def failing_on_exit(last_words: Callable[[], str] = str) -> Iterator[None]:
    """Turn an exit within the block into a message and a status of 1.

    `last_words` may save what can be saved, and returns the rest of the message. C's `_exit` runs
    no handler, and so cannot be caught.
    """
    process, is_armed = os.getpid(), True

    def explain() -> None:
        global _has_explained
        if not _has_explained:
            _has_explained = True
            with suppress(Exception):
                print(f"surestep: {CAUSE}", file=sys.stderr, flush=True)
            with suppress(Exception):
                print(last_words(), file=sys.stderr, flush=True)

    def on_python_exit(status: int) -> None:
        if is_armed and os.getpid() == process:  # a fork is free to exit
            explain()
            _real_exit(status % 256 or FAILURE)

    def on_c_exit(_: object) -> None:
        if is_armed and os.getpid() == process:
            explain()
            # A second exit runs the other handlers, which write out Fortran's files.
            ctypes.CDLL(None).exit(FAILURE)

    def disarm() -> None:
        nonlocal is_armed
        is_armed = False
        stack.close()

    with ExitStack() as stack:
        stack.enter_context(intercepting(os, "_exit", on_python_exit))
        if sys.platform != "win32":
            stack.enter_context(_at_c_exit(on_c_exit))
        # A daemon thread may still be in the block when the script ends, and C must not call into
        # an interpreter that has shut down.
        stack.callback(atexit.unregister, atexit.register(disarm))
        try:
            yield
        finally:
            disarm()


@contextmanager
def _at_c_exit(handler: Callable[[object], None]) -> Iterator[None]:
    """Have C's `exit` and `quick_exit` call the handler. The block's end calls and removes it."""
    libraries = ctypes.CDLL(None)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(handler)
    key = ctypes.cast(function, ctypes.c_void_p)
    libraries["__cxa_atexit"](function, None, key)
    with suppress(AttributeError):  # only glibc has it
        libraries["__cxa_at_quick_exit"](function, key)
    try:
        yield
    finally:
        libraries["__cxa_finalize"](key)
