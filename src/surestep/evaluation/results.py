"""The result of an evaluation, its comparison with baselines, and their table."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NamedTuple, Self

from surestep.data.trajectory import Trajectory
from surestep.envs.contract import highest_level
from surestep.envs.info_totals import sum_of
from surestep.rollout.evaluation import SUCCESS, Episode
from surestep.util.formatting import as_text, figure

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """The mean of some paired differences, and Student's 95% interval.

    Attributes:
        mean: The mean difference.
        low: The interval's lower end, or NaN for a single pair.
        high: The interval's upper end, or NaN for a single pair.
    """

    mean: float
    low: float
    high: float

    @classmethod
    def between(cls, first: Sequence[float], second: Sequence[float]) -> Self:
        """Return `first` less `second`, whose entries of one index belong together."""
        from scipy.special import stdtrit  # slow to import

        gaps = [a - b for a, b in zip(first, second, strict=True)]
        mean, half = statistics.fmean(gaps), math.nan
        if len(gaps) > 1:
            error = statistics.stdev(gaps) / math.sqrt(len(gaps))
            half = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2)) * error
        return cls(mean, mean - half, mean + half)

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" ({figure(self.low)} to {figure(self.high)})"
        return figure(self.mean) + interval


@dataclass(frozen=True)
class Evaluation:
    """The result of an evaluation. Returns are undiscounted, and in the environment's own units.

    Attributes:
        mean: The mean of `returns`.
        std: Their standard deviation.
        returns: One for each episode.
        lengths: Each episode's steps.
        capped: How many episodes never ended, and were cut.
        level: The curriculum level that was played, if the environment has a curriculum.
        name: The policy's name in the table.
        infos: For each entry of `log_info`, a value for each episode. NaN says that it had none.
        success_rate: The share of episodes whose last `info["is_success"]` was true, or None.
        trajectories: With `record` or `plot`, each episode's steps.
        baselines: The evaluation of each baseline on the same episodes, by its name.
        differences: For each baseline, this policy's return less the baseline's.
        limits: Those that the agent was trained under. `costs` has its figures for them.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    capped: int
    level: int | None = None
    _: KW_ONLY
    name: str = field(default="", compare=False, repr=False)
    infos: dict[str, list[float]] = field(default_factory=dict)
    success_rate: float | None = None
    trajectories: list[Trajectory] = field(default_factory=list, compare=False, repr=False)
    baselines: dict[str, "Evaluation"] = field(default_factory=dict)
    differences: dict[str, Difference] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, episodes: list[Episode], log_info: Iterable[str] = (), name: str = ""
    ) -> "Evaluation":
        returns = [episode.reward for episode in episodes]
        successes = [episode.infos.get(SUCCESS) for episode in episodes]
        has_successes = any(each is not None for each in successes)
        return cls(
            statistics.fmean(returns),
            statistics.pstdev(returns),
            returns,
            [episode.length for episode in episodes],
            sum(episode.capped for episode in episodes),
            highest_level(episode.level for episode in episodes),
            name=name,
            infos={key: [x.infos.get(key, math.nan) for x in episodes] for key in log_info},
            success_rate=statistics.fmean(x or 0 for x in successes) if has_successes else None,
            trajectories=[x.trajectory for x in episodes if x.trajectory is not None],
        )

    @property
    def info_means(self) -> dict[str, float]:
        """The mean of each entry of `log_info`, over the episodes that had a value."""
        known = {key: [x for x in each if not math.isnan(x)] for key, each in self.infos.items()}
        return {key: statistics.fmean(values) for key, values in known.items() if values}

    @property
    def costs(self) -> dict[str, float]:
        """For each key of `limits` that the episodes had, the mean of its sum over an episode."""
        means = self.info_means
        return {key: means[sum_of(key)] for key in self.limits if sum_of(key) in means}

    def table(self) -> str:
        """Return a table of this policy and its baselines, as `surestep eval` prints it."""
        results = [self, *self.baselines.values()]
        columns = {
            "Policy": [as_text(x.name) for x in results],
            "Return": [figure(x.mean) for x in results],
            "Std": [figure(x.std) for x in results],
            "Length": [figure(statistics.fmean(x.lengths)) for x in results],
        }
        table = list(columns.items())
        if any(x.success_rate is not None for x in results):
            table.append(("Success", [f"{x.success_rate or 0:.0%}" for x in results]))
        limits = {sum_of(key): f" (limit {figure(x)})" for key, x in self.limits.items()}
        for key in self.infos:
            means = (x.info_means.get(key) for x in results)
            table.append(
                (
                    as_text(key) + limits.get(key, ""),
                    ["-" if x is None else figure(x) for x in means],
                )
            )
        if self.baselines:
            title = f"{as_text(self.name)}'s lead (95% interval)"
            table.append((title, ["", *map(str, self.differences.values())]))
        cells = [_aligned([title, *each], not index) for index, (title, each) in enumerate(table)]
        lines = ["  ".join(row).rstrip() for row in zip(*cells, strict=True)]
        same = ", with the same seeds for each policy" if self.baselines else ""
        return "\n".join([*lines, f"Means of {len(self.returns):,} episodes{same}."])

    def as_json(self) -> dict[str, Any]:
        """Return the figures as JSON data, without what was not asked for."""
        data = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.compare and not (each.kw_only and value in (None, {})):
                data[each.name] = _json_of(value)
        return data


def _json_of(value: Any) -> Any:
    if isinstance(value, Evaluation):
        return value.as_json()
    if isinstance(value, Difference):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _json_of(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_json_of, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _aligned(cells: list[str], to_the_left: bool) -> list[str]:
    width = max(map(len, cells))
    return [cell.ljust(width) if to_the_left else cell.rjust(width) for cell in cells]
