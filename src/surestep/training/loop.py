"""Collect, learn, log; until the steps are spent or something says stop."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from surestep.agent import Agent, Agents, agent_of
from surestep.algorithms.learner import Submit, run_when_awaited
from surestep.config import RunConfig
from surestep.errors import EnvError, log
from surestep.reporting import Observer
from surestep.rollout.sampler import Rollout
from surestep.rollout.statistics import EpisodeStatistics
from surestep.storage.metrics import Row
from surestep.training.checkpoint import RunState
from surestep.training.recorder import Recorder
from surestep.training.stopwatch import Stopwatch
from surestep.util.stopping import Reason, Stop, Stopper

Callback = Callable[[Row, Agent], object]


@dataclass
class Run:
    """What a loop works on, and whom it tells."""

    config: RunConfig
    agents: Agents
    state: RunState
    stopper: Stopper
    recorder: Recorder | None = None
    callback: Callback | None = None
    observers: Sequence[Observer] = ()


class Loop(ABC):
    """Subclasses say where the steps come from."""

    def __init__(self, run: Run, total: int) -> None:
        self._run, self.total = run, total
        self.config, self.state, self.stopper = run.config, run.state, run.stopper
        self._started = time.monotonic() - self.state.seconds
        self._timing = Stopwatch(self.state.spent).timing
        self._at_boundary = True
        self._notices: set[str] = set()

    @abstractmethod
    def steps_so_far(self) -> int:
        """With those of the batch under way. Any thread may ask."""

    @abstractmethod
    def _update(self) -> None:
        """Collect a batch, and `_learn` from it."""

    def _complete(self, row: Row) -> None:  # noqa: B027
        """Add to a row what takes long to find out."""

    def run(self) -> Reason:
        """Train. However this ends, the last update's boundary is saved."""
        self._save()
        try:
            while self.state.steps < self.total or self.state.unfinished_row:
                if not self.state.unfinished_row:
                    with self._timing("collecting"):
                        self._update()
                row = self.state.unfinished_row
                if row and not self._finish_row(row) and self.state.steps < self.total:
                    return Reason.CALLBACK
                if self._checkpoint_is_due():
                    self._save()
            if not any(agent.steps for agent in self._run.agents.values()):
                raise EnvError("Every episode failed, so nothing was learned.")
            return Reason.FINISHED
        except Stop as stop:
            return stop.reason
        finally:
            if self._at_boundary:
                self._save()

    def _learn(
        self, policy: str, rollout: Rollout, is_last: bool, submit: Submit = run_when_awaited
    ) -> None:
        state, agent, ended = self.state, self._run.agents[policy], len(rollout.episode_returns)
        self._at_boundary = False
        progress = state.steps / self.total
        state.steps, state.episodes = state.steps + rollout.steps, state.episodes + ended
        agent.episodes += ended
        state.positions, agent.curriculum_level = rollout.checkpoints, rollout.level
        if len(rollout.batch):  # empty if every episode in it failed
            state.episode_statistics.setdefault(policy, EpisodeStatistics()).add(
                rollout, agent.learner.policy.actions
            )
            with self._timing("learning"):
                metrics = agent.learn(rollout.batch, submit, progress, is_last)
            if metrics is not None:
                state.unfinished_row = self._row(
                    policy, state.episode_statistics.pop(policy), metrics
                )
        self._at_boundary = True

    def _row(self, policy: str, statistics: EpisodeStatistics, metrics: Row) -> Row:
        keys = self.config.experiment.log_info
        for key in keys:
            if statistics.episodes and not statistics.infos.get(key):
                self._notice_once(f"Episodes ended without {key!r} in their info.")
        totals = self.state.steps, time.monotonic() - self._started, self.state.episodes
        row = statistics.row(*totals, metrics, [*keys, *statistics.infos])
        if self.config.serving:
            row.pop("policy", None)  # a user's learner cannot change whose row it is
        return {"policy": policy} | row if policy else row

    def _finish_row(self, row: Row) -> bool:
        """Complete, call back and log. Returns False if the callback asks to stop."""
        self._complete(row)
        run, extended = self._run, dict(row)
        try:
            answer = run.callback(extended, agent_of(row, run.agents)) if run.callback else None
        finally:
            if run.recorder:
                run.recorder.log({**extended, **row})
            self.state.unfinished_row = None
        for observer in run.observers:
            observer.on_row(row)
        return answer is not False and answer is not np.False_

    def _checkpoint_is_due(self) -> bool:
        every, recorder = self.config.operation.checkpoint_steps, self._run.recorder
        is_due = bool(every and self.state.steps - self._saved_steps >= every)
        return bool(recorder and (is_due or recorder.checkpoint_is_due))

    def _save(self) -> None:
        self._saved_steps = self.state.steps
        self.state.seconds = time.monotonic() - self._started
        if self._run.recorder:
            with self._timing("saving"):
                self._run.recorder.save(self._run.agents, self.state)
                for observer in self._run.observers if self.state.steps else ():
                    observer.on_save()

    def _notice_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            log.warning(text)
