"""Showing episodes: in a window, as text, or in a video file."""

import importlib.util
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from surestep.agent import Agents, agent_of
from surestep.envs.contract import is_vector
from surestep.envs.factory import EnvFactory
from surestep.envs.multi_agent import groups_of
from surestep.errors import EnvError, InputError, missing_extra, summary
from surestep.reporting import Observer
from surestep.rollout.evaluation import EvaluationRequest, play_episodes
from surestep.rollout.grouped_actor import actor_for
from surestep.storage.atomic import writing
from surestep.storage.run_folder import MetricsRow
from surestep.util.stopping import Stopper

VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")
WATCHING_MODES = ("human", "ansi")


def make_rendering(env_factory: EnvFactory, modes: tuple[str, ...], index: int = 0) -> gym.Env:
    """Make an environment in the first of these render modes that it has."""
    env = env_factory.make(index)
    if is_vector(env):
        env_factory.release(env)
        raise InputError("Rendering or a video needs one environment, not a batched simulator.")
    if env.render_mode in modes:
        return env
    offered = [mode for mode in modes if mode in env.metadata.get("render_modes", ())]
    env_factory.release(env)
    if not offered or env_factory.is_instance:
        as_text = "ansi" in env.metadata.get("render_modes", ()) and "ansi" not in modes
        hint = " --render shows it as text." if as_text else ""
        raise InputError(
            f"{env_factory.label} must have render_mode {' or '.join(modes)} for this.{hint}"
        )
    return env_factory.make(index, render_mode=offered[0])


def show_as_text(env: gym.Env, _steps: int) -> None:
    """Print the present frame of an environment that renders as text."""
    if env.render_mode == "ansi":  # in a window, an environment draws itself
        print(_frame(env), file=sys.stderr)
        if sys.stderr.isatty() and (fps := env.metadata.get("render_fps")):
            time.sleep(1 / fps)  # someone is watching


class EpisodeRenderer(Observer):
    """Shows an episode of the exploring policy after every `interval` updates, for `--render`."""

    def __init__(
        self, env_factory: EnvFactory, index: int, agents: Agents, interval: int, stopper: Stopper
    ) -> None:
        self._env_factory, self._agents = env_factory, agents
        self._interval, self._stopper = interval, stopper
        self._env = make_rendering(env_factory, WATCHING_MODES, index)

    def on_row(self, row: MetricsRow) -> None:
        agent = agent_of(row, self._agents)
        number, is_last_policy = agent.learner.updates, agent is [*self._agents.values()][-1]
        if number % self._interval == 0 and is_last_policy:
            actors = {name: each.actor() for name, each in self._agents.items()}
            actor = actor_for(groups_of(self._env, self._env_factory.label), actors)
            episodes = range(number, number + 1)
            request = EvaluationRequest(actor, episodes, agent.seed, True, agent.curriculum_level)
            with self._stopper.interruptible():
                play_episodes(
                    self._env, request, self._env_factory, partial(show_as_text, self._env)
                )

    def close(self) -> None:
        self._env_factory.release(self._env)


def check_video_path(path: Path) -> None:
    """Raise unless a video of this name can be written here."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise InputError(f"The video's name must end in {', '.join(VIDEO_SUFFIXES)}; got {path}.")
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("A video", "video")
    try:
        importlib.import_module("imageio_ffmpeg").get_ffmpeg_version()
    except (OSError, RuntimeError, subprocess.SubprocessError):
        raise InputError(
            "A video needs the encoder ffmpeg, and none runs here. Install it, or correct "
            "IMAGEIO_FFMPEG_EXE."
        ) from None


@contextmanager
def filming(env: gym.Env, path: Path) -> Iterator[Callable[[int], None]]:
    """Open a video, and yield the function that adds the frame after each step."""
    import imageio.v2 as imageio

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        fps = env.metadata.get("render_fps") or 30
        writer: Any = imageio.get_writer(path, fps=fps, macro_block_size=2)
        with writer:
            yield lambda steps: writer.append_data(_frame(env)) if steps else None


def _frame(env: gym.Env) -> Any:
    try:
        return env.render()
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"Rendering needs another package: {error}") from None
    except Exception as error:
        raise EnvError(f"Rendering raised {summary(error)}").caused_by(error) from error
