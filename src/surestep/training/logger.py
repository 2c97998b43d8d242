"""Where a run's metrics and checkpoints go: to the displays, and to the run folder."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from surestep.agent import Agents
from surestep.config import RunConfig
from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis
from surestep.errors import InputError
from surestep.reporting import Observer
from surestep.reporting.console import DiagnosticsMonitor, RecentReturn, UpdateLines
from surestep.reporting.curve import Curve
from surestep.reporting.tensorboard import TensorBoardWriter
from surestep.storage.archive import Archive
from surestep.storage.atomic import write_atomically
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


class RunLogger:
    """Shows a run's metrics rows. After `write_to`, it also keeps the run folder up to date."""

    def __init__(
        self,
        config: RunConfig,
        agents: Agents,
        state: RunState,
        quiet: bool,
        observers: Iterable[Observer],
    ) -> None:
        self._config, self._agents, self._state = config, agents, state
        self.folder: RunFolder | None = None
        self.recent_return = RecentReturn(agents)
        names_policies = bool(config.serving or agents.keys() - {SHARED_POLICY})
        self._histories = Histories(config.values(), state.spent, names_policies)
        self._monitor = DiagnosticsMonitor(self._histories, quiet)
        self._observers = [self.recent_return, self._monitor, *observers]
        operation = config.operation
        is_verbose = operation.log_interval if operation.verbose is None else operation.verbose
        if is_verbose and not quiet:
            self._observers.insert(1, UpdateLines(agents, operation.log_interval or 1))
        self._saved_at, self._saved_steps = time.monotonic(), state.steps

    def write_to(self, folder: RunFolder, settings_toml: str, stack: ExitStack) -> None:
        """Start to write in a claimed folder. `stack` closes the files."""
        self.folder = folder
        metrics = MetricsLog(folder.metrics, self._state.metrics_bytes)
        self._metrics = stack.enter_context(closing(metrics))
        best = folder.best_of(next(iter(self._agents), SHARED_POLICY))
        if best.exists():  # after a kill, it may be newer than the checkpoint
            with suppress(InputError):
                self._state.best_return = Archive.read(best).metadata.get("eval_return")
        write_atomically(folder.settings, settings_toml.encode())
        self._observers.append(Curve(folder, self._config))
        self._histories.add_logged(folder)
        if self._config.operation.tensorboard:
            self._observers.append(stack.enter_context(closing(TensorBoardWriter(folder))))

    def write_row(self, row: MetricsRow) -> None:
        if self.folder:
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
        self._metrics.sync()
        self._state.metrics_bytes = self._metrics.size
        if self._agents:  # a served run has none until a client has declared its spaces
            write_checkpoint(self.folder.checkpoint, self._agents, self._state)
        save_agents(self.folder, self._agents)
        write_timing(self.folder.timing, self._state.spent)
        self._saved_at, self._saved_steps = time.monotonic(), self._state.steps
        if self._state.steps:
            for observer in self._observers:
                observer.on_save()

    def save_best(self, eval_return: float) -> None:
        """Keep the agents as the best so far."""
        if self.folder:
            for name, agent in self._agents.items():
                archive = agent.to_archive()
                archive.metadata["eval_return"] = eval_return
                archive.write(self.folder.best_of(name))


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
