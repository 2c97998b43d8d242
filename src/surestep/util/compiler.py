"""Compiling the few loops that NumPy cannot make fast. Only replay learners import this."""

from collections.abc import Callable
from typing import Any

import numba

# Fused multiply-adds and no checks for division by 0, so that loops vectorise. NaN keeps its sense.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:  # no folder for its cache can be written
        return numba.njit(function, **_OPTIONS)
