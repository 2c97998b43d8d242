"""`make_env`."""

from typing import Any

from surestep.envs.recipe import EnvRecipe
from surestep.settings.run import EnvSettings


def make_env(env: Any, *, render_mode: str | None = None, **settings: Any) -> Any:
    """One copy of an environment as `train` makes it: with Atari's preprocessing, for example.

    The keywords are `train`'s for the environment, such as `env_args` and `frame_size`.
    """
    recipe = EnvRecipe.of(EnvSettings(env=env, **settings))
    return recipe.make(render_mode=render_mode) if render_mode else recipe.make()
