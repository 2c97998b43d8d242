"""A user's module that is a whole policy: its distributions or actions, as rows of parameters."""

from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from surestep.errors import InputError, brief
from surestep.maths.distributions import MASKED
from surestep.nets.inputs import Inputs
from surestep.nets.modules import FreeOutputs
from surestep.nets.own_networks import TRIAL_ROWS, OwnModule
from surestep.nets.torch_family import TorchFamily, base_of
from surestep.settings.algorithms import Algorithm
from surestep.settings.replay import Replay
from surestep.spaces.actions import ActionCodec, BoxActions, ChoiceActions
from surestep.spaces.tree import BadValue, part_of

if TYPE_CHECKING:
    from surestep.nets.workshop import Design


class OwnPolicy(FreeOutputs):
    centre: Tensor
    scale: Tensor

    def __init__(self, own: OwnModule, actions: ActionCodec, free: np.ndarray, fixed: bool) -> None:
        super().__init__(free, fixed)
        self.torso, self.actions = own, actions
        for name in ("centre", "scale"):
            values = np.concatenate(
                [[], *(getattr(box, name) for box in actions.box_leaves.values())]
            )
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, None]:
        output, actions, rows = self.torso(inputs), self.actions, inputs.rows
        parts = {path: part_of(output, path, "an output") for path in actions.leaves}
        columns = [_logits(parts[path], leaf, rows) for path, leaf in actions.choice_leaves.items()]
        if isinstance(actions.continuous, TorchFamily):
            columns.append(actions.continuous.parameters_of(output, rows))
        elif actions.box_size:
            boxes = [_normal(parts[path], leaf, rows) for path, leaf in actions.box_leaves.items()]
            means, stds = ([box[index] for box in boxes] for index in (0, 1))
            centre, scale = (0, 1) if actions.style == "squashed" else (self.centre, self.scale)
            columns.append((torch.cat(means, 1) - centre) / scale)
            if not len(self.free):
                columns.append((torch.cat(stds, 1) / scale).log())
        return self.with_free(torch.cat(columns, 1)), None


def own_policy(
    own: OwnModule, settings: Algorithm, design: "Design", default: ActionCodec
) -> tuple[OwnPolicy, ActionCodec]:
    gives_actions = own.is_torso
    decided = {"memory": ("none",), "distribution": ("gaussian",)}
    decided["std"] = ("learned", "fixed") if gives_actions else ("learned",)  # type: ignore[assignment]
    if isinstance(settings, Replay) and not gives_actions:
        del decided["distribution"]  # its default follows the space, and the module's own counts
    for name, allowed in decided.items():
        if getattr(settings, name) not in allowed:
            raise InputError(
                f"{name} = {getattr(settings, name)!r} needs a network that returns features. "
                f"Yours returns {'actions' if gives_actions else 'a distribution'}."
            )
    rows = TRIAL_ROWS
    try:
        output = own.trial_output()
        actions = default if gives_actions else _codec_for(output, default)
        free = design.first_outputs[len(design.first_outputs) - design.free * gives_actions :]
        policy = OwnPolicy(own, actions, free, design.free_is_fixed)
        with torch.no_grad():
            for rows in (TRIAL_ROWS, 1):  # squeeze() shows only on a single row
                policy(own.trial_inputs()[:rows])
    except BadValue as error:
        raise InputError(
            f"For a batch of {rows} and the action space {brief(default.space)}, "
            f"the network returned {error}."
        ) from None
    own.check_repeatable(lambda inputs: policy(inputs)[0])
    if not any(tensor.requires_grad and tensor.numel() for tensor in policy.parameters()):
        raise InputError("The network has no parameter that requires a gradient.")
    return policy, actions


def _codec_for(output: Any, default: ActionCodec) -> ActionCodec:
    boxes = {leaf: part_of(output, path, "an output") for path, leaf in default.box_leaves.items()}
    styles = {_style(part, leaf) for leaf, part in boxes.items()} or {"gaussian"}
    if styles <= {"gaussian"} or styles == {"squashed"}:
        return ActionCodec(default.space, styles.pop())
    if not isinstance(default.space, gym.spaces.Box):
        raise BadValue(
            "unlike distributions for its boxes; they must be all Normal, or all squashed"
        )
    return ActionCodec(
        default.space, styles.pop(), TorchFamily(output, TRIAL_ROWS, default.box_size)
    )


def _style(part: Any, leaf: BoxActions) -> str:
    if not isinstance(part, Distribution):
        raise BadValue(f"{brief(part)} for a Box, among distributions")
    base = base_of(part)
    if type(base) is distributions.Normal:
        return "gaussian"
    transforms = getattr(base, "transforms", None)
    if not (transforms and isinstance(transforms[0], distributions.TanhTransform)):
        return "beta" if isinstance(base, distributions.Beta) else "raw"
    bounds = [torch.full(leaf.space.shape, sign) for sign in (-1.0, 1.0)]
    for transform in transforms[1:]:
        bounds = list(map(transform, bounds))
    reaches = all(map(np.allclose, bounds, (leaf.space.low, leaf.space.high)))
    if type(base_of(base.base_dist)) is not distributions.Normal or (
        transforms[1:] and not reaches
    ):
        raise BadValue("a tanh that is not of a Normal, or is not scaled to the space's bounds")
    return "squashed"


def _normal(part: Any, leaf: BoxActions, rows: int) -> tuple[Tensor, Any]:
    """The mean and the std. Plain actions have no std."""
    if not isinstance(part, Distribution):
        return _in_rows(part, rows, leaf.size, "actions"), None
    base = base_of(part)
    normal = base_of(base.base_dist) if leaf.style == "squashed" else base
    return _in_rows(normal.loc, rows, leaf.size, "a Normal"), normal.scale.reshape(rows, -1)


def _logits(part: Any, leaf: ChoiceActions, rows: int) -> Tensor:
    logits = []
    for each in part if isinstance(part, list | tuple) else [part]:
        base = base_of(each)
        if isinstance(base, distributions.Bernoulli):
            base = torch.stack([torch.zeros_like(base.logits), base.logits], -1)
        elif isinstance(base, distributions.Categorical | distributions.OneHotCategorical):
            base = base.logits
        logits.append(_in_rows(base, rows, None, "logits"))
    return _in_rows(torch.cat(logits, 1), rows, leaf.options, "logits").clamp(min=MASKED)


def _in_rows(values: Any, rows: int, width: int | None, what: str) -> Tensor:
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        raise BadValue(f"{brief(values)}, where {what} should be")
    if values.shape[:1] != (rows,) or values.numel() != rows * (width or values[0].numel()):
        wanted = f"({rows}, {width or '...'})"
        raise BadValue(f"{what} of shape {tuple(values.shape)}, and not {wanted}")
    return values.reshape(rows, -1)
