"""`sweep`."""

import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from gymnasium.envs.registration import EnvSpec, registry

from surestep.api.reports import report
from surestep.api.training import start_run
from surestep.diagnostics.history import Histories
from surestep.envs.recipe import EnvRecipe
from surestep.envs.registry import find_spec
from surestep.errors import EnvError, InputError, Interrupted, as_path, summary
from surestep.machine import usable_cores
from surestep.rollout.ray_cluster import joined
from surestep.settings.algorithms import Algorithm
from surestep.settings.plan import Plan, merge, pick
from surestep.settings.run import INCIDENTAL, Operation
from surestep.settings.sweeping import SweepSettings
from surestep.shipping import Shipment
from surestep.storage.atomic import write_atomically
from surestep.storage.run_folder import RunFolder
from surestep.sweeping.design import Design
from surestep.sweeping.ledger import Ledger, Trial
from surestep.sweeping.legs import INTERRUPTED, Ending, run_leg
from surestep.sweeping.on_ray import OnRay
from surestep.sweeping.ranking import Sweep, ranking_of
from surestep.sweeping.schedule import Runner, Schedule
from surestep.training.loop import Callback
from surestep.training.stopping import SIGNALS, Reason, Stopper
from surestep.user_code import pickled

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
    design = Design(merge({"env": env, "algo": algo, "out": out}, settings), options)
    out = design.common.get("out")
    ledger = Ledger(design.default_folder() if out is None else as_path(out, "out"))
    if dry_run:
        print(f"{design.described()}\nFolder: {ledger.path}")
        return None
    training = partial(_pickled_training, design)
    with RunFolder(ledger.path).claimed(), Stopper(design.operation.max_time) as stopper:
        ledger.load()
        design.refuse_if_changed(ledger)
        say = partial(_say, quiet)
        say(f"Sweeping in {ledger.path}")
        tuner = design.tuner
        prunes = partial(tuner.should_prune, trials=ledger.trials) if tuner else None
        with ExitStack() as stack:
            runner, slots = _runner(design, stack)
            Schedule(ledger, design.seeds, training, prunes, say).run(
                design.trials(ledger), runner, options.jobs or slots, lambda: bool(stopper.reason)
            )
        if stopper.reason:
            raise Interrupted(f"Stopped by {stopper.reason.value}. To go on, run it again.")
        return _conclude(ledger, design.operation)


def _runner(design: Design, stack: ExitStack) -> tuple[Runner, int]:
    """With the number of runs that fit."""
    operation = design.operation
    if not operation.cluster:
        return run_leg, max(1, usable_cores() // (operation.workers or 1))
    cpus = (operation.workers or 1) if operation.ray_cpus is None else operation.ray_cpus
    shipment = Shipment.of(design.names_of_code())
    on_ray = OnRay(stack.enter_context(joined(operation.cluster)), cpus, shipment)
    return on_ray, on_ray.slots


def _pickled_training(design: Design, trial: Trial, seed: int) -> bytes:
    plan = design.plan(design.choice_of(trial))
    values = {"workers": 1, **_as_chosen(plan), "seed": seed} | dict.fromkeys(_OF_THE_SWEEP)
    if design.operation.cluster:
        values["tensorboard"] = None  # the events are made here, at the end
    try:
        return pickled(partial(_train, values, EnvRecipe.of(plan.env).spec))
    except Exception as error:
        raise InputError(
            f"The settings cannot be sent to another process ({summary(error)}). "
            "Name your code as file.py:callable."
        ) from None


def _as_chosen(plan: Plan) -> dict[str, Any]:
    """Without the defaults, some of which `--init` replaces."""
    groups = plan.env, plan.experiment, plan.operation, plan.algorithm
    chosen = {name: getattr(each, name) for each in groups for name in each.model_fields_set}
    return merge(chosen, {"algo": plan.algo})


def _train(values: dict[str, Any], spec: EnvSpec | None, out: Path, callback: Callback) -> Ending:
    if spec:
        try:
            find_spec(spec.id)
        except InputError:  # the user's script registered it
            registry[spec.id] = spec
    outcome = start_run({**values, "out": out}, callback, resume=True)
    for diagnosis in outcome.diagnoses:
        print(f"Diagnosis: {diagnosis}")
    failure = INTERRUPTED if outcome.reason in SIGNALS else None
    return Ending(outcome.state.steps, outcome.reason is Reason.FINISHED, failure)


def _conclude(ledger: Ledger, operation: Operation) -> Sweep:
    ranking, measure = ranking_of(ledger)
    best = ranking[0]
    if best.state not in ("finished", "partly failed"):
        why = next((why for each in ranking for why in each.failures.values()), "")
        raise EnvError(f"No run of the sweep in {ledger.path} finished. {why}")
    table = Histories.settings_of(RunFolder(best.runs[0]))
    kept = {k: v for k, v in table.items() if k not in INCIDENTAL}
    write_atomically(ledger.best, tomli_w.dumps(kept).encode())
    report(ledger.path, ledger.report, tensorboard=operation.tensorboard)
    paths = (ledger.path / file.name for file in (ledger.best, ledger.report))
    return Sweep(ranking, measure, ledger.path, *paths)


def _say(quiet: bool, text: str) -> None:
    if not quiet:
        with suppress(OSError):  # a closed pipe must not end the sweep
            print(text, file=sys.stderr, flush=True)
