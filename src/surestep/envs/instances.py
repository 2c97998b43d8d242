"""Making the environments of one process, adapting them to a `VecEnv`, and closing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surestep.envs import contract
from surestep.envs.factory import EnvFactory
from surestep.envs.gym_vector import GymVecEnv
from surestep.envs.heartbeat import HeartbeatWrapper, Monitor
from surestep.envs.multi_agent import MultiAgentVecEnv, agent_count, core_of
from surestep.envs.vec_env import SyncVecEnv, VecEnv
from surestep.errors import InputError


@dataclass(frozen=True)
class EnvConfig:
    """A run's environments: how to make one, their number, and the `info` keys to log."""

    factory: EnvFactory
    envs: int
    seed: int
    info_keys: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return self.factory.label


class EnvInstances:
    """Owns the environments that one process has made, so that each is closed once.

    With a `monitor`, every step and reset reports to it, for `step_timeout`.
    """

    def __init__(self, factory: EnvFactory, monitor: Monitor | None = None) -> None:
        self._factory, self._monitor = factory, monitor
        self._open: list[Any] = []

    def make(self) -> Any:
        env = self._factory.make()
        if not contract.is_vector(env):
            if any(core_of(env) is core_of(other) for other in self._open):
                raise InputError(
                    f"{self._factory.label} returns the same environment every time. "
                    "It must make a new one, so that the environments are independent."
                )
            env = env if self._monitor is None else HeartbeatWrapper(env, self._monitor)
        self._open.append(env)
        return env

    def make_many(self, count: int) -> list[Any]:
        """Make `count` environments, or one vector environment if that is what the user gave."""
        first = self.make()
        return [first] + [self.make() for _ in range(0 if contract.is_vector(first) else count - 1)]

    def release(self, env: Any) -> None:
        if env in self._open:
            self._open.remove(env)
            self._factory.release(env)

    def close(self) -> None:
        for env in list(self._open):
            self.release(env)


def as_vec_env(
    envs: Sequence[Any], label: str, info_keys: tuple[str, ...] = (), *, autoreset: bool = True
) -> VecEnv:
    """Return the adapter that fits a list of like environments, or of one vector environment."""
    if contract.is_vector(envs[0]):
        return GymVecEnv(envs[0], label, info_keys)
    spaces = contract.spaces_of(envs[0], label)
    for env in envs[1:]:
        if mismatch := spaces.mismatch(contract.spaces_of(env, label)):
            raise unequal_envs(label, mismatch)
    adapter = MultiAgentVecEnv if agent_count(envs[0]) else SyncVecEnv
    return adapter(envs, spaces, info_keys, autoreset)


def unequal_envs(label: str, mismatch: str) -> InputError:
    return InputError(f"The environments that {label} makes differ: one's {mismatch}.")
