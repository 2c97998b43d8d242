"""Samplers whose copies step in lockstep, and their bookkeeping, wherever those run."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from surestep.data.batch import Batch, Ending
from surestep.data.rollout_buffer import ABSENT, RUNNING, GridLayout, RolloutBuffer
from surestep.envs.checkpoint import MAX_ACTION_LOG_BYTES, Bookmark, Position
from surestep.envs.contract import highest
from surestep.errors import log
from surestep.nets.actor import Actor
from surestep.rollout.copies import Report, unequal_copies
from surestep.rollout.evaluation import Episode, EvaluationRequest
from surestep.rollout.group import EnvGroup, open_group
from surestep.rollout.sampler import (
    EnvConfig,
    Meanwhile,
    Rollout,
    RolloutRequest,
    Sampler,
    warn_of_fresh_episodes,
)
from surestep.spaces import Spaces
from surestep.spaces.actions import ActionCodec

Opening = tuple[Spaces, int | None]  # and the team's size


def fitting_workers(envs: int, cores: int) -> int:
    """The fewest workers that finish a batch as early as one on every core would."""
    return math.ceil(envs / math.ceil(envs / cores))


class GridSampler(Sampler):
    agent_count: int | None = None  # the agents of a copy, if it is a multi-agent environment

    def __init__(self, env_config: EnvConfig) -> None:
        self.env_config = env_config
        self._positions: list[Position | None] = []
        self._layout: GridLayout | None = None
        self._grid: RolloutBuffer | None = None

    @property
    def width(self) -> int:
        """The lines of a copy."""
        return self.agent_count or 1

    def collect(self, order: RolloutRequest, steps: int, meanwhile: Meanwhile = None) -> Rollout:
        rollout = self._collect_once(order, steps, meanwhile)
        if not self.agent_count:
            return rollout
        while rollout.steps < steps:  # some agents were absent
            done, left = order.steps_before + rollout.steps, order.restarts_left
            rest = replace(order, steps_before=done, restarts_left=left - len(rollout.failures))
            rollout = rollout.then(self._collect_once(rest, steps - rollout.steps, None))
        if rollout.steps > order.steps_left:
            last = int(order.steps_left)
            rollout = replace(rollout, batch=rollout.batch[:last], steps=last)
        return replace(rollout, positions=(None,) * self.env_config.envs)

    def restore(self, positions: Sequence[Position | None], actor: Actor) -> None:
        if self.agent_count:
            return warn_of_fresh_episodes("A multi-agent environment")
        reasons = self._restore(list(positions), actor.codec)
        self._positions = [
            None if reason else position
            for position, reason in zip(positions, reasons, strict=True)
        ]
        if failed := [reason for reason in reasons if reason]:
            log.warning(
                f"{len(failed)} of {len(reasons)} environments could not be restored: {failed[0]}. "
                "Their episodes count as truncated and fresh ones start, so this run differs from "
                "an uninterrupted one. get_state() and set_state() methods would make it exact."
            )

    def _collect_once(self, order: RolloutRequest, steps: int, meanwhile: Meanwhile) -> Rollout:
        lines = self.env_config.envs * self.width
        layout = GridLayout.of(self.spaces, order.actor, lines, -(-steps // lines))
        if self._grid is None or layout != self._layout:
            self._grid, self._layout = self._allocate(layout), layout
        self._positions = self._positions or [None] * lines
        reports = self._fill(self._grid, order, meanwhile)
        rollout = _harvest(self._grid, reports, self._positions)
        self._grid.clear()
        self._positions = list(rollout.positions)
        return rollout

    def _shares(self, workers: int) -> list[range]:
        edges = [self.env_config.envs * share // workers for share in range(workers + 1)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _adopt(self, openings: list[Opening]) -> None:
        """What the workers found when they made their copies."""
        (self.spaces, self.agent_count), *others = openings
        for spaces, agent_count in others:
            if mismatch := self.spaces.mismatch(spaces):
                raise unequal_copies(self.env_config, mismatch)
            if agent_count != self.agent_count:
                raise unequal_copies(
                    self.env_config, f"agents are {agent_count}, not {self.agent_count}"
                )

    def steps_in_flight(self) -> int:
        grid = self._grid
        return 0 if grid is None else int(grid.filled[:, 0].sum())

    def _allocate(self, layout: GridLayout) -> RolloutBuffer:
        return layout.zeros()

    @abstractmethod
    def _fill(
        self, grid: RolloutBuffer, order: RolloutRequest, meanwhile: Meanwhile
    ) -> list[Report]: ...

    @abstractmethod
    def _restore(
        self, positions: list[Position | None], codec: ActionCodec
    ) -> list[str | None]: ...


class LocalSampler(GridSampler):
    """All environments in the calling process."""

    def __init__(self, env_config: EnvConfig) -> None:
        super().__init__(env_config)
        self._group = open_group(env_config, range(env_config.envs))
        self._adopt([(self._group.copies.spaces, self._group.copies.agent_count)])

    def play(self, match: EvaluationRequest) -> list[Episode]:
        return self._group.copies.play(match)

    def close(self) -> None:
        self._group.copies.close()

    def _fill(
        self, grid: RolloutBuffer, order: RolloutRequest, meanwhile: Meanwhile
    ) -> list[Report]:
        return [self._group.fill(grid, order)]

    def _restore(self, positions: list[Position | None], codec: ActionCodec) -> list[str | None]:
        assert isinstance(self._group, EnvGroup)
        return self._group.restore(positions, codec)


def _harvest(grid: RolloutBuffer, reports: list[Report], before: list[Position | None]) -> Rollout:
    """Copy a full grid out as a batch, and carry each environment's episode across its edges."""
    columns = grid.rewards.shape[1]
    streams, last_columns = np.nonzero(grid.endings)
    endings = grid.endings[streams, last_columns]
    last_rows = streams * columns + last_columns
    lengths = np.diff(last_rows, prepend=-1)
    first_rows = last_rows - lengths + 1

    episode_lengths = lengths.copy()
    episode_returns = np.add.reduceat(grid.rewards.ravel(), first_rows)
    for segment, position in zip(np.flatnonzero(first_rows % columns == 0), before, strict=True):
        if position is not None:
            episode_lengths[segment] += position.length
            episode_returns[segment] += position.reward

    bookmarks = [bookmark for report in reports for bookmark in report.bookmarks]
    positions = []
    for line, segment in enumerate(np.flatnonzero(last_columns == columns - 1)):
        if endings[segment] == Ending.CUT:
            actions = grid.actions[line, columns - lengths[segment] :]
            so_far = int(episode_lengths[segment]), float(episode_returns[segment])
            positions.append(_position(bookmarks[line], before[line], actions, *so_far))
        else:
            positions.append(_position(bookmarks[line], None, grid.actions[line, :0], 0, 0.0))

    kept = endings > RUNNING
    whole = kept & (endings != Ending.CUT)
    times = np.arange(grid.rewards.size) - np.repeat(last_rows + 1 - episode_lengths, lengths)
    kept_steps = np.repeat(kept, lengths).reshape(grid.rewards.shape)
    batch = Batch(
        observations=grid.observations[kept_steps],
        states=grid.states[kept_steps],
        actions=grid.actions[kept_steps],
        behaviour=grid.behaviour[kept_steps],
        rewards=grid.rewards[kept_steps],
        times=times[kept_steps.ravel()],
        life_lost=grid.life_lost[kept_steps],
        lengths=lengths[kept],
        endings=endings[kept],
        last_observations=grid.last_observations[streams[kept], last_columns[kept]],
        last_states=grid.last_states[streams[kept], last_columns[kept]],
        streams=streams[kept],
        starts_episode=(episode_lengths == lengths)[kept],
        episode_returns=episode_returns[whole],
    )
    infos: dict[str, list[float]] = {}
    for _, key, value in sorted(info for report in reports for info in report.infos):
        infos.setdefault(key, []).append(value)
    failures = [failure for report in reports for failure in report.failures]
    level = highest(report.level for report in reports)
    steps = grid.rewards.size - int(np.count_nonzero(endings == ABSENT))
    return Rollout(batch, steps, episode_lengths[whole], infos, failures, tuple(positions), level)


def _position(
    bookmark: Bookmark | None,
    before: Position | None,
    actions: np.ndarray,
    length: int,
    reward: float,
) -> Position:
    """`actions` are this batch's share of an episode of `length` steps so far."""
    earlier = before.actions if before is not None and length > len(actions) else actions[:0]
    if earlier is None or earlier.nbytes + actions.nbytes > MAX_ACTION_LOG_BYTES:
        return Position(bookmark, None, length, reward)
    return Position(bookmark, np.concatenate([earlier, actions]), length, reward)
