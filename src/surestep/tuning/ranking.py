"""The scores of a sweep's trials, and their ranking."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surestep.diagnostics.history import Histories, History, measure_for, overshoot_of
from surestep.reporting.charts import MEASURES
from surestep.reporting.comparison import best_first, score_of
from surestep.storage.run_folder import SHARED_POLICY
from surestep.storage.sweep_state import NUMBERED_PREFIX, SweepState, Trial
from surestep.util.formatting import figure

# The states of a trial, in the order in which they rank.
_STATES = ("finished", "partly failed", "unfinished", "pruned", "failed")


@dataclass(frozen=True)
class Standing:
    """One trial's entry in a sweep's ranking.

    Attributes:
        name: The name of the trial's folder.
        choice: The values of the settings that were varied.
        label: That choice as text.
        state: "finished", "partly failed", "unfinished", "pruned" or "failed".
        score: The interquartile mean of the final scores of its seeds.
        low: The lower end of the score's 95% interval, or NaN if there is none.
        high: The upper end of that interval.
        runs: The folders of the runs that count towards the score.
        failures: The reason why a run failed, by seed.
        keeps_limits: Whether the mean final costs of its seeds keep any `limits`.
    """

    name: str
    choice: dict[str, Any]
    label: str
    state: str
    score: float
    low: float
    high: float
    runs: list[Path]
    failures: dict[int, str]
    keeps_limits: bool = True


@dataclass(frozen=True)
class Sweep:
    """The result of a sweep. Printing it shows the ranking as a table.

    Attributes:
        ranking: The trials, with the best first.
        measure: The metric that the trials are ranked by.
        folder: The sweep's folder.
        best: The settings file of the best trial.
        report: The HTML report.
    """

    ranking: list[Standing]
    measure: str
    folder: Path
    best: Path
    report: Path

    def __str__(self) -> str:
        table = [["", MEASURES[self.measure], "95% interval", "Seeds", "Trial"]]
        for rank, trial in enumerate(self.ranking, 1):
            score, low, high = map(figure, (trial.score, trial.low, trial.high))
            interval = "-" if math.isnan(trial.low) else f"{low} to {high}"
            score = "-" if math.isnan(trial.score) else score
            is_numbered = trial.name.startswith(NUMBERED_PREFIX)
            name = f"{trial.name}: {trial.label}" if is_numbered else trial.name
            if trial.state != "finished":
                name += f" ({trial.state})"
            if not trial.keeps_limits:
                name += " (breaks a limit)"
            table.append([str(rank), score, interval, str(len(trial.runs)), name])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in table]
        for trial in self.ranking:
            for seed, reason in trial.failures.items():
                lines.append(f"{trial.name}, seed {seed}, failed: {reason}")
        return "\n".join([*lines, f"Best settings: {self.best}", f"Report: {self.report}"])


def ranking_of(sweep_state: SweepState) -> tuple[list[Standing], str]:
    """Return the trials with the best first, and the metric that they are ranked by.

    A trial that did not finish comes after all those that did. Among those, one that breaks a limit
    comes after all that keep theirs.
    """
    trials = [(trial, _read_histories(sweep_state, trial)) for trial in sweep_state.trials]
    finished = [runs for trial, runs in trials if _trial_state(trial) in _STATES[:2]]
    measure = measure_for(history for runs in finished for history in runs)
    scored = [
        (trial, overshoot_of(runs, measure), score_of(runs, measure)) for trial, runs in trials
    ]
    scored.sort(key=lambda x: (_STATES.index(_trial_state(x[0])), x[1], best_first(x[2])))
    return [
        Standing(
            trial.name,
            trial.choice,
            trial.label,
            _trial_state(trial),
            *score,
            [sweep_state.path / trial.name / f"seed-{seed}" for seed in _counted_seeds(trial)],
            {int(seed): reason for seed, reason in trial.failures.items()},
            not overshoot,
        )
        for trial, overshoot, score in scored
    ], measure


def score_of_trial(sweep_state: SweepState, trial: Trial) -> float:
    """Return a trial's score so far, or NaN if none of its runs has one."""
    histories = _read_histories(sweep_state, trial)
    return score_of(histories, measure_for(histories)).mean


def _counted_seeds(trial: Trial) -> list[str]:
    """Return the seeds that finished, or if none did, those that began and have not failed."""
    reached = {seed: steps for seed, steps in trial.reached.items() if seed not in trial.failures}
    finished = [seed for seed, steps in reached.items() if steps == trial.steps]
    return sorted(finished or reached, key=int)


def _read_histories(sweep_state: SweepState, trial: Trial) -> list[History]:
    """Read the metrics of the runs that count towards a trial's score."""
    folders = [sweep_state.run_of(trial, seed) for seed in _counted_seeds(trial)]
    return [Histories.read(folder)[SHARED_POLICY] for folder in folders if folder.metrics.exists()]


def _trial_state(trial: Trial) -> str:
    """Return which of `_STATES` a trial is in."""
    if trial.is_pruned:
        return "pruned"
    has_finished = any(trial.reached[seed] == trial.steps for seed in _counted_seeds(trial))
    if trial.failures:
        return "partly failed" if has_finished else "failed"
    return "finished" if has_finished else "unfinished"
