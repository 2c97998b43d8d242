"""What every run does around its loop: the folder, the displays, and the agents' making."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from surestep.agent import Agent, Agents
from surestep.agent.arguments import network_maker
from surestep.agent.sizes import refuse_if_too_large
from surestep.config import RunConfig
from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis
from surestep.errors import EnvError, InputError, log
from surestep.nets.factory import present_device
from surestep.reporting import Observer
from surestep.reporting.console import Progress, RecentReturn, UpdateLines, Watch
from surestep.reporting.curve import Curve
from surestep.reporting.tensorboard import Events, require_tensorboard
from surestep.settings.record import to_toml
from surestep.spaces import Spaces
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import SHARED, RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.loop import Callback, Loop, Run
from surestep.training.recorder import Recorder
from surestep.training.warm_start import WarmStart
from surestep.util.stopping import Reason, Stopper


@dataclass(frozen=True)
class RunResult:
    agents: Agents
    reason: Reason
    state: RunState
    folder: RunFolder | None
    recent_return: str | None = None
    diagnoses: tuple[Diagnosis, ...] = ()


def for_the_caller(agents: Agents) -> Any:
    """The one agent of most runs, or the agents by name if clients named their policies."""
    return agents if agents.keys() - {SHARED} else agents.get(SHARED)


def warmup_of(agent: Agent) -> int:
    return (agent.replaying.settings.warmup_steps or 0) if agent.replaying else 0


@dataclass
class BaseJob:
    config: RunConfig
    folder: RunFolder | None = None
    callback: Callback | None = None
    quiet: bool = False
    names_its_folder: bool = False
    # For a run that goes on, whose folder the caller has claimed.
    is_claimed: bool = False
    checkpoint: tuple[Agents, RunState] | None = None
    # The names that the folder should keep, where Python objects now stand in for them.
    names_to_record: dict[str, Any] = field(default_factory=dict)
    label: str = field(default="", init=False)

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise InputError("callback must be a function of (row, agent).")
        # Before any worker starts: they are slow to, and need the network's folder on their path.
        present_device(self.config.operation.device)
        network_maker(self.config.experiment.network)
        if self.config.operation.tensorboard:
            require_tensorboard()
            if not (self.folder or self.names_its_folder):
                raise InputError("tensorboard needs out, the folder to write in.")

    def _new_agent(self, spaces: Spaces, policy: str = SHARED) -> Agent:
        experiment = self.config.experiment
        warm_start = None if experiment.init is None else WarmStart.of(experiment.init, policy)
        if warm_start:
            warm_start.check_spaces(spaces, self.label)
        agent = Agent(
            warm_start.beneath(self.config.algorithm) if warm_start else self.config.algorithm,
            spaces.observations.space,
            spaces.actions.space,
            experiment.seed,
            experiment.network,
            fast=experiment.fast,
            device=self.config.operation.device,
        )
        if warm_start:
            warm_start.hand_over(agent)
        return agent

    def _check_sizes(self, agent: Agent) -> None:
        steps = self.config.experiment.steps
        batch_size = min(agent.learner.steps_wanted(), steps)
        if agent.replaying:
            batch_size, warmup = max(batch_size, agent.algorithm.batch_size), warmup_of(agent)
            if (steps - warmup) * agent.replaying.settings.updates_per_step < 1:
                log.warning(
                    f"After a warm-up of {warmup:,} steps, a run of {steps:,} takes no gradient "
                    "step, so nothing will be learned. Raise steps, or lower warmup_steps."
                )
        refuse_if_too_large(agent.algorithm, agent.spaces, batch_size)

    def _settings_toml(self) -> str:
        return to_toml(self.config.values() | self.names_to_record)

    def _open_run(
        self, stack: ExitStack, agents: Agents, state: RunState, stopper: Stopper, *more: Observer
    ) -> Run:
        """Done last, so that a run that cannot start leaves nothing behind."""
        operation, self._recent = self.config.operation, RecentReturn(agents)
        histories = Histories(self.config.values(), state.spent)
        self._watch = Watch(histories, self.quiet)
        observers = [self._recent, self._watch, *more]
        is_verbose = operation.log_interval if operation.verbose is None else operation.verbose
        if is_verbose and not self.quiet:
            observers.insert(1, UpdateLines(agents, operation.log_interval or 1))
        if self.folder is None and self.names_its_folder:
            self.folder = RunFolder.unused(self.label)
        recorder = None
        if self.folder:
            if not self.is_claimed:
                stack.enter_context(self.folder.claimed())
                self.folder.refuse_if_taken()
            recorder = Recorder(self.folder, state, operation.checkpoint_every)
            stack.callback(recorder.close)
            write_atomically(self.folder.settings, self._settings_toml().encode())
            observers.append(Curve(self.folder, self.config))
            histories.add_logged(self.folder)
            if operation.tensorboard:
                observers.append(stack.enter_context(closing(Events(self.folder))))
        return Run(self.config, agents, state, stopper, recorder, self.callback, observers)

    def _conduct(self, stack: ExitStack, loop: Loop, agents: Agents) -> RunResult:
        if not self.quiet:
            warmup = min(sum(map(warmup_of, agents.values())), loop.total)
            progress = Progress(self.label, loop.total, loop.steps_so_far, self._recent, warmup)
            stack.enter_context(progress.shown())
        try:
            reason = loop.run()
        except EnvError as error:
            where = f"in {self.folder.path}" if self.folder else "this error's `agent`"
            kept = f"The last good agent, of step {loop.state.steps:,}, is {where}. " * bool(agents)
            error.args = (f"{error}\n{kept}{self._way_out()}".strip(),)
            error.agent = for_the_caller(agents)
            raise
        found = tuple(self._watch.diagnoses())
        return RunResult(agents, reason, loop.state, self.folder, self._recent.text, found)

    def _way_out(self) -> str:
        """After an environment's failure."""
        return ""
