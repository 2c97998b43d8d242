"""The files in which a run records its measurements.

metrics.jsonl has one row of metrics on each line, in strict JSON. timing.json has the seconds that
the run has spent on each activity, as of its last checkpoint.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_args

from surestep.storage.atomic import write_atomically, writing

MetricsRow = dict[str, Any]  # one line of metrics.jsonl

Activity = Literal["collecting", "learning", "evaluating", "saving"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
SecondsByActivity = dict[Activity, float]  # seconds


class MetricsLog:
    """A writer that appends rows to metrics.jsonl. `size` is the file's length in bytes."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Open the log, and drop the rows past `keep_bytes`, which no checkpoint covers."""
        self._path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)
            self.size = path.read_bytes().rfind(b"\n", 0, keep_bytes) + 1
            self._file.truncate(self.size)

    def append(self, row: MetricsRow) -> None:
        """Write one row. If the write fails, no part of the row stays in the file."""
        line = unwritten = json.dumps(_to_strict_json(row)).encode() + b"\n"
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
        """Wait until the rows are on the disk."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_rows(path: Path, start: int = 0) -> Iterator[MetricsRow]:
    """Yield the complete rows from byte `start` on. A run may be writing to the file meanwhile."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict):
                    yield row


def write_timing(path: Path, spent: SecondsByActivity) -> None:
    write_atomically(path, json.dumps(spent).encode() + b"\n")


def read_timing(path: Path) -> SecondsByActivity:
    """Return the seconds by activity, or {} if the file is unreadable: nothing depends on it."""
    try:
        table = json.loads(path.read_bytes())
        spent = {name: float(table[name]) for name in ACTIVITIES if name in table}
    except (OSError, ValueError, TypeError, OverflowError):
        return {}
    return {name: seconds for name, seconds in spent.items() if 0 < seconds < math.inf}


def _to_strict_json(value: Any) -> Any:
    """Convert a value to what strict JSON can hold. Callbacks may add arrays, tensors or NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
