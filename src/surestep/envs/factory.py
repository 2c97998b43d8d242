"""Making environments from what a user names: a Gymnasium id, a callable, a list or an instance.

`EnvFactory` resolves the name once, and then makes environments in this process or in a worker.
`make_env` is its public form.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from surestep.envs import atari, contract
from surestep.envs.batched import BatchedEnv, batch_size_of, has_envs
from surestep.envs.contract import is_vector
from surestep.envs.multi_agent import MultiAgentEnv, is_parallel, registered
from surestep.envs.six_values import accept_six_values, restore_step
from surestep.errors import (
    USER_ERRORS,
    InputError,
    NotMade,
    SurestepError,
    brief,
    log,
    missing_extra,
    nearest,
    summary,
)
from surestep.settings.files import refuse_if_lost
from surestep.settings.run import EnvSettings
from surestep.spaces.tree import is_from
from surestep.util.notices import notify
from surestep.util.task_ids import NAMESPACE
from surestep.util.user_code import anchored, load_callable, load_module, parameter_names

INDEX = "env_index"  # the parameter by which an environment learns its number
_OTHER_INTERFACES = {
    "gym": ("old Gym", "shimmy.GymV26CompatibilityV0, or GymV21CompatibilityV0 before Gym 0.26"),
    "dm_env": ("dm_env", "shimmy.DmControlCompatibilityV0"),
}
_reserved: set[int] = set()  # the id() of each user's instance that is in the middle of a run


def make_env(env: Any, *, render_mode: str | None = None, **settings: Any) -> Any:
    """Make one environment as `train` makes it, for example with Atari's preprocessing.

    Args:
        env: A Gymnasium id, "module:Id-v0", "package.module:callable" or "file.py:callable". It may
            also be a callable that returns an environment, or an environment.
        render_mode: The render mode to make the environment with, such as "rgb_array".
        **settings: The keywords of `train` that concern the environment: `env_args`, `wrappers`,
            `max_episode_steps`, and those for Atari, such as `frame_size`.

    Returns:
        The environment, inside its wrappers.
    """
    env_factory = EnvFactory.of(EnvSettings(env=env, **settings))
    return env_factory.make(render_mode=render_mode) if render_mode else env_factory.make()


@dataclass(frozen=True)
class EnvFactory:
    """Makes instances of one environment, in this process or in another. Build it with `of`.

    Args:
        settings: The user's settings, with every name resolved so that it means the same later and
            in another process.
        spec: The registry entry of a plain Gymnasium id, or None. The factory carries the entry
            because a worker's registry may lack it.
        members: If the user gave a list, a factory for each of its entries.
    """

    settings: EnvSettings
    spec: EnvSpec | None
    members: tuple["EnvFactory", ...] = ()

    @classmethod
    def of(cls, settings: EnvSettings) -> "EnvFactory":
        """Check the settings, resolve the names in them, and fill in the Atari defaults."""
        for name, value in settings:
            refuse_if_lost(name, value)
        env, spec = settings.env, None
        if env is None:
            raise InputError("No environment was named. Try: surestep train CartPole-v1")
        if isinstance(env, list | tuple):
            return cls._of_list(settings)
        if isinstance(env, str):
            env = re.sub("^ale_py:", "", env)  # the prefix is needless, and hides the game
            if ":" not in env and not env.endswith(".py"):
                spec = find_spec(env)
            env = spec.id if spec else anchored(env)
        elif _is_env(env) or not callable(env):
            _require_env(env, "env")
            if settings.env_args:
                raise InputError("env_args cannot reach an environment that is already made.")
        for wrapper in settings.wrappers:
            if not (isinstance(wrapper, str) or callable(wrapper)):
                raise InputError(f"A wrapper must be a callable or its name; got {brief(wrapper)}.")
        wrappers = list(map(anchored, settings.wrappers))
        settings = atari.with_preprocessing(settings, spec)
        return cls(settings.replace(env=env, wrappers=wrappers), spec)

    @classmethod
    def _of_list(cls, settings: EnvSettings) -> "EnvFactory":
        members = tuple(cls.of(settings.replace(env=each)) for each in settings.env)
        if not members or any(each.is_instance or each.members for each in members):
            raise InputError(
                "A list as env holds a function for each environment, which makes it; got "
                f"{brief(settings.env)}."
            )
        resolved = [each.settings.env for each in members]
        return cls(members[0].settings.replace(env=resolved), None, members)

    @property
    def may_be_batched(self) -> bool:
        """Whether something says, before it is made, that the environment is a batched one."""
        source = self.settings.env  # a name is not loaded here, since that runs the user's code
        if self.settings.action_type or "num_envs" in self.settings.env_args:
            return True
        is_vector_class = isinstance(source, type) and issubclass(source, gym.vector.VectorEnv)
        return (
            is_vector_class or hasattr(source, "num_envs") or "num_envs" in parameter_names(source)
        )

    @property
    def is_instance(self) -> bool:
        """Whether the user passed an environment that is already made, and so still owns it."""
        return _is_env(self.settings.env)

    @property
    def label(self) -> str:
        """The environment's short name, for messages and plots."""
        return label_of(self.settings.env)

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Hold a user's instance for one run, and refuse any other use of it meanwhile.

        Stepping the instance from a callback would derail the training episodes.
        """
        if not self.is_instance:
            yield
            return
        key = id(getattr(self.settings.env, "unwrapped", self.settings.env))
        if key in _reserved:
            raise InputError(
                f"This instance of {self.label} is in the middle of training. Pass another one, "
                "or train on a function that makes it."
            )
        _reserved.add(key)
        try:
            yield
        finally:
            _reserved.discard(key)
            restore_step(self.settings.env)

    def make(self, index: int = 0, /, **extra_args: Any) -> Any:
        """Make the environment and apply the user's wrappers. `extra_args` add to `env_args`.

        The result is a `gym.Env`, a `VectorEnv` if the user gave one or a batched simulator, or a
        `MultiAgentEnv` around a PettingZoo environment. `index` is its number within the run. Past
        the end of a list, the first entry makes it.
        """
        if self.members:
            member = self.members[index if index < len(self.members) else 0]
            env = member.make(index, **extra_args)
            if is_vector(env):
                member.release(env)
                raise InputError(f"{member.label} makes a batched simulator, so it takes no list.")
            return env
        try:
            env = self._make_bare({**self.settings.env_args, **extra_args}, index)
            for wrapper in self.settings.wrappers:
                wrap = load_callable(wrapper) if isinstance(wrapper, str) else wrapper
                env = _require_env(wrap(env), f"The result of the wrapper {brief(wrapper)}")
            return self._adapted(env)
        except SurestepError:
            raise
        except gym.error.DependencyNotInstalled as error:
            if "mujoco" in str(error).lower():
                raise missing_extra(self.label, "mujoco") from None
            raise InputError(f"{self.label} cannot be made: {error}") from None
        except USER_ERRORS as error:
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unknown and unknown[1] in {**self.settings.env_args, **extra_args}:
                raise self._unknown_argument(unknown[1]) from None
            failure = NotMade(f"Making {self.label} raised {summary(error)}")
            raise failure.caused_by(error) from error

    def makers(self) -> list[Any]:
        """Return the user's classes and functions that `make` calls."""
        if self.members:
            return [maker for member in self.members for maker in member.makers()]
        wrappers = [load_callable(x) if isinstance(x, str) else x for x in self.settings.wrappers]
        return [getattr(each, "func", each) for each in (self._source(), *wrappers)]

    def release(self, env: Any) -> None:
        """Close an environment that `make` returned, unless it is the user's own instance.

        Errors in `close` are ignored, so that a broken environment does not hide why it broke.
        """
        if self.is_instance:
            restore_step(self.settings.env)
        else:
            with suppress(*USER_ERRORS):
                env.close()

    def _adapted(self, env: Any) -> Any:
        """Give the user's environment Gymnasium's form, and refuse settings that it cannot use."""
        settings, label = self.settings, self.label
        if is_parallel(env):
            env = MultiAgentEnv(
                env, label, settings.max_episode_steps, bool(settings.central_critic)
            )
        elif settings.central_critic:
            raise InputError(
                f"central_critic needs a PettingZoo environment, and {label} is none. For a key of "
                "a Dict observation, there is critic_only."
            )
        elif is_vector(env):
            return env
        elif batch_size_of(env, label):
            return BatchedEnv(env, label)
        if settings.action_type not in (None, "auto", "numpy"):
            raise InputError(f"action_type is for batched simulators, and {label} has no num_envs.")
        return contract.ResetOptions(env, settings.reset_options) if settings.reset_options else env

    def _source(self) -> Any:
        """Return what the setting `env` stands for: an EnvSpec, a callable or an environment.

        "module:name" is an attribute of the module if there is one. Otherwise it may be an id that
        the module registers, with PettingZoo or with Gymnasium.
        """
        env = self.settings.env
        if self.spec or not isinstance(env, str):
            return self.spec or env
        source, _, name = env.rpartition(":")
        is_attribute = not source or hasattr(load_module(source), name.partition(".")[0])
        if not is_attribute and (make := registered(name)):
            return make
        could_be_id = name in gym.registry or not name.replace(".", "").isidentifier()
        return find_spec(name) if could_be_id and not is_attribute else load_callable(env)

    def _make_bare(self, arguments: dict[str, Any], index: int) -> gym.Env:
        """Make the environment with its time limit, but without the user's wrappers."""
        source, limit = self._source(), self.settings.max_episode_steps
        # This imports MuJoCo, if it is needed, in time to quieten it.
        creator = _creator(source) if isinstance(source, EnvSpec) else source
        bound = source.kwargs if isinstance(source, EnvSpec) else getattr(source, "keywords", {})
        if not self.is_instance and INDEX in parameter_names(creator) and INDEX not in bound:
            arguments = {INDEX: index, **arguments}
        if isinstance(source, EnvSpec):
            arguments = {"max_episode_steps": limit, "disable_env_checker": True, **arguments}
            if atari.is_game(source):
                return atari.make_game(source, self.settings, arguments)
            with _quiet_mujoco():
                env = gym.make(replace(source, order_enforce=False), **arguments)
            accept_six_values(env.unwrapped)
            return env
        with _quiet_mujoco():
            env = source if self.is_instance else source(**arguments)
        accept_six_values(_require_env(env, f"The result of {self.label}"))
        if limit and batch_size_of(env, self.label):
            self.release(env)
            raise InputError(
                "max_episode_steps cannot reach a batched simulator's environments. Limit them "
                "there."
            )
        if limit and (own := contract.time_limit_of(env)) and own < limit:
            notify(
                "setting",
                f"max_episode_steps has no effect since {self.label} has a TimeLimit of {own:,}.",
            )
        return gym.wrappers.TimeLimit(env, limit) if limit and not is_parallel(env) else env

    def _unknown_argument(self, name: str) -> InputError:
        """Return the error for an argument that the environment lacks, with the nearest match."""
        source = self._source()
        known = parameter_names(_creator(source) if isinstance(source, EnvSpec) else source)
        return InputError(f"{self.label} has no argument {name}.{nearest(name, known)}")


def label_of(env: Any) -> str:
    """Return a short name of an id, a callable or an environment, for messages and plots."""
    if isinstance(env, list | tuple) and env:
        return label_of(env[0])
    if isinstance(env, partial):
        return label_of(env.func)
    if isinstance(env, str):
        return Path(env).name if ".py:" in env else env
    if _is_env(env):
        core = getattr(env, "unwrapped", env)
        return str(getattr(getattr(core, "spec", None), "id", type(core).__name__))
    return getattr(env, "__name__", type(env).__name__)


def find_spec(env_id: str) -> EnvSpec:
    """Return the registry entry of a Gymnasium id, or of the id that has replaced it.

    surestep's own tasks are found without their namespace, and Atari games are registered on
    demand. Raise InputError for an unknown id.
    """
    spec = gym.registry.get(env_id) or gym.registry.get(f"{NAMESPACE}/{env_id}")
    if spec is None and _split_id(env_id)[0] not in _latest_specs():
        atari.register_games(env_id)
        spec = gym.registry.get(env_id)
    if spec is None and f"ALE/{env_id}" in gym.registry:
        raise InputError(f"There is no environment {brief(env_id)}. Did you mean ALE/{env_id}?")
    if spec is None or _is_retired(spec):
        spec = _successor(env_id)
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        # A worker has another __main__, so it needs the object and not the name.
        creator: Any = load_env_creator(spec.entry_point)
        return replace(spec, entry_point=creator)
    return spec


def _successor(env_id: str) -> EnvSpec:
    """Return the latest version of an id that is retired or has no version, with a warning.

    Raise InputError if no environment has that name, or if the id is newer than the latest version.
    """
    latest, (name, version) = _latest_specs(), _split_id(env_id)
    spec = latest.get(name) or latest.get(f"{NAMESPACE}/{name}")
    if spec is None or (version or 0) > (spec.version or 0):
        ids = [spec.id.removeprefix(f"{NAMESPACE}/") for spec in latest.values()]
        hint = nearest(env_id, ids) or (
            " Name a Gymnasium id, module:Id-v0, package.module:callable or file.py:callable."
        )
        raise InputError(f"There is no environment {brief(env_id)}.{hint}")
    reason = "has no version" if version is None else "is retired"
    log.warning(f"{env_id} {reason}; using {spec.id}.")
    return spec


def _latest_specs() -> dict[str, EnvSpec]:
    """Return the latest working version of each registered environment, by name."""
    working = [spec for spec in gym.registry.values() if not _is_retired(spec)]
    return {_split_id(spec.id)[0]: spec for spec in sorted(working, key=lambda s: s.version or 0)}


def _is_retired(spec: EnvSpec) -> bool:
    """Return whether Gymnasium keeps an id only with an entry point of its own that raises."""
    return getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"


def _split_id(env_id: str) -> tuple[str, int | None]:
    """Return an id's name and version, such as ("Hopper", 5). The version may be None."""
    match = re.fullmatch(r"(.*)-v(\d{1,9})", env_id)
    return (match[1], int(match[2])) if match else (env_id, None)


def _creator(spec: EnvSpec) -> Any:
    """Return the callable behind a registry entry, importing its module if necessary."""
    entry = spec.entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _is_env(env: object) -> bool:
    return isinstance(env, gym.Env | gym.vector.VectorEnv) or is_parallel(env) or has_envs(env)


def _require_env(env: object, what: str) -> Any:
    """Return `env` if it is an environment. Otherwise raise InputError, naming it as `what`."""
    if not _is_env(env):
        for package, (name, adapter) in _OTHER_INTERFACES.items():
            if is_from(env, package):
                raise InputError(
                    f"{what} is written for {name}. Derive it from gymnasium.Env, or wrap it in "
                    f"{adapter}."
                )
        raise InputError(
            f"{what} must be a gymnasium.Env or VectorEnv, a PettingZoo ParallelEnv, or a batched "
            f"simulator with num_envs; it is {brief(env)}."
        )
    return env


@contextmanager
def _quiet_mujoco() -> Iterator[None]:
    """Drop a warning that MuJoCo gives about Gymnasium's own models, and log any others.

    MuJoCo would repeat that warning for every environment, on the screen and in a log file.
    """
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        yield
        return

    def warn(message: str) -> None:
        if "settotalmass" not in message:
            log.warning(f"MuJoCo: {message}")

    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(warn)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)
