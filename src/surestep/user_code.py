"""Loading what a user names as package.module:name or path/file.py:name."""

import hashlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from surestep.errors import (
    USER_ERRORS,
    EnvError,
    InputError,
    SurestepError,
    brief,
    missing_extra,
    nearest,
    summary,
)

_loaded_files: dict[tuple[Path, int], ModuleType] = {}
moved_folders: dict[Path, Path] = {}  # on a node of a cluster, to their copies there
_pickling = threading.Lock()


def anchored(name: Any) -> Any:
    """A name with its file's path made absolute, so that it holds in any working folder."""
    if not isinstance(name, str):
        return name
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else name


def file_of(name: Any) -> Path | None:
    source = name.rpartition(":")[0] if isinstance(name, str) else ""
    return _path(source) if source.endswith(".py") else None


def loaded_files() -> list[Path]:
    return [path for path, _ in _loaded_files]


def load_callable(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(
            f"{brief(name)} names no callable. Write file.py:name or package.module:name."
        )
    found: Any = load_module(source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise InputError(f"{source} has no {brief(attribute)}.{nearest(part, public)}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{name} must be a function or a class; it is {brief(found)}.")
    return found


def load_module(source: str) -> ModuleType:
    is_file = source.endswith(".py")
    if is_file and not _path(source).is_file():
        raise InputError(f"There is no file {source}.")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{brief(source)} is neither a module's name nor a .py file.")
    try:
        return _load_file(_path(source)) if is_file else importlib.import_module(source)
    except USER_ERRORS as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "pettingzoo":
            raise missing_extra(source, "pettingzoo") from None
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {source} on Python's path.") from None
        failure = f"Importing {source} raised {summary(error)}"
        if isinstance(error, SystemExit | SurestepError):
            failure += '\nPut its script code under `if __name__ == "__main__":`.'
        raise EnvError(failure).caused_by(error) from error


def pickled(value: Any) -> bytes:
    """For another process, which could not import what a named file defines."""
    import cloudpickle

    modules = {module.__name__: module for module in _loaded_files.values()}.values()
    with _pickling:
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            return cloudpickle.dumps(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _path(source: str) -> Path:
    path = Path(source).expanduser()
    return (moved_folders.get(path.parent, path.parent) / path.name).resolve()


def _load_file(path: Path) -> ModuleType:
    version = path, path.stat().st_mtime_ns
    if version not in _loaded_files:
        # Two users' env.py must not share a name, nor shadow a real module.
        name = f"surestep_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # it may import its neighbours
        spec.loader.exec_module(module)
        _loaded_files[version] = module
    return _loaded_files[version]
