"""Collecting from, and playing on, a vector environment that the user brings."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from surestep.data.trajectories import Decision, TrajectoryBuilder
from surestep.envs import contract
from surestep.envs.checkpoint import Position
from surestep.envs.gym_vector import Tick, VectorDriver, info_of
from surestep.errors import USER_ERRORS, log
from surestep.nets.actor import Actor, Present
from surestep.rollout.evaluation import EPISODE_CAP, Episode, EvaluationRequest
from surestep.rollout.sampler import (
    EnvConfig,
    Meanwhile,
    Rollout,
    RolloutRequest,
    Sampler,
    warn_of_fresh_episodes,
)
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for


class _Copies:
    """The copies of a vector environment, as an actor sees them."""

    def __init__(self, env: Any, label: str) -> None:
        self.driver, self._label = VectorDriver(env, label), label
        self.when = ""  # for messages

    def reset(self, seed: int, state_size: int) -> None:
        with self.blamed():
            self.driver.reset(seed)
        self.present = Present(self._rows(self.driver.observations), state_size)
        self._read_masks()

    def step(
        self, actor: Actor, noise: np.ndarray | None
    ) -> tuple[list[Decision], Tick, np.ndarray]:
        """Each copy's move, what came of it, and the rows of the observations that it led to."""
        present, before = self.present, self.present.states
        actions, samples, parameters = actor.act(present, noise)
        moves = list(
            map(Decision, present.observations, before, samples, parameters, present.states)
        )
        with self.blamed():
            tick = self.driver.step(actions)
        present.observations = rows = self._rows(self.driver.observations)
        if tick.observations is not self.driver.observations:
            rows = self._rows(tick.observations)
        starts_anew = tick.fillers | np.logical_or(tick.terminated, tick.truncated)
        present.states = np.where(starts_anew[:, None], np.float32(0), present.states)
        self._read_masks()
        return moves, tick, rows

    def reward(self, tick: Tick, index: int) -> float:
        reward = tick.rewards[index]
        if isinstance(reward, float) and abs(reward) < contract.LARGEST_REWARD:
            return float(reward)
        with self.blamed(index):
            return contract.as_reward(reward)

    def blamed(self, index: int | None = None) -> AbstractContextManager[None]:
        who = self._label if index is None else f"Environment {index} of {self._label}"
        return contract.blamed(who, self.when)

    def _rows(self, observations: list[Any]) -> np.ndarray:
        codec = self.driver.spaces.observations
        rows = np.zeros((len(observations), codec.size), np.float32)
        try:
            for observation, row in zip(observations, rows, strict=True):
                codec.write(observation, row)
            if np.isfinite(rows[:, : codec.numbers]).all():
                return rows
        except USER_ERRORS:
            pass  # the slower loop finds the culprit
        for index, observation in enumerate(observations):
            with self.blamed(index):
                rows[index] = codec.encode(observation)
        return rows

    def _read_masks(self) -> None:
        for index, mask in enumerate(self.driver.masks):
            if mask is not None or self.present.invalid is not None:
                with self.blamed(index):
                    self.present.set_mask(index, mask, self.driver.spaces.actions)


class VectorSampler(Sampler):
    """It runs in the calling process: a vector environment places its own copies."""

    def __init__(self, env_config: EnvConfig) -> None:
        self._envs = [env_config.env_factory.make()]
        self.env_config = replace(env_config, envs=self._envs[0].num_envs)
        try:
            self._copies = _Copies(self._envs[0], env_config.env_factory.label)
        except BaseException:
            self.close()
            raise
        self.spaces = self._copies.driver.spaces
        self._trajectories = TrajectoryBuilder()
        self._has_started = False
        # Only these make a copy of a last observation before the reset can overwrite it.
        driver = self._copies.driver
        self._trusts_last_observations = driver.mode is not AutoresetMode.SAME_STEP or isinstance(
            driver.env.unwrapped, SyncVectorEnv
        )

    def collect(self, order: RolloutRequest, steps: int, meanwhile: Meanwhile = None) -> Rollout:
        env_config, trajectories, copies, actor = (
            self.env_config,
            self._trajectories,
            self._copies,
            order.actor,
        )
        if not self._has_started:
            copies.when = f"in its reset before step {order.steps_before + 1:,}"
            starts = rng_for(env_config.seed, Purpose.ENVIRONMENT, order.steps_before)
            copies.reset(draw_reset_seed(starts), actor.state_size)
            self._has_started = True
        random = rng_for(env_config.seed, Purpose.ACTIONS, order.steps_before)
        infos: dict[str, list[float]] = {}
        while trajectories.steps < steps:
            copies.when = f"at step {order.steps_before + trajectories.steps + 1:,}"
            moves, tick, rows = copies.step(actor, actor.noise(random, env_config.envs))
            room = int(min(order.steps_left - trajectories.steps, env_config.envs))
            for index in np.flatnonzero(~tick.fillers)[:room].tolist():
                ends = tick.terminated[index], tick.truncated[index]
                outcome = copies.reward(tick, index), rows[index], *ends, _lost_a_life(tick, index)
                trajectories.record(index, moves[index], *outcome)
                if any(ends):
                    self._note(tick, index, infos)
                    self._check_last(moves[index].observation, rows[index], tick, index)
        positions = (None,) * env_config.envs
        return replace(
            trajectories.drain(), infos=infos, positions=positions, level=copies.driver.level
        )

    def restore(self, positions: Sequence[Position | None], actor: Actor) -> None:
        warn_of_fresh_episodes("A vector environment")

    def steps_in_flight(self) -> int:
        return self._trajectories.steps

    def play(self, match: EvaluationRequest) -> list[Episode]:
        if len(self._envs) == 1:
            self._envs.append(self.env_config.env_factory.make())
        return play_vector(self._envs[1], match, self.env_config.env_factory.label)

    def close(self) -> None:
        while self._envs:
            self.env_config.env_factory.release(self._envs.pop())

    def _note(self, tick: Tick, index: int, infos: dict[str, list[float]]) -> None:
        if keys := self.env_config.info_keys:
            with self._copies.blamed(index):
                for key, value in contract.info_numbers(info_of(tick.info, index, keys), keys):
                    infos.setdefault(key, []).append(value)

    def _check_last(self, previous: np.ndarray, last: np.ndarray, tick: Tick, index: int) -> None:
        if self._trusts_last_observations or tick.terminated[index]:
            return
        first = self._copies.present.observations[index]
        if last.tobytes() == first.tobytes() != previous.tobytes():
            self._trusts_last_observations = True  # said once
            log.warning(
                "A truncated episode's final_obs equals the next episode's first observation. If "
                "the environment reuses its array, same-step autoreset has overwritten it: return "
                "a copy, or use another autoreset mode."
            )


def _lost_a_life(tick: Tick, index: int) -> bool:
    return bool(info_of(tick.own_info, index, (contract.LIFE_LOST,)).get(contract.LIFE_LOST))


def play_vector(env: Any, match: EvaluationRequest, label: str) -> list[Episode]:
    """In rounds of one episode per copy, so that short episodes are not favoured."""
    copies, actor, episodes = _Copies(env, label), match.actor, []
    size, cap = copies.driver.size, None if copies.driver.has_time_limit else EPISODE_CAP
    for first in range(0, len(match.episodes), size):
        numbers = match.episodes[first : first + size]
        random = rng_for(match.seed, Purpose.EVALUATION, numbers[0])
        copies.when = "in its reset for evaluation"
        copies.driver.set_level(match.level)
        copies.reset(draw_reset_seed(random), actor.state_size)
        level = copies.driver.level
        totals, length = dict.fromkeys(range(len(numbers)), 0.0), 0
        while totals:
            length += 1
            copies.when = f"at step {length:,} of an evaluation episode"
            _, tick, _ = copies.step(actor, actor.noise(random if match.stochastic else None, size))
            for index in list(totals):
                totals[index] += copies.reward(tick, index)
                ended = tick.terminated[index] or tick.truncated[index]
                if ended or length == cap:
                    total = totals.pop(index)
                    episodes.append(Episode(numbers[index], total, length, not ended, level))
    return sorted(episodes, key=lambda episode: episode.number)
