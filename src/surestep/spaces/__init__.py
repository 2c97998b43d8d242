"""Gymnasium spaces to flat arrays, and back."""

from dataclasses import dataclass

import gymnasium as gym

from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec


@dataclass(frozen=True)
class Spaces:
    """An environment's spaces. A policy may sample its actions by a codec of another style."""

    observations: ObservationCodec
    actions: ActionCodec

    @classmethod
    def of(cls, observation_space: gym.Space, action_space: gym.Space) -> "Spaces":
        return cls(ObservationCodec(observation_space), ActionCodec(action_space))

    def mismatch(self, other: "Spaces") -> str | None:
        """Why a policy for these spaces does not fit the other ones, or None if it does."""
        if not self.observations.fits(other.observations):
            return f"observation space is {other.observations.space}, not {self.observations.space}"
        if self.actions.space != other.actions.space:
            return f"action space is {other.actions.space}, not {self.actions.space}"
        return None
