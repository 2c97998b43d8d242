"""Stepping Gymnasium's `SyncVectorEnv` and `AsyncVectorEnv`, around a fault of each."""

import copy
import multiprocessing.connection
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from surestep.spaces.tree import BadValue


def step_sub_envs(env: Any, actions: Any) -> Any:
    """Step a vector environment that has one of these two classes inside any wrappers."""
    core: SyncVectorEnv | AsyncVectorEnv = env.unwrapped
    if isinstance(core, AsyncVectorEnv):
        return _step_watching_processes(env, core, actions)
    if core.autoreset_mode is not AutoresetMode.SAME_STEP:
        return env.step(actions)
    # Its final_obs is the environment's own array, which the reset may overwrite.
    originals, core.envs = core.envs, list(map(_KeepsLastObservation, core.envs))
    try:
        return env.step(actions)
    finally:
        core.envs = originals


class _KeepsLastObservation(gym.Wrapper):
    """Copies an episode's last observation, so that the reset cannot overwrite it."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), dict(info)
        return observation, reward, terminated, truncated, info


def _step_watching_processes(env: Any, core: AsyncVectorEnv, actions: Any) -> Any:
    """Step an AsyncVectorEnv, and raise if one of its processes has died.

    By itself it waits for ever for a dead process whose pipe another process holds open.
    """

    def died(index: int) -> BadValue:
        return BadValue(f"nothing, as the process of environment {index} died,")

    def step_wait(timeout: float | None = None) -> Any:
        for index, process in enumerate(core.processes):
            pipe = core.parent_pipes[index]
            while not multiprocessing.connection.wait([pipe], 0.1) and process.is_alive():
                pass
            if not process.is_alive() and process.exitcode:
                raise died(index)
        try:
            return type(core).step_wait(core, timeout)
        except (EOFError, ConnectionError):  # a pipe closes a moment before its process has ended
            for index, process in enumerate(core.processes):
                process.join(0.1)
                if process.exitcode:
                    raise died(index) from None
            raise

    vars(core)["step_wait"] = step_wait
    try:
        return env.step(actions)
    except BaseException:
        # After half a step its pipes are out of turn, and its own close() would wait for ever.
        for process in core.processes:
            process.kill()
            process.join()
        core.closed = True
        raise
    finally:
        del vars(core)["step_wait"]
