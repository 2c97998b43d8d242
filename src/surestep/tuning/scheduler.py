"""Keeping every slot busy with the next leg that is due."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from surestep.storage.sweep_state import NUMBERED, SweepState, Trial
from surestep.tuning.ranking import score_of_trial
from surestep.tuning.segments import RunSegment, SegmentResult, log_of
from surestep.util.formatting import figure

RUNGS = (0.25, 0.5)  # shares of the steps at which a tuned trial may be pruned
Runner = Callable[[RunSegment, Path, threading.Event], SegmentResult]


@dataclass
class Schedule:
    sweep_state: SweepState
    seeds: list[str]
    training: Callable[[Trial, int], bytes]  # of a seed, as a leg holds it
    should_prune: Callable[[Trial], bool] | None
    say: Callable[[str], None]

    def run(
        self, trials: Iterator[Trial], runner: Runner, slots: int, must_stop: Callable[[], bool]
    ) -> None:
        """A trial is drawn only when a slot is free, so that a tuner knows all that it can."""
        due: deque[tuple[Trial, str]] = deque()
        running: dict[Future[SegmentResult], tuple[Trial, str]] = {}
        stop = threading.Event()
        with ThreadPoolExecutor(slots) as pool:
            try:
                while True:
                    if must_stop():
                        stop.set()
                    while len(running) < slots and not stop.is_set():
                        if due:
                            trial, seed = due.popleft()
                            folder, segment = (
                                self.sweep_state.run_of(trial, seed).path,
                                self._leg(trial, seed),
                            )
                            running[pool.submit(runner, segment, folder, stop)] = trial, seed
                        elif drawn := next(trials, None):
                            due += self._begin(drawn)
                        else:
                            break
                    if not running:
                        return
                    for future in wait(running, 0.1, FIRST_COMPLETED).done:
                        trial, seed = running.pop(future)
                        self._record(trial, seed, future.result())
                        if all(other is not trial for other, _ in (*due, *running.values())):
                            due.extendleft(reversed(self._next_legs(trial)))
                        elif self._is_behind(trial, seed):
                            due.appendleft((trial, seed))
                        self.sweep_state.save()
            finally:
                stop.set()

    def _begin(self, trial: Trial) -> list[tuple[Trial, str]]:
        """Runs that failed before get another try: the simulator may have been mended."""
        for seed in self.seeds:
            trial.failures.pop(seed, None)
            if not self.sweep_state.run_of(trial, seed).checkpoint.exists():
                trial.reached.pop(seed, None)
        legs = self._next_legs(trial)
        if legs:
            self.say(
                f"{trial.name}: training" + f" with {trial.label}" * trial.name.startswith(NUMBERED)
            )
        self.sweep_state.save()
        return legs

    def _goal(self, trial: Trial) -> int:
        rungs = [math.ceil(share * trial.steps) for share in RUNGS if self.should_prune]
        return next((x for x in rungs if str(x) not in trial.interim_scores), trial.steps)

    def _leg(self, trial: Trial, seed: str) -> RunSegment:
        goal = self._goal(trial)
        return RunSegment(self.training(trial, int(seed)), goal if goal < trial.steps else math.inf)

    def _is_behind(self, trial: Trial, seed: str) -> bool:
        return seed not in trial.failures and trial.reached.get(seed, 0) < self._goal(trial)

    def _next_legs(self, trial: Trial) -> list[tuple[Trial, str]]:
        """When all its seeds are at the goal, the trial is scored, and may get a further one."""
        while not trial.is_pruned:
            if behind := [(trial, seed) for seed in self.seeds if self._is_behind(trial, seed)]:
                return behind
            goal, score = self._goal(trial), score_of_trial(self.sweep_state, trial)
            if math.isnan(score):
                break
            trial.interim_scores[str(goal)] = score
            if goal == trial.steps:
                break
            if self.should_prune and self.should_prune(trial):
                trial.is_pruned = True
                self.say(f"{trial.name}: pruned at step {goal:,}, with {figure(score)}")
        return []

    def _record(self, trial: Trial, seed: str, ending: SegmentResult) -> None:
        if ending.failure:
            trial.failures[seed] = ending.failure
            log = log_of(self.sweep_state.path / trial.name / f"seed-{seed}")
            self.say(f"{trial.name}, seed {seed}: failed. {ending.failure} See {log}")
        elif ending.is_finished:
            trial.reached[seed] = trial.steps
            self.say(f"{trial.name}, seed {seed}: finished")
        elif ending.steps:
            trial.reached[seed] = min(ending.steps, trial.steps - 1)
