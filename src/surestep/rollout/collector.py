"""The collector: the one loop that acts, steps a `VecEnv`, and records into a rollout buffer.

Each process that steps environments has one collector. What it records does not depend on how the
environments are divided among processes.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from surestep.data.rollout_buffer import ABSENT, FAILED, RUNNING, RolloutBuffer
from surestep.envs import contract, pitfalls
from surestep.envs.attributes import Attributes
from surestep.envs.checkpoint import MAX_REPLAY_SECONDS, EnvCheckpoint, NotRestored
from surestep.envs.groups import Groups
from surestep.envs.heartbeat import Monitor
from surestep.envs.info_totals import InfoTotals, with_a_statistic
from surestep.envs.instances import EnvConfig, EnvInstances, as_vec_env
from surestep.envs.on_device import DeviceVecEnv
from surestep.envs.record import EnvRecord
from surestep.envs.vec_env import SeparateEnvs, SyncVecEnv, VecStep
from surestep.errors import USER_ERRORS, EnvError, InputError, summary
from surestep.maths.arrays import Array, beside, write_where
from surestep.nets.actor import Actor
from surestep.rollout.evaluation import Episode, EvaluationRequest, play_episodes
from surestep.settings.run import MAX_ENVS
from surestep.spaces.actions import ActionCodec
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

MAX_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class RolloutRequest:
    """One batch to collect.

    Attributes:
        actor: The policy that acts.
        steps_before: The run's steps so far, which name this batch's random numbers.
        steps: The steps wanted. Environments in lockstep may take a few more.
        steps_left: The most steps that the batch may hold.
        restarts_left: How many failed environments may still be replaced.
        first_t: The time step to begin at. It is later for a worker that replaces a lost one.
        attributes: What is to be set on each environment first.
    """

    actor: Actor
    steps_before: int
    steps: int
    steps_left: float = math.inf
    restarts_left: int = 0
    first_t: int = 0
    attributes: Attributes = field(default_factory=dict)

    def step_number(self, t: int, index: int, envs: int, rows_per_env: int) -> int:
        """Return the number within the run of one environment's step, for a message."""
        return self.steps_before + (t * envs + index) * rows_per_env + 1


@dataclass
class RolloutResult:
    """What a collector reports beside the buffer that it has filled.

    Attributes:
        time_steps: How much of the buffer's time axis is filled.
        checkpoints: One for each environment. None for an environment that cannot be restored.
        logged: A (row, key, value) for each logged `info` value at an episode's end.
        failures: A message for each environment that was replaced.
        level: The highest curriculum level.
        written_files: What the environments wrote in the collector's first batch.
    """

    time_steps: int
    checkpoints: list[EnvCheckpoint | None] = field(default_factory=list)
    logged: list[tuple[int, str, float]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    level: int | None = None
    written_files: pitfalls.WrittenFiles = field(default_factory=dict)


class Description(NamedTuple):
    """What a collector has found out about its environments by making them."""

    groups: Groups
    record: EnvRecord


class Collector:
    """Makes some of a run's environments, and collects from them.

    Args:
        config: The run's environments.
        indices: Which of them this collector makes. With none, it only evaluates, on the
            environment whose number is `indices.start`.
        monitor: Is told of each step, for `step_timeout`.
        salt: Gives other random numbers than a lost predecessor had.
    """

    def __init__(
        self,
        config: EnvConfig,
        indices: range,
        monitor: Monitor | None = None,
        salt: tuple[int, ...] = (),
    ) -> None:
        self.config, self.indices, self._salt = config, indices, salt
        self._instances, self._files = EnvInstances(monitor), pitfalls.FileWatch()
        try:
            envs = self._make_envs()
            self.env = as_vec_env(envs, config.factory, config.info_keys)
            record = EnvRecord.of(envs[0], *config.factory.makers())
        except BaseException:
            self.close()
            raise
        # A user's vector environment seeds and places its own environments, and cannot be mended.
        self.is_vector = not isinstance(self.env, SeparateEnvs)
        self._evaluation_env = None if indices else envs[0]
        self.first_env = envs[0]
        self._states: Array = np.zeros((len(self.env.observations), 0), np.float32)
        self._unstarted = {0} if self.is_vector else set(range(self.env.num_envs))
        self._info_totals = InfoTotals(len(self._states), with_a_statistic(config.info_keys.logged))
        self._failures_in_a_row = [0] * self.env.num_envs
        self.description, self._has_collected = Description(self.env.groups, record), False
        self._watch = None if self.is_vector else pitfalls.ActionSpaceWatch(envs[0], config.label)
        for env in envs if config.factory.members else envs[:1]:
            pitfalls.notify_of_wrappers(env, config.label)

    def keep_beside(self, model: Array) -> None:
        """Keep a vector environment's steps on a tensor's device. This comes before the first."""
        config = self.config
        arguments = self.first_env, config.factory.settings, config.label, config.info_keys
        self.env, self._states = DeviceVecEnv(model, *arguments), beside(model, self._states)

    def collect(self, buffer: RolloutBuffer, request: RolloutRequest) -> RolloutResult:
        """Fill a cleared buffer, which has a row for each row of this collector's `VecEnv`."""
        if self._has_collected:
            return self._collect(buffer, request)
        self._has_collected, env = True, self.env
        envs = env.envs if isinstance(env, SeparateEnvs) else []
        with self._files.stepping(zip(self.indices, envs, strict=False)):
            result = self._collect(buffer, request)
        first, spaces = envs[0] if envs else self.first_env, env.groups.first_spaces
        pitfalls.notify_of_unused_masks(first, env.reset_info, spaces, self.config.label)
        return replace(result, written_files=self._files.written)

    def _collect(self, buffer: RolloutBuffer, request: RolloutRequest) -> RolloutResult:
        env, result = self.env, RolloutResult(buffer.steps)
        actor = replace(request.actor, is_batched=True) if self.is_vector else request.actor
        has_fillers = env.has_filler_steps  # the buffer then has room for them
        first_row = None if self.is_vector else self.indices.start * env.rows_per_env
        observations, states, actions = buffer["observations"], buffer["states"], buffer["actions"]
        behaviour, rewards, progress = buffer["behaviour"], buffer["rewards"], buffer.progress.data
        self._start(request, result)

        def on_failure(index: int | None, error: BaseException, in_reset: bool) -> None:
            steps_done = int(buffer.progress.sum())
            self._recover(index, error, in_reset, t, steps_done, request, result)

        t = buffer.steps - 1
        for t, noise in self._noise(request, buffer.steps):
            observations[:, t] = env.observations
            if actor.state_size:
                states[:, t] = self._states
            env_actions, actions[:, t], behaviour[:, t], self._states = actor.act(
                env.observations, self._states, env.invalid, noise, first_row
            )
            step = env.step(env_actions, on_failure, progress)
            rewards[:, t] = step.rewards
            for name, values in step.fields.items():
                buffer[name][:, t] = values
            is_full = has_fillers and _has_enough(buffer, t, step, request)
            if step.watches:
                self._info_totals.add(step.watched)
                self._info_totals.clear(step.endings == FAILED)
                step.logged += self._info_totals.finish(np.flatnonzero(step.endings > RUNNING))
            if step.has_endings:
                self._end_segments(buffer, t, step, result)
            if is_full:
                break

        result.time_steps = t + 1
        buffer.cut(t, env.observations, self._states)
        result.logged += env.examine(buffer, on_failure)
        self._finish(buffer, result)
        return result

    def play(self, request: EvaluationRequest) -> list[Episode]:
        """Play evaluation episodes on an environment apart from those that train."""
        factory = self.config.eval_factory or self.config.factory
        if request.borrows:
            envs = self.env.envs if isinstance(self.env, SeparateEnvs) else [self.first_env]
            self._unstarted, self._states[...] = set(range(len(envs))), 0
            self._info_totals.clear(slice(None))
            return play_episodes(envs[0], request, factory)
        if self._evaluation_env is None:
            made = 1 if self.is_vector else self.config.envs
            self._evaluation_env = self._instances.make(factory, made + request.share)
        if self.config.eval_factory is None:
            self._instances.set_attributes(self._evaluation_env, request.attributes)
        try:
            return play_episodes(self._evaluation_env, request, factory)
        except EnvError:
            self._instances.release(self._evaluation_env)
            self._evaluation_env = None
            raise

    def restore(
        self, checkpoints: list[EnvCheckpoint | None], codec: ActionCodec
    ) -> list[str | None]:
        """Bring each environment to its checkpoint. Returns why that failed, or None, for each."""
        assert isinstance(self.env, SyncVecEnv)
        deadline = time.monotonic() + MAX_REPLAY_SECONDS
        reasons: list[str | None] = [None] * len(checkpoints)
        for index, checkpoint in enumerate(checkpoints):
            if checkpoint is None:
                continue
            try:
                self.env.restore(index, checkpoint, codec, deadline)
            except NotRestored as error:
                reasons[index] = str(error)
            except USER_ERRORS as error:
                reasons[index] = f"it raised {summary(error)}"
            else:
                self._unstarted.discard(index)
                self._instances.note_attributes(self.env.envs[index], checkpoint.latest_attributes)
                self._size_states(len(checkpoint.policy_state))
                self._states[index] = checkpoint.policy_state
                if checkpoint.info_totals is not None:
                    self._info_totals.totals[index] = checkpoint.info_totals
        return reasons

    def close(self) -> None:
        self._instances.close()

    def _make_envs(self) -> list[Any]:
        """Make this collector's environments, or one vector environment if the user gave that."""

        def make(index: int) -> Any:
            with self._files.making(index):
                return self._instances.make(self.config.factory, index)

        first = make(self.indices.start)
        if contract.is_vector(first):
            return [first]
        if self.config.envs > MAX_ENVS:
            raise InputError(
                f"envs must be at most {MAX_ENVS:,}, except within a batched simulator; got "
                f"{self.config.envs:,}."
            )
        return [first, *map(make, self.indices[1:])]

    def _noise(self, request: RolloutRequest, steps: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each time step with its exploration noise, [rows, noise_size].

        Each row has a generator of its own, so the noise does not depend on the worker that
        draws it. A vector environment is never divided among workers, and has one generator.
        """
        seed, draw = self.config.seed, request.actor.exploration_noise
        rows = len(self.env.observations)
        if self.is_vector:
            rng = rng_for(seed, Purpose.ACTIONS, request.steps_before)
            noises = (draw(rng, rows) for _ in range(steps))
            if isinstance(self.env, DeviceVecEnv):  # in one copy, for which no step has to wait
                noises = beside(self._states, np.stack(list(noises)))
            return enumerate(noises)
        first_row = self.indices.start * self.env.rows_per_env
        rngs = (
            rng_for(seed, Purpose.ACTIONS, row, request.steps_before, *self._salt)
            for row in range(first_row, first_row + rows)
        )
        noise = np.stack([draw(rng, steps) for rng in rngs], 1)
        return enumerate(noise[request.first_t :], request.first_t)

    def _end_segments(
        self, buffer: RolloutBuffer, t: int, step: VecStep, result: RolloutResult
    ) -> None:
        """Record how step `t` ended segments, and clear the recurrent state of their rows."""
        buffer.endings[:, t] = step.endings
        buffer.end_segments(t, step.endings > RUNNING, step.last_observations, self._states)
        if self._states.shape[1]:
            write_where(self._states, 0, (step.endings != RUNNING)[:, None])
        first_row = self.indices.start * self.env.rows_per_env
        result.logged += [
            (first_row + row, key, value)
            for row, key, value in step.logged
            if step.endings[row] != ABSENT
        ]

    def _start(self, request: RolloutRequest, result: RolloutResult) -> None:
        """Begin the first episode of each environment that has none yet."""
        self._size_states(request.actor.state_size)
        if request.attributes:
            for env in self.env.envs if isinstance(self.env, SeparateEnvs) else [self.first_env]:
                self._instances.set_attributes(env, request.attributes)
        if self._unstarted and self.is_vector:

            def fail(index: int | None, error: BaseException, _in_reset: bool) -> None:
                when = f"in its reset before step {request.steps_before + 1:,}"
                raise self._failure(error, index, when) from error

            rng = rng_for(self.config.seed, Purpose.ENVIRONMENT, request.steps_before)
            self.env.reset(draw_reset_seed(rng), fail)
        else:
            for index in sorted(self._unstarted):
                self._start_env(index, request.first_t, request, result)
        self._unstarted.clear()

    def _start_env(
        self, index: int, t: int, request: RolloutRequest, result: RolloutResult
    ) -> None:
        """Give a new environment its seeded first reset, and replace it while that fails."""
        assert isinstance(self.env, SeparateEnvs)
        place = self.indices[index], request.steps_before, t, *self._salt
        rng = rng_for(self.config.seed, Purpose.ENVIRONMENT, *place)
        while True:
            try:
                return self.env.reset_env(index, draw_reset_seed(rng))
            except USER_ERRORS as error:
                when = f"in its reset before step {self._step_number(index, t, request):,}"
                self._replace(index, self._failure(error, index, when), request, result)

    def _recover(
        self,
        index: int | None,
        error: BaseException,
        in_reset: bool,
        t: int,
        steps_done: int,
        request: RolloutRequest,
        result: RolloutResult,
    ) -> None:
        """Replace an environment that failed at time step `t`, or raise if that is not allowed."""
        if self.is_vector or index is None:
            when = f"at step {request.steps_before + steps_done + 1:,}"
            raise self._failure(error, index, when) from error
        when = "in its reset after" if in_reset else "at"
        when += f" step {self._step_number(index, t, request):,}"
        self._replace(index, self._failure(error, index, when), request, result)
        self._start_env(index, t + 1, request, result)

    def _replace(
        self, index: int, failure: EnvError, request: RolloutRequest, result: RolloutResult
    ) -> None:
        assert isinstance(self.env, SeparateEnvs)
        if self.env.has_ended_an_episode[index]:
            self._failures_in_a_row[index] = 0
        while True:
            self._failures_in_a_row[index] += 1
            is_hopeless = self._failures_in_a_row[index] > MAX_FAILURES_IN_A_ROW
            if is_hopeless or len(result.failures) >= request.restarts_left:
                raise failure from failure.__cause__
            result.failures.append(str(failure))
            self._instances.release(self.env.envs[index])
            try:
                successor = self._instances.make(self.config.factory, self.indices[index])
                self._instances.set_attributes(successor, request.attributes)
                return self.env.replace_env(index, successor)
            except EnvError as next_failure:
                failure = next_failure

    def _finish(self, buffer: RolloutBuffer, result: RolloutResult) -> None:
        """Add the environments' checkpoints and their curriculum level to a rollout's result."""
        env = self.env
        if self._watch and isinstance(env, SeparateEnvs):
            self._watch.look(env.envs)
        result.checkpoints = [] if self.is_vector else [None] * env.num_envs
        for index in range(0 if self.is_vector else env.num_envs):
            if FAILED not in buffer.endings[env.rows_of(index)]:
                self._failures_in_a_row[index] = 0
            if isinstance(env, SyncVecEnv):
                try:
                    checkpoint = env.checkpoint(index, self._states[index])
                except USER_ERRORS as error:
                    raise self._failure(error, index, "while its get_state() was saved") from error
                if self._info_totals.keys:
                    totals = self._info_totals.totals[index].copy()
                    checkpoint = replace(checkpoint, info_totals=totals)
                result.checkpoints[index] = checkpoint
        with contract.reporting_errors(self.config.label, f"when asked for its {contract.LEVEL}"):
            result.level = env.get_level()

    def _size_states(self, size: int) -> None:
        if self._states.shape[1] != size:
            self._states = beside(self._states, np.zeros((len(self._states), size), np.float32))

    def _step_number(self, index: int, t: int, request: RolloutRequest) -> int:
        return request.step_number(t, self.indices[index], self.config.envs, self.env.rows_per_env)

    def _failure(self, error: BaseException, index: int | None, when: str) -> EnvError:
        who = "" if index is None else f"Environment {self.indices.start + index} of "
        return contract.env_error(error, who + self.config.label, when)


def _has_enough(buffer: RolloutBuffer, t: int, step: VecStep, request: RolloutRequest) -> bool:
    """Return whether a vector environment, some of whose steps are only resets, may stop at `t`.

    Steps beyond the run's total are marked ABSENT in `step`, and their episodes are cut before.
    """
    steps_done = int(buffer.progress.sum())
    if steps_done > request.steps_left:
        surplus = np.flatnonzero(step.endings != ABSENT)[int(request.steps_left - steps_done) :]
        step.mark(surplus, ABSENT)
        if t:
            seen = buffer["observations"][:, t], buffer["states"][:, t]
            buffer.cut(t - 1, *seen, rows=step.endings == ABSENT)
    return steps_done >= request.steps
