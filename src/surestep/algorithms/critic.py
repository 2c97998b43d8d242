"""A state-value network, and its fit."""

from dataclasses import dataclass

import numpy as np

from surestep.maths.arrays import Array, to_numpy
from surestep.nets.network import MLPShape, Network, Optimizer, State, build_mlp
from surestep.seeds import Purpose, random_stream


class Critic:
    def __init__(self, inputs: int, hidden: tuple[int, ...], seed: int, fast: bool) -> None:
        shape = MLPShape((inputs, *hidden, 1))
        weights = shape.initial_state(random_stream(seed, Purpose.CRITIC_WEIGHTS), 1.0, free=0)
        self.network = build_mlp(shape, weights, fast)
        self.optimizer = self.network.adam()

    def values(self, inputs: Array) -> np.ndarray:
        return to_numpy(self.network.forward(inputs))[:, 0].astype(np.float64)

    def adopt(self, fitted: tuple[State, State]) -> None:
        self.network.load_state(fitted[0])
        self.optimizer.load_state(fitted[1])


@dataclass(frozen=True)
class CriticFit:
    """Adam on the mean squared error. It holds all that it reads, so it can run anywhere."""

    network: Network
    optimizer: Optimizer
    inputs: Array
    targets: np.ndarray
    epochs: int
    minibatch: int
    learning_rate: float
    stream: np.random.Generator

    def __call__(self) -> tuple[State, State]:
        all_targets = self.network.array(self.targets[:, None])
        for _ in range(self.epochs):
            order = self.stream.permutation(len(self.targets))
            inputs, targets = self.inputs[order], all_targets[order]
            for first in range(0, len(order), self.minibatch):
                rows = slice(first, first + self.minibatch)
                linear = self.network.linearize(inputs[rows])
                errors = linear.outputs - targets[rows]
                self.optimizer.step(linear.vjp(errors * (2 / len(errors))), self.learning_rate)
        return self.network.state(), self.optimizer.state()
