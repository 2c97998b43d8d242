"""How a sweep's trials compare."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surestep.diagnostics.history import Histories, History, measure_for
from surestep.reporting.charts import MEASURES
from surestep.reporting.comparison import best_first, score_of
from surestep.storage.run_folder import SHARED
from surestep.storage.sweep_state import NUMBERED, SweepState, Trial
from surestep.util.formatting import figure

_STATES = ("finished", "partly failed", "unfinished", "pruned", "failed")


@dataclass(frozen=True)
class Standing:
    """One trial. `score` is the interquartile mean of its seeds; `low` to `high` its interval."""

    name: str
    choice: dict[str, Any]
    label: str
    state: str
    score: float
    low: float
    high: float
    runs: list[Path]
    failures: dict[int, str]


@dataclass(frozen=True)
class Sweep:
    """`ranking` has the best first. `best` is its settings file."""

    ranking: list[Standing]
    measure: str
    folder: Path
    best: Path
    report: Path

    def __str__(self) -> str:
        table = [["", MEASURES[self.measure], "95% interval", "Seeds", "Trial"]]
        for rank, each in enumerate(self.ranking, 1):
            interval = "-" if math.isnan(each.low) else f"{figure(each.low)} to {figure(each.high)}"
            score = "-" if math.isnan(each.score) else figure(each.score)
            name = each.name + f": {each.label}" * each.name.startswith(NUMBERED)
            name += f" ({each.state})" * (each.state != "finished")
            table.append([str(rank), score, interval, str(len(each.runs)), name])
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in table]
        for each in self.ranking:
            lines += [f"{each.name}, seed {k}, failed: {why}" for k, why in each.failures.items()]
        return "\n".join([*lines, f"Best settings: {self.best}", f"Report: {self.report}"])


def score_of_trial(sweep_state: SweepState, trial: Trial) -> float:
    histories = _histories(sweep_state, trial)
    return score_of(histories, measure_for(histories)).mean


def ranking_of(sweep_state: SweepState) -> tuple[list[Standing], str]:
    """Also the key that it goes by. A trial that did not finish comes after all that did."""
    histories = [_histories(sweep_state, trial) for trial in sweep_state.trials]
    whole = [
        y for x, y in zip(sweep_state.trials, histories, strict=True) if _state(x) in _STATES[:2]
    ]
    measure = measure_for(history for each in whole for history in each)
    scored = [(x, score_of(y, measure)) for x, y in zip(sweep_state.trials, histories, strict=True)]
    scored.sort(key=lambda pair: (_STATES.index(_state(pair[0])), best_first(pair[1])))
    return [
        Standing(
            trial.name,
            trial.choice,
            trial.label,
            _state(trial),
            *score,
            [sweep_state.path / trial.name / f"seed-{seed}" for seed in _counted(trial)],
            {int(seed): why for seed, why in trial.failures.items()},
        )
        for trial, score in scored
    ], measure


def _counted(trial: Trial) -> list[str]:
    """The seeds that got furthest."""
    reached = {seed: steps for seed, steps in trial.reached.items() if seed not in trial.failures}
    finished = [seed for seed, steps in reached.items() if steps == trial.steps]
    return sorted(finished or reached, key=int)


def _histories(sweep_state: SweepState, trial: Trial) -> list[History]:
    folders = [sweep_state.run_of(trial, seed) for seed in _counted(trial)]
    return [Histories.read(folder)[SHARED] for folder in folders if folder.metrics.exists()]


def _state(trial: Trial) -> str:
    if trial.is_pruned:
        return "pruned"
    has_finished = any(trial.reached[seed] == trial.steps for seed in _counted(trial))
    if trial.failures:
        return "partly failed" if has_finished else "failed"
    return "finished" if has_finished else "unfinished"
