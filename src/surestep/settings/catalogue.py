"""The built-in algorithms by name, and finding a user's own."""

from typing import Any

from surestep.errors import InputError, brief, nearest
from surestep.settings.algorithms import NPG, PPO, TRPO, Algorithm
from surestep.settings.objects import refuse_if_lost
from surestep.settings.replay import DDPG, NAF, RACER, VRACER
from surestep.user_code import load_callable

ALGORITHMS: dict[str, type[Algorithm]] = {
    each.name: each for each in (TRPO, NPG, PPO, VRACER, RACER, DDPG, NAF)
}


def is_built_in(algorithm: type[Algorithm]) -> bool:
    return algorithm in ALGORITHMS.values()


def algorithm_class(algo: Any) -> type[Algorithm]:
    """Of a built-in name, of file.py:Class (which runs that file), of a class or its instance."""
    refuse_if_lost("algo", algo)
    if isinstance(algo, str) and ":" not in algo and not algo.endswith(".py"):
        return built_in_algorithm(algo)
    found = load_callable(algo) if isinstance(algo, str) else algo
    found = type(found) if isinstance(found, Algorithm) else found
    if not (isinstance(found, type) and issubclass(found, Algorithm) and hasattr(found, "name")):
        raise InputError(
            f"algo must be one of {', '.join(ALGORITHMS)}, or a subclass of surestep.Algorithm "
            f"that names its `learner`; got {brief(algo)}."
        )
    return found


def built_in_algorithm(name: object) -> type[Algorithm]:
    key = str(name).strip().lower()
    if key not in ALGORITHMS:
        hint = nearest(key, ALGORITHMS) or f" Choose from: {', '.join(ALGORITHMS)}."
        raise InputError(f"There is no algorithm {brief(name)}.{hint}")
    return ALGORITHMS[key]
