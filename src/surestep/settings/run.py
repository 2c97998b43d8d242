"""The settings of a run and of an evaluation, apart from the algorithm's."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from surestep.settings.base import Settings, setting
from surestep.settings.record import untagged
from surestep.settings.values import (
    AnyCase,
    Count,
    Duration,
    Number,
    OneOrMany,
    PositiveCount,
    Seed,
    Text,
    within,
)
from surestep.util.user_code import anchored

MAX_ENVS = 4096
Copies = Annotated[Count, within(1, MAX_ENVS)]


ATARI_STANDARD = {
    "atari_preprocessing": True,
    "frame_size": 84,
    "frame_stack": 4,
    "frame_skip": 4,
    "noop_max": 30,
    "auto_fire": True,
    "life_loss": True,
}


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps(:0)?|cuda(:\d{1,2})?", name):
        raise ValueError("cpu, cuda, cuda:N, mps or auto")
    return name


Device = Annotated[str, AfterValidator(_device), BeforeValidator(lambda x: str(x).strip().lower())]


class EnvSettings(Settings):
    """How to make one copy of the environment. From Python, objects may stand for the names."""

    env: Any = setting(
        None, "A Gymnasium id, module:Id-v0, package.module:callable or file.py:callable.", "ENV"
    )
    env_args: dict[str, Annotated[Any, AfterValidator(untagged)]] = setting(
        {}, "An argument for the environment: a TOML value, else a string. Repeatable.", "K=V"
    )
    wrappers: Annotated[tuple[Any, ...], OneOrMany] = setting(
        (), "A callable that wraps the environment. Repeatable.", "FILE.py:NAME"
    )
    max_episode_steps: PositiveCount | None = setting(
        None, "Truncate episodes at this length. Default: the environment's own limit.", "N"
    )
    atari_preprocessing: bool | None = setting(
        None, "Atari: grey frames, and the next six settings. Default: on."
    )
    frame_size: Annotated[Count, within(8, 210)] | None = setting(
        None, "Atari: a frame's height and width. Default: 84.", "N"
    )
    frame_stack: Annotated[Count, within(1, 16)] | None = setting(
        None, "Atari: frames in an observation. Default: 4.", "N"
    )
    frame_skip: Annotated[Count, within(1, 60)] | None = setting(
        None, "Atari: emulator frames in a step. Default: 4.", "N"
    )
    noop_max: Annotated[Count, within(0, 1000)] | None = setting(
        None, "Atari: a game starts with up to this many idle frames. Default: 30.", "N"
    )
    auto_fire: bool | None = setting(None, "Atari: press FIRE as each life starts. Default: on.")
    life_loss: bool | None = setting(
        None, "Atari: learn as if a lost life ended the game. Scores do not. Default: on."
    )


class Experiment(Settings):
    """What decides a run's result, besides the environment and the algorithm."""

    steps: PositiveCount = setting(
        1_000_000, "The run's total, rounded down to a multiple of envs.", "N"
    )
    seed: Seed = setting(0, "The source of all randomness.", "S")
    envs: Copies | None = setting(
        None,
        "Copies of the environment. Default: 16; 1 for a replay learner or an instance; "
        "a VectorEnv's own.",
        "E",
    )
    network: Annotated[Any, AfterValidator(anchored)] = setting(
        None, "A function of the observation space that returns your own module.", "FILE.py:NAME"
    )
    init: Any = setting(None, "Start from this run's or agent file's weights.", "RUN")
    fast: bool = setting(True, "Use the tuned path. Without it, plain PyTorch autograd.")
    eval_every: PositiveCount | None = setting(
        None, "Evaluate every N steps and at the end; log eval_return and keep best.zip.", "N"
    )
    eval_episodes: Annotated[Count, within(1, 1_000_000)] = setting(
        10, "Episodes in each of those evaluations.", "N"
    )
    log_info: Annotated[tuple[str, ...], OneOrMany] = setting(
        (), "Log the mean of info[KEY] at episode ends as info/KEY. Repeatable.", "KEY"
    )


class Operation(Settings):
    """Where and how a run is carried out. `resume` may change these."""

    workers: Copies | None = setting(
        None,
        "Processes that step environments; 1 is the calling process. Default: fits the cores.",
        "W",
    )
    ray: Text | None = setting(
        None, "Put the workers on a Ray cluster: HOST:PORT, auto, local, or off.", "ADDRESS"
    )
    ray_cpus: Annotated[Number, within(0)] | None = setting(
        None, "CPUs that Ray reserves for each worker. Default: 0.01, so that any fit.", "X"
    )
    device: Device = setting(
        "cpu", "Where the learner runs: cpu, cuda, cuda:N, mps, or auto for a GPU if any.", "D"
    )
    checkpoint_every: Duration = setting(60.0, "Time between checkpoints, such as 10m.", "T")
    checkpoint_steps: PositiveCount | None = setting(
        None, "Also save whenever this many steps have passed.", "N"
    )
    max_time: Duration | None = setting(None, "Save and stop within this time, such as 23h.", "T")
    on_env_error: Annotated[Literal["stop", "restart"], AnyCase] = setting(
        "stop",
        "When an environment fails: save and stop, or drop its episode and go on (as serve does).",
        "stop|restart",
    )
    max_env_restarts: Annotated[Count, within(0)] = setting(
        100, "With restart, stop after this many failures.", "N"
    )
    step_timeout: Duration | None = setting(
        None, "A step or reset that takes longer is a failure. Default: no limit.", "T"
    )
    verbose: bool | None = setting(
        None, "Print each row of metrics, such as return, KL and entropy."
    )
    render: bool = setting(False, "Show an episode after each update, on a copy of its own.")
    log_interval: PositiveCount | None = setting(
        None, "Print, and render, only every N updates. It implies verbose.", "N"
    )
    tensorboard: bool = setting(False, "Also log the metrics to the run folder's tensorboard/.")

    @property
    def cluster(self) -> str | None:
        return None if self.ray is None or self.ray.lower() == "off" else self.ray


# Runs that differ only in these are repeats of one experiment.
INCIDENTAL = frozenset({"seed", *Operation.model_fields})


class EvalSettings(Settings):
    episodes: Annotated[Count, within(1, 1_000_000)] = setting(10, "Episodes to play.", "N")
    seed: Seed = setting(0, "Decides where the episodes start.", "S")
    stochastic: bool = setting(False, "Sample actions. Without it, take the most likely one.")
    workers: Copies = setting(1, "Processes that share the episodes.", "W")
    device: Device = setting("cpu", "Where a large network runs.", "D")
    network: Any = setting(None, "The agent's own network, if it has one.", "FILE.py:NAME")
    algo: Any = setting(None, "The agent's own algorithm, if it has one.", "FILE.py:CLASS")
    render: bool = setting(False, "Show the episodes, in a window or as text.")


class CheckSettings(Settings):
    steps: PositiveCount = setting(3000, "Random steps to take.", "N")
    max_time: Duration = setting(10.0, "Take fewer, if they last longer than this.", "T")
    seed: Seed = setting(0, "Decides the episodes and the actions.", "S")
