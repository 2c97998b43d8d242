"""`check`."""

from typing import Any

from surestep.checking import Checkup, examine
from surestep.envs.recipe import EnvRecipe
from surestep.machine import one_thread, usable_cores
from surestep.settings.base import unknown_setting
from surestep.settings.plan import merge, pick, setting_names
from surestep.settings.run import CheckSettings, EnvSettings


def check(env: Any, **settings: Any) -> Checkup:
    """Try an environment with random actions. Every flag of `surestep check` is a keyword.

    The result has `passed`, the `findings`, and the `envs` and `workers` to use.
    """
    given, known = merge({"env": env}, settings), setting_names(EnvSettings, CheckSettings)
    for name in given.keys() - known:
        raise unknown_setting(name, known)
    options, recipe = pick(CheckSettings, given), EnvRecipe.of(pick(EnvSettings, given))
    with recipe.reserved(), one_thread():
        return examine(recipe, options.steps, options.max_time, options.seed, usable_cores())
