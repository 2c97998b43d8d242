"""Playing whole episodes, for evaluation, on any kind of environment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from surestep.data.batch import Ending
from surestep.data.rollout_buffer import ABSENT, RUNNING
from surestep.data.trajectory import Recorder, Trajectory
from surestep.envs import contract
from surestep.envs.attributes import Attributes
from surestep.envs.contract import InfoKeys
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.info_totals import InfoTotals, keys_of
from surestep.envs.instances import as_vec_env
from surestep.envs.vec_env import VecEnv, VecStep
from surestep.errors import InputError
from surestep.nets.actor import Actor
from surestep.util.notices import notify
from surestep.util.seeds import Purpose, draw_reset_seed, rng_for

# Where an episode stops if its environment declares no time limit.
EPISODE_CAP = 10_000
SUCCESS = "is_success"  # the key of `info` by which goal environments say so


@dataclass(frozen=True)
class EvaluationRequest:
    """Episodes to play. An episode's number decides its seed, whichever worker plays it.

    `level` is the curriculum level to play at, if the environment has a curriculum. `attributes`
    are those of the environments that train. `share` is the number of the worker that plays. The
    environment must fit any `groups`. With `borrows`, it is one of those that train, and they all
    begin new episodes afterwards. `expects_masks` says that the actor was trained with masks.
    `log_info` is as the setting, `records` asks for trajectories, and an episode is cut at `cap`.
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
    log_info: tuple[str, ...] = ()
    records: bool = False
    cap: int | None = None

    def shares(self, count: int) -> list["EvaluationRequest"]:
        """Divide the episodes in advance. First come, first served would favour short episodes."""
        return [
            replace(self, episodes=self.episodes[slot::count], share=slot) for slot in range(count)
        ]


@dataclass(frozen=True)
class Episode:
    """One evaluation episode. `capped` says that it was cut before its end.

    `infos` has its value for each entry of `log_info`, and for `SUCCESS`, where there is one.
    """

    number: int
    reward: float
    length: int
    capped: bool
    level: int | None
    infos: dict[str, float] = field(default_factory=dict)
    trajectory: Trajectory | None = None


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
    request = replace(request, log_info=tuple(dict.fromkeys((*request.log_info, SUCCESS))))
    keys = InfoKeys(watched=keys_of(request.log_info), watches_all=request.records)
    vec_env, label = as_vec_env([env], factory, keys, autoreset=False), factory.label
    if request.records and vec_env.groups.is_multi_agent:
        raise InputError(f"{label} has several agents, whose episodes cannot be recorded or drawn.")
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
    length, cap = 0, request.cap or (None if env.has_time_limit() else EPISODE_CAP)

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
    notes = _Notes(env, request)
    while playing.any():
        noise = actor.noise(rng if request.stochastic else None, rows)
        actions, samples, _, states = actor.act(env.observations, states, env.invalid, noise)
        length += 1
        notes.before_step(playing & (began >= 0), samples)
        step = env.step(actions, fail, progress)
        notes.after_step(step, length == cap)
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
        for index in np.flatnonzero(begins).tolist():
            notes.take(index, step)
        for index in np.flatnonzero(playing & ((finished & ~begins) | (length == cap))).tolist():
            reward = float(returns[index] / max(agent_episodes[index], 1))
            steps = length - max(int(began[index]), 0)
            outcome = reward, steps, not finished[index], level
            episodes.append(Episode(numbers[index], *outcome, *notes.take(index, step)))
            playing[index] = False
    return episodes


class _Notes:
    """What a round keeps of each environment's episode beside its return: `info`, and the steps."""

    def __init__(self, env: VecEnv, request: EvaluationRequest) -> None:
        self._env, self._request = env, request
        self._totals = InfoTotals(len(env.observations), request.log_info)
        self._infos: dict[int, dict[str, list[float]]] = {}  # with a value for each agent
        self._recorders: dict[int, Recorder] = {}
        self._pending: dict[int, tuple[Any, ...]] = {}

    def before_step(self, playing: np.ndarray, samples: np.ndarray) -> None:
        """Keep what the step will overwrite."""
        seen, invalid = self._env.observations, self._env.invalid
        self._pending = {
            row: (seen[row].copy(), None if invalid is None else invalid[row].copy(), samples[row])
            for row in (np.flatnonzero(playing).tolist() if self._request.records else ())
        }

    def after_step(self, step: VecStep, is_last: bool) -> None:
        for row, (seen, invalid, sample) in self._pending.items():
            if step.endings[row] != ABSENT:
                info = {key: x[row] for key, x in step.watched.items() if not np.isnan(x[row])}
                recorder = self._recorders.setdefault(row, Recorder())
                recorder.add(seen, invalid, sample.copy(), step.rewards[row], info)
        self._totals.add(step.watched)
        if step.has_endings or is_last:
            ended = np.flatnonzero(is_last | (step.endings > RUNNING))
            for row, entry, value in self._totals.finish(ended):
                infos = self._infos.setdefault(row // self._env.rows_per_env, {})
                infos.setdefault(entry, []).append(value)

    def take(self, index: int, step: VecStep) -> tuple[dict[str, float], Trajectory | None]:
        """Return the `infos` and the `trajectory` of an environment's episode, and forget them."""
        infos = {key: float(np.mean(x)) for key, x in self._infos.pop(index, {}).items()}
        if (recorder := self._recorders.pop(index, None)) is None:
            return infos, None
        ending, codecs = (
            step.endings[index],
            (self._env.spaces.observations, self._request.actor.codec),
        )
        last = (step.last_observations if ending > RUNNING else self._env.observations)[index]
        return infos, recorder.trajectory(codecs, last.copy(), bool(ending == Ending.TERMINATED))
