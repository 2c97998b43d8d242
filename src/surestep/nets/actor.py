"""The actor: a frozen copy of the policy, which turns observations into actions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from surestep.data.batch import StepSizes
from surestep.maths.distributions import MASKED
from surestep.nets.exploration import NoiseProcess
from surestep.spaces.actions import ActionCodec, Actions
from surestep.spaces.previous import PreviousStep

# Maps (observations, recurrent states, the first row's index among all environments) to
# (the network's outputs, the next states). On the CPU, a row's result must not depend in any bit
# on the rows beside it, or the number of workers would change a run. The index is None for rows
# that are never divided among workers.
PolicyFunction = Callable[[np.ndarray, np.ndarray, int | None], tuple[np.ndarray, np.ndarray]]


class ActorOutput(NamedTuple):
    """What an actor chose, with a row for each observation."""

    actions: Actions  # as the environment takes them
    samples: np.ndarray  # the same actions as they were sampled, before scaling and clipping
    behaviour: np.ndarray  # the parameters of the distributions that they were sampled from
    next_states: np.ndarray


@dataclass(frozen=True)
class Actor:
    """A snapshot of the policy and its normaliser, which can be sent to a worker.

    Attributes:
        policy_function: The frozen network.
        codec: Turns samples into the environment's actions, and holds their distribution.
        state_size: The width of the state that the actor carries from one step to the next.
        is_central: Whether the network must run in the learner's process, where the device is.
        previous: With `see_previous`, widens each observation by the previous step.
        noise_process: Correlates the exploration noise in time. The network then has no state.
        is_batched: Whether actions come as a vector environment takes them, and not row by row.
        mask_columns: Where an observation holds its own action mask, if it does.
    """

    policy_function: PolicyFunction
    codec: ActionCodec
    state_size: int = 0
    is_central: bool = False
    previous: PreviousStep | None = None
    noise_process: NoiseProcess | None = None
    is_batched: bool = False
    mask_columns: slice | None = None

    def act(
        self,
        observations: np.ndarray,
        states: np.ndarray,
        invalid: np.ndarray | None,
        noise: np.ndarray | None,
        first_row: int | None = None,
    ) -> ActorOutput:
        """Choose an action for each row.

        Args:
            observations: [rows, observation_size], flattened and not standardised.
            states: [rows, state_size], zeros at the start of an episode.
            invalid: [rows, options], True where an action mask rules an option out, or None.
            noise: From `noise` or `exploration_noise`. Without it, each action is the likeliest.
            first_row: See `PolicyFunction`.
        """
        inputs, distribution = observations, self.codec.distribution
        if self.previous:
            inputs, states = self.previous.widened(observations, states)
        if self.noise_process:
            parameters, _ = self.policy_function(inputs, states[:, :0], first_row)
            if noise is not None:
                noise, states = self.noise_process.step(noise, states)
        else:
            parameters, states = self.policy_function(inputs, states, first_row)
        if parameters.shape[1] > distribution.parameter_size:  # a learner's own outputs come first
            parameters = parameters[:, -distribution.parameter_size :]
        if self.mask_columns:
            invalid = self.codec.invalid_under(observations[:, self.mask_columns], invalid)
        if invalid is not None:
            parameters[:, : self.codec.options][invalid] = MASKED
        if noise is None:
            samples = distribution.mode(parameters)
        else:
            samples = distribution.sample(parameters, noise)
        if self.previous:
            states = self.previous.states_after(states, observations, samples)
        decode = self.codec.decode_batch if self.is_batched else self.codec.decode
        return ActorOutput(decode(samples), samples, parameters, states)

    def initial_states(self, rows: int) -> np.ndarray:
        return np.zeros((rows, self.state_size), np.float32)

    def noise(self, rng: np.random.Generator | None, rows: int = 1) -> np.ndarray | None:
        """Draw all the randomness of that many actions, or return None without a generator."""
        return None if rng is None else self.codec.distribution.noise(rng, rows)

    def exploration_noise(self, rng: np.random.Generator, rows: int = 1) -> np.ndarray:
        """Draw all the randomness of that many actions that are to be learned from."""
        white = self.codec.distribution.noise(rng, rows)
        return self.noise_process.draw(rng, white) if self.noise_process else white

    def step_sizes(self, observation_size: int) -> StepSizes:
        """Return the widths of the arrays that record this actor's steps."""
        action, parameters = (
            self.codec.distribution.action_size,
            self.codec.distribution.parameter_size,
        )
        return StepSizes(observation_size, self.state_size, action, parameters)

    def along_episode(self, observations: np.ndarray, invalid: np.ndarray) -> np.ndarray:
        """Return the distributions' parameters in one episode of most likely actions."""
        states, parameters = self.initial_states(1), []
        for observation, options in zip(
            observations, invalid[:, : self.codec.options], strict=True
        ):
            *_, behaviour, states = self.act(observation[None], states, options[None], None)
            parameters.append(behaviour)
        return np.concatenate(parameters)
