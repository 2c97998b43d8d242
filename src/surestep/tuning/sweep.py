"""`sweep`."""

import os
import sys
from contextlib import ExitStack, suppress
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
from surestep.storage.sweep_state import SweepState, Trial
from surestep.training.loop import Callback
from surestep.training.train import start_run
from surestep.tuning.ranking import Sweep, ranking_of
from surestep.tuning.scheduler import Runner, Schedule
from surestep.tuning.segments import INTERRUPTED, OnRay, SegmentResult, run_segment
from surestep.tuning.spec import SweepSpec
from surestep.util.machine import usable_cores
from surestep.util.stopping import SIGNALS, Reason, Stopper
from surestep.util.user_code import CodeBundle, pickled
from surestep.workers.ray_cluster import joined

_OF_THE_SWEEP = ("ray", "ray_cpus", "max_time")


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

    `vary` is a dict such as {"max_kl": [0.01, 0.03]}. Every flag of `surestep train` is a keyword.
    """
    options = pick(SweepSettings, merge({"seeds": seeds, "vary": vary, "tune": tune, "jobs": jobs}))
    spec = SweepSpec(merge({"env": env, "algo": algo, "out": out}, settings), options)
    out = spec.common.get("out")
    sweep_state = SweepState(spec.default_folder() if out is None else as_path(out, "out"))
    if dry_run:
        print(f"{spec.described()}\nFolder: {sweep_state.path}")
        return None
    training = partial(_pickled_training, spec)
    with RunFolder(sweep_state.path).claimed(), Stopper(spec.operation.max_time) as stopper:
        sweep_state.load()
        spec.refuse_if_changed(sweep_state)
        say = partial(_say, quiet)
        say(f"Sweeping in {sweep_state.path}")
        tuner = spec.tuner
        prunes = partial(tuner.should_prune, trials=sweep_state.trials) if tuner else None
        with ExitStack() as stack:
            runner, slots = _runner(spec, stack)
            Schedule(sweep_state, spec.seeds, training, prunes, say).run(
                spec.trials(sweep_state),
                runner,
                options.jobs or slots,
                lambda: bool(stopper.reason),
            )
        if stopper.reason:
            raise Interrupted(f"Stopped by {stopper.reason.value}. To go on, run it again.")
        return _conclude(sweep_state, spec.operation)


def _runner(spec: SweepSpec, stack: ExitStack) -> tuple[Runner, int]:
    """With the number of runs that fit."""
    operation = spec.operation
    if not operation.cluster:
        return run_segment, max(1, usable_cores() // (operation.workers or 1))
    cpus = (operation.workers or 1) if operation.ray_cpus is None else operation.ray_cpus
    code_bundle = CodeBundle.of(spec.names_of_code())
    on_ray = OnRay(stack.enter_context(joined(operation.cluster)), cpus, code_bundle)
    return on_ray, on_ray.slots


def _pickled_training(spec: SweepSpec, trial: Trial, seed: int) -> bytes:
    config = spec.config(spec.choice_of(trial))
    values = {"workers": 1, **_as_chosen(config), "seed": seed} | dict.fromkeys(_OF_THE_SWEEP)
    if spec.operation.cluster:
        values["tensorboard"] = None  # the events are made here, at the end
    try:
        return pickled(partial(_train, values, EnvFactory.of(config.env).spec))
    except Exception as error:
        raise InputError(
            f"The settings cannot be sent to another process ({summary(error)}). "
            "Name your code as file.py:callable."
        ) from None


def _as_chosen(config: RunConfig) -> dict[str, Any]:
    """Without the defaults, some of which `--init` replaces."""
    groups = config.env, config.experiment, config.operation, config.algorithm
    chosen = {name: getattr(each, name) for each in groups for name in each.model_fields_set}
    return merge(chosen, {"algo": config.algo})


def _train(
    values: dict[str, Any], spec: EnvSpec | None, out: Path, callback: Callback
) -> SegmentResult:
    if spec:
        try:
            find_spec(spec.id)
        except InputError:  # the user's script registered it
            registry[spec.id] = spec
    outcome = start_run({**values, "out": out}, callback, resume=True)
    for diagnosis in outcome.diagnoses:
        print(f"Diagnosis: {diagnosis}")
    failure = INTERRUPTED if outcome.reason in SIGNALS else None
    return SegmentResult(outcome.state.steps, outcome.reason is Reason.FINISHED, failure)


def _conclude(sweep_state: SweepState, operation: Operation) -> Sweep:
    ranking, measure = ranking_of(sweep_state)
    best = ranking[0]
    if best.state not in ("finished", "partly failed"):
        why = next((why for each in ranking for why in each.failures.values()), "")
        raise EnvError(f"No run of the sweep in {sweep_state.path} finished. {why}")
    table = Histories.settings_of(RunFolder(best.runs[0]))
    kept = {k: v for k, v in table.items() if k not in INCIDENTAL}
    write_atomically(sweep_state.best, tomli_w.dumps(kept).encode())
    report(sweep_state.path, sweep_state.report, tensorboard=operation.tensorboard)
    paths = (sweep_state.path / file.name for file in (sweep_state.best, sweep_state.report))
    return Sweep(ranking, measure, sweep_state.path, *paths)


def _say(quiet: bool, text: str) -> None:
    if not quiet:
        with suppress(OSError):  # a closed pipe must not end the sweep
            print(text, file=sys.stderr, flush=True)
