"""A run's environments: their configuration, those that one process has made, and their adapter."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surestep.data.batch import StepSizes, cost_count
from surestep.envs import attributes, contract
from surestep.envs.attributes import Attributes
from surestep.envs.batched import BatchedEnv
from surestep.envs.contract import InfoKeys
from surestep.envs.factory import EnvFactory
from surestep.envs.gym_vector import GymVecEnv
from surestep.envs.heartbeat import HeartbeatWrapper, Monitor
from surestep.envs.multi_agent import MultiAgentEnv, MultiAgentVecEnv, groups_of
from surestep.envs.vec_env import SyncVecEnv, VecEnv
from surestep.errors import InputError, NotMade
from surestep.util.notices import notify


@dataclass(frozen=True)
class EnvConfig:
    """A run's environments: how to make one, their number, and what is read from their `info`.

    `eval_factory` makes those that evaluate, if they are others.
    """

    factory: EnvFactory
    envs: int
    seed: int
    info_keys: InfoKeys = InfoKeys()  # noqa: RUF009
    eval_factory: EnvFactory | None = None

    @property
    def label(self) -> str:
        return self.factory.label

    def step_sizes(self, actor: Any, observation_size: int) -> StepSizes:
        """Return the widths of the arrays that record an actor's steps in these environments."""
        return actor.step_sizes(observation_size)._replace(costs=cost_count(self.info_keys.fields))


class EnvInstances:
    """Owns the environments that one process has made, so that each is closed once.

    With a `monitor`, every step and reset reports to it, for `step_timeout`.
    """

    def __init__(self, monitor: Monitor | None = None) -> None:
        self._monitor = monitor
        self._open: dict[int, tuple[Any, EnvFactory]] = {}  # by id(), as is the next
        self._applied: dict[int, Attributes] = {}

    def make(self, factory: EnvFactory, index: int) -> Any:
        """Make the environment of that number."""
        folder = os.getcwd()
        try:
            env = factory.make(index)
        except NotMade as error:
            raise (error.in_company() if self._open else error) from error.__cause__
        if self._open and os.getcwd() != folder:
            notify(
                "shared folder",
                f"Each environment of {factory.label} changes the working folder, and those of one "
                "process share the last. Use absolute paths, or as many --workers as --envs.",
            )
        if any(_core_of(env) is _core_of(other) for other, _ in self._open.values()):
            raise InputError(
                f"{factory.label} returns the same environment every time. "
                "It must make a new one, so that the environments are independent."
            )
        if self._monitor is not None and not contract.is_vector(env):
            env = HeartbeatWrapper(env, self._monitor)
        self._open[id(env)] = env, factory
        return env

    def set_attributes(self, env: Any, wanted: Attributes) -> None:
        """Set those attributes of an environment that it does not have from an earlier call."""
        attributes.apply(env, wanted, self._applied.get(id(env), {}))
        self.note_attributes(env, wanted)

    def note_attributes(self, env: Any, applied: Attributes) -> None:
        """Note that an environment has these attributes."""
        self._applied[id(env)] = dict(applied)

    def release(self, env: Any) -> None:
        self._applied.pop(id(env), None)
        if id(env) in self._open:
            self._open.pop(id(env))[1].release(env)

    def close(self) -> None:
        for env, _ in list(self._open.values()):
            self.release(env)


def as_vec_env(
    envs: Sequence[Any], factory: EnvFactory, info_keys: InfoKeys, *, autoreset: bool = True
) -> VecEnv:
    """Return the adapter that fits a list of like environments, or of one vector environment."""
    label = factory.label
    if contract.is_vector(envs[0]):
        return GymVecEnv(envs[0], factory.settings, label, info_keys)
    groups = groups_of(envs[0], label)
    for env in envs[1:]:
        if mismatch := groups.mismatch(groups_of(env, label)):
            raise unequal_envs(label, mismatch)
    adapter = MultiAgentVecEnv if groups.is_multi_agent else SyncVecEnv
    return adapter(envs, groups, info_keys, autoreset)


def unequal_envs(label: str, mismatch: str) -> InputError:
    return InputError(f"The environments that {label} makes differ: one's {mismatch}.")


def _core_of(env: Any) -> Any:
    """Return the user's own object within all wrappers, which two environments must not share."""
    core = env.unwrapped
    if isinstance(core, BatchedEnv):
        return core.simulator
    return core.parallel if isinstance(core, MultiAgentEnv) else core
