"""The public function `train`: from keywords or flags to a run."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from surestep.agent import Agent
from surestep.config import RunConfig, gather_with_chosen, merge
from surestep.errors import InputError
from surestep.settings.algorithms import Algorithm
from surestep.settings.files import read_settings_file, recorded
from surestep.storage.run_folder import RunFolder
from surestep.training.continuation import continue_run
from surestep.training.env_trainer import EnvTrainer
from surestep.training.trainer import Callback, RunOptions, RunResult, Trainer
from surestep.training.warm_start import with_inherited_settings
from surestep.util.notices import said_once

MakeTrainer = Callable[[RunConfig, RunOptions], Trainer]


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
    """Train an agent, and return it. Agents with different spaces give a dict of agents by name.

    Args:
        env: A Gymnasium id, "file.py:callable", a function that makes an environment, a list of
            such functions, one environment, a VectorEnv, or a batched simulator.
        algo: Settings such as `TRPO(max_kl=0.02)`, or a name such as "ppo". The default is TRPO.
        steps: The run's total of environment steps, such as 500_000 or "1M".
        seed: The source of all randomness.
        envs: The number of environments that are stepped together.
        workers: The number of processes that step them. 1 is the calling process.
        out: The run folder. Without it, nothing is written.
        network: A function from the observation space to your own torch module.
        callback: Is called as `callback(row, agent)` with each metrics row. It may add keys to the
            row, and may return False to stop the run.
        device: Where the learner runs: "cpu", "cuda", "cuda:N", "mps" or "auto".
        resume: Whether to continue the run if `out` already holds it.
        dry_run: Whether to print the resolved settings, and return the untrained agent.
        quiet: Whether to hide the progress.
        **settings: Any other flag of `surestep train`, as a keyword.

    Raises:
        Interrupted: After Ctrl-C or another signal, once the run is saved. It holds the agent.
    """
    named = {"env": env, "algo": algo, "steps": steps, "seed": seed, "envs": envs}
    given = {**named, "workers": workers, "out": out, "network": network, "device": device}
    if dry_run:
        return print_settings(EnvTrainer, given | settings)
    options = RunOptions(callback=callback, quiet=quiet)
    return start_run(EnvTrainer, given | settings, options, resume).for_the_caller()


@said_once()
def start_run(
    make_trainer: MakeTrainer, given: dict[str, Any], options: RunOptions, resume: bool = False
) -> RunResult:
    """Turn the given keywords or flags into a `RunConfig`, and carry the run out."""
    values, chosen = gather_with_chosen(given)
    out = values.pop("out", None)
    folder = None if out is None else RunFolder(out)
    options = replace(options, folder=folder, chosen=chosen, given=_given_names(given, values))
    if resume and folder is None:
        raise InputError("--resume needs --out, to know which run to continue.")
    if folder and resume and folder.holds_run():
        for name in ("init", "demonstrations", "baseline"):
            values.pop(name, None)  # it has done its work, and may be gone
        return continue_run(make_trainer, folder, values, options, is_resubmission=True)
    if folder:
        folder.refuse_if_taken()
    config = RunConfig.from_values(with_inherited_settings(values))
    return make_trainer(config, options).run()


@said_once()
def resolve_settings(make_trainer: MakeTrainer, given: dict[str, Any]) -> tuple[Any, str]:
    """Return the untrained agent, if the spaces are known, and the run's settings as TOML."""
    values, chosen = gather_with_chosen(given)
    values.pop("out", None)
    config = RunConfig.from_values(with_inherited_settings(values))
    options = RunOptions(quiet=True, names_its_folder=True, chosen=chosen)
    options = replace(options, given=_given_names(given, values))
    return make_trainer(config, options).dry_run()


def _given_names(given: dict[str, Any], values: dict[str, Any]) -> frozenset[str]:
    """Return the settings that the user decided. A run's settings.toml lists its own."""
    file = read_settings_file(given["config"]) if given.get("config") else {}
    names = recorded(file, "given").get("names")
    if not isinstance(names, list):
        return frozenset(values)
    return frozenset(map(str, names)) | (values.keys() & merge(given).keys())


def print_settings(make_trainer: MakeTrainer, given: dict[str, Any]) -> Any:
    """Print what `resolve_settings` finds, and return the untrained agent."""
    agent, text = resolve_settings(make_trainer, given)
    print(text, end="")
    return agent
