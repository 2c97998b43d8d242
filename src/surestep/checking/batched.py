"""`check` for a vector environment or a batched simulator, stepped by training's adapter."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from surestep.checking.findings import Checkup
from surestep.data.rollout_buffer import RUNNING
from surestep.envs import contract, pitfalls
from surestep.envs.contract import InfoKeys
from surestep.envs.factory import EnvFactory
from surestep.envs.groups import Groups
from surestep.envs.instances import as_vec_env
from surestep.nets.actor import Actor
from surestep.rollout.controller import random_actor
from surestep.rollout.grouped_actor import actor_for

MOST_CALLS = 1000  # of `step`


def probing_actor(groups: Groups, is_batched: bool = False) -> Actor:
    """Return a random actor whose actions are often at their bounds, where simulators break."""
    actors = {name: random_actor(group.spaces, is_uniform=False) for name, group in groups.items()}
    return replace(actor_for(groups, actors), is_batched=is_batched)


def examine_batched(
    made: Any, factory: EnvFactory, steps: int, seconds: float, seed: int, checkup: Checkup
) -> None:
    """Take at most that many random steps in every environment, and note what is found."""
    env, calls = as_vec_env([made], factory, InfoKeys()), 0
    actor, rng, count = probing_actor(env.groups, True), np.random.default_rng(seed), env.num_envs

    def fail(index: int | None, error: BaseException, in_reset: bool) -> None:
        who = factory.label if index is None else f"Environment {index} of {factory.label}"
        raise contract.env_error(
            error, who, "in its reset" if in_reset else f"at step {calls:,}"
        ) from error

    env.reset(seed, fail)
    pitfalls.notify_of_wrappers(made, factory.label)
    pitfalls.notify_of_unused_masks(made, env.reset_info, env.spaces, factory.label)
    progress, endings, largest, spent = np.zeros(count, np.int64), [], np.zeros(2), 0.0
    deadline = time.monotonic() + seconds
    while calls < min(steps, MOST_CALLS) and (not calls or time.monotonic() < deadline):
        noise, calls = actor.noise(rng, count), calls + 1
        actions = actor.act(
            env.observations, actor.initial_states(count), env.invalid, noise
        ).actions
        start = time.perf_counter()
        step = env.step(actions, fail, progress)
        spent += time.perf_counter() - start
        numbers = env.observations[:, : env.spaces.observations.numbers]
        largest = np.maximum(largest, [abs(numbers).max(initial=0), abs(step.rewards).max()])
        endings.append(step.endings.copy())
    env.examine_endings(np.stack(endings, 1), fail)

    checkup.steps, checkup.episodes = int(progress.sum()), int(np.sum(np.array(endings) > RUNNING))
    if not (checkup.episodes or env.has_time_limit()):
        checkup.note("no time limit", f"No episode ended in {calls:,} steps of each environment.")
    checkup.note_scales(float(largest[0]), float(largest[1]), env.spaces)
    checkup.step_seconds = spent / checkup.steps
    checkup.envs, checkup.workers, checkup.algo = count, 1, "trpo"
