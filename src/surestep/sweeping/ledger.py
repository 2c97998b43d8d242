"""A sweep's folder, and sweep.json: its trials, and how far each has got."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from surestep.errors import InputError
from surestep.reporting.comparison import as_text
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder

FORMAT = 1


@dataclass
class Trial:
    """One setting. Its dicts have the seed, or the steps, as text for keys."""

    name: str
    choice: dict[str, Any]
    settings: dict[str, Any]  # all that decides its result but the seed
    reached: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    interim_scores: dict[str, float] = field(default_factory=dict)
    is_pruned: bool = False

    @property
    def steps(self) -> int:
        return self.settings["steps"]

    @property
    def label(self) -> str:
        pairs = [f"{name}={as_text(value)}" for name, value in self.choice.items()]
        return " ".join(pairs) or "as given"


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path, self._root = path, path.absolute()
        self.file, self.best, self.report = (
            self._root / name for name in ("sweep.json", "best.toml", "report.html")
        )
        self.trials: list[Trial] = []
        if RunFolder(path).holds_run():
            raise InputError(f"{path} holds a run, and not a sweep. Choose another --out.")

    def load(self) -> None:
        if not self.file.exists():
            for own in filter(Path.exists, (self.best, self.report)):
                raise InputError(f"A sweep would overwrite {own}. Choose another --out.")
            return
        try:
            stored = json.loads(self.file.read_bytes())
            is_newer = stored["format"] > FORMAT
            self.trials = [] if is_newer else [Trial(**each) for each in stored["trials"]]
            if not all(_is_plain(trial.name) for trial in self.trials):
                raise ValueError("a trial's name is no folder's")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path / self.file.name} is damaged ({error}).") from None
        if is_newer:
            raise InputError(f"{self.path} is from a newer surestep. Upgrade to continue it.")

    def save(self) -> None:
        stored = {"format": FORMAT, "trials": list(map(asdict, self.trials))}
        write_atomically(self.file, json.dumps(stored, indent=1).encode())

    def find(self, settings: dict[str, Any]) -> Trial | None:
        return next((trial for trial in self.trials if trial.settings == settings), None)

    def add(self, choice: dict[str, Any], settings: dict[str, Any]) -> Trial:
        trial = Trial("", choice, settings)
        name = trial.label.replace(" ", ",") if choice else "as-given"
        taken = {each.name.lower() for each in self.trials}
        is_usable = _is_plain(name) and name.lower() not in taken
        trial.name = name if is_usable else f"trial-{len(self.trials) + 1}"
        self.trials.append(trial)
        return trial

    def run_of(self, trial: Trial, seed: int | str) -> RunFolder:
        return RunFolder(self._root / trial.name / f"seed-{seed}")


def _is_plain(name: str) -> bool:
    """Short, and the same to every file system and shell."""
    return bool(re.fullmatch(r"\w[\w.,=+-]{0,58}\w", name, re.ASCII))
