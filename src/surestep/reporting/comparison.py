"""The comparison of runs: they are grouped by their settings, scored over seeds, and ranked.

A group's score is the interquartile mean of its seeds, with a bootstrap confidence interval
(Agarwal et al. 2021).
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surestep.config import RUN_GROUPS, setting_names
from surestep.diagnostics.history import Histories, History, measure_for, overshoot_of
from surestep.diagnostics.rules import Diagnosis, diagnose
from surestep.errors import InputError, as_path
from surestep.settings.algorithms import listed_algorithms
from surestep.settings.files import RECORD_TABLES
from surestep.settings.run import INCIDENTAL
from surestep.settings.serving import Serving
from surestep.storage.run_folder import RunFolder
from surestep.util.formatting import as_text

RESAMPLES, CONFIDENCE = 1000, 0.95  # of the bootstrap
POINTS = 150  # the most that a drawn curve has
FOLDER_DEPTH = 3  # the levels of folders in which runs are looked for
FINISHED = "finished"
# Runs that differ only in these settings belong to one group.
_UNCOMPARED = {*INCIDENTAL, *RECORD_TABLES, "out", "baseline", *Serving.model_fields} - {
    "launch",
    "policy_config",
}
_MOST_IN_A_NAME = 3  # the most settings that a group's name lists


class Estimate(NamedTuple):
    """An interquartile mean and its confidence interval. With one seed, the interval is NaN."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class PolicyRun:
    """One policy of one run, which is one seed of a `SeedGroup`."""

    name: str
    history: History
    state: str  # FINISHED, or why the run stopped short
    compares_code: bool = False  # whether all the runs beside it have a record of their code too

    @cached_property
    def settings(self) -> dict[str, str]:
        """The settings that decide the result, as text, with an entry for each of `env_args`."""
        table = dict(self.history.settings)
        if isinstance(table.get("env_args"), dict):
            table |= {f"env_args.{key}": value for key, value in table.pop("env_args").items()}
        table |= self.history.record("identities")
        if self.compares_code:
            table |= {f"code of {name}": x for name, x in self.history.record("code").items()}
        if self.history.policy:
            table["policy"] = self.history.policy
        return {key: as_text(table[key]) for key in table if key not in _UNCOMPARED}

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        return diagnose(self.history)

    @property
    def is_finished(self) -> bool:
        return self.state == FINISHED


@dataclass(frozen=True)
class SeedGroup:
    """The runs that have the same settings apart from the seed, and their score."""

    name: str
    seeds: list[PolicyRun]
    score: Estimate
    overshoot: float = 0.0  # of its limits

    @property
    def settings(self) -> dict[str, str]:
        return self.seeds[0].settings

    @property
    def histories(self) -> list[History]:
        return [seed.history for seed in self.seeds]

    @property
    def remarks(self) -> list[str]:
        """The caveats about the score, such as "1 unfinished"."""
        states = Counter(seed.state for seed in self.seeds if not seed.is_finished)
        seeds = [x for history in self.histories if not math.isnan(x := history.setting("seed"))]
        repeats = ["a seed is repeated"] if len(set(seeds)) < len(seeds) else []
        return (
            [f"{count} {state}" for state, count in states.items()]
            + repeats
            + ["breaks a limit"] * bool(self.overshoot)
        )


@dataclass(frozen=True)
class Comparison:
    """The groups of runs on one environment, best first by the metric `measure`."""

    env: str
    groups: list[SeedGroup]
    measure: str

    @property
    def seeds(self) -> list[PolicyRun]:
        return [seed for group in self.groups for seed in group.seeds]

    @property
    def differing(self) -> list[str]:
        """The names of the settings in which the user made the groups differ."""
        return _chosen_differences([group.seeds[0] for group in self.groups])

    @property
    def shared(self) -> dict[str, str]:
        """The settings that all groups have in common."""
        differing = _differing_names([group.settings for group in self.groups])
        return {name: x for name, x in self.groups[0].settings.items() if name not in differing}


def compare(folders: list[RunFolder], states: dict[Path, str] | None = None) -> list[Comparison]:
    """Group and rank these runs, and return a comparison for each environment.

    `states` says why some runs stopped short, by the absolute path of their folder.
    """
    paths = [Path(os.path.abspath(folder.path)) for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    by_env: dict[str, dict[str, list[PolicyRun]]] = {}
    runs = [list(Histories.read(folder).values()) for folder in folders]
    compares_code = all(histories[0].record("code") for histories in runs)
    for folder, path, histories in zip(folders, paths, runs, strict=True):
        left = histories[0].setting("steps") - max(history.steps for history in histories)
        state = "unfinished" if left >= histories[0].env_count else FINISHED
        state = (states or {}).get(folder.path.absolute(), state)
        for history in histories:
            name = as_text(str(path.relative_to(root)))
            title = f"{name}: {history.policy}" if history.policy else name
            seed = PolicyRun(title, history, state, compares_code)
            env = seed.settings.get("env") or seed.settings.get("launch") or "Simulators"
            key = json.dumps(seed.settings, sort_keys=True) if seed.settings else name
            by_env.setdefault(env, {}).setdefault(key, []).append(seed)
    return [_comparison(env, list(groups.values())) for env, groups in by_env.items()]


def run_folders(paths: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """Return the run folders at these paths. Any other folder stands for the runs within it."""
    found: dict[Path, RunFolder] = {}
    for path in (as_path(given, "A run") for given in paths):
        if not path.is_dir():
            what = "is a file, which has no metrics" if path.exists() else "does not exist"
            raise InputError(f"{path} {what}. Name a run folder, or a folder of runs.")
        within = list(_runs_within(path, FOLDER_DEPTH))
        if not within:
            raise InputError(f"{path} holds no run: there is no metrics.jsonl in it or below it.")
        found |= {folder.path.resolve(): folder for folder in within}
    if not found:
        raise InputError("Name at least one run folder.")
    return list(found.values())


def score_of(histories: list[History], measure: str) -> Estimate:
    """Return the estimate, over seeds, of the final value of the metric `measure`."""
    return estimate(np.array([history.final(measure) for history in histories]))


def best_first(score: Estimate) -> float:
    """Return a sort key that puts the highest score first, and NaN last."""
    return math.inf if math.isnan(score.mean) else -score.mean


def _runs_within(path: Path, depth: int) -> Iterator[RunFolder]:
    if os.path.isfile(RunFolder(path).metrics):
        yield RunFolder(path)
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from _runs_within(child, depth - 1)


def _comparison(env: str, groups: list[list[PolicyRun]]) -> Comparison:
    """Name, score and rank the groups of runs on one environment."""
    measure = measure_for(_scored_histories([seed for seeds in groups for seed in seeds]))
    differing = _chosen_differences([seeds[0] for seeds in groups])
    scored = [
        SeedGroup(
            _group_name(seeds, differing),
            seeds,
            score_of(runs, measure),
            overshoot_of(runs, measure),
        )
        for seeds, runs in zip(groups, map(_scored_histories, groups), strict=True)
    ]
    scored.sort(key=_rank_key)
    return Comparison(_without_folders(env), scored, measure)


def _without_folders(env: str) -> str:
    """Return an environment's name or identity, with each file.py:name bare of its folder."""
    return re.sub(r"(?:[A-Z]:)?[/\\][^(=,]*[/\\](?=[^/\\]*\.py:)", "", env)


def _scored_histories(seeds: list[PolicyRun]) -> list[History]:
    """Return the histories of the finished runs, or of all the runs if none has finished."""
    return [seed.history for seed in [x for x in seeds if x.is_finished] or seeds]


def _rank_key(group: SeedGroup) -> tuple[int, float, float]:
    """Return a sort key that ranks by how runs ended, then by their limits, and then by score."""
    states = {seed.state for seed in group.seeds}
    if FINISHED in states:
        return (1 if "failed" in states else 0), group.overshoot, best_first(group.score)
    return (3 if states == {"failed"} else 2), group.overshoot, best_first(group.score)


def _chosen_differences(runs: list[PolicyRun]) -> list[str]:
    """Return the settings that differ, without those that only follow from the user's choices."""
    names = _differing_names([run.settings for run in runs])
    records = [run.history.record("given").get("names") for run in runs]
    if not all(isinstance(each, list) for each in records):  # some run does not say
        return names
    given = {str(name) for each in records for name in each or ()}
    defaulted = set(setting_names(*RUN_GROUPS, *listed_algorithms().values())) - given
    return [name for name in names if name not in defaulted] or names


def _differing_names(tables: list[dict[str, str]]) -> list[str]:
    """Return the names whose values are not the same in all the tables."""
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _group_name(seeds: list[PolicyRun], differing: list[str]) -> str:
    """Return a lone run's name, or the settings that set a group apart, or its runs' prefix."""
    settings = seeds[0].settings
    if len(seeds) == 1:
        return seeds[0].name
    if 0 < len(differing) <= _MOST_IN_A_NAME:
        return ", ".join(f"{name} = {settings.get(name, 'none')}" for name in differing)
    shared = os.path.commonprefix([seed.name for seed in seeds])  # noqa: RUF071
    shared = shared.rstrip("0123456789").rstrip("-_ ").removesuffix("seed").rstrip("-_ /\\")
    return shared or f"{seeds[0].name} and {len(seeds) - 1} more"


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis, without its lowest and highest quarters.

    The size of a quarter is rounded down.
    """
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def estimate(values: np.ndarray, with_interval: bool = True) -> Estimate:
    """Return the interquartile mean of the values that are not NaN, with a bootstrap interval."""
    values = values[~np.isnan(values)]
    if len(values) < 2 or not with_interval:
        mean = float(interquartile_mean(values)) if len(values) else math.nan
        return Estimate(mean, math.nan, math.nan)
    resamples = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(interquartile_mean(np.sort(values)[resamples]), [tail, 1 - tail])
    return Estimate(float(interquartile_mean(values)), float(low), float(high))


def align_curves(
    curves: list[tuple[np.ndarray, np.ndarray]], largest: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Resample curves, given as (x, y) pairs, at shared and evenly spaced values of x.

    Return those values [points], and the curves [points, curves]. A point is the mean of the y
    values nearest to it, or their maximum with `largest`. A curve is NaN beyond its own ends.
    """
    known = [~(np.isnan(x) | np.isnan(y)) for x, y in curves]
    curves = [(x[ok], y[ok]) for (x, y), ok in zip(curves, known, strict=True) if ok.any()]
    if not curves:
        return np.zeros(0), np.zeros((0, 0))
    all_x = np.concatenate([x for x, _ in curves])
    count = min(POINTS, max(len(x) for x, _ in curves))
    shared_x = np.linspace(all_x.min(), all_x.max(), count)
    columns = []
    for x, y in curves:
        bins = np.searchsorted((shared_x[1:] + shared_x[:-1]) / 2, x)
        filled, members, sizes = np.unique(bins, return_inverse=True, return_counts=True)
        values = np.bincount(members, y) / sizes
        if largest:
            np.maximum.at(values, members, y)
        columns.append(np.interp(np.arange(count), filled, values, np.nan, np.nan))
    return shared_x, np.stack(columns, 1)
