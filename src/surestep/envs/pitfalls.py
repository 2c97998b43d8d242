"""Notices about an environment that keeps Gymnasium's contract, and yet would mislead training.

`check` and `train` both give them, since both run a collector.
"""

import builtins
import copy
import io
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from surestep.envs import contract
from surestep.envs.multi_agent import MultiAgentEnv
from surestep.envs.record import layers_of, remote_wrappers
from surestep.errors import brief
from surestep.spaces import MASK_KEYS, Spaces
from surestep.spaces.tree import name_of
from surestep.util.intercepting import intercepting
from surestep.util.notices import notify

_MASK_NAME = re.compile(
    r"(get_)?(((in)?valid_|(il)?legal_)?actions?_?masks?"
    r"|(legal|valid|avail|available|allowed)_(actions?|moves)(_masks?)?)"
)
WrittenFiles = dict[str, set[int]]  # by path, the numbers of the environments that write it


def notify_of_wrappers(env: Any, label: str) -> None:
    """Name the wrappers that keep statistics, which no agent file or checkpoint holds."""
    layers = list(layers_of(env))
    names = [base.__name__ for layer in layers for base in type(layer).__mro__]
    for name in (*names, *remote_wrappers(layers[-1])):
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
    has_method = contract.attribute(env, "action_masks") is not None
    has_mask = has_method or bool(contract.mask_key(info))
    if not spaces.actions.options:
        if has_mask:
            notify("unused mask", f"{label} gives an action mask, but has no discrete actions.")
        return
    if has_mask or spaces.mask_columns:
        return
    options, entries = spaces.actions.options, info.items() if isinstance(info, Mapping) else ()
    places = [f"info[{key!r}]" for key, x in entries if _is_like_a_mask(key, x, options)]
    places += [
        f"observation[{name_of(leaf.path)!r}]"
        for leaf in spaces.observations.leaves
        if leaf.path and _is_like_a_mask(leaf.path[-1], leaf, options)
    ]
    places += [x for layer in layers_of(env) for x in dir(layer) if _MASK_NAME.fullmatch(x)]
    if places:
        notify(
            "unused mask",
            f"{label}'s {places[0]} is not used as an action mask. A mask has a 0 or 1 for each of "
            f"the {options} options, in info[{MASK_KEYS[0]!r}], under that key of "
            "the observation, or from a method action_masks().",
        )


def _is_like_a_mask(name: Any, value: Any, options: int) -> bool:
    if name in ("mask", "masks"):  # that of a padded sequence has another length
        return options in getattr(value, "shape", [len(value)] if isinstance(value, list) else [])
    return bool(_MASK_NAME.fullmatch(str(name)))


class ActionSpaceWatch:
    """Notices when an environment replaces or changes its action space after it was made."""

    def __init__(self, env: Any, label: str) -> None:
        self._label, self._calls, self._first = label, 0, copy.deepcopy(_action_space_of(env))

    def look(self, envs: Sequence[Any]) -> None:
        """Compare the spaces with the first one. That is slow, so it thins out over a run."""
        self._calls += 1
        is_due = self._calls.bit_count() == 1 or self._calls % 64 == 0
        if is_due and any(_action_space_of(env) != self._first for env in envs):
            notify(
                "changing space",
                f"{self._label} changes its action_space as it runs. Only the first one counts, "
                f"which is {brief(self._first)}. Rule out discrete actions by an action mask, and "
                "scale continuous ones within step.",
            )


def _action_space_of(env: Any) -> Any:
    if isinstance(core := env.unwrapped, MultiAgentEnv):
        return {name: core.parallel.action_space(name) for name in core.names}
    return env.action_space


class FileWatch:
    """Notes the files that environments overwrite from Python. Appending, as to a log, is fine."""

    def __init__(self) -> None:
        self.written = WrittenFiles()

    def making(self, number: int) -> AbstractContextManager[None]:
        """Watch the block in which the environment of that number is made."""
        return self._watching({}, number)

    def stepping(self, envs: Iterable[tuple[int, Any]]) -> AbstractContextManager[None]:
        """Watch a block in which these environments, each with its number, step and reset."""
        return self._watching({id(env): number for number, env in envs}, None)

    @contextmanager
    def _watching(self, numbers: dict[int, int], otherwise: int | None) -> Iterator[None]:
        thread = threading.get_ident()

        def note(file: Any = None, mode: Any = "r", *_: Any, **__: Any) -> None:
            overwrites = "w" in str(mode) or {"r", "+"} <= set(str(mode))
            if overwrites and isinstance(file, str | os.PathLike):
                path, number = os.path.abspath(file), _number_of_caller(numbers, otherwise)
                is_ours = threading.get_ident() == thread
                if number is not None and is_ours and not str(path).startswith(("/dev/", "/proc/")):
                    self.written.setdefault(str(path), set()).add(number)

        with intercepting(builtins, "open", note), intercepting(io, "open", note):
            yield


def _number_of_caller(numbers: dict[int, int], otherwise: int | None) -> int | None:
    """Return the number of the environment whose method is running, by the id() of each."""
    frame = sys._getframe()
    while (frame := frame.f_back) is not None:  # type: ignore[assignment]
        code = frame.f_code
        if code.co_name == "_find_and_load":  # a package may write its caches as it is imported
            return None
        is_method = code.co_name in ("step", "reset") and code.co_argcount
        if is_method and (owner := id(frame.f_locals.get(code.co_varnames[0]))) in numbers:
            return numbers[owner]
    return otherwise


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
