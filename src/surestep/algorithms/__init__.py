"""One learner a file, and the parts that they share."""

import importlib

from surestep.algorithms.learner import BaseLearner
from surestep.errors import InputError, brief
from surestep.settings.algorithms import Algorithm

# Loaded on first use, so that on-policy learning does not wait for a compiler.
_LEARNERS = {
    "trpo": ("trpo", "TRPOLearner"),
    "npg": ("npg", "NPGLearner"),
    "ppo": ("ppo", "PPOLearner"),
    "vracer": ("racer", "VRacerLearner"),
    "racer": ("racer", "RacerLearner"),
    "ddpg": ("ddpg", "DDPGLearner"),
    "naf": ("naf", "NAFLearner"),
}


def learner_class(algorithm: Algorithm) -> type[BaseLearner]:
    found = algorithm.learner
    if not found and (home := _LEARNERS.get(getattr(algorithm, "name", ""))):
        found = getattr(importlib.import_module(f"{__name__}.{home[0]}"), home[1])
    if not (isinstance(found, type) and issubclass(found, BaseLearner)):
        raise InputError(
            f"{type(algorithm).__name__}.learner must be a subclass of surestep.Learner; "
            f"got {brief(found)}."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{found.__name__} must define {' and '.join(missing)}.")
    return found
