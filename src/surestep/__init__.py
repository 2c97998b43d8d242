"""Trust-region reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from surestep.agent import Agent
    from surestep.api.evaluating import evaluate
    from surestep.api.training import resume, train
    from surestep.errors import EnvError, InputError, Interrupted, StorageError, SurestepError
    from surestep.evaluation import Evaluation
    from surestep.settings.algorithms import TRPO

__all__ = [
    "TRPO",
    "Agent",
    "EnvError",
    "Evaluation",
    "InputError",
    "Interrupted",
    "StorageError",
    "SurestepError",
    "evaluate",
    "resume",
    "train",
]

# Names load on first use, so that `--help` and worker processes import only what they need.
_HOMES = {
    "TRPO": "settings.algorithms",
    "Agent": "agent",
    "EnvError": "errors",
    "Evaluation": "evaluation",
    "InputError": "errors",
    "Interrupted": "errors",
    "StorageError": "errors",
    "SurestepError": "errors",
    "evaluate": "api.evaluating",
    "resume": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surestep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"surestep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
