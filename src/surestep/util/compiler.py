"""Compiling the few loops that NumPy cannot make fast, by Numba."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any

# Fused multiply-adds and no checks for division by 0, so that loops vectorise. NaN keeps its sense.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a module-level function for compiling.

    Numba takes half a second to load, so it is loaded only when such a function is first called.
    Compiled code is cached for each file, so a kernel should call only kernels of its own file.
    """
    return update_wrapper(_Kernel(function), function)


class _Kernel:
    """Stands in for a function until its module's kernels are compiled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._ready(*arguments)

    @cached_property
    def _ready(self) -> Callable[..., Any]:
        # Numba can follow a call from one kernel to another only if both are its own objects.
        namespace = self._function.__globals__
        for name, value in list(namespace.items()):
            if isinstance(value, _Kernel) and value._function.__globals__ is namespace:
                namespace[name] = value._dispatcher
        return self._dispatcher

    @cached_property
    def _dispatcher(self) -> Callable[..., Any]:
        import numba

        try:
            return numba.njit(self._function, cache=True, **_OPTIONS)
        except RuntimeError:  # no folder for the cache can be written
            return numba.njit(self._function, **_OPTIONS)
