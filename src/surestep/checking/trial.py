"""The part of `check` that collects a short batch as `train` does, with its workers."""

from dataclasses import replace

import numpy as np

from surestep.checking.batched import probing_actor
from surestep.checking.findings import Checkup
from surestep.envs.instances import EnvConfig
from surestep.errors import NotMade
from surestep.rollout.collector import RolloutRequest
from surestep.settings.run import Operation
from surestep.workers import open_sampler

TRIAL_STEPS = 64  # of each environment


def try_as_train_does(
    config: EnvConfig, workers: int | None, steps: int, is_repeatable: bool, checkup: Checkup
) -> None:
    """Step all environments in their workers. The first must do just what it does alone."""
    try:
        in_company = _first_envs_steps(config, workers, steps)
    except NotMade as error:
        return note_limited_instances(error, checkup)
    if not (is_repeatable and config.envs > 1 and in_company is not None):
        return None
    if not np.array_equal(in_company, _first_envs_steps(replace(config, envs=1), 1, steps)):  # type: ignore[arg-type]
        checkup.note(
            "disturbed in parallel",
            f"Among {config.envs} environments in their workers, one gives other values than it "
            "does alone, from the same seed and actions. They may share a file, a folder or a "
            "port. Give each its own, by a parameter env_index, or pass --envs 1.",
            is_fault=True,
        )


def note_limited_instances(error: NotMade, checkup: Checkup) -> None:
    """Note that an environment could not be made, though others could."""
    cause = str(error).partition("\n")[0].rstrip(".")
    checkup.note(
        "limited instances",
        f"{cause}, while another instance existed. Train with --envs 1, or with as many as can "
        "exist. If they need a port or a folder each, use a parameter env_index.",
    )
    checkup.envs = checkup.workers = 1


def _first_envs_steps(config: EnvConfig, workers: int | None, steps: int) -> np.ndarray | None:
    """Return the first environment's observations and rewards as bits, unless it has agents."""
    with open_sampler(config, Operation(workers=workers)) as sampler:
        request = RolloutRequest(probing_actor(sampler.groups), 0, steps * config.envs)
        rollouts = sampler.collect_by_policy(request)
        if sampler.groups.is_multi_agent:
            return None
    (batch,) = (rollout.batch for rollout in rollouts.values())
    own = np.repeat(batch.streams, batch.lengths) == 0
    return np.c_[batch.observations[own], np.float32(batch.rewards[own])].view(np.int32)
