"""Where a run's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from surestep.storage.metrics import Activity, Spent


class Stopwatch:
    """Adds to `spent`. An activity within another is counted once, as the inner one."""

    def __init__(self, spent: Spent) -> None:
        self._spent, self._since = spent, 0.0
        self._activity: Activity | None = None

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        outer = self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, activity: Activity | None) -> Activity | None:
        now, before = time.monotonic(), self._activity
        if before:
            self._spent[before] = self._spent.get(before, 0.0) + now - self._since
        self._activity, self._since = activity, now
        return before
