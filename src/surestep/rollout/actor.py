"""A frozen policy that turns observations into actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.spaces.actions import ActionCodec

# Maps rows to rows. A row's result must not depend, in any bit, on the rows beside it:
# otherwise the number of workers would change a run.
RowFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Actor:
    standardize: RowFunction
    network: RowFunction
    codec: ActionCodec

    def act(
        self, observations: np.ndarray, noise: np.ndarray | None
    ) -> tuple[Sequence[Any] | np.ndarray, np.ndarray, np.ndarray]:
        """The environment's actions, the samples behind them, and their distributions.

        Without noise, each action is the most likely one.
        """
        parameters = self.network(self.standardize(observations))
        family = self.codec.family
        samples = family.mode(parameters) if noise is None else family.sample(parameters, noise)
        return self.codec.decode(samples), samples, parameters

    def act_once(self, observation: np.ndarray, stream: np.random.Generator | None) -> Any:
        noise = None if stream is None else self.codec.family.noise(stream, 1)
        return self.act(observation[None], noise)[0][0]
