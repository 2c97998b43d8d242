"""A frozen policy that turns observations into actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.maths.distributions import MASKED
from surestep.spaces.actions import ActionCodec, Actions, invalid_actions
from surestep.spaces.previous import PreviousStep

# (observations, states, the first row's index among all copies) to (parameters, next states).
# On the CPU, a row's result must not depend, in any bit, on the rows beside it: otherwise the
# number of workers would change a run. The index is None for rows that no workers share out.
PolicyFunction = Callable[[np.ndarray, np.ndarray, int | None], tuple[np.ndarray, np.ndarray]]


class Present:
    """What an actor knows of some copies of an environment, a line for each."""

    def __init__(
        self, observations: np.ndarray, state_size: int = 0, first: int | None = None
    ) -> None:
        self.observations, self.first = observations, first
        self.states = np.zeros((len(observations), state_size), np.float32)
        self.invalid: np.ndarray | None = None  # until a mask is seen

    def make_room_for_states(self, size: int) -> None:
        if self.states.shape[1] != size:
            self.states = np.zeros((len(self.observations), size), np.float32)

    def set_mask(self, line: int, mask: Any, codec: ActionCodec) -> None:
        self.block(line, None if mask is None else invalid_actions(codec, mask))

    def block(self, line: int, options: np.ndarray | None) -> None:
        if self.invalid is None and options is not None:
            self.invalid = np.zeros((len(self.observations), len(options)), bool)
        if self.invalid is not None:
            self.invalid[line] = False if options is None else options


@dataclass(frozen=True)
class Actor:
    policy_function: PolicyFunction
    codec: ActionCodec
    state_size: int = 0
    # Whether it has to think in the learner's process, where the device is.
    is_central: bool = False
    previous: PreviousStep | None = None
    # Makes the noise an Ornstein-Uhlenbeck process, which is then the network's whole state.
    noise_decay: float = 0.0

    def act(
        self, present: Present, noise: np.ndarray | None
    ) -> tuple[Actions, np.ndarray, np.ndarray]:
        """The environment's actions, the samples behind them, and their distributions.

        Without noise, each action is the most likely one. `present` gets new states.
        """
        seen = present.observations, present.states
        if self.previous:
            seen = self.previous.widened(*seen)
        distribution = self.codec.distribution
        if self.noise_decay:
            parameters, _ = self.policy_function(seen[0], seen[1][:, :0], present.first)
            noise = None if noise is None else noise + self.noise_decay * seen[1]
            present.states = seen[1] if noise is None else noise.copy()
        else:
            parameters, present.states = self.policy_function(*seen, present.first)
        if parameters.shape[1] > distribution.parameter_size:  # a learner's own outputs come first
            parameters = parameters[:, -distribution.parameter_size :]
        if present.invalid is not None:
            parameters[:, : self.codec.options][present.invalid] = MASKED
        samples = (
            distribution.mode(parameters)
            if noise is None
            else distribution.sample(parameters, noise)
        )
        if self.previous:
            present.states = self.previous.states_after(
                present.states, present.observations, samples
            )
        return self.codec.decode(samples), samples, parameters

    def along(self, observations: np.ndarray, invalid: np.ndarray) -> np.ndarray:
        """The distributions' parameters in one episode of most likely actions."""
        present, parameters = Present(observations[:1], self.state_size), []
        for row, options in zip(observations, invalid[:, : self.codec.options], strict=True):
            present.observations = row[None]
            present.block(0, options)
            parameters.append(self.act(present, None)[2])
        return np.concatenate(parameters)

    def noise(self, rng: np.random.Generator | None, rows: int = 1) -> np.ndarray | None:
        return None if rng is None else self.codec.distribution.noise(rng, rows)
