"""A sweep's folder, and sweep.json: its trials, and how far each has got."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from surestep.errors import InputError
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.util.formatting import as_text

FORMAT = 1
NUMBERED = "trial-"  # begins the name of a trial whose choice makes no good one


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

    def state_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "choice": self.choice,
            "settings": self.settings,
            "reached": self.reached,
            "failures": self.failures,
            "interim_scores": self.interim_scores,
            "is_pruned": self.is_pruned,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        return cls(
            name=state["name"],
            choice=state["choice"],
            settings=state["settings"],
            reached=state["reached"],
            failures=state["failures"],
            interim_scores=state["interim_scores"],
            is_pruned=state["is_pruned"],
        )


class SweepState:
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
            self.trials = (
                [] if is_newer else [Trial.from_state_dict(each) for each in stored["trials"]]
            )
            if not all(_is_plain(trial.name) for trial in self.trials):
                raise ValueError("a trial's name is no folder's")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path / self.file.name} is damaged ({error}).") from None
        if is_newer:
            raise InputError(f"{self.path} is from a newer surestep. Upgrade to continue it.")

    def save(self) -> None:
        stored = {"format": FORMAT, "trials": [trial.state_dict() for trial in self.trials]}
        write_atomically(self.file, json.dumps(stored, indent=1).encode())

    def find(self, settings: dict[str, Any]) -> Trial | None:
        return next((trial for trial in self.trials if trial.settings == settings), None)

    def add(self, choice: dict[str, Any], settings: dict[str, Any]) -> Trial:
        trial = Trial("", choice, settings)
        name = trial.label.replace(" ", ",") if choice else "as-given"
        taken = {each.name.lower() for each in self.trials}
        is_usable = _is_plain(name) and name.lower() not in taken
        trial.name = name if is_usable else f"{NUMBERED}{len(self.trials) + 1}"
        self.trials.append(trial)
        return trial

    def run_of(self, trial: Trial, seed: int | str) -> RunFolder:
        return RunFolder(self._root / trial.name / f"seed-{seed}")

    def states(self) -> dict[Path, str]:
        """Of the runs that were pruned or failed, by their folder."""
        return {
            self.run_of(trial, seed).path: "failed" if seed in trial.failures else "pruned"
            for trial in self.trials
            for seed in (*trial.failures, *(trial.reached if trial.is_pruned else ()))
        }

    def failures(self) -> list[str]:
        return [
            f"{trial.name}, seed {seed}: {why}"
            for trial in self.trials
            for seed, why in trial.failures.items()
        ]


def sweeps_of(folders: list[RunFolder]) -> list[SweepState]:
    """Of the sweeps that these runs belong to."""
    sweeps = []
    for root in dict.fromkeys(folder.path.absolute().parent.parent for folder in folders):
        with suppress(InputError):  # no sweep's folder
            (sweep_state := SweepState(root)).load()
            sweeps.append(sweep_state)
    return sweeps


def _is_plain(name: str) -> bool:
    """Short, and the same to every file system and shell."""
    return bool(re.fullmatch(r"\w[\w.,=+-]{0,58}\w", name, re.ASCII))
