"""The export of a policy as an ONNX model, through torch's exporter."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surestep.agent import Agent
from surestep.errors import InputError, log, summary
from surestep.exporting.source_files import ActionHead, header_of
from surestep.maths.distributions import MASKED
from surestep.nets.network import Inputs
from surestep.nets.torch.distributions import TorchDistribution
from surestep.nets.torch.modules import built_module
from surestep.nets.torch.network import TorchNetwork
from surestep.spaces.observations import Leaf, OneHot, Pixels, View
from surestep.spaces.previous import ACTION, BEFORE, NOW
from surestep.spaces.tree import DISCRETE_SPACES, DiscreteDimensions, Path, name_of

MASK, STATE = "action_mask", "state"  # the names of the optional inputs
OPSET = 18


def onnx_content(agent: Agent, takes_mask: bool) -> bytes:
    """Return the bytes of the ONNX model, which takes any batch size if the network allows."""
    policy = OnnxPolicy(agent, takes_mask).eval().requires_grad_(False)
    try:
        model = _export_model(policy, any_batch=True)
    except torch.onnx.OnnxExporterError:
        model = None
    if model is None or not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        try:
            model = _export_model(policy, any_batch=False)
        except torch.onnx.OnnxExporterError as error:
            reason = summary(error.__cause__ or error).splitlines()[0][:300]
            raise InputError(f"The onnx format cannot hold this network ({reason}).") from None
        log.warning(
            "The network fixes its batch size, so the model takes one observation at a time. "
            "Write x.shape[0], and not len(x), to lift that."
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # they are stack traces, with the exporting machine's paths
    model.doc_string = "\n".join(header_of(agent))
    return model.SerializeToString()


def _export_model(policy: "OnnxPolicy", any_batch: bool) -> Any:
    """Run torch's exporter, for any batch size or for a batch of one."""
    size, batch = 3 if any_batch else 1, {0: torch.export.Dim("batch")}
    example = tuple(
        torch.zeros(size, *shape, dtype=dtype) for shape, dtype in policy.input_specs.values()
    )
    with torch.no_grad(), _silenced():
        program: Any = torch.onnx.export(
            policy,
            example,
            input_names=list(policy.input_specs),
            output_names=policy.output_names,
            dynamic_shapes=((batch,) * len(example),) if any_batch else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    return program.model_proto


@contextmanager
def _silenced() -> Iterator[None]:
    """Suppress the logs, warnings and prints in which the exporter describes its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class OnnxPolicy(nn.Module):
    """A whole policy as one torch module, from the parts of a raw observation to the actions.

    `input_specs` has the shape and dtype of each input, by name and in order. The `state` input
    begins with the recurrent layer's state. With see_previous it goes on with a 1 (0 at an
    episode's start), the previous observation's parts, and the previous action.
    """

    def __init__(self, agent: Agent, takes_mask: bool) -> None:
        super().__init__()
        self._policy = policy = agent.learner.policy
        self._head = ActionHead(policy.actions)
        if isinstance(policy.actions.continuous, TorchDistribution):
            raise InputError(
                "The onnx format cannot hold your network's distribution. It takes Normal, "
                "tanh-squashed Normal, Categorical and Bernoulli ones."
            )
        self.network = _torch_module(agent)
        self._leaves = View(agent.spaces.observations, agent.algorithm.critic_only).codec.leaves
        widths = [leaf.count if isinstance(leaf, Pixels) else leaf.width for leaf in self._leaves]
        self._state_sizes = [policy.spec.state_size]
        if agent.algorithm.see_previous:
            action_sizes = policy.actions.options, policy.actions.continuous_size
            self._state_sizes += [1, *widths, *action_sizes]
        self.input_specs = {
            _onnx_name("observation", x.path): (x.shape, _dtype(x)) for x in self._leaves
        }
        actions = {_onnx_name("action", path) for path in policy.actions.leaves}
        if len(self.input_specs) < len(self._leaves) or len(actions) < len(policy.actions.leaves):
            raise InputError("Two parts of a space get one ONNX name, since a key has a dot.")
        if takes_mask:
            self.input_specs[MASK] = (policy.actions.options,), torch.bool
        if sum(self._state_sizes):
            self.input_specs[STATE] = (sum(self._state_sizes),), torch.float32
        self.output_names = [_onnx_name("action", path) for path in policy.actions.leaves]
        if STATE in self.input_specs:
            self.output_names.append("next_state")

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        """Return the outputs in `output_names`, for the inputs in `input_specs`."""
        named, actions = dict(zip(self.input_specs, given, strict=True)), self._policy.actions
        now = list(map(_encode, self._leaves, given))
        parts = dict(zip((leaf.path for leaf in self._leaves), now, strict=True))
        recurrent, *previous = (
            named[STATE].split(self._state_sizes, 1) if STATE in named else [None]
        )
        if previous:
            parts = self._with_previous_step(parts, *previous)
        outputs, recurrent = self.network(self._network_inputs(parts, recurrent))
        parameters = self._policy.split(outputs)[1]
        logits = parameters[:, : actions.options]
        if MASK in named:
            logits = logits.where(named[MASK], MASKED)
        discrete, one_hot = self._discrete_actions(logits)
        values = self._head.continuous_values(parameters.T).T
        results = [*discrete, *self._continuous_actions(values)]
        state = [] if recurrent is None else [recurrent]
        if previous:
            samples = 0.5 + 0.5 * values.tanh() if actions.style == "beta" else values
            state += [torch.ones_like(parameters[:, :1]), *now, *one_hot, samples]
        return (*results, torch.cat(state, 1)) if state else tuple(results)

    def _with_previous_step(
        self, now: dict[Path, Tensor], has_begun: Tensor, *rest: Tensor
    ) -> dict[Any, Tensor]:
        """Return the observation's parts, widened by the previous observation and action.

        At an episode's start, the current observation stands in for the previous one.
        """
        wide: dict[Any, Tensor] = {(ACTION, "choices"): rest[-2], (ACTION, "boxes"): rest[-1]}
        for (path, part), before in zip(now.items(), rest, strict=False):
            wide |= {(NOW, *path): part, (BEFORE, *path): before.where(has_begun > 0, part)}
        return wide

    def _network_inputs(self, parts: dict[Any, Tensor], recurrent: Tensor | None) -> Inputs:
        """Normalise the encoded parts of the observation, as the agent's normaliser does."""
        reader, leaves = self._policy.normalizer.read, self._policy.view.codec.leaves
        numbers = [parts[leaf.path] for leaf in leaves if not isinstance(leaf, Pixels)]
        vectors = torch.cat(numbers or [parts[leaves[0].path][:, :0]], 1)
        if numbers:
            mean, inverse_std, low, high = map(_constant, reader.constants)
            vectors = ((vectors - mean) * inverse_std).maximum(low).minimum(high)
        pixels = None
        if images := [leaf for leaf in leaves if isinstance(leaf, Pixels)]:
            padded = (nn.functional.pad(parts[x.path], (0, 4 * x.width - x.count)) for x in images)
            pixels = torch.cat(list(padded), 1)
            if scale := reader.pixel_scale:
                pixels = (pixels - _constant(scale.mean)) * _constant(scale.scale)
                pixels = pixels.clamp(-127, 127).round().to(torch.int8)
        return Inputs(vectors, pixels, recurrent if self._state_sizes[0] else None)

    def _discrete_actions(self, logits: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the most likely discrete actions, and their one-hot encodings."""
        results, one_hot, first = [], [], 0
        for leaf in self._policy.actions.discrete_leaves.values():
            best = []
            for count in leaf.dimensions.counts.tolist():
                best.append(logits[:, first : (first := first + count)].argmax(1, keepdim=True))
                one_hot.append((best[-1] == torch.arange(count)).float())
            chosen = torch.cat(best, 1) + torch.tensor(leaf.dimensions.starts)
            results.append(chosen.reshape(-1, *(leaf.space.shape or ())))
        return results, one_hot

    def _continuous_actions(self, values: Tensor) -> list[Tensor]:
        """Scale, clip and round the continuous values, and split them into the action's parts."""
        leaves = list(self._policy.actions.continuous_leaves.values())
        if not leaves:
            return []
        centre, scale, low, high, _ = map(_constant, self._head.continuous_constants())
        scaled = centre + scale * (values.tanh() if self._head.squashes else values)
        parts = scaled.maximum(low).minimum(high).split([leaf.size for leaf in leaves], 1)
        return [
            (part.round().long() if leaf.rounds else part).reshape(-1, *leaf.space.shape)
            for leaf, part in zip(leaves, parts, strict=True)
        ]


def _torch_module(agent: Agent) -> nn.Module:
    """Return the policy's network as a torch module, which is built if the network is NumPy's."""
    network = agent.learner.policy.network
    if isinstance(network, TorchNetwork):
        return network.frozen_module("cpu")
    module = built_module(agent.learner.policy.spec, None, np.random.default_rng(0))
    module.load_state_dict(
        {name: torch.tensor(array) for name, array in network.state_dict().items()}
    )
    return module


def _encode(leaf: Leaf, given: Tensor) -> Tensor:
    """Return one part of the observation as floats [batch, width], one-hot if it is discrete."""
    flat = given.reshape(-1, leaf.count)
    if not isinstance(leaf, OneHot):
        return flat.float()
    dimensions = DiscreteDimensions.of(leaf.space)
    owners = np.repeat(np.arange(leaf.count), dimensions.counts)
    values = np.arange(leaf.width) + (dimensions.starts - dimensions.offsets)[owners]
    return (flat.index_select(1, torch.tensor(owners)) == torch.tensor(values)).float()


def _dtype(leaf: Leaf) -> torch.dtype:
    """Return the dtype of the model's input for one part of the observation."""
    if isinstance(leaf, Pixels):
        return torch.uint8
    return torch.int64 if isinstance(leaf.space, DISCRETE_SPACES) else torch.float32


def _onnx_name(role: str, path: Path) -> str:
    """Return the name of an input or an output, such as "observation.camera"."""
    return name_of((role, *path))


def _constant(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
