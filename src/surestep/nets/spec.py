"""What a network is to be, before any back end builds it: its sizes and its first weights."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from surestep.errors import InputError
from surestep.nets.network import StateDict
from surestep.settings.algorithms import Algorithm
from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ImageShape, ObservationCodec
from surestep.util.seeds import Purpose

# A small last layer starts the policy at nearly the same distribution in every state.
LAST_LAYER_GAIN = 0.01
# Filters, kernel and stride of each layer: of DQN (Mnih et al. 2015), and of the TRPO paper.
LARGE_CONVOLUTIONS = (32, 8, 4), (64, 4, 2), (64, 3, 1)
SMALL_CONVOLUTIONS = (16, 4, 2), (16, 4, 2)
LARGE_SIDE = 64
LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class NetworkSpec:
    """One network to build: a torso, hidden layers, perhaps a recurrent layer, and a linear head.

    Attributes:
        observations: What the network sees.
        hidden: The widths of the hidden layers.
        initial_outputs: [outputs], what the new network gives for an input of 0.
        purpose: Names the random numbers of the first weights.
        last_gain: The scale of the head's first weights, or [head outputs, 1] for one each.
        extra_inputs: How many numbers follow the observation's and bypass the torso.
        free: How many of the last outputs are weights of their own, such as log-stds.
        free_is_fixed: Whether those are constants.
        memory: The recurrent layer: "none", "gru" or "lstm".
        memory_size: Its width, or 0.
        cnn: The convolutions for images, as in the setting.
        activation: That of the hidden layers.
        shown_layer: The outputs start with this hidden layer's activations, counted from 1.
        keeps_hidden: Whether the hidden layers stay after a user's torso, which else replaces them.
        layer_norm: Whether each hidden layer is normalised before its activation. See `MLPShape`.
        skips: Whether hidden layers have skip connections, which is also described there.
    """

    observations: ObservationCodec
    hidden: tuple[int, ...]
    initial_outputs: np.ndarray
    purpose: Purpose
    last_gain: float | np.ndarray = 1.0
    extra_inputs: int = 0
    free: int = 0
    free_is_fixed: bool = False
    memory: str = "none"
    memory_size: int = 0
    cnn: str = "auto"
    activation: str = "tanh"
    shown_layer: int = 0
    keeps_hidden: bool = False
    layer_norm: bool = False
    skips: bool = False

    @classmethod
    def of_policy(
        cls, settings: Algorithm, observations: ObservationCodec, actions: ActionCodec
    ) -> "NetworkSpec":
        """Return the spec of a network whose outputs are the action distribution's parameters."""
        if settings.distribution == "beta" and settings.std == "fixed":
            raise InputError("A beta policy's spread cannot be fixed. Use gaussian or squashed.")
        has_free_stds = settings.distribution != "beta" and settings.std != "state_dependent"
        return cls(
            observations,
            settings.policy_layers,
            actions.initial_parameters(settings.initial_std or 1.0),
            Purpose.POLICY_WEIGHTS,
            LAST_LAYER_GAIN,
            free=actions.continuous_size if has_free_stds else 0,
            free_is_fixed=settings.std == "fixed",
            memory=settings.memory,
            memory_size=0 if settings.memory == "none" else settings.memory_size,
            cnn=settings.cnn,
            activation=settings.activation,
            skips=bool(settings.skip_connections),
        )

    def with_heads(self, heads: np.ndarray, gain: float) -> "NetworkSpec":
        """Return a policy's spec with further outputs before its own, which start at `heads`.

        The policy's own outputs ignore the observation at first. An off-policy learner can then
        set the observation statistics after its warm-up, without changing the stored steps' ratios.
        """
        outputs = np.r_[heads, self.initial_outputs]
        gains = gain * (np.arange(len(outputs) - self.free) < len(heads))
        return replace(self, initial_outputs=outputs, last_gain=gains[:, None])

    @property
    def state_size(self) -> int:
        return self.memory_size * (2 if self.memory == "lstm" else 1)

    @property
    def is_mlp(self) -> bool:
        """Whether the network has neither convolutions nor a recurrent layer."""
        return not (self.memory_size or self.observations.has_images)

    def shape(self, user_features: int | None = None) -> "MLPShape":
        """Return the layers after the torso. `user_features` is the width of a user's torso."""
        features = user_features or feature_count(self.observations, self.cnn)
        hidden = () if user_features and not self.keeps_hidden else self.hidden
        widths = (features + self.extra_inputs, *hidden, len(self.initial_outputs) - self.free)
        options = self.free_is_fixed, self.memory_size, self.activation, self.shown_layer
        return MLPShape(
            widths, self.free, *options, self.layer_norm, self.skips and not self.layer_norm
        )


@dataclass(frozen=True)
class MLPShape:
    """Hidden layers, a linear head, and then `free` outputs that ignore the input.

    `widths` runs from the input to the head. `memory` counts the head's further inputs, from a
    recurrent layer. The other attributes are as in `NetworkSpec`.

    With `layer_norm`, a hidden layer's sums are brought to mean 0 and variance 1 in each sample,
    with no learned gain or offset. The length of its weights then only sets how fast Adam turns
    them, so Adam brings each unit's incoming weights back to length 1 after each step.

    With `skips`, each hidden layer after the first gives f(z) + s * its input, with a learned s for
    each unit that both have.
    """

    widths: tuple[int, ...]
    free: int = 0
    free_is_fixed: bool = False
    memory: int = 0
    activation: str = "tanh"
    shown_layer: int = 0
    layer_norm: bool = False
    skips: bool = False

    @property
    def shown_width(self) -> int:
        return self.widths[self.shown_layer] if self.shown_layer else 0

    @property
    def skip_widths(self) -> list[int]:
        return list(map(min, itertools.pairwise(self.widths[1:-1]))) if self.skips else []

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the weights' names and shapes in torch's order, which both back ends keep."""
        shapes: dict[str, tuple[int, ...]] = {"free": (self.free,)}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            is_head = layer == len(self.widths) - 2
            shapes[f"layers.{layer}.weight"] = (outputs, inputs + (self.memory if is_head else 0))
            shapes[f"layers.{layer}.bias"] = (outputs,)
        return shapes | {f"skips.{index}": (x,) for index, x in enumerate(self.skip_widths)}

    @property
    def size(self) -> int:
        """The number of weights, with the fewest that a recurrent layer adds."""
        recurrent = 3 * self.memory * (self.memory + self.widths[-2])
        return recurrent + sum(map(math.prod, self.parameter_shapes().values()))

    def initial_state(
        self, rng: np.random.Generator, last_gain: float | np.ndarray, outputs: np.ndarray
    ) -> StateDict:
        """Return orthogonal weights, and biases that give `outputs` for an input of 0."""
        shapes = self.parameter_shapes()
        state = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        weights = [array for name, array in state.items() if name.endswith("weight")]
        for weight in weights:
            gain = last_gain if weight is weights[-1] else math.sqrt(2)
            weight[:] = gain * orthogonal(rng, weight.shape)
        if self.layer_norm and len(weights) > 1:
            for weight in weights[:-1]:
                weight /= np.linalg.norm(weight, axis=1, keepdims=True)
            # Without a bias, the normalisation would hide the input's length.
            state["layers.0.bias"][:] = rng.standard_normal(self.widths[1])
        for index in range(len(self.skip_widths)):
            state[f"skips.{index}"][:] = 1
        last_bias = state[f"layers.{len(weights) - 1}.bias"]
        last_bias[:], state["free"][:] = np.split(outputs, [len(last_bias)])
        return state


def orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Draw weights whose rows or columns are orthonormal, once all but one axis are flattened."""
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
    return (q if q.shape == (rows, columns) else q.T).reshape(shape)


def convolutions(image: ImageShape, cnn: str) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Return the layers that fit an image, and its count of numbers before and after each."""
    sides = [image.height, image.width]
    layers, sizes = [], [image.channels * math.prod(sides)]
    is_large = min(sides) >= LARGE_SIDE if cnn == "auto" else cnn == "large"
    for layer in LARGE_CONVOLUTIONS if is_large else SMALL_CONVOLUTIONS:
        filters, kernel, stride = layer
        if min(sides) >= kernel:
            sides = [(side - kernel) // stride + 1 for side in sides]
            layers.append(layer)
            sizes.append(filters * math.prod(sides))
    return layers, sizes


def feature_count(codec: ObservationCodec, cnn: str) -> int:
    """Return how many features the built-in torso makes of an observation."""
    return sum(
        convolutions(leaf.image, cnn)[1][-1] if leaf.image else leaf.width for leaf in codec.leaves
    )
