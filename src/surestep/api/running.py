"""Carrying out a plan: open the environments, claim the folder, train."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from surestep.agent import Agent
from surestep.agent.arguments import network_maker
from surestep.agent.sizes import refuse_if_too_large
from surestep.api.fine_tuning import Origin
from surestep.envs.contract import spaces_of, vector_size
from surestep.envs.recipe import EnvRecipe
from surestep.errors import EnvError, InputError, Interrupted, log
from surestep.machine import keep_freed_memory, one_thread
from surestep.nets.devices import present_device
from surestep.report.curve import Curve
from surestep.report.progress import Progress, RecentReturn
from surestep.report.verbose import UpdateLines
from surestep.report.viewing import Screening
from surestep.rollout.placement import open_sampler
from surestep.rollout.sampler import Sampler, World
from surestep.rollout.vector import VectorSampler
from surestep.settings.plan import Plan, pick
from surestep.settings.record import to_toml
from surestep.settings.replay import Replay
from surestep.settings.run import EnvSettings
from surestep.spaces import Spaces
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.loop import Callback, Observer, Trainer
from surestep.training.recorder import Recorder
from surestep.training.stopping import SIGNALS, Reason, Stop, Stopper

# A shorter time limit waits for the start, so that even such a job leaves a run to resume.
SHORT_JOB_SECONDS = 30


@dataclass(frozen=True)
class Outcome:
    agent: Agent
    reason: Reason
    state: RunState
    folder: RunFolder | None
    recent_return: str | None = None


def _warmup_of(agent: Agent) -> int:
    return (agent.replaying.settings.warmup_steps or 0) if agent.replaying else 0


@dataclass
class Job:
    plan: Plan
    folder: RunFolder | None = None
    callback: Callback | None = None
    quiet: bool = False
    names_its_folder: bool = False
    # For a run that goes on, whose folder the caller has claimed.
    is_claimed: bool = False
    checkpoint: tuple[Agent, RunState] | None = None
    # The names that the folder should keep, where Python objects now stand in for them.
    names_to_record: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise InputError("callback must be a function of (row, agent).")
        self.recipe = EnvRecipe.of(self.plan.env)
        self.plan = replace(self.plan, env=self.recipe.settings)
        usual = 1 if self.recipe.is_instance else self.plan.algorithm.default_envs
        self.envs = self.plan.experiment.envs or usual
        # Before any worker starts: they are slow to, and need the network's folder on their path.
        present_device(self.plan.operation.device)
        network_maker(self.plan.experiment.network)
        if self.recipe.is_instance:
            self._settle_copies(vector_size(self.plan.env.env))

    def dry_run(self) -> tuple[Agent, str]:
        """The untrained agent and the run's settings as TOML. Some defaults need the spaces."""
        env = self.recipe.make()
        try:
            spaces = spaces_of(env, self.recipe.label)
            self._settle_copies(vector_size(env))
        finally:
            self.recipe.release(env)
        agent = self._prepare(self._new_agent(spaces), spaces)
        return agent, self._settings_toml(agent)

    def _new_agent(self, spaces: Spaces) -> Agent:
        experiment = self.plan.experiment
        origin = None if experiment.init is None else Origin.of(experiment.init)
        if origin:
            origin.check_spaces(spaces, self.recipe.label)
        agent = Agent(
            self.plan.algorithm,
            spaces.observations.space,
            spaces.actions.space,
            experiment.seed,
            experiment.network,
            fast=experiment.fast,
            device=self.plan.operation.device,
        )
        if origin:
            origin.hand_over(agent)
        return agent

    def _settings_toml(self, agent: Agent) -> str:
        return to_toml(
            replace(self.plan, algorithm=agent.algorithm).values() | self.names_to_record
        )

    def _prepare(self, agent: Agent, spaces: Spaces) -> Agent:
        if mismatch := agent.spaces.mismatch(spaces):
            raise InputError(f"The run does not fit {self.recipe.label}, whose {mismatch}.")
        batch_size = min(agent.learner.steps_wanted(), self.plan.experiment.steps)
        if agent.replaying:
            batch_size = max(batch_size, agent.algorithm.batch_size)
            self._warn_if_idle(_warmup_of(agent), agent.replaying.settings.updates_per_step)
        refuse_if_too_large(agent.algorithm, spaces, batch_size)
        agent.env_settings = pick(EnvSettings, dict(self.plan.env) | self.names_to_record)
        agent.env_is_trusted = True
        return agent

    def _warn_if_idle(self, warmup: int, updates_per_step: float) -> None:
        if ((steps := self.plan.experiment.steps) - warmup) * updates_per_step < 1:
            log.warning(
                f"After a warm-up of {warmup:,} steps, a run of {steps:,} takes no gradient step, "
                "so nothing will be learned. Raise steps, or lower warmup_steps."
            )

    def run(self) -> Outcome:
        max_time = self.plan.operation.max_time
        with self.recipe.reserved(), Stopper(max_time) as stopper, ExitStack() as stack:
            try:
                with stopper.interruptible(by_time_limit=(max_time or 0) >= SHORT_JOB_SECONDS):
                    sampler, agent, state = self._start(stack)
            except Stop as stop:
                message = f"Stopped by {stop.reason.value} before training began."
                raise Interrupted(message, self.checkpoint and self.checkpoint[0]) from None
            recent = RecentReturn(state.episodes)
            observers = [recent, *self._commentary(stack, agent, stopper)]
            recorder = self._open_folder(stack, agent, state)
            if self.folder:
                observers.append(Curve(self.folder, agent))
            trainer = Trainer(
                self.plan, agent, sampler, state, stopper, recorder, self.callback, observers
            )
            if not self.quiet:
                shown = self.recipe.label, trainer.total, trainer.steps_so_far, recent
                progress = Progress(*shown, min(_warmup_of(agent), trainer.total))
                stack.enter_context(progress.shown())
            try:
                reason = trainer.run()
            except EnvError as error:
                error.args, error.agent = (f"{error}\n{self._way_out(trainer)}",), agent
                raise
        if stopper.reason in SIGNALS:  # one that came during the last update is not swallowed
            reason = stopper.reason
        return Outcome(agent, reason, state, self.folder, recent.text)

    def _start(self, stack: ExitStack) -> tuple[Sampler, Agent, RunState]:
        experiment, operation = self.plan.experiment, self.plan.operation
        world = World(self.recipe, self.envs, experiment.seed, experiment.log_info)
        overlaps = isinstance(self.plan.algorithm, Replay)
        sampler = stack.enter_context(
            open_sampler(world, operation.workers, operation.step_timeout, overlaps=overlaps)
        )
        self._is_vector = isinstance(sampler, VectorSampler)
        self._settle_copies(sampler.world.envs if self._is_vector else None)
        fresh = RunState(positions=(None,) * self.envs)
        agent, state = self.checkpoint or (self._new_agent(sampler.spaces), fresh)
        self._prepare(agent, sampler.spaces)
        stack.enter_context(one_thread())  # now, since the agent may just have imported torch
        keep_freed_memory()
        if state.steps:
            sampler.restore(state.positions, agent.actor())
        return sampler, agent, state

    def _commentary(self, stack: ExitStack, agent: Agent, stopper: Stopper) -> list[Observer]:
        operation, interval = self.plan.operation, self.plan.operation.log_interval or 1
        observers: list[Observer] = []
        is_verbose = (
            bool(operation.log_interval) if operation.verbose is None else operation.verbose
        )
        if is_verbose and not self.quiet:
            observers.append(UpdateLines(lambda: agent.learner.updates, interval))
        if operation.render:
            screening = Screening(self.recipe, agent, interval, stopper)
            observers.append(stack.enter_context(closing(screening)))
        return observers

    def _open_folder(self, stack: ExitStack, agent: Agent, state: RunState) -> Recorder | None:
        """Done last, so that a run that cannot start leaves nothing behind."""
        if self.folder is None and self.names_its_folder:
            self.folder = RunFolder.unused(self.recipe.label)
        if self.folder is None:
            return None
        if not self.is_claimed:
            stack.enter_context(self.folder.claimed())
            self.folder.refuse_if_taken()
        recorder = Recorder(self.folder, state, self.plan.operation.checkpoint_every)
        stack.callback(recorder.close)
        write_atomically(self.folder.settings, self._settings_toml(agent).encode())
        return recorder

    def _settle_copies(self, in_vector: int | None) -> None:
        """Fix how many there are, and refuse what they cannot do. A VectorEnv has its own count."""
        experiment, operation = self.plan.experiment, self.plan.operation
        if in_vector:
            self.envs = in_vector
            needs_own_copies = {
                f"envs = {experiment.envs}": experiment.envs not in (None, in_vector),
                f"workers = {operation.workers}": (operation.workers or 1) > 1,
                "step_timeout": operation.step_timeout,
                "on_env_error = restart": operation.on_env_error == "restart",
            }
            for name in filter(needs_own_copies.get, needs_own_copies):
                raise InputError(
                    f"{self.recipe.label} is a VectorEnv, which runs its own {in_vector} copies. "
                    f"For {name}, pass a function that makes one environment."
                )
        if self.recipe.is_instance:
            needs_copies = {
                "envs": self.envs > (in_vector or 1),
                "workers": (operation.workers or 1) > 1,
                "eval_every": experiment.eval_every,
                "render": operation.render,
                "step_timeout": operation.step_timeout,
            }
            for name in filter(needs_copies.get, needs_copies):
                raise InputError(
                    f"{name} needs further copies of the environment. "
                    "Pass a function that makes it, in place of the instance."
                )
        if experiment.steps < self.envs:
            raise InputError(f"steps must be at least envs ({self.envs}); got {experiment.steps}.")
        self.plan = replace(self.plan, experiment=experiment.replace(envs=self.envs))

    def _way_out(self, trainer: Trainer) -> str:
        where = f"in {self.folder.path}" if self.folder else "this error's `agent`"
        if self._is_vector:
            advice = "Where surestep makes the copies itself, --on-env-error restart goes on."
        elif self.plan.operation.on_env_error == "stop":
            advice = "To drop such episodes and go on, pass --on-env-error restart."
        else:
            advice = (
                "Restarting did not help: it failed too many times in a row, or more than "
                f"--max-env-restarts ({self.plan.operation.max_env_restarts}) in all."
            )
        return f"The last good agent, of step {trainer.state.steps:,}, is {where}. {advice}"
