"""A user's Python files, for a machine that does not have them."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surestep import user_code
from surestep.errors import log

MAX_FOLDER_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Shipment:
    folders: dict[Path, dict[str, bytes]]
    import_path: list[str]
    working_folder: str

    @classmethod
    def of(cls, names: Iterable[Any]) -> "Shipment":
        """What can be imported beside the files named, the running script, and from here."""
        files = [*user_code.loaded_files(), *filter(None, map(user_code.file_of, names))]
        script = getattr(sys.modules["__main__"], "__file__", None)
        folders = [file.parent for file in files] + [Path.cwd()]
        if script and not Path(script).resolve().is_relative_to(Path(sys.prefix).resolve()):
            folders.append(Path(script).resolve().parent)
        contents = {folder: _sources(folder) for folder in dict.fromkeys(folders)}
        for file in filter(Path.is_file, files):
            contents[file.parent][file.name] = file.read_bytes()
        return cls(contents, list(map(os.path.abspath, sys.path)), os.getcwd())

    def unpack(self, scratch: Path) -> None:
        """A folder that this machine has, with the same sources, is used where it is."""
        for number, (folder, files) in enumerate(self.folders.items()):
            if all(_holds(folder / name, content) for name, content in files.items()):
                sys.path.append(str(folder))
                continue
            user_code.moved_folders[folder] = copy = scratch / str(number)
            for name, content in files.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(content)
            # In the place of the original, which may hold older files here.
            is_on_path = str(folder) in sys.path
            sys.path.insert(sys.path.index(str(folder)) if is_on_path else len(sys.path), str(copy))
        sys.path += [each for each in self.import_path if each not in sys.path]
        if os.access(self.working_folder, os.X_OK):
            os.chdir(self.working_folder)


def _sources(folder: Path) -> dict[str, bytes]:
    contents, size = {}, 0
    for path in _python_files(folder, _imported_from(folder)):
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


def _python_files(folder: Path, also: set[str]) -> Iterator[Path]:
    """Its modules, and those of its packages."""
    yield from filter(Path.is_file, sorted(folder.glob("*.py")))
    for child in sorted(folder.glob("*/")):
        if child.name in also or os.path.isfile(child / "__init__.py"):
            yield from filter(Path.is_file, sorted(child.rglob("*.py")))


def _imported_from(folder: Path) -> set[str]:
    """Packages need no __init__.py, and then only an import tells them from other folders."""
    return {
        name
        for name, module in list(sys.modules.items())
        if "." not in name
        and str(folder / name) in getattr(module, "__dict__", {}).get("__path__", ())
    }


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
