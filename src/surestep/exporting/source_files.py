"""The export of a multilayer perceptron policy as one source file, in Python or in C.

Each file is a template, numpy_template.py or c_template.c, with the policy's numbers added.
"""

import base64
import json
import math
import pprint
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.agent import Agent
from surestep.errors import InputError
from surestep.nets.spec import LAYER_NORM_EPSILON
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import Leaf, OneHot
from surestep.spaces.tree import DiscreteDimensions, Path, assemble, leaves_of, name_of

BANNER = "A policy that surestep trained"  # it starts each file, and marks it as safe to overwrite


@dataclass(frozen=True)
class ActionHead:
    """The map from a distribution's parameters to its most likely action, in every format.

    The parameters begin with the logits of the discrete actions. Those of the continuous actions
    follow, and give one value for each action dimension. The action is centre + scale * value,
    after a tanh if the distribution squashes, and is then clipped to its bounds.
    """

    actions: ActionCodec

    @property
    def squashes(self) -> bool:
        """Whether continuous values pass through a tanh before they are scaled."""
        return self.actions.style in ("squashed", "beta")

    def continuous_values(self, parameters: Any) -> Any:
        """Return the values [action dimensions, ...] for the parameters [parameters, ...].

        The map is linear, so it can be folded into the last layer's weight and bias.
        """
        first, size = self.actions.options, self.actions.continuous_size
        values = parameters[first : first + size]
        if self.actions.style == "beta":  # the Beta's mode is (1 + tanh((a - b) / 2)) / 2
            return 0.5 * (values - parameters[first + size : first + 2 * size])
        return values

    def continuous_constants(self) -> list[np.ndarray]:
        """Return the centre, scale, low, high and is-integer arrays of the continuous actions."""
        parts = [
            (x.centre, x.scale, x.space.low.ravel(), x.space.high.ravel(), [x.rounds] * x.size)
            for x in self.actions.continuous_leaves.values()
        ]
        centre, scale, *rest = (np.concatenate([[], *(x[i] for x in parts)]) for i in range(5))
        if self.actions.style == "beta":
            centre, scale = centre + scale / 2, scale / 2
        largest = float(np.finfo(np.float32).max)
        return [array.clip(-largest, largest) for array in (centre, scale, *rest)]


@dataclass(frozen=True)
class MLPPolicy:
    """A policy that consists only of dense layers, as the arrays that a source file holds.

    The last layer gives the logits of the discrete actions, and then the continuous values.
    """

    leaves: list[Leaf]  # the parts of the observation that the policy sees
    statistics: list[np.ndarray]  # the normaliser's mean, inverse std, and clipping bounds
    layers: list[tuple[np.ndarray, np.ndarray]]  # the weight and the bias of each layer
    activation: str
    layer_norm: bool
    skips: list[np.ndarray]  # for each hidden layer after the first, if it has them
    head: ActionHead
    header: list[str]  # the file's first lines

    @classmethod
    def of(cls, agent: Agent, format_name: str) -> "MLPPolicy":
        """Extract an agent's policy, or raise an error that names what the format cannot hold."""
        policy = agent.learner.policy
        unsupported = {
            "a network of your own": agent.network is not None,
            "image observations": policy.view.codec.has_images,
            f"memory ({agent.algorithm.memory})": policy.spec.state_size,
            "see_previous": agent.algorithm.see_previous,
        }
        if what := next((name for name, is_used in unsupported.items() if is_used), None):
            raise InputError(f"The {format_name} format cannot hold {what}. Use --format onnx.")
        state, shape = policy.network.state_dict(), policy.spec.shape()
        head, logits = ActionHead(policy.actions), slice(policy.actions.options)
        *hidden, last = (
            (state[f"layers.{number}.weight"], state[f"layers.{number}.bias"])
            for number in range(len(shape.widths) - 1)
        )
        # Outputs that come before the distribution's parameters, such as a value, are left out.
        extras = shape.widths[-1] + shape.free - policy.distribution.parameter_size
        weight, bias = (
            np.concatenate([array[extras:][logits], head.continuous_values(array[extras:])])
            for array in last
        )
        leaves, statistics = policy.view.codec.leaves, policy.normalizer.read.constants
        layers = [*hidden, (weight, bias)]
        skips = [state[f"skips.{index}"] for index in range(len(shape.skip_widths))]
        options = shape.activation, shape.layer_norm, skips
        return cls(leaves, statistics, layers, *options, head, header_of(agent))


def header_of(agent: Agent) -> list[str]:
    """Return the lines that say what an exported policy is, and what its user must provide."""
    sentences = [f"{BANNER} by {agent.algorithm.name}, for {agent.steps:,} steps."]
    for path, leaf in agent.spaces.actions.continuous_leaves.items():
        low, high = (
            np.array2string(x.ravel(), threshold=32, separator=", ", formatter={"all": str})
            for x in (leaf.space.low, leaf.space.high)
        )
        what = f"The action's part {name_of(path)!a}" if path else "The action"
        sentences.append(f"{what} lies between {low} and {high}.")
    lines = (line for text in [*sentences, *caveats_of(agent)] for line in textwrap.wrap(text, 96))
    return [_for_a_comment(line) for line in lines]


def caveats_of(agent: Agent) -> list[str]:
    """Return what took part in training, and is not in the exported policy."""
    caveats = []
    if wrappers := agent.env_record.wrappers:
        caveats.append(
            f"The policy was trained behind the wrappers {', '.join(wrappers)}, which are not "
            "exported. It takes the observations that they give, and gives what they take."
        )
    if agent.was_masked:
        caveats.append("The policy was trained with action masks, so pass it one as its mask.")
    return caveats


def _for_a_comment(text: str) -> str:
    """Escape whatever could end a comment or a line, or form a trigraph."""
    return re.sub(r"[^ -~]|[*?]|\\$", lambda found: f"\\u{ord(found[0]):04x}", text)


def numpy_source(policy: MLPPolicy) -> str:
    """Return the text of a Python module that needs only NumPy."""
    actions, discrete = policy.head.actions, policy.head.actions.discrete_leaves.values()
    numbers = {
        "observations": [
            (
                leaf.path,
                leaf.shape,
                _option_ranges(leaf.space) if isinstance(leaf, OneHot) else None,
            )
            for leaf in policy.leaves
        ],
        "statistics": list(map(_as_base64, policy.statistics)),
        "layers": [(_as_base64(weight), _as_base64(bias)) for weight, bias in policy.layers],
        "activation": policy.activation,
        "skips": list(map(_as_base64, policy.skips)),
        "layer_norm_epsilon": LAYER_NORM_EPSILON if policy.layer_norm else None,
        "discrete": [pair for leaf in discrete for pair in _option_ranges(leaf.space)],
        "squashes": policy.head.squashes,
        "continuous": [array.tolist() for array in policy.head.continuous_constants()],
        "parts": [(leaf.space.shape, str(leaf.space.dtype)) for leaf in actions.leaves.values()],
        "nesting": assemble(actions.space, {path: n for n, path in enumerate(actions.leaves)}),
    }
    template = (resources.files(__package__) / "numpy_template.py").read_text()
    # The template ends in `_NUMBERS = {}`, whose braces are replaced by the numbers.
    literal = pprint.pformat(numbers, width=100, compact=True, sort_dicts=False)
    header = "".join(f"# {line}\n" for line in policy.header)
    return f"{header}{template.rstrip().removesuffix('{}')}{literal}\n"


def _option_ranges(space: gym.Space) -> list[tuple[int, int]]:
    """Return the first option and the number of options of each dimension of a discrete space."""
    return list(map(tuple, DiscreteDimensions.of(space).pairs.tolist()))


def _as_base64(array: np.ndarray) -> tuple[Any, bytes]:
    """Return an array's shape, and its little-endian float32 bytes in base 64."""
    return tuple(map(int, array.shape)), base64.b64encode(array.astype("<f4").tobytes())


def c_source(policy: MLPPolicy) -> str:
    """Return the text of a C file that has no dependency, not even on libm."""
    actions, (inputs, *_) = policy.head.actions, policy.statistics
    observation_spaces = {leaf.path: leaf.space for leaf in policy.leaves}
    action_spaces = leaves_of(actions.space, "action")
    # For each observation entry: its first option and its number of options, or 0 if not discrete.
    pairs = [
        DiscreteDimensions.of(leaf.space).pairs
        if isinstance(leaf, OneHot)
        else np.zeros((leaf.count, 2))
        for leaf in policy.leaves
    ]
    discrete = [
        np.zeros((0, 2)),
        *(DiscreteDimensions.of(x.space).pairs for x in actions.discrete_leaves.values()),
    ]
    spans = _index_ranges(action_spaces)
    # The network gives discrete actions first. `places` has each one's index in the C array.
    places = [place for path in actions.leaves for place in spans[path]]
    widths = [len(inputs), *(len(bias) for _, bias in policy.layers)]
    sizes = {
        "SURESTEP_OBSERVATION_SIZE": sum(map(len, pairs)),
        "SURESTEP_ACTION_SIZE": len(places),
        "SURESTEP_MASK_SIZE": actions.options,
        "POLICY_DISCRETE_SIZE": sum(map(len, discrete)),
        "POLICY_LAYERS": len(policy.layers),
        "POLICY_WIDEST": max(widths),
        "POLICY_SQUASHES": int(policy.head.squashes),
        f"POLICY_{policy.activation.upper()}": 1,
        **({"POLICY_LAYER_NORM_EPSILON": LAYER_NORM_EPSILON} if policy.layer_norm else {}),
    }
    arrays = [
        _c_array("long long", "observed", pairs),
        _c_array("float", "statistics", [np.stack(policy.statistics, 1)]),
        _c_array("int", "widths", [widths]),
        _c_array("float", "weights", (np.c_[bias, weight] for weight, bias in policy.layers)),
        _c_array("long long", "discrete", discrete),
        _c_array("double", "continuous", [np.stack(policy.head.continuous_constants(), 1)]),
        _c_array("int", "places", [places]),
    ]
    if policy.skips:
        sizes["POLICY_SKIPS"] = 1
        arrays.append(_c_array("float", "skips", policy.skips))
    layout = _layout_comment("observation", observation_spaces)
    layout += _layout_comment("action", action_spaces)
    return "\n".join(
        [
            "/* " + "\n * ".join(policy.header) + "\n *",
            *(f" * {line}" for line in layout),
            " */",
            *(f"#define {name} {value}" for name, value in sizes.items()),
            *arrays,
            (resources.files(__package__) / "c_template.c").read_text(),
        ]
    )


def _index_ranges(leaves: dict[Path, gym.Space]) -> dict[Path, range]:
    """Return the indices that each part of a space takes in a flat array."""
    spans, first = {}, 0
    for path, space in leaves.items():
        spans[path] = range(first, first := first + math.prod(space.shape or ()))
    return spans


def _layout_comment(role: str, leaves: dict[Path, gym.Space]) -> list[str]:
    """Return comment lines that say where each part of a space lies in the C array `role`."""
    lines = []
    for path, span in _index_ranges(leaves).items():
        key = _for_a_comment(json.dumps(name_of(path)))
        kind = f"{type(leaves[path]).__name__} of shape {leaves[path].shape}"
        lines.append(f"{role}[{span[0]}..{span[-1]}]: {f'{key}, ' if path else ''}{kind}")
    return lines


def _c_array(kind: str, name: str, parts: Iterable[Any]) -> str:
    """Return the definition of a C array. A 0 is appended, because C has no empty arrays."""
    values = np.concatenate([*map(np.ravel, parts), [0]]).tolist()
    as_literal = {"float": "{:.8e}f", "double": "{:.17g}"}.get(kind, "{:.0f}").format
    lines = textwrap.fill(", ".join(map(as_literal, values)), 96, break_on_hyphens=False)
    return f"\nstatic const {kind} policy_{name}[] = {{\n{textwrap.indent(lines, '    ')}\n}};"
