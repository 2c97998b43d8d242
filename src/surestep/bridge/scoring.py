"""Evaluating on the episodes that clients play."""

from dataclasses import dataclass, field

import numpy as np

from surestep.agent import Agent
from surestep.bridge.desk import Desk, Seat
from surestep.bridge.service import Service
from surestep.evaluation import Evaluation
from surestep.rollout.player import Episode
from surestep.storage.run_folder import SHARED


@dataclass(frozen=True)
class ServedEvaluation(Evaluation):
    """Of all policies together. `reports` has the values of each name, in the episodes' order."""

    reports: dict[str, list[float]] = field(default_factory=dict)
    policies: dict[str, "ServedEvaluation"] = field(default_factory=dict)  # the named ones


@dataclass
class _Score:
    reward: float = 0.0
    length: int = 0
    is_over: bool = False
    is_capped: bool = False
    reports: dict[str, float] = field(default_factory=dict)


class ScoringDesk(Desk):
    """The first episodes to begin count. The first to end would be the short ones."""

    def __init__(
        self, agent: Agent, noise: np.random.Generator | None, episodes: int, cap: int
    ) -> None:
        super().__init__(agent, noise)
        self._episodes, self._cap, self.finished = episodes, cap, 0
        self.scores: dict[Seat, _Score] = {}

    def begin(self, seat: Seat) -> None:
        if len(self.scores) < self._episodes:
            self.scores[seat] = _Score()

    def record(
        self, seat: Seat, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        if (score := self.scores.get(seat)) and not score.is_over:
            score.reward, score.length = score.reward + reward, score.length + 1
            score.is_capped = score.length == self._cap and not (terminated or truncated)
            score.is_over = terminated or truncated or score.is_capped
            if terminated or truncated:
                score.reports = seat.reports
            self.finished += score.is_over

    def abandon(self, seat: Seat) -> None:
        """The next episode to begin takes its place."""
        super().abandon(seat)
        if seat in self.scores and not self.scores[seat].is_over:
            del self.scores[seat]


def awaited(service: Service[ScoringDesk], episodes: int) -> str:
    """What an evaluation still lacks, if anything."""
    for name, desk in service.desks.items():
        if desk.finished < episodes:
            return f"{episodes - desk.finished:,} more episodes of {name or 'the shared policy'}"
    if late := service.launcher and service.launcher.yet_to_step():  # it may name another policy
        return f"the first step of simulator {late[0]}"
    return "" if service.desks else "a client"


def evaluation_of(desks: dict[str, ScoringDesk]) -> ServedEvaluation:
    named = {name: _pooled([desks[name]], {}) for name in sorted(desks) if name != SHARED}
    return _pooled(list(desks.values()), named)


def _pooled(desks: list[ScoringDesk], policies: dict[str, ServedEvaluation]) -> ServedEvaluation:
    episodes: list[Episode] = []
    reports: dict[str, list[float]] = {}
    for desk in desks:
        for score in desk.scores.values():
            episodes.append(
                Episode(len(episodes), score.reward, score.length, score.is_capped, None)
            )
            for name, value in score.reports.items():
                reports.setdefault(name, []).append(value)
    return ServedEvaluation(**vars(Evaluation.of(episodes)), reports=reports, policies=policies)
