"""What the rollouts since the last metrics row came to: returns, lengths and exploration."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from surestep.maths.arrays import to_numpy
from surestep.maths.distributions import Beta, Gaussian
from surestep.rollout.sampler import Rollout
from surestep.spaces.actions import ActionCodec

MOST_SAMPLED = 16_384  # of a batch's steps, for the means of exploration
# A sample counts as on a bound that it can only approach from 1% of the half-range away.
_EDGES = {"squashed": (-np.arctanh(0.99), np.arctanh(0.99)), "beta": (0.005, 0.995)}


@dataclass
class EpisodeStatistics:
    """Sums over the steps, and over the episodes that ended. `exploration` holds means."""

    steps: int = 0
    reward: float = 0.0
    episodes: int = 0
    episode_return: float = 0.0
    episode_length: int = 0
    infos: dict[str, list[float]] = field(default_factory=dict)
    level: int | None = None
    exploration: dict[str, float] = field(default_factory=dict)

    def add(self, rollout: Rollout, codec: ActionCodec) -> None:
        batch = rollout.batch
        self.steps += len(batch)
        self.reward += float(batch.rewards.sum())
        with np.errstate(all="ignore"):
            sample = slice(None, None, -(-len(batch) // MOST_SAMPLED) | 1)  # odd: across the times
            steps = to_numpy(batch.actions[sample]), to_numpy(batch.behaviour[sample])
            means = _exploration(codec, *steps) | _rewards_found(batch.rewards[sample])
            for key, mean in means.items():
                before = self.exploration.get(key, mean)
                self.exploration[key] = before + (mean - before) * len(batch) / self.steps
        self.episodes += len(rollout.episode_returns)
        self.episode_return += float(rollout.episode_returns.sum())
        self.episode_length += int(rollout.episode_lengths.sum())
        self.level = rollout.level
        for key, values in rollout.infos.items():
            self.infos.setdefault(key, []).extend(values)

    def row(
        self,
        steps: int,
        seconds: float,
        episodes: int,
        metrics: dict[str, Any],
        info_keys: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Return a metrics row of the run's totals, these statistics and the learner's metrics."""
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

    def state_dict(self) -> dict[str, Any]:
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
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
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


def _exploration(
    codec: ActionCodec, samples: np.ndarray, parameters: np.ndarray
) -> dict[str, float]:
    """Return how widely the policy explored, as means over the steps under their metrics' names."""
    metrics = {}
    if codec.options:
        metrics["certainty"] = _certainty(codec, parameters[:, : codec.options])
    if codec.continuous_size:
        if (std := _std(codec, parameters[:, codec.options :].astype(np.float64))) is not None:
            metrics["action_std"] = std
        metrics["at_bounds"] = _share_at_bounds(codec, samples[:, -codec.continuous_size :])
    return metrics


def _rewards_found(rewards: np.ndarray) -> dict[str, float]:
    """Return the share of rewards above the median, and the least of the best twentieth."""
    ordered = np.sort(rewards)
    above = float((ordered > ordered[len(ordered) // 2]).mean())
    return {"rewarded_share": above, "top_reward": float(ordered[len(ordered) * 19 // 20])}


def _certainty(codec: ActionCodec, logits: np.ndarray) -> float:
    """Return the mean probability of each discrete dimension's likeliest option."""
    counts = np.concatenate([leaf.dimensions.counts for leaf in codec.discrete_leaves.values()])
    starts = np.cumsum(counts) - counts
    shifted = logits - np.repeat(np.maximum.reduceat(logits, starts, 1), counts, 1)
    return float((1 / np.add.reduceat(np.exp(shifted), starts, 1)).mean(dtype=np.float64))


def _std(codec: ActionCodec, parameters: np.ndarray) -> float | None:
    """Return the mean std in half-ranges, or None for a user's distribution of unknown units."""
    if isinstance(codec.continuous, Beta):
        a, b = codec.continuous.shapes(parameters)
        return float(2 * np.sqrt(a * b / ((a + b) ** 2 * (a + b + 1))).mean())
    if isinstance(codec.continuous, Gaussian) and codec.style != "raw":
        return float(np.exp(codec.continuous.split(parameters)[1]).mean())
    return None


def _share_at_bounds(codec: ActionCodec, samples: np.ndarray) -> float:
    if codec.style in _EDGES:
        low, high = _EDGES[codec.style]
    else:
        leaves = codec.continuous_leaves.values()
        low = np.concatenate([(x.space.low.ravel() - x.centre) / x.scale for x in leaves])
        high = np.concatenate([(x.space.high.ravel() - x.centre) / x.scale for x in leaves])
    return float(((samples <= low) | (samples >= high)).mean())
