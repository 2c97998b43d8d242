"""Placing a run's collectors: in the calling process, in worker processes, or on a Ray cluster."""

from contextlib import suppress
from dataclasses import replace

from surestep.envs.instances import EnvConfig
from surestep.errors import InputError, log
from surestep.rollout.sampler import LocalSampler, Sampler, fitting_workers
from surestep.settings.run import Operation
from surestep.util.machine import usable_cores
from surestep.util.notices import notify
from surestep.workers.processes import ProcessSampler
from surestep.workers.worker import IsVector, Unsendable


def open_sampler(config: EnvConfig, operation: Operation, *, overlaps: bool = False) -> Sampler:
    """Make the environments where the settings place them, and return their sampler.

    A vector environment always runs in the calling process, and keeps its own size. `overlaps`
    says that the learner works while a batch is collected, so that even one worker is a help.
    """
    if config.factory.may_be_batched and not operation.cluster and operation.workers in (None, 1):
        # This spares the workers a try, for which each would start a whole simulator.
        sampler = LocalSampler(replace(config, envs=1))
        if sampler.is_vector:
            return sampler
        sampler.close()
    with suppress(IsVector):  # only calling a function tells what it makes
        if operation.cluster:
            return _open_on_ray(config, operation)
        return _open_here(config, operation.workers, operation.step_timeout, overlaps)
    return LocalSampler(config)


def _open_on_ray(config: EnvConfig, operation: Operation) -> Sampler:
    from surestep.workers.ray_sampler import RaySampler

    try:
        return RaySampler(config, operation)
    except Unsendable as error:
        raise InputError(
            f"{config.label} cannot be sent to Ray's workers ({error}). Name it as "
            "file.py:callable, and install what it imports on every node."
        ) from None


def _open_here(
    config: EnvConfig, workers: int | None, step_timeout: float | None, overlaps: bool
) -> Sampler:
    """Use this machine. A timeout always takes a worker, since a hung process must be killed."""
    cores, is_instance = usable_cores(), config.factory.is_instance
    count = workers or (1 if is_instance else fitting_workers(config.envs, cores))
    if config.envs:  # an evaluation has no environment but the one that each worker makes for it
        count = min(count, config.envs)
        if workers and workers > count + overlaps:
            log.warning(
                f"Only {count} of the {workers} workers can work, since envs is {config.envs}. "
                f"For one environment each, pass --envs {workers}."
            )
    overlaps = overlaps and (workers or cores) > 1 and not is_instance
    if count == 1 and step_timeout is None and not overlaps:
        return LocalSampler(config)
    try:
        return ProcessSampler(config, count, step_timeout)
    except Unsendable as error:
        problem = f"{config.label} cannot be sent to a worker process ({error})."
    if workers or step_timeout:
        raise InputError(
            f"{problem} Name it as file.py:callable, or use one worker and no timeout."
        )
    notify("one process", f"{problem} It runs in this process alone.")
    return LocalSampler(config)
