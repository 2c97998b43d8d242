"""Statistics of `info` values over episodes, for the setting `log_info`.

An entry of `log_info` is KEY, for the last step's value, or KEY:sum, KEY:mean, KEY:max or KEY:min.
"""

from collections.abc import Iterable, Mapping

import numpy as np

STATISTICS = "last", "sum", "mean", "max", "min"
# What is kept for a row and a key: its count, last value, sum, maximum and minimum.
_EMPTY = np.array([0, np.nan, 0, np.nan, np.nan])


def split(entry: str) -> tuple[str, str]:
    """Return the key and the statistic that an entry of `log_info` names."""
    key, _, statistic = entry.rpartition(":")
    return (key, statistic) if key and statistic in STATISTICS else (entry, "last")


def sum_of(key: str) -> str:
    """Return the entry that stands for a key's sum over an episode."""
    return f"{key}:sum"


def keys_of(entries: Iterable[str]) -> tuple[str, ...]:
    """Return the keys of `info` that some entries read, each once."""
    return tuple(dict.fromkeys(split(entry)[0] for entry in entries))


def with_a_statistic(entries: Iterable[str]) -> tuple[str, ...]:
    """Return the entries that need every step's `info`, and not only the last one's."""
    return tuple(entry for entry in entries if split(entry)[0] != entry)


class InfoTotals:
    """Follows some entries of `log_info` along the episode of each row.

    `totals` [rows, keys, 5] is all its state. Steps whose `info` lacks a key do not count for it.
    """

    def __init__(self, rows: int, entries: Iterable[str]) -> None:
        self._entries = {entry: split(entry) for entry in entries}
        self.keys = keys_of(self._entries)
        self.totals = np.tile(_EMPTY, (rows, len(self.keys), 1))

    def add(self, values: Mapping[str, np.ndarray]) -> None:
        """Take in one step's values, [rows] for each key, with NaN where a row has none."""
        for column, key in enumerate(self.keys):
            if key in values:
                count, last, total, most, least = self.totals[:, column].T
                given = ~np.isnan(new := values[key])
                count[given], last[given] = count[given] + 1, new[given]
                total[given] += new[given]
                most[:], least[:] = np.fmax(most, new), np.fmin(least, new)

    def finish(self, rows: Iterable[int]) -> list[tuple[int, str, float]]:
        """Return a (row, entry, value) for each episode that has ended, and start those anew."""
        found = []
        for row in rows:
            for entry, (key, statistic) in self._entries.items():
                count, last, total, most, least = self.totals[row, self.keys.index(key)].tolist()
                if count:
                    values = last, total, total / count, most, least
                    found.append((int(row), entry, values[STATISTICS.index(statistic)]))
            self.clear(row)
        return found

    def clear(self, rows: int | slice | np.ndarray) -> None:
        self.totals[rows] = _EMPTY
