"""Choosing where a world's environments run."""

from contextlib import suppress

from surestep.envs.contract import is_vector
from surestep.errors import InputError, log
from surestep.machine import usable_cores
from surestep.rollout.copies import IsVector
from surestep.rollout.grid_sampler import LocalSampler, fitting_workers
from surestep.rollout.processes import ProcessSampler
from surestep.rollout.sampler import Sampler, World
from surestep.rollout.vector import VectorSampler
from surestep.rollout.worker import Unsendable
from surestep.settings.run import Operation


def open_sampler(world: World, operation: Operation, *, overlaps: bool = False) -> Sampler:
    """A vector environment keeps its own number of copies.

    `overlaps` says that this process has work of its own, so that even one worker is a help.
    """
    if not is_vector(world.recipe.settings.env):
        with suppress(IsVector):  # only calling a function tells what it makes
            if operation.cluster:
                return _open_on_ray(world, operation)
            return _open_copies(world, operation.workers, operation.step_timeout, overlaps)
    return VectorSampler(world)


def _open_on_ray(world: World, operation: Operation) -> Sampler:
    from surestep.rollout.ray_sampler import RaySampler

    try:
        return RaySampler(world, operation)
    except Unsendable as error:
        raise InputError(
            f"{world.recipe.label} cannot be sent to Ray's workers ({error}). Name it as "
            "file.py:callable, and install what it imports on every node."
        ) from None


def _open_copies(
    world: World, workers: int | None, step_timeout: float | None, overlaps: bool
) -> Sampler:
    """A hung simulator can only be ended in another process, so a timeout always takes one."""
    cores = usable_cores()
    count = workers or (1 if world.recipe.is_instance else fitting_workers(world.envs, cores))
    if world.envs:  # an evaluation has none but the one that each worker makes for it
        count = min(count, world.envs)
    overlaps = overlaps and (workers or cores) > 1 and not world.recipe.is_instance
    if count == 1 and step_timeout is None and not overlaps:
        return LocalSampler(world)
    try:
        return ProcessSampler(world, count, step_timeout)
    except Unsendable as error:
        problem = f"{world.recipe.label} cannot be sent to a worker process ({error})."
    if workers or step_timeout:
        raise InputError(
            f"{problem} Name it as file.py:callable, or use one worker and no timeout."
        )
    log.warning(f"{problem} It runs in this process alone.")
    return LocalSampler(world)
