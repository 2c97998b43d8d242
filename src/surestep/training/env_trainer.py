"""The trainer for environments that surestep steps itself."""

import itertools
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from surestep.agent import Agent, Agents
from surestep.agent.sizes import task_of
from surestep.config import RunConfig, pick
from surestep.data.batch import fields_by_key
from surestep.envs.batched import CRITIC_KEY, batch_size_of, critic_keys
from surestep.envs.contract import InfoKeys, goal_reward_of, is_vector
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.info_totals import keys_of, sum_of, with_a_statistic
from surestep.envs.instances import EnvConfig
from surestep.envs.multi_agent import groups_of
from surestep.errors import EnvError, InputError, Interrupted, NotMade, log
from surestep.evaluation import CAP_NOTICE, Evaluation
from surestep.evaluation.rendering import EpisodeRenderer
from surestep.nets.actor import Actor
from surestep.nets.factory import present_device
from surestep.rollout.collector import RolloutRequest
from surestep.rollout.evaluation import Episode, EvaluationRequest, play_episodes
from surestep.rollout.grouped_actor import actor_for
from surestep.rollout.sampler import LocalSampler, Rollout
from surestep.settings.algorithms import Algorithm
from surestep.settings.files import refuse_if_lost
from surestep.settings.limits import EVAL_COST, limits_of, overshoot
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.on_policy import OnPolicyAlgorithm, TrustRegionSettings
from surestep.settings.run import MAX_BATCHED_ENVS, EnvSettings
from surestep.settings.soft import SoftSettings
from surestep.settings.task_defaults import LEAST_STEPS_PER_ENV
from surestep.spaces import Spaces
from surestep.spaces.goals import NO_GOAL_REWARD, GoalReward
from surestep.spaces.observations import STATE_KEY
from surestep.storage.run_folder import MetricsRow
from surestep.training.prelude import Prelude
from surestep.training.trainer import RunOptions, Trainer, one_or_all, shared_settings
from surestep.util.machine import keep_freed_memory, one_thread
from surestep.util.notices import notify
from surestep.util.stopping import Stop
from surestep.workers import open_sampler

# A shorter time limit waits for the start, so that even such a job leaves a run to resume.
SHORT_JOB_SECONDS = 30


class EnvTrainer(Trainer):
    """Trains on environments that a sampler steps, with an agent for each of their policies."""

    def __init__(self, config: RunConfig, options: RunOptions) -> None:
        self.env_factory = factory = EnvFactory.of(config.env)
        super().__init__(replace(config, env=factory.settings), options, factory.label)
        default_envs = len(factory.members) or (1 if factory.is_instance else None)
        self.envs = config.experiment.envs or default_envs or config.algorithm.default_envs
        self._eval_factory = self._evaluation_factory()
        self._restarts, self._is_on_device, self._borrows = 0, False, False
        self._record: dict[str, Any] = {}
        self._prelude = None
        if not options.checkpoint:
            self._prelude = Prelude(config.experiment, options, partial(self.say, at_once=True))
        self._unlearned: list[tuple[str, Rollout, bool]] = []  # of the last collection
        if factory.is_instance or factory.members:
            self._settle_envs(batch_size_of(factory.settings.env, self.label))

    def dry_run(self) -> tuple[Agent | Agents, str]:
        env = self.env_factory.make()
        try:
            groups = groups_of(env, self.label)
            self._settle_envs(env.num_envs if is_vector(env) else None)
            wants_it = self._wants_goal_reward(groups.first_spaces)
            goal_reward = goal_reward_of(env) if wants_it else None
        finally:
            self.env_factory.release(env)
        self._prepare_agents(groups, is_vector(env), goal_reward)
        return one_or_all(self.agents), self.settings_toml()

    def open(self, stack: ExitStack) -> None:
        """Make the environments, then the agents, and then the run folder."""
        operation = self.config.operation
        stack.enter_context(self.env_factory.reserved())
        try:
            by_time_limit = (operation.max_time or 0) >= SHORT_JOB_SECONDS
            with self.stopper.interruptible(by_time_limit=by_time_limit):
                self._open_sampler_and_agents(stack)
        except Stop as stop:
            agent = self.options.checkpoint and one_or_all(self.agents)
            raise Interrupted(
                f"Stopped by {stop.reason.value} before training began.", agent
            ) from None
        renderers = []
        if operation.render:
            place = self.env_factory, next(self._spare_indices)
            renderer = EpisodeRenderer(
                *place, self.agents, operation.log_interval or 1, self.stopper
            )
            renderers.append(stack.enter_context(closing(renderer)))
        self.open_logger(stack, *renderers)

    def collect_and_learn(self) -> None:
        """Learn from one policy's batch. The batches of all policies are collected together."""
        if not self._unlearned:
            self._collect()
        self.learn(*self._unlearned.pop(0), self.sampler.submit)

    def _collect(self) -> None:
        steps_before, steps_left = self.state.steps, self.total - self.state.steps
        wanted = sum(agent.learner.steps_wanted() for agent in self.agents.values())
        steps = min(max(1, wanted // self.envs) * self.envs, steps_left)
        with self.stopper.interruptible():
            request = RolloutRequest(
                self._actor_for_collecting(),
                steps_before,
                steps,
                steps_left,
                self._restarts_left,
                attributes=dict(self.state.env_attributes),
            )
            rollouts = self.sampler.collect_by_policy(request, self._learn_while_collecting)
        for failure in (failure for rollout in rollouts.values() for failure in rollout.failures):
            self._go_on_after(EnvError(failure), "Its episode is dropped, and it starts anew.")
        is_last = sum(rollout.steps for rollout in rollouts.values()) >= steps_left
        self._unlearned = [(name, each, is_last) for name, each in rollouts.items() if each.steps]

    def _actor_for_collecting(self) -> Actor:
        if self._is_on_device:
            return one_or_all(self.agents).learner.policy.actor_on_device()
        actors = {
            name: x.actor_for_collecting(self._acts_on_cpu) for name, x in self.agents.items()
        }
        return actor_for(self.sampler.groups, actors)

    def complete_row(self, row: MetricsRow) -> None:
        """Evaluate the agents if that is due, and keep them if they are the best so far."""
        every, state = self.config.experiment.eval_every, self.state
        if not every or self._unlearned:
            return
        if state.steps // every == state.evaluated_at // every and state.steps < self.total:
            return
        try:
            with self.stopwatch.timing("evaluating"), self.stopper.interruptible():
                episodes = self._play(self.config.experiment.eval_episodes)
        except EnvError as error:
            self._go_on_after(error, "This evaluation is skipped.")
            return
        limits = limits_of(self.config.algorithm)
        result = replace(Evaluation.of(episodes, list(map(sum_of, limits))), limits=limits)
        if result.capped:
            notify("no time limit", CAP_NOTICE)
        row["eval_return"], state.evaluated_at = result.mean, state.steps
        row |= {EVAL_COST + key: cost for key, cost in result.costs.items()}
        over = overshoot(result.costs, limits)  # a policy that keeps the limits beats any other
        best = None if state.best_return is None else (-state.best_overshoot, state.best_return)
        if best is None or (-over, result.mean) > best:
            self.logger.save_best(result.mean, over)
            state.best_return, state.best_overshoot = result.mean, over

    def _play(self, episodes: int) -> list[Episode]:
        """Play evaluation episodes. A ready-made `eval_env` stays in this process."""
        actors = {name: agent.actor(self._acts_on_cpu) for name, agent in self.agents.items()}
        request = EvaluationRequest(
            actor_for(self.sampler.groups, actors),
            range(episodes),
            self.config.experiment.seed,
            level=next(iter(self.agents.values())).curriculum_level,
            attributes=self.state.env_attributes,
            groups=self.sampler.groups,
            borrows=self._borrows,
            log_info=tuple(map(sum_of, limits_of(self.config.algorithm))),
        )
        if (factory := self._eval_factory) and factory.is_instance:
            with factory.reserved():
                return play_episodes(factory.make(), request, factory)
        if self._borrows:
            self.state.env_checkpoints = (None,) * self.envs
            self.sampler.forget_episodes(range(self.envs))
        return self.sampler.play(request)

    def _prepare_evaluation(self) -> None:
        """Make the environments of `eval_every` now, so that a failure comes before any step."""
        try:
            self._play(0)
        except NotMade as error:
            if self._eval_factory:
                raise
            self._borrows = True
            cause = str(error).partition("\n")[0].rstrip(".")
            log.warning(
                f"{cause}, so eval_every evaluates on the environments that train. Each evaluation "
                "cuts their episodes short."
            )

    def parallel_episodes(self) -> int | None:
        rows = self.sampler.rows_per_env
        return self.envs * rows if rows > 1 else None

    def record(self) -> dict[str, Any]:
        return self._record | super().record()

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

    def _open_sampler_and_agents(self, stack: ExitStack) -> None:
        experiment, operation = self.config.experiment, self.config.operation
        algorithm, for_workers = self.config.algorithm, self._eval_factory
        watched = keys_of(with_a_statistic(experiment.log_info))
        info_keys = InfoKeys(experiment.log_info, fields_by_key(algorithm), watched)
        if for_workers and for_workers.is_instance:
            for_workers = None
        env_config = EnvConfig(self.env_factory, self.envs, experiment.seed, info_keys, for_workers)
        overlaps = isinstance(algorithm, OffPolicyAlgorithm)
        self.sampler = sampler = stack.enter_context(
            open_sampler(env_config, operation, overlaps=overlaps)
        )
        self._settle_envs(sampler.config.envs if sampler.is_vector else None)
        self._spare_indices = itertools.count(self.envs + sampler.workers)  # after the evaluation's
        workers = f" and workers {sampler.workers}" if sampler.workers > 1 else ""
        self.say(f"{algorithm.name} on {self.label}, with envs {self.envs:,}{workers}.")
        self._prepare_agents(sampler.groups, sampler.is_vector, self._goal_reward(stack))
        self._take_record()
        for agent in self.agents.values():
            agent.env_attributes, agent.is_training = self.state.env_attributes, True
            stack.callback(setattr, agent, "is_training", False)
        # A node may lack the device, and several policies cannot share one pass on it.
        self._acts_on_cpu = bool(operation.cluster) or len(self.agents) > 1
        self.total -= self.total % self.envs
        self._keep_steps_on_device()
        stack.enter_context(one_thread())  # only now, since the agent may just have imported torch
        keep_freed_memory()
        if self.state.steps and self.state.env_checkpoints:
            sampler.restore(
                self.state.env_checkpoints,
                next(iter(self.agents.values())).actor(self._acts_on_cpu),
            )
        else:
            self.state.env_checkpoints = (None,) * self.envs
        if self._prelude:
            self._play_prelude(self._prelude)
        if experiment.eval_every:
            self._prepare_evaluation()

    def _play_prelude(self, prelude: Prelude) -> None:
        agent, place = next(iter(self.agents.values())), (self.sampler, self._acts_on_cpu)
        prelude.imitate(agent, *place, self.total, self.keeps_std)
        self.state.steps, self.state.episodes = agent.steps, agent.episodes
        if baselines := prelude.play_baselines(*place, limits_of(agent.algorithm)):
            self.lasting_record["baselines"] = baselines

    def _take_record(self) -> None:
        """Compare the environment with the one that the agents had, and remember this one."""
        record = self.sampler.record
        for agent in self.agents.values():
            record.notify_if_unlike(agent.env_record)
            agent.env_record = record
        if self.sampler.is_vector or self.env_factory.is_instance:
            self._record["kind"] = "batched" if self.sampler.is_vector else "instance"
        if record.code:
            self._record["code"] = record.code

    def _keep_steps_on_device(self) -> None:
        """Leave a batched simulator's steps on the learner's device, if all parts can do that."""
        sampler, agent = self.sampler, next(iter(self.agents.values()))
        if agent.device == "cpu" or not (
            isinstance(sampler, LocalSampler) and sampler.gives_plain_arrays
        ):
            return
        is_watched = self.sampler.config.info_keys.watched
        if obstacle := "a statistic in log_info" if is_watched else agent.obstacle_to_device():
            log.warning(f"Each step is copied to the host and back, because of {obstacle}.")
            return
        sampler.keep_beside(agent.learner.policy.network.array(np.zeros(0, np.float32)))
        self._is_on_device = True
        self.total -= (self.total - self.state.steps) % self.envs  # no batch is cut on a device

    def _evaluation_factory(self) -> EnvFactory | None:
        """Return what makes the environments of `eval_every`, unless they are like the others."""
        experiment, settings = self.config.experiment, self.config.env
        env, arguments = experiment.eval_env, experiment.eval_env_args
        if env is None and not arguments:
            functions = settings.env if self.env_factory.members else ()
            if experiment.eval_every and len(set(map(id, functions))) > 1:
                log.warning(
                    "eval_every evaluates on the list's first function. eval_env names another."
                )
            return None
        if not experiment.eval_every:
            raise InputError("eval_env and eval_env_args need eval_every, to say when to evaluate.")
        refuse_if_lost("eval_env", env)
        refuse_if_lost("eval_env_args", arguments)
        if env is None:
            return EnvFactory.of(settings.replace(env_args=settings.env_args | arguments))
        return EnvFactory.of(settings.replace(env=env, env_args=arguments, action_type=None))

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
            env = self.env_factory.make(next(self._spare_indices))
            stack.callback(self.env_factory.release, env)
        goal_reward = goal_reward_of(env)
        if goal_reward is None and "hindsight" not in self.config.algorithm.model_fields_set:
            notify("no compute_reward", NO_GOAL_REWARD)
        return goal_reward

    def _prepare_agents(
        self, groups: Groups, is_batched: bool, goal_reward: GoalReward | None
    ) -> None:
        """Make an agent for each policy, or check the checkpoint's, and record their settings."""
        if self.agents and self.agents.keys() != groups.keys():
            has, needs = (
                ", ".join(sorted(x)) or "one shared policy" for x in (self.agents, groups)
            )
            raise InputError(
                f"The run has {has}, and {self.label} needs {needs}. Agents in memory go on "
                "together, as the dict that train returned."
            )
        env_settings = pick(EnvSettings, dict(self.config.env) | self.options.names_to_record)
        for name, (spaces, _) in groups.items():
            if agent := self.agents.get(name):
                agent.relabel_goals_by(goal_reward)
            else:
                algorithm = self._algorithm_for(groups, name, is_batched)
                agent = self.agents[name] = self.new_agent(spaces, name, goal_reward, algorithm)
            if mismatch := agent.spaces.mismatch(spaces):
                raise InputError(f"The run does not fit {self.label}, whose {mismatch}.")
            self.check_sizes(agent, self.envs)
            self._warn_if_batch_is_shallow(agent)
            agent.env_settings, agent.env_is_trusted = env_settings, True
            agent.experiment = self.config.experiment
        recorded = type(self.config.algorithm)(**shared_settings(self.agents))
        self.config = replace(self.config, algorithm=recorded)

    def _warn_if_batch_is_shallow(self, agent: Agent) -> None:
        """Say so if an agent goes on with more environments than its batch was sized for."""
        size, before = agent.algorithm.batch_size, agent.experiment and agent.experiment.envs
        is_shallow = self.envs > (before or self.envs) and size < LEAST_STEPS_PER_ENV * self.envs
        if is_shallow and isinstance(agent.algorithm, OnPolicyAlgorithm):
            log.warning(
                f"The agent keeps its batch_size of {size:,}, which is few steps for each of "
                f"{self.envs:,} environments. train(init=agent) sizes the batch anew."
            )

    def _algorithm_for(self, groups: Groups, policy: str, is_batched: bool) -> Algorithm:
        """Return the algorithm's settings, with those that the environments decide."""
        algorithm, (spaces, agents) = self.config.algorithm, groups[policy]
        if self._prelude:
            algorithm = self._prelude.with_its_defaults(algorithm)
        algorithm = algorithm.for_envs(
            self.envs * len(agents), self.config.experiment.steps_per_env
        )
        may_stay_on_device = is_batched and present_device(self.config.operation.device) != "cpu"
        if may_stay_on_device and isinstance(algorithm, TrustRegionSettings):
            algorithm = algorithm.replace(reuse=algorithm.reuse or 0)
        hidden = algorithm.critic_only
        if self.config.env.central_critic:
            if algorithm.see_previous:
                raise InputError("central_critic cannot go with see_previous. memory can.")
            return algorithm.replace(critic_only=tuple(dict.fromkeys((*hidden, STATE_KEY))))
        if is_batched and "critic_only" not in algorithm.model_fields_set:
            hidden = critic_keys(spaces.observations.space)
            if set(hidden) - {CRITIC_KEY}:
                log.warning(
                    f"Only the critic sees {', '.join(hidden)}. critic_only chooses otherwise."
                )
        return algorithm.replace(critic_only=hidden) if hidden else algorithm

    def _settle_envs(self, vector_envs: int | None) -> None:
        """Fix the number of environments, and refuse the settings that they cannot serve."""
        experiment, operation = self.config.experiment, self.config.operation
        has_workers = (operation.workers or 1) > 1
        if (members := len(self.env_factory.members)) and members != self.envs:
            raise InputError(f"env lists {members} environments, but envs is {self.envs}.")
        if vector_envs:
            if vector_envs > MAX_BATCHED_ENVS:
                raise InputError(
                    f"{self.label} has {vector_envs:,} environments. surestep takes up to "
                    f"{MAX_BATCHED_ENVS:,}."
                )
            self.envs = vector_envs
            if name := _first_in_use(
                (f"envs = {experiment.envs}", experiment.envs not in (None, vector_envs)),
                (f"workers = {operation.workers}", has_workers),
                ("step_timeout", operation.step_timeout),
                ("ray", operation.cluster),
                ("on_env_error = restart", operation.on_env_error == "restart"),
            ):
                cure = "pass a function that makes one environment"
                if name.startswith("envs"):
                    cure = f"make it with that many (for example --env-arg num_envs=N), or {cure}"
                raise InputError(
                    f"{self.label} is a batched simulator, which runs its own {vector_envs} "
                    f"environments. For {name}, {cure}."
                )
        if self.env_factory.is_instance and (
            name := _first_in_use(
                ("envs", self.envs > (vector_envs or 1)),
                ("workers", has_workers),
                ("eval_every", experiment.eval_every and experiment.eval_env is None),
                ("render", operation.render),
                ("step_timeout", operation.step_timeout),
                ("ray", operation.cluster),
            )
        ):
            raise InputError(
                f"{name} needs further instances of the environment. "
                "Pass a function that makes it, in place of the instance"
                f"{', or pass eval_env' if name == 'eval_every' else ''}."
            )
        if 0 < experiment.steps < self.envs:
            raise InputError(f"steps must be at least envs ({self.envs}); got {experiment.steps}.")
        self.config = replace(self.config, experiment=experiment.replace(envs=self.envs))

    def _learn_while_collecting(self) -> None:
        with self.stopper.shielded(), self.changing_agents(), self.stopwatch.timing("learning"):
            for agent in self.agents.values():
                agent.learn_while_collecting()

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
