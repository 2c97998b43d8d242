"""One learner a file, and the parts that they share."""

from collections.abc import Callable
from typing import Any

from surestep.algorithms.learner import Learner
from surestep.algorithms.trpo import TRPOLearner
from surestep.spaces import Spaces

# By the name of their settings class: (settings, spaces, seed, fast) to a learner.
LEARNERS: dict[str, Callable[[Any, Spaces, int, bool], Learner]] = {"trpo": TRPOLearner}
