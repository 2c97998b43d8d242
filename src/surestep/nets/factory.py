"""Building an agent's networks: on the tuned path where that can be, else from torch modules."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from surestep.errors import InputError
from surestep.nets.network import Network
from surestep.nets.numpy.mlp import NumpyMLP
from surestep.nets.spec import MLPShape, feature_count
from surestep.settings.algorithms import Algorithm
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec
from surestep.util.seeds import Purpose, rng_for

# A small last layer starts every state at nearly the same distribution.
LAST_LAYER_GAIN = 0.01


@dataclass(frozen=True)
class NetworkSpec:
    """One network to build."""

    observations: ObservationCodec
    hidden: tuple[int, ...]
    first_outputs: np.ndarray
    purpose: Purpose
    last_gain: float | np.ndarray = 1.0  # or a column, with one for each output
    extra_inputs: int = 0  # numbers after the observation's, which bypass the torso
    free: int = 0
    free_is_fixed: bool = False
    memory: str = "none"
    memory_size: int = 0
    cnn: str = "auto"
    activation: str = "tanh"
    shown_layer: int = 0
    keeps_hidden: bool = False  # after a user's torso too

    @classmethod
    def of_policy(
        cls, settings: Algorithm, observations: ObservationCodec, actions: ActionCodec
    ) -> "NetworkSpec":
        if settings.distribution == "beta" and settings.std == "fixed":
            raise InputError("A beta policy's spread cannot be fixed. Use gaussian or squashed.")
        has_free_stds = settings.distribution != "beta" and settings.std != "state_dependent"
        return cls(
            observations,
            settings.policy_layers,
            actions.first_parameters(settings.initial_std or 1.0),
            Purpose.POLICY_WEIGHTS,
            LAST_LAYER_GAIN,
            free=actions.continuous_size * has_free_stds,
            free_is_fixed=settings.std == "fixed",
            memory=settings.memory,
            memory_size=settings.memory_size * (settings.memory != "none"),
            cnn=settings.cnn,
            activation=settings.activation,
        )

    def blind(self, extras: np.ndarray, gain: float) -> "NetworkSpec":
        """A policy that ignores the observation at first, with further outputs before its own."""
        outputs = np.r_[extras, self.first_outputs]
        gains = gain * (np.arange(len(outputs) - self.free) < len(extras))
        return replace(self, first_outputs=outputs, last_gain=gains[:, None])

    @property
    def state_size(self) -> int:
        return self.memory_size * (2 if self.memory == "lstm" else 1)

    @property
    def is_plain(self) -> bool:
        return not (self.memory_size or self.observations.has_images)

    def shape(self, own_features: int | None = None) -> MLPShape:
        """Of the layers after the torso. A user's torso takes the place of the hidden ones."""
        features = own_features or feature_count(self.observations, self.cnn)
        hidden = () if own_features and not self.keeps_hidden else self.hidden
        widths = (features + self.extra_inputs, *hidden, len(self.first_outputs) - self.free)
        return MLPShape(
            widths,
            self.free,
            self.free_is_fixed,
            self.memory_size,
            self.activation,
            self.shown_layer,
        )


@dataclass
class NetworkFactory:
    seed: int
    fast: bool = True
    device: str = "cpu"
    # The user's function of the observation space, and what it has made so far.
    network: Callable[[Any], Any] | None = None
    made: list[Any] = field(default_factory=list)
    # Whether the learner differentiates by itself, and so needs torch modules.
    needs_torch: bool = False
    # Whether plain MLPs get compiled loops; whether they are modules, to work with other modules.
    compiles: bool = False
    matches_modules: bool = False
    has_whole_policy: bool = False  # of the user's, once that is made

    def policy(
        self, settings: Algorithm, spec: NetworkSpec, actions: ActionCodec
    ) -> tuple[Network, ActionCodec]:
        """With the codec of its samples, which a user's own distribution may change."""
        if self.network is None:
            if settings.network_output != "features":
                raise InputError("network_output describes your own network. Pass network too.")
            return self.build(spec), actions
        from surestep.nets.torch.user_modules import UserModule, user_policy

        own = UserModule.made_by(self.network, spec, self.seed, self.made)
        if own.is_torso and settings.network_output == "features":
            return self._with_torch(spec, own), actions
        self.network, self.has_whole_policy = None, True  # so any critic is a built-in one
        module, actions = user_policy(own, settings, spec, actions)
        return self._differentiated(module, spec), actions

    def build(self, spec: NetworkSpec) -> Network:
        if self.network is not None:
            from surestep.nets.torch.user_modules import UserModule

            own = UserModule.made_by(self.network, spec, self.seed, self.made)
            return self._with_torch(spec, own)
        may_fuse = self.fast and self.device == "cpu" and spec.is_plain
        if self.needs_torch or self.matches_modules or not may_fuse:
            return self._with_torch(spec, None)
        shape, rng = spec.shape(), rng_for(self.seed, spec.purpose)
        network = NumpyMLP(shape)
        if self.compiles:
            from surestep.nets.numpy.compiled import CompiledMLP

            network = CompiledMLP(shape)
        network.load_state_dict(shape.initial_state(rng, spec.last_gain, spec.first_outputs))
        return network

    def _with_torch(self, spec: NetworkSpec, own: Any) -> Network:
        from surestep.nets.torch.modules import built_module

        module = built_module(spec, own, rng_for(self.seed, spec.purpose))
        acts_in_numpy = self.fast and spec.is_plain and own is None
        return self._differentiated(module, spec, spec.shape() if acts_in_numpy else None)

    def _differentiated(
        self, module: Any, spec: NetworkSpec, twin: MLPShape | None = None
    ) -> Network:
        from surestep.nets.torch.network import TorchNetwork

        sees_images = spec.observations.has_images
        # A user's module may not bear being run by two threads at once.
        is_tuned_cnn = sees_images and self.fast and module.is_built_in
        if is_tuned_cnn and not self.needs_torch:
            for convolutions in module.torso.pictures:
                convolutions.is_tuned = True
        return TorchNetwork(module, self.device, sees_images, twin, is_tuned_cnn)


def with_autograd() -> AbstractContextManager[object]:
    """A user's loop may run under torch.inference_mode()."""
    torch = sys.modules.get("torch")
    is_off = torch is not None and torch.is_inference_mode_enabled()
    return sys.modules["torch"].inference_mode(False) if is_off else nullcontext()


def present_device(name: str) -> str:
    """The name itself, or what `auto` finds. The CPU needs no torch."""
    if name == "cpu":
        return name
    import torch

    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    if name == "auto":
        return next(filter(counts.get, counts), "cpu")
    kind, _, index = name.partition(":")
    if int(index or 0) < counts[kind]:
        return name
    if getattr(torch.backends, kind).is_built():
        cause = f"PyTorch finds {counts[kind] or 'no'} {kind} device{'s' * (counts[kind] != 1)}"
    else:
        cause = f"PyTorch {torch.__version__} was built without {kind.upper()}"
    raise InputError(f"There is no device {name} here: {cause}. Pass --device cpu, or auto.")
