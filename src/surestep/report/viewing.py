"""Showing evaluation episodes: in a window, as text, or in a video file."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from surestep.envs.recipe import EnvRecipe
from surestep.errors import EnvError, InputError, missing_extra, summary
from surestep.storage.atomic import writing

VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")


def make_rendering(recipe: EnvRecipe, modes: tuple[str, ...]) -> gym.Env:
    """A copy in the first of these render modes that the environment has."""
    env = recipe.make()
    if env.render_mode in modes:
        return env
    offered = [mode for mode in modes if mode in env.metadata.get("render_modes", ())]
    recipe.release(env)
    if not offered or recipe.is_instance:
        raise InputError(f"{recipe.label} must have render_mode {' or '.join(modes)} for this.")
    return recipe.make(render_mode=offered[0])


def show_as_text(env: gym.Env) -> None:
    if env.render_mode == "ansi":  # in a window, an environment draws itself
        print(_frame(env), file=sys.stderr)


def check_video_path(path: Path) -> None:
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        raise InputError(f"The video's name must end in {', '.join(VIDEO_SUFFIXES)}; got {path}.")
    if not all(map(importlib.util.find_spec, ("imageio", "imageio_ffmpeg"))):
        raise missing_extra("A video", "video")


@contextmanager
def filming(env: gym.Env, path: Path) -> Iterator[Callable[[], None]]:
    """Gives the function that adds the environment's present picture to the video."""
    import imageio.v2 as imageio

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        fps = env.metadata.get("render_fps") or 30
        writer: Any = imageio.get_writer(path, fps=fps, macro_block_size=2)
        with writer:
            yield lambda: writer.append_data(_frame(env))


def _frame(env: gym.Env) -> Any:
    try:
        return env.render()
    except gym.error.DependencyNotInstalled as error:
        raise InputError(f"Rendering needs another package: {error}") from None
    except Exception as error:
        raise EnvError(f"Rendering raised {summary(error)}").caused_by(error) from error
