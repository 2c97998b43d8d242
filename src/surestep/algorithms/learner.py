"""What an algorithm has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from surestep.errors import InputError
from surestep.nets.network import State
from surestep.nets.policy import Adapt, Policy
from surestep.nets.workshop import Workshop
from surestep.rollout.batch import Batch
from surestep.spaces import Spaces

Result = TypeVar("Result")
Metrics = dict[str, Any]
# Starts a pure, picklable job, perhaps on another core, and returns the function that awaits it.
Submit = Callable[[Callable[[], Any]], Callable[[], Any]]


def run_when_awaited(job: Callable[[], Result]) -> Callable[[], Result]:
    return job


class Stateful(Protocol):
    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class BaseLearner(ABC):
    # The share of the run that is done. It stays 0, and schedules constant, without a total.
    progress = 0.0
    is_last_batch = False
    updates = 0  # that gave a metrics row
    submit: Submit = staticmethod(run_when_awaited)

    def __init__(
        self, settings: Any, spaces: Spaces, workshop: Workshop, adapt: Adapt = None
    ) -> None:
        self.settings, self.seed = settings, workshop.seed
        self.policy = Policy(settings, spaces, workshop, adapt)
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

    def parts(self) -> dict[str, Stateful]:
        """Everything that is saved, by name."""
        return {"policy": self.policy.network, "normalizer": self.policy.normalizer}

    def scheduled(self, first: float, final_fraction: float) -> float:
        """A value that falls linearly over the run, to `final_fraction` of its first."""
        return first * (1 - (1 - final_fraction) * self.progress)
