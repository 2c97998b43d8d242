"""TRPO for MARO's RL toolkit, and its container scenario as a client of `surestep serve`."""

import importlib
from typing import TYPE_CHECKING, Any

from surestep_maro.requirements import require

if TYPE_CHECKING:
    from surestep_maro.trainer import TRPOOps, TRPOParams, TRPOTrainer

__all__ = ["TRPOOps", "TRPOParams", "TRPOTrainer"]


def __getattr__(name: str) -> Any:
    """On first use, since the client needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module 'surestep_maro' has no attribute {name!r}")
    require("torch", "scipy", "zmq", "tornado")
    return getattr(importlib.import_module("surestep_maro.trainer"), name)
