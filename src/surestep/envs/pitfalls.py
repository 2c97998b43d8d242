"""Notices about an environment that keeps Gymnasium's contract, and yet would mislead training.

`check` and `train` both give them, since both run a collector.
"""

import builtins
import copy
import io
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from surestep.envs import contract
from surestep.envs.record import layers_of
from surestep.errors import brief
from surestep.spaces import MASK_KEYS, Spaces
from surestep.util.notices import notify

_MASK_NAME = re.compile(
    r"(get_)?((action_?)?masks?|(legal|valid|avail|available|allowed)_(actions?|moves)(_masks?)?)"
)
_MASK_ATTRIBUTES = "action_mask", "get_action_mask", "get_action_masks", "valid_action_mask"
WrittenFiles = dict[str, set[int]]  # by path, the numbers of the environments that write it


def notify_of_wrappers(env: Any, label: str) -> None:
    """Name the wrappers that keep statistics, which no agent file or checkpoint holds."""
    for name in (base.__name__ for layer in layers_of(env) for base in type(layer).__mro__):
        if name == "NormalizeObservation":
            notify(
                "wrapper with statistics",
                f"{label} is behind {name}, whose statistics are not saved. So evaluation, "
                "predict and export would give the policy other numbers than training does. Leave "
                "it out: surestep standardises observations itself, and saves the statistics.",
            )
        elif name == "NormalizeReward":
            notify(
                "wrapper with statistics",
                f"{label} is behind {name}, so reported returns are in a unit that drifts, and is "
                "not saved. Leave it out: surestep scales rewards itself.",
            )


def notify_of_unused_masks(env: Any, info: Any, spaces: Spaces, label: str) -> None:
    """Name whatever looks like an action mask, and is not taken for one."""
    if info is None:  # it was restored, and has not been reset
        return
    space, keys = spaces.observations.space, list(info) if isinstance(info, Mapping) else []
    has_method = contract.attribute(env, "action_masks") is not None
    has_mask = has_method or bool(contract.mask_key(info))
    if not spaces.actions.options:
        if has_mask:
            notify("unused mask", f"{label} gives an action mask, but has no discrete actions.")
        return
    if has_mask or spaces.mask_columns:
        return
    places = [f"info[{key!r}]" for key in keys if _MASK_NAME.fullmatch(str(key))]
    own = space.spaces if isinstance(space, gym.spaces.Dict) else ()
    places += [f"observation[{key!r}]" for key in own if _MASK_NAME.fullmatch(str(key))]
    places += [name for name in _MASK_ATTRIBUTES if contract.attribute(env, name) is not None]
    if places:
        notify(
            "unused mask",
            f"{label}'s {places[0]} is not used as an action mask. A mask has a 0 or 1 for each of "
            f"the {spaces.actions.options} options, in info[{MASK_KEYS[0]!r}], under that key of "
            "the observation, or from a method action_masks().",
        )


class ActionSpaceWatch:
    """Notices when an environment replaces or changes its action space after it was made."""

    def __init__(self, env: Any, label: str) -> None:
        self._label, self._calls, self._first = label, 0, copy.deepcopy(env.action_space)

    def look(self, envs: Sequence[Any]) -> None:
        """Compare the spaces with the first one. That is slow, so it thins out over a run."""
        self._calls += 1
        is_due = self._calls.bit_count() == 1 or self._calls % 64 == 0
        if is_due and any(env.action_space != self._first for env in envs):
            notify(
                "changing space",
                f"{self._label} changes its action_space as it runs. Only the first one counts, "
                f"which is {brief(self._first)}. Rule out discrete actions by an action mask, and "
                "scale continuous ones within step.",
            )


@contextmanager
def noting_written_files(envs: dict[int, Any]) -> Iterator[WrittenFiles]:
    """Yield a table of the files that environments overwrite from Python within the block.

    `envs` holds the environments by their number. Appending, as to a log, is left out.
    """
    written, python_open = WrittenFiles(), builtins.open

    def open_and_note(file: Any, mode: Any = "r", *rest: Any, **keywords: Any) -> Any:
        if isinstance(file, str | os.PathLike) and "w" in str(mode):
            path, number = os.path.abspath(file), _number_of_caller(envs)
            if number is not None and not path.startswith(("/dev/", "/proc/")):
                written.setdefault(path, set()).add(number)
        return python_open(file, mode, *rest, **keywords)

    with ExitStack() as stack:
        for module in (builtins, io):
            stack.callback(setattr, module, "open", module.open)
            vars(module)["open"] = open_and_note
        yield written


def _number_of_caller(envs: dict[int, Any]) -> int | None:
    """Return the number of the environment whose method is running in this thread, if any."""
    numbers, frame = {id(env): number for number, env in envs.items()}, sys._getframe()
    while (frame := frame.f_back) is not None:  # type: ignore[assignment]
        if frame.f_code.co_name in ("step", "reset") and id(frame.f_locals.get("self")) in numbers:
            return numbers[id(frame.f_locals["self"])]
    return None


def notify_of_shared_files(tables: Sequence[WrittenFiles], label: str) -> None:
    """Name the first file that several environments write, in one process or in several."""
    for path in sorted({path for table in tables for path in table}):
        if len(set().union(*(table.get(path, ()) for table in tables))) > 1:
            return notify(
                "shared file",
                f"Several environments of {label} write the same file, {path}. If they read it "
                "too, they get each other's values. Give each its own: a parameter env_index of "
                "your class receives its number. Or pass --envs 1.",
            )
