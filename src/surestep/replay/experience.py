"""What a replay learner has been through. A checkpoint holds it, and an agent file need not."""

from collections.abc import Callable

import numpy as np

from surestep.replay.episodes import Episode, OpenEpisodes
from surestep.replay.layout import Layout
from surestep.replay.memory import ReplayMemory

State = dict[str, np.ndarray]


class Experience:
    def __init__(self, layout: Layout) -> None:
        layout.refuse_if_too_large()
        self.memory = ReplayMemory(layout)
        self.open = OpenEpisodes(layout.rows, layout.state_size)
        self.received, self.is_warm, self.skips_a_batch = 0, False, False
        self.owed = 0.0  # gradient steps
        # The policy and normaliser that collect the next chunk, once learning has gone past them.
        self.acting: dict[str, State] = {}

    def store(self, episodes: list[Episode]) -> int:
        """Returns the rows that they take."""
        return sum(map(self.memory.add, episodes))

    def state(self) -> State:
        """Without the memory's own arrays, which are too large to copy."""
        counts = self.memory.head, self.memory.used, self.received, self.is_warm, self.skips_a_batch
        state = {"counts": np.array(counts, np.int64), "owed": np.array(self.owed)}
        for prefix, part in {"open": self.open.state(), **self.acting}.items():
            state |= {f"{prefix}/{name}": array for name, array in part.items()}
        return state

    def load_state(self, state: State, fill: Callable[[State], None]) -> None:
        """`fill` reads the memory's arrays into the views that it is given."""
        memory, parts = self.memory, dict[str, State]()
        memory.head, memory.used, self.received, is_warm, skips = map(int, state["counts"])
        if not (0 <= memory.head < memory.size and is_warm <= memory.used <= memory.size):
            raise ValueError("its replay memory does not fit its settings")
        self.is_warm, self.skips_a_batch = bool(is_warm), bool(skips)
        self.owed = float(state["owed"])
        for key, array in state.items():
            prefix, slash, name = key.partition("/")
            if slash:
                parts.setdefault(prefix, {})[name] = array
        self.open.load_state(parts.pop("open"))
        self.acting = parts
        fill(memory.filled())
        memory.count_again()
