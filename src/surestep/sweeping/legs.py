"""A stretch of one run, in a process of its own: a simulator that crashes takes no other along."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from surestep.errors import SurestepError, summary
from surestep.machine import cause_of_exit, one_thread_environment
from surestep.shipping import Shipment

SECONDS_TO_SAVE = 60.0
POLL_SECONDS = 0.05
INTERRUPTED = "It was interrupted."
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "from surestep.sweeping.legs import main; main()"
)


@dataclass(frozen=True)
class Leg:
    # Pickled: a function of (out, callback) that starts or continues the run, to an Ending.
    training: bytes
    until_steps: float = float("inf")
    most_seconds: float = float("inf")
    shipment: Shipment | None = None


class Ending(NamedTuple):
    steps: int = 0
    is_finished: bool = False
    failure: str | None = None


def log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


def run_leg(leg: Leg, folder: Path, stop: threading.Event) -> Ending:
    """What the process prints goes to the log beside the folder. `stop` makes it save and end."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = json.dumps(list(map(str, sys.path)))
    with log_of(folder).open("ab") as log, tempfile.TemporaryDirectory(prefix="surestep-") as name:
        scratch = Path(name)
        (scratch / "leg").write_bytes(pickle.dumps((leg, folder)))
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, name, path],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=one_thread_environment(),
            start_new_session=True,  # Ctrl-C is the sweep's to pass on
        ) as process:
            _await(process, stop)
        ending = Ending(failure=f"It {cause_of_exit(process.returncode)}.")
        with suppress(OSError, ValueError):
            ending = Ending(*json.loads((scratch / "ending").read_text()))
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
    leg, folder = pickle.loads((scratch / "leg").read_bytes())
    _stop_when_stdin_ends()
    deadline = time.monotonic() + leg.most_seconds

    def goes_on(row: dict[str, Any], _: object) -> bool:
        return row["steps"] < leg.until_steps and time.monotonic() < deadline

    ending = Ending(failure=INTERRUPTED)
    try:
        if leg.shipment:
            leg.shipment.unpack(scratch)
        ending = pickle.loads(leg.training)(folder, goes_on)
    except KeyboardInterrupt:
        pass
    except SurestepError as error:
        print(error.user_traceback or "", error, sep="", file=sys.stderr)
        ending = Ending(failure=str(error).partition("\n")[0])
    except Exception as error:
        ending = Ending(failure=summary(error).partition("\n")[0])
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
