"""Demonstrated episodes as a learner's `Batch`, with the teacher's action at each step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from surestep.agent import Agent
from surestep.data.batch import Batch, Ending, cost_count, fields_by_key
from surestep.data.trajectory import Trajectory
from surestep.errors import InputError, brief
from surestep.maths.arrays import as_numbers
from surestep.maths.distributions import MASKED
from surestep.nets.actor import Actor
from surestep.spaces.tree import BadValue, part_of


@dataclass(frozen=True)
class Examples:
    """Steps to imitate.

    Attributes:
        batch: The episodes as they were played. Its `behaviour` only marks the action masks.
        labels: [steps, action_size], the teacher's actions as flat numbers in the space's units.
        is_whole: [steps], whether the reward and the next observation are known too.
    """

    batch: Batch
    labels: np.ndarray
    is_whole: np.ndarray

    @classmethod
    def of(cls, agent: Agent, trajectories: list[Trajectory]) -> Self:
        """Check episodes against the agent's spaces, and label them with their own actions."""
        parts = []
        for number, trajectory in enumerate(trajectories):
            try:
                parts.append(_of_episode(agent, trajectory))
            except BadValue as error:
                raise InputError(f"Episode {number} of the demonstrations has {error}.") from None
        batches, labels, is_whole = zip(*parts, strict=True)
        return cls(Batch.concatenate(batches), np.concatenate(labels), np.concatenate(is_whole))

    def __len__(self) -> int:
        return len(self.labels)

    def followed_by(self, later: Self) -> Self:
        labels, is_whole = np.r_[self.labels, later.labels], np.r_[self.is_whole, later.is_whole]
        return type(self)(Batch.concatenate([self.batch, later.batch]), labels, is_whole)

    def labelled_by(self, teacher: Actor) -> Self:
        """Return the same steps, with what a teacher would do that had watched each episode."""
        batch, codec, labels = self.batch, teacher.codec, []
        invalid = batch.behaviour[:, : codec.options] <= MASKED
        for step, time in enumerate(batch.times):
            if not time:
                states = teacher.initial_states(1)
            masked = invalid[step : step + 1] if invalid.any() else None
            actions, _, _, states = teacher.act(batch.observations[[step]], states, masked, None)
            labels.append(codec.values_of(actions[0]))
        return replace(self, labels=np.concatenate(labels))

    def with_states_of(self, actor: Actor) -> Batch:
        """Return the batch with the states of a policy that has memory or `see_previous`."""
        batch = self.batch
        states = actor.initial_states(len(batch.lengths))
        before = np.zeros((len(batch), actor.state_size), np.float32)
        for episodes, rows in _in_time_order(batch) if actor.state_size else ():
            before[rows], seen = states[episodes], batch.observations[rows]
            after = actor.act(seen, states[episodes], None, None).next_states
            if previous := actor.previous:  # it must hold the action that was taken
                rest = after[:, : -previous.record_size]
                after = previous.states_after(rest, seen, batch.actions[rows])
            states[episodes] = after
        return replace(batch, states=before, last_states=states)


def _in_time_order(batch: Batch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield for each time step the episodes that are that long, and their rows."""
    first_rows = batch.first_rows
    for time in range(batch.lengths.max()):
        episodes = np.flatnonzero(batch.lengths > time)
        yield episodes, first_rows[episodes] + time


def _of_episode(agent: Agent, episode: Trajectory) -> tuple[Batch, np.ndarray, np.ndarray]:
    count, observations, actions = len(episode), agent.spaces.observations, agent.spaces.actions
    rows = np.zeros((count + 1, observations.size), np.float32)
    for leaf in observations.leaves:
        shape = np.shape(part_of(episode.observations, leaf.path, "observations"))
        if shape != (count, *leaf.shape):
            raise leaf.error(f"array of shape {shape}, and needs {(count, *leaf.shape)}")
    with np.errstate(over="ignore"):
        observations.write_batch(episode.observations, rows[:-1])
        rows[-1] = rows[-2]
        if episode.final_observation is not None:
            observations.write(episode.final_observation, rows[-1])
    for step in np.flatnonzero(~np.isfinite(rows[:, : observations.numbers]).all(1))[:1]:
        raise BadValue(f"an observation that is not finite, at step {step}")
    labels = actions.values_of(episode.actions, count)
    for step in np.flatnonzero(actions.outside(labels).any(1))[:1]:
        raise BadValue(f"the action {labels[step]} at step {step}, outside {brief(actions.space)}")

    has_rewards, rewards = episode.rewards is not None, as_numbers(episode.rewards)
    if has_rewards and (rewards is None or rewards.size != count or not np.isfinite(rewards).all()):
        raise BadValue("rewards that are not one finite number for each step")
    is_whole = np.full(count, has_rewards)
    is_whole[-1] &= episode.terminated or episode.final_observation is not None
    steps = {"rewards": np.zeros(count) if rewards is None else rewards.ravel().astype(np.float64)}
    keyed = fields_by_key(agent.algorithm)
    for key, field in keyed.items():
        values = episode.infos.get(key, np.full(count, np.nan))
        known = np.where(np.isnan(values), field.default, values).astype(field.dtype)
        field.put(steps, known, cost_count(keyed))
        is_whole &= ~(np.isnan(values) & bool(field.key_setting))

    codec = agent.learner.policy.actions
    behaviour = np.zeros((count, codec.distribution.parameter_size), np.float32)
    behaviour[:, : codec.options][_invalid(agent, episode, rows[:-1], labels)] = MASKED
    steps |= {"observations": rows[:-1], "states": np.zeros((count, 0), np.float32)}
    steps |= {"actions": codec.encode(labels).astype(np.float32), "behaviour": behaviour}
    batch = Batch.from_segments(
        steps,
        np.zeros(1, np.int64),
        np.array([count]),
        endings=np.full(1, Ending.TERMINATED if episode.terminated else Ending.TRUNCATED, np.int8),
        last_observations=rows[-1:],
        last_states=np.zeros((1, 0), np.float32),
        streams=np.zeros(1, np.int64),
        episode_returns=np.zeros(0),
    )
    return batch, labels, is_whole


def _invalid(agent: Agent, episode: Trajectory, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return [steps, options], True where an action mask ruled an option out."""
    codec = agent.spaces.actions
    invalid = np.zeros((len(rows), codec.options), bool)
    if episode.masks is not None:
        if episode.masks.shape != invalid.shape:
            raise BadValue(f"masks of shape {episode.masks.shape}, for {codec.options} options")
        invalid = episode.masks == 0
    if columns := agent.spaces.mask_columns:
        invalid = codec.invalid_under(rows[:, columns], invalid)
    for step in np.flatnonzero((invalid & codec.one_hot(labels)).any(1))[:1]:
        raise BadValue(f"an action that its mask rules out, at step {step}")
    return invalid
