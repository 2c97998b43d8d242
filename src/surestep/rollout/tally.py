"""What the batches since the last metrics row came to."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from surestep.rollout.sampler import Rollout
from surestep.spaces.actions import ActionCodec
from surestep.spaces.exploration import exploration


@dataclass
class Tally:
    """Plain numbers, so that a checkpoint can hold it."""

    steps: int = 0
    reward: float = 0.0
    episodes: int = 0
    episode_return: float = 0.0
    episode_length: int = 0
    infos: dict[str, list[float]] = field(default_factory=dict)
    level: int | None = None
    exploration: dict[str, float] = field(default_factory=dict)  # means over the steps

    def add(self, rollout: Rollout, codec: ActionCodec) -> None:
        batch = rollout.batch
        self.steps += len(batch)
        self.reward += float(batch.rewards.sum())
        with np.errstate(all="ignore"):
            for key, mean in exploration(codec, batch.actions, batch.behaviour).items():
                before = self.exploration.get(key, mean)
                self.exploration[key] = before + (mean - before) * len(batch) / self.steps
        self.episodes += len(rollout.episode_returns)
        self.episode_return += float(rollout.episode_returns.sum())
        self.episode_length += int(rollout.episode_lengths.sum())
        self.level = rollout.level
        for key, values in rollout.infos.items():
            self.infos.setdefault(key, []).extend(values)

    def state(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "reward": self.reward,
            "episodes": self.episodes,
            "episode_return": self.episode_return,
            "episode_length": self.episode_length,
            "infos": self.infos,
            "level": self.level,
            "exploration": self.exploration,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(
            steps=state.get("steps", 0),
            reward=state.get("reward", 0.0),
            episodes=state.get("episodes", 0),
            episode_return=state.get("episode_return", 0.0),
            episode_length=state.get("episode_length", 0),
            infos=state.get("infos", {}),
            level=state.get("level"),
            exploration=state.get("exploration", {}),
        )

    def row(
        self,
        steps: int,
        seconds: float,
        episodes: int,
        metrics: dict[str, Any],
        info_keys: Sequence[str] = (),
    ) -> dict[str, Any]:
        """A metrics row, from the run's totals and what the learner said."""
        ended = self.episodes
        row = {
            "steps": steps,
            "seconds": seconds,
            "episodes": episodes,
            "reward_per_step": self.reward / self.steps,
            "episode_return": self.episode_return / ended if ended else None,
            "episode_length": self.episode_length / ended if ended else None,
            **self.exploration,
        }
        if self.level is not None:
            row["level"] = self.level
        for key in info_keys:
            values = self.infos.get(key)
            row[f"info/{key}"] = statistics.fmean(values) if values else None
        return row | metrics | row  # a user's learner cannot change the row's own keys
