"""Playing whole episodes, for evaluation, on any kind of environment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from surestep.data.rollout_buffer import ABSENT, RUNNING
from surestep.envs import contract
from surestep.envs.attributes import Attributes
from surestep.envs.contract import InfoKeys
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.instances import as_vec_env
from surestep.envs.vec_env import VecEnv
from surestep.errors import InputError
from surestep.nets.actor import Actor
from surestep.util.notices import notify
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

# Where an episode stops if its environment declares no time limit.
EPISODE_CAP = 10_000


@dataclass(frozen=True)
class EvaluationRequest:
    """Episodes to play. An episode's number decides its seed, whichever worker plays it.

    `level` is the curriculum level to play at, if the environment has a curriculum. `attributes`
    are those of the environments that train. `share` is the number of the worker that plays. The
    environment must fit any `groups`. With `borrows`, it is one of those that train, and they all
    begin new episodes afterwards. `expects_masks` says that the actor was trained with masks.
    """

    actor: Actor
    episodes: range
    seed: int
    stochastic: bool = False
    level: int | None = None
    attributes: Attributes = field(default_factory=dict)
    groups: Groups | None = None
    share: int = 0
    borrows: bool = False
    expects_masks: bool = False

    def shares(self, count: int) -> list["EvaluationRequest"]:
        """Divide the episodes in advance. First come, first served would favour short episodes."""
        return [
            replace(self, episodes=self.episodes[slot::count], share=slot) for slot in range(count)
        ]


@dataclass(frozen=True)
class Episode:
    """One evaluation episode. `capped` says that it was cut at `EPISODE_CAP` steps."""

    number: int
    reward: float
    length: int
    capped: bool
    level: int | None


def in_order(shares: Iterable[list[Episode]]) -> list[Episode]:
    """Join the episodes of several workers, by their number."""
    return sorted((each for share in shares for each in share), key=lambda each: each.number)


def play_episodes(
    env: Any,
    request: EvaluationRequest,
    factory: EnvFactory,
    show: Callable[[int], None] = lambda _: None,
) -> list[Episode]:
    """Play the requested episodes on one environment, or on one vector environment.

    Episodes are played in rounds of one for each environment, so that short ones are not favoured.
    `show` is told the episode's steps so far, after the reset and after each step.
    """
    vec_env, label = as_vec_env([env], factory, InfoKeys(), autoreset=False), factory.label
    if request.groups and (mismatch := request.groups.mismatch(vec_env.groups)):
        raise InputError(f"The agent cannot be evaluated on {label}, whose {mismatch}.")
    request = replace(request, actor=replace(request.actor, is_batched=contract.is_vector(env)))
    size, numbers = vec_env.num_envs, request.episodes
    rounds = (numbers[first : first + size] for first in range(0, len(numbers), size))
    played = in_order(
        _play_round(vec_env, replace(request, episodes=each), label, show) for each in rounds
    )
    if request.expects_masks and vec_env.invalid is None and not vec_env.spaces.mask_columns:
        notify("no mask", f"The agent was trained with action masks, and {label} gave none.")
    return played


def _play_round(
    env: VecEnv, request: EvaluationRequest, label: str, show: Callable[[int], None]
) -> list[Episode]:
    """Play one episode in each of the first environments, and ignore the others.

    A multi-agent episode's return is the mean over its agents' episodes, as in training. An
    environment that cannot be reset first finishes the episode that it is in.
    """
    actor, numbers, rows = request.actor, request.episodes, len(env.observations)
    rng = rng_for(request.seed, Purpose.EVALUATION, numbers[0])
    length, cap = 0, None if env.has_time_limit() else EPISODE_CAP

    def fail(index: int | None, error: BaseException, in_reset: bool) -> None:
        who = label if index is None or env.num_envs == 1 else f"Environment {index} of {label}"
        when = "in its reset for" if in_reset else f"at step {length:,} of"
        episode = f"evaluation episode {numbers[0]}" if env.num_envs == 1 else "an evaluation"
        raise contract.env_error(error, who, f"{when} {episode}") from error

    with contract.reporting_errors(label, f"when its {contract.LEVEL} was set"):
        env.set_level(request.level)
    env.reset(draw_reset_seed(rng), fail)
    with contract.reporting_errors(label, f"when asked for its {contract.LEVEL}"):
        level = env.get_level()
    show(length)

    states, progress = actor.initial_states(rows), np.zeros(rows, np.int64).data
    returns, agent_episodes = np.zeros(env.num_envs), np.zeros(env.num_envs)
    # The step at which each environment's episode began, or -1 until it has.
    began = -env.episodes_under_way().astype(np.int64)
    playing, episodes = np.arange(env.num_envs) < len(numbers), []
    while playing.any():
        noise = actor.noise(rng if request.stochastic else None, rows)
        actions, _, _, states = actor.act(env.observations, states, env.invalid, noise)
        length += 1
        step = env.step(actions, fail, progress)
        show(length)
        returns += step.rewards.reshape(env.num_envs, -1).sum(1)
        if not (step.has_endings or length == cap):
            continue
        states[step.endings != RUNNING] = 0
        counted = step.endings != ABSENT if length == cap else step.endings > RUNNING
        agent_episodes += counted.reshape(env.num_envs, -1).sum(1)
        finished = env.finished(step)
        begins = finished & (began < 0)
        began[begins], returns[begins], agent_episodes[begins] = length, 0, 0
        for index in np.flatnonzero(playing & ((finished & ~begins) | (length == cap))):
            reward = float(returns[index] / max(agent_episodes[index], 1))
            steps = length - max(int(began[index]), 0)
            episodes.append(Episode(numbers[index], reward, steps, not finished[index], level))
            playing[index] = False
    return episodes
