"""The actor of an environment whose agents have several policies."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surestep.data.batch import StepSizes
from surestep.envs.groups import Groups
from surestep.nets.actor import Actor, ActorOutput


@dataclass(frozen=True)
class GroupedActor(Actor):
    """Passes each row to its group's actor. Arrays are as wide as the widest group's.

    Its noise has a named field for each actor. The fields of `Actor` are the first group's,
    apart from `state_size`.
    """

    groups: Groups = field(default_factory=Groups)
    actors: dict[str, Actor] = field(default_factory=dict)

    def act(
        self,
        observations: np.ndarray,
        states: np.ndarray,
        invalid: np.ndarray | None,
        noise: np.ndarray | None,
        first_row: int | None = None,
    ) -> ActorOutput:
        count, sizes = len(observations), self.step_sizes(0)
        actions: list[Any] = [None] * count
        widths = sizes.action, sizes.distribution, sizes.state
        arrays = [np.zeros((count, width), np.float32) for width in widths]
        for name, actor in self.actors.items():
            rows, group = self.groups.rows_of(name, count), self.groups[name]
            options, first = actor.codec.options, first_row
            if first_row is not None:
                first = first_row // self.groups.rows_per_env * len(group.agents)
            output = actor.act(
                observations[rows, : group.spaces.observations.size],
                states[rows, : actor.state_size],
                invalid[rows, :options] if invalid is not None and options else None,
                None if noise is None else noise[name][rows],
                first,
            )
            for row, action in zip(rows, output.actions, strict=True):
                actions[row] = action
            for array, values in zip(arrays, output[1:], strict=True):
                array[rows, : values.shape[1]] = values
        return ActorOutput(actions, *arrays)

    def noise(self, rng: np.random.Generator | None, rows: int = 1) -> np.ndarray | None:
        if rng is None:
            return None
        return _by_name({name: actor.noise(rng, rows) for name, actor in self.actors.items()})

    def exploration_noise(self, rng: np.random.Generator, rows: int = 1) -> np.ndarray:
        return _by_name({name: x.exploration_noise(rng, rows) for name, x in self.actors.items()})

    def step_sizes(self, observation_size: int) -> StepSizes:
        sizes = (actor.step_sizes(observation_size) for actor in self.actors.values())
        return StepSizes(*map(max, *sizes))


def actor_for(groups: Groups, actors: dict[str, Actor]) -> Actor:
    """Return the one actor that acts for all groups."""
    first = next(iter(actors.values()))
    if len(groups) == 1:
        return first
    size = max(actor.state_size for actor in actors.values())
    return GroupedActor(first.policy_function, first.codec, size, groups=groups, actors=actors)


def _by_name(noises: dict[str, Any]) -> np.ndarray:
    """Return a structured array [rows], with a field for each actor's noise."""
    fields = [(name, noise.dtype, noise.shape[1:]) for name, noise in noises.items()]
    joined = np.empty(len(next(iter(noises.values()))), fields)
    for name, noise in noises.items():
        joined[name] = noise
    return joined
