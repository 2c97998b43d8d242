"""Training on the steps that clients send.

Carrying out a plan whose simulators call us.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from surestep.agent import Agent
from surestep.rollout.sampler import Rollout
from surestep.rollout.trajectories import TrajectoryBuilder
from surestep.serving.batcher import EpisodeSlot, InferenceBatcher
from surestep.serving.service import Service
from surestep.spaces import Spaces
from surestep.storage.atomic import write_atomically
from surestep.training.checkpoint import RunState
from surestep.training.conducting import BaseJob, RunResult
from surestep.training.loop import Loop, Run
from surestep.util.machine import keep_freed_memory, one_thread
from surestep.util.seeds import Purpose, rng_for
from surestep.util.stopping import Stopper


@dataclass
class Budget:
    """The steps that the run may still record, for all its policies together."""

    left: int


class LearningBatcher(InferenceBatcher):
    def __init__(self, agent: Agent, noise: np.random.Generator, budget: Budget) -> None:
        super().__init__(agent, noise)
        self._budget, self._trajectories = budget, TrajectoryBuilder()
        self._reported: dict[str, list[float]] = {}

    @property
    def is_due(self) -> bool:
        wanted = self.agent.learner.steps_wanted() if self._budget.left else 1
        return self._trajectories.steps >= wanted

    def record(
        self, slot: EpisodeSlot, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        if self._budget.left:
            self._budget.left -= 1
            assert slot.move is not None
            self._trajectories.record(slot, slot.move, reward, row, terminated, truncated)
            for name, value in slot.reports.items() if terminated or truncated else ():
                self._reported.setdefault(name, []).append(value)

    def abandon(self, slot: EpisodeSlot) -> None:
        super().abandon(slot)
        self._trajectories.abandon(slot)

    def drain(self) -> Rollout:
        reported, self._reported = self._reported, {name: [] for name in self._reported}
        return replace(self._trajectories.drain(), infos=reported)


class ServedTrainer(Loop):
    """The agents whose steps fill a batch wait for its update, and so get the new policy."""

    def __init__(self, run: Run, service: Service[LearningBatcher], budget: Budget) -> None:
        super().__init__(run, run.config.experiment.steps)
        self._service, self._budget = service, budget
        self._has_checkpoint = bool(run.agents)

    def steps_so_far(self) -> int:
        return self.total - self._budget.left

    def _update(self) -> None:
        while True:
            self.stopper.check()
            if not self._has_checkpoint and self._service.batchers:  # no row may come before one
                self._save()
                self._has_checkpoint = True
            for policy, batcher in self._service.batchers.items():
                if batcher.is_due:
                    return self._learn(policy, batcher.drain(), is_last=not self._budget.left)
            self._service.turn()


@dataclass
class ServedJob(BaseJob):
    token: str | None = None

    def dry_run(self) -> tuple[None, str]:
        """No agent: only a client can tell the spaces."""
        return None, self._settings_toml()

    def run(self) -> RunResult:
        serving, experiment, operation = (
            self.config.serving,
            self.config.experiment,
            self.config.operation,
        )
        assert serving is not None
        self.label = serving.label
        agents, state = self.checkpoint or ({}, RunState(positions=()))
        budget = Budget(experiment.steps - state.steps)
        noise = rng_for(experiment.seed, Purpose.ACTIONS, state.steps)

        def new_batcher(policy: str, spaces: Spaces) -> LearningBatcher:
            agents[policy] = self._admitted(self._new_agent(spaces, policy), list(agents.values()))
            threads.enter_context(one_thread())  # again, since the agent may have imported torch
            return LearningBatcher(agents[policy], noise, budget)

        with Stopper(operation.max_time) as stopper, ExitStack() as threads, ExitStack() as stack:
            threads.enter_context(one_thread())
            keep_freed_memory()
            service = stack.enter_context(Service(serving, operation, self.token, new_batcher))
            service.batchers |= {key: LearningBatcher(agents[key], noise, budget) for key in agents}
            run = self._open_run(stack, agents, state, stopper)
            # So that the simulators have ended before another run may claim their folders.
            stack.push(service)
            if self.folder:
                write_atomically(self.folder.address, f"{service.address}\n".encode())
                stack.callback(self.folder.address.unlink, missing_ok=True)
            logs = self.folder.simulators if self.folder else None
            service.open(logs, experiment.seed, state.steps, needs="steps", quiet=self.quiet)
            outcome = self._conduct(stack, ServedTrainer(run, service, budget), agents)
        return replace(outcome, reason=stopper.signal_or(outcome.reason))

    def _admitted(self, agent: Agent, others: list[Agent]) -> Agent:
        self._check_sizes(agent)
        if agent.replaying:
            taken = sum(other.replaying.layout.bytes for other in others if other.replaying)
            agent.replaying.layout.refuse_if_too_large(taken)
        return agent
