"""`report` and `diagnose`."""

import os
from collections.abc import Iterable
from pathlib import Path

from surestep.diagnostics import rules
from surestep.diagnostics.history import Histories
from surestep.errors import InputError, as_path
from surestep.reporting.comparison import compare, run_folders
from surestep.reporting.tensorboard import Events, require_tensorboard
from surestep.storage.atomic import write_atomically
from surestep.storage.sweep_state import sweeps_of

Place = str | os.PathLike[str]


def report(
    runs: Place | Iterable[Place], out: Place | None = None, *, tensorboard: bool = False
) -> Path:
    """Write one HTML page about these runs, or a PNG, by `out`'s suffix. Returns its path.

    A folder of runs stands for all of them. With `tensorboard`, each also gets its events.
    """
    from surestep.reporting import page  # matplotlib is slow to import

    is_many = isinstance(runs, Iterable) and not isinstance(runs, str)
    places = [as_path(run, "A run") for run in (runs if is_many else [runs])]  # type: ignore[union-attr]
    folders = run_folders(places)
    beside = places[0] if len(places) == 1 else Path()
    path = beside / "report.html" if out is None else as_path(out, "out")
    if path.suffix.lower() not in (".html", ".htm", ".png"):
        raise InputError(f"A report's name must end in .html or .png; got {path}.")
    if tensorboard:
        require_tensorboard()
    sweeps = sweeps_of(folders)
    contests = compare(folders, {k: v for each in sweeps for k, v in each.states().items()})
    failures = [failure for each in sweeps for failure in each.failures()]
    is_picture = path.suffix.lower() == ".png"
    write_atomically(
        path, page.as_png(contests) if is_picture else page.as_html(contests, failures)
    )
    for folder in folders if tensorboard else ():
        if not Histories.settings_of(folder).get("tensorboard"):  # else it writes its own
            Events(folder).close()
    return path


def diagnose(run: Place) -> list[rules.Diagnosis]:
    """What the metrics of a run folder, or of the runs in a folder, show to be wrong."""
    histories = [each for folder in run_folders([run]) for each in Histories.read(folder).values()]
    return [found for history in histories for found in rules.diagnose(history)]
