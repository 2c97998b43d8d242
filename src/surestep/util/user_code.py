"""Loading a user's code, and sending it to other processes and machines.

A user names code as package.module:name or path/file.py:name.
"""

import importlib
import importlib.util
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from surestep import user_files
from surestep.errors import (
    USER_ERRORS,
    EnvError,
    InputError,
    SurestepError,
    brief,
    log,
    missing_extra,
    nearest,
    summary,
)

_loaded_files: dict[tuple[Path, int], ModuleType] = {}
# On a cluster's node: each folder of the user's code -> the folder where it was unpacked.
moved_folders: dict[Path, Path] = {}
_pickling_lock = threading.Lock()

MAX_FOLDER_BYTES = 32 * 2**20


def load_callable(name: str) -> Callable[..., Any]:
    """Return the function or class named by file.py:name or package.module:name."""
    if not callable(found := load_object(name)):
        raise InputError(f"{name} must be a function or a class; it is {brief(found)}.")
    return found


def parameter_names(function: Any) -> list[str]:
    """Return the names of a function's parameters, as far as they can be known."""
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return []


def names_an_object(text: str) -> bool:
    """Return whether a text has the form file.py:name or package.module:name, or is such a file."""
    return bool(re.fullmatch(r".*\.py(:[\w.]*)?|[\w.]{2,}:[\w.]+", text))


def load_object(name: str) -> Any:
    """Return whatever file.py:name or package.module:name names."""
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
    return found


def load_module(source: str) -> ModuleType:
    """Import a module by its name or its .py file. A failure raises a SurestepError."""
    is_file = source.endswith(".py")
    if is_file and not _resolve_path(source).is_file():
        raise InputError(f"There is no file {source}.")
    if not is_file and not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{brief(source)} is neither a module's name nor a .py file.")
    try:
        return _load_file(_resolve_path(source)) if is_file else importlib.import_module(source)
    except USER_ERRORS as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "pettingzoo":
            raise missing_extra(source, "pettingzoo") from None
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {source} on Python's path.") from None
        failure = f"Importing {source} raised {summary(error)}"
        if isinstance(error, SystemExit | SurestepError):
            failure += '\nPut its script code under `if __name__ == "__main__":`.'
        raise EnvError(failure).caused_by(error) from error


def anchored(name: Any) -> Any:
    """Return a file.py:name with its path made absolute, so that it holds in any working folder.

    Any other value is returned unchanged.
    """
    if not isinstance(name, str):
        return name
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).expanduser().resolve()}:{attribute}" if source.endswith(".py") else name


def file_of(name: Any) -> Path | None:
    """Return the path in a file.py:name, or None for any other value."""
    source = name.rpartition(":")[0] if isinstance(name, str) else ""
    return _resolve_path(source) if source.endswith(".py") else None


def loaded_files() -> list[Path]:
    """Return the paths of the user's files that this process has loaded."""
    return [path for path, _ in _loaded_files]


def pickled(value: Any) -> bytes:
    """Pickle a value for another process.

    Whatever a user's file defines is pickled by value, since that process could not import it.
    """
    import cloudpickle

    modules = {module.__name__: module for module in _loaded_files.values()}.values()
    with _pickling_lock:
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            return cloudpickle.dumps(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


@dataclass(frozen=True)
class CodeBundle:
    """A user's Python files and import path, for a machine that does not have them.

    `folders` maps each folder to the contents of its files, by their relative paths.
    """

    folders: dict[Path, dict[str, bytes]]
    import_path: list[str]
    working_folder: str

    @classmethod
    def of(cls, names: Iterable[Any]) -> "CodeBundle":
        """Bundle the user's code that is importable in this process.

        That is the code beside any file that is loaded or is in `names`, beside the running script,
        and in the working folder.
        """
        files = [*loaded_files(), *filter(None, map(file_of, names))]
        script = getattr(sys.modules["__main__"], "__file__", None)
        folders = [file.parent for file in files] + [Path.cwd()]
        if script and not Path(script).resolve().is_relative_to(Path(sys.prefix).resolve()):
            folders.append(Path(script).resolve().parent)
        contents = {folder: _read_sources(folder) for folder in dict.fromkeys(folders)}
        for file in filter(Path.is_file, files):
            contents[file.parent][file.name] = file.read_bytes()
        return cls(contents, list(map(os.path.abspath, sys.path)), os.getcwd())

    def unpack(self, scratch: Path) -> None:
        """Make the bundled code importable in this process, writing its files under `scratch`.

        A folder that this machine already has, with the same sources, is used where it is.
        """
        for number, (folder, files) in enumerate(self.folders.items()):
            if all(_has_content(folder / name, content) for name, content in files.items()):
                sys.path.append(str(folder))
                continue
            moved_folders[folder] = unpacked = scratch / str(number)
            for name, content in files.items():
                (unpacked / name).parent.mkdir(parents=True, exist_ok=True)
                (unpacked / name).write_bytes(content)
            # It goes before the original folder, which may hold older files on this machine.
            is_on_path = str(folder) in sys.path
            position = sys.path.index(str(folder)) if is_on_path else len(sys.path)
            sys.path.insert(position, str(unpacked))
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        if os.access(self.working_folder, os.X_OK):
            os.chdir(self.working_folder)


def _resolve_path(source: str) -> Path:
    """Return a file's absolute path, in the unpacked folder if the file's folder has moved."""
    path = Path(source).expanduser()
    return (moved_folders.get(path.parent, path.parent) / path.name).resolve()


def _load_file(path: Path) -> ModuleType:
    """Run a .py file as a module, unless it has been loaded and not modified since."""
    version = path, path.stat().st_mtime_ns
    if version not in _loaded_files:
        _loaded_files[version] = user_files.load(path)
    return _loaded_files[version]


def _read_sources(folder: Path) -> dict[str, bytes]:
    """Return a folder's Python files by relative path, or none if they pass MAX_FOLDER_BYTES."""
    contents, size = {}, 0
    for path in _python_files(folder, _imported_packages(folder)):
        if os.access(path, os.R_OK):
            size += path.stat().st_size
            if size > MAX_FOLDER_BYTES:
                log.warning(
                    f"{folder} has over {MAX_FOLDER_BYTES // 2**20} MiB of Python files, so they "
                    "are not sent to the nodes."
                )
                return {}
            contents[str(path.relative_to(folder))] = path.read_bytes()
    return contents


def _python_files(folder: Path, packages: set[str]) -> Iterator[Path]:
    """Yield a folder's modules and those of its packages, including the named `packages`."""
    yield from filter(Path.is_file, sorted(folder.glob("*.py")))
    for child in sorted(folder.glob("*/")):
        if child.name in packages or os.path.isfile(child / "__init__.py"):
            yield from filter(Path.is_file, sorted(child.rglob("*.py")))


def _imported_packages(folder: Path) -> set[str]:
    """Return the names of the packages that have been imported from a folder.

    A package needs no __init__.py, and then only an import tells it from any other folder.
    """
    return {
        name
        for name, module in list(sys.modules.items())
        if "." not in name
        and str(folder / name) in getattr(module, "__dict__", {}).get("__path__", ())
    }


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
