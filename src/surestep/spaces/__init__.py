"""Codecs between Gymnasium's spaces and the flat arrays that networks read and write."""

from dataclasses import dataclass
from functools import cached_property

import gymnasium as gym

from surestep.errors import InputError, brief
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import Bits, Leaf, ObservationCodec

MASK_KEYS = "action_mask", "action_masks"  # of `info`, or of a Dict observation


@dataclass(frozen=True)
class Spaces:
    """The observation codec and the action codec of one environment.

    The action codec here has the default style. A policy may sample its actions with a codec of
    another style for the same space.
    """

    observations: ObservationCodec
    actions: ActionCodec

    @classmethod
    def of(cls, observation_space: gym.Space, action_space: gym.Space) -> "Spaces":
        """Build the codecs of two spaces. Raise InputError if a space is not supported."""
        return cls(ObservationCodec(observation_space), ActionCodec(action_space))

    @cached_property
    def mask_columns(self) -> slice | None:
        """The columns of a flat observation that hold an action mask, if it has one."""
        for leaf in self.observations.leaves:
            is_named = len(leaf.path) == 1 and leaf.path[0] in MASK_KEYS
            if is_named and type(leaf) in (Bits, Leaf) and leaf.width == self.actions.options:
                return leaf.columns
        return None

    def mismatch(self, other: "Spaces") -> str | None:
        """Return why a policy for these spaces does not fit `other`, or None if the policy fits."""
        if not self.observations.fits(other.observations):
            return f"observation space is {other.observations.space}, not {self.observations.space}"
        if self.actions.space != other.actions.space:
            return f"action space is {other.actions.space}, not {self.actions.space}"
        return None

    def require_continuous_actions(self, algorithm: str) -> None:
        """Refuse an action space with any discrete part, for an algorithm that cannot take one."""
        if self.actions.options:
            raise InputError(
                f"{algorithm} needs Box actions, and the action space is "
                f"{brief(self.actions.space, 200)}. vracer and racer take discrete ones."
            )
