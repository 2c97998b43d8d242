"""The arrays that a rollout fills, with an env axis and a time axis.

A row is one environment, or one agent of a multi-agent environment. All arrays lie in one block
of memory, so that worker processes can share it. Or else they are tensors on a device.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from surestep.data.batch import INFO_FIELDS, STEP_FIELDS, Batch, Ending, StepSizes
from surestep.maths.arrays import Array, beside, to_numpy, write_where

# What `endings` holds, beside the values of `Ending`.
RUNNING = 0  # the episode goes on
FAILED = -1  # the environment failed, so the segment is dropped
ABSENT = -2  # no step was taken: the agent was not there, or the environment was only reset

_CACHE_LINE = 64
_AT_SEGMENT_ENDS = "last_observations", "last_states"


class BufferLayout(NamedTuple):
    """The size of a rollout buffer, from which any process can place its arrays."""

    rows: int
    steps: int
    sizes: StepSizes

    def arrays(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and type of each array, by name."""
        axes = self.rows, self.steps
        recorded = {each.name: (axes + each.shape(self.sizes), each.dtype) for each in STEP_FIELDS}
        return recorded | {
            "endings": (axes, "int8"),
            "last_observations": recorded["observations"],
            "last_states": recorded["states"],
            # Workers write their counts at every step, so each count has a cache line to itself.
            "progress": ((self.rows, _CACHE_LINE // 8), "int64"),
        }

    @property
    def nbytes(self) -> int:
        return sum(_padded_bytes(*array) for array in self.arrays().values())

    def allocate(self, memory: Any = None) -> "RolloutBuffer":
        """Return a buffer whose arrays are views of `memory`, or of new memory."""
        memory = np.zeros(self.nbytes, np.uint8) if memory is None else memory
        arrays, offset = {}, 0
        for name, (shape, dtype) in self.arrays().items():
            arrays[name] = np.ndarray(shape, dtype, memory, offset)
            offset += _padded_bytes(shape, dtype)
        return RolloutBuffer(arrays)

    def allocate_beside(self, model: Array) -> "RolloutBuffer":
        """Return a buffer on a tensor's device. Only `progress` is on the host."""
        arrays = {
            name: beside(model, np.zeros((), dtype)).new_zeros(shape)
            for name, (shape, dtype) in self.arrays().items()
        }
        return RolloutBuffer(arrays | {"progress": np.zeros(*self.arrays()["progress"])})


class EpisodeTotals(NamedTuple):
    """The length and the undiscounted return of each of some episodes."""

    lengths: np.ndarray
    returns: np.ndarray


class RolloutBuffer:
    """Holds an array [rows, steps, ...] for each field of the schema, and how segments end.

    `last_observations` and `last_states` are written only where a segment ends. `progress` [rows]
    counts the steps that are done, for the progress display and for the loss of a worker.
    """

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.arrays = arrays
        self.endings, self.progress = arrays["endings"], arrays["progress"][:, 0]
        self.steps = self.endings.shape[1]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def of_envs(self, indices: range, rows_per_env: int) -> "RolloutBuffer":
        """Return a view of the rows of these environments."""
        rows = slice(indices.start * rows_per_env, indices.stop * rows_per_env)
        return RolloutBuffer({name: array[rows] for name, array in self.arrays.items()})

    def of_rows(self, rows: np.ndarray, sizes: StepSizes) -> "RolloutBuffer":
        """Return a copy of some rows, with only as many columns as `sizes` says."""
        shapes = BufferLayout(len(rows), self.steps, sizes).arrays()
        return RolloutBuffer(
            {name: self[name][rows][*map(slice, shape)] for name, (shape, _) in shapes.items()}
        )

    def first_steps(self, count: int) -> "RolloutBuffer":
        """Return a view of the first `count` time steps."""
        arrays = {name: array[:, :count] for name, array in self.arrays.items()}
        return RolloutBuffer(arrays | {"progress": self["progress"]})

    def with_scalars_on_host(self) -> "RolloutBuffer":
        """Return the buffer with NumPy copies of the arrays that have one number for each step."""
        arrays = self.arrays.items()
        return RolloutBuffer({name: to_numpy(x) if x.ndim == 2 else x for name, x in arrays})

    def clear(self) -> None:
        """Reset the arrays that a rollout does not write at every step."""
        self.endings[:], self.progress[:] = RUNNING, 0
        for info_field in INFO_FIELDS:
            self[info_field.name][:] = info_field.default

    def end_segments(self, t: int, ended: Array, observations: Array, states: Array) -> None:
        """Keep what follows step `t`, for the rows where `ended` [rows] is True."""
        for name, values in zip(_AT_SEGMENT_ENDS, (observations, states), strict=True):
            if values.shape[1]:
                write_where(self[name][:, t], values, ended[:, None])

    def cut(self, t: int, observations: Array, states: Array, rows: Any = True) -> None:
        """End the episodes that are still running after step `t`, in all rows or in some."""
        running = (self.endings[:, t] == RUNNING) & rows
        write_where(self.endings[:, t], int(Ending.CUT), running)
        self.end_segments(t, running, observations, states)

    def pack(self) -> dict[str, np.ndarray]:
        """Return the arrays for another machine, without the entries that were never written."""
        ends = self.endings > RUNNING
        return self.arrays | {name: self[name][ends] for name in _AT_SEGMENT_ENDS}

    def unpack(self, packed: dict[str, np.ndarray]) -> None:
        """Fill the buffer with what `pack` returned."""
        ends = packed["endings"] > RUNNING
        for name, values in packed.items():
            self[name][ends if name in _AT_SEGMENT_ENDS else ...] = values

    def to_batch(
        self, before: EpisodeTotals, in_time_order: bool
    ) -> tuple[Batch, np.ndarray, EpisodeTotals]:
        """Copy the segments of a full buffer out as a batch.

        Args:
            before: [rows], the totals of each row's episode when the rollout began.
            in_time_order: Whether segments are ordered by their first step and whole episodes by
                their last, and not both by their row.

        Returns:
            The batch, the lengths of the episodes that ended in it, and `before` for the next one.
        """
        rows, last_steps = np.nonzero(self.endings)  # one entry for each segment
        endings = self.endings[rows, last_steps]
        lengths = np.diff(rows * self.steps + last_steps, prepend=-1)
        first_steps = last_steps - lengths + 1

        first_times = np.zeros_like(lengths)
        first_times[first_steps == 0] = before.lengths
        earlier_returns = np.zeros(len(rows))
        earlier_returns[first_steps == 0] = before.returns
        if in_time_order:
            returns = self._running_returns(before.returns)[last_steps, rows]
        else:
            starts = rows * self.steps + first_steps
            returns = np.add.reduceat(self["rewards"].ravel(), starts) + earlier_returns
        at_edge = last_steps == self.steps - 1
        goes_on = endings[at_edge] == Ending.CUT
        totals = first_times + lengths, returns
        after = EpisodeTotals(*(np.where(goes_on, each[at_edge], 0) for each in totals))

        kept = np.flatnonzero(endings > RUNNING)
        whole = kept[endings[kept] != Ending.CUT]
        if in_time_order:
            kept = kept[np.argsort(first_steps[kept], kind="stable")]
            whole = whole[np.argsort(last_steps[whole], kind="stable")]
        counts = lengths[kept]
        offsets = np.repeat(first_steps[kept] - (np.cumsum(counts) - counts), counts)
        steps = np.repeat(rows[kept], counts), np.arange(counts.sum()) + offsets
        batch = Batch.from_segments(
            {each.name: self[each.name][steps] for each in STEP_FIELDS},
            first_times[kept],
            counts,
            endings=endings[kept],
            last_observations=self["last_observations"][rows[kept], last_steps[kept]],
            last_states=self["last_states"][rows[kept], last_steps[kept]],
            streams=rows[kept],
            episode_returns=returns[whole],
        )
        return batch, (first_times + lengths)[whole], after

    def _running_returns(self, before: np.ndarray) -> np.ndarray:
        """Return each episode's return so far, [steps, rows], rounded as a running sum is."""
        returns, goes_on = self["rewards"].T.astype(np.float64, "C"), self.endings.T == RUNNING
        returns[0] += before
        for t in range(1, self.steps):
            returns[t] += returns[t - 1] * goes_on[t - 1]
        return returns


def _padded_bytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.ceil(math.prod(shape) * np.dtype(dtype).itemsize / _CACHE_LINE) * _CACHE_LINE
