"""`train` and `resume`."""

import os
from functools import partial
from typing import Any

from surestep.agent import Agent
from surestep.config import RunConfig, gather
from surestep.errors import InputError, Interrupted, log
from surestep.serving.training import ServedJob
from surestep.settings.algorithms import Algorithm
from surestep.storage.run_folder import RunFolder
from surestep.training.conducting import RunResult, for_the_caller
from surestep.training.loop import Callback
from surestep.training.resuming import continue_run
from surestep.training.running import Job
from surestep.training.warm_start import with_inherited_settings
from surestep.util.stopping import SIGNALS


def train(
    env: Any = None,
    algo: Algorithm | type[Algorithm] | str | None = None,
    *,
    steps: int | float | str | None = None,
    seed: int | None = None,
    envs: int | None = None,
    workers: int | None = None,
    out: str | os.PathLike[str] | None = None,
    network: Any = None,
    callback: Callback | None = None,
    device: str | None = None,
    resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Agent:
    """Train an agent. Every flag of `surestep train` is a keyword here.

    `env` is a Gymnasium id, "file.py:callable", a function that makes an environment, one
    environment, or a VectorEnv. `algo` is settings such as `TRPO(max_kl=0.02)`. `network` makes a
    torch module from the observation space. Without `out`, nothing is written.
    `callback(row, agent)` gets each metrics row; it may add keys, and return False to stop.

    Ctrl-C and SIGTERM save the run and raise `Interrupted`, which holds the agent.
    """
    named = {"env": env, "algo": algo, "steps": steps, "seed": seed, "envs": envs}
    given = {**named, "workers": workers, "out": out, "network": network, "device": device}
    return run_or_print(given | settings, callback, quiet, resume, dry_run)


def resume(
    run: str | os.PathLike[str],
    env: Any = None,
    steps: int | float | str | None = None,
    network: Any = None,
    callback: Callback | None = None,
    *,
    quiet: bool = False,
    **settings: Any,
) -> Agent:
    """Continue a run to its total, or to the new total `steps`.

    Pass `env`, `network` and `algo` again if they were Python objects. The flags of
    `surestep resume` are keywords here.
    """
    given = {"env": env, "steps": steps, "network": network, **settings}
    return _result_of(resume_run(run, given, callback, quiet))


def run_or_print(
    given: dict[str, Any], callback: Callback | None, quiet: bool, resume: bool, dry_run: bool
) -> Any:
    if dry_run:
        agent, text = resolve_settings(given)
        print(text, end="")
        return agent
    return _result_of(start_run(given, callback, quiet, resume))


def start_run(
    given: dict[str, Any],
    callback: Callback | None = None,
    quiet: bool = False,
    resume: bool = False,
    names_its_folder: bool = False,
) -> RunResult:
    values = gather(given)
    out = values.pop("out", None)
    folder = None if out is None else RunFolder(out)
    if resume and folder is None:
        raise InputError("--resume needs --out, to know which run to continue.")
    if folder and resume and folder.holds_run():
        values.pop("init", None)  # it has done its work, and may be gone
        return continue_run(folder, values, callback, quiet, is_resubmission=True)
    if folder:
        folder.refuse_if_taken()
    return _job(values, folder, callback, quiet, names_its_folder).run()


def resume_run(
    run: str | os.PathLike[str],
    given: dict[str, Any],
    callback: Callback | None = None,
    quiet: bool = False,
) -> RunResult:
    return continue_run(RunFolder(run), gather(given), callback, quiet)


def resolve_settings(given: dict[str, Any]) -> tuple[Any, str]:
    values = gather(given)
    values.pop("out", None)
    return _job(values, quiet=True, names_its_folder=True).dry_run()


def _job(values: dict[str, Any], *arguments: Any, **options: Any) -> Job | ServedJob:
    token = values.pop("token", None) if values.get("serve") else None
    config = RunConfig.from_values(with_inherited_settings(values))
    return (partial(ServedJob, token=token) if config.serving else Job)(
        config, *arguments, **options
    )


def _result_of(outcome: RunResult) -> Any:
    agent = for_the_caller(outcome.agents)
    for diagnosis in outcome.diagnoses:
        log.warning(f"At the end: {diagnosis}")
    if outcome.reason in SIGNALS:
        # Returning would let a script's next run start as if this one had finished.
        message = f"Stopped by {outcome.reason.value} at step {outcome.state.steps:,}."
        raise Interrupted(message, agent)
    return agent
