"""Playing whole episodes, for evaluation."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.envs import contract
from surestep.envs.multi_agent import AgentStep, agent_count, as_one_agent
from surestep.nets.actor import Actor, Present
from surestep.spaces import Spaces
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

# Where an episode stops if its environment declares no time limit.
EPISODE_CAP = 10_000


@dataclass(frozen=True)
class EvaluationRequest:
    """Episodes to play. Each has its own seed, so it does not matter which copy plays it."""

    actor: Actor
    episodes: range
    seed: int
    stochastic: bool = False
    level: int | None = None  # of a curriculum

    def shares(self, count: int) -> list["EvaluationRequest"]:
        """Fixed ones: first come, first served would favour short episodes."""
        return [replace(self, episodes=self.episodes[slot::count]) for slot in range(count)]


@dataclass(frozen=True)
class Episode:
    number: int
    reward: float
    length: int
    capped: bool
    level: int | None


def in_order(shares: Iterable[list[Episode]]) -> list[Episode]:
    return sorted((each for share in shares for each in share), key=lambda each: each.number)


def see(present: Present, line: int, outcome: AgentStep, has_acted: bool, spaces: Spaces) -> bool:
    """Take in what a team's member sees. Returns whether it is to act."""
    goes_on = not (outcome.terminated or outcome.truncated)
    present.observations[line] = spaces.observations.encode(outcome.observation)
    if not has_acted:
        present.states[line] = 0
    if spaces.actions.options:
        present.set_mask(line, outcome.mask if goes_on else None, spaces.actions)
    return goes_on


def play(
    env: gym.Env, match: EvaluationRequest, label: str, show: Callable[[int], None] = lambda _: None
) -> list[Episode]:
    """`show` is told the episode's steps so far, after its reset and after each step.

    A team's return is the mean of its agents', as in training.
    """
    spaces, episodes = contract.spaces_of(env, label), []
    cap = None if contract.has_time_limit(env) else EPISODE_CAP
    size, mask_method = agent_count(env), contract.mask_method(env)

    def outcomes_of(observation: Any, info: Any, reward: Any = 0.0, *ends: Any) -> Any:
        if size:
            return observation
        return as_one_agent(spaces, mask_method, observation, info, reward, *ends)

    def take_in(
        outcomes: dict[int, AgentStep], present: Present, acted: Container[int]
    ) -> list[int]:
        return [key for key in outcomes if see(present, key, outcomes[key], key in acted, spaces)]

    for number in match.episodes:
        actor, stream = match.actor, rng_for(match.seed, Purpose.EVALUATION, number)
        rows = np.zeros((size or 1, spaces.observations.size), np.float32)
        present, length = Present(rows, actor.state_size), 0
        with contract.blamed(label, f"in its reset for evaluation episode {number}"):
            contract.set_level(env, match.level)
            active = take_in(
                outcomes_of(*contract.reset(env, draw_reset_seed(stream))), present, ()
            )
            level = contract.level_of(env)
        total, lives = 0.0, len(active)
        show(length)
        while active and length != cap:
            noise = actor.noise(stream if match.stochastic else None, len(rows))
            actions, length = actor.act(present, noise)[0], length + 1
            with contract.blamed(label, f"at step {length:,} of evaluation episode {number}"):
                action = {member: actions[member] for member in active} if size else actions[0]
                observation, reward, terminated, truncated, info = env.step(action)
                outcomes = outcomes_of(observation, info, reward, terminated, truncated)
                lives += len(outcomes) - len(active)
                total += sum(outcome.reward for outcome in outcomes.values())
                active = take_in(outcomes, present, set(active))
            show(length)
        episodes.append(Episode(number, total / lives, length, bool(active), level))
    return episodes
