"""One policy's metrics, as columns.

Whether a noisy return has risen, stayed or fallen.
"""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.errors import InputError
from surestep.settings.files import read_settings_file
from surestep.storage.metrics import Row, Spent, read_rows, read_timing
from surestep.storage.run_folder import SHARED, RunFolder

KEYS = (
    *("steps", "seconds", "episodes", "level"),
    *("reward_per_step", "episode_return", "episode_length", "eval_return"),
    *("action_std", "at_bounds", "certainty", "explained_variance"),
    *("kl", "max_kl", "accepted", "backtracks", "beta", "far_fraction", "c_max"),
)
LARGEST = 1e150  # so that squares stay finite
FINAL_SHARE = 0.1


class History:
    """`settings` are as a run's settings.toml has them. A value that a row lacks is NaN."""

    def __init__(self, settings: dict[str, Any], spent: Spent, policy: str = SHARED) -> None:
        self.settings, self.spent, self.policy = settings, spent, policy
        self.last_rejection: Any = None
        self._values = array("d")

    def add(self, row: Row) -> None:
        if not math.isnan(number(row.get("steps"))):
            self._values.extend([number(row.get(key)) for key in KEYS])
            self.last_rejection = row.get("rejection") or self.last_rejection

    def __len__(self) -> int:
        return len(self._values) // len(KEYS)

    def __getitem__(self, key: str) -> np.ndarray:
        return np.frombuffer(self._values[KEYS.index(key) :: len(KEYS)])

    def has(self, key: str) -> bool:
        return not np.isnan(self[key]).all()

    def setting(self, name: str) -> float:
        return number(self.settings.get(name))

    @property
    def steps(self) -> int:
        return int(self._values[-len(KEYS)]) if self._values else 0

    @property
    def copies(self) -> float:
        """Of the environment, or of a served run's simulator."""
        return next((x for x in map(self.setting, ("envs", "copies")) if x >= 1), 1)

    def final(self, key: str) -> float:
        """The last evaluation; or the mean of the last tenth of the rows that have the key."""
        values = self[key]
        has_it = ~np.isnan(values)
        if not has_it.any():
            return math.nan
        count = 1 if key == "eval_return" else math.ceil(has_it.sum() * FINAL_SHARE)
        weights = np.ones(len(values))
        if key == "episode_return":  # by episodes, so that a row with one does not count as many
            weights = np.fmax(np.diff(self["episodes"], prepend=0), 1)
        return float(np.average(values[has_it][-count:], weights=weights[has_it][-count:]))


class Histories(dict[str, History]):
    """Of a run, by policy."""

    def __init__(self, settings: dict[str, Any], spent: Spent) -> None:
        self.settings, self._spent = settings, spent
        self[SHARED] = History(settings, spent)

    @classmethod
    def read(cls, folder: RunFolder) -> "Histories":
        """Also while it is being written."""
        histories = cls(cls.settings_of(folder), read_timing(folder.timing))
        histories.add_logged(folder)
        return histories

    @staticmethod
    def settings_of(folder: RunFolder) -> dict[str, Any]:
        """As they are written, so that no code that they name is loaded."""
        return read_settings_file(folder.settings) if folder.settings.exists() else {}

    def add_logged(self, folder: RunFolder) -> None:
        try:
            for row in read_rows(folder.metrics):
                self.add(row)
        except OSError as error:
            raise InputError(f"Cannot read {folder.metrics}: {error.strerror}.") from None

    def add(self, row: Row) -> History:
        policy = str(row.get("policy", SHARED)) if self.settings.get("serve") else SHARED
        if policy not in self:
            if SHARED in self and not self[SHARED]:
                del self[SHARED]
            self[policy] = History(self.settings, self._spent, policy)
        self[policy].add(row)
        return self[policy]


def measure_for(histories: Iterable[History]) -> str:
    """The key by which these runs are compared."""
    begun = list(filter(None, histories))
    if begun and all(each.has("eval_return") for each in begun):
        return "eval_return"
    return training_measure_for(begun)


def training_measure_for(histories: Iterable[History]) -> str:
    ends = any(each.has("episode_return") for each in histories)
    return "episode_return" if ends else "reward_per_step"


def number(value: Any) -> float:
    return value if isinstance(value, int | float) and -LARGEST < value < LARGEST else math.nan


LEAST_ROWS, FIRST_ROWS, USUAL_WINDOW = 10, 3, 10
SIGMAS = 3.0
LOST_SHARE = 0.7


@dataclass(frozen=True)
class Trend:
    """Means of the return: in the first rows, the best window and the last window."""

    name: str
    first: float
    best: float
    last: float
    best_at: int
    noise: float  # the standard deviation of a row about its neighbours
    window: int

    @classmethod
    def of(cls, history: History, key: str) -> "Trend | None":
        """None before there are rows enough."""
        has_it = ~np.isnan(history[key])
        if key == "episode_return":  # the first to end are the short ones, and no fair sample
            has_it &= ~(history["episodes"] < history.copies)
        if len(values := history[key][has_it]) < LEAST_ROWS:
            return None
        window = max(min(USUAL_WINDOW, len(values) // 2), len(values) // 10)
        sums = np.concatenate([[0], np.cumsum(values)])
        means = (sums[window:] - sums[:-window]) / window
        best = int(means.argmax())
        # The reward per step follows the phase of the episodes, so it needs a longer start.
        first_rows = FIRST_ROWS if key == training_measure_for([history]) else window
        return cls(
            "return" if key == "episode_return" else "reward per step",
            float(values[:first_rows].mean()),
            float(means[best]),
            float(means[-1]),
            int(history["steps"][has_it][best + window - 1]),
            math.sqrt(np.mean(np.diff(values) ** 2) / 2),
            window,
        )

    @property
    def has_risen(self) -> bool:
        return self.best - self.first > self._margin(FIRST_ROWS)

    @property
    def has_collapsed(self) -> bool:
        """It has lost most of what it had gained; or, if it gained little, much of what it had."""
        at_stake = max(LOST_SHARE * (self.best - self.first), abs(self.best) / 4)
        return self.best - self.last > max(at_stake, 2 * self._margin(self.window))

    def _margin(self, other_rows: int) -> float:
        rounding = 1e-6 * abs(self.best)
        return SIGMAS * self.noise * math.sqrt(1 / self.window + 1 / other_rows) + rounding
