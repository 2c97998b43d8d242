"""The attributes of a user's learner, as arrays and JSON. No pickle, so a file runs no code."""

import json
from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from surestep.errors import log
from surestep.maths.arrays import to_numpy
from surestep.nets.network import State

_CONTAINERS = {"list": list, "tuple": tuple}


class _Unsaveable(Exception):
    pass


class Attributes:
    def __init__(self, owner: Any, ignored: Iterable[str]) -> None:
        self._owner, self._ignored = owner, set(ignored)

    def state(self) -> State:
        arrays: State = {}
        outline = {}
        for name, value in vars(self._owner).items():
            if name in self._ignored or (callable(value) and not hasattr(value, "state_dict")):
                continue
            try:
                outline[name] = _outline(value, arrays)
            except _Unsaveable as error:
                self._ignored.add(name)
                log.warning(
                    f"{type(self._owner).__name__}.{name} is not saved: it holds a {error}, which "
                    "has no state_dict() and load_state_dict()."
                )
        return {**arrays, "outline": np.frombuffer(json.dumps(outline).encode(), np.uint8)}

    def load_state(self, state: State) -> None:
        attributes = vars(self._owner)
        for name, outline in json.loads(state["outline"].tobytes()).items():
            # A file may not replace a method, or what surestep set.
            if name not in self._ignored and not callable(getattr(type(self._owner), name, None)):
                attributes[name] = _restored(
                    outline, state, attributes.get(name), self._owner.device
                )


def _outline(value: Any, arrays: State) -> Any:
    """JSON in which a list is [kind, content], and arrays are named."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.generic):
        return _outline(value.item(), arrays)
    if isinstance(value, np.random.Generator):
        return ["generator", _outline(value.bit_generator.state, arrays)]
    if isinstance(value, torch.Tensor | np.ndarray):
        if (array := to_numpy(value)).dtype.kind not in "biuf":
            raise _Unsaveable(f"{array.dtype} array")
        arrays[name := str(len(arrays))] = array.copy()
        return ["array" if array is value else "tensor", name]
    if hasattr(value, "state_dict"):
        return ["stateful", _outline(value.state_dict(), arrays)]
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return [kind, [[_outline(each, arrays) for each in item] for item in value.items()]]
    if type(value) in (list, tuple, deque):
        return [type(value).__name__, [_outline(item, arrays) for item in value]]
    raise _Unsaveable(type(value).__name__)


def _restored(outline: Any, arrays: State, fresh: Any, device: torch.device) -> Any:
    """In place wherever `set_up` made an object that an optimiser may refer to."""
    if not isinstance(outline, list):
        return outline
    kind, content = outline
    if kind == "array":
        return arrays[content].copy()
    if kind == "tensor":
        tensor = torch.tensor(arrays[content])
        if not isinstance(fresh, torch.Tensor):
            return tensor if tensor.ndim == 0 else tensor.to(device)
        fresh.data = tensor.to(fresh.device)
        return fresh
    if kind == "generator":
        generator = fresh or np.random.default_rng()
        generator.bit_generator.state = _restored(content, arrays, None, device)
        return generator
    if kind == "stateful":
        if fresh is None:
            raise ValueError("it holds a network or an optimiser that set_up() does not make")
        fresh.load_state_dict(_restored(content, arrays, None, torch.device("cpu")))
        return fresh
    if kind in ("dict", "counter"):
        known = fresh if isinstance(fresh, dict) else Counter() if kind == "counter" else {}
        keyed = [(_restored(key, arrays, None, device), item) for key, item in content]
        items = {key: _restored(item, arrays, known.get(key), device) for key, item in keyed}
        known.clear()
        known.update(items)
        return known
    old = dict(enumerate(fresh)) if isinstance(fresh, list | tuple | deque) else {}
    restored = [_restored(item, arrays, old.get(i), device) for i, item in enumerate(content)]
    if kind == "deque":
        return deque(restored, getattr(fresh, "maxlen", None))
    return _CONTAINERS[kind](restored)
