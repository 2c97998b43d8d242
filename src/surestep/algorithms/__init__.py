"""One learner a file, and the parts that they share."""

from surestep.algorithms.learner import BaseLearner
from surestep.algorithms.npg import NPGLearner
from surestep.algorithms.ppo import PPOLearner
from surestep.algorithms.trpo import TRPOLearner
from surestep.errors import InputError, brief
from surestep.settings.algorithms import Algorithm

LEARNERS: dict[str, type[BaseLearner]] = {"trpo": TRPOLearner, "npg": NPGLearner, "ppo": PPOLearner}


def learner_class(algorithm: Algorithm) -> type[BaseLearner]:
    found = algorithm.learner or LEARNERS.get(getattr(algorithm, "name", ""))
    if not (isinstance(found, type) and issubclass(found, BaseLearner)):
        raise InputError(
            f"{type(algorithm).__name__}.learner must be a subclass of surestep.Learner; "
            f"got {brief(found)}."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{found.__name__} must define {' and '.join(missing)}.")
    return found
