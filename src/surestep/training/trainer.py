"""The training loop: collect, learn and log, until the steps are spent or something says stop."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surestep.agent import Agent, Agents, agent_of
from surestep.agent.arguments import network_maker
from surestep.agent.choices import describe, describe_horizon
from surestep.agent.sizes import refuse_if_too_large
from surestep.algorithms.learner import Submit, UpdateContext
from surestep.config import RunConfig
from surestep.diagnostics.history import Histories
from surestep.diagnostics.rules import Diagnosis
from surestep.errors import EnvError, InputError, Interrupted, StorageError, log, refusal_of
from surestep.nets.factory import present_device
from surestep.reporting import Observer
from surestep.reporting.console import Progress
from surestep.reporting.trackers import TRACKERS, require_tracker
from surestep.rollout.sampler import Rollout
from surestep.rollout.statistics import EpisodeStatistics
from surestep.settings.algorithms import Algorithm
from surestep.settings.files import lost_object, recorded, to_toml, written
from surestep.settings.help import Auto
from surestep.settings.run import INCIDENTAL
from surestep.settings.unused import notify_of_unused
from surestep.spaces import Spaces
from surestep.spaces.goals import GoalReward
from surestep.storage.run_folder import SHARED_POLICY, MetricsRow, RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.logger import RunLogger, Stopwatch
from surestep.training.warm_start import WarmStart
from surestep.util.fingerprint import identity_of
from surestep.util.native_exit import failing_on_exit
from surestep.util.notices import notify, said_once
from surestep.util.stopping import SIGNALS, Reason, Stop, Stopper

Callback = Callable[[MetricsRow, Agent], object]
_LASTING = "given", "baselines"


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
        chosen: The names of the settings that the user gave.
        given: Those, and the names that a preset gave.
    """

    folder: RunFolder | None = None
    callback: Callback | None = None
    quiet: bool = False
    names_its_folder: bool = False
    is_claimed: bool = False
    checkpoint: tuple[Agents, RunState] | None = None
    names_to_record: dict[str, Any] = field(default_factory=dict)
    chosen: frozenset[str] = frozenset()
    given: frozenset[str] = frozenset()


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
        if self.reason is Reason.TIME_LIMIT:
            log.warning(f"Stopped by {self.reason.value} at step {self.state.steps:,}.")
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
        operation, has_folder = config.operation, options.folder or options.names_its_folder
        for tracker in (each for each in TRACKERS if getattr(operation, each.name)):
            require_tracker(tracker.name)
            if not has_folder:
                raise InputError(f"{tracker.name} needs out, the folder to write in.")
        groups = config.experiment, operation, config.algorithm
        notify_of_unused(groups, options.chosen, has_folder=has_folder, uses_ray=operation.cluster)
        self.config, self.options, self.label = config, options, label
        self.agents, self.state = options.checkpoint or ({}, RunState())
        self.total = config.experiment.steps
        self.stopper, self.stopwatch = (
            Stopper(config.operation.max_time),
            Stopwatch(self.state.spent),
        )
        self.keeps_std = "initial_std" in config.algorithm.model_fields_set
        self._is_consistent = True
        self._started: float | None = None
        self._unsaid: list[str] = []
        # What only a run's start knows, and so is carried over when it goes on.
        self.lasting_record: dict[str, Any] = {}
        if options.folder and options.is_claimed:
            before = Histories.settings_of(options.folder)
            self.lasting_record = {x: recorded(before, x) for x in _LASTING if recorded(before, x)}
        elif options.given and not options.checkpoint:
            self.lasting_record["given"] = {"names": sorted(options.given - INCIDENTAL)}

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

    def parallel_episodes(self) -> int | None:
        """Return how many episodes run side by side, unless that is `envs`."""
        return None

    def record(self) -> dict[str, Any]:
        """Return what settings.toml says of the run, beside its settings.

        `identities` tells Python objects apart, and gives a class one name however it was passed.
        """
        values = self.config.values() | self.options.names_to_record
        named = {name: values.get(name) for name in ("env", "eval_env", "wrappers", "network")}
        named["algo"] = values["algo"]
        if callable(values.get("demonstrations")):
            named["demonstrations"] = values["demonstrations"]
        arguments = values.get("env_args", {})
        named |= {f"env_args.{key}": x for key, x in arguments.items() if lost_object(written(x))}
        texts = {name: identity_of(x) for name, x in named.items() if x is not None and x != ()}
        identities = {name: text for name, text in texts.items() if text != written(named[name])}
        return self.lasting_record | ({"identities": identities} if identities else {})

    @said_once()
    def run(self) -> RunResult:
        """Open the run, train, and close it."""
        with self.stopper, failing_on_exit(self._last_words), ExitStack() as stack:
            try:
                self.open(stack)
            except OSError as error:
                raise refusal_of(error) from error
            self._started = time.monotonic() - self.state.seconds
            self.say()
            if self.total and not self.options.quiet:
                warmups = [agent.learner.warmup_to_announce() for agent in self.agents.values()]
                recent, warmup = self.logger.recent_return, min(sum(warmups), self.total)
                progress = Progress(self.label, self.total, self.steps_so_far, recent, warmup)
                stack.enter_context(progress.shown())
            try:
                reason = self._loop()
            except EnvError as error:
                self._say_what_is_kept(error)
                raise
            self.logger.was_interrupted = reason in SIGNALS
            summary = self.logger.recent_return.text, self.logger.diagnoses()
        reason = self.stopper.signal_or(reason)
        return RunResult(self.agents, reason, self.state, self.logger.folder, *summary)

    def _loop(self) -> Reason:
        """Train until the steps are spent. However this ends, the last update is saved."""
        state = self.state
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
                    self._save_unless_refused()
            if self.total and not any(agent.steps for agent in self.agents.values()):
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
            if agent.learner.updates == 1 and metrics is not None:
                self.say(*describe_horizon(agent))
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
        self.state.seconds = self._seconds()
        if self.logger.folder:
            with self.stopwatch.timing("saving"):
                self.logger.save()

    def _seconds(self) -> float:
        assert self._started is not None
        return time.monotonic() - self._started

    def _save_unless_refused(self) -> None:
        """Save, but go on if a file is locked, as one is on Windows while a program reads it."""
        try:
            self.save()
        except StorageError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            notify("storage", f"{error} The run goes on, and tries again at each checkpoint.")

    def _last_words(self) -> str:
        """Save the last update, since the simulator is ending this process, and say where."""
        if self._started is None or not self.logger.folder:
            return ""
        if self._is_consistent:
            self.save()
        return f"The run is not finished. `surestep resume` goes on in {self.logger.folder.path}."

    def say(self, *lines: str, at_once: bool = False) -> None:
        """Print lines of the progress display. They usually wait until the run is sure to start."""
        self._unsaid += lines
        while (at_once or self._started is not None) and self._unsaid and not self.options.quiet:
            with suppress(OSError):
                print(self._unsaid.pop(0), file=sys.stderr, flush=True)

    def open_logger(self, stack: ExitStack, *observers: Observer) -> None:
        """Claim the run folder. This comes last, so that a run that cannot start leaves nothing."""
        folder, options = self.options.folder, self.options
        if folder is None and options.names_its_folder:
            folder = RunFolder.unused(self.label)
        if folder and not options.is_claimed:
            stack.enter_context(folder.claimed())
            folder.refuse_if_taken()
        self.logger = RunLogger(
            self.config, self.agents, self.state, options.quiet, observers, self.record()
        )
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
        given = algorithm
        warm_start = None if experiment.init is None else WarmStart.of(experiment.init, policy)
        if warm_start:
            warm_start.check_spaces(spaces, self.label)
            algorithm = warm_start.with_stored_defaults(algorithm)
            if experiment.network is not None and algorithm.normalize_integers is None:
                algorithm = algorithm.replace(normalize_integers=True)  # as its weights expect
        agent = Agent(
            algorithm,
            spaces.observations.space,
            spaces.actions.space,
            experiment.seed,
            experiment.network,
            fast=experiment.fast,
            device=self.config.operation.device,
            compute_reward=compute_reward,
            chosen=self.options.chosen,
        )
        self.say(describe(agent, given, policy, experiment.demonstrations is not None))
        if warm_start:
            warm_start.copy_weights_to(agent)
        return agent

    def check_sizes(self, agent: Agent, envs: int = 1) -> None:
        """Warn if the run is too short to learn, and refuse it if it does not fit in memory."""
        steps = self.config.experiment.steps
        if steps:
            agent.learner.warn_if_run_is_short(steps)
        batch_size = min(max(agent.learner.steps_wanted(), envs), steps)
        refuse_if_too_large(agent.algorithm, agent.spaces, batch_size, envs, agent.device)
        others = (each for each in self.agents.values() if each is not agent)
        agent.learner.check_replay_fits(sum(each.learner.check_replay_fits() for each in others))

    def settings_toml(self) -> str:
        values = self.config.values() | self.options.names_to_record
        if values.get("demonstrations") is not None and not self.keeps_std:
            values["initial_std"] = None  # the clone's error decides it
        shared = {} if self.config.serving else shared_settings(self.agents)
        values |= {x: "auto" for x in values.keys() - shared if isinstance(values[x], Auto)}
        return to_toml(values, self.record())

    def _row(self, policy: str, statistics: EpisodeStatistics, metrics: MetricsRow) -> MetricsRow:
        keys = self.config.experiment.log_info
        for key in keys:
            if statistics.episodes and not statistics.infos.get(key):
                notify("info", f"Episodes ended without {key!r} in their info.")
        totals = self.state.steps, self._seconds(), self.state.episodes
        row = statistics.row(*totals, metrics, [*keys, *statistics.infos])
        if count := self.parallel_episodes():
            row["parallel_episodes"] = count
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
    return {
        name: value for name, value in first.items() if all(x.get(name) == value for x in others)
    }
