"""A stretch of one run, in a process of its own: a simulator that crashes takes no other along.

Legs as Ray's tasks. A run's folder travels with each, so the nodes need no shared disk.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from surestep import __version__
from surestep.errors import SurestepError, summary
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.util.machine import cause_of_exit, one_thread_environment
from surestep.util.user_code import CodeBundle

SECONDS_TO_SAVE = 60.0
POLL_SECONDS = 0.05
INTERRUPTED = "It was interrupted."
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from surestep.tuning.segments import main; main()"
)


@dataclass(frozen=True)
class RunSegment:
    # Pickled: a function of (out, callback) that starts or continues the run, to an Ending.
    training: bytes
    until_steps: float = float("inf")
    most_seconds: float = float("inf")
    code_bundle: CodeBundle | None = None


class SegmentResult(NamedTuple):
    steps: int = 0
    is_finished: bool = False
    failure: str | None = None


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


def run_segment(segment: RunSegment, folder: Path, stop: threading.Event) -> SegmentResult:
    """What the process prints goes to the log beside the folder. `stop` makes it save and end."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = json.dumps(list(map(str, sys.path)))
    with log_of(folder).open("ab") as log, tempfile.TemporaryDirectory(prefix="surestep-") as name:
        scratch = Path(name)
        (scratch / "leg").write_bytes(pickle.dumps((segment, folder)))
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, name, path],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=one_thread_environment(),
            start_new_session=True,  # Ctrl-C is the sweep's to pass on
        ) as process:
            _await(process, stop)
        ending = SegmentResult(failure=f"It {cause_of_exit(process.returncode)}.")
        with suppress(OSError, ValueError):
            ending = SegmentResult(*json.loads((scratch / "ending").read_text()))
    return ending._replace(failure=None) if stop.is_set() else ending


def _await(process: "subprocess.Popen[bytes]", stop: threading.Event) -> None:
    assert process.stdin is not None
    while process.poll() is None and not stop.wait(POLL_SECONDS):
        pass
    process.stdin.close()
    try:
        process.wait(SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()


def main() -> None:
    scratch = Path(sys.argv.pop())
    segment, folder = pickle.loads((scratch / "leg").read_bytes())
    _stop_when_stdin_ends()
    deadline = time.monotonic() + segment.most_seconds

    def goes_on(row: dict[str, Any], _: object) -> bool:
        return row["steps"] < segment.until_steps and time.monotonic() < deadline

    ending = SegmentResult(failure=INTERRUPTED)
    try:
        if segment.code_bundle:
            segment.code_bundle.unpack(scratch)
        ending = pickle.loads(segment.training)(folder, goes_on)
    except KeyboardInterrupt:
        pass
    except SurestepError as error:
        print(error.user_traceback or "", error, sep="", file=sys.stderr)
        ending = SegmentResult(failure=str(error).partition("\n")[0])
    except Exception as error:
        ending = SegmentResult(failure=summary(error).partition("\n")[0])
        raise
    finally:
        with suppress(OSError):
            (scratch / "ending").write_text(json.dumps(ending))


def _stop_when_stdin_ends() -> None:
    """The sweep closes it to ask for a stop, and the system does if the sweep is killed."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)  # this one also wakes a sleeping step
        time.sleep(SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


SEGMENT_SECONDS = 300.0  # the most that a lost node or a stop costs a run
Files = dict[str, bytes]


class OnRay:
    def __init__(self, ray: Any, cpus: float, code_bundle: CodeBundle) -> None:
        self._ray, self._code_bundle = ray, code_bundle
        self._task = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_on_a_node)
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 0) / max(cpus, 1)))

    def __call__(self, segment: RunSegment, folder: Path, stop: threading.Event) -> SegmentResult:
        segment = replace(segment, most_seconds=SEGMENT_SECONDS, code_bundle=self._code_bundle)
        result = self._task.remote(__version__, segment, folder.name, _files_of(folder))
        while not self._ray.wait([result], timeout=0.2)[0]:
            if stop.is_set():
                self._ray.cancel(result, force=True)
                return SegmentResult()
        try:
            ending, files = self._ray.get(result)
        except self._ray.exceptions.RayError as error:
            return SegmentResult(failure=f"Ray lost it: {summary(error).splitlines()[-1]}")
        _write(folder, files)
        return ending


def _on_a_node(
    version: str, segment: RunSegment, name: str, files: Files
) -> tuple[SegmentResult, Files]:
    if version != __version__:
        return SegmentResult(failure=f"A node has surestep {__version__}, and not {version}."), {}
    with tempfile.TemporaryDirectory(prefix="surestep-") as scratch:
        folder = Path(scratch, name)
        _write(folder, files)
        return run_segment(segment, folder, threading.Event()), _files_of(folder)


def _files_of(folder: Path) -> Files:
    """In the order of a save, so that a kill while they are written leaves a run that resumes."""
    run = RunFolder(folder)
    paths = [run.settings, run.metrics, run.checkpoint, run.agent, run.best, run.curve, run.timing]
    paths.append(log_of(folder))
    return {str(x.relative_to(folder.parent)): x.read_bytes() for x in paths if x.is_file()}


def _write(folder: Path, files: Files) -> None:
    for name, content in files.items():
        write_atomically(folder.parent / name, content)
