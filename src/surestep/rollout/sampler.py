"""The sampler: it has collectors fill a rollout buffer, and turns the buffer into a batch.

`LocalSampler` runs the collector in the calling process. The samplers in `workers/` place
collectors in other processes or on other machines, and change nothing else.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from surestep.data.batch import Batch
from surestep.data.rollout_buffer import ABSENT, BufferLayout, EpisodeTotals, RolloutBuffer
from surestep.envs import contract
from surestep.envs.checkpoint import MAX_ACTION_LOG_BYTES, EnvCheckpoint
from surestep.envs.factory import EnvConfig, unequal_envs
from surestep.errors import log
from surestep.nets.actor import Actor
from surestep.rollout.collector import Collector, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec

Result = TypeVar("Result")
# Work for the calling process, while other processes collect.
Meanwhile = Callable[[], None] | None


class EnvDescription(NamedTuple):
    """What a collector found when it made its environments. See `VecEnv`."""

    spaces: Spaces
    agents: int | None


@dataclass(frozen=True)
class Rollout:
    """A batch, and what the training loop needs to know of how it was collected.

    Attributes:
        batch: The steps to learn from.
        steps: The steps taken, with those of failed episodes, which the batch leaves out.
        episode_lengths: Those of the whole episodes that ended in this batch.
        infos: The logged `info` values at those episodes' ends, by key.
        failures: A message for each environment that was replaced.
        checkpoints: Where each environment stands. None for one that cannot be restored.
        level: The highest curriculum level.
    """

    batch: Batch
    steps: int
    episode_lengths: np.ndarray
    infos: dict[str, list[float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    checkpoints: tuple[EnvCheckpoint | None, ...] = ()
    level: int | None = None

    @property
    def episode_returns(self) -> np.ndarray:
        return self.batch.episode_returns

    def followed_by(self, later: "Rollout") -> "Rollout":
        """Return the two rollouts as one."""
        keys = self.infos | later.infos
        return replace(
            later,
            batch=Batch.concatenate([self.batch, later.batch]),
            steps=self.steps + later.steps,
            episode_lengths=np.concatenate([self.episode_lengths, later.episode_lengths]),
            infos={key: self.infos.get(key, []) + later.infos.get(key, []) for key in keys},
            failures=self.failures + later.failures,
        )


class Sampler(ABC):
    """Collects batches from a run's environments. A batch does not depend on where they run."""

    spaces: Spaces
    agents: int | None
    is_vector = False  # whether the user gave a vector environment
    local_env: Any = None  # one of the environments, if they are in this process

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self._layout: BufferLayout | None = None
        self._buffer: RolloutBuffer | None = None
        self._checkpoints: list[EnvCheckpoint | None] = [None] * config.envs
        self._new_streams = itertools.count()
        self._stream_of_row: dict[int, int] = {}

    def collect(self, request: RolloutRequest, meanwhile: Meanwhile = None) -> Rollout:
        """Collect one batch. `meanwhile` is called if this process would otherwise wait."""
        rollout = self._collect_once(request, meanwhile)
        while rollout.steps < request.steps:  # agents of a multi-agent environment were absent
            rest = replace(
                request,
                steps_before=request.steps_before + rollout.steps,
                steps=request.steps - rollout.steps,
                restarts_left=request.restarts_left - len(rollout.failures),
            )
            rollout = rollout.followed_by(self._collect_once(rest, None))
        if rollout.steps > request.steps_left:
            steps = int(request.steps_left)
            rollout = replace(rollout, batch=rollout.batch[:steps], steps=steps)
        return rollout

    def restore(self, checkpoints: Sequence[EnvCheckpoint | None], actor: Actor) -> None:
        """Continue the episodes of an earlier run. Those that cannot be restored begin afresh."""
        consequence = (
            "episodes count as truncated and fresh ones start, so this run differs from an "
            "uninterrupted one."
        )
        if self.is_vector or self.agents:
            kind = "vector" if self.is_vector else "multi-agent"
            log.warning(f"A {kind} environment cannot be restored. Its {consequence}")
            return
        reasons = self._restore(list(checkpoints), actor.codec)
        for index, checkpoint in enumerate(checkpoints):
            if checkpoint and not reasons[index]:
                self._checkpoints[index] = checkpoint
                self._episodes.lengths[index] = checkpoint.length
                self._episodes.returns[index] = checkpoint.reward
        if failed := [reason for reason in reasons if reason]:
            log.warning(
                f"{len(failed)} of {len(reasons)} environments could not be restored: {failed[0]}. "
                f"Their {consequence} get_state() and set_state() methods would make it exact."
            )

    def steps_in_flight(self) -> int:
        """Return the steps taken for the batch under way. Any thread may ask."""
        buffer = self._buffer
        return 0 if buffer is None else int(buffer.progress.sum())

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Start a pure, picklable job on any idle core, and return what waits for its result."""
        return job

    @abstractmethod
    def play(self, request: EvaluationRequest) -> list[Episode]:
        """Play evaluation episodes, without disturbing the episodes that train."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def rows_per_env(self) -> int:
        return self.agents or 1

    @abstractmethod
    def _fill(
        self, buffer: RolloutBuffer, request: RolloutRequest, meanwhile: Meanwhile
    ) -> list[RolloutResult]:
        """Have the collectors fill the buffer, and return their results in order."""

    @abstractmethod
    def _restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        """Pass each collector its checkpoints. See `Collector.restore`."""

    def _allocate(self, layout: BufferLayout) -> RolloutBuffer:
        return layout.allocate()

    def _shares(self, workers: int) -> list[range]:
        """Divide the environments' indices evenly among workers."""
        edges = [self.config.envs * share // workers for share in range(workers + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _describe(self, descriptions: list[EnvDescription]) -> None:
        """Take in what the collectors found, and check that they agree."""
        (self.spaces, self.agents), *others = descriptions
        for spaces, agents in others:
            if mismatch := self.spaces.mismatch(spaces):
                raise unequal_envs(self.config.label, mismatch)
            if agents != self.agents:
                raise unequal_envs(self.config.label, f"agents are {agents}, not {self.agents}")
        rows = self.config.envs * self.rows_per_env
        self._episodes = EpisodeTotals(np.zeros(rows, np.int64), np.zeros(rows))  # under way

    def _forget_episodes(self, indices: range) -> None:
        """Note that these environments are starting anew, since their worker was lost."""
        for totals in self._episodes:
            totals[indices.start * self.rows_per_env : indices.stop * self.rows_per_env] = 0

    def _collect_once(self, request: RolloutRequest, meanwhile: Meanwhile) -> Rollout:
        rows = self.config.envs * self.rows_per_env
        # Every other step of a vector environment may be only a reset.
        time_steps = math.ceil(request.steps / rows) * (2 if self.is_vector else 1)
        sizes = request.actor.step_sizes(self.spaces.observations.size)
        if self._buffer is None or self._layout != BufferLayout(rows, time_steps, sizes):
            self._layout = BufferLayout(rows, time_steps, sizes)
            self._buffer = self._allocate(self._layout)
            self._buffer.clear()
        results = self._fill(self._buffer, request, meanwhile)
        rollout = self._to_rollout(self._buffer.first_steps(results[0].time_steps), results)
        self._buffer.clear()
        return rollout

    def _to_rollout(self, buffer: RolloutBuffer, results: list[RolloutResult]) -> Rollout:
        batch, episode_lengths, self._episodes = buffer.to_batch(self._episodes, self.is_vector)
        if self.is_vector:
            batch = self._with_a_stream_per_episode(batch)
        checkpoints = [checkpoint for result in results for checkpoint in result.checkpoints]
        self._checkpoints = [
            checkpoint and self._with_episode(checkpoint, index, buffer["actions"][index])
            for index, checkpoint in enumerate(checkpoints)
        ]
        infos: dict[str, list[float]] = {}
        for _, key, value in sorted(entry for result in results for entry in result.logged):
            infos.setdefault(key, []).append(value)
        return Rollout(
            batch,
            steps=int(np.count_nonzero(buffer.endings != ABSENT)),
            episode_lengths=episode_lengths,
            infos=infos,
            failures=[failure for result in results for failure in result.failures],
            checkpoints=tuple(self._checkpoints),
            level=contract.highest_level(result.level for result in results),
        )

    def _with_a_stream_per_episode(self, batch: Batch) -> Batch:
        """Give each episode of a vector environment a number of its own in `Batch.streams`."""
        streams = []
        for row, is_new in zip(batch.streams.tolist(), batch.starts_episode, strict=True):
            if is_new:
                self._stream_of_row[row] = next(self._new_streams)
            streams.append(self._stream_of_row[row])
        return replace(batch, streams=np.array(streams))

    def _with_episode(
        self, checkpoint: EnvCheckpoint, index: int, actions: np.ndarray
    ) -> EnvCheckpoint:
        """Add an environment's episode so far to its checkpoint. `actions` are this batch's."""
        length, previous = int(self._episodes.lengths[index]), self._checkpoints[index]
        earlier = previous.actions if previous and length > len(actions) else actions[:0]
        recent, episode_actions = actions[max(len(actions) - length, 0) :], None
        if earlier is not None and earlier.nbytes + recent.nbytes <= MAX_ACTION_LOG_BYTES:
            episode_actions = np.concatenate([earlier, recent])
        reward = float(self._episodes.returns[index])
        return replace(checkpoint, actions=episode_actions, length=length, reward=reward)


class LocalSampler(Sampler):
    """Steps all environments in the calling process."""

    def __init__(self, config: EnvConfig) -> None:
        self._collector = Collector(config, range(config.envs))
        env, self.is_vector = self._collector.env, self._collector.is_vector
        super().__init__(replace(config, envs=env.num_envs) if self.is_vector else config)
        self._describe([EnvDescription(env.spaces, env.agents)])
        self.local_env = self._collector.first_env

    def play(self, request: EvaluationRequest) -> list[Episode]:
        return self._collector.play(request)

    def close(self) -> None:
        self._collector.close()

    def _fill(
        self, buffer: RolloutBuffer, request: RolloutRequest, meanwhile: Meanwhile
    ) -> list[RolloutResult]:
        return [self._collector.collect(buffer, request)]

    def _restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        return self._collector.restore(checkpoints, codec)


def fitting_workers(envs: int, cores: int) -> int:
    """Return the fewest workers that finish a batch as early as one on every core would."""
    return math.ceil(envs / math.ceil(envs / cores))
