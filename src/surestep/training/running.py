"""Carrying out a plan: open the environments, claim the folder, train."""

from contextlib import ExitStack, closing
from dataclasses import replace

from surestep.agent import Agent
from surestep.config import pick
from surestep.envs.contract import spaces_of, vector_size
from surestep.envs.factory import EnvFactory
from surestep.envs.instances import EnvConfig
from surestep.errors import InputError, Interrupted
from surestep.evaluation.rendering import Screening
from surestep.rollout.sampler import Sampler
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.run import EnvSettings
from surestep.spaces import Spaces
from surestep.storage.run_folder import SHARED
from surestep.training.checkpoint import RunState
from surestep.training.conducting import BaseJob, RunResult
from surestep.training.trainer import Trainer
from surestep.util.machine import keep_freed_memory, one_thread
from surestep.util.stopping import Stop, Stopper
from surestep.workers.placement import open_sampler

# A shorter time limit waits for the start, so that even such a job leaves a run to resume.
SHORT_JOB_SECONDS = 30


class Job(BaseJob):
    def __post_init__(self) -> None:
        self.env_factory = EnvFactory.of(self.config.env)
        self.config, self.label = (
            replace(self.config, env=self.env_factory.settings),
            self.env_factory.label,
        )
        usual = 1 if self.env_factory.is_instance else self.config.algorithm.default_envs
        self.envs = self.config.experiment.envs or usual
        super().__post_init__()
        if self.env_factory.is_instance:
            self._settle_copies(vector_size(self.config.env.env))

    def dry_run(self) -> tuple[Agent, str]:
        """The untrained agent and the run's settings as TOML. Some defaults need the spaces."""
        env = self.env_factory.make()
        try:
            spaces = spaces_of(env, self.label)
            self._settle_copies(vector_size(env))
        finally:
            self.env_factory.release(env)
        return self._prepare(self._new_agent(spaces), spaces), self._settings_toml()

    def run(self) -> RunResult:
        operation, max_time = self.config.operation, self.config.operation.max_time
        with self.env_factory.reserved(), Stopper(max_time) as stopper, ExitStack() as stack:
            try:
                with stopper.interruptible(by_time_limit=(max_time or 0) >= SHORT_JOB_SECONDS):
                    sampler, agent, state = self._start(stack)
            except Stop as stop:
                message = f"Stopped by {stop.reason.value} before training began."
                raise Interrupted(message, self.checkpoint and self.checkpoint[0][SHARED]) from None
            screenings = []
            if operation.render:
                screening = Screening(self.env_factory, agent, operation.log_interval or 1, stopper)
                screenings.append(stack.enter_context(closing(screening)))
            run = self._open_run(stack, {SHARED: agent}, state, stopper, *screenings)
            outcome = self._conduct(stack, Trainer(run, sampler), run.agents)
        return replace(outcome, reason=stopper.signal_or(outcome.reason))

    def _start(self, stack: ExitStack) -> tuple[Sampler, Agent, RunState]:
        experiment, operation = self.config.experiment, self.config.operation
        env_config = EnvConfig(self.env_factory, self.envs, experiment.seed, experiment.log_info)
        overlaps = isinstance(self.config.algorithm, OffPolicyAlgorithm)
        sampler = stack.enter_context(open_sampler(env_config, operation, overlaps=overlaps))
        self._is_vector = sampler.is_vector
        self._settle_copies(sampler.config.envs if self._is_vector else None)
        if self.checkpoint:
            agent, state = self.checkpoint[0][SHARED], self.checkpoint[1]
        else:
            agent, state = self._new_agent(sampler.spaces), RunState((None,) * self.envs)
        self._prepare(agent, sampler.spaces)
        stack.enter_context(one_thread())  # now, since the agent may just have imported torch
        keep_freed_memory()
        if state.steps:
            sampler.restore(state.positions, agent.actor())
        return sampler, agent, state

    def _prepare(self, agent: Agent, spaces: Spaces) -> Agent:
        if mismatch := agent.spaces.mismatch(spaces):
            raise InputError(f"The run does not fit {self.label}, whose {mismatch}.")
        self._check_sizes(agent)
        self.config = replace(self.config, algorithm=agent.algorithm)
        agent.env_settings = pick(EnvSettings, dict(self.config.env) | self.names_to_record)
        agent.env_is_trusted = True
        if self.config.operation.cluster:
            agent.act_on_cpu()
        return agent

    def _settle_copies(self, in_vector: int | None) -> None:
        """Fix how many there are, and refuse what they cannot do. A VectorEnv has its own count."""
        experiment, operation = self.config.experiment, self.config.operation
        if in_vector:
            self.envs = in_vector
            needs_own_copies = {
                f"envs = {experiment.envs}": experiment.envs not in (None, in_vector),
                f"workers = {operation.workers}": (operation.workers or 1) > 1,
                "step_timeout": operation.step_timeout,
                "ray": operation.cluster,
                "on_env_error = restart": operation.on_env_error == "restart",
            }
            for name in filter(needs_own_copies.get, needs_own_copies):
                raise InputError(
                    f"{self.label} is a VectorEnv, which runs its own {in_vector} copies. "
                    f"For {name}, pass a function that makes one environment."
                )
        if self.env_factory.is_instance:
            needs_copies = {
                "envs": self.envs > (in_vector or 1),
                "workers": (operation.workers or 1) > 1,
                "eval_every": experiment.eval_every,
                "render": operation.render,
                "step_timeout": operation.step_timeout,
                "ray": operation.cluster,
            }
            for name in filter(needs_copies.get, needs_copies):
                raise InputError(
                    f"{name} needs further copies of the environment. "
                    "Pass a function that makes it, in place of the instance."
                )
        if experiment.steps < self.envs:
            raise InputError(f"steps must be at least envs ({self.envs}); got {experiment.steps}.")
        self.config = replace(self.config, experiment=experiment.replace(envs=self.envs))

    def _way_out(self) -> str:
        operation = self.config.operation
        if self._is_vector:
            return "Where surestep makes the copies itself, --on-env-error restart goes on."
        if operation.on_env_error == "stop":
            return "To drop such episodes and go on, pass --on-env-error restart."
        return (
            "Restarting did not help: it failed too many times in a row, or more than "
            f"--max-env-restarts ({operation.max_env_restarts}) in all."
        )
