"""Training on the steps that clients send."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from surestep.agent import Agent
from surestep.config import RunConfig
from surestep.data.batch import fields_by_key
from surestep.envs.contract import field_values
from surestep.errors import log
from surestep.nets.actor import Actor
from surestep.rollout.sampler import Rollout
from surestep.rollout.trajectories import TrajectoryBuilder
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.protocol import Refused, SpaceCodec
from surestep.serving.service import Service
from surestep.settings.algorithms import Algorithm, algorithm_class
from surestep.settings.limits import limits_of
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.on_policy import OnPolicyAlgorithm
from surestep.spaces.tree import BadValue
from surestep.storage.atomic import write_atomically
from surestep.training.trainer import RunOptions, Trainer
from surestep.util.machine import in_a_thread, keep_freed_memory, one_thread
from surestep.util.seeds import Purpose, rng_for

SWITCH_SECONDS = 2e-4  # for which a thread may keep Python's lock from the one that answers


@dataclass
class Budget:
    """The steps that the run may still record, for all its policies together."""

    left: int


class LearningBatcher(InferenceBatcher):
    """A batcher that records its policy's transitions, while the run's budget lasts."""

    keeps_decisions = True

    def __init__(self, agent: Agent, rng: np.random.Generator, budget: Budget) -> None:
        super().__init__(agent, rng)
        self._budget, self._trajectories = budget, TrajectoryBuilder()
        self.most_episodes = 1  # that have been under way at once
        self._under_way = 0
        self.snapshot: Actor | None = None  # answers while another thread changes the agent
        self._reported: dict[str, list[float]] = {}
        self._fields = {
            key: x for key, x in fields_by_key(agent.algorithm).items() if x.key_setting
        }

    @property
    def is_due(self) -> bool:
        """Whether a batch is full. Once the budget is spent, any remainder counts as one."""
        wanted = self.agent.learner.steps_wanted() if self._budget.left else 1
        return self._trajectories.steps >= wanted

    def begin(self, slot: EpisodeSlot) -> None:
        self._under_way += 1
        self.most_episodes = max(self.most_episodes, self._under_way)

    def actor(self) -> Actor:
        return self.snapshot or self.agent.actor()

    def record(
        self,
        slot: EpisodeSlot,
        reward: float,
        next_observation: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if not self._budget.left:
            return
        assert slot.decision is not None
        outcome = reward, next_observation, terminated, truncated
        self._trajectories.record(
            slot, slot.decision, *outcome, self._take_fields(slot) if self._fields else None
        )
        self._budget.left -= 1
        if terminated or truncated:
            self._under_way -= 1
            for name, value in slot.reports.items():
                self._reported.setdefault(name, []).append(value)

    def _take_fields(self, slot: EpisodeSlot) -> dict[str, Any]:
        """Return the reports that a setting asks for with every step: its duration and costs."""
        for key, field in self._fields.items():
            if key not in slot.reports:
                raise Refused(
                    f"sent a step without first reporting {key!r}, which {field.key_setting} names"
                )
        try:
            return field_values({key: slot.reports.pop(key) for key in self._fields}, self._fields)
        except BadValue as error:
            raise Refused(f"reported {error}".rstrip(",")) from None

    def noise(self, actor: Actor, rows: int) -> np.ndarray:
        assert self._rng is not None
        return actor.exploration_noise(self._rng, rows)

    def abandon(self, slot: EpisodeSlot) -> None:
        super().abandon(slot)
        self._trajectories.abandon(slot)
        self._under_way -= slot.codec.is_learned_from

    def drain(self) -> Rollout:
        """Return the transitions since the last batch, with what the clients reported."""
        reported, self._reported = self._reported, {name: [] for name in self._reported}
        return replace(self._trajectories.drain(), infos=reported)


class ServedTrainer(Trainer):
    """Trains an agent for each policy that clients name. `token` is what clients must give.

    The clients whose steps fill an on-policy batch wait for its update, and so get the new policy.
    A replay learner takes its gradient steps in another thread, while a snapshot answers.
    """

    def __init__(self, config: RunConfig, options: RunOptions, token: str | None = None) -> None:
        assert config.serving is not None
        super().__init__(config, options, config.serving.label)
        self._serving, self._token = config.serving, token
        self._budget = Budget(self.total - self.state.steps)
        self._rng = rng_for(config.experiment.seed, Purpose.ACTIONS, self.state.steps)
        self._has_checkpoint = bool(self.agents)
        self._thread_limits = ExitStack()
        self._unsized: dict[str, Algorithm] = {}  # the settings of the policies yet to be updated
        for policy in self._serving.policy_config:
            self._algorithm_of(policy)  # so that a bad setting is refused before any launch

    def dry_run(self) -> tuple[None, str]:
        return None, self.settings_toml()  # only a client can tell the spaces

    def open(self, stack: ExitStack) -> None:
        """Listen, claim the run folder, and then launch any simulators."""
        stack.enter_context(self._thread_limits).enter_context(one_thread())
        keep_freed_memory()
        service = Service(self._serving, self.config.operation, self._token, self._new_batcher)
        self._service = stack.enter_context(service)
        for name, agent in self.agents.items():
            service.batchers[name] = LearningBatcher(agent, self._rng, self._budget)
        self.open_logger(stack)
        stack.callback(self._tell_of_unused_settings)
        stack.push(service)  # so the simulators have ended before another run may claim the folder
        if folder := self.logger.folder:
            write_atomically(folder.address, f"{service.address}\n".encode())
            stack.callback(folder.address.unlink, missing_ok=True)
        logs, seed = folder.simulators if folder else None, self.config.experiment.seed
        service.open(logs, seed, self.state.steps, needs="steps", quiet=self.options.quiet)

    def collect_and_learn(self) -> None:
        with self._learning_meanwhile():
            policy = self._await_batch()
        batch = self._service.batchers[policy].drain()
        self.learn(policy, batch, is_last=not self._budget.left)

    def _await_batch(self) -> str:
        """Serve until a policy's batch is full, and return that policy's name."""
        while True:
            self.stopper.check()
            if not self._has_checkpoint and self._service.batchers:  # no row may come before one
                self.save()
                self._has_checkpoint = True
            for policy, batcher in self._service.batchers.items():
                if batcher.is_due and policy in self._unsized:
                    self._size_batch(policy, batcher)
                if batcher.is_due:
                    return policy
            self._service.poll()

    @contextmanager
    def _learning_meanwhile(self) -> Iterator[None]:
        """Take the replay learners' pending gradient steps in a thread, while the block runs."""
        batchers = self._service.batchers.values()
        replaying = [x for x in batchers if isinstance(x.agent.algorithm, OffPolicyAlgorithm)]
        if not replaying:
            yield
            return
        for batcher in replaying:
            batcher.snapshot = batcher.agent.actor_for_collecting()

        def learn() -> None:
            for batcher in replaying:
                batcher.agent.learn_while_collecting()

        wait, interval = in_a_thread(learn), sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            yield
        finally:
            sys.setswitchinterval(interval)
            with self.changing_agents(), self.stopwatch.timing("learning"):
                wait()

    def _size_batch(self, policy: str, batcher: LearningBatcher) -> None:
        """Before a policy's first update, give it the batch that suits its number of agents."""
        algorithm, agent = self._unsized.pop(policy), batcher.agent
        sized = algorithm.for_envs(batcher.most_episodes, None)
        if isinstance(sized, OnPolicyAlgorithm) and sized.batch_size != algorithm.batch_size:
            # Its first weights are the same, so the steps so far are its own.
            batcher.agent = self.agents[policy] = self.new_agent(agent.spaces, policy, None, sized)

    def _tell_of_unused_settings(self) -> None:
        for policy in self._serving.policy_config.keys() - self.agents.keys():
            log.warning(f"No client named the policy {policy}, so its settings had no effect.")

    def parallel_episodes(self) -> int:
        return sum(batcher.most_episodes for batcher in self._service.batchers.values())

    def steps_so_far(self) -> int:
        return self.total - self._budget.left

    def _algorithm_of(self, policy: str) -> Algorithm:
        """Return the run's algorithm, or what `policy_config` makes of it for this policy."""
        own, algorithm = dict(self._serving.policy_config.get(policy, {})), self.config.algorithm
        if "algo" not in own:
            return algorithm.replace(**own)
        if limits := limits_of(algorithm):  # an algorithm that cannot keep them refuses them
            own.setdefault("limits", limits)
        return algorithm_class(own.pop("algo"))(**own)

    def _new_batcher(self, policy: str, codec: SpaceCodec) -> LearningBatcher:
        """Make the agent of a policy that a client names for the first time."""
        algorithm = self._algorithm_of(policy)
        if codec.needs_memory and algorithm.memory == "none":
            algorithm = algorithm.replace(memory="gru")
        agent = self.new_agent(codec.spaces, policy, None, algorithm)
        self._unsized[policy] = algorithm
        self.check_sizes(agent)
        self.agents[policy] = agent
        self._thread_limits.enter_context(one_thread())  # again: the agent may have imported torch
        return LearningBatcher(agent, self._rng, self._budget)
