"""The layout of a run folder, and the lock that gives it a single writer."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from surestep.errors import InputError, as_path, brief
from surestep.storage.atomic import PARTIAL_FILES

SHARED_POLICY = ""  # the name of a run's default policy; the clients of `serve` may name others
POLICY_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


class RunFolder:
    """The paths of a run's files. Constructing it creates nothing on disk.

    `path` is as the user gave it, for messages. All the other paths are absolute.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path, "A run folder")
        # Absolute, because a simulator may change the working folder.
        self._root = root = self.path.absolute()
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

    def agent_of(self, policy: str) -> Path:
        """Return the path of a policy's agent file: agent.zip, or policies/NAME.zip."""
        if policy and not POLICY_NAME.fullmatch(policy):
            raise InputError(f"{self.path} names a policy {brief(policy)}, which is no file name.")
        return self.policies / f"{policy}.zip" if policy else self.agent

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
        """Create the folder, lock it against other writers, and remove half-written files.

        The system frees the lock when its holder dies.
        """
        import filelock

        with self._explaining_os_errors():
            self._root.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self._root / ".lock")
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise InputError(f"Another process is already training in {self.path}.") from None
        try:
            for leftover in (*self._root.glob(PARTIAL_FILES), *self.policies.glob(PARTIAL_FILES)):
                leftover.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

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
