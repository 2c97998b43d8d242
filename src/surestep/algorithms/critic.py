"""What estimates state values: the contract, and the network that usually fills it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from surestep.algorithms.critic_fits import AdamFit, LBFGSFit
from surestep.algorithms.learner import Stateful, Submit
from surestep.machine import in_a_thread
from surestep.maths.arrays import to_numpy
from surestep.nets.inputs import Inputs
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import Policy
from surestep.nets.workshop import Design, Workshop
from surestep.seeds import Purpose
from surestep.settings.algorithms import ActorCritic
from surestep.spaces import Spaces
from surestep.spaces.observations import View


@dataclass(frozen=True)
class Lesson:
    """One update's fit."""

    inputs: Inputs
    targets: np.ndarray
    learning_rate: float
    stream: np.random.Generator


class Critic(ABC):
    """It sees the whole observation, and reads the policy's memory in place of keeping one."""

    def __init__(self, settings: ActorCritic, spaces: Spaces, policy: Policy) -> None:
        self.settings, self.normalizer = settings, policy.normalizer
        if settings.critic_only:
            self.normalizer = Normalizer(View(spaces.observations), settings)
        self._memory_size = policy.design.memory_size

    @abstractmethod
    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        """`times` counts each row's steps since its episode began."""

    @abstractmethod
    def values(self, inputs: Inputs) -> np.ndarray: ...

    @abstractmethod
    def start_fit(self, lesson: Lesson, submit: Submit) -> Callable[[], None]:
        """Returns the function that waits for the fit, and adopts it."""

    @abstractmethod
    def parts(self) -> dict[str, Stateful]: ...


def critic_design(settings: ActorCritic, spaces: Spaces, memory_size: int = 0) -> Design:
    return Design(
        spaces.observations,
        settings.hidden if settings.critic_hidden is None else settings.critic_hidden,
        np.zeros(1),
        Purpose.CRITIC_WEIGHTS,
        extra_inputs=memory_size,
        cnn=settings.cnn,
        activation=settings.critic_activation or settings.activation,
    )


class NetworkCritic(Critic):
    def __init__(
        self, settings: ActorCritic, spaces: Spaces, policy: Policy, workshop: Workshop
    ) -> None:
        super().__init__(settings, spaces, policy)
        self.network = workshop.build(critic_design(settings, spaces, self._memory_size))
        self.optimizer = self.network.adam()

    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        vectors, pixels = self.normalizer.read(observations)
        if self._memory_size:
            vectors = np.hstack([vectors, states[:, : self._memory_size]])
        return Inputs(vectors, pixels).converted(self.network.array)

    def values(self, inputs: Inputs) -> np.ndarray:
        return to_numpy(self.network.forward(inputs))[:, 0].astype(np.float64)

    def start_fit(self, lesson: Lesson, submit: Submit) -> Callable[[], None]:
        network, settings = self.network, self.settings
        shared = network, self.optimizer, lesson.inputs, lesson.targets
        fit: AdamFit | LBFGSFit
        if settings.critic == "lbfgs":
            fit = LBFGSFit(*shared, settings.critic_iterations, settings.critic_l2)
        else:
            passes = settings.critic_epochs, settings.critic_minibatch
            fit = AdamFit(*shared, *passes, lesson.learning_rate, lesson.stream)
        if network.is_portable:
            fitted = submit(fit)
        else:
            fitted = in_a_thread(fit) if network.suits_threads and isinstance(fit, AdamFit) else fit

        def adopt() -> None:
            weights, moments = fitted()
            network.load_state(weights)
            self.optimizer.load_state(moments)

        return adopt

    def parts(self) -> dict[str, Stateful]:
        return {"critic": self.network, "critic_optimizer": self.optimizer}
