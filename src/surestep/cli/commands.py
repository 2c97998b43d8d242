"""The subcommands. Each takes the parsed flags, prints its result and returns the exit status.

Only results go to stdout. Each subcommand imports what it needs when it runs, so that --help is
quick.
"""

import ctypes
import gc
import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from surestep.errors import InputError, as_path, printable
from surestep.util.formatting import clock, figure
from surestep.util.stopping import Reason

if TYPE_CHECKING:
    from surestep.evaluation import Evaluation
    from surestep.training.train import MakeTrainer
    from surestep.training.trainer import RunResult

INTERRUPTED = 130  # the exit status that shells give for Ctrl-C


def train(flags: dict[str, Any]) -> int:
    """Train an agent, or with --dry-run print the resolved settings."""
    from surestep.training.env_trainer import EnvTrainer

    return _start_run(EnvTrainer, flags)


def _start_run(make_trainer: "MakeTrainer", flags: dict[str, Any]) -> int:
    from surestep.training.train import resolve_settings, start_run
    from surestep.training.trainer import RunOptions

    gc.freeze()  # as a worker does, for a quicker exit
    quiet, resume = flags.pop("quiet", False), flags.pop("resume", False)
    if flags.pop("dry_run", False):
        with _stdout_to_stderr():
            _, text = resolve_settings(make_trainer, flags)
        print(text, end="")
        return 0
    options = RunOptions(quiet=quiet, names_its_folder=True)
    return _print_run_result(start_run(make_trainer, flags, options, resume))


def resume(flags: dict[str, Any]) -> int:
    """Continue the run in a folder."""
    from surestep.resuming import resume_run
    from surestep.training.trainer import RunOptions

    run, quiet = flags.pop("run"), flags.pop("quiet", False)
    return _print_run_result(resume_run(run, flags, RunOptions(quiet=quiet)))


def evaluate(flags: dict[str, Any]) -> int:
    """Play episodes with a saved agent, and print their statistics."""
    from surestep import evaluation

    as_json = flags.pop("json", False)
    with _stdout_to_stderr():
        result = evaluation.evaluate(flags.pop("run"), **flags)
    if as_json:
        print(json.dumps(result.as_json()))
    elif result.baselines or result.infos:
        print(result.table())
    else:
        print(_describe_evaluation(result))
    return 0


def serve(flags: dict[str, Any]) -> int:
    """Learn from simulators that connect to us, or with --policy only act for them."""
    from surestep.serving.serve import act_for_clients, for_learning

    if "policy" not in flags:
        return _start_run(*for_learning(flags))
    quiet, as_json = flags.pop("quiet", False), flags.pop("json", False)
    if as_json and "episodes" not in flags:
        raise InputError("--json prints an evaluation, so it needs --episodes.")
    with _stdout_to_stderr():
        result = act_for_clients(flags, quiet)
    if result and as_json:
        print(json.dumps(result.as_json()))
    elif result:
        print(_describe_evaluation(result))
        for name, evaluation in result.policies.items():
            print(f"Policy {name}: {_describe_evaluation(evaluation)}")
    return 0


def check(flags: dict[str, Any]) -> int:
    """Try an environment, and print the findings. The exit status is 1 if any is a fault."""
    from surestep import checking as checks

    as_json = flags.pop("json", False)
    with _stdout_to_stderr():
        checkup = checks.check(flags.pop("env", None), **flags)
    if checkup.user_traceback:
        print(checkup.user_traceback, file=sys.stderr)
    table = {"passed": checkup.passed, **asdict(checkup)}
    print(json.dumps(table) if as_json else checkup)
    return 0 if checkup.passed else 1


def export(flags: dict[str, Any]) -> int:
    """Write a saved agent's policy as ONNX, NumPy or C."""
    from surestep import exporting

    exporting.export(flags.pop("run"), **flags)
    print(f"Wrote {flags['out']}")
    return 0


def report(flags: dict[str, Any]) -> int:
    """Write the report of one or more runs."""
    from surestep.reporting import report as reports

    print(f"Wrote {printable(reports.report(**flags))}")
    return 0


def sweep(flags: dict[str, Any]) -> int:
    """Run or continue a sweep, and print its ranking."""
    from surestep.tuning import sweep as sweeps

    flags.pop("resume", None)  # a sweep always resumes
    result = sweeps.sweep(**flags)
    if result:
        print(result)
    return 0


def client(flags: dict[str, Any]) -> int:
    """Write the files of a client for `serve`, and print how to try its example."""
    from surestep.serving.client_files import CLIENTS, write_client

    folder = as_path(flags.get("out", "."), "--out")
    for path, is_ours in write_client(flags["language"], folder):
        print(f"Wrote {path}" if is_ours else f"Kept {path}, which differs. Remove it to get ours.")
    if flags["language"] == "smarties":
        print(
            "Build your application with these in place of smarties' own, and without -lsmarties."
        )
        print("To train it:\n  surestep serve --launch ./app --config settings.json")
        return 0
    build = CLIENTS[flags["language"]][1]
    change_folder = f"cd {shlex.quote(str(folder))}" if "out" in flags else ""
    launch = "./cartpole" if build else "'python3 cartpole.py'"
    print("To try it:", *(step for step in (change_folder, build) if step), sep="\n  ")
    print(f"  surestep serve --launch {launch} --copies 2 --steps 100k")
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


def _describe_evaluation(result: "Evaluation") -> str:
    """Return an evaluation's statistics as text, with the means of what clients reported."""
    at_level = "" if result.level is None else f", at level {result.level}"
    reports = getattr(result, "reports", {})
    limits = {key: f" (limit {figure(limit)})" for key, limit in result.limits.items()}
    success = "" if result.success_rate is None else f" Success rate {result.success_rate:.0%}."
    return (
        f"Mean return {figure(result.mean)}, std {figure(result.std)}, over "
        f"{len(result.returns)} episodes of mean length {figure(fmean(result.lengths))}{at_level}."
        f"{success}"
    ) + "".join(
        f" Mean {name} {figure(fmean(values))}{limits.get(name, '')}."
        for name, values in reports.items()
    )


def _print_run_result(result: "RunResult") -> int:
    """Print how a training run ended and where its files are, and return the exit status."""
    with suppress(OSError):  # the terminal may have closed
        _describe_run(result)
    return 0 if result.reason is Reason.FINISHED else INTERRUPTED


def _describe_run(result: "RunResult") -> None:
    assert result.folder is not None
    state, path = result.state, result.folder.path
    for diagnosis in result.diagnoses:
        print(f"Diagnosis: {diagnosis}")
    if result.reason is not Reason.FINISHED:
        return print(
            f"Stopped by {result.reason.value}, and saved at step {state.steps:,}.\n"
            f"To go on: surestep resume {shlex.quote(str(path))}"
        )
    if result.recent_return is None:
        print(
            f"The run has already finished, at {state.steps:,} steps. A larger --steps extends it."
        )
    elif state.steps:
        print(f"Trained {state.steps:,} steps in {clock(state.seconds)}; {result.recent_return}.")
    for policy in sorted(result.agents):
        print(f"Agent: {path / result.folder.agent_of(policy).relative_to(result.folder.root)}")
    if state.best_return is not None:
        print(f"Best:  {path / ('best.zip' if len(result.agents) == 1 else 'best')}")
    if state.steps:
        print(f"Curve: {path / 'curve.png'}")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send to stderr whatever a simulator prints: from Python, from native code, or in a worker."""
    sys.stdout.flush()
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)
