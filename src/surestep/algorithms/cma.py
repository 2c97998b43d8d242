"""CMA: an evolution strategy on the policy's weights (Ros and Hansen 2008, by `cmaes`).

Each generation draws candidates around the policy's weights. Every episode is played by one of
them, without noise. Once each has played `batch_size` episodes, their ranking by mean return moves
the weights, and adapts the step size and a diagonal covariance.

An actor's state holds its episode's generation and candidate. So episodes need not begin together,
and workers, `serve` and a user's own loop need nothing of their own.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.reward_scaling import RunningReturns
from surestep.data.batch import Batch, Ending
from surestep.maths.arrays import on_host
from surestep.nets.actor import Actor, ActorOutput, PolicyFunction
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import StateDict
from surestep.nets.policy import Policy
from surestep.settings.evolution import CMA
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

LONGEST_BATCH = 256  # steps
_ADAPTED = "_C", "_p_sigma", "_pc"  # the arrays of the library's state, beside the mean


@dataclass(frozen=True)
class PopulationActor(Actor):
    """Explores with the candidates, and otherwise acts with their mean.

    A state is [generation + 1, candidate], and an episode that starts takes one of `wanted`.
    """

    candidates: tuple[PolicyFunction, ...] = ()
    wanted: tuple[int, ...] = ()
    generation: int = 0

    def exploration_noise(self, rng: np.random.Generator, rows: int = 1) -> np.ndarray:
        return rng.choice(self.wanted, (rows, 1))

    def act(
        self,
        observations: np.ndarray,
        states: np.ndarray,
        invalid: np.ndarray | None,
        noise: np.ndarray | None,
        first_row: int | None = None,
    ) -> ActorOutput:
        if noise is None or noise.dtype.kind == "f":  # a prediction or an evaluation
            function = self.policy_function
        else:
            starting = np.hstack([np.full_like(noise, self.generation + 1), noise])
            states = np.where(states[:, :1] > 0, states, starting).astype(np.float32)

            def function(seen: np.ndarray, none: np.ndarray, _: int | None) -> Any:
                outputs = np.empty((len(seen), self.codec.distribution.parameter_size), np.float32)
                for candidate in np.unique(states[:, 1]):
                    rows = states[:, 1] == candidate
                    outputs[rows] = self.candidates[int(candidate)](seen[rows], none[rows], 0)[0]
                return outputs, none

        plain = Actor(
            function, self.codec, is_batched=self.is_batched, mask_columns=self.mask_columns
        )
        output = plain.act(observations, states[:, :0], invalid, None, first_row)
        return output._replace(next_states=states)


class Population(Policy):
    """A policy, and the strategy's state around its weights."""

    state_size = 2

    def __init__(self, settings: CMA, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        # The stds come first among the weights, and are not used.
        self._first, self._seed, self._episodes = self.spec.free, factory.seed, settings.batch_size
        count = len(self.network.get_weights()) - self._first
        size = settings.population or 4 + int(3 * math.log(count))
        self.generation, self.step_size = 0, settings.step_size
        self._adapted = np.array([[1.0], [0], [0]]).repeat(count, 1)
        self._scores = np.zeros(
            (2, size)
        )  # each candidate's episodes, and the sum of their returns

    def actor(self, on_cpu: bool = False) -> Actor:
        mean, weights, functions = super().actor(True), self.network.get_weights(), []
        try:
            for candidate in self._ask()[1]:
                self._set(candidate)
                functions.append(self.network.snapshot(self.normalizer.read, True))
        finally:
            self.network.set_weights(weights)
        wanted = tuple(np.flatnonzero(self._scores[0] < self._episodes).tolist())
        own = {"candidates": tuple(functions), "wanted": wanted, "generation": self.generation}
        fields: dict[str, Any] = vars(mean) | own
        return PopulationActor(**fields)

    def score(self, states: np.ndarray, returns: np.ndarray) -> bool:
        """Take in episodes by their last states. Returns whether they completed a generation."""
        is_current = states[:, 0] == self.generation + 1
        for row, values in zip(self._scores, (1, returns[is_current]), strict=True):
            np.add.at(row, states[is_current, 1].astype(int), values)
        if self._scores[0].min() < self._episodes:
            return False
        strategy, candidates = self._ask()
        strategy.tell(list(zip(candidates, -self._scores[1] / self._scores[0], strict=True)))
        state = strategy.__getstate__()
        self._adapted, self.step_size = np.array([state[x] for x in _ADAPTED]), state["_sigma"]
        self._set(strategy.mean)
        self.generation, self._scores[:] = self.generation + 1, 0
        return True

    def _ask(self) -> tuple[Any, list[np.ndarray]]:
        """Return the strategy and this generation's candidates, which are the same each time."""
        from cmaes import SepCMA

        mean, size = on_host(self.network.get_weights())[self._first :], self._scores.shape[1]
        strategy = SepCMA(mean, max(self.step_size, 1e-12), population_size=size)
        own = dict(zip(_ADAPTED, self._adapted.copy(), strict=True)) | {"_g": self.generation}
        strategy.__setstate__(strategy.__getstate__() | own)
        strategy.reseed_rng(draw_reset_seed(rng_for(self._seed, Purpose.ACTIONS, self.generation)))
        return strategy, [strategy.ask() for _ in range(size)]

    def _set(self, weights: np.ndarray) -> None:
        stds = on_host(self.network.get_weights())[: self._first]
        self.network.set_weights(self.network.array(np.r_[stds, weights]))

    def state_dict(self) -> StateDict:
        figures = np.array([self.generation, self.step_size], np.float64)
        return {"figures": figures, "adapted": self._adapted.copy(), "scores": self._scores.copy()}

    def load_state_dict(self, state: StateDict) -> None:
        self.generation, self.step_size = int(state["figures"][0]), float(state["figures"][1])
        self._adapted, self._scores = state["adapted"].copy(), state["scores"].copy()


class CMALearner(BaseLearner):
    """Gives a metrics row for each generation."""

    policy: Population

    def __init__(self, settings: CMA, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory, Population(settings, spaces, factory))
        self._returns, self._length = RunningReturns(), 1.0

    def steps_wanted(self) -> int:
        """Return a part of an episode, so that few are played by a candidate that has enough."""
        return min(math.ceil(self._length / 4), LONGEST_BATCH)

    def learn(self, batch: Batch) -> Metrics | None:
        generation, metrics = self.policy.generation, self.update(batch)
        self.policy.normalizer.update(batch.observations)
        if generation == self.policy.generation and not self.loop_context.is_last:
            return None
        self.updates += 1
        return metrics

    def update(self, batch: Batch) -> Metrics:
        has_ended = batch.endings != Ending.CUT
        ends = batch.last_rows[has_ended]
        self.policy.score(batch.last_states[has_ended], self._returns.along(batch, 1.0)[ends])
        lengths = batch.times[ends] + 1
        self._length = float(lengths.mean() if len(ends) else max(self._length, batch.times.max()))
        return {"generation": self.policy.generation, "step_size": float(self.policy.step_size)}

    def stateful_modules(self) -> dict[str, Stateful]:
        return super().stateful_modules() | {"population": self.policy, "episodes": self}

    def state_dict(self) -> StateDict:
        return self._returns.state_dict() | {"length": np.array(self._length)}

    def load_state_dict(self, state: StateDict) -> None:
        self._returns.load_state_dict(state)
        self._length = float(state["length"])
