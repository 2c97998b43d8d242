"""Fitting a critic's network. A fit holds all that it reads, so it can run anywhere."""

from dataclasses import dataclass

import numpy as np

from surestep.machine import one_thread
from surestep.maths.arrays import on_host
from surestep.nets.inputs import Inputs, minibatches
from surestep.nets.network import Network, Optimizer, State


@dataclass(frozen=True)
class _Fit:
    network: Network
    optimizer: Optimizer
    inputs: Inputs
    targets: np.ndarray


@dataclass(frozen=True)
class AdamFit(_Fit):
    """Minibatches of the mean squared error."""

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


@dataclass(frozen=True)
class LBFGSFit(_Fit):
    """The whole batch's mean squared error, plus `l2` times the squared parameters."""

    iterations: int
    l2: float

    def __call__(self) -> tuple[State, State]:
        from scipy.optimize import minimize  # slow to import, and seldom needed

        start = on_host(self.network.parameters())
        with one_thread(), np.errstate(all="ignore"):  # SciPy has just loaded a BLAS of its own
            options = {"maxiter": self.iterations}
            found = minimize(self.loss, start, jac=True, method="L-BFGS-B", options=options)
        best = found.x if np.isfinite(found.x).all() else start
        self.network.set_parameters(self.network.array(best))
        return self.network.state(), self.optimizer.state()

    def loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient."""
        self.network.set_parameters(self.network.array(parameters))
        linear = self.network.linearize(self.inputs)
        errors = on_host(linear.outputs) - self.targets[:, None]
        gradient = on_host(linear.vjp(self.network.array(errors * (2 / len(errors)))))
        loss = np.mean(errors**2) + self.l2 * (parameters @ parameters)
        return float(loss), gradient + 2 * self.l2 * parameters
