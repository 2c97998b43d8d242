"""A run folder: its layout, the lock that gives it a single writer, and its measurements.

metrics.jsonl has one row of metrics on each line, in strict JSON. timing.json has the seconds that
the run has spent on each activity, as of its last checkpoint.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

from surestep.errors import InputError, as_path, brief
from surestep.storage.atomic import PARTIAL_FILES, sync, write_atomically, writing
from surestep.storage.lock import locked

SHARED_POLICY = ""  # the name of a run's default policy; a run with several names them
POLICY_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class RunFolder:
    """The paths of a run's files. Constructing it creates nothing on disk.

    `path` is as the user gave it, for messages. All the other paths are absolute.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.move_to(as_path(path, "A run folder"))

    def move_to(self, path: Path) -> None:
        """Stand for another folder from now on. Nothing is moved on disk."""
        self.path = path
        # Absolute, because a simulator may change the working folder.
        self.root = root = self.path.absolute()
        self.settings = root / "settings.toml"
        self.metrics = root / "metrics.jsonl"
        self.agent = root / "agent.zip"
        self.best = root / "best.zip"
        self.checkpoint = root / "checkpoint.zip"
        self.curve = root / "curve.png"
        self.timing = root / "timing.json"
        self.tensorboard = root / "tensorboard"
        self.policies = root / "policies"
        self.simulators = root / "simulators"
        self.address = root / "address.txt"

    def tracker_id(self, tracker: str) -> Path:
        """Return the file that names this run at a service such as wandb."""
        return self.root / f"{tracker}-run.txt"

    def agent_of(self, policy: str) -> Path:
        """Return the path of a policy's agent file: agent.zip, or policies/NAME.zip."""
        if policy and not POLICY_NAME.fullmatch(policy):
            raise InputError(f"{self.path} names a policy {brief(policy)}, which is no file name.")
        return self.policies / f"{policy}.zip" if policy else self.agent

    def best_of(self, policy: str) -> Path:
        """Return the path of a policy's best agent: best.zip, or best/policies/NAME.zip."""
        return RunFolder(self.root / "best").agent_of(policy) if policy else self.best

    def saved_policies(self) -> list[str]:
        """Return the names of the policies that have an agent file, with the shared one first."""
        named = sorted(path.stem for path in self.policies.glob("*.zip"))
        shared = [SHARED_POLICY] if self.agent.exists() else []
        return shared + [name for name in named if POLICY_NAME.fullmatch(name)]

    @classmethod
    def unused(cls, label: str) -> "RunFolder":
        """Create the first free folder of runs/LABEL, runs/LABEL-2 and so on, and return it.

        The folder is created at once, so that no other job picks it.
        """
        stem = file_stem(label)
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        while True:
            folder = cls(Path("runs", next(names)))
            with folder._explaining_os_errors():
                folder.path.parent.mkdir(exist_ok=True)
                try:
                    folder.path.mkdir()
                except FileExistsError:
                    continue
            return folder

    def holds_run(self) -> bool:
        """Return whether the folder has files of a run, which a new run would overwrite."""
        files = (self.settings, self.metrics, self.agent, self.best, self.checkpoint, self.curve)
        # A run starts with an empty metrics file. That file alone means it was killed at once.
        found = [file for file in files if os.path.exists(file)]
        return bool(found) and (found != [self.metrics] or self.metrics.stat().st_size > 0)

    def refuse_users_own_settings(self) -> None:
        """Raise an InputError if the folder has a settings.toml that no run wrote."""
        if self.settings.is_file() and not (self.metrics.exists() or self.checkpoint.exists()):
            raise InputError(
                f"{self.path} has a settings.toml that a run would overwrite. Choose another --out."
            )

    def refuse_if_taken(self) -> None:
        """Raise an InputError if starting a new run here would overwrite anything."""
        self.refuse_users_own_settings()
        if self.holds_run():
            raise InputError(
                f"{self.path} already holds a run. Pass --resume to continue it, or another --out."
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder, lock it against other writers, and remove half-written files."""
        with ExitStack() as stack:
            with self._explaining_os_errors():
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(lambda: self.root, self.path))
            for leftover in (*self.root.glob(PARTIAL_FILES), *self.policies.glob(PARTIAL_FILES)):
                leftover.unlink(missing_ok=True)
            yield

    @contextmanager
    def _explaining_os_errors(self) -> Iterator[None]:
        """Turn an OSError within the block into an InputError that names the folder."""
        try:
            yield
        except OSError as error:
            reason = "It is a file" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"Cannot use {self.path} as a run folder: {reason}.") from None


def file_stem(label: str) -> str:
    """Turn a label, such as an environment's id, into a name that is safe for a file."""
    return re.sub(r"[^\w.-]+", "-", label).strip("-.")[:80] or "run"


MetricsRow = dict[str, Any]  # one line of metrics.jsonl

Activity = Literal["collecting", "learning", "evaluating", "saving"]
ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
SecondsByActivity = dict[Activity, float]  # seconds


class MetricsLog:
    """A writer that appends rows to metrics.jsonl. `size` is the file's length in bytes."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        """Open the log, and drop the rows past `keep_bytes`, which no checkpoint covers."""
        self._path = path
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self.size = path.read_bytes().rfind(b"\n", 0, keep_bytes) + 1
            self._file.truncate(self.size)

    def append(self, row: MetricsRow) -> None:
        """Write one row. If the write fails, no part of the row stays in the file."""
        line = unwritten = json.dumps(_to_strict_json(row)).encode() + b"\n"
        with writing(self._path):
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                with suppress(OSError):
                    self._file.truncate(self.size)
                raise
        self.size += len(line)

    def sync(self) -> None:
        """Wait until the rows are on the disk."""
        with writing(self._path):
            sync(self._file)

    def present_path(self) -> Path | None:
        """Return where the open file is now, or None if it was deleted or cannot be found."""
        for place in (self._path, Path(f"/proc/self/fd/{self._file.fileno()}")):
            with suppress(OSError):
                path = place if place is self._path else place.readlink()
                if os.path.samestat(path.stat(), os.fstat(self._file.fileno())):
                    self._path = path
                    return path
        return None

    def copied_to(self, path: Path) -> "MetricsLog":
        """Return a log that goes on at another path, with the rows so far."""
        self._file.seek(0)
        write_atomically(path, self._file.readall())
        return MetricsLog(path, self.size)

    def close(self) -> None:
        self._file.close()


def read_rows(path: Path, start: int = 0) -> Iterator[MetricsRow]:
    """Yield the complete rows from byte `start` on. A run may be writing to the file meanwhile."""
    with path.open("rb") as file:
        file.seek(start)
        for line in file:
            with suppress(ValueError, RecursionError):
                if isinstance(row := json.loads(line), dict):
                    yield row


def write_timing(path: Path, spent: SecondsByActivity) -> None:
    write_atomically(path, json.dumps(spent).encode() + b"\n")


def policy_of(row: MetricsRow, names_policies: bool) -> str:
    """Return whose row this is. In a run without named policies, "policy" is the user's own key."""
    return str(row.get("policy", SHARED_POLICY)) if names_policies else SHARED_POLICY


def read_timing(path: Path) -> SecondsByActivity:
    """Return the seconds by activity, or {} if the file is unreadable: nothing depends on it."""
    try:
        table = json.loads(path.read_bytes())
        spent = {name: float(table[name]) for name in ACTIVITIES if name in table}
    except (OSError, ValueError, TypeError, OverflowError):
        return {}
    return {name: seconds for name, seconds in spent.items() if 0 < seconds < math.inf}


def _to_strict_json(value: Any) -> Any:
    """Convert a value to what strict JSON can hold. Callbacks may add arrays, tensors or NaN."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
