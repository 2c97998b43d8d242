"""The settings of `serve`, and those of `train` that it cannot use."""

import itertools
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from surestep.errors import InputError, log
from surestep.settings.base import Settings, setting
from surestep.settings.run import Copies, EnvSettings, EvalSettings
from surestep.settings.values import Count, Duration, PositiveCount, Text, within

DEFAULT_ADDRESS = "127.0.0.1:7433"
_SHELL_SYNTAX = re.compile(r"(^|\s)(\|\|?|&&?|;|\d?>>?\S*|<\S*)(\s|$)|^\w+=")
_QUOTED = re.compile(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""")
_DOTTED_PATH = re.compile(r"(?<![^\s;|&(<])\.\.?/[\w./+-]+(?![^\s;|&)<>])")
# What a simulator that owns its loop decides for itself.
UNUSED = (
    *EnvSettings.model_fields,
    *("envs", "workers", "ray", "ray_cpus", "render", "eval_every", "eval_episodes"),
)


def _command(value: Any) -> str:
    """With the files that it names made absolute, since each copy runs in a folder of its own."""
    text = shlex.join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    if not words or "\0" in text:
        raise ValueError("a command, with its quotes closed")
    if _SHELL_SYNTAX.search(_QUOTED.sub("x", text.strip())):
        raise ValueError("a program and its arguments; for a shell's syntax, write sh -c '...'")
    is_shell = Path(words[0]).name in ("sh", "bash")
    for place, (before, word) in enumerate(itertools.pairwise(["", *words])):
        if is_shell and before.startswith("-") and before.endswith("c"):
            words[place] = _DOTTED_PATH.sub(lambda path: shlex.quote(_anchored(path[0])), word)
        elif before != "-m":  # a module of Python's
            words[place] = _anchored(word)
    return shlex.join(words)


def _anchored(word: str) -> str:
    option, equals, rest = word.partition("=")
    if equals and option.startswith("-"):
        return f"{option}={_anchored(rest)}"
    path = os.path.expanduser(word)
    is_path = os.path.isfile(path) or ("/" in word and os.path.isdir(path))
    return os.path.abspath(path) if is_path else word


def _address(text: str) -> str:
    path = text.removeprefix("unix:")
    is_file = path != text or ("/" in text and "://" not in text)
    if not is_file or path.startswith("@"):
        return text
    return f"unix:{os.path.abspath(os.path.expanduser(path))}"


# Where serving's defaults differ from training's.
SERVED_DEFAULTS = {"on_env_error": "restart"}


class Serving(Settings):
    """`resume` may change these."""

    listen: Annotated[Text, AfterValidator(_address)] | None = setting(
        None,
        f"HOST:PORT, a port, or unix:PATH. Default: {DEFAULT_ADDRESS}; private with --launch.",
        "ADDR",
    )
    launch: Annotated[str, BeforeValidator(_command)] | None = setting(
        None, "A command that starts one simulator, or off.", "CMD"
    )
    copies: Copies | None = setting(None, "How many simulators to launch. Default: 1.", "N")
    token_file: Annotated[Text, AfterValidator(_anchored)] | None = setting(
        None, "A file with the token that clients must give. Default: SURESTEP_TOKEN.", "FILE"
    )
    max_clients: Annotated[Count, within(1, 65_536)] = setting(
        1000, "Connections at one time.", "N"
    )
    hello_timeout: Duration = setting(10.0, "The time from connecting to saying hello.", "T")

    @model_validator(mode="before")
    @classmethod
    def _without_a_launch_that_is_off(cls, values: dict[str, Any]) -> dict[str, Any]:
        return (
            values | {"launch": None, "copies": None} if values.get("launch") == "off" else values
        )

    @property
    def label(self) -> str:
        """The name of the program, or of its Python script."""
        program, *words = shlex.split(self.launch or "simulators")
        return Path(next((word for word in words if word.endswith(".py")), program)).name


class Acting(Settings):
    """Of `serve --policy`."""

    policy: Any = setting(
        None, "Act with this run's or agent file's policies; do not learn.", "RUN"
    )
    episodes: Annotated[Count, within(1, 1_000_000)] | None = setting(
        None, "With --policy: evaluate each policy on this many episodes, and exit.", "N"
    )
    stochastic: bool = EvalSettings.model_fields["stochastic"]  # type: ignore[assignment]
    max_episode_steps: PositiveCount | None = setting(
        None, "With --episodes: count only this many steps of an episode. Default: 10,000.", "N"
    )


def for_serving(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in UNUSED}


def without_the_unused(typed: Collection[str], values: dict[str, Any]) -> dict[str, Any]:
    """A file or preset that `train` shares may hold them."""
    unused = [name for name in UNUSED if values.get(name)]
    for name in unused:
        if name in typed and name not in ("envs", "workers"):
            hint = " To evaluate: serve --policy RUN --episodes N." * name.startswith("eval")
            raise InputError(f"serve has no {name}: its simulators own their loop.{hint}")
    if unused:
        log.warning(f"serve has no use for {', '.join(unused)}. --copies counts its simulators.")
    return for_serving(values)
