"""What an algorithm has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from surestep.data.batch import Batch
from surestep.errors import InputError, brief
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import StateDict
from surestep.nets.policy import Adapt, Policy
from surestep.registry import BUILT_IN, load
from surestep.settings.algorithms import Algorithm
from surestep.spaces import Spaces

Result = TypeVar("Result")
Metrics = dict[str, Any]
# Starts a pure, picklable job, perhaps on another core, and returns the function that awaits it.
Submit = Callable[[Callable[[], Any]], Callable[[], Any]]


def run_when_awaited(job: Callable[[], Result]) -> Callable[[], Result]:
    return job


class Stateful(Protocol):
    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class BaseLearner(ABC):
    # The share of the run that is done. It stays 0, and schedules constant, without a total.
    progress = 0.0
    is_last_batch = False
    updates = 0  # that gave a metrics row
    submit: Submit = staticmethod(run_when_awaited)

    def __init__(
        self, settings: Any, spaces: Spaces, factory: NetworkFactory, adapt: Adapt = None
    ) -> None:
        self.settings, self.seed = settings, factory.seed
        self.policy = Policy(settings, spaces, factory, adapt)
        self.normalizers = [self.policy.normalizer]

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Learn from a batch that the present policy collected."""

    def learn(self, batch: Batch) -> Metrics | None:
        """None while no row is due."""
        metrics = self.update(batch)
        self.finish_update(batch)
        return metrics

    def finish_update(self, batch: Batch) -> None:
        """The statistics move last, so that the whole update saw those that the rollout saw."""
        for normalizer in self.normalizers:
            normalizer.update(batch.observations)
        self.updates += 1

    def steps_wanted(self) -> int:
        """The size of the next batch."""
        return self.settings.batch_size

    def values(self, observations: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Of rows of raw observations and the policy's memory, in the environment's units."""
        raise InputError(f"{type(self).__name__} has no critic: it does not define `values`.")

    def named_modules(self) -> dict[str, Stateful]:
        """Everything that is saved, by name."""
        return {"policy": self.policy.network, "normalizer": self.policy.normalizer}

    def scheduled(self, first: float, final_fraction: float) -> float:
        """A value that falls linearly over the run, to `final_fraction` of its first."""
        return first * (1 - (1 - final_fraction) * self.progress)


def learner_class(algorithm: Algorithm) -> type[BaseLearner]:
    """Return the learner that the settings name, or else the one registered under their name."""
    found = algorithm.learner
    if not found and (paths := BUILT_IN.get(getattr(algorithm, "name", ""))):
        found = load(paths[1])
    if not (isinstance(found, type) and issubclass(found, BaseLearner)):
        raise InputError(
            f"{type(algorithm).__name__}.learner must be a subclass of surestep.Learner; "
            f"got {brief(found)}."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{found.__name__} must define {' and '.join(missing)}.")
    return found
