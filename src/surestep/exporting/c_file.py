"""One C file with no dependency, not even on libm: the policy's numbers, and the template."""

import json
import math
import re
import textwrap
from collections.abc import Iterable
from importlib import resources
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.exporting.plain import PlainPolicy
from surestep.spaces.observations import OneHot
from surestep.spaces.tree import DiscreteDimensions, Path, leaves_of, name_of


def c_source(policy: PlainPolicy) -> str:
    actions, (inputs, *_) = policy.head.actions, policy.statistics
    seen = {leaf.path: leaf.space for leaf in policy.leaves}
    acted = leaves_of(actions.space, "action")
    # For each number of an observation: where its choices start, and their count or else 0.
    pairs = [
        DiscreteDimensions.of(leaf.space).pairs
        if isinstance(leaf, OneHot)
        else np.zeros((leaf.count, 2))
        for leaf in policy.leaves
    ]
    choices = [
        np.zeros((0, 2)),
        *(DiscreteDimensions.of(x.space).pairs for x in actions.discrete_leaves.values()),
    ]
    spans = _spans(acted)
    places = [place for path in actions.leaves for place in spans[path]]
    widths = [len(inputs), *(len(bias) for _, bias in policy.layers)]
    sizes = {
        "SURESTEP_OBSERVATION_SIZE": sum(map(len, pairs)),
        "SURESTEP_ACTION_SIZE": len(places),
        "SURESTEP_MASK_SIZE": actions.options,
        "POLICY_CHOICES": sum(map(len, choices)),
        "POLICY_LAYERS": len(policy.layers),
        "POLICY_WIDEST": max(widths),
        "POLICY_SQUASHES": int(policy.head.squashes),
        f"POLICY_{policy.activation.upper()}": 1,
    }
    arrays = [
        _array("long long", "observed", pairs),
        _array("float", "statistics", [np.stack(policy.statistics, 1)]),
        _array("int", "widths", [widths]),
        _array("float", "weights", (np.c_[bias, weight] for weight, bias in policy.layers)),
        _array("long long", "choices", choices),
        _array("double", "boxes", [np.stack(policy.head.box_constants(), 1)]),
        _array("int", "places", [places]),
    ]
    layout = [*_layout("observation", seen), *_layout("action", acted)]
    return "\n".join(
        [
            f"/* {policy.title}\n *",
            *(f" * {line}" for line in layout),
            " */",
            *(f"#define {name} {value}" for name, value in sizes.items()),
            *arrays,
            (resources.files(__package__) / "c_template.c").read_text(),
        ]
    )


def _spans(leaves: dict[Path, gym.Space]) -> dict[Path, range]:
    spans, first = {}, 0
    for path, space in leaves.items():
        spans[path] = range(first, first := first + math.prod(space.shape or ()))
    return spans


def _layout(role: str, leaves: dict[Path, gym.Space]) -> list[str]:
    lines = []
    for path, span in _spans(leaves).items():
        # A key must not end the comment, or form a trigraph.
        key = re.sub(r"[*?]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(name_of(path)))
        kind = f"{type(leaves[path]).__name__} of shape {leaves[path].shape}"
        lines.append(f"{role}[{span[0]}..{span[-1]}]: {f'{key}, ' if path else ''}{kind}")
    return lines


def _array(kind: str, name: str, parts: Iterable[Any]) -> str:
    """With a 0 after its numbers, since C has no empty arrays."""
    values = np.concatenate([*map(np.ravel, parts), [0]]).tolist()
    written = {"float": "{:.8e}f", "double": "{:.17g}"}.get(kind, "{:.0f}").format
    lines = textwrap.fill(", ".join(map(written, values)), 96, break_on_hyphens=False)
    return f"\nstatic const {kind} policy_{name}[] = {{\n{textwrap.indent(lines, '    ')}\n}};"
