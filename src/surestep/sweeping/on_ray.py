"""Legs as Ray's tasks. A run's folder travels with each, so the nodes need no shared disk."""

import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from surestep import __version__
from surestep.errors import summary
from surestep.shipping import Shipment
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.sweeping.legs import Ending, Leg, log_of, run_leg

LEG_SECONDS = 300.0  # the most that a lost node or a stop costs a run
Files = dict[str, bytes]


class OnRay:
    def __init__(self, ray: Any, cpus: float, shipment: Shipment) -> None:
        self._ray, self._shipment = ray, shipment
        self._task = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_on_a_node)
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 0) / max(cpus, 1)))

    def __call__(self, leg: Leg, folder: Path, stop: threading.Event) -> Ending:
        leg = replace(leg, most_seconds=LEG_SECONDS, shipment=self._shipment)
        result = self._task.remote(__version__, leg, folder.name, _files_of(folder))
        while not self._ray.wait([result], timeout=0.2)[0]:
            if stop.is_set():
                self._ray.cancel(result, force=True)
                return Ending()
        try:
            ending, files = self._ray.get(result)
        except self._ray.exceptions.RayError as error:
            return Ending(failure=f"Ray lost it: {summary(error).splitlines()[-1]}")
        _write(folder, files)
        return ending


def _on_a_node(version: str, leg: Leg, name: str, files: Files) -> tuple[Ending, Files]:
    if version != __version__:
        return Ending(failure=f"A node has surestep {__version__}, and not {version}."), {}
    with tempfile.TemporaryDirectory(prefix="surestep-") as scratch:
        folder = Path(scratch, name)
        _write(folder, files)
        return run_leg(leg, folder, threading.Event()), _files_of(folder)


def _files_of(folder: Path) -> Files:
    """In the order of a save, so that a kill while they are written leaves a run that resumes."""
    run = RunFolder(folder)
    paths = [run.settings, run.metrics, run.checkpoint, run.agent, run.best, run.curve, run.timing]
    paths.append(log_of(folder))
    return {str(x.relative_to(folder.parent)): x.read_bytes() for x in paths if x.is_file()}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        write_atomically(folder.parent / name, content)
