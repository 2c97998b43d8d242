"""Random generators, each derived from the run's seed, a purpose and a place in the run.

A generator is derived whenever it is needed and never carried along. So no random number depends on
how the work is split between processes, and a checkpoint has no generator to save.
"""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """What a generator is used for. The values enter the seed, so changing one changes results."""

    POLICY_WEIGHTS = 0
    CRITIC_WEIGHTS = 1
    ENVIRONMENT = 2
    ACTIONS = 3
    MINIBATCHES = 4
    FISHER_ROWS = 5
    EVALUATION = 6
    PREDICTION = 7
    OWN_LOOP = 8
    POLICY_MINIBATCHES = 9
    SECOND_CRITIC_WEIGHTS = 10
    CLONING = 11


def rng_for(seed: int, purpose: Purpose, *place: int) -> np.random.Generator:
    """Return the generator for a purpose and a place, such as an environment's index and a step."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(purpose), *place)))


def draw_reset_seed(rng: np.random.Generator) -> int:
    """Draw a seed for `env.reset` that fits a C int, as many simulators need."""
    return int(rng.integers(2**31))
