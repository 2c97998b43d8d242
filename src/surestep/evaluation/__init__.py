"""The result of playing whole episodes."""

import statistics
from dataclasses import dataclass

from surestep.envs.contract import highest_level
from surestep.rollout.evaluation import EPISODE_CAP, Episode

CAP_NOTICE = (
    f"The environment has no time limit, so evaluation episodes were cut at {EPISODE_CAP:,} steps. "
    "--max-episode-steps sets another limit."
)


@dataclass(frozen=True)
class Evaluation:
    """Raw, undiscounted returns. `capped` counts the episodes that never ended.

    `level` is that of the environment's curriculum, if it has one.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int
    level: int | None = None

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        returns = [episode.reward for episode in episodes]
        return cls(
            statistics.fmean(returns),
            statistics.pstdev(returns),
            returns,
            [episode.length for episode in episodes],
            sum(episode.capped for episode in episodes),
            highest_level(episode.level for episode in episodes),
        )
