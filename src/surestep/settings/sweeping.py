"""The settings of a sweep, and the parser of its search space."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from surestep.errors import InputError, brief, nearest
from surestep.settings import stable_baselines
from surestep.settings.base import (
    Count,
    Settings,
    normalized_name,
    parse_count,
    parse_number,
    setting,
    within,
)
from surestep.settings.files import lost_object, typed_argument, written
from surestep.settings.run import INCIDENTAL

MAX_RUNS = 10_000
ENV_ARG = "env_args."
_ENV_ARG_SPELLINGS = ("envarg", "envargs")


class SweepSettings(Settings):
    """The settings that `sweep` has beyond those of `train`."""

    seeds: Annotated[Count, within(1, 1000)] = setting(
        3, "Runs of each combination of settings, with consecutive seeds from --seed on.", "N"
    )
    vary: Any = setting(
        (),
        "A setting to vary, and its values. Write env-arg.NAME for an argument of the "
        "environment. With --tune, K=LOW..HIGH gives a range. Repeatable.",
        "K=A,B",
    )
    tune: Annotated[Count, within(1, MAX_RUNS)] | None = setting(
        None,
        "Let Optuna choose this many combinations of settings, and stop poor ones early.",
        "TRIALS",
    )
    jobs: Annotated[Count, within(1, 1024)] | None = setting(
        None,
        "Runs that train at the same time. Default: a number that fits the cores, or the cluster.",
        "J",
    )


@dataclass(frozen=True)
class Range:
    """An interval from which the tuner draws values. They are integers if both ends are."""

    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        """Whether the interval is wide enough to be searched on a logarithmic scale."""
        return self.low > 0 and self.high >= 5 * self.low


SearchSpace = dict[str, list[Any] | Range]


def search_space(vary: Any, known: Iterable[str]) -> SearchSpace:
    """Return the search space that `vary` describes, given the `known` names of settings.

    `vary` is one or more texts "K=A,B", or a dict whose values are lists or texts "LOW..HIGH".
    """
    if isinstance(vary, Mapping):
        pairs = list(vary.items())
    else:
        pairs = list(map(_split_key, vary if isinstance(vary, list | tuple) else [vary]))
    space: SearchSpace = {}
    for key, values in pairs:
        name = _setting_name(str(key), list(known))
        if name in space:
            raise InputError(f"{name} is varied twice. Give all its values at once.")
        space[name] = _parse_values(name, values)
    return space


def settings_at(choice: dict[str, Any]) -> dict[str, Any]:
    """Return a point of the search space as settings, with its env_args gathered in one dict."""
    settings = {name: value for name, value in choice.items() if not name.startswith(ENV_ARG)}
    arguments = {key.removeprefix(ENV_ARG): choice[key] for key in choice if key not in settings}
    return settings | ({"env_args": arguments} if arguments else {})


def _split_key(text: Any) -> tuple[str, str]:
    """Split "K=A,B" into the key and the text of its values."""
    key, equals, values = str(text).partition("=")
    if not (equals and key.strip()):
        raise InputError(f"Write vary as KEY=A,B, such as gamma=0.9,0.99; got {brief(text)}.")
    return key.strip(), values


def _setting_name(key: str, known: list[str]) -> str:
    """Return the name of the setting that a typed key means, or "env_args.NAME"."""
    prefix, _, argument = key.partition(".")
    if normalized_name(prefix) in _ENV_ARG_SPELLINGS:
        if not argument:
            raise InputError("To vary an argument of the environment, write env-arg.NAME=A,B.")
        return ENV_ARG + argument
    name = next((name for name in known if normalized_name(name) == normalized_name(key)), None)
    if name is None:
        if theirs := stable_baselines.hint_for(key.replace("-", "_"), known):
            raise InputError(f"There is no setting {brief(key)} to vary. {theirs}")
        hint = nearest(key, known) or f" For the environment's own, write env-arg.{key}."
        raise InputError(f"There is no setting {brief(key)} to vary.{hint}")
    if name in INCIDENTAL:
        why = "Use --seeds." if name == "seed" else "It does not change a result."
        raise InputError(f"{name} cannot be varied. {why}")
    return name


def _parse_values(name: str, given: Any) -> list[Any] | Range:
    """Return the list or the range of values that the user gave for one setting."""
    if isinstance(given, str):
        if ends := re.fullmatch(
            r"\s*([-+\d.e_]*\d[km]?)\s*\.\.\s*([-+\d.e_]+[km]?)\s*", given, re.IGNORECASE
        ):
            return _parse_range(name, ends[1], ends[2])
        # A comma within brackets belongs to a list, as in hidden=[64,64],[128,128].
        given = [value.strip() for value in re.split(r",(?![^\[({]*[\])}])", given)]
        if not all(given):
            raise InputError(f"{name} has an empty value. Write {name}=A,B.")
        given = list(map(typed_argument, given))
    if not isinstance(given, Iterable) or not (values := list(given)):
        raise InputError(f"{name} needs a list of values to vary; got {brief(given)}.")
    objects = [repr(value) for value in written(values) if lost_object(value)]
    if len(set(objects)) < len(objects):
        raise InputError(f"Two values of {name} are Python objects of one name. Name them apart.")
    return values


def _parse_range(name: str, *ends: str) -> Range:
    try:
        low, high = (parse_number(x) if re.search("[.e]", x) else parse_count(x) for x in ends)
    except ValueError:
        low = high = 0
    if not low < high:
        raise InputError(f"{name} needs a range from low to high; got {'..'.join(ends)}.")
    return Range(low, high)
