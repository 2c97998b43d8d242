"""The public function `resume`, which continues a run of `train` or of `serve`."""

import os
from typing import Any

from surestep.agent import Agent
from surestep.config import RunConfig, gather
from surestep.errors import InputError
from surestep.serving.training import ServedTrainer
from surestep.storage.run_folder import RunFolder
from surestep.training.continuation import continue_run
from surestep.training.train import EnvTrainer
from surestep.training.trainer import Callback, RunOptions, RunResult, Trainer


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
    """Continue a run, and return its agent, or its agents by name if clients named policies.

    Args:
        run: The run folder.
        env: The environment, if it was a Python object or has moved.
        steps: A new total. The default is the run's own.
        network: Your own network, if it was a Python object or has moved. Likewise `algo`.
        callback: As for `train`.
        quiet: Whether to hide the progress.
        **settings: Any other flag of `surestep resume`, as a keyword.
    """
    given = {"env": env, "steps": steps, "network": network, **settings}
    return resume_run(run, given, RunOptions(callback=callback, quiet=quiet)).for_the_caller()


def resume_run(
    run: str | os.PathLike[str], given: dict[str, Any], options: RunOptions
) -> RunResult:
    """Continue a run with the trainer that its stored settings call for."""
    values = gather(given)
    token = values.pop("token", None)

    def make_trainer(config: RunConfig, options: RunOptions) -> Trainer:
        if config.serving:
            return ServedTrainer(config, options, token)
        if token is not None:
            raise InputError("token is a setting of `surestep serve`, and this run is not served.")
        return EnvTrainer(config, options)

    return continue_run(make_trainer, RunFolder(run), values, options)
