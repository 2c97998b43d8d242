"""Observations to rows of float32."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.errors import brief
from surestep.spaces.choices import Choices, check_supported


class BadValue(Exception):
    """A value that cannot be learned from. Its text completes "returned ..." or "got ..."."""


class ObservationCodec(ABC):
    size: int
    # Whether the rows are measurements, worth standardising, and not one-hot codes.
    continuous: bool

    def __init__(self, space: gym.Space) -> None:
        self.space = space
        self.shape = space.shape or ()

    @abstractmethod
    def write(self, observation: Any, row: np.ndarray) -> None:
        """Copy an observation into a row. The caller checks that rows are finite, many at once."""

    @abstractmethod
    def fits(self, space: gym.Space) -> bool:
        """Whether rows mean the same for another space."""

    def encode(self, observation: Any) -> np.ndarray:
        row = np.empty(self.size, np.float32)
        self.write(observation, row)
        check_finite(row)
        return row

    def _as_array(self, observation: Any) -> np.ndarray:
        try:
            array = np.asarray(observation)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise BadValue(f"an observation that is not an array of numbers: {brief(observation)}")
        if array.shape != self.shape:
            raise BadValue(
                f"an observation of shape {array.shape}, where its space has shape {self.shape}"
            )
        return array


class BoxObservations(ObservationCodec):
    continuous = True

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space)
        self.size = int(np.prod(self.shape))
        self._flat_shape = self.shape if len(self.shape) == 1 else None

    def write(self, observation: Any, row: np.ndarray) -> None:
        if type(observation) is np.ndarray and observation.shape == self._flat_shape:
            row[...] = observation
        else:
            row[...] = self._as_array(observation).ravel()

    def fits(self, space: gym.Space) -> bool:
        return isinstance(space, gym.spaces.Box) and space.shape == self.shape


class OneHotObservations(ObservationCodec):
    continuous = False

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space)
        self.choices = Choices.of(space)
        self.size = int(self.choices.counts.sum())
        self._offsets = np.cumsum(self.choices.counts) - self.choices.counts

    def write(self, observation: Any, row: np.ndarray) -> None:
        indices = self._as_array(observation).ravel() - self.choices.starts
        if not ((indices >= 0) & (indices < self.choices.counts) & (indices % 1 == 0)).all():
            raise BadValue(f"an observation of {brief(observation)}, outside {brief(self.space)}")
        row[...] = 0
        row[self._offsets + indices.astype(np.int64)] = 1

    def fits(self, space: gym.Space) -> bool:
        return bool(space == self.space)


def observation_codec(space: gym.Space) -> ObservationCodec:
    check_supported(space, "observation")
    return (BoxObservations if isinstance(space, gym.spaces.Box) else OneHotObservations)(space)


def check_finite(row: np.ndarray) -> None:
    if not np.isfinite(row).all():
        index = int(np.argmin(np.isfinite(row)))
        raise BadValue(f"an observation with {row[index]} at index {index}")
