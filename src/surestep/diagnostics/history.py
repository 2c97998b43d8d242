"""The history of a run's metrics, as columns, and the trend of its return."""

import math
import statistics
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.diagnostics.metrics import METRICS
from surestep.errors import InputError
from surestep.settings.files import read_settings_file, recorded
from surestep.settings.limits import COST, EVAL_COST, overshoot
from surestep.storage.run_folder import (
    SHARED_POLICY,
    MetricsRow,
    RunFolder,
    SecondsByActivity,
    policy_of,
    read_rows,
    read_timing,
)

LARGEST = 1e150  # larger values count as missing, so that squares stay finite
FINAL_SHARE = 0.1  # of the rows, over which a final return is averaged
LEAST_ROWS, FIRST_ROWS, USUAL_WINDOW = 10, 3, 10  # for a trend: in all, at its start, in a window
SIGMAS = 3.0  # the standard errors by which two means must differ
LOST_SHARE = 0.7  # of its gain, that a return must lose to count as collapsed
INFO, MOST_INFO_KEYS = "info/", 12  # how logged `info` values are named, and how many are drawn
Baselines = dict[str, dict[str, float]]  # by a baseline's name, its value of each metric


class History:
    """The logged metrics of one policy. `history[key]` is a column, with NaN for gaps.

    There is a column for each key of `METRICS` and of `info_keys`. `settings` are as in the run's
    settings.toml, and `spent` holds the run's seconds by activity.
    """

    def __init__(
        self, settings: dict[str, Any], spent: SecondsByActivity, policy: str = SHARED_POLICY
    ) -> None:
        self.settings, self.spent, self.policy = settings, spent, policy
        self.last_rejection: Any = None
        logged = settings.get("log_info")
        names = [f"{INFO}{key}" for key in logged] if isinstance(logged, list | tuple) else []
        given = settings.get("limits")
        self.limits = {key: number(given[key]) for key in given} if isinstance(given, dict) else {}
        costs = [prefix + key for prefix in (COST, EVAL_COST) for key in self.limits]
        self._keys = [*METRICS, *names[:MOST_INFO_KEYS], *costs]
        self._values = array("d")  # row by row

    def add(self, row: MetricsRow) -> None:
        """Append a row of metrics. A row without a valid step count is ignored."""
        if not math.isnan(number(row.get("steps"))):
            self._values.extend([number(row.get(key)) for key in self._keys])
            self.last_rejection = row.get("rejection") or self.last_rejection

    def __len__(self) -> int:
        return len(self._values) // len(self._keys)

    def __getitem__(self, key: str) -> np.ndarray:
        if key.startswith((INFO, COST)) and key not in self._keys:  # only another run has logged it
            return np.full(len(self), math.nan)
        return np.frombuffer(self._values[self._keys.index(key) :: len(self._keys)])

    def has(self, key: str) -> bool:
        """Return whether any row has a value for this metric."""
        return not np.isnan(self[key]).all()

    def setting(self, name: str) -> float:
        """Return a numeric setting of the run, or NaN if it is missing or not a number."""
        return number(self.settings.get(name))

    @property
    def steps(self) -> int:
        """The environment steps taken as of the last row."""
        return int(self._values[-len(self._keys)]) if self._values else 0

    @property
    def env_count(self) -> float:
        """The number of episodes that run side by side: one for each environment or agent."""
        if self.has("parallel_episodes"):
            return float(np.nanmax(self["parallel_episodes"]))
        return next((x for x in map(self.setting, ("envs", "copies")) if x >= 1), 1)

    def record(self, name: str) -> dict[str, Any]:
        """Return a table of the run's record in its settings.toml, or {} if it has none."""
        return recorded(self.settings, name)

    @property
    def info_keys(self) -> list[str]:
        """The metrics that `log_info` and `limits` asked for, and that some row has."""
        return [key for key in self._keys if key.startswith((INFO, COST)) and self.has(key)]

    @property
    def baselines(self) -> Baselines:
        """The figures of the run's baselines. Its limits count as one, so that they are drawn."""
        tables = {key: x for key, x in self.record("baselines").items() if isinstance(x, dict)}
        tables |= (
            {"limit": {COST + key: x for key, x in self.limits.items()}} if self.limits else {}
        )
        return {name: {key: number(x[key]) for key in x} for name, x in tables.items()}

    def final(self, key: str) -> float:
        """Return a metric's final value: the last evaluation, or else a mean of the last rows.

        The mean is over the last tenth of the rows that have the metric.
        """
        values = self[key]
        present = ~np.isnan(values)
        if not present.any():
            return math.nan
        count = (
            1
            if key.startswith(("eval_return", EVAL_COST))
            else math.ceil(present.sum() * FINAL_SHARE)
        )
        weights = np.ones(len(values))
        if key.startswith(
            ("episode_return", COST)
        ):  # weighted by the number of episodes that each row averages
            weights = np.fmax(np.diff(self["episodes"], prepend=0), 1)
        return float(np.average(values[present][-count:], weights=weights[present][-count:]))


class Histories(dict[str, History]):
    """The histories of one run, by the name of the policy."""

    def __init__(
        self, settings: dict[str, Any], spent: SecondsByActivity, names_policies: bool
    ) -> None:
        self.settings, self._spent, self._names_policies = settings, spent, names_policies
        self[SHARED_POLICY] = History(settings, spent)

    @classmethod
    def read(cls, folder: RunFolder) -> "Histories":
        """Read the histories of a run folder, even while the run is writing to it."""
        settings = cls.settings_of(folder)
        names_policies = bool(settings.get("serve")) or folder.policies.is_dir()
        histories = cls(settings, read_timing(folder.timing), names_policies)
        histories.add_logged(folder)
        return histories

    @staticmethod
    def settings_of(folder: RunFolder) -> dict[str, Any]:
        """Return a run's settings as they are written, without loading any code that they name."""
        return read_settings_file(folder.settings) if folder.settings.exists() else {}

    def add_logged(self, folder: RunFolder) -> None:
        """Add every row of the folder's metrics.jsonl."""
        try:
            for row in read_rows(folder.metrics):
                self.add(row)
        except OSError as error:
            raise InputError(f"Cannot read {folder.metrics}: {error.strerror}.") from None

    def add(self, row: MetricsRow) -> History:
        """Add a row to the history of its policy, and return that history."""
        policy = policy_of(row, self._names_policies)
        if policy not in self:
            if SHARED_POLICY in self and not self[SHARED_POLICY]:
                del self[SHARED_POLICY]
            self[policy] = History(self.settings, self._spent, policy)
        self[policy].add(row)
        return self[policy]


def measure_for(histories: Iterable[History]) -> str:
    """Return the metric by which to compare runs: eval_return, if all that have rows log it."""
    begun = [history for history in histories if len(history)]
    if begun and all(history.has("eval_return") for history in begun):
        return "eval_return"
    return training_measure_for(begun)


def overshoot_of(histories: Sequence[History], measure: str) -> float:
    """Return by how much some seeds' mean final costs pass their limits, or 0 if they keep them."""
    limits, prefix = (
        histories[0].limits if histories else {},
        EVAL_COST if measure == "eval_return" else COST,
    )
    costs = {key: statistics.fmean(x.final(prefix + key) for x in histories) for key in limits}
    return overshoot(costs, limits)


def training_measure_for(histories: Iterable[History]) -> str:
    """Return "episode_return", or "reward_per_step" if no episode has ended in any run."""
    episodes_end = any(history.has("episode_return") for history in histories)
    return "episode_return" if episodes_end else "reward_per_step"


def number(value: Any) -> float:
    """Return a logged value if it is a number of a usable size, and otherwise NaN."""
    return value if isinstance(value, int | float) and -LARGEST < value < LARGEST else math.nan


@dataclass(frozen=True)
class Trend:
    """Whether a noisy return has risen, stayed level or fallen.

    `first`, `best` and `last` are its means over the first rows, the best window of rows and the
    last window. `name` is what messages call it.
    """

    name: str
    first: float
    best: float
    last: float
    best_at: int  # the step at which the best window ends
    noise: float  # the standard deviation of a row about its neighbours
    window: int  # in rows

    @classmethod
    def of(cls, history: History, key: str) -> "Trend | None":
        """Return the trend of the metric `key`, or None while there are too few rows."""
        present = ~np.isnan(history[key])
        if key == "episode_return":  # the first episodes to end are the short ones, a biased sample
            present &= ~(history["episodes"] < history.env_count)
        if len(values := history[key][present]) < LEAST_ROWS:
            return None
        window = max(min(USUAL_WINDOW, len(values) // 2), len(values) // 10)
        steps, weights = history["steps"][present], np.ones(len(values))
        if key == "episode_return":
            weights = np.fmax(np.diff(history["episodes"], prepend=0), 1)[present]
        # Environments that start together stay in step, and a row then shows only the episodes of
        # one length. So a window also spans the longest episode of each environment.
        cycle = np.nanmax(history["episode_length"], initial=0) * history.env_count
        ends = np.arange(window, len(values) + 1)
        ends = ends[(steps[ends - 1] >= cycle) | (ends == len(values))]
        starts = np.minimum(ends - window, np.searchsorted(steps, steps[ends - 1] - cycle, "right"))
        sums, counts = (np.r_[0, np.cumsum(x)] for x in (values * weights, weights))
        means = (sums[ends] - sums[starts]) / (counts[ends] - counts[starts])
        best = int(means.argmax())
        # The reward per step follows the phase of the episodes, so it needs a longer start.
        first_rows = FIRST_ROWS if key == training_measure_for([history]) else window
        return cls(
            "return" if key == "episode_return" else "reward per step",
            float(values[:first_rows].mean()),
            float(means[best]),
            float(means[-1]),
            int(steps[ends[best] - 1]),
            math.sqrt(np.mean(np.diff(values) ** 2) / 2),
            window,
        )

    @property
    def has_risen(self) -> bool:
        """Whether the best window is above the first rows by more than the noise explains."""
        return self.best - self.first > self._margin(FIRST_ROWS)

    @property
    def has_collapsed(self) -> bool:
        """Whether the return has lost most of its gain or, if that was small, much of its value."""
        at_stake = max(LOST_SHARE * (self.best - self.first), abs(self.best) / 4)
        return self.best - self.last > max(at_stake, 2 * self._margin(self.window))

    def _margin(self, other_rows: int) -> float:
        """Return the gap that noise explains between the means of a window and of other rows."""
        rounding = 1e-6 * abs(self.best)
        return SIGMAS * self.noise * math.sqrt(1 / self.window + 1 / other_rows) + rounding
