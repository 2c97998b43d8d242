"""Registration of the tape tasks' Gymnasium ids, without being the first to import Gymnasium."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAMESPACE = "surestep"
# Each task's class, its arguments, and the mean return at which it counts as solved.
TAPE_TASKS: dict[str, tuple[str, dict[str, int], float]] = {
    "Copy-v0": ("Copy", {}, 25),
    "RepeatCopy-v0": ("RepeatCopy", {}, 75),
    "DuplicatedInput-v0": ("DuplicatedInput", {}, 9),
    "Reverse-v0": ("Reverse", {}, 25),
    "ReversedAddition-v0": ("ReversedAddition", {"rows": 2}, 25),
    "ReversedAddition3-v0": ("ReversedAddition", {"rows": 3}, 25),
}


def register_with_gymnasium() -> None:
    """Register the ids now if Gymnasium has been imported, and otherwise as soon as it is."""
    if "gymnasium" in sys.modules:
        _register(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _GymnasiumImportHook())


def _register(gym: Any) -> None:
    for name, (class_name, arguments, reward_threshold) in TAPE_TASKS.items():
        if f"{NAMESPACE}/{name}" not in gym.registry:
            entry_point = f"surestep.envs.tapes:{class_name}"
            gym.register(f"{NAMESPACE}/{name}", entry_point, reward_threshold, kwargs=arguments)


class _GymnasiumImportHook:
    """An import hook that registers the ids once Gymnasium has been imported.

    Gymnasium 1.0 dropped the plug-in entry points that used to do this.
    """

    _is_searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Find Gymnasium in the usual way, and make its loader register the ids afterwards."""
        if name != "gymnasium" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve a whole archive
                    _register(module)

            loader.exec_module = execute_and_register
        return spec
