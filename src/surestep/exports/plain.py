"""A policy that is only layers, as the arrays that the NumPy and the C file hold."""

from dataclasses import dataclass

import numpy as np

from surestep.agent import Agent
from surestep.errors import InputError
from surestep.exports.heads import Head
from surestep.spaces.observations import Leaf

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
            "image observations": policy.view.codec.has_pictures,
            f"memory ({agent.algorithm.memory})": policy.design.state_size,
            "see_previous": agent.algorithm.see_previous,
        }
        for what in filter(beyond.get, beyond):
            raise InputError(f"The {format_name} format cannot hold {what}. Use --format onnx.")
        state, shape, head = policy.network.state(), policy.design.shape(), Head(policy.actions)
        *hidden, last = (
            (state[f"layers.{number}.weight"], state[f"layers.{number}.bias"])
            for number in range(len(shape.widths) - 1)
        )
        extras = shape.widths[-1] + shape.free - policy.family.parameter_size
        weight, bias = (
            np.concatenate(
                [each[extras:][: policy.actions.options], head.box_values(each[extras:])]
            )
            for each in last
        )
        title = f"{BANNER} by {agent.algorithm.name}, for {agent.steps:,} steps."
        leaves, statistics = policy.view.codec.leaves, policy.normalizer.read.constants
        return cls(leaves, statistics, [*hidden, (weight, bias)], shape.activation, head, title)
