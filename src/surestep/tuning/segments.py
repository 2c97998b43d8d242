"""Training one segment of a run in a process of its own, on this machine or on a Ray cluster.

A segment lasts until the run ends, or until a given step or time. With one process for each
segment, a simulator that crashes takes no other run along.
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
from surestep.spelling import keep_flags
from surestep.storage.atomic import write_atomically
from surestep.storage.replay_files import FOLDER, files_in
from surestep.storage.run_folder import RunFolder
from surestep.util.machine import cause_of_exit, one_thread_environment
from surestep.util.user_code import CodeBundle

SECONDS_TO_SAVE = 60.0
POLL_SECONDS = 0.05
INTERRUPTED = "It was interrupted."
_CHILD_SCRIPT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from surestep.tuning.segments import main; main()"
)


@dataclass(frozen=True)
class RunSegment:
    """A request to train one run, from its last checkpoint if it has one.

    Attributes:
        training: A pickled function of (run folder, callback) that starts or continues the run,
            and returns a `SegmentResult`.
        until_steps: The segment ends with the first update that reaches this step.
        max_seconds: The segment ends with the first update after this time.
        code_bundle: The user's code, if the segment runs on another machine.
    """

    training: bytes
    until_steps: float = float("inf")
    max_seconds: float = float("inf")
    code_bundle: CodeBundle | None = None


class SegmentResult(NamedTuple):
    """How a segment ended: the run's steps so far, whether it is complete, and any failure."""

    steps: int = 0
    is_finished: bool = False
    failure: str | None = None


def log_of(folder: Path) -> Path:
    """Return the path of the log that lies beside a run's folder."""
    return folder.with_name(f"{folder.name}.log")


def run_segment(segment: RunSegment, folder: Path, stop: threading.Event) -> SegmentResult:
    """Train a segment in a child process, and wait for it. Setting `stop` makes it save and end.

    Whatever the process prints goes to the log beside the run's folder.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = json.dumps(list(map(str, sys.path)))
    with log_of(folder).open("ab") as log, tempfile.TemporaryDirectory(prefix="surestep-") as name:
        scratch = Path(name)
        (scratch / "segment").write_bytes(pickle.dumps((segment, folder)))
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD_SCRIPT, name, path],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=one_thread_environment(),
            start_new_session=True,  # so that Ctrl-C reaches only the sweep, which passes it on
        ) as process:
            _wait_for_exit(process, stop)
        result = SegmentResult(failure=f"It {cause_of_exit(process.returncode)}.")
        with suppress(OSError, ValueError):
            result = SegmentResult(*json.loads((scratch / "result").read_text()))
    return result._replace(failure=None) if stop.is_set() else result


def _wait_for_exit(process: "subprocess.Popen[bytes]", stop: threading.Event) -> None:
    """Wait for the child to exit or for `stop`. Kill a child that then takes too long to save."""
    assert process.stdin is not None
    while process.poll() is None and not stop.wait(POLL_SECONDS):
        pass
    process.stdin.close()
    try:
        process.wait(SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()


def main() -> None:
    """Train the segment in the scratch folder, and write the result there. The child runs this."""
    scratch = Path(sys.argv.pop())
    segment, folder = pickle.loads((scratch / "segment").read_bytes())
    _stop_when_stdin_ends()
    keep_flags()
    deadline = time.monotonic() + segment.max_seconds

    def should_continue(row: dict[str, Any], _: object) -> bool:
        return row["steps"] < segment.until_steps and time.monotonic() < deadline

    result = SegmentResult(failure=INTERRUPTED)
    try:
        if segment.code_bundle:
            segment.code_bundle.unpack(scratch)
        result = pickle.loads(segment.training)(folder, should_continue)
    except KeyboardInterrupt:
        pass
    except SurestepError as error:
        print(error.user_traceback or "", error, sep="", file=sys.stderr)
        result = SegmentResult(failure=str(error).partition("\n")[0])
    except Exception as error:
        result = SegmentResult(failure=summary(error).partition("\n")[0])
        raise
    finally:
        with suppress(OSError):
            (scratch / "result").write_text(json.dumps(result))


def _stop_when_stdin_ends() -> None:
    """Send SIGTERM to this process when its stdin closes.

    The sweep closes that pipe to ask for a stop, and the system closes it if the sweep is killed.
    """
    parent_pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def wait() -> None:
        os.read(parent_pipe, 1)
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGTERM)
        else:
            os.kill(os.getpid(), signal.SIGTERM)  # a real signal also wakes a sleeping step
        time.sleep(SECONDS_TO_SAVE)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


SEGMENT_SECONDS = 300.0  # on Ray: the most training that a lost node or a stop can cost a run
Files = dict[str, bytes]  # contents, by the path relative to the run folder's parent


class RayRunner:
    """A replacement for `run_segment` that runs each segment as a Ray task.

    The run's files travel to the node and back, so the nodes need no shared disk. `slots` is the
    number of segments that the cluster can run at a time.
    """

    def __init__(self, ray: Any, cpus: float, code_bundle: CodeBundle) -> None:
        self._ray, self._code_bundle = ray, code_bundle
        self._task = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_run_on_node)
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 0) / max(cpus, 1)))

    def __call__(self, segment: RunSegment, folder: Path, stop: threading.Event) -> SegmentResult:
        segment = replace(segment, max_seconds=SEGMENT_SECONDS, code_bundle=self._code_bundle)
        task = self._task.remote(__version__, segment, folder.name, _read_run_files(folder))
        while not self._ray.wait([task], timeout=0.2)[0]:
            if stop.is_set():
                self._ray.cancel(task, force=True)
                return SegmentResult()
        try:
            result, files = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            return SegmentResult(failure=f"Ray lost it: {summary(error).splitlines()[-1]}")
        _write_run_files(folder, files)
        return result


def _run_on_node(
    version: str, segment: RunSegment, name: str, files: Files
) -> tuple[SegmentResult, Files]:
    """Train a segment in a temporary folder on this node, and return the result and the files."""
    if version != __version__:
        return SegmentResult(failure=f"A node has surestep {__version__}, and not {version}."), {}
    with tempfile.TemporaryDirectory(prefix="surestep-") as scratch:
        folder = Path(scratch, name)
        _write_run_files(folder, files)
        return run_segment(segment, folder, threading.Event()), _read_run_files(folder)


def _read_run_files(folder: Path) -> Files:
    """Return the contents of a run's files and of its log.

    They are in the order of a save, so that a kill while they are written leaves a run that
    resumes.
    """
    run = RunFolder(folder)
    paths = [run.settings, run.metrics, *files_in(folder / FOLDER), run.checkpoint, run.agent]
    paths += [*folder.glob("policies/*.zip"), *folder.glob("best/policies/*.zip")]
    paths += [run.best, run.curve, run.timing, *folder.glob(run.tracker_id("*").name)]
    existing = [path for path in (*paths, log_of(folder)) if path.is_file()]
    return {str(path.relative_to(folder.parent)): path.read_bytes() for path in existing}


def _write_run_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        write_atomically(folder.parent / name, content)
    if str(Path(folder.name, RunFolder(folder).checkpoint.name)) in files:
        for path in files_in(folder / FOLDER):  # those that the new checkpoint has done with
            if str(path.relative_to(folder.parent)) not in files:
                path.unlink()
