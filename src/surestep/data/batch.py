"""The batch that a learner gets, and the schema of its per-step fields.

The fields of `Batch` that are marked `PerStep` are the schema. The rollout buffer, shared
memory, Ray, the trajectory builder and the replay buffer all take their arrays from it. To record
a further number at every step, such as `info["cost"]`, add one line at the end of
`Batch`:

    cost: Annotated[np.ndarray, PerStep("float32", from_info=True)] = OPTIONAL
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from surestep.errors import InputError
from surestep.maths.arrays import Array, as_array, beside, namespace, precise_beside
from surestep.maths.returns import gae
from surestep.settings.limits import limits_of

# The default of a new field, so that programs which build a `Batch` without it keep working.
OPTIONAL: Any = None


class Ending(IntEnum):
    """Why a segment of an episode ends."""

    TERMINATED = 1
    TRUNCATED = 2
    CUT = 3  # by the batch's edge: the episode goes on in the stream's next segment


class StepSizes(NamedTuple):
    """The widths of a step's arrays, which depend on the spaces and on the policy."""

    observation: int
    state: int
    action: int
    distribution: int
    costs: int = 0


class PerStep(NamedTuple):
    """Marks a field of `Batch` as one that is recorded at every step.

    Attributes:
        dtype: The array's NumPy type.
        width: The member of `StepSizes` that gives an entry's width. Without it, an entry is one
            number.
        from_info: Whether the value is taken from the step's `info`, under the field's name.
        default: The value of a step whose `info` lacks that name.
        replayed: Whether the replay buffer keeps such a value in an array of its own.
        key_setting: The algorithm's setting that names the key in `info`, if the user chooses it.
            Every step must then have that key. Without the setting, the field keeps its default.
        name: The field's name, which `STEP_FIELDS` fills in.
        column: In a field with a column for each key, that of one key. `fields_by_key` fills it in.
    """

    dtype: str
    width: str | None = None
    from_info: bool = False
    default: float = 0
    replayed: bool = True
    key_setting: str | None = None
    name: str = ""
    column: int | None = None

    def shape(self, sizes: StepSizes) -> tuple[int, ...]:
        """Return the shape of one step's entry."""
        return (getattr(sizes, self.width),) if self.width else ()

    def put(self, arrays: dict[str, Any], values: Any, columns: int) -> None:
        """Set this key's values of some steps or of one, in the field's entry of `arrays`."""
        if self.column is None:
            arrays[self.name] = values
            return
        if self.name not in arrays:
            arrays[self.name] = np.zeros((*np.shape(values), columns), self.dtype)
        arrays[self.name][..., self.column] = values


@dataclass(frozen=True)
class Batch:
    """Steps as flat arrays, in segments. A segment is consecutive steps of one episode.

    `batch[steps]` is a minibatch, by a slice, indices or a mask. Where a rollout stays on a device,
    the arrays with a width are tensors there.

    Attributes:
        observations: [steps, observation_size], flattened and not standardised. Any uint8 images
            are packed into the last columns.
        states: [steps, state_size], the policy's recurrent state before the step.
        actions: [steps, action_size], as sampled, before scaling and clipping. Discrete actions
            come first, and count from 0.
        behaviour: [steps, parameter_size], the parameters of the distribution that each action
            was sampled from, after any action mask.
        rewards: [steps], as the environment gave them.
        times: [steps], the number of earlier steps in the episode.
        life_lost: [steps], True where the return ends although the episode goes on.
        lengths: [segments], the number of steps in each segment.
        endings: [segments], an `Ending` for each segment.
        last_observations: [segments, observation_size], after the last step and before any reset.
        last_states: [segments, state_size], the recurrent state after the last step.
        streams: [segments], a number that is the same for the segments of one episode.
        starts_episode: [segments], whether the segment begins an episode.
        episode_returns: The undiscounted returns of the whole episodes that ended in this batch.
        duration: [steps], how long each step lasted. A step is discounted by gamma to that power.
        costs: [steps, limits], what `info` held under each key of `limits`, in the keys' order.
    """

    observations: Annotated[np.ndarray, PerStep("float32", "observation")]
    states: Annotated[np.ndarray, PerStep("float32", "state")]
    actions: Annotated[np.ndarray, PerStep("float32", "action")]
    behaviour: Annotated[np.ndarray, PerStep("float32", "distribution")]
    rewards: Annotated[np.ndarray, PerStep("float64")]
    times: np.ndarray  # derived from the segments, and not recorded
    life_lost: Annotated[np.ndarray, PerStep("bool", from_info=True, replayed=False)]

    lengths: np.ndarray
    endings: np.ndarray
    last_observations: np.ndarray
    last_states: np.ndarray
    streams: np.ndarray
    starts_episode: np.ndarray

    episode_returns: np.ndarray

    duration: Annotated[
        np.ndarray, PerStep("float32", from_info=True, default=1, key_setting="duration_key")
    ] = OPTIONAL
    costs: Annotated[
        np.ndarray, PerStep("float32", "costs", from_info=True, key_setting="limits")
    ] = OPTIONAL

    def __post_init__(self) -> None:
        for info_field in INFO_FIELDS:
            if getattr(self, info_field.name) is None:
                shape = len(self), *info_field.shape(StepSizes(0, 0, 0, 0))
                values = np.full(shape, info_field.default, info_field.dtype)
                object.__setattr__(self, info_field.name, values)

    @classmethod
    def from_segments(
        cls,
        steps: Mapping[str, np.ndarray],
        first_times: np.ndarray,
        lengths: np.ndarray,
        **others: np.ndarray,
    ) -> Self:
        """Build a batch from the schema's arrays, and each segment's start within its episode."""
        first_rows = np.cumsum(lengths) - lengths
        times = np.arange(lengths.sum()) + np.repeat(first_times - first_rows, lengths)
        return cls(**steps, **others, times=times, lengths=lengths, starts_episode=first_times == 0)

    @classmethod
    def concatenate(cls, batches: Sequence["Batch"]) -> Self:
        """Join batches, one after the other."""
        names = [each.name for each in fields(cls)]
        return cls(**{name: np.concatenate([getattr(b, name) for b in batches]) for name in names})

    def __len__(self) -> int:
        return len(self.rewards)

    def __getitem__(self, rows: Any) -> "Batch":
        """Return a minibatch, by a slice, indices or a mask.

        Each run of consecutive steps becomes a segment of the minibatch.
        """
        selection = rows if isinstance(rows, slice) else np.asarray(rows)
        rows = np.atleast_1d(np.arange(len(self))[selection])
        segments = np.searchsorted(self.last_rows, rows)
        continues = (np.diff(rows, append=-1) == 1) & (np.diff(segments, append=-1) == 0)
        run_ends = np.flatnonzero(~continues)
        lengths, last, segment = np.diff(run_ends, prepend=-1), rows[run_ends], segments[run_ends]
        reaches_end = last == self.last_rows[segment]
        reaches_start = last - lengths + 1 == self.first_rows[segment]

        def after_run(of_steps: np.ndarray, of_segments: np.ndarray) -> np.ndarray:
            following = of_steps[np.minimum(last + 1, len(self) - 1)]
            return np.where(reaches_end[:, None], of_segments[segment], following)

        return replace(
            self,
            **{each.name: getattr(self, each.name)[rows] for each in STEP_FIELDS},
            times=self.times[rows],
            lengths=lengths,
            endings=np.where(reaches_end, self.endings[segment], np.int8(Ending.CUT)),
            last_observations=after_run(self.observations, self.last_observations),
            last_states=after_run(self.states, self.last_states),
            streams=self.streams[segment],
            starts_episode=self.starts_episode[segment] & reaches_start,
        )

    @property
    def last_rows(self) -> np.ndarray:
        """[segments], the index of each segment's last step."""
        return np.cumsum(self.lengths) - 1

    @property
    def first_rows(self) -> np.ndarray:
        """[segments], the index of each segment's first step."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def terminated(self) -> np.ndarray:
        """[segments], whether the episode terminated at the segment's end."""
        return self.endings == Ending.TERMINATED

    @property
    def ends_return(self) -> np.ndarray:
        """[steps], True where nothing is bootstrapped: at a termination or a lost life."""
        ends = self.life_lost.astype(bool)
        ends[self.last_rows] |= self.terminated
        return ends

    def paid_in(self, cost: int) -> Self:
        """Return the batch with one column of `costs` in place of its rewards."""
        return replace(self, rewards=self.costs[:, cost].astype(np.float64))

    def returns(self, gamma: float) -> np.ndarray:
        """Return each step's discounted rewards to the end of its segment, [steps].

        Args:
            gamma: The discount factor.
        """
        return self.advantages(np.zeros(len(self)), np.zeros(len(self.lengths)), gamma, 1)

    def advantages(
        self,
        values: Array,
        last_values: Array,
        gamma: float,
        gae_lambda: float,
        traces: Array = None,
    ) -> Array:
        """Return the generalised advantage estimates, [steps], by `maths.gae`.

        Args:
            values: Your critic's values of `observations`, [steps].
            last_values: Its values of `last_observations`, [segments].
            gamma: The discount factor.
            gae_lambda: 0 gives the one-step TD error, and 1 the Monte Carlo advantage.
            traces: For steps of an earlier policy, min(1, importance ratio), [steps]. Each then
                multiplies the lambda that leads to its step, as in V-trace (arXiv 1802.01561).
        """
        values = beside(self.observations, as_array(values)).ravel()
        next_values = precise_beside(values, namespace(values).roll(values, -1))
        next_values[self.last_rows] = precise_beside(values, as_array(last_values)).ravel()
        ends_segment = np.zeros(len(self), bool)
        ends_segment[self.last_rows] = True
        ends = self.ends_return, ends_segment
        durations = None if (self.duration == 1).all() else self.duration
        lambdas: Any = gae_lambda if traces is None else gae_lambda * np.roll(traces, -1)
        return gae(self.rewards, values, next_values, *ends, gamma, lambdas, durations)


STEP_FIELDS = tuple(
    marker._replace(name=each.name)
    for each in fields(Batch)
    for marker in getattr(each.type, "__metadata__", ())
)
INFO_FIELDS = tuple(each for each in STEP_FIELDS if each.from_info)


def fields_by_key(settings: object = None) -> dict[str, PerStep]:
    """Return the fields that a step's `info` fills under an algorithm's settings, by their keys."""
    keyed: dict[str, PerStep] = {}
    for each in INFO_FIELDS:
        if each.key_setting == "limits":
            for column, key in enumerate(limits_of(settings)):
                if key in keyed:
                    raise InputError(
                        f"info[{key!r}] is a step's {keyed[key].name}. For a limit, give the same "
                        "value under another key too."
                    )
                keyed[key] = each._replace(column=column)
        elif key := getattr(settings, each.key_setting, "") if each.key_setting else each.name:
            keyed[key] = each
    return keyed


def cost_count(keyed: Mapping[str, PerStep]) -> int:
    """Return how many of the keys from `fields_by_key` are costs."""
    return sum(each.column is not None for each in keyed.values())
