"""The public function `check`: random play, to find what would break or slow a training run."""

import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np

from surestep.checking.batched import examine_batched, probing_actor
from surestep.checking.findings import Checkup as Checkup
from surestep.checking.findings import Finding as Finding
from surestep.checking.trial import TRIAL_STEPS, note_limited_instances, try_as_train_does
from surestep.config import gather, merge, pick, setting_names
from surestep.envs import contract
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.instances import EnvConfig
from surestep.envs.multi_agent import AgentStep, groups_of
from surestep.errors import EnvError, NotMade, brief, log
from surestep.maths.arrays import as_numbers
from surestep.rollout.sampler import fitting_workers
from surestep.settings.algorithms import Algorithm
from surestep.settings.base import unknown_setting
from surestep.settings.run import CheckSettings, EnvSettings
from surestep.spaces.actions import invalid_actions
from surestep.spaces.goals import NO_GOAL_REWARD, goal_leaves
from surestep.spaces.tree import BadValue, name_of, part_of
from surestep.util.machine import hidden_busy_seconds, one_thread, usable_cores
from surestep.util.native_exit import failing_on_exit
from surestep.util.notices import collected

REPEATED_STEPS = 1000
PATIENCE_SECONDS = 5.0
SLOW_SECONDS = 0.005
# Soft TRPO needs about a tenth of TRPO's steps, and learns from one in a few milliseconds. Its
# large preset takes about four times as long, which is lost in a step of LARGE_SECONDS.
SOFT_SECONDS, LARGE_SECONDS = 0.001, 0.1
MOST_WAITING_WORKERS = 64
_UNREPEATABLE = {"ignored seed", "shared state"}


def check(
    env: Any = None,
    *,
    env_args: dict[str, Any] | None = None,
    max_episode_steps: int | None = None,
    **settings: Any,
) -> Checkup:
    """Try an environment with random actions, and find what would break or slow training.

    Args:
        env: Anything that `train` takes. Of a list, the first function is played, and the
            others must have its spaces.
        env_args: Keyword arguments for making the environment.
        max_episode_steps: A time limit, after which an episode is truncated.
        **settings: Any other flag of `surestep check`, as a keyword.

    Returns:
        The findings, the time of a step, and the algorithm and the workers that suit that time.
    """
    named = {"env": env, "env_args": env_args, "max_episode_steps": max_episode_steps}
    given, known = merge(named, settings), setting_names(EnvSettings, CheckSettings)
    if "config" in given:
        trained = gather({"env": env, "config": given.pop("config")})
        shared = "envs", "workers", *EnvSettings.model_fields
        given = merge({name: trained.get(name) for name in shared}, given)
    if name := min(given.keys() - known, default=None):
        raise unknown_setting(name, known)
    options, env_factory = pick(CheckSettings, given), EnvFactory.of(pick(EnvSettings, given))
    with env_factory.reserved(), one_thread(), failing_on_exit(), collected() as notices:
        checkup = examine(env_factory, options, usable_cores())
    for notice in notices:
        checkup.note(*notice)
    return checkup


class _RandomPlay:
    """Random play on one environment, which checks and measures all that it returns."""

    def __init__(self, env: gym.Env, label: str, checkup: Checkup) -> None:
        self._env, self._label, self._checkup = env, label, checkup
        groups = groups_of(env, label)
        self.spaces, self._is_multi_agent = groups.first_spaces, groups.is_multi_agent
        self._spaces = {agent: each.spaces for each in groups.values() for agent in each.agents}
        self._actor = probing_actor(groups)
        self._rows = np.zeros((groups.rows_per_env, groups.observation_size), np.float32)
        self._invalid = np.zeros((len(self._rows), groups.options), bool)
        self._kept: list[tuple[Any, Any, Any]] = []  # (observation, path, its copy), last step
        self.steps = self.episodes = self.truncations = self.rewarded = 0
        self.lengths: set[int] = set()
        self.waiting: tuple[str, float] | None = None  # for which call, and since when
        self.wall = self.cpu = self.largest_number = self.largest_reward = 0.0

    def episode(self, seed: int | None, actions_seed: int) -> Iterator[bytes]:
        """Play an episode, and yield each step's observations and rewards as bytes, to compare."""
        rng, first = np.random.default_rng(actions_seed), self.steps
        with self._timed(f"in its reset before step {self.steps + 1:,}"):
            result = contract.reset(self._env, seed)
        outcomes, active = self._outcomes(*result), True
        while active:
            yield self._inspect(outcomes)
            agents = [key for key, x in outcomes.items() if not (x.terminated or x.truncated)]
            if active := bool(agents):
                rows, actor = len(self._rows), self._actor
                states, noise = actor.initial_states(rows), actor.noise(rng, rows)
                actions = actor.act(self._rows, states, self._invalid, noise).actions
                self.steps += 1
                with self._timed(f"at step {self.steps:,}"):
                    action = (
                        {key: actions[key] for key in agents}
                        if self._is_multi_agent
                        else actions[0]
                    )
                    observation, reward, terminated, truncated, info = self._env.step(action)
                outcomes = self._outcomes(observation, info, reward, terminated, truncated)
        self.episodes += 1
        self.truncations += any(each.truncated for each in outcomes.values())
        self.lengths.add(self.steps - first)

    @property
    def random_state(self) -> Any:
        generator = getattr(self._env.unwrapped, "_np_random", None)  # the property would make one
        if isinstance(generator, np.random.Generator):
            return repr(generator.bit_generator.state)
        return None

    @contextmanager
    def _timed(self, when: str) -> Iterator[None]:
        self._when, wall, cpu = when, time.perf_counter(), time.process_time()
        self.waiting = when, wall
        with contract.reporting_errors(self._label, when):
            yield
        self.waiting = None
        self.wall += time.perf_counter() - wall
        self.cpu += time.process_time() - cpu

    def _outcomes(self, observation: Any, info: Any, reward: Any = 0.0, *ends: Any) -> Any:
        """Return an `AgentStep` for each agent, from the result of a step or a reset."""
        if self._is_multi_agent:
            return observation
        with contract.reporting_errors(self._label, self._when):
            if not isinstance(info, dict):
                raise BadValue(f"an info of {brief(info)}, which is no dict,")
            for flag in ends:
                if (bit := as_numbers(flag)) is None or bit.size != 1 or bit.item() not in (0, 1):
                    raise BadValue(f"an end flag of {brief(flag)}, which is no bool,")
            has_mask = self.spaces.actions.options and not any(ends)
            mask = contract.mask_of(info, contract.mask_method(self._env)) if has_mask else None
            return {0: AgentStep(observation, mask, info, contract.as_reward(reward), *ends)}

    def _inspect(self, outcomes: dict[int, AgentStep]) -> bytes:
        """Check one step's observations, and return them with the rewards as bytes."""
        kept, record = [], b""
        for agent, outcome in outcomes.items():
            codec, actions, mask = (
                self._spaces[agent].observations,
                self._spaces[agent].actions,
                outcome.mask,
            )
            with contract.reporting_errors(self._label, self._when), np.errstate(over="ignore"):
                row = self._rows[agent, : codec.size] = codec.encode(outcome.observation)
                if actions.options and not (outcome.terminated or outcome.truncated):
                    invalid = False if mask is None else invalid_actions(actions, mask)
                    self._invalid[agent, : actions.options] = invalid
            self.largest_number = max(self.largest_number, abs(row[: codec.numbers]).max(initial=0))
            self.largest_reward = max(self.largest_reward, abs(outcome.reward))
            self.rewarded += outcome.reward > 0
            record += row.tobytes() + np.float64(outcome.reward).tobytes()
            for leaf in codec.leaves:
                part = part_of(outcome.observation, leaf.path, "an observation")
                values: Any = as_numbers(part)
                kept.append((outcome.observation, leaf.path, values.copy()))
                self._check_bounds(
                    leaf.space, values.reshape(leaf.shape), name_of(("observation", *leaf.path))
                )
        pairs = ((as_numbers(part_of(x, path, "")), was) for x, path, was in self._kept)
        if not all(np.array_equal(now, was) for now, was in pairs):  # type: ignore[arg-type]
            self._checkup.note(
                "reused buffer",
                f"An earlier observation was changed in place {self._when}. surestep copies each "
                "at once, but wrappers and vector environments may not. Return a copy.",
            )
        self._kept = kept
        return record

    def _check_bounds(self, space: gym.Space, values: np.ndarray, name: str) -> None:
        if isinstance(space, gym.spaces.Box):
            values = values.astype(space.dtype) if space.dtype.kind == "f" else values
            if space.dtype.kind in "iu" and (values % 1).any():
                text = f"{name} had fractions {self._when}, and its space holds {space.dtype}."
                self._checkup.note("outside the space", text, is_fault=True)
            for index in np.flatnonzero((values < space.low) | (values > space.high))[:1]:
                value, low, high = _told_apart(
                    *(x.flat[index] for x in (values, space.low, space.high))
                )
                self._checkup.note(
                    "outside the space",
                    f"{name}[{index}] was {value} {self._when}, and its bounds are {low} and "
                    f"{high}. Correct the simulator, or widen the space.",
                    is_fault=True,
                )


def _told_apart(value: Any, *bounds: Any) -> list[str]:
    """Return a value and its bounds as text, with all their digits if a few would look equal."""
    texts = [f"{each:g}" for each in (value, *bounds)]
    return [str(each) for each in (value, *bounds)] if texts[0] in texts[1:] else texts


def examine(env_factory: EnvFactory, options: CheckSettings, cores: int) -> Checkup:
    """Run all the checks, for a machine with that many cores."""
    checkup, steps, seconds, seed = Checkup(), options.steps, options.max_time, options.seed
    try:
        started, first = time.monotonic(), env_factory.make()
        seconds_to_make = time.monotonic() - started
        if contract.is_vector(first):
            try:
                examine_batched(first, env_factory, steps, seconds, seed, checkup)
            finally:
                env_factory.release(first)
            return checkup
        with _random_play(env_factory, checkup, first) as (play, has_limit):
            hidden = hidden_busy_seconds()
            _play_until(play, steps, time.monotonic() + seconds, seed)
            play.cpu += max(hidden_busy_seconds() - hidden, 0)
            checkup.steps, checkup.episodes = play.steps, play.episodes
            _check_limits_and_scales(play, has_limit, checkup)
            _recommend(play, cores, contract.goal_reward_of(first) is not None, checkup)
            groups = groups_of(first, env_factory.label)
        _check_members(env_factory, groups, checkup)
        affordable = seconds / 4 / max(checkup.step_seconds or 0, 1e-9)
        _check_seeds(env_factory, seed, int(min(max(affordable, 2), REPEATED_STEPS)), checkup)
        found = {finding.name for finding in checkup.findings}
        if "limited instances" in found and not options.envs:
            envs = 1
        else:
            envs = _envs_to_try(env_factory, options, cores, seconds_to_make)
        each = int(min(max(affordable * min(cores, envs) / envs, 2), TRIAL_STEPS))
        config, is_repeatable = EnvConfig(env_factory, envs, seed), not found & _UNREPEATABLE
        try_as_train_does(config, options.workers, each, is_repeatable, checkup)
    except EnvError as error:
        name, text = "broken contract", str(error)
        if not error.user_traceback and re.search(r" (nan|-?inf) ", text):
            name, text = (
                "not finite",
                f"{text} Past 3e38 counts as inf." if "inf " in text else text,
            )
        elif not error.user_traceback and "outside" in text:
            name = "outside the space"
        checkup.note(name, text, is_fault=True)
        checkup.user_traceback = error.user_traceback
    return checkup


def _envs_to_try(
    env_factory: EnvFactory, options: CheckSettings, cores: int, seconds_to_make: float
) -> int:
    """Return as many environments as `train` would make, unless making them takes too long."""
    if env_factory.is_instance or env_factory.members:
        return len(env_factory.members) or 1
    affordable = max(int(cores * options.max_time / max(seconds_to_make, 1e-9)), 2)
    return options.envs or max(min(Algorithm.default_envs, affordable), options.workers or 1)


def _check_members(env_factory: EnvFactory, groups: Groups, checkup: Checkup) -> None:
    """Check that a list's other environments have the spaces of its first."""
    for index, member in enumerate(env_factory.members[1:], 1):
        env = env_factory.make(index)
        try:
            mismatch = groups.mismatch(groups_of(env, member.label))
        finally:
            member.release(env)
        if mismatch:
            raise EnvError(f"Entry {index} of the list is unlike the first: its {mismatch}.")
    if count := len(env_factory.members):
        checkup.envs, checkup.workers = count, min(checkup.workers or 1, count)


@contextmanager
def _random_play(
    env_factory: EnvFactory, checkup: Checkup, env: Any = None
) -> Iterator[tuple[_RandomPlay, bool]]:
    """Play on an environment that the factory has made, or on a new one, and release it."""
    env, done = env_factory.make() if env is None else env, threading.Event()
    try:
        play = _RandomPlay(env, env_factory.label, checkup)
        threading.Thread(target=_warn_of_a_hang, args=(play, done), daemon=True).start()
        yield play, contract.has_time_limit(env)
    finally:
        done.set()
        env_factory.release(env)


def _warn_of_a_hang(play: _RandomPlay, done: threading.Event) -> None:
    while not done.wait(PATIENCE_SECONDS / 5):
        if (waiting := play.waiting) and time.perf_counter() - waiting[1] > PATIENCE_SECONDS:
            return log.warning(f"Still waiting for the environment {waiting[0]}. It may be hung.")


def _play_until(play: _RandomPlay, steps: int, deadline: float, seed: int) -> None:
    while True:
        for _ in play.episode(None if play.episodes else seed, seed + play.episodes):
            if play.steps >= steps or (play.steps and time.monotonic() > deadline):
                return


def _check_limits_and_scales(play: _RandomPlay, has_limit: bool, checkup: Checkup) -> None:
    """Warn of episodes without a time limit, and of very large or very small numbers."""
    if not (has_limit or play.episodes):
        checkup.note(
            "no time limit",
            f"No episode ended in {play.steps:,} steps, and there is no TimeLimit. If episodes "
            "should end, pass --max-episode-steps.",
        )
    elif (
        not (has_limit or play.truncations)
        and len(play.lengths) > 1
        and play.rewarded == play.steps
    ):
        checkup.note(
            "no time limit",
            "Every step pays, and nothing truncates an episode, so a good policy may never end "
            "one. Pass --max-episode-steps.",
        )
    checkup.note_scales(play.largest_number, play.largest_reward, play.spaces)


def _recommend(play: _RandomPlay, cores: int, has_goal_reward: bool, checkup: Checkup) -> None:
    """Recommend an algorithm and sizes, from how long a step takes and how much of that is CPU."""
    checkup.step_seconds = seconds = play.wall / play.steps
    busy = max(play.cpu / play.wall, 1e-3)
    if seconds > 1e-3 and busy < 0.2:  # it mostly waits, so more environments than cores can run
        checkup.envs = checkup.workers = min(math.floor(cores / busy), MOST_WAITING_WORKERS)
    else:
        checkup.envs = cores * math.ceil(16 / cores)
        checkup.workers = fitting_workers(checkup.envs, cores)
    has_goals = goal_leaves(play.spaces.observations) is not None
    if has_goals and not has_goal_reward:
        checkup.note("no compute_reward", NO_GOAL_REWARD)
    has_hindsight = has_goals and has_goal_reward
    checkup.algo = "soft-trpo" if seconds > SOFT_SECONDS or has_hindsight else "trpo"
    checkup.preset = "large" if seconds > LARGE_SECONDS else None
    if seconds > SLOW_SECONDS:
        hours = 1e6 * seconds / checkup.workers / 3600
        checkup.note(
            "slow",
            f"A million steps would take {hours:.2g} hours here, with --workers {checkup.workers}. "
            "--algo soft-trpo needs fewer, and --ray spreads them over machines.",
        )


def _check_seeds(env_factory: EnvFactory, seed: int, steps: int, checkup: Checkup) -> None:
    """Check that the same seed gives the same episode, and another seed another."""

    def played(*seeds: int | None) -> list[Any]:
        """Return each episode's steps, and then the state of np_random."""
        with _random_play(env_factory, checkup) as (play, _):
            episodes = [list(islice(play.episode(each, seed), steps)) for each in seeds]
            return [*episodes, play.random_state]

    (first, later, _), (again, state), (other, its_state) = (
        played(*seeds) for seeds in ((seed, None), (seed,), (seed + 1,))
    )
    is_random = first != later or (state is not None and state == its_state)
    if first != again:
        problem = (
            "Two environments with one seed and the same actions differ, so no run can be repeated"
        )
    elif first == other and is_random and all(played(seed + n)[0] == first for n in range(2, 8)):
        problem = "It is random, but every seed gives the same episode, so all instances are alike"
    else:
        return _check_sharing(env_factory, seed, first, checkup)
    way_out = "Call super().reset(seed=seed), and draw from self.np_random."
    checkup.note("ignored seed", f"{problem}. {way_out}", is_fault=True)


def _check_sharing(
    env_factory: EnvFactory, seed: int, alone: list[bytes], checkup: Checkup
) -> None:
    """Play the same episode again, while another environment plays beside it."""
    if env_factory.is_instance:
        return
    with ExitStack() as stack, suppress(EnvError):
        one, _ = stack.enter_context(_random_play(env_factory, checkup))
        try:
            second = (env_factory.members or [env_factory])[0].make(1)
        except NotMade as error:
            return note_limited_instances(error, checkup)
        two, _ = stack.enter_context(_random_play(env_factory, checkup, second))
        steps = zip(alone, one.episode(seed, seed), two.episode(seed + 1, seed), strict=False)
        if all(expected == step for expected, step, _ in steps):
            return
    checkup.note(
        "shared state",
        "Two environments in one process disturb each other. Keep state, and the random "
        "generator, in the instance; or give each one a process, with as many --workers as --envs. "
        "Files and ports they must not share at all.",
    )
