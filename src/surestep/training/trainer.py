"""The training loop: collect, learn and log, until the steps are spent or something says stop."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surestep.agent import Agent, Agents, agent_of
from surestep.agent.arguments import network_maker
from surestep.agent.sizes import refuse_if_too_large
from surestep.algorithms.learner import Submit, UpdateContext
from surestep.config import RunConfig
from surestep.diagnostics.rules import Diagnosis
from surestep.errors import EnvError, InputError, Interrupted, log
from surestep.nets.factory import present_device
from surestep.reporting import Observer
from surestep.reporting.console import Progress
from surestep.reporting.tensorboard import require_tensorboard
from surestep.rollout.sampler import Rollout
from surestep.rollout.statistics import EpisodeStatistics
from surestep.settings.algorithms import Algorithm
from surestep.settings.files import to_toml
from surestep.spaces import Spaces
from surestep.spaces.goals import GoalReward
from surestep.storage.run_folder import SHARED_POLICY, MetricsRow, RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.logger import RunLogger, Stopwatch
from surestep.training.warm_start import WarmStart
from surestep.util.stopping import SIGNALS, Reason, Stop, Stopper

Callback = Callable[[MetricsRow, Agent], object]


@dataclass(frozen=True)
class RunOptions:
    """What a trainer is told beside the run's settings.

    Attributes:
        folder: Where the run is written, if anywhere.
        callback: The user's function of each metrics row and its agent.
        quiet: Whether to hide the progress.
        names_its_folder: Whether a run without a folder makes one in runs/, as a command does.
        is_claimed: Whether the caller holds the folder's lock, as it does for a run that goes on.
        checkpoint: The agents and the state that such a run goes on from.
        names_to_record: The names that the folder keeps, where Python objects now stand for them.
    """

    folder: RunFolder | None = None
    callback: Callback | None = None
    quiet: bool = False
    names_its_folder: bool = False
    is_claimed: bool = False
    checkpoint: tuple[Agents, RunState] | None = None
    names_to_record: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RunResult:
    """How a run ended. `recent_return` is text, and None if the run had already finished."""

    agents: Agents
    reason: Reason
    state: RunState
    folder: RunFolder | None
    recent_return: str | None = None
    diagnoses: tuple[Diagnosis, ...] = ()

    def for_the_caller(self) -> Any:
        """Log the diagnoses, and return what a public function returns. Raises after a signal."""
        for diagnosis in self.diagnoses:
            log.warning(f"At the end: {diagnosis}")
        if self.reason in SIGNALS:
            # Returning would let a script's next run start as if this one had finished.
            message = f"Stopped by {self.reason.value} at step {self.state.steps:,}."
            raise Interrupted(message, one_or_all(self.agents))
        return one_or_all(self.agents)


class Trainer(ABC):
    """Carries out one run. A subclass says where the steps come from.

    Args:
        config: The run's settings.
        options: Its folder, its callback and any checkpoint.
        label: A short name of the environment, for messages.
    """

    def __init__(self, config: RunConfig, options: RunOptions, label: str) -> None:
        if not (options.callback is None or callable(options.callback)):
            raise InputError("callback must be a function of (row, agent).")
        # These checks come before any worker starts, which is slow. The workers also need the
        # network's folder on their path.
        present_device(config.operation.device)
        network_maker(config.experiment.network)
        if config.operation.tensorboard:
            require_tensorboard()
            if not (options.folder or options.names_its_folder):
                raise InputError("tensorboard needs out, the folder to write in.")
        self.config, self.options, self.label = config, options, label
        self.agents, self.state = options.checkpoint or ({}, RunState())
        self.total = config.experiment.steps
        self.stopper, self.stopwatch = (
            Stopper(config.operation.max_time),
            Stopwatch(self.state.spent),
        )
        self._is_consistent = True
        self._warnings: set[str] = set()

    @abstractmethod
    def open(self, stack: ExitStack) -> None:
        """Open the source of steps, and then call `open_logger`. `stack` closes what is opened."""

    @abstractmethod
    def collect_and_learn(self) -> None:
        """Collect one batch, and `learn` from it."""

    @abstractmethod
    def steps_so_far(self) -> int:
        """Return the run's steps, with those of the batch under way. Any thread may ask."""

    @abstractmethod
    def dry_run(self) -> tuple[Agent | Agents | None, str]:
        """Return the untrained agent, if the spaces are known, and the settings as TOML."""

    def complete_row(self, row: MetricsRow) -> None:  # noqa: B027
        """Add to a metrics row what takes long to find out."""

    def advice_after_failure(self) -> str:
        """Return what the user can do about an environment that failed."""
        return ""

    def run(self) -> RunResult:
        """Open the run, train, and close it."""
        with self.stopper, ExitStack() as stack:
            self.open(stack)
            if not self.options.quiet:
                warmups = [agent.learner.warmup_to_announce() for agent in self.agents.values()]
                recent, warmup = self.logger.recent_return, min(sum(warmups), self.total)
                progress = Progress(self.label, self.total, self.steps_so_far, recent, warmup)
                stack.enter_context(progress.shown())
            try:
                reason = self._loop()
            except EnvError as error:
                self._say_what_is_kept(error)
                raise
            summary = self.logger.recent_return.text, self.logger.diagnoses()
        reason = self.stopper.signal_or(reason)
        return RunResult(self.agents, reason, self.state, self.logger.folder, *summary)

    def _loop(self) -> Reason:
        """Train until the steps are spent. However this ends, the last update is saved."""
        state = self.state
        self._started = time.monotonic() - state.seconds
        self.save()
        try:
            while state.steps < self.total or state.unfinished_row:
                if not state.unfinished_row:
                    with self.stopwatch.timing("collecting"):
                        self.collect_and_learn()
                row = state.unfinished_row
                if row and not self._finish_row(row) and state.steps < self.total:
                    return Reason.CALLBACK
                if self.logger.checkpoint_is_due(state.steps):
                    self.save()
            if not any(agent.steps for agent in self.agents.values()):
                raise EnvError("Every episode failed, so nothing was learned.")
            return Reason.FINISHED
        except Stop as stop:
            return stop.reason
        finally:
            if self._is_consistent:
                self.save()

    def learn(
        self, policy: str, rollout: Rollout, is_last: bool, submit: Submit = lambda job: job
    ) -> None:
        """Count a rollout, update that policy's agent from it, and begin a row if one is due."""
        state, agent, episodes = self.state, self.agents[policy], len(rollout.episode_returns)
        with self.changing_agents():
            context = UpdateContext(state.steps / self.total, submit, is_last)
            state.steps, state.episodes = state.steps + rollout.steps, state.episodes + episodes
            state.env_checkpoints = rollout.checkpoints
            agent.episodes, agent.curriculum_level = agent.episodes + episodes, rollout.level
            if not len(rollout.batch):  # every episode in it failed
                return
            statistics = state.episode_statistics.setdefault(policy, EpisodeStatistics())
            statistics.add(rollout, agent.learner.policy.actions)
            with self.stopwatch.timing("learning"):
                metrics = agent.learn(rollout.batch, context)
            if metrics is not None:
                state.unfinished_row = self._row(
                    policy, state.episode_statistics.pop(policy), metrics
                )

    @contextmanager
    def changing_agents(self) -> Iterator[None]:
        """Mark work that an exception would leave half done, so that nothing is saved after it."""
        self._is_consistent = False
        yield
        self._is_consistent = True

    def save(self) -> None:
        """Write a checkpoint, if the run has a folder."""
        self.state.seconds = time.monotonic() - self._started
        if self.logger.folder:
            with self.stopwatch.timing("saving"):
                self.logger.save()

    def open_logger(self, stack: ExitStack, *observers: Observer) -> None:
        """Claim the run folder. This comes last, so that a run that cannot start leaves nothing."""
        folder, options = self.options.folder, self.options
        if folder is None and options.names_its_folder:
            folder = RunFolder.unused(self.label)
        if folder and not options.is_claimed:
            stack.enter_context(folder.claimed())
            folder.refuse_if_taken()
        self.logger = RunLogger(self.config, self.agents, self.state, options.quiet, observers)
        if folder:
            self.logger.write_to(folder, self.settings_toml(), stack)

    def new_agent(
        self,
        spaces: Spaces,
        policy: str = SHARED_POLICY,
        compute_reward: GoalReward | None = None,
        algorithm: Algorithm | None = None,
    ) -> Agent:
        """Make an agent for these spaces, with the weights of `init` if that is given."""
        experiment, algorithm = self.config.experiment, algorithm or self.config.algorithm
        warm_start = None if experiment.init is None else WarmStart.of(experiment.init, policy)
        if warm_start:
            warm_start.check_spaces(spaces, self.label)
            algorithm = warm_start.with_stored_defaults(algorithm)
        agent = Agent(
            algorithm,
            spaces.observations.space,
            spaces.actions.space,
            experiment.seed,
            experiment.network,
            fast=experiment.fast,
            device=self.config.operation.device,
            compute_reward=compute_reward,
        )
        if warm_start:
            warm_start.copy_weights_to(agent)
        return agent

    def check_sizes(self, agent: Agent, envs: int = 1) -> None:
        """Warn if the run is too short to learn, and refuse it if it does not fit in memory."""
        steps = self.config.experiment.steps
        agent.learner.warn_if_run_is_short(steps)
        batch_size = min(max(agent.learner.steps_wanted(), envs), steps)
        refuse_if_too_large(agent.algorithm, agent.spaces, batch_size, envs, agent.device)
        others = (each for each in self.agents.values() if each is not agent)
        agent.learner.check_replay_fits(sum(each.learner.check_replay_fits() for each in others))

    def settings_toml(self) -> str:
        return to_toml(self.config.values() | self.options.names_to_record)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning(text)

    def _row(self, policy: str, statistics: EpisodeStatistics, metrics: MetricsRow) -> MetricsRow:
        keys = self.config.experiment.log_info
        for key in keys:
            if statistics.episodes and not statistics.infos.get(key):
                self.warn_once(f"Episodes ended without {key!r} in their info.")
        totals = self.state.steps, time.monotonic() - self._started, self.state.episodes
        row = statistics.row(*totals, metrics, [*keys, *statistics.infos])
        if self.config.serving or policy:
            row.pop("policy", None)  # a user's learner cannot change whose row it is
        return {"policy": policy} | row if policy else row

    def _finish_row(self, row: MetricsRow) -> bool:
        """Complete a row, pass it to the callback, and log it. Returns whether the run goes on."""
        self.complete_row(row)
        callback, extended = self.options.callback, dict(row)
        try:
            answer = callback(extended, agent_of(row, self.agents)) if callback else None
        finally:
            self.logger.write_row(extended | row)
            self.state.unfinished_row = None
        self.logger.show_row(row)
        return answer is not False and answer is not np.False_

    def _say_what_is_kept(self, error: EnvError) -> None:
        """Add to an environment's failure where the last good agent is, and the agent itself."""
        where = f"in {self.logger.folder.path}" if self.logger.folder else "this error's `agent`"
        kept = (
            f"The last good agent, of step {self.state.steps:,}, is {where}. "
            if self.agents
            else ""
        )
        error.args = (f"{error}\n{kept}{self.advice_after_failure()}".strip(),)
        error.agent = one_or_all(self.agents)


def one_or_all(agents: Agents) -> Any:
    """Return the one agent of most runs, or all by name if they have several policies."""
    return agents if agents.keys() - {SHARED_POLICY} else agents.get(SHARED_POLICY)


def shared_settings(agents: Agents) -> dict[str, Any]:
    """Return the algorithm's settings, apart from defaults that the policies resolved unalike."""
    first, *others = (dict(agent.algorithm) for agent in agents.values())
    return {name: value for name, value in first.items() if all(x[name] == value for x in others)}
