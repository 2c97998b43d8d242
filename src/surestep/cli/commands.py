"""Each command: call the API, print the result, return the exit status."""

import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from surestep.cli.output import chatter_to_stderr

if TYPE_CHECKING:
    from surestep.api.running import Outcome

INTERRUPTED = 130


def train(flags: dict[str, Any]) -> int:
    from surestep.api.training import resolve_settings, start_run

    quiet, resume = flags.pop("quiet", False), flags.pop("resume", False)
    if flags.pop("dry_run", False):
        with chatter_to_stderr():
            _, text = resolve_settings(flags)
        print(text, end="")
        return 0
    return _tell(start_run(flags, quiet=quiet, resume=resume, names_its_folder=True))


def resume(flags: dict[str, Any]) -> int:
    from surestep.api.training import resume_run

    run, quiet = flags.pop("run"), flags.pop("quiet", False)
    return _tell(resume_run(run, flags, quiet=quiet))


def evaluate(flags: dict[str, Any]) -> int:
    from surestep.api import evaluating
    from surestep.report.progress import figure

    as_json = flags.pop("json", False)
    with chatter_to_stderr():
        result = evaluating.evaluate(flags.pop("run"), **flags)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        at_level = "" if result.level is None else f", at level {result.level}"
        print(
            f"Mean return {figure(result.mean)}, std {figure(result.std)}, over "
            f"{len(result.returns)} episodes of mean length "
            f"{figure(sum(result.lengths) / len(result.lengths))}{at_level}."
        )
    return 0


def _tell(outcome: "Outcome") -> int:
    from surestep.report.progress import clock
    from surestep.training.stopping import Reason

    assert outcome.folder is not None
    state, path = outcome.state, outcome.folder.path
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
    print(f"Agent: {path / 'agent.zip'}")
    if state.best_return is not None:
        print(f"Best:  {path / 'best.zip'}")
    print(f"Curve: {path / 'curve.png'}")
    return 0


COMMANDS = {"train": train, "resume": resume, "eval": evaluate}
