"""A state-value network, and its fit."""

from dataclasses import dataclass

import numpy as np

from surestep.maths.arrays import to_numpy
from surestep.nets.inputs import Inputs, minibatches
from surestep.nets.network import Network, Optimizer, State
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import Policy
from surestep.nets.workshop import Design, Workshop
from surestep.seeds import Purpose
from surestep.settings.algorithms import Algorithm
from surestep.spaces import Spaces
from surestep.spaces.observations import View


class Critic:
    """It sees the whole observation, and reads the policy's memory in place of keeping one."""

    def __init__(
        self, settings: Algorithm, spaces: Spaces, policy: Policy, workshop: Workshop
    ) -> None:
        self.normalizer = policy.normalizer
        if settings.critic_only:
            self.normalizer = Normalizer(View(spaces.observations), settings)
        self._memory_size = policy.design.memory_size
        design = Design(
            spaces.observations,
            settings.hidden,
            np.zeros(1),
            Purpose.CRITIC_WEIGHTS,
            extra_inputs=self._memory_size,
        )
        self.network = workshop.build(design)
        self.optimizer = self.network.adam()

    def inputs(self, observations: np.ndarray, states: np.ndarray) -> Inputs:
        vectors, pixels = self.normalizer.read(observations)
        if self._memory_size:
            vectors = np.hstack([vectors, states[:, : self._memory_size]])
        return Inputs(vectors, pixels).converted(self.network.array)

    def values(self, inputs: Inputs) -> np.ndarray:
        return to_numpy(self.network.forward(inputs))[:, 0].astype(np.float64)

    def adopt(self, fitted: tuple[State, State]) -> None:
        self.network.load_state(fitted[0])
        self.optimizer.load_state(fitted[1])


@dataclass(frozen=True)
class CriticFit:
    """Adam on the mean squared error. It holds all that it reads, so it can run anywhere."""

    network: Network
    optimizer: Optimizer
    inputs: Inputs
    targets: np.ndarray
    epochs: int
    minibatch: int
    learning_rate: float
    stream: np.random.Generator

    def __call__(self) -> tuple[State, State]:
        columns = [self.network.array(self.targets[:, None])]
        passes = minibatches(self.inputs, columns, self.epochs, self.minibatch, self.stream)
        for inputs, targets in passes:
            linear = self.network.linearize(inputs)
            errors = linear.outputs - targets
            self.optimizer.step(linear.vjp(errors * (2 / len(errors))), self.learning_rate)
        return self.network.state(), self.optimizer.state()
