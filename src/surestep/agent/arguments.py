"""Checking what users pass to an agent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.envs.batched import POLICY_KEY
from surestep.errors import InputError, brief
from surestep.settings.files import refuse_if_lost
from surestep.spaces.actions import ActionCodec, invalid_actions
from surestep.spaces.observations import ObservationCodec
from surestep.spaces.tree import BadValue, assemble, leaves_of, part_of
from surestep.util.user_code import load_callable


@contextmanager
def checked() -> Iterator[None]:
    """Report an unusable observation, reward or mask as bad input."""
    try:
        yield
    except BadValue as error:
        raise InputError(f"The agent got {error}".rstrip(",") + ".") from None


def network_maker(network: Any) -> Callable[[Any], Any] | None:
    """Return the function that the setting `network` is or names, if any."""
    refuse_if_lost("network", network)
    if isinstance(network, str):
        return load_callable(network)
    if not (network is None or callable(network)):
        raise InputError(
            "network must be a function of the observation space that returns a torch.nn.Module, "
            f"or its name; got {brief(network)}."
        )
    return network


def check_stream(stream: Any) -> None:
    try:
        hash(stream)
    except TypeError:
        raise InputError(f"stream must be a number or a name; got {brief(stream)}.") from None


def flag(name: str, value: Any) -> bool:
    """Return one of `observe`'s flags as a bool. Anything else suggests swapped arguments."""
    if type(value) is not bool and not (np.size(value) == 1 and value in (0, 1)):
        raise InputError(
            f"{name} must be True or False; got {brief(value)}. The order is "
            "observe(reward, next_observation, terminated, truncated)."
        )
    return bool(value)


def under_policy_key(observation: Any, space: gym.Space) -> Any:
    """Return a batched simulator's bare observation as a dict, if that is all the policy sees."""
    if not isinstance(space, gym.spaces.Dict) or list(space) != [POLICY_KEY]:
        return observation
    first = observation[0] if isinstance(observation, list | tuple) and observation else observation
    return observation if isinstance(first, Mapping) else {POLICY_KEY: observation}


def batch_length(observations: Any, codec: ObservationCodec) -> int | None:
    """Return the number of observations in a batch, or None if this is not a batch of them.

    A batch has a leading axis on every array, or is a list of the dicts of a Dict space.
    """
    if isinstance(codec.space, gym.spaces.Dict) and isinstance(observations, list | tuple):
        return len(observations) or None
    leaf = codec.leaves[0]
    try:
        shape = tuple(np.shape(part_of(observations, leaf.path, "")))
    except (BadValue, ValueError):  # reading it as one observation says what is wrong
        return None
    return shape[0] if shape and shape[0] and shape[1:] == leaf.shape else None


def encoded_batch(observations: Any, codec: ObservationCodec, count: int) -> np.ndarray:
    """Return the flat observations [count, size] of what `batch_length` takes for a batch."""
    if isinstance(codec.space, gym.spaces.Dict) and not isinstance(observations, Mapping):
        return np.stack(list(map(codec.encode, observations)))
    rows = np.zeros((count, codec.size), np.float32)
    codec.write_batch(observations, rows)
    codec.check_finite(rows[np.isfinite(rows[:, : codec.numbers]).all(1).argmin()])
    return rows


def unbatched(observations: Any, space: gym.Space) -> list[Any]:
    """Return a list of observations, from a sequence or from a VectorEnv's dict of batches."""
    if isinstance(observations, Mapping):
        paths = leaves_of(space, "observation")
        parts = [part_of(observations, path, "observations") for path in paths]
        if all(map(np.iterable, parts)) and len(set(map(len, parts))) == 1:
            rows = (dict(zip(paths, row, strict=True)) for row in zip(*parts, strict=True))
            observations = [assemble(space, row) for row in rows]
    is_single = bool(space.shape) and getattr(observations, "shape", None) == space.shape
    if isinstance(observations, list | tuple) and space.shape:
        is_single = all(map(np.isscalar, observations))
    if isinstance(observations, Mapping) or is_single or not np.iterable(observations):
        observations = []
    if not (each := list(observations)):
        raise InputError("distribution takes a batch of observations. For one, pass [observation].")
    return each


def invalid_outputs(masks: Any, actions: ActionCodec, rows: int) -> np.ndarray:
    """Return [rows, parameter_size], True at the logits that the masks rule out."""
    invalid = np.zeros((rows, actions.distribution.parameter_size), bool)
    if masks is not None:
        masks = list(masks) if np.iterable(masks) else []
        if len(masks) != rows:
            raise BadValue(f"masks that are not one for each of {rows} observations")
        invalid[:, : actions.options] = [invalid_actions(actions, mask) for mask in masks]
    return invalid
