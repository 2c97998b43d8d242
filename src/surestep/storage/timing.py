"""timing.json: a run's seconds by activity, as of its last checkpoint."""

import json
import math
from pathlib import Path
from typing import Literal, get_args

from surestep.storage.atomic import write_atomically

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
