"""The package in which a user's file.py is imported, under a name that spells out its path.

So two files called env.py cannot collide, and a process that a simulator spawns can import the
module by its name alone, as pickle does.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # makes this module a package


def load(path: Path) -> ModuleType:
    """Run the file at an absolute path as a new module."""
    name = f"{__name__}.x{bytes(path).hex()}"
    sys.modules.pop(name, None)
    return importlib.import_module(name)


class _Finder(MetaPathFinder):
    """Finds the file whose path a module's name spells out."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}.x"):
            return None
        file = os.fsdecode(bytes.fromhex(name.removeprefix(f"{__name__}.x")))
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Loader(SourceFileLoader):
    """Runs a user's file so that it can import its neighbours."""

    def exec_module(self, module: ModuleType) -> None:
        """Run the file with its folder first on the path, as a script's is.

        Afterwards the folder comes last, so that its files hide nothing that surestep imports.
        """
        folder = os.path.dirname(self.path)
        # The environment states in a checkpoint may name the module so.
        digest = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:12]
        sys.modules[f"surestep_user_{digest}"] = module
        if folder not in sys.path:
            sys.path.append(folder)
        sys.path.insert(0, folder)
        try:
            super().exec_module(module)
        finally:
            if sys.path.count(folder) > 1:
                sys.path.remove(folder)


sys.meta_path.append(_Finder())
