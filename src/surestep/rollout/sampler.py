"""The sampler: it has collectors fill a rollout buffer, and turns the buffer into a batch.

`LocalSampler` runs the collector in the calling process. The samplers in `workers/` place
collectors in other processes or on other machines, and change nothing else.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.data.rollout_buffer import ABSENT, BufferLayout, EpisodeTotals, RolloutBuffer
from surestep.envs import contract
from surestep.envs.attributes import Attributes
from surestep.envs.checkpoint import MAX_ACTION_LOG_BYTES, EnvCheckpoint
from surestep.envs.groups import Groups
from surestep.envs.gym_vector import GymVecEnv
from surestep.envs.instances import EnvConfig, unequal_envs
from surestep.envs.pitfalls import notify_of_shared_files
from surestep.envs.record import EnvRecord
from surestep.errors import log
from surestep.maths.arrays import Array
from surestep.nets.actor import Actor
from surestep.rollout.collector import Collector, Description, RolloutRequest, RolloutResult
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.rollout.grouped_actor import GroupedActor
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec
from surestep.util.machine import in_a_thread, usable_cores

# With fewer, minibatches are small, and much of their time is Python's, which threads cannot share.
ENVS_FOR_A_THREAD = 1024
Result = TypeVar("Result")
# Work for the calling process, while other processes collect.
Meanwhile = Callable[[], None] | None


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

    groups: Groups
    record: EnvRecord
    is_vector = False  # whether the user gave a vector environment
    local_env: Any = None  # one of the environments, if they are in this process
    workers = 1

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self._layout: BufferLayout | None = None
        self._buffer: RolloutBuffer | None = None
        self._checkpoints: list[EnvCheckpoint | None] = [None] * config.envs
        self._streams_begun, self._stream_of_row = 0, np.zeros(config.envs, np.int64)

    def collect(self, request: RolloutRequest, meanwhile: Meanwhile = None) -> Rollout:
        """Collect one batch, for an environment with one policy."""
        (rollout,) = self.collect_by_policy(request, meanwhile).values()
        return rollout

    def collect_by_policy(
        self, request: RolloutRequest, meanwhile: Meanwhile = None
    ) -> dict[str, Rollout]:
        """Collect a batch for each policy. `meanwhile` is called if this process is idle."""
        rollouts = self._collect_once(request, meanwhile)
        # More is needed if agents of a multi-agent environment were absent.
        while (steps := sum(each.steps for each in rollouts.values())) < request.steps:
            failures = sum(len(each.failures) for each in rollouts.values())
            rest = replace(
                request,
                steps_before=request.steps_before + steps,
                steps=request.steps - steps,
                restarts_left=request.restarts_left - failures,
            )
            later = self._collect_once(rest, None)
            rollouts = {name: each.followed_by(later[name]) for name, each in rollouts.items()}
        steps_left = request.steps_left
        for name, rollout in rollouts.items():
            if rollout.steps > steps_left:
                steps = int(steps_left)
                rollouts[name] = replace(rollout, batch=rollout.batch[:steps], steps=steps)
            steps_left -= rollouts[name].steps
        return rollouts

    def restore(self, checkpoints: Sequence[EnvCheckpoint | None], actor: Actor) -> None:
        """Continue the episodes of an earlier run. Those that cannot be restored begin afresh."""
        consequence = (
            "episodes count as truncated and fresh ones start, so this run differs from an "
            "uninterrupted one."
        )
        if self.is_vector or self.groups.is_multi_agent:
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
        return self.groups.rows_per_env

    @property
    def spaces(self) -> Spaces:
        """The spaces of one environment, or of its first agent."""
        return self.groups.first_spaces

    @property
    def _has_filler_steps(self) -> bool:
        return False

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
        self.workers = workers
        if not self.config.envs:  # each worker only evaluates, on the environment of its own number
            return [range(slot, slot) for slot in range(workers)]
        edges = [self.config.envs * share // workers for share in range(workers + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _describe(self, descriptions: list[Description]) -> None:
        """Take in what the collectors found, and check that they agree."""
        self.groups, *others = (each.groups for each in descriptions)
        self.record = descriptions[0].record
        if mismatch := next(filter(None, map(self.groups.mismatch, others)), None):
            raise unequal_envs(self.config.label, mismatch)
        rows = self.config.envs * self.rows_per_env
        self._episodes = EpisodeTotals(np.zeros(rows, np.int64), np.zeros(rows))  # under way

    def forget_episodes(self, indices: range) -> None:
        """Note that these environments are starting anew, as they do when their worker is lost."""
        for totals in self._episodes:
            totals[indices.start * self.rows_per_env : indices.stop * self.rows_per_env] = 0

    def _collect_once(self, request: RolloutRequest, meanwhile: Meanwhile) -> dict[str, Rollout]:
        rows = self.config.envs * self.rows_per_env
        time_steps = math.ceil(request.steps / rows) * (2 if self._has_filler_steps else 1)
        sizes = self.config.step_sizes(request.actor, self.groups.observation_size)
        if self._buffer is None or self._layout != BufferLayout(rows, time_steps, sizes):
            self._layout = BufferLayout(rows, time_steps, sizes)
            self._buffer = self._allocate(self._layout)
            self._buffer.clear()
        results = self._fill(self._buffer, request, meanwhile)
        notify_of_shared_files([result.written_files for result in results], self.config.label)
        filled = self._buffer.first_steps(results[0].time_steps).with_scalars_on_host()
        rollouts = {name: self._to_rollout(name, filled, request, results) for name in self.groups}
        if not self.is_vector:
            checkpoints = [checkpoint for result in results for checkpoint in result.checkpoints]
            self._checkpoints = [
                each
                and self._with_episode(each, index, filled["actions"][index], request.attributes)
                for index, each in enumerate(checkpoints)
            ]
        self._buffer.clear()
        failures = [failure for result in results for failure in result.failures]
        for name, rollout in rollouts.items():
            rollouts[name] = replace(
                rollout, failures=failures, checkpoints=tuple(self._checkpoints)
            )
            failures = []  # each is told once
        return rollouts

    def _to_rollout(
        self,
        policy: str,
        buffer: RolloutBuffer,
        request: RolloutRequest,
        results: list[RolloutResult],
    ) -> Rollout:
        """Copy one policy's rows out of a full buffer."""
        group, rows = self.groups[policy], self.groups.rows_of(policy, len(buffer.endings))
        if isinstance(request.actor, GroupedActor):
            sizes = self.config.step_sizes(
                request.actor.actors[policy], group.spaces.observations.size
            )
            buffer = buffer.of_rows(rows, sizes)
        before = EpisodeTotals(*(totals[rows] for totals in self._episodes))
        batch, episode_lengths, after = buffer.to_batch(before, self.is_vector)
        self._episodes.lengths[rows], self._episodes.returns[rows] = after
        infos: dict[str, list[float]] = {}
        for row, key, value in sorted(entry for result in results for entry in result.logged):
            if row % self.rows_per_env in group.agents:
                infos.setdefault(key, []).append(value)
        return Rollout(
            self._with_a_stream_per_episode(batch) if self.is_vector else batch,
            steps=int(np.count_nonzero(buffer.endings != ABSENT)),
            episode_lengths=episode_lengths,
            infos=infos,
            level=contract.highest_level(result.level for result in results),
        )

    def _with_a_stream_per_episode(self, batch: Batch) -> Batch:
        """Give each episode of a vector environment a number of its own in `Batch.streams`."""
        rows, is_new, is_cut = batch.streams, batch.starts_episode, batch.endings == Ending.CUT
        new_streams = self._streams_begun + np.cumsum(is_new) - 1
        streams = np.where(is_new, new_streams, self._stream_of_row[rows])
        self._streams_begun += int(is_new.sum())
        self._stream_of_row[rows[is_cut]] = streams[is_cut]
        return replace(batch, streams=streams)

    def _with_episode(
        self, checkpoint: EnvCheckpoint, index: int, actions: np.ndarray, attributes: Attributes
    ) -> EnvCheckpoint:
        """Add an environment's episode so far to its checkpoint, from this batch's actions."""
        length, previous = int(self._episodes.lengths[index]), self._checkpoints[index]
        earlier = previous.actions if previous and length > len(actions) else actions[:0]
        recent, episode_actions = actions[max(len(actions) - length, 0) :], None
        if earlier is not None and earlier.nbytes + recent.nbytes <= MAX_ACTION_LOG_BYTES:
            episode_actions = np.concatenate([earlier, recent])
        changes = {-1: attributes} if attributes else {}
        if previous and length >= len(actions):  # its reset came before this batch
            is_changed = attributes != previous.latest_attributes
            changes = previous.attributes | (
                {length - len(actions): attributes} if is_changed else {}
            )
        reward = float(self._episodes.returns[index])
        return replace(
            checkpoint, actions=episode_actions, length=length, reward=reward, attributes=changes
        )


class LocalSampler(Sampler):
    """Steps all environments in the calling process."""

    def __init__(self, config: EnvConfig) -> None:
        self._collector = Collector(config, range(config.envs))
        env, self.is_vector = self._collector.env, self._collector.is_vector
        super().__init__(replace(config, envs=env.num_envs) if self.is_vector else config)
        self._describe([self._collector.description])
        self.local_env = self._collector.first_env
        self._model: Array = None

    @property
    def gives_plain_arrays(self) -> bool:
        """Whether the environment is one whose steps can stay on a device."""
        return isinstance(env := self._collector.env, GymVecEnv) and env.gives_plain_arrays

    def keep_beside(self, model: Array) -> None:
        """Keep all steps on a tensor's device. The actors must then take and give tensors."""
        self._model = model
        self._collector.keep_beside(model)

    def submit(self, job: Callable[[], Result]) -> Callable[[], Result]:
        is_worth_it = self.config.envs >= ENVS_FOR_A_THREAD and usable_cores() > 1
        return in_a_thread(job) if is_worth_it and self.is_vector else job

    def play(self, request: EvaluationRequest) -> list[Episode]:
        return self._collector.play(request)

    def close(self) -> None:
        self._collector.close()

    @property
    def _has_filler_steps(self) -> bool:
        return self._collector.env.has_filler_steps

    def _allocate(self, layout: BufferLayout) -> RolloutBuffer:
        return layout.allocate() if self._model is None else layout.allocate_beside(self._model)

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
