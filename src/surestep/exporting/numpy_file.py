"""One Python file that needs only NumPy: the template, and the policy's numbers after it."""

import base64
import pprint
from importlib import resources
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.exporting.plain import PlainPolicy
from surestep.spaces.observations import OneHot
from surestep.spaces.tree import DiscreteDimensions, assemble


def numpy_source(policy: PlainPolicy) -> str:
    actions = policy.head.actions
    numbers = {
        "observations": [
            (leaf.path, leaf.shape, _choices(leaf.space) if isinstance(leaf, OneHot) else None)
            for leaf in policy.leaves
        ],
        "statistics": list(map(_packed, policy.statistics)),
        "layers": [(_packed(weight), _packed(bias)) for weight, bias in policy.layers],
        "activation": policy.activation,
        "choices": [x for leaf in actions.discrete_leaves.values() for x in _choices(leaf.space)],
        "squashes": policy.head.squashes,
        "boxes": [each.tolist() for each in policy.head.box_constants()],
        "parts": [(leaf.space.shape, str(leaf.space.dtype)) for leaf in actions.leaves.values()],
        "nesting": assemble(actions.space, {path: n for n, path in enumerate(actions.leaves)}),
    }
    template = (resources.files(__package__) / "numpy_template.py").read_text()
    literal = pprint.pformat(numbers, width=100, compact=True, sort_dicts=False)
    return f"# {policy.title}\n{template.rstrip().removesuffix('{}')}{literal}\n"


def _choices(space: gym.Space) -> list[tuple[int, int]]:
    return list(map(tuple, DiscreteDimensions.of(space).pairs.tolist()))


def _packed(array: np.ndarray) -> tuple[Any, bytes]:
    return tuple(map(int, array.shape)), base64.b64encode(array.astype("<f4").tobytes())
