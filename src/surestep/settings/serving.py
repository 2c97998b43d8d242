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
from surestep.settings.base import Count, Duration, PositiveCount, Settings, Text, setting, within
from surestep.settings.run import EnvSettings, EvalSettings, ParallelCount

DEFAULT_ADDRESS = "127.0.0.1:7433"
_SHELL_SYNTAX = re.compile(r"(^|\s)(\|\|?|&&?|;|\d?>>?\S*|<\S*)(\s|$)|^\w+=")
_QUOTED = re.compile(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""")
_DOTTED_PATH = re.compile(r"(?<![^\s;|&(<])\.\.?/[\w./+-]+(?![^\s;|&)<>])")
# The defaults in which `serve` differs from `train`.
SERVED_DEFAULTS = {"on_env_error": "restart"}
# The settings of `train` that do not apply, because a simulator runs its own loop.
UNUSED = (
    *EnvSettings.model_fields,
    *("envs", "workers", "ray", "ray_cpus", "render", "eval_every", "eval_episodes"),
    *("steps_per_env", "eval_env", "eval_env_args", "baseline"),
    *("demonstrations", "demonstration_steps", "observation_columns", "action_columns"),
)


def _parse_command(value: Any) -> str:
    """Return a launch command as one string, with the paths in it made absolute.

    Relative paths would break, because each simulator runs in a folder of its own.
    """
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
    for index, (before, word) in enumerate(itertools.pairwise(["", *words])):
        if is_shell and before.startswith("-") and before.endswith("c"):
            words[index] = _DOTTED_PATH.sub(
                lambda path: shlex.quote(_absolute_if_path(path[0])), word
            )
        elif before != "-m":  # the word after -m names a Python module, and not a file
            words[index] = _absolute_if_path(word)
    return shlex.join(words)


def _absolute_if_path(word: str) -> str:
    """Make a word, or the value in --option=value, absolute if it names an existing path."""
    option, equals, rest = word.partition("=")
    if equals and option.startswith("-"):
        return f"{option}={_absolute_if_path(rest)}"
    path = os.path.expanduser(word)
    is_path = os.path.isfile(path) or ("/" in word and os.path.isdir(path))
    return os.path.abspath(path) if is_path else word


def _absolute_address(text: str) -> str:
    """Return an address with the path of a Unix socket's file made absolute."""
    path = text.removeprefix("unix:")
    is_file = path != text or ("/" in text and "://" not in text)
    if not is_file or path.startswith("@"):
        return text
    return f"unix:{os.path.abspath(os.path.expanduser(path))}"


class Serving(Settings):
    """The settings of the server and the simulators that it launches. `resume` may change them."""

    listen: Annotated[Text, AfterValidator(_absolute_address)] | None = setting(
        None,
        "Address on which to wait for simulators: HOST:PORT, a port, or unix:PATH. Default: "
        f"{DEFAULT_ADDRESS}, or a private address with --launch.",
        "ADDR",
    )
    launch: Annotated[str, BeforeValidator(_parse_command)] | None = setting(
        None, "Command that starts one simulator, or off to launch none.", "CMD"
    )
    copies: ParallelCount | None = setting(
        None, "Number of simulators that --launch starts. Default: 1.", "N"
    )
    policy_config: Any = setting(
        {},
        "Settings of the algorithm for one named policy. A file that names an algo, as one of "
        "smarties does, takes the place of the run's file, but not of its flags or limits. Any "
        "other adds to the run's settings. Repeatable.",
        "NAME=FILE",
    )
    token_file: Annotated[Text, AfterValidator(_absolute_if_path)] | None = setting(
        None,
        "File with the token that clients must present. Default: the environment variable "
        "SURESTEP_TOKEN holds the token.",
        "FILE",
    )
    max_clients: Annotated[Count, within(1, 65_536)] = setting(
        1000, "Largest number of clients that may be connected at one time.", "N"
    )
    hello_timeout: Duration = setting(
        10.0, "Time within which a client that has connected must send its hello message.", "T"
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_launch_if_off(cls, values: dict[str, Any]) -> dict[str, Any]:
        if values.get("launch") == "off":
            return values | {"launch": None, "copies": None}
        return values

    @property
    def label(self) -> str:
        """The name of the launched program, or of its Python script."""
        program, *words = shlex.split(self.launch or "simulators")
        return Path(next((word for word in words if word.endswith(".py")), program)).name


class Acting(Settings):
    """The settings of `serve --policy`, which acts with a trained agent and does not learn."""

    policy: Any = setting(
        None, "Act with the policies of this run folder or agent file, without learning.", "RUN"
    )
    episodes: Annotated[Count, within(1, 1_000_000)] | None = setting(
        None, "With --policy: evaluate each policy on this many episodes, and exit.", "N"
    )
    stochastic: bool = EvalSettings.model_fields["stochastic"]  # type: ignore[assignment]
    max_episode_steps: PositiveCount | None = setting(
        None, "With --episodes: count only this many steps of an episode. Default: 10,000.", "N"
    )


def for_serving(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings without those that `serve` cannot use."""
    return {name: value for name, value in values.items() if name not in UNUSED}


def drop_unused_by_serve(typed: Collection[str], values: dict[str, Any]) -> dict[str, Any]:
    """Return `for_serving(values)`, after telling the user about the settings that it drops.

    Such a setting is an error if it is in `typed`, the names that the user gave directly. It gets
    only a warning if it is `envs` or `workers`, or if it comes from a file or preset, which `train`
    may share.
    """
    unused = [name for name in UNUSED if values.get(name)]
    for name in unused:
        if name in typed and name not in ("envs", "workers"):
            is_eval = name.startswith("eval")
            hint = " To evaluate: serve --policy RUN --episodes N." if is_eval else ""
            raise InputError(f"serve has no {name}: its simulators own their loop.{hint}")
    if unused:
        log.warning(f"serve has no use for {', '.join(unused)}. --copies counts its simulators.")
    return for_serving(values)
