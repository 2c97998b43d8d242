"""Connect to a Ray cluster for the length of a run, and leave this process as it was found."""

import importlib.util
import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from surestep.errors import InputError, brief, missing_extra, summary

SECONDS_TO_CONNECT = 10.0
_HOST_AND_PORT = re.compile(r"(?:ray://)?\[?([^/\s]+?)\]?:([0-9]{1,5})")
# Environment variables for a cluster that surestep starts. Without the second one, Ray listens on
# every interface, and asks the system for the route to a public address.
_LOCAL_ENVIRON = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def joined(address: str) -> Iterator[Any]:
    """Connect to a Ray cluster, yield the module `ray`, and disconnect afterwards.

    `address` is HOST:PORT, "auto" for a cluster that Ray finds, or "local" to start one here. If
    the caller has already connected to Ray, that connection is used and left open.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield sys.modules["ray"]
        return
    if not importlib.util.find_spec("ray"):
        raise missing_extra("--ray", "ray")
    if address not in ("auto", "local"):
        _check_reachable(address)
    with _environ_defaults(_LOCAL_ENVIRON if address == "local" else {}):
        import ray

        try:
            _connect(ray, address)
            yield ray
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    """Call `ray.init`, and keep this process's SIGTERM handler, which Ray would replace."""
    handler = signal.getsignal(signal.SIGTERM)
    options = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level="ERROR", **options)
    except Exception as error:
        raise InputError(
            f"Cannot join the Ray cluster {address} ({summary(error)[:500]})\n"
            "Start one by `ray start --head`, or pass --ray local."
        ) from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's own handler would exit without saving


def _check_reachable(address: str) -> None:
    """Raise InputError if nothing listens at HOST:PORT, where Ray would retry for many minutes."""
    parts = _HOST_AND_PORT.fullmatch(address)
    if not parts or int(parts[2]) > 65_535:
        raise InputError(f"ray must be HOST:PORT, auto, local or off; got {brief(address)}.")
    try:
        socket.create_connection((parts[1], int(parts[2])), SECONDS_TO_CONNECT).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Pass its current address as --ray, "
            "or --ray off for this machine's own workers."
        ) from None


@contextmanager
def _environ_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Set the environment variables that are not set yet, and remove them again afterwards."""
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
