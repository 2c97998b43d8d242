"""A sweep's folder, and its file sweep.json, which lists the trials and their progress."""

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
NUMBERED_PREFIX = "trial-"  # for a trial whose choice does not make a good folder name


@dataclass
class Trial:
    """One combination of settings, which is trained once for each seed.

    Seeds and steps are text where they are keys, as JSON requires.

    Attributes:
        name: The name of the trial's folder.
        choice: The values of the settings that the sweep varies.
        settings: Every setting that decides the result, except the seed.
        reached: The steps trained so far, by seed.
        failures: The reason why a run failed, by seed.
        interim_scores: The trial's score, by the step at which it was taken.
        is_pruned: Whether the tuner has stopped the trial early.
    """

    name: str
    choice: dict[str, Any]
    settings: dict[str, Any]
    reached: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    interim_scores: dict[str, float] = field(default_factory=dict)
    is_pruned: bool = False

    @property
    def steps(self) -> int:
        """The steps that each of the trial's runs is to train in all."""
        return self.settings["steps"]

    @property
    def label(self) -> str:
        """The choice as text, such as "gamma=0.9 max_kl=0.01"."""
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
    """The trials of a sweep, and the paths of its files. `load` reads the trials from disk."""

    def __init__(self, path: Path) -> None:
        self.path, self._root = path, path.absolute()
        self.file, self.best, self.report = (
            self._root / name for name in ("sweep.json", "best.toml", "report.html")
        )
        self.trials: list[Trial] = []
        if RunFolder(path).holds_run():
            raise InputError(f"{path} holds a run, and not a sweep. Choose another --out.")

    def load(self) -> None:
        """Read sweep.json. Without that file, check that a new sweep would overwrite nothing."""
        if not self.file.exists():
            if existing := [file for file in (self.best, self.report) if file.exists()]:
                raise InputError(f"A sweep would overwrite {existing[0]}. Choose another --out.")
            return
        try:
            stored = json.loads(self.file.read_bytes())
            is_newer = stored["format"] > FORMAT
            self.trials = [] if is_newer else list(map(Trial.from_state_dict, stored["trials"]))
            if not all(_is_folder_name(trial.name) for trial in self.trials):
                raise ValueError("a trial's name is no folder's")
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path / self.file.name} is damaged ({error}).") from None
        if is_newer:
            raise InputError(f"{self.path} is from a newer surestep. Upgrade to continue it.")

    def save(self) -> None:
        stored = {"format": FORMAT, "trials": [trial.state_dict() for trial in self.trials]}
        write_atomically(self.file, json.dumps(stored, indent=1).encode())

    def find(self, settings: dict[str, Any]) -> Trial | None:
        """Return the trial that has exactly these settings, if there is one."""
        return next((trial for trial in self.trials if trial.settings == settings), None)

    def add(self, choice: dict[str, Any], settings: dict[str, Any]) -> Trial:
        """Add a trial and return it. It is named after its choice if possible, else numbered."""
        trial = Trial("", choice, settings)
        name = trial.label.replace(" ", ",") if choice else "as-given"
        taken = {other.name.lower() for other in self.trials}
        is_usable = _is_folder_name(name) and name.lower() not in taken
        trial.name = name if is_usable else f"{NUMBERED_PREFIX}{len(self.trials) + 1}"
        self.trials.append(trial)
        return trial

    def run_of(self, trial: Trial, seed: int | str) -> RunFolder:
        """Return the run folder of one seed of a trial."""
        return RunFolder(self._root / trial.name / f"seed-{seed}")

    def states(self) -> dict[Path, str]:
        """Return "pruned" or "failed" for the folder of each run that ended in that way."""
        return {
            self.run_of(trial, seed).path: "failed" if seed in trial.failures else "pruned"
            for trial in self.trials
            for seed in (*trial.failures, *(trial.reached if trial.is_pruned else ()))
        }

    def failures(self) -> list[str]:
        """Return one line of text for each run that failed."""
        return [
            f"{trial.name}, seed {seed}: {reason}"
            for trial in self.trials
            for seed, reason in trial.failures.items()
        ]


def sweeps_of(folders: list[RunFolder]) -> list[SweepState]:
    """Return the states of the sweeps that these runs belong to."""
    sweeps = []
    for root in dict.fromkeys(folder.path.absolute().parent.parent for folder in folders):
        with suppress(InputError):  # it is not a sweep's folder
            (sweep_state := SweepState(root)).load()
            sweeps.append(sweep_state)
    return sweeps


def _is_folder_name(name: str) -> bool:
    """Return whether a name is short, and means the same to every file system and shell."""
    return bool(re.fullmatch(r"\w[\w.,=+-]{0,58}\w", name, re.ASCII))
