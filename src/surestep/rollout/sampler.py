"""The contract for collecting batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from surestep.data.batch import Batch
from surestep.envs.checkpoint import Position
from surestep.envs.factory import EnvFactory
from surestep.errors import log
from surestep.nets.actor import Actor
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.spaces import Spaces

Result = TypeVar("Result")
Meanwhile = Callable[[], None] | None


@dataclass(frozen=True)
class EnvConfig:
    """A run's environments."""

    env_factory: EnvFactory
    envs: int
    seed: int
    info_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class RolloutRequest:
    """One batch to collect."""

    actor: Actor
    steps_before: int  # of the whole run
    restarts_left: int = 0
    steps_left: float = float("inf")
    first_column: int = 0  # later, for a worker that takes over from a lost one


@dataclass(frozen=True)
class Rollout:
    batch: Batch
    steps: int  # with those of failed episodes, which the batch leaves out
    episode_lengths: np.ndarray  # of the whole episodes that ended in this batch
    infos: dict[str, list[float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    positions: tuple[Position | None, ...] = ()
    level: int | None = None  # the highest of the copies' curricula

    def then(self, later: "Rollout") -> "Rollout":
        arrays = zip(vars(self.batch).values(), vars(later.batch).values(), strict=True)
        keys = {**self.infos, **later.infos}
        return replace(
            later,
            batch=Batch(*map(np.concatenate, arrays)),
            steps=self.steps + later.steps,
            episode_lengths=np.concatenate([self.episode_lengths, later.episode_lengths]),
            infos={key: self.infos.get(key, []) + later.infos.get(key, []) for key in keys},
            failures=self.failures + later.failures,
        )

    @property
    def episode_returns(self) -> np.ndarray:
        return self.batch.episode_returns


class Sampler(ABC):
    """Steps a world's environments. What it returns does not depend on where they run."""

    env_config: EnvConfig
    spaces: Spaces

    @abstractmethod
    def collect(self, order: RolloutRequest, steps: int, meanwhile: Meanwhile = None) -> Rollout:
        """That many steps. Copies that step in lockstep may take a few more, up to steps_left.

        `meanwhile` is called if this process would otherwise wait for others.
        """

    @abstractmethod
    def restore(self, positions: Sequence[Position | None], actor: Actor) -> None:
        """Continue the episodes of an earlier run. Those that cannot be are begun afresh."""

    @abstractmethod
    def steps_in_flight(self) -> int:
        """Steps taken for the batch under way. Any thread may ask."""

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Start a pure, picklable job on an idle core, if there is one. Returns its waiter."""
        return job

    @abstractmethod
    def play(self, match: EvaluationRequest) -> list[Episode]:
        """Play evaluation episodes without disturbing the training ones."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def warn_of_fresh_episodes(what: str) -> None:
    log.warning(
        f"{what} cannot be restored. Its episodes count as truncated and fresh ones start, so "
        "this run differs from an uninterrupted one."
    )
