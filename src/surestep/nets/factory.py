"""Choosing an agent's back end once, and building its networks on it."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from surestep.errors import InputError
from surestep.nets.network import Network
from surestep.nets.numpy.compiled import CompiledMLP
from surestep.nets.numpy.layer_norm import LayerNormMLP
from surestep.nets.numpy.mlp import NumpyMLP
from surestep.nets.numpy.skips import SkipMLP
from surestep.nets.spec import NetworkSpec
from surestep.settings.algorithms import Algorithm
from surestep.spaces.actions import ActionCodec
from surestep.util.seeds import rng_for


class Workload(Enum):
    """How a learner uses its networks."""

    BATCHES = auto()  # `jvp` and `vjp` on whole batches, one network at a time
    MINIBATCHES = auto()  # `vjp` for every environment step, with arrays passed between networks
    AUTOGRAD = auto()  # a scalar torch loss


class Backend(NamedTuple):
    """What runs an agent's networks. A CNN, a recurrent network or a user's module is always torch.

    Attributes:
        mlp: What runs a plain MLP.
        device: The torch device.
        fast: Whether a torch MLP acts in NumPy, and a built-in CNN works on several threads.
        fast_derivatives: Whether a built-in CNN's `jvp` and `vjp` are the hand-written ones.
    """

    mlp: Literal["numpy", "numba", "torch"]
    device: str
    fast: bool
    fast_derivatives: bool

    @classmethod
    def choose(cls, workload: Workload, fast: bool, device: str, has_modules: bool) -> "Backend":
        """Return the fastest back end that fits. `has_modules` says that some network is no MLP."""
        by_hand = fast and workload is not Workload.AUTOGRAD
        if not by_hand or device != "cpu" or (has_modules and workload is Workload.MINIBATCHES):
            return cls("torch", device, fast, by_hand)
        return cls("numba" if workload is Workload.MINIBATCHES else "numpy", device, fast, by_hand)


class BuiltPolicy(NamedTuple):
    """A policy's network, and the codec of its samples, which a user's distribution may change.

    `is_user_policy` says that the user's module is the whole policy, and not only a torso.
    """

    network: Network
    actions: ActionCodec
    is_user_policy: bool = False


class NetworkFactory:
    """Builds one agent's networks. torch is imported only if one of them needs it.

    Args:
        seed: The run's seed.
        backend: What runs the networks.
        make_module: The user's function from an observation space to a torch module, if any.
    """

    def __init__(
        self, seed: int, backend: Backend, make_module: Callable[[Any], Any] | None = None
    ) -> None:
        self.seed, self.backend, self._make_module = seed, backend, make_module
        self.has_user_network = make_module is not None
        self.user_modules: list[Any] = []  # what `make_module` has made, the policy's first

    def build_policy(
        self, settings: Algorithm, spec: NetworkSpec, actions: ActionCodec
    ) -> BuiltPolicy:
        """Build the policy's network. This comes before any critic's."""
        if self._make_module is None:
            if settings.network_output != "features":
                raise InputError("network_output describes your own network. Pass network too.")
            return BuiltPolicy(self.build(spec), actions)
        from surestep.nets.torch.user_modules import user_policy

        user_module = self._user_module(spec)
        if user_module.is_torso and settings.network_output == "features":
            return BuiltPolicy(self._with_torso(spec, user_module), actions)
        self._make_module = None  # a whole policy makes no critic, so any critic is built in
        module, actions = user_policy(user_module, settings, spec, actions)
        return BuiltPolicy(self._torch_network(module, spec, is_built_in=False), actions, True)

    def build(self, spec: NetworkSpec) -> Network:
        """Build a network, on the user's torso if there is one."""
        if self._make_module is not None:
            return self._with_torso(spec, self._user_module(spec))
        if self.backend.mlp == "torch" or not spec.is_mlp:
            return self._with_torso(spec, None)
        shape, rng = spec.shape(), rng_for(self.seed, spec.purpose)
        compiled = LayerNormMLP if shape.layer_norm else CompiledMLP
        network = compiled(shape) if self.backend.mlp == "numba" else NumpyMLP(shape)
        network = SkipMLP(shape) if shape.skip_widths else network
        network.load_state_dict(shape.initial_state(rng, spec.last_gain, spec.initial_outputs))
        return network

    def _user_module(self, spec: NetworkSpec) -> Any:
        from surestep.nets.torch.user_modules import UserModule

        assert self._make_module is not None
        return UserModule.made_by(self._make_module, spec, self.seed, self.user_modules)

    def _with_torso(self, spec: NetworkSpec, user_torso: Any) -> Network:
        from surestep.nets.torch.modules import built_module

        rng = rng_for(self.seed, spec.purpose)
        module = built_module(spec, user_torso, rng, self.backend.fast_derivatives)
        return self._torch_network(module, spec, is_built_in=user_torso is None)

    def _torch_network(self, module: Any, spec: NetworkSpec, is_built_in: bool) -> Network:
        from surestep.nets.torch.network import TorchNetwork

        # A user's module has no NumPy twin, and may not bear being run by two threads at once.
        is_fast, has_images = self.backend.fast and is_built_in, spec.observations.has_images
        twin = spec.shape() if is_fast and spec.is_mlp else None
        return TorchNetwork(module, self.backend.device, has_images, twin, is_fast and has_images)


def present_device(name: str) -> str:
    """Return the device itself if this machine has it, or what `auto` finds."""
    if name == "cpu":  # the CPU needs no torch
        return name
    import torch

    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        return next((kind for kind, count in counts.items() if count), "cpu")
    kind, _, index = name.partition(":")
    if int(index or 0) < counts[kind]:
        return name
    if getattr(torch.backends, kind).is_built():
        devices = "device" if counts[kind] == 1 else "devices"
        cause = f"PyTorch finds {counts[kind] or 'no'} {kind} {devices}"
    else:
        cause = f"PyTorch {torch.__version__} was built without {kind.upper()}"
    raise InputError(f"There is no device {name} here: {cause}. Pass --device cpu, or auto.")
