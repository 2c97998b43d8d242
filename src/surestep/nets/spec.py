"""The sizes and first weights of the built-in layers, which need no torch."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from surestep.nets.network import StateDict
from surestep.spaces.observations import ImageShape, ObservationCodec

# Filters, kernel and stride: of DQN (Mnih et al. 2015), and of the TRPO paper.
LARGE_CONVOLUTIONS = (32, 8, 4), (64, 4, 2), (64, 3, 1)
SMALL_CONVOLUTIONS = (16, 4, 2), (16, 4, 2)
LARGE_SIDE = 64


@dataclass(frozen=True)
class MLPShape:
    """Hidden layers, a linear layer, and then `free` outputs that ignore the input."""

    widths: tuple[int, ...]
    free: int = 0
    free_is_fixed: bool = False
    # Further inputs of the last layer, from a recurrent one.
    memory: int = 0
    activation: str = "tanh"
    # The outputs start with the activations of this hidden layer, counted from 1.
    shown_layer: int = 0

    @property
    def shown_width(self) -> int:
        return self.widths[self.shown_layer] if self.shown_layer else 0

    def parameter_shapes(self) -> dict[str, tuple[int, ...]]:
        """Names, shapes and order as torch has them, so that both paths share one layout."""
        shapes: dict[str, tuple[int, ...]] = {"free": (self.free,)}
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(self.widths)):
            is_last = layer == len(self.widths) - 2
            shapes[f"layers.{layer}.weight"] = (outputs, inputs + self.memory * is_last)
            shapes[f"layers.{layer}.bias"] = (outputs,)
        return shapes

    @property
    def size(self) -> int:
        """With the least that a recurrent layer adds."""
        recurrent = 3 * self.memory * (self.memory + self.widths[-2])
        return recurrent + sum(map(math.prod, self.parameter_shapes().values()))

    def initial_state(
        self, rng: np.random.Generator, last_gain: float | np.ndarray, outputs: np.ndarray
    ) -> StateDict:
        """Orthogonal weights, and biases that give `outputs` for an input of 0."""
        state = {
            name: np.zeros(shape, np.float32) for name, shape in self.parameter_shapes().items()
        }
        weights = [array for name, array in state.items() if name.endswith("weight")]
        for weight in weights:
            gain = last_gain if weight is weights[-1] else math.sqrt(2)
            weight[:] = gain * orthogonal(rng, weight.shape)
        last_bias = state[f"layers.{len(weights) - 1}.bias"]
        last_bias[:], state["free"][:] = np.split(outputs, [len(last_bias)])
        return state


def orthogonal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # makes the draw uniform over orthogonal matrices
    return (q if q.shape == (rows, columns) else q.T).reshape(shape)


def convolutions(image: ImageShape, cnn: str) -> tuple[list[tuple[int, int, int]], list[int]]:
    """The layers that fit a picture, and how many numbers it is before and after each."""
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
    """What the built-in torso makes of an observation."""
    return sum(
        convolutions(leaf.image, cnn)[1][-1] if leaf.image else leaf.width for leaf in codec.leaves
    )
