"""Compiling the few loops that NumPy cannot make fast, by Numba."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, update_wrapper
from pathlib import Path
from typing import Any

from surestep.errors import log

# Fused multiply-adds and no checks for division by 0, so that loops vectorise. NaN keeps its sense.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy", "nogil": True}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a module-level function for compiling.

    Numba takes half a second to load, so it is loaded only when such a function is first called.
    A kernel may call the kernels of its own folder, since a change to any of them renews its cache.
    """
    return update_wrapper(_Kernel(function, _OPTIONS), function)


def vectorized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function as `compiled` does, and let its sums be taken in SIMD lanes.

    The order of a sum then depends on the CPU, but is the same in every run on it.
    """
    options = _OPTIONS | {"fastmath": {"contract", "reassoc"}}
    return update_wrapper(_Kernel(function, options), function)


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that emits LLVM instructions for its file's kernels, as Numba's does."""
    return update_wrapper(_Intrinsic(function, {}), function)


def simd_floats() -> int:
    """Return how many float32 numbers to treat as one register, on the CPU that is compiled for."""
    from numba.core.registry import cpu_target

    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return 16 if "+avx512f" in features else 8


class _Kernel:
    """Stands in for a function until its module's kernels are compiled."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options

    def __call__(self, *arguments: Any) -> Any:
        return self._ready(*arguments)

    @cached_property
    def _ready(self) -> Callable[..., Any]:
        # Numba can follow a call from one kernel to another only if both are its own objects.
        namespace = self._function.__globals__
        ready = {
            name: value._dispatcher if value._function.__globals__ is namespace else value._ready
            for name, value in list(namespace.items())
            if isinstance(value, _Kernel)
        }
        namespace.update(ready)  # all at once, or another thread could compile against half of them
        return self._dispatcher

    @cached_property
    def _dispatcher(self) -> Callable[..., Any]:
        import numba

        # Numba names a cache after the function, and renews it only if that one file has changed.
        folder = Path(self._function.__code__.co_filename).parent
        self._function.__qualname__ = self._function.__name__ + _checksum(folder)
        try:
            dispatcher: Any = numba.njit(self._function, cache=True, **self._options)
        except RuntimeError:  # no folder for the cache can be written
            return numba.njit(self._function, **self._options)
        dispatcher._cache = _OptionalCache(dispatcher._cache)
        return dispatcher


class _OptionalCache:
    """Numba's cache of one kernel, whose failures cost only the time of compiling again."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return self._cache.load_overload(*arguments)
        except Exception:  # a damaged pickle may raise anything
            with suppress(OSError):
                self._cache.flush()  # so that the next save replaces it
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            self._cache.save_overload(*arguments)
        except Exception as error:
            _tell_of_cache(getattr(error, "strerror", None) or type(error).__name__)


@cache
def _tell_of_cache(reason: str) -> None:
    log.warning(
        f"Compiled code cannot be cached ({reason}), so each run compiles it again. The variable "
        "NUMBA_CACHE_DIR names another folder."
    )


class _Intrinsic(_Kernel):
    """Stands in for a function that emits LLVM instructions, until Numba is loaded."""

    @cached_property
    def _dispatcher(self) -> Callable[..., Any]:
        from numba import extending

        return extending.intrinsic(self._function)


@cache
def _checksum(folder: Path) -> str:
    """Return a suffix that changes with any Python file of the folder."""
    return f"_{zlib.crc32(b''.join(map(Path.read_bytes, sorted(folder.glob('*.py'))))):08x}"
