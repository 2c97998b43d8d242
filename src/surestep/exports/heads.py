"""From a policy's parameters to its most likely action, as plain numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from surestep.spaces.actions import ActionCodec


@dataclass(frozen=True)
class Head:
    """The parameters begin with the choices' logits. Then come the boxes' values.

    A box's action is centre + scale * value, after any tanh, and then clipped.
    """

    actions: ActionCodec

    @property
    def squashes(self) -> bool:
        return self.actions.style in ("squashed", "beta")

    def box_values(self, parameters: Any) -> Any:
        """Linear in the parameters, which are the first axis."""
        first, size = self.actions.options, self.actions.box_size
        values = parameters[first : first + size]
        if self.actions.style == "beta":  # its mode is (1 + tanh((a - b) / 2)) / 2
            return 0.5 * (values - parameters[first + size : first + 2 * size])
        return values

    def box_constants(self) -> list[np.ndarray]:
        """Centre, scale, low and high, and whether it is a whole number."""
        parts = [
            (x.centre, x.scale, x.space.low.ravel(), x.space.high.ravel(), [x.rounds] * x.size)
            for x in self.actions.box_leaves.values()
        ]
        centre, scale, *rest = (np.concatenate([[], *(x[i] for x in parts)]) for i in range(5))
        if self.actions.style == "beta":
            centre, scale = centre + scale / 2, scale / 2
        largest = float(np.finfo(np.float32).max)
        return [each.clip(-largest, largest) for each in (centre, scale, *rest)]
