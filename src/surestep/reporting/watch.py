"""Diagnostics while a run trains."""

from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis, diagnose
from surestep.errors import log
from surestep.storage.metrics import Row
from surestep.training.loop import Observer

GROWTH_BETWEEN_LOOKS = 1.1  # so that a long run spends no time on them


class Watch(Observer):
    """Says each diagnosis once, when it first holds."""

    def __init__(self, histories: Histories, quiet: bool) -> None:
        self._histories, self._quiet = histories, quiet
        self._looked_at: dict[str, int] = {}
        self._said: set[tuple[str, str]] = set()

    def on_row(self, row: Row) -> None:
        history = self._histories.add(row)
        is_due = len(history) >= self._looked_at.get(history.policy, 0) * GROWTH_BETWEEN_LOOKS
        if self._quiet or not is_due:
            return
        self._looked_at[history.policy] = len(history)
        for found in diagnose(history):
            if (found.policy, found.name) not in self._said:
                self._said.add((found.policy, found.name))
                log.warning(f"At step {history.steps:,}: {found}")

    def diagnoses(self) -> list[Diagnosis]:
        """Those that hold now."""
        return [found for history in self._histories.values() for found in diagnose(history)]
