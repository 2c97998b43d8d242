"""A user's own torch module: as a torso that gives features, or as the whole policy.

The module is tried on a few random observations first, since a trust region can hold only a policy
that is a plain function of the observation and of its weights.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from surestep.errors import USER_ERRORS, InputError, SurestepError, brief, summary
from surestep.maths.distributions import MASKED
from surestep.nets.network import Inputs
from surestep.nets.spec import NetworkSpec
from surestep.nets.torch.distributions import TorchDistribution, base_of
from surestep.nets.torch.modules import FreeOutputs, shaped_like_the_space
from surestep.settings.algorithms import Algorithm
from surestep.settings.off_policy import OffPolicyAlgorithm
from surestep.settings.soft import SoftSettings
from surestep.spaces.actions import ActionCodec, ContinuousActions, DiscreteActions
from surestep.spaces.observations import ObservationCodec
from surestep.spaces.tree import BadValue, part_of
from surestep.util.seeds import draw_reset_seed, rng_for

TRIAL_ROWS = 13


class UserModule(nn.Module):
    """Runs a user's module on `Inputs`, in eval mode, where dropout cannot change the policy."""

    def __init__(self, module: nn.Module, codec: ObservationCodec) -> None:
        super().__init__()
        self.module, self.codec = module.cpu().float().eval(), codec

    @classmethod
    def made_by(
        cls, make: Callable[[Any], Any], spec: NetworkSpec, seed: int, made: list[nn.Module]
    ) -> "UserModule":
        """Call the user's function, with a seeded generator, and wrap the module that it makes.

        `made` holds the agent's other modules, and gets this one.
        """
        with torch.random.fork_rng(devices=[]), _users_code("Making the network"):
            torch.default_generator.manual_seed(draw_reset_seed(rng_for(seed, spec.purpose)))
            space = spec.observations.space
            module = copy.deepcopy(make) if isinstance(make, nn.Module) else make(space)
            if not isinstance(module, nn.Module):
                raise InputError(f"network must return a torch.nn.Module; got {brief(module)}.")
            user_module = cls(module, spec.observations)
            user_module.trial_output()  # lazy layers get their weights here
        taken = {id(tensor) for other in made for tensor in other.parameters()}
        for name, tensor in module.named_parameters():
            if tensor.requires_grad and id(tensor) in taken:
                raise InputError(
                    f"network gave the policy and the critic the same parameter {name}. Fitting "
                    "the critic would move the policy outside its trust region. Make a new module "
                    "in each call, or freeze the shared part with requires_grad_(False)."
                )
        made.append(module)
        return user_module

    def forward(self, inputs: Inputs) -> Any:
        # A step that is too long may make a std negative. The search rejects it, if torch lets it.
        validates, Distribution._validate_args = Distribution._validate_args, False
        try:
            return self.module(shaped_like_the_space(self.codec, inputs))
        finally:
            Distribution._validate_args = validates

    @property
    def is_torso(self) -> bool:
        """Whether the module returns tensors, and no distribution."""
        return not _holds_a_distribution(self.trial_output())

    def feature_count(self) -> int:
        """Return the width of a torso's output, once it has passed the checks."""
        features = self.trial_output()
        if not (isinstance(features, Tensor) and features.shape[:1] == (TRIAL_ROWS,)):
            got = tuple(features.shape) if isinstance(features, Tensor) else brief(features)
            raise InputError(
                f"For {TRIAL_ROWS} observations, the network must return a tensor of as many rows, "
                f"or a torch distribution; got {got}."
            )
        self.check_repeatable(self)
        return features[0].numel()

    def trial_inputs(self) -> Inputs:
        """Return a few random observations, which are the same in every call."""
        rng, codec = np.random.default_rng(0), self.codec
        vectors = rng.uniform(0, 1, (TRIAL_ROWS, codec.numbers)).astype(np.float32)
        pixels = rng.integers(0, 256, (TRIAL_ROWS, 4 * (codec.size - codec.numbers)), np.uint8)
        return Inputs(vectors, pixels).converted(torch.from_numpy)

    @torch.no_grad()
    def trial_output(self) -> Any:
        trial = f"The network, tried on {TRIAL_ROWS} observations of {brief(self.codec.space)},"
        with torch.random.fork_rng(devices=[]), _users_code(trial):
            return self(self.trial_inputs())

    @torch.no_grad()
    def check_repeatable(self, outputs: Callable[[Inputs], Tensor]) -> None:
        """Refuse a module whose result for a row varies, or depends on the other rows.

        The rollout and the update call it on different batches, and must see the same policy.
        """
        inputs = self.trial_inputs()
        with torch.random.fork_rng(devices=[]), _users_code("The network, tried on a few rows,"):
            first, again, fewer = outputs(inputs), outputs(inputs), outputs(inputs[:5])
        if not torch.allclose(first, again, atol=1e-6, equal_nan=True):
            raise InputError(
                "The network gives different results for the same input, even in eval() mode. "
                "It must not sample, keep state, or apply dropout regardless of `self.training`."
            )
        if first[:5].shape != fewer.shape or not torch.allclose(first[:5], fewer, 1e-3, 1e-4, True):
            raise InputError(
                "The network's result for a row depends on the other rows of its batch, even in "
                "eval() mode. Batch norm needs track_running_stats=True; LayerNorm is safe."
            )


def _holds_a_distribution(output: Any) -> bool:
    if isinstance(output, dict | tuple | list):
        return any(
            map(_holds_a_distribution, output.values() if isinstance(output, dict) else output)
        )
    return isinstance(output, Distribution)


@contextmanager
def _users_code(what: str) -> Iterator[None]:
    """Report an exception in the user's module as bad input, with the user's traceback."""
    try:
        yield
    except SurestepError:
        raise
    except USER_ERRORS as error:
        raise InputError(f"{what} raised {summary(error)}").caused_by(error) from error


class UserPolicy(FreeOutputs):
    """Turns the distributions or actions of a user's module into a row of parameters each."""

    centre: Tensor
    scale: Tensor

    def __init__(
        self, user_module: UserModule, actions: ActionCodec, free: np.ndarray, fixed: bool
    ) -> None:
        super().__init__(free, fixed)
        self.torso, self.actions = user_module, actions
        for name in ("centre", "scale"):
            values = np.concatenate(
                [[], *(getattr(box, name) for box in actions.continuous_leaves.values())]
            )
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, inputs: Inputs) -> tuple[Tensor, None]:
        output, actions, rows = self.torso(inputs), self.actions, inputs.rows
        parts = {path: part_of(output, path, "an output") for path in actions.leaves}
        columns = [
            _logits(parts[path], leaf, rows) for path, leaf in actions.discrete_leaves.items()
        ]
        if isinstance(actions.continuous, TorchDistribution):
            columns.append(actions.continuous.parameters_of(output, rows))
        elif actions.continuous_size:
            continuous = [
                _normal(parts[path], leaf, rows) for path, leaf in actions.continuous_leaves.items()
            ]
            means, stds = ([box[index] for box in continuous] for index in (0, 1))
            centre, scale = (0, 1) if actions.style == "squashed" else (self.centre, self.scale)
            columns.append((torch.cat(means, 1) - centre) / scale)
            if not len(self.free):
                columns.append((torch.cat(stds, 1) / scale).log())
        return self.with_free(torch.cat(columns, 1)), None


def user_policy(
    user_module: UserModule, settings: Algorithm, spec: NetworkSpec, default: ActionCodec
) -> tuple[UserPolicy, ActionCodec]:
    """Wrap a module that is a whole policy, and return it with the codec of its samples."""
    gives_actions = user_module.is_torso
    decided = {"memory": ("none",), "distribution": ("gaussian",)}
    decided["std"] = ("learned", "fixed") if gives_actions else ("learned",)  # type: ignore[assignment]
    if isinstance(settings, OffPolicyAlgorithm) and not gives_actions:
        del decided["distribution"]  # its default follows the space, and the module's own counts
        if isinstance(settings, SoftSettings):
            decided["std"] += ("state_dependent",)
    for name, allowed in decided.items():
        if getattr(settings, name) not in allowed:
            raise InputError(
                f"{name} = {getattr(settings, name)!r} needs a network that returns features. "
                f"Yours returns {'actions' if gives_actions else 'a distribution'}."
            )
    rows = TRIAL_ROWS
    try:
        output = user_module.trial_output()
        actions = default if gives_actions else _codec_for(output, default)
        free = spec.initial_outputs[len(spec.initial_outputs) - spec.free * gives_actions :]
        policy = UserPolicy(user_module, actions, free, spec.free_is_fixed)
        with torch.no_grad():
            for rows in (TRIAL_ROWS, 1):  # squeeze() shows only on a single row
                policy(user_module.trial_inputs()[:rows])
    except BadValue as error:
        raise InputError(
            f"For a batch of {rows} and the action space {brief(default.space)}, "
            f"the network returned {error}."
        ) from None
    user_module.check_repeatable(lambda inputs: policy(inputs)[0])
    if not any(tensor.requires_grad and tensor.numel() for tensor in policy.parameters()):
        raise InputError("The network has no parameter that requires a gradient.")
    return policy, actions


def _codec_for(output: Any, default: ActionCodec) -> ActionCodec:
    """Return the codec that fits the distributions which the module returned."""
    continuous = {
        leaf: part_of(output, path, "an output") for path, leaf in default.continuous_leaves.items()
    }
    styles = {_style(part, leaf) for leaf, part in continuous.items()} or {"gaussian"}
    if styles <= {"gaussian"} or styles == {"squashed"}:
        return ActionCodec(default.space, styles.pop())
    if not isinstance(default.space, gym.spaces.Box):
        raise BadValue(
            "unlike distributions for its Box actions; they must be all Normal, or all squashed"
        )
    return ActionCodec(
        default.space, styles.pop(), TorchDistribution(output, TRIAL_ROWS, default.continuous_size)
    )


def _style(part: Any, leaf: ContinuousActions) -> str:
    """Return the style of `ContinuousActions` that a torch distribution has."""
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


def _normal(part: Any, leaf: ContinuousActions, rows: int) -> tuple[Tensor, Any]:
    """Return the mean and the std, each [rows, size]. Plain actions have no std."""
    if not isinstance(part, Distribution):
        return _in_rows(part, rows, leaf.size, "actions"), None
    base = base_of(part)
    normal = base_of(base.base_dist) if leaf.style == "squashed" else base
    return _in_rows(normal.loc, rows, leaf.size, "a Normal"), normal.scale.reshape(rows, -1)


def _logits(part: Any, leaf: DiscreteActions, rows: int) -> Tensor:
    """Return [rows, options], from discrete distributions or from plain logits."""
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
    """Return a tensor as [rows, width], or raise `BadValue` if it is not that."""
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        raise BadValue(f"{brief(values)}, where {what} should be")
    if values.shape[:1] != (rows,) or values.numel() != rows * (width or values[0].numel()):
        wanted = f"({rows}, {width or '...'})"
        raise BadValue(f"{what} of shape {tuple(values.shape)}, and not {wanted}")
    return values.reshape(rows, -1)
