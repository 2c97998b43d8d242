"""A policy: observation statistics, a network, and the family of its action distribution."""

import math

import numpy as np

from surestep.maths.arrays import Array
from surestep.maths.distributions import Gaussian
from surestep.nets.network import MLPShape, build_mlp
from surestep.nets.normalizer import Normalizer
from surestep.rollout.actor import Actor
from surestep.seeds import Purpose, random_stream
from surestep.settings.algorithms import Algorithm
from surestep.spaces import Spaces

# A small last layer starts every state at nearly the same distribution.
LAST_LAYER_GAIN = 0.01


def policy_shape(settings: Algorithm, spaces: Spaces) -> MLPShape:
    family = spaces.actions.family
    log_stds = family.action_size if isinstance(family, Gaussian) else 0
    widths = (spaces.observations.size, *settings.hidden, family.parameter_size - log_stds)
    return MLPShape(widths, free=log_stds)


class Policy:
    def __init__(self, settings: Algorithm, spaces: Spaces, seed: int, fast: bool) -> None:
        self.spaces = spaces
        self.family = spaces.actions.family
        self.normalizer = Normalizer(
            spaces.observations.size,
            settings.observation_clip,
            enabled=settings.normalize_observations and spaces.observations.continuous,
        )
        shape = policy_shape(settings, spaces)
        stream = random_stream(seed, Purpose.POLICY_WEIGHTS)
        weights = shape.initial_state(stream, LAST_LAYER_GAIN, free=math.log(settings.initial_std))
        self.network = build_mlp(shape, weights, fast)

    def inputs(self, observations: np.ndarray) -> Array:
        """Rows of observations as the networks take them."""
        return self.network.array(self.normalizer.standardize(observations))

    def actor(self) -> Actor:
        return Actor(self.normalizer.standardize, self.network.snapshot(), self.spaces.actions)
