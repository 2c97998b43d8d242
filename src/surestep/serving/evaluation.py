"""Evaluating on the episodes that clients play."""

from dataclasses import dataclass, field

import numpy as np

from surestep.agent import Agent
from surestep.evaluation import Evaluation
from surestep.rollout.evaluation import Episode
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.service import Service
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


class EvaluationBatcher(InferenceBatcher):
    """The first episodes to begin count. The first to end would be the short ones."""

    def __init__(
        self, agent: Agent, noise: np.random.Generator | None, episodes: int, cap: int
    ) -> None:
        super().__init__(agent, noise)
        self._episodes, self._cap, self.finished = episodes, cap, 0
        self.scores: dict[EpisodeSlot, _Score] = {}

    def begin(self, slot: EpisodeSlot) -> None:
        if len(self.scores) < self._episodes:
            self.scores[slot] = _Score()

    def record(
        self, slot: EpisodeSlot, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        if (score := self.scores.get(slot)) and not score.is_over:
            score.reward, score.length = score.reward + reward, score.length + 1
            score.is_capped = score.length == self._cap and not (terminated or truncated)
            score.is_over = terminated or truncated or score.is_capped
            if terminated or truncated:
                score.reports = slot.reports
            self.finished += score.is_over

    def abandon(self, slot: EpisodeSlot) -> None:
        """The next episode to begin takes its place."""
        super().abandon(slot)
        if slot in self.scores and not self.scores[slot].is_over:
            del self.scores[slot]


def awaited(service: Service[EvaluationBatcher], episodes: int) -> str:
    """What an evaluation still lacks, if anything."""
    for name, batcher in service.batchers.items():
        if batcher.finished < episodes:
            return f"{episodes - batcher.finished:,} more episodes of {name or 'the shared policy'}"
    if late := service.launcher and service.launcher.yet_to_step():  # it may name another policy
        return f"the first step of simulator {late[0]}"
    return "" if service.batchers else "a client"


def evaluation_of(batchers: dict[str, EvaluationBatcher]) -> ServedEvaluation:
    named = {name: _pooled([batchers[name]], {}) for name in sorted(batchers) if name != SHARED}
    return _pooled(list(batchers.values()), named)


def _pooled(
    batchers: list[EvaluationBatcher], policies: dict[str, ServedEvaluation]
) -> ServedEvaluation:
    episodes: list[Episode] = []
    reports: dict[str, list[float]] = {}
    for batcher in batchers:
        for score in batcher.scores.values():
            episodes.append(
                Episode(len(episodes), score.reward, score.length, score.is_capped, None)
            )
            for name, value in score.reports.items():
                reports.setdefault(name, []).append(value)
    return ServedEvaluation(**vars(Evaluation.of(episodes)), reports=reports, policies=policies)
