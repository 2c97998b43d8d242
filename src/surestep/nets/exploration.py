"""Exploration noise that is correlated in time, which moves a system further than white noise does.

An actor keeps the process's state from step to step, and clears it when an episode starts.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np


class NoiseProcess(Protocol):
    """Turns a distribution's white noise [rows, size] into noise that is correlated in time."""

    @property
    def state_size(self) -> int: ...

    def draw(self, rng: np.random.Generator, white: np.ndarray) -> np.ndarray:
        """Return the white noise, followed by any further random numbers that `step` needs."""

    def step(self, drawn: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return this step's noise, and the next states [rows, state_size]."""


@dataclass(frozen=True)
class OrnsteinUhlenbeck:
    """The noise of the DDPG paper: x[t] = white[t] + decay x[t-1]."""

    state_size: int
    decay: float

    def draw(self, rng: np.random.Generator, white: np.ndarray) -> np.ndarray:
        return white

    def step(self, drawn: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise = drawn + self.decay * states
        return noise, noise.copy()


@dataclass(frozen=True)
class HeldNoise:
    """Holds each entry of the noise for k steps, with P(k) proportional to k^-exponent.

    Each single step's noise keeps its distribution, so this suits discrete actions too. Noise that
    comes without `draw`'s further numbers is not held: a prediction or an evaluation samples the
    policy itself. The state is the held noise, and then the steps for which it is still to be held.

    Attributes:
        size: The width of the noise.
        exponent: A smaller one gives more long holds.
        longest: The largest k.
    """

    size: int
    exponent: float
    longest: int

    @property
    def state_size(self) -> int:
        return 2 * self.size

    def draw(self, rng: np.random.Generator, white: np.ndarray) -> np.ndarray:
        further_steps = np.searchsorted(self._cumulative, rng.random(white.shape))
        return np.hstack([white, further_steps], dtype=np.float32)

    def step(self, drawn: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if drawn.shape[1] == self.size:
            return drawn, states
        held, steps_left = states[:, : self.size], states[:, self.size :]
        is_held = np.tile(steps_left > 0, 2)
        states = np.where(is_held, np.hstack([held, steps_left - 1]), drawn)
        return states[:, : self.size], states

    @cached_property
    def _cumulative(self) -> np.ndarray:
        sums = np.cumsum(np.arange(1.0, self.longest + 1) ** -self.exponent)
        return sums / sums[-1]
