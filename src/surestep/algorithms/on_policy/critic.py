"""Fitting a critic's network. A fit holds all that it reads, so it can run anywhere.

What estimates state values: the contract, and the network that usually fills it.

A baseline that is linear in the observation, its square, and powers of the time step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from surestep.algorithms.learner import Stateful, Submit
from surestep.errors import InputError
from surestep.maths.arrays import on_host, to_numpy
from surestep.nets.factory import NetworkFactory, NetworkSpec
from surestep.nets.network import Inputs, Network, Optimizer, StateDict, minibatches
from surestep.nets.normalizer import Normalizer
from surestep.nets.policy import Policy
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.spaces import Spaces
from surestep.spaces.observations import View
from surestep.util.machine import in_a_thread, one_thread
from surestep.util.seeds import Purpose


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
    rng: np.random.Generator

    def __call__(self) -> tuple[StateDict, StateDict]:
        columns = [self.network.array(self.targets[:, None])]
        passes = minibatches(self.inputs, columns, self.epochs, self.minibatch, self.rng)
        for inputs, targets in passes:
            linear = self.network.linearize(inputs)
            errors = linear.outputs - targets
            self.optimizer.step(linear.vjp(errors * (2 / len(errors))), self.learning_rate)
        return self.network.state_dict(), self.optimizer.state_dict()


@dataclass(frozen=True)
class LBFGSFit(_Fit):
    """The whole batch's mean squared error, plus `l2` times the squared parameters."""

    iterations: int
    l2: float

    def __call__(self) -> tuple[StateDict, StateDict]:
        from scipy.optimize import minimize  # slow to import, and seldom needed

        start = on_host(self.network.get_weights())
        with one_thread(), np.errstate(all="ignore"):  # SciPy has just loaded a BLAS of its own
            options = {"maxiter": self.iterations}
            found = minimize(self.loss, start, jac=True, method="L-BFGS-B", options=options)
        best = found.x if np.isfinite(found.x).all() else start
        self.network.set_weights(self.network.array(best))
        return self.network.state_dict(), self.optimizer.state_dict()

    def loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """With its gradient."""
        self.network.set_weights(self.network.array(parameters))
        linear = self.network.linearize(self.inputs)
        errors = on_host(linear.outputs) - self.targets[:, None]
        gradient = on_host(linear.vjp(self.network.array(errors * (2 / len(errors)))))
        loss = np.mean(errors**2) + self.l2 * (parameters @ parameters)
        return float(loss), gradient + 2 * self.l2 * parameters


@dataclass(frozen=True)
class Lesson:
    """One update's fit."""

    inputs: Inputs
    targets: np.ndarray
    learning_rate: float
    rng: np.random.Generator


class Critic(ABC):
    """It sees the whole observation, and reads the policy's memory in place of keeping one."""

    def __init__(self, settings: OnPolicyAlgorithm, spaces: Spaces, policy: Policy) -> None:
        self.settings, self.normalizer = settings, policy.normalizer
        if settings.critic_only:
            self.normalizer = Normalizer(View(spaces.observations), settings)
        self._memory_size = policy.spec.memory_size

    @abstractmethod
    def inputs(self, observations: np.ndarray, states: np.ndarray, times: np.ndarray) -> Inputs:
        """`times` counts each row's steps since its episode began."""

    @abstractmethod
    def values(self, inputs: Inputs) -> np.ndarray: ...

    @abstractmethod
    def start_fit(self, lesson: Lesson, submit: Submit) -> Callable[[], None]:
        """Returns the function that waits for the fit, and adopts it."""

    @abstractmethod
    def named_modules(self) -> dict[str, Stateful]: ...


def critic_spec(settings: OnPolicyAlgorithm, spaces: Spaces, memory_size: int = 0) -> NetworkSpec:
    return NetworkSpec(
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
        self, settings: OnPolicyAlgorithm, spaces: Spaces, policy: Policy, factory: NetworkFactory
    ) -> None:
        super().__init__(settings, spaces, policy)
        self.network = factory.build(critic_spec(settings, spaces, self._memory_size))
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
            fit = AdamFit(*shared, *passes, lesson.learning_rate, lesson.rng)
        if network.is_portable:
            fitted = submit(fit)
        else:
            fitted = in_a_thread(fit) if network.suits_threads and isinstance(fit, AdamFit) else fit

        def adopt() -> None:
            weights, moments = fitted()
            network.load_state_dict(weights)
            self.optimizer.load_state_dict(moments)

        return adopt

    def named_modules(self) -> dict[str, Stateful]:
        return {"critic": self.network, "critic_optimizer": self.optimizer}


# As parallel-trpo has them.
RIDGE, TIME_UNIT = 2.0, 100.0
MAX_NUMBERS = 2048


class LinearCritic(Critic):
    def __init__(self, settings: OnPolicyAlgorithm, spaces: Spaces, policy: Policy) -> None:
        super().__init__(settings, spaces, policy)
        codec = spaces.observations
        if codec.numbers > MAX_NUMBERS or codec.has_images:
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

    def named_modules(self) -> dict[str, Stateful]:
        return {"linear_critic": self}

    def state_dict(self) -> StateDict:
        return {"weights": self.weights.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self.weights = state["weights"].copy()
