"""The copies of an environment in one process: making, replacing and closing them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym
import numpy as np

from surestep.envs import contract
from surestep.envs.checkpoint import Bookmark
from surestep.envs.heartbeat import HeartbeatWrapper, Monitor
from surestep.envs.multi_agent import agent_count, core_of
from surestep.errors import USER_ERRORS, EnvError, InputError
from surestep.rollout.evaluation import Episode, EvaluationRequest, play
from surestep.rollout.sampler import EnvConfig, RolloutRequest
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

MAX_FAILURES_IN_A_ROW = 5


class IsVector(InputError):
    """The recipe makes a vector environment, which needs a sampler of its own."""


@dataclass
class Report:
    """What a group has to tell besides its grid."""

    bookmarks: list[Bookmark | None] = field(default_factory=list)  # one for each line
    infos: list[tuple[int, str, float]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    level: int | None = None


class Copies:
    def __init__(
        self, env_config: EnvConfig, indices: range, heartbeat: Monitor | None = None
    ) -> None:
        self.env_config, self.indices, self._heartbeat = env_config, indices, heartbeat
        self._open: list[gym.Env] = []
        self._evaluation_env: gym.Env | None = None
        self.salt: tuple[int, ...] = ()  # for other random numbers than a predecessor's
        self.failures_in_a_row = dict.fromkeys(indices, 0)
        try:
            self.first_made = [self._make() for _ in indices]
            first = self.first_made[0] if indices else self._env_for_evaluation()
            self.spaces = contract.spaces_of(first, env_config.env_factory.label)
            self.agent_count = agent_count(first)
            self.width = self.agent_count or 1  # a copy's lines in the grid
            for env in self.first_made[1:]:
                if mismatch := self.spaces.mismatch(
                    contract.spaces_of(env, env_config.env_factory.label)
                ):
                    raise unequal_copies(env_config, mismatch)
        except BaseException:
            self.close()
            raise

    def noise(self, order: RolloutRequest, columns: int) -> np.ndarray:
        """[columns, lines, size]. Each line has a stream of its own."""
        streams = (
            rng_for(self.env_config.seed, Purpose.ACTIONS, line, order.steps_before, *self.salt)
            for line in range(self.indices.start * self.width, self.indices.stop * self.width)
        )
        return np.stack(
            [order.actor.codec.distribution.noise(each, columns) for each in streams], 1
        )

    def start(
        self,
        index: int,
        order: RolloutRequest,
        column: int,
        reset: Callable[[int], None],
        replace: Callable[[BaseException, str], None],
    ) -> int:
        """Begin a new copy's first episode, on further copies if that fails. Returns its seed."""
        place = index, order.steps_before, column, *self.salt
        stream = rng_for(self.env_config.seed, Purpose.ENVIRONMENT, *place)
        while True:
            try:
                reset(seed := draw_reset_seed(stream))
                return seed
            except USER_ERRORS as error:
                replace(
                    error, f"in its reset before step {self.step_number(index, order, column):,}"
                )

    def step_number(self, index: int, order: RolloutRequest, column: int) -> int:
        return step_number(self.env_config, self.width, index, order, column)

    def blame(self, error: BaseException, index: int, when: str) -> EnvError:
        return contract.failure(
            error, f"Environment {index} of {self.env_config.env_factory.label}", when
        )

    def successor(
        self, env: gym.Env, index: int, failure: EnvError, order: RolloutRequest, report: Report
    ) -> gym.Env:
        """A new copy for one that failed. Raises the failure if that is not allowed any more."""
        while True:
            self.failures_in_a_row[index] += 1
            spent = len(report.failures) >= order.restarts_left
            if spent or self.failures_in_a_row[index] > MAX_FAILURES_IN_A_ROW:
                raise failure from failure.__cause__
            report.failures.append(str(failure))
            self._release(env)
            try:
                return self._make()
            except EnvError as next_failure:
                failure = next_failure

    def play(self, match: EvaluationRequest) -> list[Episode]:
        """Play on a copy apart from those that train."""
        env = self._env_for_evaluation()
        try:
            return play(env, match, self.env_config.env_factory.label)
        except EnvError:
            self._release(env)
            self._evaluation_env = None
            raise

    def close(self) -> None:
        for env in list(self._open):
            self._release(env)

    def _make(self) -> gym.Env:
        env = self.env_config.env_factory.make()
        if contract.is_vector(env):
            self.env_config.env_factory.release(env)
            raise IsVector(f"{self.env_config.env_factory.label} makes a vector environment.")
        if any(core_of(env) is core_of(other) for other in self._open):
            raise InputError(
                f"{self.env_config.env_factory.label} returns the same environment every time. "
                "It must make a new one, so that the copies are independent."
            )
        self._open.append(
            env if self._heartbeat is None else HeartbeatWrapper(env, self._heartbeat)
        )
        return self._open[-1]

    def _release(self, env: gym.Env) -> None:
        if env in self._open:
            self._open.remove(env)
            self.env_config.env_factory.release(env)

    def _env_for_evaluation(self) -> gym.Env:
        if self._evaluation_env is None:
            self._evaluation_env = self._make()
        return self._evaluation_env


def step_number(
    env_config: EnvConfig, width: int, index: int, order: RolloutRequest, column: int
) -> int:
    return order.steps_before + (column * env_config.envs + index) * width + 1


def unequal_copies(env_config: EnvConfig, mismatch: str) -> InputError:
    return InputError(f"The copies of {env_config.env_factory.label} differ: one's {mismatch}.")
