"""The public function `sweep`, and the scheduler that runs its trials."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from gymnasium.envs.registration import EnvSpec, registry

from surestep.config import RunConfig, merge, pick
from surestep.diagnostics.history import Histories
from surestep.envs.factory import EnvFactory, find_spec
from surestep.errors import EnvError, InputError, Interrupted, as_path, summary
from surestep.reporting.report import report
from surestep.settings.algorithms import Algorithm
from surestep.settings.run import INCIDENTAL, Operation
from surestep.settings.sweeping import SweepSettings
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.storage.sweep_state import NUMBERED_PREFIX, SweepState, Trial
from surestep.training.env_trainer import EnvTrainer
from surestep.training.train import start_run
from surestep.training.trainer import Callback, RunOptions
from surestep.tuning.ranking import Sweep, ranking_of, score_of_trial
from surestep.tuning.segments import (
    INTERRUPTED,
    RayRunner,
    RunSegment,
    SegmentResult,
    log_of,
    run_segment,
)
from surestep.tuning.spec import SweepSpec
from surestep.util.formatting import figure
from surestep.util.machine import usable_cores
from surestep.util.stopping import SIGNALS, Reason, Stopper
from surestep.util.user_code import CodeBundle, pickled
from surestep.workers.ray_sampler import joined

_SWEEP_ONLY = ("ray", "ray_cpus", "max_time")  # these apply to the sweep, and not to each run

RUNGS = (0.25, 0.5)  # shares of the steps at which a tuned trial may be pruned
Runner = Callable[[RunSegment, Path, threading.Event], SegmentResult]


def sweep(
    env: Any = None,
    algo: Algorithm | type[Algorithm] | str | None = None,
    *,
    seeds: int | None = None,
    vary: Any = None,
    tune: int | None = None,
    jobs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Sweep | None:
    """Train several seeds of several settings, and rank them. Called again, it continues.

    Args:
        env: The environment, as for `train`, but not an instance: every run makes its own.
        algo: The algorithm, as for `train`. The default is TRPO.
        seeds: The number of runs of each trial, with the seeds from `seed` on. The default is 3.
        vary: The values to try, such as `{"max_kl": [0.01, 0.03]}`. The name "env_args.NAME"
            varies an argument of the environment. With `tune`, "LOW..HIGH" gives a range.
        tune: The number of trials for Optuna to choose; poor ones are stopped early. Without it,
            every combination of the values in `vary` is a trial.
        jobs: The number of runs at a time. The default fits the cores, or the cluster.
        out: The sweep's folder. The default is one in runs/ that depends on the settings.
        dry_run: Whether to print what would be varied, and train nothing.
        quiet: Whether to hide the progress.
        **settings: Any flag of `surestep train`, as a keyword. It applies to every trial.

    Returns:
        The ranking of the trials, with the paths of the best settings and of the report, or None
        for a dry run.

    Raises:
        InputError: A setting cannot be used, or `out` holds a sweep with other settings.
        EnvError: No run finished.
        Interrupted: Ctrl-C, SIGTERM or `max_time` stopped the sweep.
    """
    options = pick(SweepSettings, merge({"seeds": seeds, "vary": vary, "tune": tune, "jobs": jobs}))
    spec = SweepSpec(merge({"env": env, "algo": algo, "out": out}, settings), options)
    out = spec.common.get("out")
    state = SweepState(spec.default_folder() if out is None else as_path(out, "out"))
    if dry_run:
        print(f"{spec.describe()}\nFolder: {state.path}")
        return None
    training = partial(_pickled_training, spec)
    with RunFolder(state.path).claimed(), Stopper(spec.operation.max_time) as stopper:
        state.load()
        spec.refuse_if_changed(state)
        log_progress = partial(_log_progress, quiet)
        log_progress(f"Sweeping in {state.path}")
        tuner = spec.tuner
        should_prune = partial(tuner.should_prune, trials=state.trials) if tuner else None
        with ExitStack() as stack:
            runner, slots = _choose_runner(spec, stack)
            scheduler = Scheduler(state, spec.seeds, training, should_prune, log_progress)
            trials = spec.trials(state)
            scheduler.run(trials, runner, options.jobs or slots, lambda: bool(stopper.reason))
        if stopper.reason:
            raise Interrupted(f"Stopped by {stopper.reason.value}. To go on, run it again.")
        return _write_results(state, spec.operation)


@dataclass
class Scheduler:
    """Runs the segments of a sweep's trials, several at a time, and records their progress.

    Attributes:
        state: The sweep's trials. It is saved after every segment.
        seeds: The seeds that each trial is trained with.
        pickle_training: Returns `RunSegment.training` for a trial and a seed.
        should_prune: Judges a trial at each of the RUNGS. Without it, runs train straight through.
        log_progress: Shows a line of progress.
    """

    state: SweepState
    seeds: list[str]
    pickle_training: Callable[[Trial, int], bytes]
    should_prune: Callable[[Trial], bool] | None
    log_progress: Callable[[str], None]

    def run(
        self, trials: Iterator[Trial], runner: Runner, slots: int, must_stop: Callable[[], bool]
    ) -> None:
        """Keep `slots` segments running, until the trials are done or `must_stop()` is true.

        A trial is drawn only when a slot is free, so that a tuner knows as many results as it can.
        """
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
                            folder = self.state.run_of(trial, seed).path
                            segment = self._next_segment(trial, seed)
                            running[pool.submit(runner, segment, folder, stop)] = trial, seed
                        elif new_trial := next(trials, None):
                            due += self._begin(new_trial)
                        else:
                            break
                    if not running:
                        return
                    for future in wait(running, 0.1, FIRST_COMPLETED).done:
                        trial, seed = running.pop(future)
                        self._record(trial, seed, future.result())
                        if all(other is not trial for other, _ in (*due, *running.values())):
                            due.extendleft(reversed(self._advance(trial)))
                        elif self._is_behind(trial, seed):
                            due.appendleft((trial, seed))
                        self.state.save()
            finally:
                stop.set()

    def _begin(self, trial: Trial) -> list[tuple[Trial, str]]:
        """Start or continue a trial, and return the (trial, seed) of each run that is to train.

        Runs that failed before get another try, because the simulator may have been mended.
        """
        for seed in self.seeds:
            trial.failures.pop(seed, None)
            if not self.state.run_of(trial, seed).checkpoint.exists():
                trial.reached.pop(seed, None)
        runs = self._advance(trial)
        if runs:
            label = f" with {trial.label}" if trial.name.startswith(NUMBERED_PREFIX) else ""
            self.log_progress(f"{trial.name}: training{label}")
        self.state.save()
        return runs

    def _target_steps(self, trial: Trial) -> int:
        """Return the step at which a trial is next scored: its next rung, or else its end."""
        rungs = [math.ceil(share * trial.steps) for share in RUNGS if self.should_prune]
        return next((rung for rung in rungs if str(rung) not in trial.interim_scores), trial.steps)

    def _next_segment(self, trial: Trial, seed: str) -> RunSegment:
        target = self._target_steps(trial)
        until_steps = target if target < trial.steps else math.inf
        return RunSegment(self.pickle_training(trial, int(seed)), until_steps)

    def _is_behind(self, trial: Trial, seed: str) -> bool:
        """Return whether a run has not failed, and has yet to reach its trial's target."""
        return seed not in trial.failures and trial.reached.get(seed, 0) < self._target_steps(trial)

    def _advance(self, trial: Trial) -> list[tuple[Trial, str]]:
        """Return the (trial, seed) of each of a trial's runs that is to train next.

        Once all its runs have reached the target, the trial is scored. It is then finished, or is
        pruned, or gets the next target.
        """
        while not trial.is_pruned:
            if behind := [(trial, seed) for seed in self.seeds if self._is_behind(trial, seed)]:
                return behind
            target, score = self._target_steps(trial), score_of_trial(self.state, trial)
            if math.isnan(score):
                break
            trial.interim_scores[str(target)] = score
            if target == trial.steps:
                break
            if self.should_prune and self.should_prune(trial):
                trial.is_pruned = True
                self.log_progress(f"{trial.name}: pruned at step {target:,}, with {figure(score)}")
        return []

    def _record(self, trial: Trial, seed: str, result: SegmentResult) -> None:
        """Store a segment's result in its trial, and report a failure or a finished run."""
        if result.failure:
            trial.failures[seed] = result.failure
            log = log_of(self.state.path / trial.name / f"seed-{seed}")
            self.log_progress(f"{trial.name}, seed {seed}: failed. {result.failure} See {log}")
        elif result.is_finished:
            trial.reached[seed] = trial.steps
            self.log_progress(f"{trial.name}, seed {seed}: finished")
        elif result.steps:
            trial.reached[seed] = min(result.steps, trial.steps - 1)


def _choose_runner(spec: SweepSpec, stack: ExitStack) -> tuple[Runner, int]:
    """Return the function that runs a segment, here or on Ray, and how many can run at a time."""
    operation = spec.operation
    if not operation.cluster:
        return run_segment, max(1, usable_cores() // (operation.workers or 1))
    cpus = (operation.workers or 1) if operation.ray_cpus is None else operation.ray_cpus
    code_bundle = CodeBundle.of(spec.code_names())
    runner = RayRunner(stack.enter_context(joined(operation.cluster)), cpus, code_bundle)
    return runner, runner.slots


def _pickled_training(spec: SweepSpec, trial: Trial, seed: int) -> bytes:
    """Return the pickled function that trains one seed of a trial, for `RunSegment.training`."""
    config = spec.config(spec.choice_of(trial))
    values = {"workers": 1, **_explicit_settings(config), "seed": seed} | dict.fromkeys(_SWEEP_ONLY)
    if spec.operation.cluster:
        values["tensorboard"] = None  # the sweep writes the event files itself, at the end
    try:
        return pickled(partial(_train, values, EnvFactory.of(config.env).spec))
    except Exception as error:
        raise InputError(
            f"The settings cannot be sent to another process ({summary(error)}). "
            "Name your code as file.py:callable."
        ) from None


def _explicit_settings(config: RunConfig) -> dict[str, Any]:
    """Return only the settings that were given, because `--init` replaces some of the defaults."""
    groups = config.env, config.experiment, config.operation, config.algorithm
    chosen = {name: getattr(group, name) for group in groups for name in group.model_fields_set}
    return merge(chosen, {"algo": config.algo})


def _train(
    values: dict[str, Any], spec: EnvSpec | None, out: Path, callback: Callback
) -> SegmentResult:
    """Start or continue one run. This is called in the segment's own process."""
    if spec:
        try:
            find_spec(spec.id)
        except InputError:  # the user's script registered it
            registry[spec.id] = spec
    result = start_run(
        EnvTrainer, {**values, "out": out}, RunOptions(callback=callback), resume=True
    )
    for diagnosis in result.diagnoses:
        print(f"Diagnosis: {diagnosis}")
    failure = INTERRUPTED if result.reason in SIGNALS else None
    return SegmentResult(result.state.steps, result.reason is Reason.FINISHED, failure)


def _write_results(state: SweepState, operation: Operation) -> Sweep:
    """Rank the trials, write the best settings and the report, and return the result."""
    ranking, measure = ranking_of(state)
    best = ranking[0]
    if best.state not in ("finished", "partly failed"):
        reason = next((reason for trial in ranking for reason in trial.failures.values()), "")
        raise EnvError(f"No run of the sweep in {state.path} finished. {reason}")
    table = Histories.settings_of(RunFolder(best.runs[0]))
    kept = {k: v for k, v in table.items() if k not in INCIDENTAL}
    write_atomically(state.best, tomli_w.dumps(kept).encode())
    report(state.path, state.report, tensorboard=operation.tensorboard)
    paths = (state.path / file.name for file in (state.best, state.report))
    return Sweep(ranking, measure, state.path, *paths)


def _log_progress(quiet: bool, text: str) -> None:
    if not quiet:
        with suppress(OSError):  # a closed pipe must not end the sweep
            print(text, file=sys.stderr, flush=True)
