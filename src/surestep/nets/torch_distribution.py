"""A policy's outputs as a torch distribution over the environment's own actions."""

import math

import torch
from torch import Tensor, distributions

from surestep.spaces.actions import ActionCodec, BoxActions, ChoiceActions


def torch_distribution(parameters: Tensor, codec: ActionCodec) -> distributions.Distribution:
    event = codec.space.shape or ()
    if isinstance(codec, BoxActions):
        mean, log_std = codec.family.split(parameters)
        centre, scale = (torch.tensor(each).to(mean) for each in (codec.centre, codec.scale))
        normal = distributions.Normal(
            (centre + scale * mean).reshape(-1, *event), (scale * log_std.exp()).reshape(-1, *event)
        )
        return distributions.Independent(normal, len(event))
    assert isinstance(codec, ChoiceActions)
    groups = parameters.T.split(codec.choices.counts.tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(groups), padding_value=-math.inf)
    logits = padded.permute(2, 1, 0).reshape(len(parameters), *event, -1)
    choice = distributions.Categorical(logits=logits)
    return distributions.Independent(choice, len(event)) if event else choice
