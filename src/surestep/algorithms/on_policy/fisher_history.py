"""The setting `fisher_history`: a sample of earlier steps, for the Fisher matrix.

Thousands of environments that start together also stay together. A batch of a few steps from each
then shows only one phase of the episode, and its KL says nothing about the other phases. So a step
may undo what was learned there. With earlier states in the Fisher matrix, it avoids changing them.
"""

import numpy as np

from surestep.data.batch import Batch
from surestep.maths.arrays import beside, to_numpy
from surestep.nets.network import StateDict
from surestep.nets.policy import Policy

_ARRAYS = "observations", "states", "behaviour"


class FisherHistory:
    """A fixed number of steps from about the last episode's length of time.

    It has the attributes that `Policy.inputs` reads from a batch.
    """

    first_rows = None  # no step follows another

    def __init__(self, size: int, policy: Policy) -> None:
        widths = policy.step_sizes
        self.observations = np.zeros((size, widths.observation), np.float32)
        self.states = np.zeros((size, widths.state), np.float32)
        self.behaviour = np.zeros((size, widths.distribution), np.float32)
        self._longest_episode = 0

    def add(self, batch: Batch, rng: np.random.Generator) -> None:
        """Replace as large a share of the steps as the batch is of the longest episode so far."""
        size, is_empty = len(self.observations), not self._longest_episode
        self._longest_episode = max(self._longest_episode, int(batch.times.max()) + 1)
        share = 1 if is_empty else batch.lengths.max() / self._longest_episode
        places = rng.permutation(size)[: max(1, round(share * size))]
        steps = rng.integers(len(batch), size=len(places))
        for name in _ARRAYS:
            new = getattr(batch, name)
            kept = beside(new, getattr(self, name))
            kept[places] = new[steps]
            setattr(self, name, kept)

    def state_dict(self) -> StateDict:
        # As bits, since packed pixels may look like NaN.
        arrays = {name: to_numpy(getattr(self, name)).copy().view(np.int32) for name in _ARRAYS}
        return arrays | {"longest_episode": np.array(self._longest_episode, np.int64)}

    def load_state_dict(self, state: StateDict) -> None:
        vars(self).update({name: state[name].copy().view(np.float32) for name in _ARRAYS})
        self._longest_episode = int(state["longest_episode"])
