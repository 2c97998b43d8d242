"""metrics.jsonl: strict JSON, a row per line.

timing.json: a run's seconds by activity, as of its last checkpoint.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from surestep.storage.atomic import write_atomically, writing

Row = dict[str, Any]


class MetricsLog:
    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Drops what lies past `keep_bytes`: rows that the checkpoint does not cover."""
        self._path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)
            self.size = path.read_bytes().rfind(b"\n", 0, keep_bytes) + 1
            self._file.truncate(self.size)

    def append(self, row: Row) -> None:
        line = unwritten = json.dumps(_strict(row)).encode() + b"\n"
        with writing(self._path):
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self.size)
                raise
        self.size += len(line)

    def sync(self) -> None:
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_rows(path: Path, start: int = 0) -> Iterator[Row]:
    """The whole rows from that byte on, also while a run is writing."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict):
                    yield row


def _strict(value: Any) -> Any:
    """What callbacks add may be arrays, tensors or NaN. JSON has none of these."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


Activity = Literal["collecting", "learning", "evaluating", "saving"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
Spent = dict[Activity, float]


def write_timing(path: Path, spent: Spent) -> None:
    write_atomically(path, json.dumps(spent).encode() + b"\n")


def read_timing(path: Path) -> Spent:
    """Empty if there is none to read: nothing depends on it."""
    try:
        table = json.loads(path.read_bytes())
        spent = {name: float(table[name]) for name in ACTIVITIES if name in table}
    except (OSError, ValueError, TypeError, OverflowError):
        return {}
    return {name: seconds for name, seconds in spent.items() if 0 < seconds < math.inf}
