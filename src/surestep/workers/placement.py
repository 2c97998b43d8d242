"""Choosing where a world's environments run."""

from contextlib import suppress

from surestep.envs.contract import is_vector
from surestep.errors import InputError, log
from surestep.rollout.copies import IsVector
from surestep.rollout.grid_sampler import LocalSampler, fitting_workers
from surestep.rollout.sampler import EnvConfig, Sampler
from surestep.rollout.vector import VectorSampler
from surestep.settings.run import Operation
from surestep.util.machine import usable_cores
from surestep.workers.processes import ProcessSampler
from surestep.workers.worker import Unsendable


def open_sampler(env_config: EnvConfig, operation: Operation, *, overlaps: bool = False) -> Sampler:
    """A vector environment keeps its own number of copies.

    `overlaps` says that this process has work of its own, so that even one worker is a help.
    """
    if not is_vector(env_config.env_factory.settings.env):
        with suppress(IsVector):  # only calling a function tells what it makes
            if operation.cluster:
                return _open_on_ray(env_config, operation)
            return _open_copies(env_config, operation.workers, operation.step_timeout, overlaps)
    return VectorSampler(env_config)


def _open_on_ray(env_config: EnvConfig, operation: Operation) -> Sampler:
    from surestep.workers.ray_sampler import RaySampler

    try:
        return RaySampler(env_config, operation)
    except Unsendable as error:
        raise InputError(
            f"{env_config.env_factory.label} cannot be sent to Ray's workers ({error}). Name it as "
            "file.py:callable, and install what it imports on every node."
        ) from None


def _open_copies(
    env_config: EnvConfig, workers: int | None, step_timeout: float | None, overlaps: bool
) -> Sampler:
    """A hung simulator can only be ended in another process, so a timeout always takes one."""
    cores = usable_cores()
    count = workers or (
        1 if env_config.env_factory.is_instance else fitting_workers(env_config.envs, cores)
    )
    if env_config.envs:  # an evaluation has none but the one that each worker makes for it
        count = min(count, env_config.envs)
    overlaps = overlaps and (workers or cores) > 1 and not env_config.env_factory.is_instance
    if count == 1 and step_timeout is None and not overlaps:
        return LocalSampler(env_config)
    try:
        return ProcessSampler(env_config, count, step_timeout)
    except Unsendable as error:
        problem = f"{env_config.env_factory.label} cannot be sent to a worker process ({error})."
    if workers or step_timeout:
        raise InputError(
            f"{problem} Name it as file.py:callable, or use one worker and no timeout."
        )
    log.warning(f"{problem} It runs in this process alone.")
    return LocalSampler(env_config)
