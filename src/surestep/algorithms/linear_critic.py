"""A baseline that is linear in the observation, its square, and powers of the time step."""

from collections.abc import Callable

import numpy as np

from surestep.algorithms.critic import Critic, Lesson
from surestep.algorithms.learner import Stateful, Submit
from surestep.errors import InputError
from surestep.nets.inputs import Inputs
from surestep.nets.network import State
from surestep.nets.policy import Policy
from surestep.settings.algorithms import ActorCritic
from surestep.spaces import Spaces

# As parallel-trpo has them.
RIDGE, TIME_UNIT = 2.0, 100.0
MAX_NUMBERS = 2048


class LinearCritic(Critic):
    def __init__(self, settings: ActorCritic, spaces: Spaces, policy: Policy) -> None:
        super().__init__(settings, spaces, policy)
        codec = spaces.observations
        if codec.numbers > MAX_NUMBERS or codec.has_pictures:
            raise InputError(
                f"A linear critic takes no images, and at most {MAX_NUMBERS:,} numbers. "
                "Pass --critic adam."
            )
        self.weights = np.zeros(2 * codec.numbers + 3)

    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        seen = self.normalizer.read(observations)[0].astype(np.float64)
        return Inputs(np.hstack([seen, seen**2, (times[:, None] / TIME_UNIT) ** [1, 2, 0]]))

    def values(self, inputs: Inputs) -> np.ndarray:
        return inputs.vectors @ self.weights

    def start_fit(self, lesson: Lesson, submit: Submit) -> Callable[[], None]:
        def fit() -> None:
            features = lesson.inputs.vectors
            gram = features.T @ features + RIDGE * np.eye(len(self.weights))
            self.weights = np.linalg.lstsq(gram, features.T @ lesson.targets)[0]

        return fit

    def parts(self) -> dict[str, Stateful]:
        return {"linear_critic": self}

    def state(self) -> State:
        return {"weights": self.weights.copy()}

    def load_state(self, state: State) -> None:
        self.weights = state["weights"].copy()
