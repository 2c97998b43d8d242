"""`surestep.Learner`, the base of a user's own learner in plain torch, and what it saves.

The attributes of such a learner are stored as arrays and JSON. There is no pickle, so that loading
a file runs no code.
"""

import copy
import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from surestep.algorithms.learner import BaseLearner, Metrics, Stateful
from surestep.algorithms.on_policy.trpo import PolicySurrogate
from surestep.data.batch import Batch
from surestep.data.replay_buffer import ReplayBuffer
from surestep.errors import InputError, SurestepError, brief, log
from surestep.maths.arrays import on_host, to_numpy
from surestep.maths.torch_policy import checked_region
from surestep.maths.trust_region import Step, TrustRegion, trust_region_step
from surestep.nets.factory import NetworkFactory, Workload
from surestep.nets.network import StateDict
from surestep.nets.torch.network import polyak_update
from surestep.spaces import Spaces
from surestep.storage.archive import Archive
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

_CONTAINERS = {"list": list, "tuple": tuple}


class Learner(BaseLearner):
    """The base of your own algorithm. Define `update(batch)`, and `set_up()` for any optimiser.

    The attributes that these two set are saved and restored with the agent. A `ReplayBuffer` among
    them is saved in checkpoints, and by `agent.save(path, replay=True)`.

    Attributes:
        settings: Your `Algorithm`.
        policy: The policy to improve, with `parameters()`, `log_prob(batch)` and so on.
        device: The `torch.device` for any further network.
        seed: The run's seed.
        updates: The number of updates so far.
        progress: The share of the run that is done, or 0 in a loop of your own.
    """

    def __init__(self, settings: Any, spaces: Spaces, factory: NetworkFactory) -> None:
        super().__init__(settings, spaces, factory)
        self.device = torch.device(factory.backend.device)
        self._attributes = Attributes(self, (*vars(self), "_attributes", *vars(BaseLearner)))
        with self._seeded(Purpose.CRITIC_WEIGHTS), self._names_kept():
            self.set_up()

    def set_up(self) -> None:
        """Make optimisers, further networks and any replay buffer. This is called once."""

    def trust_region_step(
        self, batch: Batch, advantages: Any, region: TrustRegion | None = None
    ) -> Step:
        """Move the policy by one TRPO step, or leave it as it was.

        Args:
            batch: The steps that estimate the objective and the KL.
            advantages: An array or a tensor, [steps].
            region: The KL limit and the settings of the step. The default is `TrustRegion()`.

        Returns:
            The step's measured KL and improvement, or the reason why it was rejected.
        """
        advantages = on_host(torch.as_tensor(advantages))
        if advantages.shape != (len(batch),):
            raise InputError(f"advantages must have shape ({len(batch)},); got {advantages.shape}.")
        surrogate = PolicySurrogate(self.policy, self.policy.inputs(batch), batch, advantages)
        network = self.policy.network
        step = trust_region_step(surrogate, network.get_weights(), checked_region(region))
        network.set_weights(step.parameters)
        return step

    @classmethod
    def network_workload(cls) -> Workload:
        return Workload.AUTOGRAD

    def learn(self, batch: Batch) -> Metrics:
        """Run the user's `update`, and check what it did and what it returned."""
        before = self.policy.network.get_weights()
        buffers = self._attributes.replay_buffers()
        with self._seeded(Purpose.MINIBATCHES), torch.enable_grad(), self._names_kept():
            metrics: Any = self.update(batch)
        self.finish_update(batch)
        if late := sorted(self._attributes.replay_buffers().keys() - buffers.keys()):
            raise InputError(
                f"{type(self).__name__} makes the replay buffer {late[0]} in update(). Make it in "
                "set_up(), so that a checkpoint can be loaded into it."
            )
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

    def stateful_modules(self) -> dict[str, Stateful]:
        return super().stateful_modules() | {"attributes": self._attributes}

    def save_replay_to(self, archive: Archive) -> None:
        for name, buffer in self._attributes.replay_buffers().items():
            ring = np.array([buffer.size, buffer.head, buffer.used], np.int64)
            archive.add(f"replay/{name}", {"ring": ring})
            archive.add(f"replay/{name}/open", buffer.open_episodes.state_dict())
            buffer.save_to(archive, f"{name}/")

    def load_replay_from(self, archive: Archive) -> None:
        buffers = self._attributes.replay_buffers()
        for name in sorted({key.partition("/")[0] for key in archive.under("replay")}):
            if name not in buffers:
                raise InputError(
                    f"It holds the replay buffer {name}, which set_up() does not make."
                )
            size, head, used = archive.under(f"replay/{name}")["ring"].tolist()
            if size != buffers[name].size:
                raise InputError(
                    f"Its replay buffer {name} has the size {size:,}, but set_up() makes one of "
                    f"{buffers[name].size:,}. Give it the stored size."
                )
            buffers[name].restore(head, used, archive, f"{name}/")
            buffers[name].open_episodes.load_state_dict(archive.under(f"replay/{name}/open"))

    @contextmanager
    def _names_kept(self) -> Iterator[None]:
        """Refuse an attribute under one of surestep's names, which would not be saved."""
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
        """Seed torch's CPU generator from the run's seed, and leave the caller's state alone."""
        with torch.random.fork_rng(devices=[]):
            rng = rng_for(self.seed, purpose, self.updates)
            torch.default_generator.manual_seed(draw_reset_seed(rng))
            yield


class TargetNetwork:
    """A slow copy of a torch module, for computing targets. Call it as you would the module.

    It takes no gradient, and is in eval mode. As an attribute of a `Learner`, it is saved.

    Args:
        source: The module to follow.

    Attributes:
        module: The copy.
    """

    def __init__(self, source: torch.nn.Module) -> None:
        if not isinstance(source, torch.nn.Module):
            raise InputError(
                "A TargetNetwork follows a torch.nn.Module that you made, such as a critic, and "
                f"not self.policy; got a {type(source).__name__}."
            )
        self._source, self.module = source, copy.deepcopy(source).requires_grad_(False).eval()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.module(*arguments, **keywords)

    def update(self, tau: float) -> None:
        """Set weights = (1 - tau) weights + tau source's weights. With 1, that is a whole copy.

        Buffers, such as batch norm's statistics, are always copied whole.

        Args:
            tau: The Polyak averaging rate, from 0 to 1.
        """
        if not (isinstance(tau, int | float | np.number) and 0 <= tau <= 1):
            raise InputError(f"tau must be a number from 0 to 1; got {brief(tau)}.")
        polyak_update(self.module.parameters(), self._source.parameters(), float(tau))
        for own, other in zip(self.module.buffers(), self._source.buffers(), strict=True):
            own.copy_(other)

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.load_state_dict(state)


class _Unsaveable(Exception):
    """An attribute holds an object that cannot be stored. The text names it, and says why."""


class Attributes:
    """Saves and restores the attributes of a user's learner, apart from the `ignored` names."""

    def __init__(self, owner: Any, ignored: Iterable[str]) -> None:
        self._owner, self._ignored = owner, set(ignored)

    def replay_buffers(self) -> dict[str, ReplayBuffer]:
        """Return the attributes that are replay buffers, which are saved apart from the rest."""
        return {k: v for k, v in vars(self._owner).items() if isinstance(v, ReplayBuffer)}

    def state_dict(self) -> StateDict:
        arrays: StateDict = {}
        outline = {}
        for name, value in vars(self._owner).items():
            is_function = callable(value) and not hasattr(value, "state_dict")
            if name in self._ignored or is_function or isinstance(value, ReplayBuffer):
                continue
            try:
                outline[name] = _outline(value, arrays)
            except _Unsaveable as error:
                self._ignored.add(name)
                log.warning(
                    f"{type(self._owner).__name__}.{name} is not saved: it holds a {error}."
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
    """Return a value as JSON data, in which a list is [kind, content]. Arrays go into `arrays`."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.generic):
        return _outline(value.item(), arrays)
    if isinstance(value, np.random.Generator):
        return ["generator", _outline(value.bit_generator.state, arrays)]
    if isinstance(value, torch.Tensor | np.ndarray):
        if (array := to_numpy(value)).dtype.kind not in "biuf":
            raise _Unsaveable(f"{array.dtype} array, which is not one of numbers")
        arrays[name := str(len(arrays))] = array.copy()
        return ["array" if array is value else "tensor", name]
    if hasattr(value, "state_dict"):
        return ["stateful", _outline(value.state_dict(), arrays)]
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return [kind, [[_outline(each, arrays) for each in item] for item in value.items()]]
    if type(value) in (list, tuple, deque):
        return [type(value).__name__, [_outline(item, arrays) for item in value]]
    if isinstance(value, ReplayBuffer):
        raise _Unsaveable("ReplayBuffer, which must be an attribute of its own")
    raise _Unsaveable(f"{type(value).__name__}, which has no state_dict() and load_state_dict()")


def _restored(outline: Any, arrays: StateDict, fresh: Any, device: torch.device) -> Any:
    """Rebuild a value from its outline.

    `fresh` is what `set_up` made in its place. It is filled in, since an optimiser may refer to it.
    """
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
