"""A whole policy as one torch module: from raw observations, in parts, to actions.

ONNX, by torch's exporter.
"""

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
from surestep.exporting.plain import Head
from surestep.maths.distributions import MASKED
from surestep.nets.network import Inputs
from surestep.nets.torch.distributions import TorchDistribution
from surestep.nets.torch.modules import built_module
from surestep.nets.torch.network import TorchNetwork
from surestep.spaces.observations import Leaf, OneHot, Pixels, View
from surestep.spaces.previous import ACTION, BEFORE, NOW
from surestep.spaces.tree import DISCRETE_SPACES, DiscreteDimensions, Path, name_of

MASK, STATE = "action_mask", "state"


class WholePolicy(nn.Module):
    """A state is the network's, and with see_previous: a 1, the last parts and the last action."""

    def __init__(self, agent: Agent, takes_mask: bool) -> None:
        super().__init__()
        self._policy = policy = agent.learner.policy
        self._head, self._sees_previous = Head(policy.actions), agent.algorithm.see_previous
        if isinstance(policy.actions.continuous, TorchDistribution):
            raise InputError(
                "The onnx format cannot hold your network's distribution. It takes Normal, "
                "tanh-squashed Normal, Categorical and Bernoulli ones."
            )
        self.network = _module_of(agent)
        self._seen = View(agent.spaces.observations, agent.algorithm.critic_only).codec.leaves
        self._widths = [
            leaf.count if isinstance(leaf, Pixels) else leaf.width for leaf in self._seen
        ]
        self._state_sizes = [policy.spec.state_size]
        if self._sees_previous:
            self._state_sizes += [
                1,
                *self._widths,
                policy.actions.options,
                policy.actions.continuous_size,
            ]
        self.input_kinds = {_name("observation", x.path): (x.shape, _dtype(x)) for x in self._seen}
        actions = {_name("action", path) for path in policy.actions.leaves}
        if len(self.input_kinds) < len(self._seen) or len(actions) < len(policy.actions.leaves):
            raise InputError("Two parts of a space get one ONNX name, since a key has a dot.")
        if takes_mask:
            self.input_kinds[MASK] = (policy.actions.options,), torch.bool
        if sum(self._state_sizes):
            self.input_kinds[STATE] = (sum(self._state_sizes),), torch.float32
        self.output_names = [_name("action", path) for path in policy.actions.leaves]
        self.output_names += ["next_state"] * (STATE in self.input_kinds)

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        named, actions = dict(zip(self.input_kinds, given, strict=True)), self._policy.actions
        now = list(map(_columns, self._seen, given))
        parts = dict(zip((leaf.path for leaf in self._seen), now, strict=True))
        memory, *record = named[STATE].split(self._state_sizes, 1) if STATE in named else [None]
        if record:
            parts = self._widened(parts, *record)
        outputs, memory = self.network(self._inputs(parts, memory))
        parameters = self._policy.split(outputs)[1]
        logits = parameters[:, : actions.options]
        if MASK in named:
            logits = logits.where(named[MASK], MASKED)
        choices, one_hot = self._choices(logits)
        values = self._head.box_values(parameters.T).T
        results = [*choices, *self._boxes(values)]
        state = [] if memory is None else [memory]
        if record:
            samples = 0.5 + 0.5 * values.tanh() if actions.style == "beta" else values
            state += [torch.ones_like(parameters[:, :1]), *now, *one_hot, samples]
        return (*results, torch.cat(state, 1)) if state else tuple(results)

    def _widened(
        self, now: dict[Path, Tensor], has_begun: Tensor, *rest: Tensor
    ) -> dict[Any, Tensor]:
        wide: dict[Any, Tensor] = {(ACTION, "choices"): rest[-2], (ACTION, "boxes"): rest[-1]}
        for (path, part), before in zip(now.items(), rest, strict=False):
            wide |= {(NOW, *path): part, (BEFORE, *path): before.where(has_begun > 0, part)}
        return wide

    def _inputs(self, parts: dict[Any, Tensor], memory: Tensor | None) -> Inputs:
        reader, leaves = self._policy.normalizer.read, self._policy.view.codec.leaves
        numbers = [parts[leaf.path] for leaf in leaves if not isinstance(leaf, Pixels)]
        vectors = torch.cat(numbers or [parts[leaves[0].path][:, :0]], 1)
        if numbers:
            mean, inverse_std, low, high = map(_constant, reader.constants)
            vectors = ((vectors - mean) * inverse_std).maximum(low).minimum(high)
        pixels = None
        if pictures := [leaf for leaf in leaves if isinstance(leaf, Pixels)]:
            padded = (
                nn.functional.pad(parts[x.path], (0, 4 * x.width - x.count)) for x in pictures
            )
            pixels = torch.cat(list(padded), 1)
            if scale := reader.pixel_scale:
                pixels = (pixels - _constant(scale.mean)) * _constant(scale.scale)
                pixels = pixels.clamp(-127, 127).round().to(torch.int8)
        return Inputs(vectors, pixels, memory if self._state_sizes[0] else None)

    def _choices(self, logits: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        results, one_hot, first = [], [], 0
        for leaf in self._policy.actions.discrete_leaves.values():
            best = []
            for count in leaf.choices.counts.tolist():
                best.append(logits[:, first : (first := first + count)].argmax(1, keepdim=True))
                one_hot.append((best[-1] == torch.arange(count)).float())
            chosen = torch.cat(best, 1) + torch.tensor(leaf.choices.starts)
            results.append(chosen.reshape(-1, *(leaf.space.shape or ())))
        return results, one_hot

    def _boxes(self, values: Tensor) -> list[Tensor]:
        leaves = list(self._policy.actions.continuous_leaves.values())
        if not leaves:
            return []
        centre, scale, low, high, _ = map(_constant, self._head.box_constants())
        scaled = centre + scale * (values.tanh() if self._head.squashes else values)
        parts = scaled.maximum(low).minimum(high).split([leaf.size for leaf in leaves], 1)
        return [
            (part.round().long() if leaf.rounds else part).reshape(-1, *leaf.space.shape)
            for leaf, part in zip(leaves, parts, strict=True)
        ]


def _module_of(agent: Agent) -> nn.Module:
    network = agent.learner.policy.network
    if isinstance(network, TorchNetwork):
        return network.frozen_module("cpu")
    module = built_module(agent.learner.policy.spec, None, np.random.default_rng(0))
    module.load_state_dict(
        {name: torch.tensor(each) for name, each in network.state_dict().items()}
    )
    return module


def _columns(leaf: Leaf, given: Tensor) -> Tensor:
    flat = given.reshape(-1, leaf.count)
    if not isinstance(leaf, OneHot):
        return flat.float()
    choices = DiscreteDimensions.of(leaf.space)
    owners = np.repeat(np.arange(leaf.count), choices.counts)
    values = np.arange(leaf.width) + (choices.starts - choices.offsets)[owners]
    return (flat.index_select(1, torch.tensor(owners)) == torch.tensor(values)).float()


def _dtype(leaf: Leaf) -> torch.dtype:
    if isinstance(leaf, Pixels):
        return torch.uint8
    return torch.int64 if isinstance(leaf.space, DISCRETE_SPACES) else torch.float32


def _name(role: str, path: Path) -> str:
    return name_of((role, *path))


def _constant(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


OPSET = 18


def onnx_content(agent: Agent, takes_mask: bool) -> bytes:
    policy = WholePolicy(agent, takes_mask).eval().requires_grad_(False)
    try:
        model = _exported(policy, any_batch=True)
    except torch.onnx.OnnxExporterError:
        model = None
    if model is None or not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        try:
            model = _exported(policy, any_batch=False)
        except torch.onnx.OnnxExporterError as error:
            reason = summary(error.__cause__ or error).splitlines()[0][:300]
            raise InputError(f"The onnx format cannot hold this network ({reason}).") from None
        log.warning(
            "The network fixes its batch size, so the model takes one observation at a time. "
            "Write x.shape[0], and not len(x), to lift that."
        )
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model.SerializeToString()


def _exported(policy: WholePolicy, any_batch: bool) -> Any:
    rows, batch = 3 if any_batch else 1, {0: torch.export.Dim("batch")}
    trial = tuple(
        torch.zeros(rows, *shape, dtype=kind) for shape, kind in policy.input_kinds.values()
    )
    with torch.no_grad(), _hushed():
        program: Any = torch.onnx.export(
            policy,
            trial,
            input_names=list(policy.input_kinds),
            output_names=policy.output_names,
            dynamic_shapes=((batch,) * len(trial),) if any_batch else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    return program.model_proto


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter talks about its own insides."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
