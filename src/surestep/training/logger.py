"""Where a run's metrics and checkpoints go: to the displays, and to the run folder."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from surestep.agent import Agents
from surestep.config import RunConfig
from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis
from surestep.errors import InputError, StorageError, log
from surestep.reporting import Observer
from surestep.reporting.console import DiagnosticsMonitor, RecentReturn, UpdateLines
from surestep.reporting.curve import Curve
from surestep.reporting.trackers import TRACKERS, Tracker
from surestep.settings.files import RECORD_TABLES
from surestep.storage.archive import Archive
from surestep.storage.atomic import write_atomically
from surestep.storage.lock import is_held_here
from surestep.storage.run_folder import (
    SHARED_POLICY,
    Activity,
    MetricsLog,
    MetricsRow,
    RunFolder,
    SecondsByActivity,
    write_timing,
)
from surestep.training.checkpoint import RunState, write_checkpoint
from surestep.util.notices import notify


class RunLogger:
    """Shows a run's metrics rows. After `write_to`, it also keeps the run folder up to date."""

    def __init__(
        self,
        config: RunConfig,
        agents: Agents,
        state: RunState,
        quiet: bool,
        observers: Iterable[Observer],
        record: dict[str, Any],
    ) -> None:
        self._config, self._agents, self._state = config, agents, state
        self.folder: RunFolder | None = None
        self.was_interrupted = False
        self.recent_return = RecentReturn(agents)
        names_policies = bool(config.serving or agents.keys() - {SHARED_POLICY})
        self._histories = Histories(
            config.values() | {"record": record}, state.spent, names_policies
        )
        self._monitor = DiagnosticsMonitor(self._histories, quiet)
        self._observers = [self.recent_return, self._monitor, *observers]
        operation = config.operation
        is_verbose = operation.log_interval if operation.verbose is None else operation.verbose
        if is_verbose and not quiet:
            self._observers.insert(1, UpdateLines(agents, operation.log_interval or 1))
        self._saved_at, self._saved_steps = time.monotonic(), state.steps

    def write_to(self, folder: RunFolder, settings_toml: str, stack: ExitStack) -> None:
        """Start to write in a claimed folder. `stack` closes the files."""
        self.folder, self._settings_toml, self._stack = folder, settings_toml, stack
        metrics = MetricsLog(folder.metrics, self._state.metrics_bytes)
        self._metrics = stack.enter_context(closing(metrics))
        best = folder.best_of(next(iter(self._agents), SHARED_POLICY))
        if best.exists():  # after a kill, it may be newer than the checkpoint
            with suppress(InputError):
                metadata = Archive.read(best).metadata
                self._state.best_return = metadata.get("eval_return")
                self._state.best_overshoot = metadata.get("overshoot", 0.0)
        write_atomically(folder.settings, settings_toml.encode())
        self._observers.append(Curve(folder, self._config))
        self._histories.add_logged(folder)
        for kind in TRACKERS:
            if place := getattr(self._config.operation, kind.name):
                settings = Histories.settings_of(folder)
                settings = {key: settings[key] for key in settings if key not in RECORD_TABLES}
                tracker = stack.enter_context(self._closing(kind(folder, place, settings)))
                self._observers.append(tracker)

    def write_row(self, row: MetricsRow) -> None:
        if self.folder:
            self._find_folder(self.folder)
            self._metrics.append(row)

    def show_row(self, row: MetricsRow) -> None:
        for observer in self._observers:
            observer.on_row(row)

    def diagnoses(self) -> tuple[Diagnosis, ...]:
        return tuple(self._monitor.diagnoses())

    def checkpoint_is_due(self, steps: int) -> bool:
        """Return whether `checkpoint_every` or `checkpoint_steps` has passed since the last one."""
        operation = self._config.operation
        if operation.checkpoint_steps and steps - self._saved_steps >= operation.checkpoint_steps:
            return True
        return time.monotonic() - self._saved_at >= operation.checkpoint_every

    def save(self) -> None:
        """Write the rows to disk, then the checkpoint that counts them, and then the other files.

        `resume` reads only the checkpoint, so a kill between these steps loses nothing.
        """
        assert self.folder is not None
        self._find_folder(self.folder)
        self._saved_at, self._saved_steps = time.monotonic(), self._state.steps
        self._metrics.sync()
        self._state.metrics_bytes = self._metrics.size
        if self._agents:  # a served run has none until a client has declared its spaces
            write_checkpoint(self.folder.checkpoint, self._agents, self._state)
        save_agents(self.folder, self._agents)
        with _going_on_without("the timing"):
            write_timing(self.folder.timing, self._state.spent)
        if self._state.steps:
            for observer in self._observers:
                with _going_on_without("the curve"):
                    observer.on_save()
        self._saved_at = time.monotonic()

    def save_best(self, eval_return: float, overshoot: float) -> None:
        """Keep the agents as the best so far."""
        if self.folder:
            self._find_folder(self.folder)
            for name, agent in self._agents.items():
                archive = agent.to_archive()
                archive.metadata.update(eval_return=eval_return, overshoot=overshoot)
                archive.write(self.folder.best_of(name))

    def _find_folder(self, folder: RunFolder) -> None:
        """Follow a run folder that was renamed, or write one anew that was deleted."""
        path, was = self._metrics.present_path(), folder.path
        if path == folder.metrics:
            return
        if path and path.name == folder.metrics.name and is_held_here(path.parent):
            folder.move_to(path.parent)
            return log.warning(f"The run folder {was} is now {folder.path}. The run goes on there.")
        if not is_held_here(folder.root):
            while folder.holds_run():  # another run has taken its place
                folder.move_to(folder.root.with_name(f"{folder.root.name}-2"))
            self._stack.enter_context(folder.claimed())
            self._state.replay_files, self._state.best_return = {}, None
        self._metrics = self._stack.enter_context(closing(self._metrics.copied_to(folder.metrics)))
        write_atomically(folder.settings, self._settings_toml.encode())
        self._saved_at = -math.inf
        log.warning(f"Files of the run in {was} have gone. They are written anew in {folder.path}.")

    @contextmanager
    def _closing(self, tracker: Tracker) -> Iterator[Tracker]:
        try:
            yield tracker
        except BaseException:
            tracker.close("FAILED")
            raise
        tracker.close("KILLED" if self.was_interrupted else "FINISHED")


@contextmanager
def _going_on_without(what: str) -> Iterator[None]:
    """Only warn if a file that nothing depends on cannot be written."""
    try:
        yield
    except StorageError as error:
        notify("storage", f"{error} The run goes on, with {what} as it was.")


def save_agents(folder: RunFolder, agents: Agents) -> None:
    for name, agent in agents.items():
        agent.save(folder.agent_of(name))


class Stopwatch:
    """Adds each activity's seconds to `spent`. Nested activities count only as the inner one."""

    def __init__(self, spent: SecondsByActivity) -> None:
        self._spent, self._since = spent, 0.0
        self._activity: Activity | None = None

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        outer = self._switch_to(activity)
        try:
            yield
        finally:
            self._switch_to(outer)

    def _switch_to(self, activity: Activity | None) -> Activity | None:
        now, before = time.monotonic(), self._activity
        if before:
            self._spent[before] = self._spent.get(before, 0.0) + now - self._since
        self._activity, self._since = activity, now
        return before
