"""A line on stderr for each update."""

import sys
from contextlib import suppress

from surestep.figures import figure
from surestep.storage.metrics import Row
from surestep.training.checkpoint import Agents
from surestep.training.loop import Observer, agent_of

_SHOWN = {
    "episode_return": "return",
    "episode_length": "length",
    "level": "level",
    "beta": "beta",
    "far_fraction": "far",
    "c_max": "c_max",
    "kl": "KL",
    "ratio_min": "least ratio",
    "ratio_max": "largest ratio",
    "max_kl": "limit",
    "backtracks": "backtracks",
    "entropy": "entropy",
    "improvement": "surrogate",
    "explained_variance": "explained variance",
    "batch_size": "batch",
}


def update_line(number: int, row: Row) -> str:
    cells = [f"update {number}", f"steps {row['steps']:,}"]
    if "policy" in row:
        cells.insert(0, f"policy {row['policy']}")
    for key, title in _SHOWN.items():
        if key in row:
            cells.append(
                f"{title} {figure(row[key]) if isinstance(row[key], int | float) else '-'}"
            )
    if row.get("rejection"):
        cells.append(f"rejected: {row['rejection']}")
    return "  ".join(cells)


class UpdateLines(Observer):
    def __init__(self, agents: Agents, interval: int) -> None:
        self._agents, self._interval = agents, interval

    def on_row(self, row: Row) -> None:
        number = agent_of(row, self._agents).learner.updates
        if number % self._interval == 0:
            with suppress(OSError):  # a closed pipe must not end the run
                print(update_line(number, row), file=sys.stderr, flush=True)
