"""The interquartile mean of seeds, and its bootstrap interval (Agarwal et al. 2021).

Run folders, gathered into groups of seeds and ranked.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from surestep.diagnostics.history import Histories, History, measure_for
from surestep.diagnostics.rules import Diagnosis, diagnose
from surestep.errors import InputError, as_path
from surestep.settings.run import INCIDENTAL
from surestep.settings.serving import Serving
from surestep.storage.run_folder import RunFolder
from surestep.util.formatting import as_text

RESAMPLES, CONFIDENCE = 1000, 0.95
POINTS = 150


class Estimate(NamedTuple):
    """Of one seed, the interval is NaN."""

    mean: float
    low: float
    high: float


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without its lowest and highest quarters, each rounded down."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def estimate(values: np.ndarray, with_interval: bool = True) -> Estimate:
    """From the seeds that have a value."""
    values = values[~np.isnan(values)]
    if len(values) < 2 or not with_interval:
        mean = float(interquartile_mean(values)) if len(values) else math.nan
        return Estimate(mean, math.nan, math.nan)
    picks = np.random.default_rng(0).integers(len(values), size=(RESAMPLES, len(values)))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(interquartile_mean(np.sort(values)[picks]), [tail, 1 - tail])
    return Estimate(float(interquartile_mean(values)), float(low), float(high))


def on_one_grid(
    curves: list[tuple[np.ndarray, np.ndarray]], largest: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Shared x values, and a column for each curve: the mean, or the largest, of its nearest y.

    A curve is NaN beyond its own ends.
    """
    known = [~(np.isnan(x) | np.isnan(y)) for x, y in curves]
    curves = [(x[each], y[each]) for (x, y), each in zip(curves, known, strict=True) if each.any()]
    if not curves:
        return np.zeros(0), np.zeros((0, 0))
    everywhere = np.concatenate([x for x, _ in curves])
    count = min(POINTS, max(len(x) for x, _ in curves))
    grid = np.linspace(everywhere.min(), everywhere.max(), count)
    columns = []
    for x, y in curves:
        cells = np.searchsorted((grid[1:] + grid[:-1]) / 2, x)
        filled, members, sizes = np.unique(cells, return_inverse=True, return_counts=True)
        values = np.bincount(members, y) / sizes
        if largest:
            np.maximum.at(values, members, y)
        columns.append(np.interp(np.arange(count), filled, values, np.nan, np.nan))
    return grid, np.stack(columns, 1)


FOLDER_DEPTH = 3
FINISHED = "finished"
_UNCOMPARED = {*INCIDENTAL, "versions", "out", *Serving.model_fields} - {"launch"}
_MOST_IN_A_NAME = 3


@dataclass(frozen=True)
class Seed:
    """One policy of one run."""

    name: str
    history: History
    state: str  # FINISHED, or why it is not

    @cached_property
    def settings(self) -> dict[str, str]:
        """As text, with each argument of the environment on its own."""
        table = dict(self.history.settings)
        if isinstance(table.get("env_args"), dict):
            table |= {f"env_args.{key}": value for key, value in table.pop("env_args").items()}
        table |= {"policy": self.history.policy} if self.history.policy else {}
        return {key: as_text(table[key]) for key in table if key not in _UNCOMPARED}

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        return diagnose(self.history)

    @property
    def is_finished(self) -> bool:
        return self.state == FINISHED


@dataclass(frozen=True)
class Group:
    """The seeds of one setting."""

    name: str
    seeds: list[Seed]
    score: Estimate

    @property
    def settings(self) -> dict[str, str]:
        return self.seeds[0].settings

    @property
    def histories(self) -> list[History]:
        return [seed.history for seed in self.seeds]

    @property
    def remarks(self) -> list[str]:
        states = Counter(seed.state for seed in self.seeds if not seed.is_finished)
        seeds = [x for history in self.histories if not math.isnan(x := history.setting("seed"))]
        repeats = ["a seed is repeated"] * (len(set(seeds)) < len(seeds))
        return [f"{count} {state}" for state, count in states.items()] + repeats


@dataclass(frozen=True)
class Contest:
    """The groups on one environment, best first."""

    env: str
    groups: list[Group]
    measure: str

    @property
    def seeds(self) -> list[Seed]:
        return [seed for group in self.groups for seed in group.seeds]

    @property
    def differing(self) -> list[str]:
        return _differing([group.settings for group in self.groups])


def run_folders(paths: Iterable[str | os.PathLike[str]]) -> list[RunFolder]:
    """A folder that is no run stands for the runs within it."""
    found: dict[Path, RunFolder] = {}
    for path in (as_path(each, "A run") for each in paths):
        if not path.is_dir():
            what = "is a file, which has no metrics" if path.exists() else "does not exist"
            raise InputError(f"{path} {what}. Name a run folder, or a folder of runs.")
        within = list(_runs_within(path, FOLDER_DEPTH))
        if not within:
            raise InputError(f"{path} holds no run: there is no metrics.jsonl in it or below it.")
        found |= {each.path.resolve(): each for each in within}
    if not found:
        raise InputError("Name at least one run folder.")
    return list(found.values())


def compare(folders: list[RunFolder], states: dict[Path, str] | None = None) -> list[Contest]:
    """`states` says why some runs stopped short, by their folder's absolute path."""
    paths = [Path(os.path.abspath(folder.path)) for folder in folders]
    root = os.path.commonpath([path.parent for path in paths])
    by_env: dict[str, dict[str, list[Seed]]] = {}
    for folder, path in zip(folders, paths, strict=True):
        histories = list(Histories.read(folder).values())
        left = histories[0].setting("steps") - max(each.steps for each in histories)
        state = "unfinished" if left >= histories[0].copies else FINISHED
        state = (states or {}).get(folder.path.absolute(), state)
        for history in histories:
            name = as_text(str(path.relative_to(root)))
            seed = Seed(f"{name}: {history.policy}" if history.policy else name, history, state)
            env = seed.settings.get("env") or seed.settings.get("launch") or "Simulators"
            key = json.dumps(seed.settings, sort_keys=True) if seed.settings else name
            by_env.setdefault(env, {}).setdefault(key, []).append(seed)
    return [_contest(env, list(groups.values())) for env, groups in by_env.items()]


def score_of(histories: list[History], measure: str) -> Estimate:
    return estimate(np.array([history.final(measure) for history in histories]))


def best_first(score: Estimate) -> float:
    """A key for sorting."""
    return math.inf if math.isnan(score.mean) else -score.mean


def _runs_within(path: Path, depth: int) -> Iterator[RunFolder]:
    if os.path.isfile(RunFolder(path).metrics):
        yield RunFolder(path)
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from _runs_within(child, depth - 1)


def _contest(env: str, groups: list[list[Seed]]) -> Contest:
    measure = measure_for(_furthest([seed for seeds in groups for seed in seeds]))
    differing = _differing([seeds[0].settings for seeds in groups])
    scored = [
        Group(_name(seeds, differing), seeds, score_of(_furthest(seeds), measure))
        for seeds in groups
    ]
    scored.sort(key=_place)
    return Contest(Path(env).name if ".py:" in env else env, scored, measure)


def _furthest(seeds: list[Seed]) -> list[History]:
    """A run that stopped short counts only where all did."""
    return [seed.history for seed in [x for x in seeds if x.is_finished] or seeds]


def _place(group: Group) -> tuple[int, float]:
    states = {seed.state for seed in group.seeds}
    tier = ("failed" in states) if FINISHED in states else 2 + (states == {"failed"})
    return tier, best_first(group.score)


def _differing(tables: list[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({table.get(name) for table in tables}) > 1]


def _name(seeds: list[Seed], differing: list[str]) -> str:
    """A run's own name; for several, what sets them apart, or else what their names share."""
    settings = seeds[0].settings
    if len(seeds) == 1:
        return seeds[0].name
    if 0 < len(differing) <= _MOST_IN_A_NAME:
        return ", ".join(f"{name} = {settings.get(name, 'none')}" for name in differing)
    shared = os.path.commonprefix([seed.name for seed in seeds])  # noqa: RUF071
    shared = shared.rstrip("0123456789").rstrip("-_ ").removesuffix("seed").rstrip("-_ /\\")
    return shared or f"{seeds[0].name} and {len(seeds) - 1} more"
