"""A frozen policy that turns observations into actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.maths.distributions import MASKED
from surestep.spaces.actions import ActionCodec, Actions
from surestep.spaces.masks import blocked_options

# (observations, states, the first row's index among all copies) to (parameters, next states).
# On the CPU, a row's result must not depend, in any bit, on the rows beside it: otherwise the
# number of workers would change a run.
Think = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


class Present:
    """What an actor knows of some copies of an environment, a line for each."""

    def __init__(self, observations: np.ndarray, state_size: int = 0, first: int = 0) -> None:
        self.observations, self.first = observations, first
        self.states = np.zeros((len(observations), state_size), np.float32)
        self.blocked: np.ndarray | None = None  # until a mask is seen

    def set_mask(self, line: int, mask: Any, codec: ActionCodec) -> None:
        self.block(line, None if mask is None else blocked_options(codec, mask))

    def block(self, line: int, options: np.ndarray | None) -> None:
        if self.blocked is None and options is not None:
            self.blocked = np.zeros((len(self.observations), len(options)), bool)
        if self.blocked is not None:
            self.blocked[line] = False if options is None else options


@dataclass(frozen=True)
class Actor:
    think: Think
    codec: ActionCodec
    state_size: int = 0
    # Whether it has to think in the learner's process, where the device is.
    is_central: bool = False

    def act(
        self, present: Present, noise: np.ndarray | None
    ) -> tuple[Actions, np.ndarray, np.ndarray]:
        """The environment's actions, the samples behind them, and their distributions.

        Without noise, each action is the most likely one. `present` gets new states.
        """
        parameters, present.states = self.think(present.observations, present.states, present.first)
        if present.blocked is not None:
            parameters[:, : self.codec.options][present.blocked] = MASKED
        family = self.codec.family
        samples = family.mode(parameters) if noise is None else family.sample(parameters, noise)
        return self.codec.decode(samples), samples, parameters

    def noise(self, stream: np.random.Generator | None, rows: int = 1) -> np.ndarray | None:
        return None if stream is None else self.codec.family.noise(stream, rows)
