"""An actor whose observations, noise and actions are all tensors on one device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.maths.distributions import MASKED, Gaussian
from surestep.nets.actor import Actor, ActorOutput
from surestep.spaces.actions import ContinuousActions


@dataclass(frozen=True)
class DeviceActor(Actor):
    """Acts as `Actor` does, for one Discrete, or for one Box with a Gaussian."""

    device: str = "cpu"

    def act(
        self, observations: Any, states: Any, invalid: Any, noise: Any, first_row: int | None = None
    ) -> ActorOutput:
        parameters: Any
        parameters, states = self.policy_function(observations, states, None)
        if invalid is not None:
            parameters = parameters.masked_fill(invalid, MASKED)
        leaf, distribution = self.codec.leaves[()], self.codec.distribution
        if isinstance(distribution, Gaussian):
            mean, log_std = distribution.split(parameters)
            samples = mean + log_std.exp() * noise
            centre, scale, low, high = self._box
            squashed = samples.tanh() if self.codec.style == "squashed" else samples
            actions = (squashed * scale + centre).clamp(low, high)
            actions = actions.reshape(len(actions), *leaf.space.shape or ())
        else:
            samples = (parameters + noise).argmax(1, keepdim=True)
            actions = samples[:, 0] + int(getattr(leaf.space, "start", 0))
        return ActorOutput(actions, samples, parameters, states)

    @cached_property
    def _box(self) -> list[Tensor]:
        box = self.codec.leaves[()]
        assert isinstance(box, ContinuousActions)
        constants = box.centre, box.scale, box.space.low, box.space.high
        return [torch.tensor(np.ravel(x), dtype=torch.float32).to(self.device) for x in constants]
