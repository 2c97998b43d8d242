"""`Trajectory`: one whole episode in the environment's own form, to look at or to learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surestep.spaces.actions import ActionCodec
from surestep.spaces.observations import ObservationCodec


@dataclass(frozen=True, eq=False)
class Trajectory:
    """An episode. Each array has an entry for each step. A Dict space gives a dict of arrays.

    Attributes:
        observations: What each action was chosen from.
        actions: As the environment got them.
        rewards: What each action earned. A log may have none.
        infos: By key, the `info` values that are single numbers, with NaN where a step had none.
        terminated: Whether the episode ended in a state that nothing follows.
        final_observation: What followed the last action, if that is known.
        masks: [steps, options], True where an option was allowed, if there were action masks.
    """

    observations: Any
    actions: Any
    rewards: np.ndarray | None = None
    infos: dict[str, np.ndarray] = field(default_factory=dict)
    terminated: bool = False
    final_observation: Any = None
    masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(next(iter(arrays_of(self.actions).values())))

    def __repr__(self) -> str:
        return f"<surestep.Trajectory: {len(self):,} steps>"


def arrays_of(nested: Any, name: str = "") -> dict[str, np.ndarray]:
    """Return the arrays within nested dicts and tuples, by their dotted names."""
    if not isinstance(nested, dict | tuple):
        return {name: np.asarray(nested)}
    parts = nested.items() if isinstance(nested, dict) else enumerate(nested)
    within = (arrays_of(part, f"{name}.{key}" if name else str(key)) for key, part in parts)
    return {key: array for arrays in within for key, array in arrays.items()}


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Return nested dicts and tuples with a function applied to each array in them."""
    if isinstance(nested, dict):
        return {key: mapped(function, each) for key, each in nested.items()}
    if isinstance(nested, tuple):
        return tuple(mapped(function, each) for each in nested)
    return function(nested)


class Recorder:
    """Gathers the flat steps of one episode, and turns them into a `Trajectory`."""

    def __init__(self) -> None:
        self._steps: list[Sequence[Any]] = []

    def add(
        self,
        observation: np.ndarray,
        invalid: np.ndarray | None,
        sample: np.ndarray,
        reward: float,
        info: dict[str, float],
    ) -> None:
        self._steps.append((observation, invalid, sample, reward, info))

    def trajectory(
        self, codecs: tuple[ObservationCodec, ActionCodec], last: np.ndarray, terminated: bool
    ) -> Trajectory:
        """Return the episode, given the codecs of its arrays and its last flat observation."""
        observations, actions = codecs
        rows, invalid, samples, rewards, infos = zip(*self._steps, strict=True)
        keys = dict.fromkeys(key for info in infos for key in info)
        masks = None
        if any(each is not None for each in invalid):
            masks = ~np.array(
                [np.zeros(actions.options, bool) if x is None else x for x in invalid]
            )
        return Trajectory(
            observations.decode_batch(np.array(rows)),
            actions.decode_batch(np.array(samples)),
            np.array(rewards),
            {key: np.array([info.get(key, np.nan) for info in infos]) for key in keys},
            terminated,
            observations.decode(last),
            masks,
        )
