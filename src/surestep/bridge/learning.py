"""Training on the steps that clients send."""

from dataclasses import dataclass, replace

import numpy as np

from surestep.agent import Agent
from surestep.bridge.desk import Desk, Seat
from surestep.bridge.service import Service
from surestep.rollout.journal import Journal
from surestep.rollout.sampler import Rollout
from surestep.training.loop import Loop, Run


@dataclass
class Budget:
    """The steps that the run may still record, for all its policies together."""

    left: int


class LearningDesk(Desk):
    def __init__(self, agent: Agent, noise: np.random.Generator, budget: Budget) -> None:
        super().__init__(agent, noise)
        self._budget, self._journal = budget, Journal()
        self._reported: dict[str, list[float]] = {}

    @property
    def is_due(self) -> bool:
        wanted = self.agent.learner.steps_wanted() if self._budget.left else 1
        return self._journal.steps >= wanted

    def record(
        self, seat: Seat, reward: float, row: np.ndarray, terminated: bool, truncated: bool
    ) -> None:
        if self._budget.left:
            self._budget.left -= 1
            assert seat.move is not None
            self._journal.record(seat, seat.move, reward, row, terminated, truncated)
            for name, value in seat.reports.items() if terminated or truncated else ():
                self._reported.setdefault(name, []).append(value)

    def abandon(self, seat: Seat) -> None:
        super().abandon(seat)
        self._journal.abandon(seat)

    def drain(self) -> Rollout:
        reported, self._reported = self._reported, {name: [] for name in self._reported}
        return replace(self._journal.drain(), infos=reported)


class ServedTrainer(Loop):
    """The agents whose steps fill a batch wait for its update, and so get the new policy."""

    def __init__(self, run: Run, service: Service[LearningDesk], budget: Budget) -> None:
        super().__init__(run, run.plan.experiment.steps)
        self._service, self._budget = service, budget
        self._has_checkpoint = bool(run.agents)

    def steps_so_far(self) -> int:
        return self.total - self._budget.left

    def _update(self) -> None:
        while True:
            self.stopper.check()
            if not self._has_checkpoint and self._service.desks:  # no row may come before one
                self._save()
                self._has_checkpoint = True
            for policy, desk in self._service.desks.items():
                if desk.is_due:
                    return self._learn(policy, desk.drain(), is_last=not self._budget.left)
            self._service.turn()
