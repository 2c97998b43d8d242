"""Watching the calls of a function of Python's own, such as `open`, for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

Hook = Callable[..., None]
_lock = threading.Lock()
_intercepted: dict[tuple[ModuleType, str], tuple[Any, list[Hook]]] = {}


@contextmanager
def intercepting(module: ModuleType, name: str, hook: Hook) -> Iterator[None]:
    """Call `hook` with the arguments of each call of a module's function, before that runs.

    Blocks may overlap in any order, as those of two threads do. The newest hook comes first.
    """
    with _lock:
        function, hooks = _intercepted.setdefault((module, name), (getattr(module, name), []))

        def call(*arguments: Any, **keywords: Any) -> Any:
            for each in hooks[::-1]:
                each(*arguments, **keywords)
            return function(*arguments, **keywords)

        hooks.append(hook)
        setattr(module, name, call)
    try:
        yield
    finally:
        with _lock:
            hooks.remove(hook)
            if not hooks:
                setattr(module, name, _intercepted.pop((module, name))[0])
