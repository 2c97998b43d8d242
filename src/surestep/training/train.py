"""The public function `train`: from keywords or flags to a run."""

import os
from collections.abc import Callable, Mapping, Sequence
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
    env_args: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_episode_steps: int | None = None,
    gamma: float | None = None,
    max_kl: float | None = None,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    hidden: Sequence[int] | None = None,
    limits: Mapping[str, float] | None = None,
    demonstrations: Any = None,
    init: Any = None,
    baseline: Any = None,
    eval_every: int | str | None = None,
    log_info: str | Sequence[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    preset: str | None = None,
    max_time: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    network: Any = None,
    callback: Callback | None = None,
    device: str | None = None,
    resume: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Agent:
    """Train an agent on an environment, and return the agent.

    A keyword that is None is not given, so a settings file, a preset or the default decides.

    Args:
        env: A Gymnasium id, "file.py:callable", a class or function that makes an environment, a
            list of such functions, one environment, a VectorEnv, or a batched simulator.
        algo: The algorithm: settings such as `TRPO(max_kl=0.02)`, or a name such as "soft-trpo".
            The default is TRPO. `help(ss.TRPO)` explains each of its hyperparameters.
        steps: The run's total of environment steps, such as 500_000. The default is "1M".
        seed: The source of all randomness. The default is 0.
        envs: The number of environments that are stepped together. The default is 16, or 1 for an
            off-policy algorithm and for CMA.
        workers: The number of processes that step the environments. 1 is the calling process. The
            default fits the cores, and the number never changes the result.
        env_args: Keyword arguments for making the environment.
        wrappers: Callables that each take the environment and return a wrapped one, in order.
        max_episode_steps: A time limit, after which an episode is truncated.
        gamma: The discount factor for each environment step.
        max_kl: The limit on the mean KL divergence of one policy update.
        learning_rate: Adam's learning rate. TRPO uses it only for the critic.
        batch_size: The environment steps for each update. For an off-policy algorithm, it is the
            size of a minibatch from the replay buffer.
        hidden: The widths of the networks' hidden layers, such as (64, 64).
        limits: For each key of a step's `info`, the most that its sum over an episode may be, in
            the mean over episodes.
        demonstrations: What to imitate before learning: a controller, a recording, a CSV log or a
            Minari data set.
        init: An agent, an agent file or a run folder whose weights the run starts from.
        baseline: A controller, or a list of them, whose return is drawn in the learning curve.
        eval_every: The steps between evaluations. The best agent is kept as best.zip in `out`.
        log_info: Keys of a step's `info` to log, such as "overshoot:max".
        config: A settings file in TOML, YAML or JSON. Keywords win over the file.
        preset: The name of a bundle of settings, such as "atari". The file wins over the preset.
        max_time: The wall time, such as "23h", within which the run is saved and stops.
        out: The run folder, for metrics, checkpoints and the agent. Without it, nothing is written.
        network: A function from the observation space to your own torch module.
        callback: Is called as `callback(row, agent)` with each metrics row. It may add keys to the
            row, and may return False to stop the run.
        device: Where the learner runs: "cpu", "cuda", "cuda:N", "mps" or "auto".
        resume: Whether to continue the run if `out` already holds it.
        dry_run: Whether to print the resolved settings, and return the untrained agent.
        quiet: Whether to hide the progress.
        **settings: Any other setting of the algorithm, or flag of `surestep train`, as a keyword.

    Returns:
        The trained agent. PettingZoo agents whose spaces differ give a dict of agents by name.

    Raises:
        InputError: A setting, a name or a file cannot be used.
        EnvError: The environment failed. The error holds the last good agent.
        Interrupted: Ctrl-C or another signal stopped the run, which is saved. It holds the agent.
    """
    given = merge(
        {"env": env, "env_args": env_args, "wrappers": wrappers, "envs": envs},
        {"max_episode_steps": max_episode_steps, "steps": steps, "seed": seed, "algo": algo},
        {"gamma": gamma, "max_kl": max_kl, "learning_rate": learning_rate, "limits": limits},
        {"batch_size": batch_size, "hidden": hidden, "network": network, "init": init},
        {"demonstrations": demonstrations, "baseline": baseline, "eval_every": eval_every},
        {"log_info": log_info, "config": config, "preset": preset, "max_time": max_time},
        {"workers": workers, "device": device, "out": out},
    )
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
