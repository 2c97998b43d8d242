"""Finding a Gymnasium id, or the one that has replaced it."""

import dataclasses
import re
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from surestep.envs.atari import register_games
from surestep.errors import InputError, brief, log, nearest
from surestep.task_ids import NAMESPACE


def find_spec(env_id: str) -> EnvSpec:
    spec = gym.registry.get(env_id) or gym.registry.get(f"{NAMESPACE}/{env_id}")
    if spec is None and _split(env_id)[0] not in _latest():
        register_games(env_id)
        spec = gym.registry.get(env_id)
    if spec is None and f"ALE/{env_id}" in gym.registry:
        raise InputError(f"There is no environment {brief(env_id)}. Did you mean ALE/{env_id}?")
    if spec is None or _is_retired(spec):
        spec = _successor(env_id)
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has another __main__, so it needs the object and not the name.
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def _is_retired(spec: EnvSpec) -> bool:
    """Gymnasium keeps some retired ids, with an entry point of its own that only raises."""
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def _latest() -> dict[str, EnvSpec]:
    working = [spec for spec in gym.registry.values() if not _is_retired(spec)]
    return {_split(spec.id)[0]: spec for spec in sorted(working, key=lambda s: s.version or 0)}


def _successor(env_id: str) -> EnvSpec:
    latest, (name, version) = _latest(), _split(env_id)
    spec = latest.get(name) or latest.get(f"{NAMESPACE}/{name}")
    if spec is None or (version or 0) > (spec.version or 0):
        ids = [spec.id.removeprefix(f"{NAMESPACE}/") for spec in latest.values()]
        hint = nearest(env_id, ids) or (
            " Name a Gymnasium id, module:Id-v0, package.module:callable or file.py:callable."
        )
        raise InputError(f"There is no environment {brief(env_id)}.{hint}")
    reason = "has no version" if version is None else "is retired"
    log.warning(f"{env_id} {reason}; using {spec.id}.")
    return spec


def _split(env_id: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*)-v(\d{1,9})", env_id)
    return (match[1], int(match[2])) if match else (env_id, None)
