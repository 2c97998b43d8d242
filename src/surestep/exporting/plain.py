"""From a policy's parameters to its most likely action, as plain numbers.

A policy that is only layers, as the arrays that the NumPy and the C file hold.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.agent import Agent
from surestep.errors import InputError
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import Leaf


@dataclass(frozen=True)
class Head:
    """The parameters begin with the choices' logits. Then come the boxes' values.

    A box's action is centre + scale * value, after any tanh, and then clipped.
    """

    actions: ActionCodec

    @property
    def squashes(self) -> bool:
        return self.actions.style in ("squashed", "beta")

    def box_values(self, parameters: Any) -> Any:
        """Linear in the parameters, which are the first axis."""
        first, size = self.actions.options, self.actions.continuous_size
        values = parameters[first : first + size]
        if self.actions.style == "beta":  # its mode is (1 + tanh((a - b) / 2)) / 2
            return 0.5 * (values - parameters[first + size : first + 2 * size])
        return values

    def box_constants(self) -> list[np.ndarray]:
        """Centre, scale, low and high, and whether it is a whole number."""
        parts = [
            (x.centre, x.scale, x.space.low.ravel(), x.space.high.ravel(), [x.rounds] * x.size)
            for x in self.actions.continuous_leaves.values()
        ]
        centre, scale, *rest = (np.concatenate([[], *(x[i] for x in parts)]) for i in range(5))
        if self.actions.style == "beta":
            centre, scale = centre + scale / 2, scale / 2
        largest = float(np.finfo(np.float32).max)
        return [each.clip(-largest, largest) for each in (centre, scale, *rest)]


BANNER = "A policy that surestep trained"


@dataclass(frozen=True)
class PlainPolicy:
    leaves: list[Leaf]
    statistics: list[np.ndarray]  # mean, inverse std, low and high
    layers: list[tuple[np.ndarray, np.ndarray]]  # the last gives logits, then the boxes' values
    activation: str
    head: Head
    title: str

    @classmethod
    def of(cls, agent: Agent, format_name: str) -> "PlainPolicy":
        policy = agent.learner.policy
        beyond = {
            "a network of your own": agent.network is not None,
            "image observations": policy.view.codec.has_images,
            f"memory ({agent.algorithm.memory})": policy.spec.state_size,
            "see_previous": agent.algorithm.see_previous,
        }
        for what in filter(beyond.get, beyond):
            raise InputError(f"The {format_name} format cannot hold {what}. Use --format onnx.")
        state, shape, head = policy.network.state_dict(), policy.spec.shape(), Head(policy.actions)
        *hidden, last = (
            (state[f"layers.{number}.weight"], state[f"layers.{number}.bias"])
            for number in range(len(shape.widths) - 1)
        )
        extras = shape.widths[-1] + shape.free - policy.distribution.parameter_size
        weight, bias = (
            np.concatenate(
                [each[extras:][: policy.actions.options], head.box_values(each[extras:])]
            )
            for each in last
        )
        title = f"{BANNER} by {agent.algorithm.name}, for {agent.steps:,} steps."
        leaves, statistics = policy.view.codec.leaves, policy.normalizer.read.constants
        return cls(leaves, statistics, [*hidden, (weight, bias)], shape.activation, head, title)
