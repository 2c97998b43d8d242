"""What an agent remembers of the environment that it was trained on: its code and its wrappers.

A policy is right only behind the same wrappers, and a resumed run is the same experiment only with
the same code. Neither can be stored, so surestep says when they differ.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym

from surestep.envs.batched import BatchedEnv
from surestep.envs.multi_agent import MultiAgentEnv
from surestep.util.fingerprint import code_digests
from surestep.util.notices import notify

# Wrappers that change neither observations nor actions, beside those of rewards.
_PASSIVE = {
    *("Autoreset", "HumanRendering", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit"),
    *("RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "NormalizeReward", "Monitor"),
    *("HeartbeatWrapper", "ResetOptions", "MultiAgentEnv", "BatchedEnv", "SyncVectorEnv"),
}


class EnvRecord(NamedTuple):
    """An environment's code and wrappers.

    Attributes:
        code: A digest for each of the user's files, by its name.
        wrappers: Those that may change observations or actions, from the innermost. None stands for
            unknown, as in an agent that no `train` of this version made.
    """

    code: dict[str, str] = {}  # noqa: RUF012
    wrappers: list[str] | None = None

    @classmethod
    def of(cls, env: Any, *makers: Any) -> "EnvRecord":
        """Describe an environment, and the user's functions that made it."""
        layers = list(layers_of(env))
        classes = [base for layer in layers for base in type(layer).__mro__]
        wrappers = [x for x in remote_wrappers(layers[-1]) if not (x in _PASSIVE or "Reward" in x)]
        wrappers += [type(x).__name__ for x in reversed(layers[:-1]) if not _is_passive(x)]
        return cls(code_digests([*classes, *makers]), wrappers)

    @classmethod
    def from_json(cls, stored: Any) -> "EnvRecord":
        """Return the record that an agent file holds."""
        code, wrappers = dict(stored.get("code", {})), stored.get("wrappers")
        return cls(code, None if wrappers is None else list(map(str, wrappers)))

    def notify_if_unlike(self, before: "EnvRecord", who: str = "the agent") -> None:
        """Say how this environment differs from the one that an agent was trained on."""
        if edited := [name for name, was in before.code.items() if self.code.get(name, was) != was]:
            notify(
                "changed code",
                f"The environment's code in {', '.join(edited)} has changed since {who} was "
                "trained on it.",
            )
        if None not in (self.wrappers, before.wrappers) and self.wrappers != before.wrappers:
            was, now = (", ".join(x.wrappers or ()) or "none" for x in (before, self))
            notify(
                "changed wrappers",
                f"{who[0].upper()}{who[1:]} was trained behind the wrappers {was}, and this "
                f"environment has {now}.",
            )


def layers_of(env: Any) -> Iterator[Any]:
    """Yield an environment's wrappers from the outermost, and then the environment itself.

    Of a `SyncVectorEnv`, the first environment follows.
    """
    while env is not None:
        yield env
        if isinstance(env, gym.vector.SyncVectorEnv):
            env = env.envs[0]
        elif isinstance(env, BatchedEnv | MultiAgentEnv):
            env = env.simulator if isinstance(env, BatchedEnv) else env.parallel
        elif isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) or _wraps_agents(env):
            env = env.env
        else:
            return


def remote_wrappers(core: Any) -> list[str]:
    """Return the names of the wrappers in an `AsyncVectorEnv`'s first process, innermost first."""
    if not isinstance(core, gym.vector.AsyncVectorEnv):
        return []
    # A wrapper prints as <Wrapper<Inner ...>>. The wrapper itself could not leave its process.
    printed = re.sub(r"<[^<>]*-v\d+>", "", core.call("__str__")[0])  # without the task's id
    return re.findall(r"<(\w+)(?=<|, \d)", printed)[::-1]


def _wraps_agents(env: Any) -> bool:
    return any(base.__name__ == "BaseParallelWrapper" for base in type(env).__mro__)


def _is_passive(wrapper: Any) -> bool:
    is_of_rewards = isinstance(wrapper, gym.RewardWrapper | gym.vector.VectorRewardWrapper)
    return is_of_rewards or type(wrapper).__name__ in _PASSIVE
