"""Which policy acts for which agent of an environment. Agents with equal spaces share one."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from surestep.spaces import Spaces
from surestep.storage.run_folder import SHARED_POLICY


class Group(NamedTuple):
    """The spaces of one policy, and the numbers of its agents within an environment."""

    spaces: Spaces
    agents: tuple[int, ...]


class Groups(dict[str, Group]):
    """An environment's groups, by their policies' names. Most have one, named SHARED_POLICY.

    All agents have rows of one width, which the narrower ones fill from the left.
    """

    is_multi_agent = False

    @classmethod
    def of_one_agent(cls, spaces: Spaces) -> "Groups":
        return cls({SHARED_POLICY: Group(spaces, (0,))})

    @classmethod
    def of_agents(cls, spaces: Mapping[Any, Spaces]) -> "Groups":
        """Group agents by their spaces. A group is named as its first agent is, less any number."""
        members: dict[Any, list[int]] = {}
        for number, (name, own) in enumerate(spaces.items()):
            first = next((x for x in members if not spaces[x].mismatch(own)), name)
            members.setdefault(first, []).append(number)
        stems = (re.sub(r"[^A-Za-z0-9]+", "_", str(name)) for name in members)
        names = [stem.rstrip("0123456789_")[:56] or "agent" for stem in stems]
        if len(set(map(str.lower, names))) < len(names):  # some file systems ignore the case
            names = [f"{name}_{numbers[0]}" for name, numbers in zip(names, members.values())]  # noqa: B905
        groups = cls()
        for name, (first, numbers) in zip(names, members.items(), strict=True):
            groups[name if len(members) > 1 else SHARED_POLICY] = Group(
                spaces[first], tuple(numbers)
            )
        groups.is_multi_agent = True
        return groups

    @property
    def first_spaces(self) -> Spaces:
        return next(iter(self.values())).spaces

    @property
    def rows_per_env(self) -> int:
        return sum(len(group.agents) for group in self.values())

    @property
    def observation_size(self) -> int:
        return max(group.spaces.observations.size for group in self.values())

    @property
    def options(self) -> int:
        return max(group.spaces.actions.options for group in self.values())

    def rows_of(self, policy: str, rows: int) -> np.ndarray:
        """Return which of that many rows, of whole environments, are that policy's."""
        return (np.arange(0, rows, self.rows_per_env)[:, None] + self[policy].agents).ravel()

    def mismatch(self, other: "Groups") -> str | None:
        """Return why policies for these groups do not fit `other`, or None if they fit."""
        own, others = ({name: x.agents for name, x in each.items()} for each in (self, other))
        if own != others:
            return f"agents are {others}, not {own}"
        return next(filter(None, (self[x].spaces.mismatch(other[x].spaces) for x in self)), None)
