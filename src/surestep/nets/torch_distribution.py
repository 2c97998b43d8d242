"""A policy's outputs as a torch distribution over the environment's own actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Independent, kl_divergence, register_kl

from surestep.maths.beta import Beta
from surestep.maths.distributions import MASKED
from surestep.nets.torch_family import TorchFamily
from surestep.spaces.actions import ActionCodec, BoxActions, ChoiceActions
from surestep.spaces.tree import assemble


def torch_distribution(parameters: Tensor, codec: ActionCodec) -> Distribution:
    if isinstance(codec.continuous, TorchFamily):
        return codec.continuous.distribution(parameters)
    choices, boxes = codec.choice_leaves.values(), codec.box_leaves.values()
    widths = [leaf.options for leaf in choices] + 2 * [leaf.size for leaf in boxes]
    columns = parameters.split(widths, 1)
    firsts, seconds = columns[len(choices) :], columns[len(choices) + len(boxes) :]
    parts = [*map(_choices, choices, columns), *map(_box, boxes, firsts, seconds)]
    if () in codec.leaves:
        return parts[0]
    return Joint(assemble(codec.space, dict(zip(codec.leaves, parts, strict=True))))


def _choices(leaf: ChoiceActions, logits: Tensor) -> Distribution:
    event = leaf.space.shape or ()
    groups = logits.masked_fill(logits <= MASKED, -math.inf).T.split(leaf.choices.counts.tolist())
    padded = torch.nn.utils.rnn.pad_sequence(list(groups), padding_value=-math.inf)
    choice = distributions.Categorical(
        logits=padded.permute(2, 1, 0).reshape(len(logits), *event, -1)
    )
    return Independent(choice, len(event)) if event else choice


def _box(leaf: BoxActions, first: Tensor, second: Tensor) -> Distribution:
    kind: Any = distributions.Normal
    if leaf.style == "beta":
        kind, (first, second) = (
            distributions.Beta,
            Beta(leaf.size).shapes(torch.hstack([first, second])),
        )
    elif leaf.style == "squashed":
        second = second.exp()
    else:
        centre, scale = (torch.tensor(each).to(first) for each in (leaf.centre, leaf.scale))
        first, second = centre + scale * first, scale * second.exp()
    event = leaf.space.shape
    return Independent(kind(first.reshape(-1, *event), second.reshape(-1, *event)), len(event))


class Joint(Distribution):
    """Independent parts. An event is all their numbers in one vector, in the space's order.

    `parts` holds the distributions in the dicts and tuples of the space.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, parts: Any) -> None:
        self.parts, self.leaves = parts, _leaves(parts)
        self._widths = [leaf.event_shape.numel() for leaf in self.leaves]
        event = torch.Size([sum(self._widths)])
        super().__init__(self.leaves[0].batch_shape, event, validate_args=False)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._joined([leaf.sample(torch.Size(sample_shape)) for leaf in self.leaves])

    @property
    def mode(self) -> Tensor:
        return self._joined([leaf.mode for leaf in self.leaves])

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.leaves, value.split(self._widths, -1), strict=True)
        leading = value.shape[:-1]
        each = [leaf.log_prob(own.reshape(leading + leaf.event_shape)) for leaf, own in pairs]
        return torch.stack(each).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([leaf.entropy() for leaf in self.leaves]).sum(0)

    def _joined(self, values: list[Tensor]) -> Tensor:
        leading = values[0].shape[: values[0].ndim - len(self.leaves[0].event_shape)]
        return torch.cat([value.reshape(*leading, -1).float() for value in values], -1)


@register_kl(Joint, Joint)
def _joint_kl(old: Joint, new: Joint) -> Tensor:
    return torch.stack(list(map(kl_divergence, old.leaves, new.leaves))).sum(0)


def _leaves(parts: Any) -> list[Distribution]:
    if isinstance(parts, Distribution):
        return [parts]
    children = parts.values() if isinstance(parts, dict) else parts
    return [leaf for child in children for leaf in _leaves(child)]
