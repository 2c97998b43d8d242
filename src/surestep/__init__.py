"""Trust-region reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

from surestep.task_ids import register_with_gymnasium

__version__ = "0.1.0"
register_with_gymnasium()

if TYPE_CHECKING:
    from surestep.agent import Agent
    from surestep.algorithms.own_learner import Learner
    from surestep.api.checks import check
    from surestep.api.environments import make_env
    from surestep.api.evaluating import evaluate
    from surestep.api.exporting import export
    from surestep.api.reports import diagnose, report
    from surestep.api.serving import serve
    from surestep.api.sweeps import sweep
    from surestep.api.training import resume, train
    from surestep.errors import EnvError, InputError, Interrupted, StorageError, SurestepError
    from surestep.evaluation import Evaluation
    from surestep.rollout.batch import Batch
    from surestep.settings.algorithms import NPG, PPO, TRPO, Algorithm
    from surestep.settings.replay import DDPG, NAF, RACER, VRACER

__all__ = [
    "DDPG",
    "NAF",
    "NPG",
    "PPO",
    "RACER",
    "TRPO",
    "VRACER",
    "Agent",
    "Algorithm",
    "Batch",
    "EnvError",
    "Evaluation",
    "InputError",
    "Interrupted",
    "Learner",
    "StorageError",
    "SurestepError",
    "check",
    "diagnose",
    "evaluate",
    "export",
    "make_env",
    "report",
    "resume",
    "serve",
    "sweep",
    "train",
]

# Names load on first use, so that `--help` and worker processes import only what they need.
_HOMES = {
    "NPG": "settings.algorithms",
    "PPO": "settings.algorithms",
    "TRPO": "settings.algorithms",
    "VRACER": "settings.replay",
    "RACER": "settings.replay",
    "DDPG": "settings.replay",
    "NAF": "settings.replay",
    "Agent": "agent",
    "Algorithm": "settings.algorithms",
    "Batch": "rollout.batch",
    "EnvError": "errors",
    "Evaluation": "evaluation",
    "InputError": "errors",
    "Interrupted": "errors",
    "Learner": "algorithms.own_learner",
    "StorageError": "errors",
    "SurestepError": "errors",
    "check": "api.checks",
    "export": "api.exporting",
    "evaluate": "api.evaluating",
    "make_env": "api.environments",
    "diagnose": "api.reports",
    "report": "api.reports",
    "sweep": "api.sweeps",
    "resume": "api.training",
    "serve": "api.serving",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "maths":
        return importlib.import_module("surestep.maths")
    if name not in _HOMES:
        raise AttributeError(f"module 'surestep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"surestep.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
