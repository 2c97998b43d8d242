"""Carrying out a plan: open the environments, claim the folder, train."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from surestep.agent import Agent
from surestep.envs.recipe import EnvRecipe
from surestep.errors import EnvError, InputError, Interrupted
from surestep.machine import keep_freed_memory, one_thread
from surestep.report.curve import Curve
from surestep.report.progress import Progress, RecentReturn
from surestep.rollout.group import World
from surestep.rollout.placement import open_sampler
from surestep.rollout.sampler import Sampler
from surestep.settings.plan import Plan
from surestep.settings.record import to_toml
from surestep.settings.run import EnvSettings
from surestep.spaces import Spaces
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.training.checkpoint import RunState
from surestep.training.loop import Callback, Observer, Trainer
from surestep.training.recorder import Recorder
from surestep.training.stopping import SIGNALS, Reason, Stop, Stopper

DEFAULT_ENVS = 16
# A shorter time limit waits for the start, so that even such a job leaves a run to resume.
SHORT_JOB_SECONDS = 30


@dataclass(frozen=True)
class Outcome:
    agent: Agent
    reason: Reason
    state: RunState
    folder: RunFolder | None
    recent_return: str | None = None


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
    env_to_record: EnvSettings | None = None

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise InputError("callback must be a function of (row, agent).")
        self.recipe = EnvRecipe.of(self.plan.env)
        experiment = self.plan.experiment
        self.envs = experiment.envs or (1 if self.recipe.is_instance else DEFAULT_ENVS)
        self.plan = replace(
            self.plan, env=self.recipe.settings, experiment=experiment.replace(envs=self.envs)
        )
        self._refuse_what_cannot_run()

    def new_agent(self, spaces: Spaces) -> Agent:
        experiment = self.plan.experiment
        return Agent(
            self.plan.algorithm,
            spaces.observations.space,
            spaces.actions.space,
            experiment.seed,
            fast=experiment.fast,
        )

    def settings_toml(self, agent: Agent) -> str:
        return to_toml(replace(self.plan, env=agent.env_settings, algorithm=agent.algorithm))

    def prepare(self, agent: Agent, spaces: Spaces) -> Agent:
        if mismatch := agent.spaces.mismatch(spaces):
            raise InputError(f"The run does not fit {self.recipe.label}, whose {mismatch}.")
        agent.refuse_if_too_large(min(agent.learner.steps_wanted(), self.plan.experiment.steps))
        agent.env_settings, agent.env_is_trusted = self.env_to_record or self.plan.env, True
        return agent

    def run(self) -> Outcome:
        max_time = self.plan.operation.max_time
        with Stopper(max_time) as stopper, ExitStack() as stack:
            try:
                with stopper.interruptible(by_time_limit=(max_time or 0) >= SHORT_JOB_SECONDS):
                    sampler, agent, state = self._start(stack)
            except Stop as stop:
                message = f"Stopped by {stop.reason.value} before training began."
                raise Interrupted(message, self.checkpoint and self.checkpoint[0]) from None
            recorder = self._open_folder(stack, agent, state)
            recent = RecentReturn(state.episodes)
            observers: list[Observer] = [recent]
            if self.folder:
                observers.append(Curve(self.folder, agent))
            trainer = Trainer(
                self.plan, agent, sampler, state, stopper, recorder, self.callback, observers
            )
            if not self.quiet:
                progress = Progress(self.recipe.label, trainer.total, trainer.steps_so_far, recent)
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
        sampler = stack.enter_context(
            open_sampler(world, operation.workers, operation.step_timeout)
        )
        fresh = RunState(positions=(None,) * self.envs)
        agent, state = self.checkpoint or (self.new_agent(sampler.spaces), fresh)
        self.prepare(agent, sampler.spaces)
        stack.enter_context(one_thread())  # now, since the agent may just have imported torch
        keep_freed_memory()
        if state.steps:
            sampler.restore(state.positions)
        return sampler, agent, state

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
        write_atomically(self.folder.settings, self.settings_toml(agent).encode())
        return recorder

    def _refuse_what_cannot_run(self) -> None:
        experiment, operation = self.plan.experiment, self.plan.operation
        if self.recipe.is_instance:
            needs_copies = {
                "envs": self.envs > 1,
                "workers": (operation.workers or 1) > 1,
                "eval_every": experiment.eval_every,
                "step_timeout": operation.step_timeout,
            }
            for name in filter(needs_copies.get, needs_copies):
                raise InputError(
                    f"{name} needs further copies of the environment. "
                    "Pass a function that makes it, in place of the instance."
                )
        if experiment.steps < self.envs:
            raise InputError(f"steps must be at least envs ({self.envs}); got {experiment.steps}.")

    def _way_out(self, trainer: Trainer) -> str:
        where = f"in {self.folder.path}" if self.folder else "this error's `agent`"
        if self.plan.operation.on_env_error == "stop":
            advice = "To drop such episodes and go on, pass --on-env-error restart."
        else:
            advice = (
                "Restarting did not help: it failed too many times in a row, or more than "
                f"--max-env-restarts ({self.plan.operation.max_env_restarts}) in all."
            )
        return f"The last good agent, of step {trainer.state.steps:,}, is {where}. {advice}"
