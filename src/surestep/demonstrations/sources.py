"""Opening what the setting `demonstrations` names: a teacher to call, or episodes to read."""

import importlib
import os
import re
from pathlib import Path
from typing import Any

from surestep.data import recording
from surestep.data.trajectory import Trajectory, mapped
from surestep.demonstrations.csv_logs import read_csv_log
from surestep.errors import InputError, brief, missing_extra, summary
from surestep.evaluation import Evaluation
from surestep.evaluation.policies import Player
from surestep.settings.files import refuse_if_lost
from surestep.settings.run import EvalSettings, Experiment
from surestep.spaces import Spaces
from surestep.spaces.tree import is_from

TABLES = ".csv", ".tsv", ".txt"
_MINARI_ID = re.compile(r"(?:minari:)?((?:[\w-]+/)*[\w.-]+-v\d+)")


def teacher_in(source: Any) -> Player | None:
    """Return the policy that the setting names, or None if it names episodes."""
    refuse_if_lost("demonstrations", source)
    if isinstance(source, list | tuple | Evaluation | Trajectory) or _is_minari(source):
        return None
    if isinstance(source, str | os.PathLike):
        suffix = Path(source).suffix.lower()
        if suffix in (*TABLES, recording.SUFFIX):
            if not Path(source).expanduser().is_file():
                raise InputError(f"There is no file {source} of demonstrations.")
            return None
        if suffix in (".xlsx", ".xls", ".ods"):
            raise InputError(f"{source} is a spreadsheet. Save it as CSV.")
    return Player.of(source, EvalSettings())


def has_a_log(source: Any) -> bool:
    """Return whether the setting names any table."""
    if isinstance(source, list | tuple):
        return any(map(has_a_log, source))
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in TABLES


def episodes_in(source: Any, spaces: Spaces, experiment: Experiment) -> list[Trajectory]:
    """Return the episodes that the setting names, or those of each entry of a list."""
    if isinstance(source, list | tuple):
        return [x for each in source for x in episodes_in(each, spaces, experiment)]
    if isinstance(source, Trajectory):
        return [source]
    if isinstance(source, Evaluation):
        if not source.trajectories:
            raise InputError("This evaluation has kept no episodes. Pass record=True to evaluate.")
        return source.trajectories
    if _is_minari(source):
        return _of_minari(source)
    if teacher_in(source):
        raise InputError(f"A list of demonstrations holds only episodes; got {brief(source)}.")
    path = Path(source).expanduser()
    if path.suffix.lower() == recording.SUFFIX:
        return recording.read_recording(path, spaces)
    return read_csv_log(path, spaces, experiment.observation_columns, experiment.action_columns)


def _is_minari(source: Any) -> bool:
    """Return whether something is a Minari data set, its id or its folder."""
    if not isinstance(source, str | os.PathLike):
        return is_from(source, "minari")
    if os.path.exists(source):
        return Path(source, "data", "metadata.json").is_file()
    return bool(_MINARI_ID.fullmatch(str(source)))


def _of_minari(source: Any) -> list[Trajectory]:
    try:
        minari: Any = importlib.import_module("minari")
    except ImportError:
        raise missing_extra(f"The Minari data set {source}", "minari") from None
    data = source
    try:
        if isinstance(source, str | os.PathLike) and os.path.exists(source):
            data = minari.MinariDataset(Path(source, "data"))
        elif isinstance(source, str | os.PathLike):
            data = minari.load_dataset(str(source).removeprefix("minari:"))
        step_bytes = 4 * Spaces.of(data.observation_space, data.action_space).observations.size
        recording.refuse_if_too_large(data.total_steps * step_bytes, f"The data set {data.id}")
        episodes = list(data.iterate_episodes())
    except (OSError, ValueError, KeyError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"Cannot read the Minari data set {source} ({summary(error)})") from None
    return [
        Trajectory(
            mapped(lambda x: x[:-1], each.observations),
            each.actions,
            each.rewards,
            terminated=bool(each.terminations[-1]),
            final_observation=mapped(lambda x: x[-1], each.observations),
        )
        for each in episodes
    ]
