"""The settings of a run, an evaluation and an environment check, apart from the algorithm's."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from surestep.settings.base import (
    AnyCase,
    Count,
    Duration,
    Number,
    OneOrMany,
    PositiveCount,
    Seed,
    Settings,
    Text,
    setting,
    within,
)
from surestep.settings.files import untagged
from surestep.util.user_code import anchored

MAX_ENVS = 4096
MAX_EPISODES = 1_000_000  # of one evaluation
MAX_BATCHED_ENVS = 131_072  # within one batched simulator
ParallelCount = Annotated[Count, within(1, MAX_ENVS)]  # of workers or simulators
Keywords = dict[str, Annotated[Any, AfterValidator(untagged)]]
# The defaults of the Atari settings, which apply only to Atari games.
ATARI_STANDARD = {
    "atari_preprocessing": True,
    "frame_size": 84,
    "frame_stack": 4,
    "frame_skip": 4,
    "noop_max": 30,
    "auto_fire": True,
    "life_loss": True,
}


def _check_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:\d{1,2})?", name):
        raise ValueError("cpu, cuda, cuda:N, mps or auto")
    return name


Device = Annotated[
    str, AfterValidator(_check_device), BeforeValidator(lambda x: str(x).strip().lower())
]


class EnvSettings(Settings):
    """The settings that make one environment. In Python, objects may replace the names."""

    env: Any = setting(
        None,
        "The environment: a Gymnasium id, module:Id-v0, package.module:callable or "
        "file.py:callable.",
        "ENV",
    )
    env_args: Keywords = setting(
        {},
        "A keyword argument of the environment. The value is read as TOML, or else as a string. "
        "Repeatable.",
        "K=V",
    )
    wrappers: Annotated[tuple[Any, ...], OneOrMany] = setting(
        (), "A callable that wraps the environment. Repeatable.", "FILE.py:NAME"
    )
    max_episode_steps: PositiveCount | None = setting(
        None, "Truncate episodes after this many steps. Default: the environment's own limit.", "N"
    )
    reset_options: Keywords = setting(
        {}, "An entry of the options that every reset gets, read as env_args is. Repeatable.", "K=V"
    )
    action_type: Annotated[Literal["auto", "numpy", "torch", "jax"], AnyCase] | None = setting(
        None,
        "The arrays that a batched simulator gets as actions. Default: auto, which is the "
        "observations' own type, but NumPy for a VectorEnv on the CPU.",
        "auto|numpy|torch|jax",
    )
    central_critic: bool | None = setting(
        None, "Let the critic also see a PettingZoo environment's state(). Default: off."
    )
    atari_preprocessing: bool | None = setting(
        None,
        "Atari: turn frames grey, and apply frame_size, frame_stack, frame_skip, noop_max, "
        "auto_fire and life_loss. Default: on.",
    )
    frame_size: Annotated[Count, within(8, 210)] | None = setting(
        None, "Atari: height and width of a resized frame, in pixels. Default: 84.", "N"
    )
    frame_stack: Annotated[Count, within(1, 16)] | None = setting(
        None, "Atari: frames stacked in one observation. Default: 4.", "N"
    )
    frame_skip: Annotated[Count, within(1, 60)] | None = setting(
        None, "Atari: emulator frames in one environment step. Default: 4.", "N"
    )
    noop_max: Annotated[Count, within(0, 1000)] | None = setting(
        None, "Atari: a game starts with up to this many no-op frames. Default: 30.", "N"
    )
    auto_fire: bool | None = setting(None, "Atari: press FIRE as each life starts. Default: on.")
    life_loss: bool | None = setting(
        None,
        "Atari: treat a lost life as the end of an episode for learning. Reported returns still "
        "cover whole games. Default: on.",
    )


def _anchored_source(source: Any) -> Any:
    """Return a policy or a source of demonstrations, with any path as absolute text."""
    if isinstance(source, list | tuple):
        return _anchored_source(*source) if len(source) == 1 else [*map(_anchored_source, source)]
    if hasattr(source, "shape") and not callable(source):
        raise ValueError("a policy or episodes, and not a bare table, which you may save as CSV")
    is_path = isinstance(source, str) and os.path.exists(os.path.expanduser(source))
    return (
        str(Path(source).expanduser().resolve())
        if is_path or isinstance(source, Path)
        else anchored(source)
    )


Policies = Annotated[tuple[Annotated[Any, AfterValidator(_anchored_source)], ...], OneOrMany]
Names = Annotated[tuple[str, ...], OneOrMany]


class Experiment(Settings):
    """The settings that decide a run's result, besides the environment's and the algorithm's."""

    steps: Annotated[Count, within(0)] = setting(
        1_000_000,
        "Total environment steps of the run, rounded down to a multiple of envs. With a file of "
        "demonstrations, 0 only imitates.",
        "N",
    )
    seed: Seed = setting(0, "Seed of all the run's random numbers.", "S")
    envs: Annotated[Count, within(1, MAX_BATCHED_ENVS)] | None = setting(
        None,
        "Number of parallel environments. Default: 16; 1 for an off-policy algorithm or an "
        "environment instance; for a batched simulator or a list of functions, its own number.",
        "E",
    )
    steps_per_env: PositiveCount | None = setting(
        None, "Steps of each environment in one batch, as an alternative to batch_size.", "N"
    )
    network: Annotated[Any, AfterValidator(anchored)] = setting(
        None,
        "Your own network: a function that takes the observation space and returns a torch module.",
        "FILE.py:NAME",
    )
    init: Any = setting(
        None, "Warm start: begin with the weights of this run folder or agent file.", "RUN"
    )
    demonstrations: Annotated[Any, AfterValidator(_anchored_source)] = setting(
        None,
        "Begin by imitating this: a controller as FILE.py:NAME, a run, a recording in .npz, a log "
        "in .csv, or a Minari data set. Repeatable, for files.",
        "SOURCE",
    )
    demonstration_steps: PositiveCount | None = setting(
        None,
        "The most steps that imitating a controller may take. They count towards steps. Default: a "
        "quarter of steps, and at most 20,000.",
        "N",
    )
    observation_columns: Names = setting(
        (),
        "The columns of a log that hold the observation. Default: obs_0, obs_1 and so on.",
        "A,B",
    )
    action_columns: Names = setting(
        (), "The columns of a log that hold the action. Default: action_0 and so on.", "A,B"
    )
    fast: bool = setting(
        True,
        "Use the fast path, with its hand-written derivatives. Without it, use plain PyTorch "
        "autograd.",
    )
    eval_every: PositiveCount | None = setting(
        None,
        "Evaluate the policy every N steps and at the end. This logs eval_return, and keeps the "
        "best agent as best.zip.",
        "N",
    )
    eval_episodes: Annotated[Count, within(1, MAX_EPISODES)] = setting(
        10, "Episodes in each evaluation that eval_every asks for.", "N"
    )
    eval_env: Annotated[Any, AfterValidator(anchored)] = setting(
        None,
        "The environment that eval_every evaluates on, with the same wrappers. Default: another "
        "instance of the one that trains.",
        "ENV",
    )
    eval_env_args: Keywords = setting(
        {},
        "A keyword argument of that environment. Without eval_env, it adds to env_args. "
        "Repeatable.",
        "K=V",
    )
    log_info: Annotated[tuple[str, ...], OneOrMany] = setting(
        (),
        "Log the mean over episodes of info[KEY], as info/KEY. KEY is the last step's value. "
        "KEY:sum, KEY:mean, KEY:max and KEY:min cover the whole episode. Repeatable.",
        "KEY",
    )
    baseline: Policies = setting(
        (),
        "A policy to compare with, as for eval. It plays eval_episodes once, and its line is drawn "
        "in the curve and the report. Repeatable.",
        "POLICY",
    )


class Operation(Settings):
    """The settings of where and how a run is carried out. `resume` may change them."""

    workers: ParallelCount | None = setting(
        None,
        "Processes that step the environments. 1 steps them in the calling process. Default: a "
        "number that fits the cores.",
        "W",
    )
    ray: Text | None = setting(
        None, "Put the workers on a Ray cluster: HOST:PORT, auto, local, or off.", "ADDRESS"
    )
    ray_cpus: Annotated[Number, within(0)] | None = setting(
        None,
        "CPUs that Ray reserves for each worker. Default: 0.01, so that any number of workers "
        "fits.",
        "X",
    )
    device: Device = setting(
        "cpu",
        "Device of the learner: cpu, cuda, cuda:N, mps, or auto for a GPU if there is one.",
        "D",
    )
    checkpoint_every: Duration = setting(60.0, "Time between checkpoints, such as 10m.", "T")
    checkpoint_steps: PositiveCount | None = setting(
        None, "Also write a checkpoint whenever this many environment steps have passed.", "N"
    )
    max_time: Duration | None = setting(
        None, "Save the run and stop within this wall time, such as 23h.", "T"
    )
    on_env_error: Annotated[Literal["stop", "restart"], AnyCase] = setting(
        "stop",
        "What to do when an environment fails: save and stop, or drop its episode and restart it, "
        "as serve does by default.",
        "stop|restart",
    )
    max_env_restarts: Annotated[Count, within(0)] = setting(
        100, "With on_env_error set to restart, stop after this many environment failures.", "N"
    )
    step_timeout: Duration | None = setting(
        None,
        "An environment fails if one step or reset takes longer than this time. Default: no limit.",
        "T",
    )
    verbose: bool | None = setting(
        None, "Print a line of metrics, such as the return, KL and entropy, for each logged update."
    )
    render: bool = setting(False, "Show an episode after each update, in a separate environment.")
    log_interval: PositiveCount | None = setting(
        None, "Print metrics, and render, only every N updates. This implies verbose.", "N"
    )
    tensorboard: bool = setting(False, "Also log the metrics to the run folder's tensorboard/.")
    wandb: Text | None = setting(
        None, "Also log the metrics to this project of Weights & Biases.", "PROJECT"
    )
    mlflow: Text | None = setting(
        None, "Also log the metrics to this experiment of MLflow.", "EXPERIMENT"
    )

    @property
    def cluster(self) -> str | None:
        """The Ray cluster's address, or None if the run does not use Ray."""
        return None if self.ray is None or self.ray.lower() == "off" else self.ray


# Runs that differ only in these settings are repeats of one experiment.
INCIDENTAL = frozenset({"seed", *Operation.model_fields})


class EvalSettings(Settings):
    """The settings of `evaluate` and `surestep eval`."""

    episodes: Annotated[Count, within(1, MAX_EPISODES)] = setting(10, "Episodes to play.", "N")
    seed: Seed = setting(0, "Seed that decides where the episodes start.", "S")
    stochastic: bool = setting(
        False, "Sample actions from the policy. Without it, take the most likely action."
    )
    baseline: Policies = setting(
        (),
        "A policy that plays the same episodes, for comparison: a run, an agent file, "
        "FILE.py:NAME for a controller, or random. Repeatable.",
        "POLICY",
    )
    log_info: Annotated[tuple[str, ...], OneOrMany] = setting(
        (),
        "Show the mean over episodes of info[KEY]. KEY is the last step's value. KEY:sum, "
        "KEY:mean, KEY:max and KEY:min cover the whole episode. Repeatable.",
        "KEY",
    )
    workers: ParallelCount = setting(1, "Processes that play the episodes.", "W")
    device: Device = setting("cpu", "Device on which a large network runs.", "D")
    network: Any = setting(
        None,
        "The function that builds your own network, if the agent was trained with one.",
        "FILE.py:NAME",
    )
    algo: Any = setting(
        None, "The class of your own algorithm, if the agent was trained with one.", "FILE.py:CLASS"
    )
    render: bool = setting(False, "Show the episodes, in a window or as text.")


class CheckSettings(Settings):
    """The settings of `check`, which tries an environment with random actions."""

    steps: PositiveCount = setting(3000, "Environment steps to take, with random actions.", "N")
    max_time: Duration = setting(10.0, "Stop taking steps after this time.", "T")
    seed: Seed = setting(0, "Seed of the episodes and the random actions.", "S")
    envs: ParallelCount | None = setting(
        None, "Environments in the trial of training. Default: as many as train would make.", "E"
    )
    workers: ParallelCount | None = setting(
        None, "Processes that step them. Default: as many as train would use.", "W"
    )
