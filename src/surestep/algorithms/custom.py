"""The base of a user's own learner, which is written in plain torch.

The attributes of a user's learner, as arrays and JSON. No pickle, so a file runs no code.
"""

import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.on_policy.surrogate import PolicySurrogate
from surestep.data.batch import Batch
from surestep.errors import InputError, SurestepError, brief, log
from surestep.maths.arrays import on_host, to_numpy
from surestep.maths.torch_policy import checked_region
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.nets.factory import NetworkFactory
from surestep.nets.network import StateDict
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for


class Learner(BaseLearner):
    """Define `update(batch)`, and `set_up()` for any optimiser or further network.

    The attributes that they set are saved and restored with the agent.
    """

    def __init__(self, settings: Any, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, replace(factory, needs_torch=True))
        self.device = torch.device(factory.device)
        self._attributes = Attributes(self, (*vars(self), "_attributes", *vars(BaseLearner)))
        with self._seeded(Purpose.CRITIC_WEIGHTS), self._names_kept():
            self.set_up()

    def set_up(self) -> None:
        """Called once, when `self.settings`, `self.policy` and `self.device` exist."""

    def trust_region_step(
        self, batch: Batch, advantages: Any, region: TrustRegion | None = None
    ) -> Step:
        """Move the policy by one TRPO step, or leave it as it was."""
        weights = on_host(torch.as_tensor(advantages))
        if weights.shape != (len(batch),):
            raise InputError(f"advantages must have shape ({len(batch)},); got {weights.shape}.")
        surrogate = PolicySurrogate(self.policy, self.policy.inputs(batch), batch, weights)
        network = self.policy.network
        step = trust_region_step(surrogate, network.get_weights(), checked_region(region))
        network.set_weights(step.parameters)
        return step

    def learn(self, batch: Batch) -> Metrics:
        before = self.policy.network.get_weights()
        with self._seeded(Purpose.MINIBATCHES), torch.enable_grad(), self._names_kept():
            metrics: Any = self.update(batch)
        self.finish_update(batch)
        if not self.policy.network.get_weights().isfinite().all():
            self.policy.network.set_weights(before)
            raise SurestepError(
                f"Update {self.updates} of {type(self).__name__} made the policy's weights NaN or "
                "infinite. They were put back."
            )
        if not isinstance(metrics or {}, Mapping):
            raise InputError(
                f"update must return a dict of metrics, or None; got {brief(metrics)}."
            )
        return {
            name: value.tolist() if hasattr(value, "tolist") else value
            for name, value in (metrics or {}).items()
        }

    def named_modules(self) -> dict[str, Stateful]:
        return {**super().named_modules(), "attributes": self._attributes}

    @contextmanager
    def _names_kept(self) -> Iterator[None]:
        """What a user puts under one of surestep's names would not be saved."""
        ours = {"settings", "seed", "policy", "normalizers", *dir(Learner)}
        before = {name: vars(self).get(name) for name in ours if not name.startswith("_")}
        yield
        for name, value in before.items():
            if vars(self).get(name) is not value:
                raise InputError(
                    f"{type(self).__name__} sets self.{name}, which surestep.Learner uses itself. "
                    "Choose another name."
                )

    @contextmanager
    def _seeded(self, purpose: Purpose) -> Iterator[None]:
        """torch's CPU generator follows the run's seed here, and the caller's is left alone."""
        with torch.random.fork_rng(devices=[]):
            rng = rng_for(self.seed, purpose, self.updates)
            torch.default_generator.manual_seed(draw_reset_seed(rng))
            yield


_CONTAINERS = {"list": list, "tuple": tuple}


class _Unsaveable(Exception):
    pass


class Attributes:
    def __init__(self, owner: Any, ignored: Iterable[str]) -> None:
        self._owner, self._ignored = owner, set(ignored)

    def state_dict(self) -> StateDict:
        arrays: StateDict = {}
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

    def load_state_dict(self, state: StateDict) -> None:
        attributes = vars(self._owner)
        for name, outline in json.loads(state["outline"].tobytes()).items():
            # A file may not replace a method, or what surestep set.
            if name not in self._ignored and not callable(getattr(type(self._owner), name, None)):
                attributes[name] = _restored(
                    outline, state, attributes.get(name), self._owner.device
                )


def _outline(value: Any, arrays: StateDict) -> Any:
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


def _restored(outline: Any, arrays: StateDict, fresh: Any, device: torch.device) -> Any:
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
