"""Collect, learn, log; until the steps are spent or something says stop."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from surestep.agent import Agent
from surestep.errors import EnvError, log
from surestep.evaluation import CAP_NOTICE, Evaluation
from surestep.rollout.player import Match
from surestep.rollout.sampler import Order, Sampler
from surestep.rollout.tally import Tally
from surestep.settings.plan import Plan
from surestep.storage.metrics import Row
from surestep.training.checkpoint import RunState
from surestep.training.recorder import Recorder
from surestep.training.stopping import Reason, Stop, Stopper

Callback = Callable[[Row, Agent], object]


class Observer:
    """Hears what the loop has done. Override what is of interest."""

    def on_row(self, row: Row) -> None:
        """After each update."""

    def on_save(self) -> None:
        """After each checkpoint that has rows to show."""


@dataclass
class Trainer:
    plan: Plan
    agent: Agent
    sampler: Sampler
    state: RunState
    stopper: Stopper
    recorder: Recorder | None = None
    callback: Callback | None = None
    observers: Sequence[Observer] = ()

    def __post_init__(self) -> None:
        self.restarts = 0
        self._started = time.monotonic() - self.state.seconds
        self._at_boundary = True
        self._notices: set[str] = set()

    @property
    def total(self) -> int:
        steps = self.plan.experiment.steps
        return steps - steps % self.sampler.world.envs

    def steps_so_far(self) -> int:
        """With those of the batch under way. Any thread may ask."""
        return self.state.steps + self.sampler.steps_in_flight()

    def run(self) -> Reason:
        """Train. However this ends, the last update's boundary is saved."""
        self._save()
        try:
            while self.state.steps < self.total or self.state.unfinished_row:
                if not self.state.unfinished_row:
                    self._update()
                row = self.state.unfinished_row
                if row and not self._finish_row(row) and self.state.steps < self.total:
                    return Reason.CALLBACK
                if self._checkpoint_is_due():
                    self._save()
            if not self.agent.steps:
                raise EnvError("Every episode failed, so nothing was learned.")
            return Reason.FINISHED
        except Stop as stop:
            return stop.reason
        finally:
            if self._at_boundary:
                self._save()

    def _update(self) -> None:
        state, learner, envs = self.state, self.agent.learner, self.sampler.world.envs
        steps = min(max(1, learner.steps_wanted() // envs) * envs, self.total - state.steps)
        with self.stopper.interruptible():
            rollout = self.sampler.collect(self._order(), steps, self._work_ahead)
        for failure in rollout.failures:
            self._go_on_after(EnvError(failure), "Its episode is dropped, and it starts anew.")

        self._at_boundary = False
        progress = state.steps / self.total
        state.steps += rollout.steps
        self.agent.episodes = state.episodes = state.episodes + len(rollout.episode_returns)
        state.positions, self.agent.curriculum_level = rollout.positions, rollout.level
        if len(rollout.batch):  # empty if every episode in it failed
            state.tally.add(rollout)
            is_last = state.steps >= self.total
            metrics = self.agent.learn(rollout.batch, self.sampler.submit, progress, is_last)
            if metrics is not None:
                state.unfinished_row, state.tally = self._row(state.tally, metrics), Tally()
        self._at_boundary = True

    def _work_ahead(self) -> None:
        with self.stopper.shielded():
            self._at_boundary = False
            self.agent.work_ahead()
            self._at_boundary = True

    def _finish_row(self, row: Row) -> bool:
        """Evaluate, call back and log. Returns False if the callback asks to stop."""
        self._evaluate_if_due(row)
        extended = dict(row)
        try:
            answer = self.callback(extended, self.agent) if self.callback else None
        finally:
            if self.recorder:
                self.recorder.log({**extended, **row})
            self.state.unfinished_row = None
        for observer in self.observers:
            observer.on_row(row)
        return answer is not False and answer is not np.False_

    def _go_on_after(self, failure: EnvError, consequence: str) -> None:
        if self._order().restarts_left <= 0:
            raise failure
        self.restarts += 1
        log.warning(f"{failure} {consequence}")

    def _order(self) -> Order:
        operation = self.plan.operation
        allowed = operation.max_env_restarts if operation.on_env_error == "restart" else 0
        done = self.state.steps
        return Order(
            self.agent.collecting_actor(), done, allowed - self.restarts, self.total - done
        )

    def _row(self, tally: Tally, metrics: Row) -> Row:
        keys = self.plan.experiment.log_info
        for key in keys:
            if tally.episodes and not tally.infos.get(key):
                self._notice_once(f"Episodes ended without {key!r} in their info.")
        seconds = time.monotonic() - self._started
        return tally.row(self.state.steps, seconds, self.state.episodes, metrics, keys)

    def _evaluate_if_due(self, row: Row) -> None:
        experiment, state = self.plan.experiment, self.state
        every = experiment.eval_every
        if not every:
            return
        if state.steps // every == state.evaluated_at // every and state.steps < self.total:
            return
        episodes, level = range(experiment.eval_episodes), self.agent.curriculum_level
        match = Match(self.agent.actor(), episodes, experiment.seed, level=level)
        try:
            with self.stopper.interruptible():
                result = Evaluation.of(self.sampler.play(match))
        except EnvError as error:
            self._go_on_after(error, "This evaluation is skipped.")
            return
        if result.capped:
            self._notice_once(CAP_NOTICE)
        row["eval_return"], state.evaluated_at = result.mean, state.steps
        if state.best_return is None or result.mean > state.best_return:
            if self.recorder:
                self.recorder.save_best(self.agent, result.mean)
            state.best_return = result.mean

    def _checkpoint_is_due(self) -> bool:
        every = self.plan.operation.checkpoint_steps
        is_due = bool(every and self.state.steps - self._saved_steps >= every)
        return bool(self.recorder and (is_due or self.recorder.checkpoint_is_due))

    def _save(self) -> None:
        self._saved_steps = self.state.steps
        self.state.seconds = time.monotonic() - self._started
        if self.recorder:
            self.recorder.save(self.agent, self.state)
            for observer in self.observers if self.state.steps else ():
                observer.on_save()

    def _notice_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            log.warning(text)
