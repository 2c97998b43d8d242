"""Each command: call the API, print the result, return the exit status.

Keeping stdout for results.
"""

import ctypes
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from surestep.errors import InputError, as_path, printable
from surestep.util.formatting import clock, figure

if TYPE_CHECKING:
    from surestep.evaluation import Evaluation
    from surestep.training.conducting import RunResult

INTERRUPTED = 130


def train(flags: dict[str, Any]) -> int:
    from surestep.training.train import resolve_settings, start_run

    quiet, resume = flags.pop("quiet", False), flags.pop("resume", False)
    if flags.pop("dry_run", False):
        with chatter_to_stderr():
            _, text = resolve_settings(flags)
        print(text, end="")
        return 0
    return _tell(start_run(flags, quiet=quiet, resume=resume, names_its_folder=True))


def resume(flags: dict[str, Any]) -> int:
    from surestep.training.train import resume_run

    run, quiet = flags.pop("run"), flags.pop("quiet", False)
    return _tell(resume_run(run, flags, quiet=quiet))


def evaluate(flags: dict[str, Any]) -> int:
    from surestep.evaluation import evaluate as evaluating

    as_json = flags.pop("json", False)
    with chatter_to_stderr():
        result = evaluating.evaluate(flags.pop("run"), **flags)
    print(json.dumps(asdict(result)) if as_json else _sentence(result))
    return 0


def serve(flags: dict[str, Any]) -> int:
    from surestep.serving.serve import act_for_clients, for_learning

    if "policy" not in flags:
        return train(for_learning(flags))
    quiet, as_json = flags.pop("quiet", False), flags.pop("json", False)
    if as_json and "episodes" not in flags:
        raise InputError("--json prints an evaluation, so it needs --episodes.")
    with chatter_to_stderr():
        result = act_for_clients(flags, quiet)
    if result and as_json:
        print(json.dumps(asdict(result)))
    elif result:
        print(_sentence(result))
        for name, each in result.policies.items():
            print(f"Policy {name}: {_sentence(each)}")
    return 0


def check(flags: dict[str, Any]) -> int:
    from surestep import checking as checks

    as_json = flags.pop("json", False)
    with chatter_to_stderr():
        checkup = checks.check(flags.pop("env"), **flags)
    if checkup.user_traceback:
        print(checkup.user_traceback, file=sys.stderr)
    lines = [
        f"{'Fault' if x.is_fault else 'Warning'}, {x.name}: {x.text}" for x in checkup.findings
    ]
    if checkup.step_seconds is not None:
        lines.append(
            f"Random steps: {checkup.steps:,}. Episodes ended: {checkup.episodes:,}. "
            f"{checkup.step_seconds * 1e3:.3g} ms a step. For TRPO on this machine: "
            f"--envs {checkup.envs} --workers {checkup.workers}"
        )
    lines.append("Passed." if checkup.passed else "Failed.")
    print(
        json.dumps({"passed": checkup.passed, **asdict(checkup)}) if as_json else "\n".join(lines)
    )
    return 0 if checkup.passed else 1


def export(flags: dict[str, Any]) -> int:
    from surestep import exporting

    exporting.export(flags.pop("run"), **flags)
    print(f"Wrote {flags['out']}")
    return 0


def report(flags: dict[str, Any]) -> int:
    from surestep.reporting import report as reports

    print(f"Wrote {printable(reports.report(**flags))}")
    return 0


def sweep(flags: dict[str, Any]) -> int:
    from surestep.tuning import sweep as sweeps

    flags.pop("resume", None)  # it always does
    result = sweeps.sweep(**flags)
    if result:
        print(result)
    return 0


def client(flags: dict[str, Any]) -> int:
    from surestep.serving.client_files import CLIENTS, write_client

    folder = as_path(flags.get("out", "."), "--out")
    for path, is_ours in write_client(flags["language"], folder):
        print(f"Wrote {path}" if is_ours else f"Kept {path}, which differs. Remove it to get ours.")
    build = CLIENTS[flags["language"]][1]
    steps = [f"cd {shlex.quote(str(folder))}" * ("out" in flags), build]
    launch = "./cartpole" if build else "'python3 cartpole.py'"
    print("To try it:", *filter(None, steps), sep="\n  ")
    print(f"  surestep serve --launch {launch} --copies 2 --steps 100k")
    return 0


def _sentence(result: "Evaluation") -> str:
    at_level = "" if result.level is None else f", at level {result.level}"
    reports = getattr(result, "reports", {})
    return (
        f"Mean return {figure(result.mean)}, std {figure(result.std)}, over "
        f"{len(result.returns)} episodes of mean length {figure(fmean(result.lengths))}{at_level}."
    ) + "".join(f" Mean {name} {figure(fmean(values))}." for name, values in reports.items())


def _tell(outcome: "RunResult") -> int:
    from surestep.util.stopping import Reason

    assert outcome.folder is not None
    state, path = outcome.state, outcome.folder.path
    for diagnosis in outcome.diagnoses:
        print(f"Diagnosis: {diagnosis}")
    if outcome.reason is not Reason.FINISHED:
        print(f"Stopped by {outcome.reason.value}, and saved at step {state.steps:,}.")
        print(f"To go on: surestep resume {shlex.quote(str(path))}")
        return INTERRUPTED
    if outcome.recent_return is None:
        print(
            f"The run has already finished, at {state.steps:,} steps. A larger --steps extends it."
        )
    else:
        print(f"Trained {state.steps:,} steps in {clock(state.seconds)}; {outcome.recent_return}.")
    for policy in sorted(outcome.agents):
        print(f"Agent: {path / outcome.folder.agent_of(policy).relative_to(path.absolute())}")
    if state.best_return is not None:
        print(f"Best:  {path / 'best.zip'}")
    print(f"Curve: {path / 'curve.png'}")
    return 0


COMMANDS = {
    "train": train,
    "resume": resume,
    "eval": evaluate,
    "check": check,
    "export": export,
    "report": report,
    "sweep": sweep,
    "serve": serve,
    "client": client,
}


@contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Whatever a simulator prints meanwhile: from Python, from native code, or in a worker."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        os.dup2(results, 1)
        os.close(results)
