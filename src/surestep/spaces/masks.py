"""Action masks, in Gymnasium's forms and flat, to one row of blocked options."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import brief
from surestep.spaces.actions import ActionCodec, ChoiceActions
from surestep.spaces.tree import BadValue, Path, name_of, part_of


def blocked_options(codec: ActionCodec, mask: Any) -> np.ndarray:
    """True for each option, of all choices side by side, that the mask rules out."""
    leaves = codec.choice_leaves
    if not leaves:
        raise BadValue(f"an action mask, but {brief(codec.space)} has no choices to mask")
    if () in codec.leaves:
        return _blocked(leaves[()], mask, ())
    if isinstance(mask, Mapping) or _has_parts(mask):
        parts = [part_of(mask, path, "an action mask") for path in leaves]
    else:
        flat = _numbers(mask)
        if flat.size != codec.options:
            raise BadValue(f"an action mask of {flat.size} entries, for {codec.options} options")
        parts = np.split(flat, np.cumsum([leaf.options for leaf in leaves.values()])[:-1])
    return np.concatenate(list(map(_blocked, leaves.values(), parts, leaves)))


def _blocked(leaf: ChoiceActions, mask: Any, path: Path) -> np.ndarray:
    if mask is None:
        return np.zeros(leaf.options, bool)
    allowed = _numbers(mask)
    what = f"an action mask for {name_of(path)!r}" if path else "an action mask"
    if isinstance(leaf.space, gym.spaces.MultiBinary) and allowed.size == leaf.size:
        if allowed.dtype == bool or not np.isin(allowed, (0, 1, 2)).all():
            raise BadValue(f"{what} of {brief(mask)}; a bit's entry is 0 or 1 to fix it, or 2")
        allowed = np.stack([allowed != 1, allowed != 0], 1).ravel()
    if allowed.size != leaf.options:
        raise BadValue(f"{what} of {allowed.size} entries, for {leaf.options} options")
    blocked = allowed == 0
    if allowed.dtype != bool and not (blocked | (allowed == 1)).all():
        raise BadValue(f"{what} with entries other than 0 and 1: {brief(mask)}")
    if np.logical_and.reduceat(blocked, leaf.choices.offsets).any():
        raise BadValue(f"{what} that allows no action")
    return blocked


def _has_parts(mask: Any) -> bool:
    return isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])


def _numbers(mask: Any) -> np.ndarray:
    if _has_parts(mask):
        return np.concatenate([_numbers(part) for part in mask])
    array = np.asarray(mask if np.iterable(mask) or mask is None else [mask])
    if array.dtype.kind not in "biuf":
        raise BadValue(f"an action mask that is not an array of 0 and 1: {brief(mask)}")
    return array.ravel()
