"""What an algorithm has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from surestep.nets.network import State
from surestep.nets.policy import Policy
from surestep.rollout.batch import Batch

Result = TypeVar("Result")
Metrics = dict[str, Any]
# Starts a pure, picklable job, perhaps on another core, and returns the function that awaits it.
Submit = Callable[[Callable[[], Any]], Callable[[], Any]]


def run_when_awaited(job: Callable[[], Result]) -> Callable[[], Result]:
    return job


class Stateful(Protocol):
    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


class Learner(ABC):
    policy: Policy
    # The share of the run that is done. It stays 0, and schedules constant, without a total.
    progress = 0.0
    updates = 0
    submit: Submit = staticmethod(run_when_awaited)

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Learn from a batch that the present policy collected."""

    @abstractmethod
    def steps_wanted(self) -> int:
        """The size of the next batch."""

    @abstractmethod
    def values(self, observations: np.ndarray) -> np.ndarray:
        """Of rows of raw observations, in the environment's reward units."""

    @abstractmethod
    def parts(self) -> dict[str, Stateful]:
        """Everything that is saved, by name."""

    def scheduled(self, first: float, final_fraction: float) -> float:
        """A value that falls linearly over the run, to `final_fraction` of its first."""
        return first * (1 - (1 - final_fraction) * self.progress)
