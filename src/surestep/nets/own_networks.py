"""A user's own torch module: making it, and checking that a trust region can hold it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from surestep.errors import USER_ERRORS, InputError, SurestepError, brief, summary
from surestep.nets.inputs import Inputs
from surestep.nets.torsos import shaped_like_the_space
from surestep.seeds import draw_reset_seed, random_stream
from surestep.spaces.observations import ObservationCodec

if TYPE_CHECKING:
    from surestep.nets.workshop import Design

TRIAL_ROWS = 13


class OwnModule(nn.Module):
    """It stays in eval mode: dropout or batch statistics would change the rollout's policy."""

    def __init__(self, module: nn.Module, codec: ObservationCodec) -> None:
        super().__init__()
        self.module, self.codec = module.cpu().float().eval(), codec

    @classmethod
    def made_by(
        cls, make: Callable[[Any], Any], design: "Design", seed: int, made: list[nn.Module]
    ) -> "OwnModule":
        """`made` holds the agent's other modules, and gets this one."""
        with torch.random.fork_rng(devices=[]), _users_code("Making the network"):
            torch.default_generator.manual_seed(
                draw_reset_seed(random_stream(seed, design.purpose))
            )
            space = design.observations.space
            module = copy.deepcopy(make) if isinstance(make, nn.Module) else make(space)
            if not isinstance(module, nn.Module):
                raise InputError(f"network must return a torch.nn.Module; got {brief(module)}.")
            own = cls(module, design.observations)
            own.trial_output()  # lazy layers get their weights here
        taken = {id(tensor) for other in made for tensor in other.parameters()}
        for name, tensor in module.named_parameters():
            if tensor.requires_grad and id(tensor) in taken:
                raise InputError(
                    f"network gave the policy and the critic the same parameter {name}. Fitting "
                    "the critic would move the policy outside its trust region. Make a new module "
                    "in each call, or freeze the shared part with requires_grad_(False)."
                )
        made.append(module)
        return own

    def forward(self, inputs: Inputs) -> Any:
        # A step that is too long may make a std negative. The search rejects it, if torch lets it.
        validates, Distribution._validate_args = Distribution._validate_args, False
        try:
            return self.module(shaped_like_the_space(self.codec, inputs))
        finally:
            Distribution._validate_args = validates

    @property
    def is_torso(self) -> bool:
        return not _holds_a_distribution(self.trial_output())

    def feature_count(self) -> int:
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
        stream, codec = np.random.default_rng(0), self.codec
        vectors = stream.uniform(0, 1, (TRIAL_ROWS, codec.numbers)).astype(np.float32)
        pixels = stream.integers(0, 256, (TRIAL_ROWS, 4 * (codec.size - codec.numbers)), np.uint8)
        return Inputs(vectors, pixels).converted(torch.from_numpy)

    @torch.no_grad()
    def trial_output(self) -> Any:
        trial = f"The network, tried on {TRIAL_ROWS} observations of {brief(self.codec.space)},"
        with torch.random.fork_rng(devices=[]), _users_code(trial):
            return self(self.trial_inputs())

    @torch.no_grad()
    def check_repeatable(self, outputs: Callable[[Inputs], Tensor]) -> None:
        """The rollout and the update call it on different batches, and must see one policy."""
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
    try:
        yield
    except SurestepError:
        raise
    except USER_ERRORS as error:
        raise InputError(f"{what} raised {summary(error)}").caused_by(error) from error
