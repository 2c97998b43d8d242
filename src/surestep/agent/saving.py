"""Finding an agent file, and checking what it holds before an agent is built from it."""

import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.agent.sizes import least_parameters
from surestep.algorithms.learner import Stateful
from surestep.errors import InputError, as_path, brief, summary
from surestep.nets.network import StateDict
from surestep.settings.algorithms import (
    Algorithm,
    algorithm_class,
    built_in_algorithm,
    if_not_stored,
    is_built_in,
)
from surestep.settings.files import PYTHON_OBJECT, lost_object, written
from surestep.spaces import Spaces
from surestep.spaces.tree import describe, rebuild
from surestep.storage.archive import Archive
from surestep.storage.run_folder import SHARED_POLICY, RunFolder

_SPACES = ("observation_space", "action_space")
# What a module has come to store, with the values that keep an older file as it was.
_ADDED_STATE = {"horizon": {"time_limit": np.array(0.0)}}


def agent_file(run: str | os.PathLike[str], policy: str = SHARED_POLICY) -> Path:
    """Return the file itself, or a run folder's latest agent: that policy's, or the shared one."""
    path = as_path(run, "An agent's place")
    if not os.path.isdir(path):
        return path
    folder = RunFolder(path)
    saved = folder.saved_policies()
    for name in filter(saved.__contains__, (policy, SHARED_POLICY)):
        return folder.agent_of(name)
    if saved:
        wanted = f"none is {policy}" if policy else f"name one, such as policies/{saved[0]}.zip"
        raise InputError(f"{path} has the policies {', '.join(saved)}: {wanted}.")
    if (path / "sweep.json").exists():
        raise InputError(f"{path} is a sweep's folder. Name one of its runs: TRIAL/seed-N in it.")
    raise InputError(f"{path} is not a run folder: it has no agent.zip.")


def algorithm_name(algorithm: Algorithm) -> str:
    """Return what a file records as `algo`: a built-in name, or a note of the user's class."""
    kind = type(algorithm)
    return kind.name if is_built_in(kind) else written(kind)


def add_spaces(archive: Archive, *spaces: gym.Space) -> None:
    """Store the observation space and the action space."""
    for name, space in zip(_SPACES, spaces, strict=True):
        archive.metadata[name], arrays = describe(space)
        archive.add(name, arrays)


def stored_spaces(archive: Archive) -> tuple[gym.Space, gym.Space]:
    observations, actions = (
        rebuild(archive.metadata[name], archive.under(name)) for name in _SPACES
    )
    return observations, actions


def stored_settings(archive: Archive) -> dict[str, Any]:
    """Return the algorithm's settings, with those that an older file leaves out."""
    stored = archive.metadata["settings"]
    return if_not_stored(stored) | stored


def stored_algorithm(archive: Archive, algo: Any) -> Algorithm:
    """Rebuild the stored settings. A user's own class must be given again as `algo`."""
    name, settings = archive.metadata["algo"], stored_settings(archive)
    own, given = lost_object(name), None if algo is None else algorithm_class(algo)
    if own and given is None:
        raise InputError(
            f"The agent has an algorithm of its own, {brief(own)}. Pass that again, as --algo."
        )
    kind = given if own and given else built_in_algorithm(name)
    if given and (given is not kind or (own and is_built_in(given))):
        raise InputError(f"The agent's algorithm is {brief(own or name)}, not {given.__name__}.")
    # A setting that was a Python object comes from the given instance, or else is the default.
    known = dict(algo) if isinstance(algo, Algorithm) else {}
    return kind(
        **{**known, **{key: each for key, each in settings.items() if not lost_object(each)}}
    )


def check_network(archive: Archive, network: Any, algorithm: Algorithm, spaces: Spaces) -> None:
    """Refuse a file whose weights cannot belong to the network that would be built."""
    refuse_unlike_network(archive, network)
    # Checked before building, so that a small file cannot make us build a huge network.
    for module, least in least_parameters(algorithm, spaces).items():
        if network is None and sum(array.size for array in archive.under(module).values()) < least:
            raise ValueError("its weights do not fit its settings")


def refuse_unlike_network(archive: Archive, network: Any) -> None:
    """Refuse a user's network for an agent that has none, and the reverse."""
    own = archive.metadata.get("network")
    if own and network is None:
        raise InputError(
            f"The agent has a network of its own, {brief(own.removeprefix(PYTHON_OBJECT), 500)}. "
            "Pass that again, as --network."
        )
    if network is not None and not own:
        raise InputError("The agent has the built-in network, so it takes no network of yours.")


def load_modules(modules: dict[str, Stateful], archive: Archive, is_users: bool) -> None:
    """Load each module, once its stored arrays have the names, shapes and types that it has.

    If the user gave the network, a misfit is more likely the network's fault than the file's.
    """
    for name, module in modules.items():
        stored = _ADDED_STATE.get(name, {}) | archive.under(name)
        if name == "attributes":
            try:
                module.load_state_dict(stored)
            except (ValueError, RuntimeError) as error:
                raise InputError(
                    f"The learner does not fit what was saved: {summary(error)}"
                ) from None
        elif problem := _misfit(stored, module.state_dict()):
            if is_users:
                raise InputError(f"The network does not fit the saved weights: {name}/{problem}.")
            raise ValueError(f"{name}/{problem}")
        else:
            module.load_state_dict(stored)


def _misfit(stored: StateDict, fresh: StateDict) -> str | None:
    """Return what is wrong with a stored state, beside that of a new module, or None."""
    if name := min(stored.keys() ^ fresh.keys(), default=None):
        return f"{name} is {'not in the network' if name in stored else 'not in the file'}"
    for name, expected in fresh.items():
        array = stored[name]
        grows = expected.shape == (0,) and array.ndim == 1 and name != "free"
        if array.dtype != expected.dtype or not (grows or array.shape == expected.shape):
            return f"{name} has the wrong shape or type: {array.shape}, not {expected.shape}"
        if np.isfinite(expected).all() and not np.isfinite(array).all():
            return f"{name} is not finite"
    return None
