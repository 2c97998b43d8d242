"""The arrays of a replay memory, and whether this machine can hold them."""

import math
from typing import NamedTuple

import numpy as np

from surestep.errors import InputError
from surestep.machine import usable_memory

# The rest is for Python, the networks, the workers and the system.
USABLE_SHARE = 0.9


class Layout(NamedTuple):
    rows: int
    observation_size: int
    state_size: int
    action_size: int
    parameter_size: int

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        names = "observations", "states", "actions", "behaviour", "numbers"
        widths = zip(names, (*self[1:], 5), strict=True)
        wide = {name: ((self.rows, width), "float32") for name, width in widths}
        return {**wide, "marks": ((self.rows,), "uint8"), "is_far": ((self.rows,), "bool")}

    @property
    def bytes(self) -> int:
        arrays = self.arrays().values()
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)

    def refuse_if_too_large(self, taken: int = 0) -> None:
        """`taken` is the bytes of other policies' memories."""
        room, row_bytes = USABLE_SHARE * usable_memory() - taken, self.bytes // self.rows
        if self.bytes > room:
            others = f", of which other policies take {taken / 1e9:,.1f} GB" if taken else ""
            raise InputError(
                f"A replay memory of {self.rows:,} steps needs {self.bytes / 1e9:,.1f} GB, at "
                f"{row_bytes:,} bytes a step, and this machine has {usable_memory() / 1e9:,.1f} GB "
                f"of memory{others}. Lower replay_size to at most {int(room // row_bytes):,}."
            )
