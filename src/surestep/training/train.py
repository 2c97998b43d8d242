"""The public function `train`, and the trainer for environments that surestep steps itself."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from surestep.agent import Agent
from surestep.agent.sizes import task_of
from surestep.config import RunConfig, gather, pick
from surestep.envs.contract import goal_reward_of, spaces_of, vector_size
from surestep.envs.factory import EnvConfig, EnvFactory
from surestep.errors import EnvError, InputError, Interrupted, log
from surestep.evaluation import CAP_NOTICE, Evaluation
from surestep.evaluation.rendering import EpisodeRenderer
from surestep.rollout.collector import RolloutRequest
from surestep.rollout.evaluation import EvaluationRequest
from surestep.settings.algorithms import Algorithm
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.run import EnvSettings
from surestep.settings.soft import SoftSettings
from surestep.spaces import Spaces
from surestep.spaces.goals import GoalReward
from surestep.storage.run_folder import SHARED_POLICY, MetricsRow, RunFolder
from surestep.training.continuation import continue_run
from surestep.training.trainer import Callback, RunOptions, RunResult, Trainer
from surestep.training.warm_start import with_inherited_settings
from surestep.util.machine import keep_freed_memory, one_thread
from surestep.util.stopping import Stop
from surestep.workers import open_sampler

# A shorter time limit waits for the start, so that even such a job leaves a run to resume.
SHORT_JOB_SECONDS = 30

MakeTrainer = Callable[[RunConfig, RunOptions], Trainer]


def train(
    env: Any = None,
    algo: Algorithm | type[Algorithm] | str | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    envs: int | None = None,
    workers: int | None = None,
    out: str | os.PathLike[str] | None = None,
    network: Any = None,
    callback: Callback | None = None,
    device: str | None = None,
    resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Agent:
    """Train an agent, and return it.

    Args:
        env: A Gymnasium id, "file.py:callable", a function that makes an environment, one
            environment, or a VectorEnv.
        algo: Settings such as `TRPO(max_kl=0.02)`, or a name such as "ppo". The default is TRPO.
        steps: The run's total of environment steps, such as 500_000 or "1M".
        seed: The source of all randomness.
        envs: The number of environments that are stepped together.
        workers: The number of processes that step them. 1 is the calling process.
        out: The run folder. Without it, nothing is written.
        network: A function from the observation space to your own torch module.
        callback: Is called as `callback(row, agent)` with each metrics row. It may add keys to the
            row, and may return False to stop the run.
        device: Where the learner runs: "cpu", "cuda", "cuda:N", "mps" or "auto".
        resume: Whether to continue the run if `out` already holds it.
        dry_run: Whether to print the resolved settings, and return the untrained agent.
        quiet: Whether to hide the progress.
        **settings: Any other flag of `surestep train`, as a keyword.

    Raises:
        Interrupted: After Ctrl-C or SIGTERM, once the run is saved. The error holds the agent.
    """
    named = {"env": env, "algo": algo, "steps": steps, "seed": seed, "envs": envs}
    given = {**named, "workers": workers, "out": out, "network": network, "device": device}
    if dry_run:
        return print_settings(EnvTrainer, given | settings)
    options = RunOptions(callback=callback, quiet=quiet)
    return start_run(EnvTrainer, given | settings, options, resume).for_the_caller()


def start_run(
    make_trainer: MakeTrainer, given: dict[str, Any], options: RunOptions, resume: bool = False
) -> RunResult:
    """Turn the given keywords or flags into a `RunConfig`, and carry the run out."""
    values = gather(given)
    out = values.pop("out", None)
    folder = None if out is None else RunFolder(out)
    options = replace(options, folder=folder)
    if resume and folder is None:
        raise InputError("--resume needs --out, to know which run to continue.")
    if folder and resume and folder.holds_run():
        values.pop("init", None)  # it has done its work, and may be gone
        return continue_run(make_trainer, folder, values, options, is_resubmission=True)
    if folder:
        folder.refuse_if_taken()
    config = RunConfig.from_values(with_inherited_settings(values))
    return make_trainer(config, options).run()


def resolve_settings(make_trainer: MakeTrainer, given: dict[str, Any]) -> tuple[Any, str]:
    """Return the untrained agent, if the spaces are known, and the run's settings as TOML."""
    values = gather(given)
    values.pop("out", None)
    config = RunConfig.from_values(with_inherited_settings(values))
    return make_trainer(config, RunOptions(quiet=True, names_its_folder=True)).dry_run()


def print_settings(make_trainer: MakeTrainer, given: dict[str, Any]) -> Any:
    """Print what `resolve_settings` finds, and return the untrained agent."""
    agent, text = resolve_settings(make_trainer, given)
    print(text, end="")
    return agent


class EnvTrainer(Trainer):
    """Trains one agent on environments that a sampler steps."""

    def __init__(self, config: RunConfig, options: RunOptions) -> None:
        self.env_factory = EnvFactory.of(config.env)
        super().__init__(
            replace(config, env=self.env_factory.settings), options, self.env_factory.label
        )
        default_envs = 1 if self.env_factory.is_instance else config.algorithm.default_envs
        self.envs = config.experiment.envs or default_envs
        self._restarts = 0
        if self.env_factory.is_instance:
            self._settle_envs(vector_size(self.config.env.env))

    def dry_run(self) -> tuple[Agent, str]:
        env = self.env_factory.make()
        try:
            spaces = spaces_of(env, self.label)
            self._settle_envs(vector_size(env))
            goal_reward = goal_reward_of(env) if self._wants_goal_reward(spaces) else None
        finally:
            self.env_factory.release(env)
        return self._prepare_agent(spaces, goal_reward), self.settings_toml()

    def open(self, stack: ExitStack) -> None:
        """Make the environments, then the agent, and then the run folder."""
        operation = self.config.operation
        stack.enter_context(self.env_factory.reserved())
        try:
            by_time_limit = (operation.max_time or 0) >= SHORT_JOB_SECONDS
            with self.stopper.interruptible(by_time_limit=by_time_limit):
                self._open_sampler_and_agent(stack)
        except Stop as stop:
            agent = self.options.checkpoint and self.agents[SHARED_POLICY]
            raise Interrupted(
                f"Stopped by {stop.reason.value} before training began.", agent
            ) from None
        renderers = []
        if operation.render:
            interval = operation.log_interval or 1
            renderer = EpisodeRenderer(self.env_factory, self.agent, interval, self.stopper)
            renderers.append(stack.enter_context(closing(renderer)))
        self.open_logger(stack, *renderers)

    def collect_and_learn(self) -> None:
        steps_before, steps_left = self.state.steps, self.total - self.state.steps
        steps = min(max(1, self.agent.learner.steps_wanted() // self.envs) * self.envs, steps_left)
        with self.stopper.interruptible():
            actor = self.agent.actor_for_collecting(self._acts_on_cpu)
            request = RolloutRequest(actor, steps_before, steps, steps_left, self._restarts_left)
            rollout = self.sampler.collect(request, self._learn_while_collecting)
        for failure in rollout.failures:
            self._go_on_after(EnvError(failure), "Its episode is dropped, and it starts anew.")
        self.learn(SHARED_POLICY, rollout, rollout.steps >= steps_left, self.sampler.submit)

    def complete_row(self, row: MetricsRow) -> None:
        """Evaluate the agent if that is due, and keep it as best.zip if it is the best so far."""
        experiment, state, agent = self.config.experiment, self.state, self.agent
        every = experiment.eval_every
        if not every:
            return
        if state.steps // every == state.evaluated_at // every and state.steps < self.total:
            return
        actor, episodes = agent.actor(self._acts_on_cpu), range(experiment.eval_episodes)
        request = EvaluationRequest(actor, episodes, experiment.seed, level=agent.curriculum_level)
        try:
            with self.stopwatch.timing("evaluating"), self.stopper.interruptible():
                result = Evaluation.of(self.sampler.play(request))
        except EnvError as error:
            self._go_on_after(error, "This evaluation is skipped.")
            return
        if result.capped:
            self.warn_once(CAP_NOTICE)
        row["eval_return"], state.evaluated_at = result.mean, state.steps
        if state.best_return is None or result.mean > state.best_return:
            self.logger.save_best(agent, result.mean)
            state.best_return = result.mean

    def steps_so_far(self) -> int:
        return self.state.steps + self.sampler.steps_in_flight()

    def advice_after_failure(self) -> str:
        operation = self.config.operation
        if self.sampler.is_vector:
            return "Where surestep makes the environments itself, --on-env-error restart goes on."
        if operation.on_env_error == "stop":
            return "To drop such episodes and go on, pass --on-env-error restart."
        return (
            "Restarting did not help: it failed too many times in a row, or more than "
            f"--max-env-restarts ({operation.max_env_restarts}) in all."
        )

    def _open_sampler_and_agent(self, stack: ExitStack) -> None:
        experiment, operation = self.config.experiment, self.config.operation
        env_config = EnvConfig(self.env_factory, self.envs, experiment.seed, experiment.log_info)
        overlaps = isinstance(self.config.algorithm, OffPolicyAlgorithm)
        self.sampler = stack.enter_context(open_sampler(env_config, operation, overlaps=overlaps))
        self._settle_envs(self.sampler.config.envs if self.sampler.is_vector else None)
        self.agent = self._prepare_agent(self.sampler.spaces, self._goal_reward(stack))
        self._acts_on_cpu = bool(operation.cluster)  # a Ray node need not have the device
        self.total -= self.total % self.envs
        stack.enter_context(one_thread())  # only now, since the agent may just have imported torch
        keep_freed_memory()
        if self.state.steps:
            self.sampler.restore(self.state.env_checkpoints, self.agent.actor(self._acts_on_cpu))
        else:
            self.state.env_checkpoints = (None,) * self.envs

    def _wants_goal_reward(self, spaces: Spaces) -> bool:
        """Return whether the run would replay with hindsight, if it had `compute_reward`."""
        algorithm, task = self.config.algorithm, task_of(spaces, has_goal_reward=True)
        return isinstance(algorithm, SoftSettings) and bool(algorithm.resolved(task).hindsight)

    def _goal_reward(self, stack: ExitStack) -> GoalReward | None:
        """Return any `compute_reward`. If workers have the environments, this makes one more."""
        if not self._wants_goal_reward(self.sampler.spaces):
            return None
        env = self.sampler.local_env
        if env is None:
            env = self.env_factory.make()
            stack.callback(self.env_factory.release, env)
        return goal_reward_of(env)

    def _prepare_agent(self, spaces: Spaces, goal_reward: GoalReward | None) -> Agent:
        """Return the checkpoint's agent or a new one, and take over its resolved settings."""
        if agent := self.agents.get(SHARED_POLICY):
            agent.relabel_goals_by(goal_reward)
        else:
            agent = self.agents[SHARED_POLICY] = self.new_agent(spaces, compute_reward=goal_reward)
        if mismatch := agent.spaces.mismatch(spaces):
            raise InputError(f"The run does not fit {self.label}, whose {mismatch}.")
        self.check_sizes(agent)
        self.config = replace(self.config, algorithm=agent.algorithm)
        agent.env_settings = pick(EnvSettings, dict(self.config.env) | self.options.names_to_record)
        agent.env_is_trusted = True
        return agent

    def _settle_envs(self, vector_envs: int | None) -> None:
        """Fix the number of environments, and refuse the settings that they cannot serve."""
        experiment, operation = self.config.experiment, self.config.operation
        has_workers = (operation.workers or 1) > 1
        if vector_envs:
            self.envs = vector_envs
            if name := _first_in_use(
                (f"envs = {experiment.envs}", experiment.envs not in (None, vector_envs)),
                (f"workers = {operation.workers}", has_workers),
                ("step_timeout", operation.step_timeout),
                ("ray", operation.cluster),
                ("on_env_error = restart", operation.on_env_error == "restart"),
            ):
                raise InputError(
                    f"{self.label} is a VectorEnv, which runs its own {vector_envs} environments. "
                    f"For {name}, pass a function that makes one environment."
                )
        if self.env_factory.is_instance and (
            name := _first_in_use(
                ("envs", self.envs > (vector_envs or 1)),
                ("workers", has_workers),
                ("eval_every", experiment.eval_every),
                ("render", operation.render),
                ("step_timeout", operation.step_timeout),
                ("ray", operation.cluster),
            )
        ):
            raise InputError(
                f"{name} needs further instances of the environment. "
                "Pass a function that makes it, in place of the instance."
            )
        if experiment.steps < self.envs:
            raise InputError(f"steps must be at least envs ({self.envs}); got {experiment.steps}.")
        self.config = replace(self.config, experiment=experiment.replace(envs=self.envs))

    def _learn_while_collecting(self) -> None:
        with self.stopper.shielded(), self.changing_agents(), self.stopwatch.timing("learning"):
            self.agent.learn_while_collecting()

    @property
    def _restarts_left(self) -> int:
        operation = self.config.operation
        allowed = operation.max_env_restarts if operation.on_env_error == "restart" else 0
        return allowed - self._restarts

    def _go_on_after(self, failure: EnvError, consequence: str) -> None:
        """Count an environment's failure and say so, or raise it if no restart is left."""
        if self._restarts_left <= 0:
            raise failure
        self._restarts += 1
        log.warning(f"{failure} {consequence}")


def _first_in_use(*settings: tuple[str, object]) -> str | None:
    return next((name for name, is_used in settings if is_used), None)
